//! Which shapes can serve a sequence: a pair, or one rank alone.

use std::sync::Arc;

use super::context::Context;
use super::{Target, Work};
use crate::error::ApiError;
use crate::fleet::Instance;
use crate::moriio::Role;
use crate::openai::{Engines, Plan, Request, Route, Sequence, can_transfer, hash_prompt};
use crate::schedule::{Demand, PairRule, Pin, Shape};

const PAIR_IF_ABLE: &[Shape] = &[Shape::Pair, Shape::Single(Role::Prefill)];
/// An old WRITE prefill cannot serve alone, and then its pair's plan says what else can be done.
const PREFILL_IF_ABLE: &[Shape] = &[Shape::Single(Role::Prefill), Shape::Pair];
pub(super) const PREFILL_ALONE: &[Shape] = &[Shape::Single(Role::Prefill)];
pub(super) const DECODE_IF_ABLE: &[Shape] =
    &[Shape::Single(Role::Decode), Shape::Single(Role::Prefill)];

pub(super) fn engines<'a>(prefill: &'a Instance, decode: &'a Instance) -> Engines<'a> {
    let context = decode.context_length();
    Engines {
        mode: prefill.registration.mode,
        prefill: &prefill.capabilities,
        decode: &decode.capabilities,
        any_dp: prefill.topology.dp_size() > 1 || decode.topology.dp_size() > 1,
        context,
        same_context: context.is_some() && prefill.context_length() == context,
        decode_speculates: decode.profile.speculates,
    }
}

/// The request's plan for a pair, within what the settings allow.
pub(super) fn choose_plan(
    work: &Work,
    prefill: &Instance,
    decode: &Instance,
    tokens: u64,
) -> Result<Plan, ApiError> {
    let Work { request, sequence, rules, target, .. } = work;
    let engines = &engines(prefill, decode);
    let plan = request.plan(sequence, engines)?;
    // A decode that cannot be told that its prefill has failed would keep its blocks for good.
    let is_safer = rules.writes_in_sequence.unwrap_or(!engines.decode.write_failed_message);
    // A check finds out. With none, one request that fails does, which is then tried again.
    let may_have_checksums =
        engines.prefill.may_verify_checksums && matches!(target, Target::Pair { .. });
    // Until all its nodes are known, only the reply says where a rank is.
    let needs_reply = prefill.habits.hands_off_checksums().unwrap_or(may_have_checksums)
        || !prefill.topology.is_complete();
    let in_sequence =
        plan == Plan::InSequence || (plan == Plan::AtOnce && (is_safer || needs_reply));
    Ok(match in_sequence {
        true if request.passes_ids(engines, tokens, rules.max_reply_bytes) => {
            Plan::InSequenceWithIds
        }
        true => Plan::InSequence,
        false => plan,
    })
}

impl PairRule for Request {
    fn allows(&self, prefill: &Instance, decode: &Instance) -> bool {
        // A plan that fails is allowed, so that the client is told why.
        !matches!(
            self.plan(&Sequence::default(), &engines(prefill, decode)),
            Ok(Plan::PrefillAlone)
        )
    }
}

fn pin(target: &Target) -> Result<Option<Pin>, ApiError> {
    Ok(Some(match target.clone() {
        Target::Fleet => return Ok(None),
        Target::Pair { prefill, decode } => Pin::Pair { prefill, decode },
        Target::Prefill(rank) if rank.instance.serves_alone() => Pin::Rank(rank),
        Target::Prefill(_) => {
            return Err(ApiError::bad_request("This prefill cannot serve a request alone."));
        }
        Target::StoredResponse { instance, .. } if instance.serves_alone() => {
            Pin::Instance(instance)
        }
        Target::StoredResponse { .. } => {
            let message = "Continuing a response needs a decode that serves whole requests: vLLM \
                           0.33 in READ, or 0.32 in WRITE. Upgrade, or send the history in `input`.";
            return Err(ApiError::bad_request(message).about("previous_response_id"));
        }
    }))
}

/// Whether the prefills are too old to hand this route over, so that no decode need be waited for.
fn no_prefill_transfers(route: Route, context: &Context) -> bool {
    if matches!(route, Route::Completions | Route::Chat) {
        return false;
    }
    let transfers = |prefill: &Arc<Instance>| {
        let has_dp = prefill.topology.dp_size() > 1;
        can_transfer(route, prefill.registration.mode, has_dp, &prefill.capabilities)
    };
    let prefills = context.surroundings.serving(Role::Prefill);
    !prefills.is_empty() && !prefills.iter().any(transfers)
}

pub(super) fn first_demand(context: &Context) -> Result<Demand, ApiError> {
    let Work { request, sequence, session, conversation, target, avoid, .. } = context.work;
    let prompt = hash_prompt(request, sequence);
    let wants_pair = request.wants_decode() && !no_prefill_transfers(request.route, context);
    Ok(Demand {
        model: request.model.as_deref().map(Into::into),
        precedence: context.work.precedence,
        targets: context.work.targets,
        session: session.unwrap_or(prompt.whole),
        conversation: *conversation,
        prompt,
        head: None,
        output_tokens: Demand::expected_output(request.limit),
        shows_first_token: request.shows_first_token(),
        shapes: if wants_pair { PAIR_IF_ABLE } else { PREFILL_IF_ABLE },
        pair_rule: wants_pair.then(|| request.clone() as Arc<dyn PairRule>),
        pin: pin(target)?,
        avoid: avoid.clone(),
        // A stream that is continued has had its turn in the queue.
        retry: !avoid.is_empty(),
    })
}
