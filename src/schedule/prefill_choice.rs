//! How `cache_aware` weighs a prefill rank's cached prefix against its backlog.

use std::cmp::Reverse;
use std::time::{Duration, Instant};

use super::Demand;
use super::affinity::{Affinity, Holder};
use super::candidates::Candidates;
use super::fleet_view::FleetView;
use super::latency::{Latency, PromptWork};
use super::pairs::Need;
use super::prefill_load::PrefillLoad;
use super::ranks::{Load, Rank, RankKey, Turn};

/// A recomputed prefix delays its own request and everyone behind it.
pub const RECOMPUTE_WEIGHT: u64 = 8;
/// No request waits longer than this for a better rank while another is open, unless that rank has
/// its prefix and is working. To recompute a long prefix slows all that wait, so that they give up
/// theirs too, and the fleet collapses.
const LONGEST_WAIT_FOR_BETTER: Duration = Duration::from_secs(10);
/// Waiting can leave an open rank's batch short. So a closed rank that offers no cached prefix is
/// waited for only if the open ones have this many times its backlog.
const MARGIN_TO_WAIT: u64 = 2;
/// Or a client whose every request outranks its last would never find a rank closed.
const WINDOWS_PASSED: u64 = 2;
/// In a large pool, how many ranks are considered for each reason: light, nearly idle, or a holder.
const SHORTLISTED: usize = 3;
/// The entries of the table of holders that are read for one request.
const MOST_HOLDERS_READ: usize = 16;

type Prefill = Rank<PrefillLoad>;

/// A rank to consider, and how many of the prompt's leading blocks it is known to have.
pub struct Match<'a> {
    rank: &'a Prefill,
    blocks: usize,
}

impl Match<'_> {
    /// The same, with what the rank probably keeps beyond its index.
    fn expected_blocks(&self, affinity: Affinity) -> usize {
        let cache = &self.rank.load.cache;
        cache.expected_blocks(self.blocks, cache.once_sent(affinity.home))
    }
}

/// The lowest is the best. Each field only breaks a tie in those before it.
#[derive(Debug, PartialEq, Eq, PartialOrd, Ord)]
struct PrefillScore {
    /// The tokens ahead of the request, plus its own uncached ones by their weight.
    cost: u64,
    is_closed: bool,
    matched: Reverse<usize>,
    requests: usize,
    turn: Turn,
}

/// What a prefill would take over a request.
pub struct Offer {
    /// From now to its reply.
    pub seconds: f64,
    pub latency: Latency,
}

pub enum PrefillChoice<'a> {
    Open(&'a Prefill),
    /// The rank is named if the request waits for its short backlog, and not for its cache.
    Wait(Option<RankKey>),
}

impl<'a> PrefillChoice<'a> {
    pub fn open(&self) -> Option<&'a Prefill> {
        if let Self::Open(rank) = self { Some(rank) } else { None }
    }
}

impl<'a> FleetView<'a> {
    fn is_open(&self, rank: &Prefill, remaining: u64) -> bool {
        let remaining = remaining.saturating_sub(self.ignored(rank).tokens);
        remaining <= rank.load.window().max(self.least_window)
    }

    /// Work of a worse priority closes no rank, or the engine's own scheduler would never see both.
    fn is_open_to(&self, demand: &Demand, rank: &Prefill, remaining: u64) -> bool {
        let load = &rank.load;
        let own = demand.standing.priority;
        let behind = load.tokens_behind(self.overtaken.map_or(own, |overtaken| overtaken.max(own)));
        let most = WINDOWS_PASSED * load.window().max(self.least_window);
        self.is_open(rank, remaining.saturating_sub(behind.min(most)))
    }

    fn claimed(&self, prefill: RankKey) -> u64 {
        self.claims.iter().filter(|claim| claim.rank == prefill).map(|claim| claim.tokens).sum()
    }

    /// Whether a request that arrived at `since` may still wait for a closed rank.
    fn may_wait(
        &self,
        demand: &Demand,
        since: Instant,
        load: &PrefillLoad,
        has_prefix: bool,
    ) -> bool {
        let is_young = self.now.saturating_duration_since(since) < LONGEST_WAIT_FOR_BETTER;
        let is_working = || !load.is_overdue(LONGEST_WAIT_FOR_BETTER, self.now);
        !demand.retry && (is_young || has_prefix && is_working())
    }

    fn all_prefills(&self) -> Candidates<'a, PrefillLoad> {
        Candidates::new(self.prefills, &self.route.prefills)
    }

    /// The ranks of a large pool that probably have the least left to do. Tokens alone would miss
    /// one that has nearly finished a long prompt.
    fn least_busy(
        &self,
        pool: &Candidates<'a, PrefillLoad>,
        is_usable: impl Fn(&Prefill) -> bool,
    ) -> Vec<&'a Prefill> {
        let mut found = pool.shortlist(|orders| orders.lightest(None), SHORTLISTED, &is_usable);
        found.extend(pool.shortlist(
            |orders| orders.nearly_idle(SHORTLISTED, self.now),
            usize::MAX,
            &is_usable,
        ));
        found
    }

    /// The fewest remaining tokens on any prefill that will take a request now. It is 0 where no
    /// request waits for a prefill.
    pub fn best_opening(&self) -> Option<u64> {
        if !self.options.is_cache_aware() || self.route.prefills.is_empty() {
            return Some(0);
        }
        let opening = |rank: &Prefill| {
            Some(rank.load.remaining(self.now)).filter(|left| self.is_open(rank, *left))
        };
        let prefills = self.all_prefills();
        if prefills.is_large() {
            self.least_busy(&prefills, |_| true).into_iter().filter_map(opening).min()
        } else {
            prefills.all().filter_map(opening).min()
        }
    }

    /// The least busy ranks of large pools, and those that probably hold most of the prompt.
    fn shortlist(&self, demand: &Demand) -> Vec<&'a Prefill> {
        let prefills = self.all_prefills();
        let blocks = &demand.prompt.blocks;
        let home = self.homes.find(blocks, 0).map(|home| home.cache.rank);
        let mut found: Vec<&Prefill> = Vec::new();
        for slot in home.into_iter().chain(self.holders.find(blocks).take(MOST_HOLDERS_READ)) {
            if found.len() == SHORTLISTED {
                break;
            }
            if found.iter().all(|rank| rank.key.slot != slot) {
                found.extend(self.prefills.in_slot(slot).filter(|x| prefills.contains(x.key)));
            }
        }
        for pool in prefills.by_pool() {
            let least = pool.least_penalty(&demand.avoid, self.now);
            found.extend(self.least_busy(&pool, |x| x.penalty(&demand.avoid, self.now) == least));
        }
        found.sort_unstable_by_key(|rank| rank.key);
        found.dedup_by_key(|rank| rank.key);
        found
    }

    /// Looks a prompt up on every rank that is worth considering.
    pub fn matches(&self, demand: &Demand) -> Vec<Match<'a>> {
        let look_up = |rank: &'a Prefill| Match {
            rank,
            blocks: rank.load.cache.matched(&demand.prompt.blocks),
        };
        let prefills = self.all_prefills();
        if !self.options.is_cache_aware() {
            Vec::new()
        } else if prefills.is_large() && !self.pairs.tells_apart(Need::of(demand)) {
            self.shortlist(demand).into_iter().map(look_up).collect()
        } else {
            let mut matches = Vec::with_capacity(prefills.len());
            matches.extend(prefills.all().map(look_up));
            matches
        }
    }

    pub fn affinity(&self, demand: &Demand, matches: &[Match]) -> Affinity {
        let blocks = &demand.prompt.blocks;
        let mut affinity = Affinity::default();
        if matches.is_empty() {
            return affinity;
        }
        for found in matches {
            if found.blocks > affinity.hot && self.hot.is_hot(blocks[found.blocks - 1]) {
                affinity.hot = found.blocks;
            }
            affinity.consider(found.rank.key, found.blocks);
        }
        affinity.home = self.homes.find(blocks, affinity.matched());
        for found in matches {
            let cache = &found.rank.load.cache;
            let once_sent = cache.once_sent(affinity.home);
            if once_sent > 0 {
                affinity.consider(found.rank.key, cache.expected_blocks(found.blocks, once_sent));
            }
        }
        affinity
    }

    /// The offer of the rank that the request would get, open or not.
    pub fn best_offer(
        &self,
        demand: &Demand,
        matches: &[Match],
        affinity: Affinity,
    ) -> Option<Offer> {
        let uncached_on = |found: &Match| demand.prompt.uncached(found.expected_blocks(affinity));
        let cost = |found: &&Match| {
            found.rank.load.remaining(self.now) + RECOMPUTE_WEIGHT * uncached_on(found)
        };
        let best = matches.iter().min_by_key(cost)?;
        let load = &best.rank.load;
        let work = PromptWork { tokens: demand.prompt.tokens, uncached: uncached_on(best) };
        let seconds = load.seconds_of_backlog(self.now) + load.latency.seconds(work);
        Some(Offer { seconds, latency: load.latency })
    }

    /// A cheap test that the busy rank with a request's prefix still beats the best opening.
    pub fn still_waits(
        &self,
        demand: &Demand,
        affinity: Affinity,
        since: Instant,
        opening: u64,
    ) -> bool {
        let closed = |holder: &Holder| {
            let rank = self.prefills.get(holder.rank?)?;
            let remaining = rank.load.remaining(self.now);
            (!self.is_open_to(demand, rank, remaining)).then_some((rank, remaining))
        };
        let [best, others @ ..] = &affinity.holders;
        let Some((rank, remaining)) = closed(best) else { return false };
        let may_be_avoided =
            self.pairs.tells_apart(Need::of(demand)) || rank.penalty(&demand.avoid, self.now) > 0;
        if may_be_avoided || !self.may_wait(demand, since, &rank.load, best.blocks > affinity.hot) {
            return false;
        }
        let cost =
            |matched: usize| RECOMPUTE_WEIGHT * demand.prompt.uncached(matched.max(affinity.hot));
        let cost_of_waiting = remaining + self.claimed(rank.key) + cost(best.blocks);
        // All the holders before this one are closed, so no open rank has a longer match.
        for holder in others {
            if cost_of_waiting < opening + cost(holder.blocks) {
                return true;
            }
            if closed(holder).is_none() {
                break;
            }
        }
        false
    }

    /// The best of the `matches` that are usable. `since` is when the request arrived.
    pub fn choose_by_cache(
        &self,
        demand: &Demand,
        matches: &[Match<'a>],
        affinity: Affinity,
        since: Instant,
        is_usable: impl Fn(&Prefill) -> bool,
    ) -> PrefillChoice<'a> {
        let agreed = self.agreed_prefill(demand, affinity);
        let score = |found: &Match<'a>| {
            let load = &found.rank.load;
            let remaining = load.remaining(self.now);
            let is_closed = !demand.retry && !self.is_open_to(demand, found.rank, remaining);
            let matched = found.expected_blocks(affinity);
            let agreement = if agreed == Some(found.rank.key) { self.agreement } else { 0.0 };
            let has_prefix = matched > affinity.hot || agreement >= 1.0;
            let ahead = match is_closed {
                false => remaining,
                true if !self.may_wait(demand, since, load, has_prefix) => return None,
                true if has_prefix => remaining + self.claimed(found.rank.key),
                true => MARGIN_TO_WAIT * (remaining + self.claimed(found.rank.key)),
            };
            let uncached = demand.prompt.uncached(matched.max(affinity.hot));
            let spared = (agreement * uncached as f64) as u64;
            let score = PrefillScore {
                cost: ahead + RECOMPUTE_WEIGHT * uncached.saturating_sub(spared),
                is_closed,
                matched: Reverse(matched),
                requests: load.requests(),
                turn: found.rank.turn(),
            };
            Some((score, found.rank))
        };
        let scored = matches.iter().filter(|found| is_usable(found.rank)).filter_map(score);
        match scored.min_by(|(a, _), (b, _)| a.cmp(b)) {
            Some((score, rank)) if !score.is_closed => PrefillChoice::Open(rank),
            Some((score, rank)) if score.matched.0 <= affinity.hot => {
                PrefillChoice::Wait(Some(rank.key))
            }
            _ => PrefillChoice::Wait(None),
        }
    }
}
