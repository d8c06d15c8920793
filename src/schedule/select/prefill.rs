//! How `cache_aware` weighs a prefill rank's cached prefix against its backlog.

use super::filter::PrefillCandidate;
use super::policy::{self, by_session, load_score};
use super::view::{Ask, Prefix, View, Wait, explain};
use crate::cache::{FEWEST_BLOCKS, first_unmatched};
use crate::fleet::RankId;
use crate::schedule::load::PrefillRank;

/// The lowest is the best. `cost` is the sum of the last fields, and those between break ties.
#[derive(Debug, PartialEq, Eq, PartialOrd, Ord)]
struct PrefillScore {
    cost: u64,
    is_closed: bool,
    requests: u64,
    turn: (u64, RankId),
    /// The tokens that it has yet to compute.
    backlog: u64,
    /// For a closed rank: those that wait for it, and a margin if it lacks the prefix.
    waiting: u64,
    /// The request's uncached tokens, by their weight.
    recompute: u64,
}

/// Notes what each candidate has of the prompt.
pub fn look_up(view: &View, ask: &Ask, prefills: &mut [PrefillCandidate]) -> Prefix {
    let blocks = &ask.demand.prompt.blocks[..];
    if !view.options.is_cache_aware() || prefills.is_empty() {
        return Prefix::default();
    }
    let hot = view.hot.longest(blocks);
    prefills.iter_mut().for_each(|x| x.cached = x.rank.load.cache().matched(blocks, hot));
    let home =
        view.ledger.homes().find(blocks, prefills.iter().map(|x| x.cached).max().unwrap_or(0));
    let mut most = [hot; 3];
    for prefill in prefills.iter_mut() {
        let cache = prefill.rank.load.cache();
        prefill.cached =
            cache.expected_blocks(prefill.cached, cache.once_sent(home), &view.options.params);
        if prefill.cached > most[2] {
            most[2] = prefill.cached;
            most.sort_unstable_by(|a, b| b.cmp(a));
        }
    }
    // A conversation is on one prefill, or on two if it has moved. So what three have is its
    // opening, and the block after that names it from turn to turn, on every replica.
    let opening = most[prefills.len().min(3) - 1];
    let agreed_key = ask.demand.conversation.or_else(|| first_unmatched(blocks, opening));
    let agreed_key = agreed_key.filter(|_| view.follows_hash && blocks.len() >= FEWEST_BLOCKS);
    Prefix { hot, longest: most[0], second: most[1], agreed_key }
}

/// Whether a rank with this backlog takes more.
pub fn is_open(view: &View, rank: &PrefillRank, backlog: u64) -> bool {
    let ignored = if view.is_passed_over { rank.all.tokens - rank.own.tokens } else { 0 };
    let (throughput, params) = (rank.load.throughput(), &view.options.params);
    // Nothing can pass what an engine has been sent, so the strictest target bounds that. A DP
    // instance loses much throughput in small steps, which only a more urgent request is worth.
    let is_bounded = view.has_bulk || rank.at.instance.topology.dp_size() == 1;
    let bound = view
        .options
        .targets
        .ttft
        .filter(|_| is_bounded)
        .and_then(|x| throughput.tokens_in(params.backlog_of_target * x.as_secs_f64()));
    backlog.saturating_sub(ignored)
        <= throughput.window(params).max(view.least_window).min(bound.unwrap_or(u64::MAX))
}

/// `None` for a closed rank that may be waited for no longer.
fn score(
    view: &View,
    ask: &Ask,
    prefill: &PrefillCandidate,
    hot: usize,
    is_agreed: bool,
) -> Option<PrefillScore> {
    let (params, rank) = (&view.options.params, prefill.rank);
    let backlog = rank.remaining(params, view.now);
    let is_closed = !ask.demand.retry && !is_open(view, rank, backlog);
    let mut waiting = 0;
    if is_closed {
        let has_prefix = prefill.cached > hot || is_agreed;
        let is_young = view.now.saturating_duration_since(ask.since) < params.longest_wait;
        // A replica that is cut off sees only its own part of a backlog, so every rank seems slow.
        let is_working =
            || view.follows_hash || !rank.load.is_overdue(params.longest_wait, params, view.now);
        (is_young || has_prefix && is_working()).then_some(())?;
        let claimed: u64 = view.claims.iter().filter(|x| x.0 == rank.id).map(|x| x.1).sum();
        let margin = if has_prefix { 1 } else { params.margin_to_wait };
        waiting = margin * (backlog + params.claim_weight * claimed) - backlog;
    }
    let uncached = ask.demand.prompt.uncached(prefill.cached);
    let recompute = if is_agreed { 0 } else { view.recompute_weight() * uncached };
    let (cost, requests) = (backlog + waiting + recompute, rank.all.requests);
    Some(PrefillScore { cost, is_closed, requests, turn: rank.turn(), backlog, waiting, recompute })
}

pub fn pick<'a>(
    view: &View,
    ask: &Ask,
    prefix: &Prefix,
    prefills: &[PrefillCandidate<'a>],
    explanation: Option<&mut String>,
) -> Result<PrefillCandidate<'a>, Wait> {
    if !view.options.is_cache_aware() {
        explain(explanation, prefills.iter().map(|x| (load_score(x), &x.rank.at)));
        return policy::pick(view.options.prefill_policy, ask, prefills).ok_or(Wait::Prefill(None));
    }
    // A rank that alone has the prefix needs no rival.
    let key = prefix.agreed_key.filter(|_| prefix.longest <= prefix.second.max(FEWEST_BLOCKS));
    let agreed = key.and_then(|key| by_session(prefills, key)).map(|x| x.position);
    let scores = prefills
        .iter()
        .filter_map(|x| Some((score(view, ask, x, prefix.hot, agreed == Some(x.position))?, x)));
    explain(explanation, scores.clone().map(|(score, x)| (score, &x.rank.at)));
    match scores.min_by(|a, b| a.0.cmp(&b.0)) {
        Some((score, best)) if !score.is_closed => Ok(*best),
        closed => Err(Wait::Prefill(closed.map(|(_, best)| best.rank.id))),
    }
}
