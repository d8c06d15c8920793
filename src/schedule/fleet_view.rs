//! Chooses a pair for one request, or says why it should wait.

use std::time::{Duration, Instant};

use super::decode_load::DecodeLoad;
use super::pools::Group;
use super::prefill_load::PrefillLoad;
use super::workers::{Load, Worker};
use super::{Demand, Options, Policy};
use crate::cache::HotPrefixes;
use crate::cache::{CacheId, Homes};

/// A recomputed prefix delays its own request and everyone behind it.
const RECOMPUTE_WEIGHT: u64 = 8;
/// No request waits longer than this for its cache while another rank is free.
const LONGEST_WAIT_FOR_CACHE: Duration = Duration::from_secs(10);

/// Where a prompt is cached, as last seen.
#[derive(Debug, Clone, Copy, Default)]
pub struct Affinity {
    /// The prefill with the longest match, and that match in blocks.
    pub home: Option<usize>,
    pub matched: usize,
    /// The longest match on any other prefill.
    elsewhere: usize,
    /// A prefix so popular that every rank ought to hold it.
    pub hot: usize,
    /// The cache that last got more of the prompt than any index has, and how many blocks.
    former: Option<(CacheId, usize)>,
}

impl Affinity {
    /// How many blocks a rank was once sent, if its index may have forgotten some.
    pub fn once_sent(&self, load: &PrefillLoad) -> usize {
        self.former.filter(|(cache, _)| load.cache_id == Some(*cache)).map_or(0, |(_, sent)| sent)
    }

    fn consider(&mut self, prefill: usize, matched: usize) {
        if matched > self.matched {
            if self.home != Some(prefill) {
                self.elsewhere = self.matched;
            }
            self.home = Some(prefill);
            self.matched = matched;
        } else if self.home != Some(prefill) {
            self.elsewhere = self.elsewhere.max(matched);
        }
    }
}

#[derive(Debug, Clone, Copy)]
pub enum Choice {
    Go { prefill: Option<usize>, decode: Option<usize> },
    WaitForPrefill,
    WaitForDecode,
    NoPair,
}

/// The fleet at one moment, as one model's requests see it.
pub struct Survey<'a> {
    pub prefills: &'a [Worker<PrefillLoad>],
    pub decodes: &'a [Worker<DecodeLoad>],
    pub groups: Vec<Group>,
    pub pinned: bool,
    pub rng: std::cell::RefCell<fastrand::Rng>,
    /// Their decodes are kept for another model's request, which is waiting for room.
    pub reserved: Vec<Group>,
    pub hot: &'a HotPrefixes,
    pub homes: &'a Homes,
    pub options: &'a Options,
    /// Windows are at least this wide, so that a long queue reaches the engines' batches.
    pub least_window: u64,
    /// By prefill: the tokens of requests further ahead that are waiting for it.
    pub claims: Vec<(usize, u64)>,
    pub now: Instant,
}

impl Survey<'_> {
    fn is_open(&self, load: &PrefillLoad, remaining: u64) -> bool {
        self.options.prefill_policy != Policy::CacheAware
            || remaining <= load.window().max(self.least_window)
    }

    fn claimed(&self, prefill: usize) -> u64 {
        self.claims.iter().filter(|(index, _)| *index == prefill).map(|(_, tokens)| tokens).sum()
    }

    fn all_prefills(&self) -> impl Iterator<Item = usize> {
        self.groups.iter().flat_map(|group| group.prefills.iter().copied())
    }

    /// The fewest remaining tokens on any prefill that will take a request now.
    pub fn best_opening(&self) -> Option<u64> {
        let loads = self.all_prefills().map(|index| &self.prefills[index].load);
        let remaining = loads.map(|load| (load, load.remaining(self.now)));
        remaining.filter(|(load, left)| self.is_open(load, *left)).map(|(_, left)| left).min()
    }

    pub fn affinity(&self, ask: &Demand) -> Affinity {
        let (blocks, mut found) = (&ask.prompt.blocks, Affinity::default());
        if self.options.prefill_policy != Policy::CacheAware {
            return found;
        }
        for index in self.all_prefills() {
            let matched = self.prefills[index].load.cache.matched(blocks);
            if matched > found.hot && self.hot.is_hot(blocks[matched - 1]) {
                found.hot = matched;
            }
            found.consider(index, matched);
        }
        found.former = self.homes.find(blocks, found.matched);
        let was_home = |index: &usize| found.once_sent(&self.prefills[*index].load) > 0;
        if let Some(index) = found.former.and_then(|_| self.all_prefills().find(was_home)) {
            let load = &self.prefills[index].load;
            found.consider(
                index,
                load.expected_blocks(load.cache.matched(blocks), found.once_sent(load)),
            );
        }
        found
    }

    /// A cheap test that a request's busy home still beats the best opening.
    pub fn still_waits(
        &self,
        ask: &Demand,
        affinity: Affinity,
        since: Instant,
        opening: u64,
    ) -> bool {
        let Some(home) = affinity.home.filter(|_| self.is_patient(ask, since)) else {
            return false;
        };
        let load = &self.prefills[home].load;
        let remaining = load.remaining(self.now);
        let cost =
            |matched: usize| RECOMPUTE_WEIGHT * ask.prompt.uncached(matched.max(affinity.hot));
        !self.is_open(load, remaining)
            && remaining + self.claimed(home) + cost(affinity.matched)
                < opening + cost(affinity.elsewhere)
    }

    fn is_patient(&self, ask: &Demand, since: Instant) -> bool {
        !ask.retry && self.now.saturating_duration_since(since) < LONGEST_WAIT_FOR_CACHE
    }

    fn least_penalty<L>(&self, workers: &[Worker<L>], among: &[usize], ask: &Demand) -> usize {
        among.iter().map(|index| workers[*index].penalty(&ask.avoid, self.now)).min().unwrap_or(0)
    }

    /// Those of `among` that have failed least.
    fn soundest<'a, L>(
        &'a self,
        workers: &'a [Worker<L>],
        among: &'a [usize],
        ask: &'a Demand,
    ) -> impl Iterator<Item = usize> + Clone {
        let least = self.least_penalty(workers, among, ask);
        among.iter().copied().filter(move |x| workers[*x].penalty(&ask.avoid, self.now) == least)
    }

    fn choose_decode(&self, group: &Group, ask: &Demand, tokens: u64) -> Option<usize> {
        let reserved = self.reserved.iter().any(|other| other.decodes == group.decodes);
        let has_room = |index: &usize| {
            let Worker { load, pick, .. } = &self.decodes[*index];
            let capacity = pick.instance.profile.capacity.rank_tokens;
            self.pinned
                || (!reserved && load.has_room(tokens, capacity, self.options.decode, self.now))
        };
        let candidates = self.soundest(self.decodes, &group.decodes, ask).filter(has_room);
        self.options.decode_policy.choose(
            self.decodes,
            candidates,
            ask.session,
            &mut self.rng.borrow_mut(),
        )
    }

    fn choose_prefill(
        &self,
        group: &Group,
        ask: &Demand,
        affinity: Affinity,
        since: Instant,
    ) -> Option<usize> {
        let hot = affinity.hot;
        let candidates = self.soundest(self.prefills, &group.prefills, ask);
        if self.options.prefill_policy != Policy::CacheAware {
            return self.options.prefill_policy.choose(
                self.prefills,
                candidates,
                ask.session,
                &mut self.rng.borrow_mut(),
            );
        }
        let patient = self.is_patient(ask, since);
        let scored = candidates.filter_map(|index| {
            let Worker { load, last_used, .. } = &self.prefills[index];
            let remaining = load.remaining(self.now);
            let indexed = load.cache.matched(&ask.prompt.blocks);
            let matched = load.expected_blocks(indexed, affinity.once_sent(load));
            let open = ask.retry || self.pinned || self.is_open(load, remaining);
            // A busy rank is worth waiting for only if it holds something that others lack.
            let queued = if open { remaining } else { remaining + self.claimed(index) };
            let score = queued + RECOMPUTE_WEIGHT * ask.prompt.uncached(matched.max(hot));
            let order = (score, !open, usize::MAX - matched, load.requests(), *last_used);
            (open || (patient && matched > hot)).then_some((order, index, open))
        });
        scored.min().and_then(|(_, index, open)| open.then_some(index))
    }

    pub fn choose(&self, ask: &Demand, affinity: Affinity, since: Instant) -> Choice {
        let penalty = |group: &Group| {
            self.least_penalty(self.prefills, &group.prefills, ask)
                + self.least_penalty(self.decodes, &group.decodes, ask)
        };
        let several = self.groups.len() > 1;
        let least = several.then(|| self.groups.iter().map(penalty).min()).flatten();
        let tokens = decode_tokens(ask, affinity);
        let mut best = None;
        let mut otherwise =
            if self.groups.is_empty() { Choice::NoPair } else { Choice::WaitForDecode };
        for group in self.groups.iter().filter(|x| least.is_none_or(|least| penalty(x) == least)) {
            let decode = self.choose_decode(group, ask, tokens);
            if decode.is_none() && !group.decodes.is_empty() {
                continue;
            }
            otherwise = Choice::WaitForPrefill;
            let prefill = self.choose_prefill(group, ask, affinity, since);
            if prefill.is_some() || group.prefills.is_empty() {
                let order =
                    decode.map(|x| (self.decodes[x].load.tokens(), self.decodes[x].last_used));
                best = best.into_iter().chain([(order, prefill, decode)]).min();
            }
        }
        best.map_or(otherwise, |(_, prefill, decode)| Choice::Go { prefill, decode })
    }
}

/// What a request adds to a decode. A hot prefix is held there once for all.
pub fn decode_tokens(ask: &Demand, affinity: Affinity) -> u64 {
    ask.prompt.uncached(affinity.hot) + ask.output_tokens
}
