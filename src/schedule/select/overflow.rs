//! Lends the idle side to a request whose pair would miss a target, if that side's own work stays
//! within the targets.

use std::fmt::Write;
use std::time::Duration;

use super::filter::{DecodeCandidate, PrefillCandidate};
use super::prefill;
use super::view::{Ask, Choice, Prefix, View, Wait};
use crate::fleet::InstanceId;
use crate::schedule::load::{Append, DecodeRank, PrefillRank, PromptWork};
use crate::schedule::reason::Reason;

/// With no target for the time of a token, a loan may make it this many times a decode's fastest.
const SLOWDOWN_WITH_NO_TARGET: f64 = 2.0;
/// A prefill that once let prompts wait for want of a slot would do so again.
const BATCH_LIMIT_KEPT: Duration = Duration::from_secs(86_400);

/// Seconds a token. `decode` stands for the side that usually generates.
fn aim(view: &View, decode: InstanceId) -> Option<f64> {
    let usual = || Some(SLOWDOWN_WITH_NO_TARGET * view.ledger.token_times(decode)?.floor()?);
    view.tpot_aim().or_else(usual)
}

fn spare_time(view: &View, decode: &DecodeRank) -> Option<(f64, f64)> {
    let id = decode.at.instance.serves_alone().then_some(decode.id.instance)?;
    view.ledger.token_times(id)?.spare_time(aim(view, id)?, view.now)
}

/// Whether a queue that no prefill is open to is worth a look.
pub fn may_lend_decode(view: &View) -> bool {
    let mut instances = view.ledger.decodes().all().iter().filter(|rank| rank.id.rank == 0);
    view.has_late && instances.any(|rank| spare_time(view, rank).is_some())
}

/// `decodes` are those that have room for it, and `pair` is what it would get otherwise.
pub fn weigh(
    view: &View,
    ask: &Ask,
    prefix: &Prefix,
    (prefills, decodes): (&[PrefillCandidate], &[DecodeCandidate]),
    pair: &Result<Choice, Wait>,
    explanation: Option<&mut String>,
) -> Option<Choice> {
    let demand = ask.demand;
    (demand.targets.are_set() && !demand.retry && view.route.is_for_pairs()).then_some(())?;
    let left = demand.targets.ttft.map(|x| x.as_secs_f64() - (view.now - ask.since).as_secs_f64());
    let prefill = match pair {
        Err(Wait::Decode) if view.has_late || left.is_none() => {
            return to_prefill(view, ask, prefix, prefills);
        }
        Err(Wait::Prefill(_)) if view.has_late => prefills.first()?,
        Ok(Choice { ranks: [Some(id), Some(_)], .. }) => {
            let chosen = prefills.iter().find(|x| x.rank.id == *id)?;
            let PrefillCandidate { rank, cached, .. } = chosen;
            let work = PromptWork {
                tokens: demand.prompt.tokens,
                uncached: demand.prompt.uncached(*cached),
            };
            let backlog = rank.remaining(&view.options.params, view.now);
            let paired = rank.load.throughput().seconds_for(backlog, &view.options.params)
                + rank.load.latency().seconds(work);
            // An open prefill is no place to spare, for one that is late either way.
            let left = left.filter(|left| paired > *left)?;
            return to_decode(view, ask, prefix, chosen.rank, decodes, left, explanation);
        }
        _ => return None,
    };
    // One that is late already makes room for others by going.
    let ttft = demand.targets.ttft?.as_secs_f64();
    to_decode(view, ask, prefix, prefill.rank, decodes, ttft, explanation)
}

fn to_prefill(
    view: &View,
    ask: &Ask,
    prefix: &Prefix,
    prefills: &[PrefillCandidate],
) -> Option<Choice> {
    let (params, demand) = (&view.options.params, ask.demand);
    let decodes = &view.router.decodes.all()[*view.route.decodes.first()?];
    let aim = aim(view, decodes.example.id)?;
    let has_room = |PrefillCandidate { rank, penalty, .. }: &&PrefillCandidate| {
        let instance = &rank.at.instance;
        // Half of its KV and of its batch stay free for prompts.
        let held = rank.load.held_tokens() + demand.prompt.tokens + demand.output_tokens;
        let stated = instance.profile.flags.and_then(|flags| flags.max_sequences).map(|x| x as u64);
        let slots = stated.or(rank.load.batch_limit().get(BATCH_LIMIT_KEPT, view.now));
        *penalty == 0
            && instance.serves_alone()
            && instance.cache_tokens().is_some_and(|kv| 2 * held <= kv)
            && slots.is_none_or(|slots| 2 * (rank.all.sequences + 1) <= slots)
            && view
                .ledger
                .token_times(instance.id)
                .is_some_and(|x| x.may_generate(aim, params.trial_sequences, view.now))
    };
    let roomy: Vec<_> = prefills.iter().filter(has_room).copied().collect();
    let prefill = prefill::pick(view, ask, prefix, &roomy, None).ok()?;
    Some(Choice::of([Some(prefill.rank.id), None], Reason::DecodesFull))
}

/// The decode with the soonest first token, if that is within `seconds`.
fn to_decode(
    view: &View,
    Ask { demand, history, .. }: &Ask,
    prefix: &Prefix,
    prefill: &PrefillRank,
    decodes: &[DecodeCandidate],
    seconds: f64,
    explanation: Option<&mut String>,
) -> Option<Choice> {
    let (params, prompt) = (&view.options.params, &demand.prompt);
    // A conversation that skips its prefill leaves that without its prefix, which `append` weighs.
    (history.last_turn().is_none() && !view.follows_hash).then_some(())?;
    let offer = |DecodeCandidate { rank, .. }: &DecodeCandidate| {
        let (share, slack) = spare_time(view, rank)?;
        let costs = view.ledger.append_costs(rank.id.instance)?;
        let hot = if rank.at.instance.caches_prefixes() { prefix.hot } else { 0 };

        let work = PromptWork { tokens: prompt.tokens, uncached: prompt.uncached(hot) };
        let [_, latency] = costs.latencies(&prefill.latency_on(&rank.at));
        let (wait, compute) = (costs.wait(rank.id.rank, view.now), latency.compute_seconds(work));
        let alone = wait + latency.seconds(work);
        // Hand-offs wait behind it, and expire.
        let pays = alone <= seconds.min(view.health.defer_timeout().patience().as_secs_f64())
            && work.uncached <= 2 * prompt.uncached(prefix.longest)
            && compute <= params.loan_of_slack * slack * costs.budget().stream_seconds()?;
        let rest = Duration::try_from_secs_f64(compute / share).ok().filter(|_| pays)?;
        Some((
            alone,
            rank.all.tokens,
            rank.id,
            Append { compute, delay: 0.0, rest: Some(rest.min(Append::LONGEST)), work, latency },
        ))
    };
    let offers = decodes.iter().take_while(|x| x.penalty == 0).filter_map(offer);
    let (alone, _, id, append) = offers.min_by(|a, b| a.0.total_cmp(&b.0).then(a.1.cmp(&b.1)))?;
    if let Some(text) = explanation {
        let _ = write!(text, "; lent a decode: alone {alone:.3} s");
    }
    Some(Choice { append: Some(append), ..Choice::of([None, Some(id)], Reason::PrefillsFull) })
}
