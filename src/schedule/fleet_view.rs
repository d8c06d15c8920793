//! Chooses the ranks for one request, or says what it should wait for.

use std::time::Instant;

use super::affinity::Affinity;
use super::append::Append;
use super::candidates::Candidates;
use super::decode_load::DecodeLoad;
use super::prefill_choice::{Match, PrefillChoice};
use super::prefill_load::PrefillLoad;
use super::ranks::{Rank, RankKey, Ranks};
use super::route::{Group, Route};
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
    pub route: &'a Route,
    /// Their decodes are kept for a request in another queue, which is waiting for room.
    pub reserved: &'a [Group],
    pub hot: &'a HotPrefixes,
    pub homes: &'a Homes,
    pub holders: &'a Holders,
    pub options: &'a Options,
    /// Windows are at least this wide, so that a long queue reaches the engines' batches.
    pub least_window: u64,
    pub claims: Vec<Claim>,
    pub now: Instant,
}

/// What a request adds to a decode. A hot prefix is held there once for all.
pub fn decode_tokens(demand: &Demand, hot: usize) -> u64 {
    demand.prompt.uncached(hot).saturating_add(demand.output_tokens.min(u32::MAX.into()))
}

impl<'a> FleetView<'a> {
    /// A group whose soundest ranks have failed more is used only when there is no other.
    fn penalty(&self, group: &Group, demand: &Demand) -> usize {
        let prefills = Candidates::new(self.prefills, &group.prefills);
        let decodes = Candidates::new(self.decodes, group.decodes.as_slice());
        prefills.least_penalty(&demand.avoid, self.now)
            + decodes.least_penalty(&demand.avoid, self.now)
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
        let groups = &self.route.groups;
        let is_only_group = groups.len() == 1;
        let penalty = |group| if is_only_group { 0 } else { self.penalty(group, demand) };
        let least_penalty = groups.iter().map(penalty).min();
        let tokens = decode_tokens(demand, affinity.hot);
        let mut choice = Choice::WaitForDecode;
        let home = self.home_decode(demand, history, affinity, rng);
        // Among groups that can take it now, its home's wins, and then the least loaded decode's.
        let mut best_score = None;
        for group in groups.iter().filter(|group| Some(penalty(group)) == least_penalty) {
            let home = home.filter(|home| self.is_in(group, home));
            let decode = home.or_else(|| self.choose_decode(group, demand, tokens, rng));
            if decode.is_none() && group.decodes.is_some() {
                continue;
            }
            let prefills = Candidates::new(self.prefills, &group.prefills);
            let least = prefills.least_penalty(&demand.avoid, self.now);
            let is_sound =
                |rank: &Rank<PrefillLoad>| rank.penalty(&demand.avoid, self.now) == least;
            let prefill = if group.prefills.is_empty() {
                None
            } else if self.options.is_cache_aware() {
                let has_all = group.prefills.len() == self.route.prefills.len();
                let is_usable = |x: &Rank<_>| is_sound(x) && (has_all || prefills.contains(x.key));
                Some(self.choose_by_cache(demand, matches, affinity, since, is_usable))
            } else {
                let rank = self.options.prefill_policy.choose(
                    &prefills,
                    is_sound,
                    None,
                    demand.session,
                    rng,
                );
                Some(rank.map_or(PrefillChoice::Wait(None), PrefillChoice::Open))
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
