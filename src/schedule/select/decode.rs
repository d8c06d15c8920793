//! Chooses a request's decode rank: its conversation's, or else the policy's.

use super::filter::DecodeCandidate;
use super::policy::{self, by_session, load_score};
use super::view::{Ask, Prefix, View, explain};
use crate::health::OVERDUE_TO_CLOSE;
use crate::schedule::load::DecodeRank;

/// Whether a prefill that starts now, of a request of `tokens`, would be collected in time.
pub fn has_room(view: &View, ask: &Ask, decode: &DecodeCandidate, tokens: u64) -> bool {
    let (rank, params) = (decode.rank, &view.options.params);
    let share = if ask.is_late { params.room_for_the_late } else { 1.0 };
    let sums = if view.is_passed_over { &rank.own } else { &rank.all };
    let held = rank.held_tokens().saturating_sub(rank.all.tokens - sums.tokens);
    // What could never fit is let through, for the engine to reject, and holds up nobody.
    let lacks_kv =
        |kv: u64| tokens <= kv && (held + tokens) as f64 > share * params.kv_share * kv as f64;
    // A turn that leaves its decode costs the fleet more time than it saves there.
    let is_home = ask.history.decode() == Some(rank.id);
    let is_full = || {
        let guessed_limit = || rank.load.batch_limit().get(params.batch_limit_kept, view.now);
        rank.at.instance.profile.capacity.rank_tokens.is_some_and(lacks_kv)
            || match view.options.max_sequences_of(&rank.at.instance) {
                Some(most) => sums.sequences as f64 >= share * most as f64,
                None => {
                    guessed_limit().is_some_and(|most| rank.all.batch as f64 >= share * most as f64)
                }
            }
            || view.tpot_aim().filter(|_| !is_home).is_some_and(|aim| {
                view.ledger
                    .token_times(rank.id.instance)
                    .is_some_and(|x| x.is_full(aim, params.near_the_aim, share, view.now))
            })
            || (rank.own.handed_off >= OVERDUE_TO_CLOSE as u64
                && view.health.is_behind(rank.id, view.now))
    };
    let is_reserved = |pool: &usize| {
        view.router.decodes.all()[*pool].ranks.binary_search(&decode.position).is_ok()
    };
    (sums.sequences == 0 || !is_full()) && !view.reserved.iter().any(is_reserved)
}

/// Whether the settings and the engine let a rank append at all.
pub fn may_append_on(view: &View, decode: &DecodeRank) -> bool {
    view.options.appends()
        && decode.at.instance.caches_prefixes()
        && decode.at.instance.serves_alone()
        // A hand-off may leave no Mamba state that a later turn can find.
        && (!decode.at.instance.profile.capacity.has_mamba || decode.load.misses().mostly_hits())
}

/// The rank that a conversation is on, if it can take this turn and is not far the busiest: for an
/// append, and for a pair.
pub fn home<'a>(
    view: &View,
    ask: &Ask,
    prefix: &Prefix,
    tokens: u64,
    decodes: &[DecodeCandidate],
    roomy: &[DecodeCandidate<'a>],
) -> Option<[Option<&'a DecodeRank>; 2]> {
    let params = &view.options.params;
    let agreed =
        || by_session(decodes, prefix.agreed_key.filter(|_| view.options.follows_conversations())?);
    let id = ask.history.decode().or_else(|| Some(agreed()?.rank.id))?;
    let sound = roomy.iter().take_while(|x| x.penalty == 0).map(|x| x.rank);
    let home = sound.clone().find(|rank| rank.id == id)?;
    let lightest = sound.map(|rank| rank.all.tokens).min()?;
    let within = |most| (home.all.tokens <= most).then_some(home);
    let far = within(2 * lightest + params.append_slack * tokens);
    // Every step of a DP instance lasts as long as its fullest rank's, so a pair evens them out.
    let would_lose_much = view.follows_hash
        || (home.at.instance.topology.dp_size() == 1
            && may_append_on(view, home)
            && home.held(ask.history, params) > 0);
    Some([far, if would_lose_much { far } else { within(lightest + params.pair_slack * tokens) }])
}

pub fn pick<'a>(
    view: &View,
    ask: &Ask,
    home: Option<&DecodeRank>,
    decodes: &[DecodeCandidate<'a>],
    mut explanation: Option<&mut String>,
) -> Option<&'a DecodeRank> {
    let home = home.and_then(|home| decodes.iter().find(|x| x.rank.id == home.id).copied());
    explain(explanation.as_deref_mut(), home.iter().map(|x| ("its conversation's", &x.rank.at)));
    explain(explanation, decodes.iter().map(|x| (load_score(x), &x.rank.at)));
    Some(home.or_else(|| policy::pick(view.options.decode_policy, ask, decodes))?.rank)
}
