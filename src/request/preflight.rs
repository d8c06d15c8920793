//! What to ask an old engine before sending it a request that could kill it.
//!
//! Only the engine knows these answers. Few requests need any, and they come before the first leg.

use super::Question;
use super::shapes::engines;
use crate::error::ApiError;
use crate::fleet::RankRef;
use crate::openai::Request;
use crate::schedule::Assignment;

#[derive(Debug)]
pub(super) enum OnNo {
    Refuse(ApiError),
    /// Decode would reject the leg. Prefill alone gives what one vLLM would.
    UsePrefillAlone,
}

#[derive(Debug)]
pub(super) struct Precondition {
    pub question: Question,
    pub on_no: OnNo,
}

/// Older versions die of a bad stop id, but only under `min_tokens`. Newer ones reject it.
fn stop_id_check(
    request: &Request,
    ranks: &[&RankRef],
    must_not_reject: bool,
) -> Option<Precondition> {
    let unchecked = ranks.iter().any(|rank| rank.instance.capabilities.unchecked_stop_ids);
    let matters = if unchecked { request.min_tokens() > 0 } else { must_not_reject };
    let id = matters.then(|| request.highest_stop_id())??;
    let on_no = if unchecked {
        let message =
            format!("`stop_token_ids` has {id}, which no engine finds in its vocabulary.");
        OnNo::Refuse(ApiError::bad_request(message).about("stop_token_ids"))
    } else {
        OnNo::UsePrefillAlone
    };
    let ranks = ranks.iter().copied().cloned().collect();
    Some(Precondition { question: Question::HasToken(ranks, id), on_no })
}

/// The checks to make, last first.
pub(super) fn checks(request: &Request, assignment: &Assignment) -> Vec<Precondition> {
    let (prefill, decode) = match assignment {
        Assignment::Single { rank } => {
            return Vec::from_iter(stop_id_check(request, &[rank], false));
        }
        Assignment::Pair { prefill, decode } => (prefill, decode),
    };
    let engines = engines(&prefill.instance, &decode.instance);
    let must_not_reject = engines.must_not_reject();
    let mut checks = Vec::new();
    let mut ask_decode = |question: fn(RankRef) -> Question| {
        checks.push(Precondition {
            question: question(decode.clone()),
            on_no: OnNo::UsePrefillAlone,
        });
    };
    // A generation config can cap the limit below `min_tokens`, and no route shows that cap.
    if must_not_reject && (request.min_tokens() > 1 || engines.context.is_none()) {
        ask_decode(Question::Renders);
    }
    // The proxy's list of its adapters can be seconds old.
    if must_not_reject && request.model.as_deref().is_some_and(|x| decode.instance.has_adapter(x)) {
        ask_decode(Question::HasModel);
    }
    checks.extend(stop_id_check(request, &[decode, prefill], must_not_reject));
    checks
}
