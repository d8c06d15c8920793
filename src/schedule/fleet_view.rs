//! Chooses the ranks for one request, or says what it should wait for.

use std::time::Instant;

use super::affinity::Affinity;
use super::append::Append;
use super::candidates::Candidates;
use super::decode_load::DecodeLoad;
use super::pair_choice::Penalties;
use super::pairs::{Need, PairBook};
use super::prefill_choice::{Match, PrefillChoice};
use super::prefill_load::PrefillLoad;
use super::ranks::{Rank, RankKey, Ranks};
use super::route::{Group, Route};
use super::siblings::Totals;
use super::{Demand, Options, Reason};
use crate::cache::{History, Holders, Homes, HotPrefixes};

/// A pair has both ranks, and a single request has one.
#[derive(Debug, Clone, Copy)]
pub struct Chosen {
    pub prefill: Option<RankKey>,
    pub decode: Option<RankKey>,
    pub reason: Reason,
    pub append: Option<Append>,
}

#[derive(Debug, Clone, Copy)]
pub enum Choice {
    Go(Chosen),
    /// With the rank that it expects to get, if it has one in mind.
    WaitForPrefill(Option<RankKey>),
    WaitForDecode,
    /// No pair may be given a prompt of its length.
    WaitForPair,
}

/// The tokens of a request further ahead in the queue, which waits for this prefill.
pub struct Claim {
    pub rank: RankKey,
    pub tokens: u64,
}

/// The fleet at one moment, as the requests of one queue see it.
pub struct FleetView<'a> {
    pub prefills: &'a Ranks<PrefillLoad>,
    pub decodes: &'a Ranks<DecodeLoad>,
    pub pairs: &'a PairBook,
    pub route: &'a Route,
    /// Their decodes are kept for a request in another queue, which is waiting for room.
    pub reserved: &'a [Group],
    pub hot: &'a HotPrefixes,
    pub homes: &'a Homes,
    pub holders: &'a Holders,
    pub options: &'a Options,
    /// Windows are at least this wide, so that a long queue reaches the engines' batches.
    pub least_window: u64,
    /// The priority of a request that is owed a turn. Until it has gone, no other may fill a window
    /// beyond what it could itself.
    pub overtaken: Option<i32>,
    /// Siblings have kept taking the room that this queue waits for.
    pub is_passed_over: bool,
    /// The share of a new prompt that counts as cached on the rank that replicas agree on. It is 0
    /// unless a sibling may be placing requests that this replica does not hear of.
    pub agreement: f64,
    pub claims: Vec<Claim>,
    pub now: Instant,
}

/// What a request adds to a decode. A hot prefix is held there once for all.
pub fn decode_tokens(demand: &Demand, hot: usize) -> u64 {
    demand.prompt.uncached(hot).saturating_add(demand.output_tokens.min(u32::MAX.into()))
}

impl<'a> FleetView<'a> {
    /// The load that does not close a rank.
    pub fn ignored<L>(&self, rank: &Rank<L>) -> Totals {
        if self.is_passed_over { rank.siblings } else { Totals::default() }
    }

    fn penalties<'b>(&'b self, demand: &'b Demand) -> Penalties<'b> {
        let Self { prefills, decodes, pairs, now, .. } = *self;
        Penalties { prefills, decodes, pairs, avoid: &demand.avoid, need: Need::of(demand), now }
    }

    /// `matches` and `affinity` are this view's for the demand, which arrived at `since`.
    pub fn choose(
        &self,
        demand: &Demand,
        history: &History,
        matches: &[Match<'a>],
        affinity: Affinity,
        since: Instant,
        rng: &mut fastrand::Rng,
    ) -> Choice {
        let reason = match self.choose_append(demand, history, matches, affinity, rng) {
            Ok(chosen) => return Choice::Go(chosen),
            Err(reason) => reason,
        };
        if demand.retry && self.route.is_for_pairs() && self.pairs.holds_retries(self.now) {
            return Choice::WaitForPrefill(None);
        }
        let groups = &self.route.groups;
        let penalties = self.penalties(demand);
        // A group whose soundest ranks have failed more is used only when there is no other.
        let is_plain = groups.len() == 1 && !self.pairs.tells_apart(Need::of(demand));
        let penalty = |group| if is_plain { Some(0) } else { penalties.least(group) };
        let Some(least_penalty) = groups.iter().filter_map(penalty).min() else {
            return Choice::WaitForPair;
        };
        let tokens = decode_tokens(demand, affinity.hot);
        let mut choice = Choice::WaitForDecode;
        let home = self.home_decode(demand, history, affinity, rng);
        // Among groups that can take it now, its home's wins, and then the least loaded decode's.
        let mut best_score = None;
        for group in groups.iter().filter(|group| penalty(group) == Some(least_penalty)) {
            let mut home = home.filter(|home| self.is_in(group, home));
            let prefills = Candidates::new(self.prefills, &group.prefills);
            let choose_prefill = |is_sound: &dyn Fn(&Rank<PrefillLoad>) -> bool, rng: &mut _| {
                if self.options.is_cache_aware() {
                    let has_all = group.prefills.len() == self.route.prefills.len();
                    let is_usable =
                        |x: &Rank<_>| (has_all || prefills.contains(x.key)) && is_sound(x);
                    return self.choose_by_cache(demand, matches, affinity, since, is_usable);
                }
                let policy = self.options.prefill_policy;
                let rank = policy.choose(&prefills, is_sound, None, demand.session, rng);
                rank.map_or(PrefillChoice::Wait(None), PrefillChoice::Open)
            };
            let (prefill, decode) = if penalties.go_by_pair(group) {
                // Prefill goes first, so that each keeps its share of the work and its prefixes.
                let suits = |prefill: &Rank<PrefillLoad>, decode: &Rank<DecodeLoad>| {
                    penalties.of_pair(prefill, decode) == Some(least_penalty)
                };
                let decodes = Candidates::new(self.decodes, group.decodes.as_slice());
                let open: Vec<_> = decodes.all().filter(|x| self.has_room(x, tokens)).collect();
                // A link that has yet to be checked is passed over with all its ranks.
                let instances: Vec<_> =
                    open.chunk_by(|a, b| a.at.instance.id == b.at.instance.id).collect();
                let has_partner = |prefill: &Rank<PrefillLoad>| {
                    instances.iter().any(|ranks| {
                        self.pairs.covers(
                            &prefill.at.instance,
                            &ranks[0].at.instance,
                            penalties.need,
                        ) && ranks.iter().any(|decode| suits(prefill, decode))
                    })
                };
                if !prefills.all().any(has_partner) {
                    continue;
                }
                let prefill = choose_prefill(&has_partner, rng);
                let decode = prefill.open().and_then(|prefill| {
                    let is_partner = |decode: &_| suits(prefill, decode);
                    home = home.filter(|home| is_partner(home));
                    home.or_else(|| {
                        self.choose_decode_among(group, demand, tokens, is_partner, rng)
                    })
                });
                if prefill.open().is_some() && decode.is_none() {
                    continue;
                }
                (Some(prefill), decode)
            } else {
                let decode = home.or_else(|| self.choose_decode(group, demand, tokens, rng));
                if decode.is_none() && group.decodes.is_some() {
                    continue;
                }
                let least = prefills.least_penalty(&demand.avoid, self.now);
                let is_sound = |x: &Rank<PrefillLoad>| x.penalty(&demand.avoid, self.now) == least;
                ((!group.prefills.is_empty()).then(|| choose_prefill(&is_sound, rng)), decode)
            };
            let prefill = match prefill {
                None => None,
                Some(PrefillChoice::Open(rank)) => Some(rank.key),
                Some(PrefillChoice::Wait(awaited)) => {
                    if best_score.is_none() {
                        choice = Choice::WaitForPrefill(awaited.or(affinity.best()));
                    }
                    continue;
                }
            };
            let score = decode.filter(|_| home.is_none()).map(Rank::load_score);
            if best_score.is_none_or(|best| score < best) {
                best_score = Some(score);
                let decode = decode.map(|rank| rank.key);
                choice = Choice::Go(Chosen { prefill, decode, reason, append: None });
            }
        }
        choice
    }
}
