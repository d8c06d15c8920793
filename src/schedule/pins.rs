//! Finds the ranks of a demand that names its own place.

use std::time::Instant;

use super::fleet_view::Chosen;
use super::prefill_choice::RECOMPUTE_WEIGHT;
use super::prefill_load::PrefillLoad;
use super::ranks::{Load, Rank, RankKey, Turn};
use super::{Demand, Pin, RankRef, Reason, Scheduler};
use crate::fleet::Instance;
use crate::moriio::Role;

/// The lowest is the best.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
struct PinnedScore {
    is_ejected: bool,
    cost: u64,
    turn: Turn,
}

fn pinned(prefill: Option<RankKey>, decode: Option<RankKey>) -> Chosen {
    Chosen { prefill, decode, reason: Reason::Pinned, append: None }
}

fn alone(role: Role, rank: RankKey) -> Chosen {
    match role {
        Role::Prefill => pinned(Some(rank), None),
        Role::Decode => pinned(None, Some(rank)),
    }
}

impl Scheduler {
    pub(super) fn key_of(&self, rank: &RankRef) -> Option<RankKey> {
        match rank.instance.registration.role {
            Role::Prefill => self.prefills.find(rank).map(|rank| rank.key),
            Role::Decode => self.decodes.find(rank).map(|rank| rank.key),
        }
    }

    /// Whether every rank that a pin names is still in the fleet.
    pub(super) fn has_pinned(&self, pin: &Pin) -> bool {
        match pin {
            Pin::Pair { prefill, decode } => {
                self.prefills.find(prefill).is_some() && self.decodes.find(decode).is_some()
            }
            Pin::Rank(rank) => self.key_of(rank).is_some(),
            Pin::Instance(instance) => {
                self.key_of(&RankRef { instance: instance.clone(), rank: 0 }).is_some()
            }
        }
    }

    pub(super) fn choose_pinned(&self, pin: &Pin, demand: &Demand, now: Instant) -> Option<Chosen> {
        Some(match pin {
            Pin::Pair { prefill, decode } => {
                pinned(Some(self.prefills.find(prefill)?.key), Some(self.decodes.find(decode)?.key))
            }
            Pin::Rank(rank) => alone(rank.instance.registration.role, self.key_of(rank)?),
            Pin::Instance(instance) => {
                alone(instance.registration.role, self.best_rank(instance, demand, now)?)
            }
        })
    }

    fn best_rank(&self, instance: &Instance, demand: &Demand, now: Instant) -> Option<RankKey> {
        match instance.registration.role {
            Role::Prefill => {
                let cost = |rank: &Rank<PrefillLoad>| {
                    let matched = rank.load.cache.matched(&demand.prompt.blocks);
                    rank.load.remaining(now) + RECOMPUTE_WEIGHT * demand.prompt.uncached(matched)
                };
                least(self.prefills.of_instance(instance.id), cost, now)
            }
            Role::Decode => least(self.decodes.of_instance(instance.id), |x| x.load.tokens(), now),
        }
    }
}

fn least<'a, L: Load + 'a>(
    ranks: impl Iterator<Item = &'a Rank<L>>,
    cost: impl Fn(&Rank<L>) -> u64,
    now: Instant,
) -> Option<RankKey> {
    let score = |rank: &&Rank<L>| PinnedScore {
        is_ejected: rank.breaker.is_ejected(now),
        cost: cost(rank),
        turn: rank.turn(),
    };
    ranks.min_by_key(score).map(|rank| rank.key)
}
