//! The ranks of some pools, and ways to find the best of them without looking at all.

use std::time::Instant;

use super::orders::Orders;
use super::pools::{LARGEST_SCANNED_POOL, Pool, PoolKey};
use super::ranks::{Load, Rank, RankKey, Ranks};
use crate::fleet::InstanceId;

pub struct Candidates<'a, L> {
    ranks: &'a Ranks<L>,
    pools: &'a [PoolKey],
}

impl<'a, L: Load> Candidates<'a, L> {
    pub fn new(ranks: &'a Ranks<L>, pools: &'a [PoolKey]) -> Self {
        Self { ranks, pools }
    }

    fn pools(&self) -> impl Iterator<Item = &'a Pool> + Clone + use<'a, L> {
        let ranks = self.ranks;
        self.pools.iter().filter_map(move |key| ranks.pools().get(*key))
    }

    /// The same candidates, one pool at a time.
    pub fn by_pool(&self) -> impl Iterator<Item = Self> {
        self.pools.chunks(1).map(|pool| Self::new(self.ranks, pool))
    }

    pub fn all(&self) -> impl Iterator<Item = &'a Rank<L>> + Clone + use<'a, L> {
        let ranks = self.ranks;
        self.pools().flat_map(|pool| &pool.ranks).filter_map(move |key| ranks.get(*key))
    }

    pub fn len(&self) -> usize {
        self.pools().map(|pool| pool.ranks.len()).sum()
    }

    pub fn contains(&self, rank: RankKey) -> bool {
        self.pools().any(|pool| pool.contains(rank))
    }

    /// Whether any pool is too large to scan for each request.
    pub fn is_large(&self) -> bool {
        self.pools().any(|pool| pool.ranks.len() > LARGEST_SCANNED_POOL)
    }

    pub fn least_penalty(&self, avoid: &[InstanceId], now: Instant) -> usize {
        let mut least = None;
        for rank in self.all() {
            match rank.penalty(avoid, now) {
                0 => return 0,
                penalty => least = Some(penalty.min(least.unwrap_or(penalty))),
            }
        }
        least.unwrap_or(0)
    }

    pub fn draw(&self, rng: &mut fastrand::Rng) -> Option<&'a Rank<L>> {
        let mut position = rng.usize(..self.len().max(1));
        for pool in self.pools() {
            match pool.ranks.get(position) {
                Some(key) => return self.ranks.get(*key),
                None => position -= pool.ranks.len(),
            }
        }
        None
    }

    /// The usable ranks of each small pool, and the first `count` usable ones of each large pool,
    /// in an order of its class.
    pub fn shortlist<I: Iterator<Item = RankKey>>(
        &self,
        order: impl Fn(&'a Orders) -> I,
        count: usize,
        is_usable: impl Fn(&Rank<L>) -> bool,
    ) -> Vec<&'a Rank<L>> {
        let ranks = self.ranks;
        let usable = |key| ranks.get(key).filter(|rank| is_usable(rank));
        let mut found = Vec::new();
        for pool in self.pools() {
            let whole = ranks.pools().get(pool.whole).unwrap_or(pool);
            match &whole.orders {
                Some(orders) if pool.ranks.len() > LARGEST_SCANNED_POOL => {
                    let is_whole = pool.ranks.len() == whole.ranks.len();
                    let members = order(orders).filter(|key| is_whole || pool.contains(*key));
                    found.extend(members.filter_map(usable).take(count));
                }
                _ => found.extend(pool.ranks.iter().copied().filter_map(usable)),
            }
        }
        found
    }
}
