//! The ranks of one role, with their load and health. It keeps their pools and orders up to date.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Instant;

use super::breaker::Breaker;
use super::meter::Meter;
use super::orders::{Orders, Standing, Weight};
use super::pools::{LARGEST_SCANNED_POOL, PoolKey, Pools};
use super::pulse::Pulse;
use super::siblings::Totals;
use super::slab::{Key, Slab};
use super::{Policy, RankLoad, RankRef};
use crate::fleet::{InstanceId, Member};

pub type RankKey = Key;

/// More than all else together: a hung rank is the last resort.
pub const HUNG_PENALTY: usize = 1 << 16;

/// The work on one rank, as far as both roles count it alike.
pub trait Load: Default {
    /// What drain waits for.
    fn requests(&self) -> usize;
    /// The requests that the engine is probably still working on.
    fn sequences(&self) -> usize;
    fn tokens(&self) -> u64;
    /// When it should run out of work, if it has any and its speed is known.
    fn idle_at(&self) -> Option<Instant>;
    /// The engine has died since, and so has lost its cache.
    fn restarted(&mut self);
}

#[derive(Debug)]
pub struct Rank<L> {
    pub key: RankKey,
    pub at: RankRef,
    pub load: L,
    /// The part of `load` that other replicas have told of.
    pub siblings: Totals,
    /// The number of the placement that it was last chosen for.
    pub last_used: u64,
    pub breaker: Breaker,
    pub pulse: Pulse,
    pub meter: Meter,
    /// As its instance is. A rank that is beyond hope is in no pool even so.
    pub is_serving: bool,
    pub is_down: bool,
    /// The pool of its whole class, while it serves.
    class: Option<PoolKey>,
    /// Where it is filed in the orders of that class.
    standing: Option<Standing>,
    died: Option<Instant>,
}

/// Breaks a tie. The rank that was used longest ago goes first, and then the first to register.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct Turn {
    last_used: u64,
    instance: InstanceId,
    rank: u32,
}

/// The lowest is the least loaded.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct LoadScore {
    tokens: u64,
    turn: Turn,
}

impl<L: Load> Rank<L> {
    /// Ranks with a higher penalty are used only when there are no others.
    pub fn penalty(&self, avoid: &[InstanceId], now: Instant) -> usize {
        let failed_here = avoid.iter().filter(|id| **id == self.at.instance.id).count();
        let is_set_aside = self.breaker.is_ejected(now)
            || (self.breaker.is_on_probation(now) && self.own_requests() > 0);
        let hung = if self.pulse.hung_since.is_some() { HUNG_PENALTY } else { 0 };
        2 * failed_here + usize::from(is_set_aside) + hung
    }

    pub fn is_lost(&self) -> bool {
        self.is_down || self.pulse.hung_since.is_some()
    }

    pub fn turn(&self) -> Turn {
        Turn { last_used: self.last_used, instance: self.at.instance.id, rank: self.at.rank }
    }

    pub fn load_score(&self) -> LoadScore {
        LoadScore { tokens: self.load.tokens(), turn: self.turn() }
    }

    pub fn capacity(&self) -> Option<u64> {
        self.at.instance.profile.capacity.rank_tokens
    }
}

#[derive(Debug)]
pub struct Ranks<L> {
    ranks: Slab<Rank<L>>,
    /// In the order of their DP ranks.
    by_instance: HashMap<InstanceId, Vec<RankKey>>,
    pools: Pools,
    policy: Policy,
    max_sequences: Option<usize>,
}

impl<L: Load> Ranks<L> {
    pub fn new(policy: Policy, max_sequences: Option<usize>) -> Self {
        Self {
            ranks: Slab::default(),
            by_instance: HashMap::new(),
            pools: Pools::default(),
            policy,
            max_sequences,
        }
    }

    /// Serving or not.
    pub fn len(&self) -> usize {
        self.ranks.len()
    }

    pub fn pools(&self) -> &Pools {
        &self.pools
    }

    pub fn get(&self, key: RankKey) -> Option<&Rank<L>> {
        self.ranks.get(key)
    }

    pub fn in_slot(&self, slot: u32) -> Option<&Rank<L>> {
        self.ranks.in_slot(slot)
    }

    pub fn find(&self, rank: &RankRef) -> Option<&Rank<L>> {
        self.get(*self.by_instance.get(&rank.instance.id)?.get(rank.rank as usize)?)
    }

    pub fn of_instance(&self, id: InstanceId) -> impl Iterator<Item = &Rank<L>> {
        self.by_instance.get(&id).into_iter().flatten().filter_map(|key| self.get(*key))
    }

    /// Changes a rank, and files it by its new load. `None` if it has left the fleet.
    pub fn update<R>(&mut self, key: RankKey, change: impl FnOnce(&mut Rank<L>) -> R) -> Option<R> {
        let rank = self.ranks.get_mut(key)?;
        let result = change(rank);
        if rank.standing.is_some() {
            self.file(key);
        }
        Some(result)
    }

    pub fn update_at(&mut self, at: &RankRef, change: impl FnOnce(&mut Rank<L>)) {
        if let Some(key) = self.find(at).map(|rank| rank.key) {
            self.update(key, change);
        }
    }

    pub fn all(&self) -> impl Iterator<Item = &Rank<L>> {
        self.ranks.values()
    }

    /// Takes the ranks that have hung for long out of their pools, and puts back those that work.
    pub fn follow_pulses(&mut self, now: Instant) {
        let is_wanted = |rank: &Rank<L>| rank.is_serving && !rank.pulse.is_beyond_hope(now);
        let changed = self.all().filter(|rank| is_wanted(rank) != rank.class.is_some());
        for (key, is_wanted) in changed.map(|x| (x.key, is_wanted(x))).collect::<Vec<_>>() {
            if is_wanted {
                self.start_serving(key)
            } else {
                self.stop_serving(key)
            };
        }
    }

    pub fn has_rank_beyond_hope(&self) -> bool {
        self.all().any(|rank| rank.is_serving && rank.class.is_none())
    }

    /// For a change that leaves every load as it is.
    pub fn for_each(&mut self, change: impl FnMut(&mut Rank<L>)) {
        self.ranks.values_mut().for_each(change);
    }

    /// Puts a rank in its place in the orders of its class, if that has any.
    fn file(&mut self, key: RankKey) -> Option<()> {
        let rank = self.ranks.get_mut(key)?;
        let orders = self.pools.get_mut(rank.class?)?.orders.as_mut()?;
        let is_full = self.max_sequences.is_some_and(|most| rank.load.sequences() >= most);
        let standing = Standing {
            weight: Weight { is_full, tokens: rank.load.tokens(), last_used: rank.last_used },
            turn: (self.policy == Policy::RoundRobin).then_some(rank.last_used),
            idle_at: rank.load.idle_at().filter(|_| self.policy == Policy::CacheAware),
            capacity: rank.capacity().unwrap_or(u64::MAX),
        };
        orders.refile(key, rank.standing.replace(standing), Some(standing));
        Some(())
    }

    fn start_serving(&mut self, key: RankKey) -> Option<()> {
        let rank = self.ranks.get_mut(key)?;
        let class = self.pools.class_of(&rank.at);
        self.pools.join(class, key, &rank.at.instance);
        rank.class = Some(class);
        let pool = self.pools.get_mut(class)?;
        if pool.orders.is_none() && pool.ranks.len() > LARGEST_SCANNED_POOL {
            pool.orders = Some(Orders::default());
            for member in pool.ranks.clone() {
                self.file(member);
            }
        }
        self.file(key)
    }

    fn stop_serving(&mut self, key: RankKey) -> Option<()> {
        let rank = self.ranks.get_mut(key)?;
        let class = rank.class.take()?;
        if let Some(orders) = &mut self.pools.get_mut(class)?.orders {
            orders.refile(key, rank.standing.take(), None);
        }
        self.pools.leave(class, key, &rank.at.instance);
        Some(())
    }

    /// Follows one member. A rank that it had before keeps its load. True if routing changes.
    pub fn sync_member(&mut self, member: &Member) -> bool {
        let instance = &member.instance;
        let is_current = |rank: &Rank<L>| {
            Arc::ptr_eq(&rank.at.instance, instance)
                && rank.is_serving == member.is_serving()
                && rank.is_down == member.is_down()
                && rank.died == member.died
        };
        if self.of_instance(instance.id).next().is_some_and(is_current) {
            return false;
        }
        let mut keys = self.by_instance.remove(&instance.id).unwrap_or_default();
        for key in &keys {
            self.stop_serving(*key);
        }
        for surplus in keys.split_off(keys.len().min(instance.ranks as usize)) {
            self.ranks.remove(surplus);
        }
        for rank in keys.len() as u32..instance.ranks {
            keys.push(self.ranks.insert_with(|key| Rank {
                key,
                at: RankRef { instance: instance.clone(), rank },
                load: L::default(),
                siblings: Totals::default(),
                last_used: 0,
                breaker: Breaker::default(),
                pulse: Pulse::default(),
                meter: Meter::default(),
                is_serving: false,
                is_down: false,
                class: None,
                standing: None,
                died: member.died,
            }));
        }
        for key in &keys {
            self.update(*key, |rank| {
                rank.at.instance = instance.clone();
                rank.is_serving = member.is_serving();
                rank.is_down = member.is_down();
                if rank.died != member.died {
                    rank.died = member.died;
                    rank.breaker = Breaker::default();
                    rank.pulse = Pulse::default();
                    rank.load.restarted();
                }
            });
            if member.is_serving() {
                self.start_serving(*key);
            }
        }
        self.by_instance.insert(instance.id, keys);
        true
    }

    pub fn remove_member(&mut self, id: InstanceId) {
        for key in self.by_instance.remove(&id).unwrap_or_default() {
            self.stop_serving(key);
            self.ranks.remove(key);
        }
    }

    /// With a `partner`, either could have caused it. The last rank in service is never ejected, as
    /// nothing could take its place.
    pub fn record_failure(&mut self, failed: &RankRef, partner: Option<RankKey>, now: Instant) {
        let Some(key) = self.find(failed).map(|rank| rank.key) else { return };
        let in_service = |rank: &Rank<L>| rank.class.is_some() && !rank.breaker.is_ejected(now);
        let may_eject = self.ranks.values().any(|rank| rank.key != key && in_service(rank));
        self.update(key, |Rank { at, breaker, .. }| {
            let was_ejected = breaker.is_ejected(now);
            match partner {
                Some(partner) => breaker.fail_with(partner, may_eject, now),
                None => breaker.fail(may_eject, now),
            }
            if !was_ejected && breaker.is_ejected(now) {
                let name = at.instance.name();
                tracing::warn!("ejected {name} rank {} for a while: it keeps failing", at.rank);
            }
        });
    }

    pub fn loads(&self, id: InstanceId, now: Instant) -> Vec<RankLoad> {
        self.of_instance(id).map(|rank| RankLoad::of(rank, now)).collect()
    }
}
