//! Chooses a request's decode rank: its conversation's, or else the policy's.

use super::Demand;
use super::affinity::Affinity;
use super::candidates::Candidates;
use super::decode_load::DecodeLoad;
use super::fleet_view::{FleetView, decode_tokens};
use super::pools::{Pool, PoolKey};
use super::ranks::{Load, Rank};
use super::route::Group;
use crate::cache::{History, capacity};

/// Requests come and go, so that even ranks with equal shares differ by a few at any moment.
const TURNS_OF_SLACK: u64 = 8;

pub type Decode = Rank<DecodeLoad>;

impl Decode {
    /// The tokens that its prefix cache is believed to hold.
    pub fn cache_tokens(&self) -> u64 {
        self.load.appends.guesses.trusted_capacity(capacity(self.at.instance.cache_tokens()))
    }

    /// The leading blocks of a turn that it will still hold when a leg sent now is admitted.
    pub fn held(&self, history: &History) -> usize {
        let room = self.cache_tokens().saturating_sub(self.load.arriving_tokens);
        let cache = &self.load.cache;
        if cache.would_keep(history, room) { cache.held(history) } else { 0 }
    }
}

impl<'a> FleetView<'a> {
    fn reserved_pools(&self) -> impl Iterator<Item = (PoolKey, &'a Pool)> {
        let keys = self.reserved.iter().filter_map(|group| group.decodes);
        keys.filter_map(|key| Some((key, self.decodes.pools().get(key)?)))
    }

    pub fn choose_decode(
        &self,
        group: &'a Group,
        demand: &Demand,
        tokens: u64,
        rng: &mut fastrand::Rng,
    ) -> Option<&'a Decode> {
        let candidates = Candidates::new(self.decodes, group.decodes.as_slice());
        let least = candidates.least_penalty(&demand.avoid, self.now);
        let is_sound = |rank: &Decode| rank.penalty(&demand.avoid, self.now) == least;
        self.choose_decode_among(group, demand, tokens, is_sound, rng)
    }

    pub fn choose_decode_among(
        &self,
        group: &'a Group,
        demand: &Demand,
        tokens: u64,
        is_sound: impl Fn(&Decode) -> bool,
        rng: &mut fastrand::Rng,
    ) -> Option<&'a Decode> {
        let pool = self.decodes.pools().get(group.decodes?)?;
        // This only saves finding out rank by rank that all are reserved.
        if self.reserved_pools().any(|(key, other)| key == pool.whole || other.ranks == pool.ranks)
        {
            return None;
        }
        let candidates = Candidates::new(self.decodes, group.decodes.as_slice());
        let is_usable = |rank: &Decode| is_sound(rank) && self.has_room(rank, tokens);
        let room_for = (!self.is_passed_over).then_some(tokens);
        self.options.decode_policy.choose(&candidates, is_usable, room_for, demand.session, rng)
    }

    pub fn has_room(&self, rank: &Decode, tokens: u64) -> bool {
        let mut limits = self.options.decode;
        let stated = rank.at.instance.profile.flags.and_then(|flags| flags.max_sequences);
        limits.max_sequences = limits.max_sequences.or(stated);
        rank.load.has_room(tokens, self.ignored(rank), rank.capacity(), limits, self.now)
            && !self.reserved_pools().any(|(_, other)| other.contains(rank.key))
    }

    pub fn is_in(&self, group: &Group, decode: &Decode) -> bool {
        Candidates::new(self.decodes, group.decodes.as_slice()).contains(decode.key)
    }

    /// The rank that a conversation is on, if it can take this turn and is not far the busiest.
    pub fn home_decode(
        &self,
        demand: &Demand,
        history: &History,
        affinity: Affinity,
        rng: &mut fastrand::Rng,
    ) -> Option<&'a Decode> {
        let home = match history.decode() {
            Some(slot) => self.decodes.in_slot(slot)?,
            None => self.agreed_decode(demand, affinity)?,
        };
        let tokens = decode_tokens(demand, affinity.hot);
        let groups = &self.route.groups;
        let is_usable = groups.iter().any(|group| self.is_in(group, home))
            && home.penalty(&demand.avoid, self.now) == 0
            && self.has_room(home, tokens);
        if !is_usable {
            return None;
        }
        let others = groups.iter().filter_map(|x| self.choose_decode(x, demand, tokens, rng));
        let lightest = others.map(|rank| rank.load.tokens()).min()?;
        let may_append = self.may_append_on(home) && home.held(history) > 0;
        // A turn that may skip prefill loses far more by moving than one that gets a pair anyway.
        // Replicas that are cut off would each move it to a rank of their own.
        let most = if may_append || self.agreement >= 1.0 {
            2 * lightest + TURNS_OF_SLACK * tokens
        } else {
            lightest + tokens
        };
        (home.load.tokens() <= most).then_some(home)
    }
}
