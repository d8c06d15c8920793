//! The ranks of one role. A worker is one DP rank of one instance.

use std::collections::HashMap;
use std::time::Instant;

use super::breaker::Breaker;
use crate::fleet::{InstanceId, Member};

pub trait Load: Default {
    fn requests(&self) -> usize;
    fn tokens(&self) -> u64;
    fn restarted(&mut self);
}

use super::RankRef;

impl RankRef {
    fn key(&self) -> (InstanceId, u32) {
        (self.instance.id, self.rank)
    }
}

#[derive(Debug, Clone, Copy, serde::Serialize, serde::Deserialize)]
pub struct RankLoad {
    pub rank: u32,
    pub requests: usize,
    pub tokens: u64,
    pub ejected: bool,
}

#[derive(Debug)]
pub struct Worker<L> {
    pub pick: RankRef,
    pub serving: bool,
    pub load: L,
    /// The ticket that it was last chosen for. The lowest wins a tie.
    pub last_used: u64,
    breaker: Breaker,
    died: Option<Instant>,
}

impl<L> Worker<L> {
    /// Workers with a higher penalty are used only when there are no others.
    pub fn penalty(&self, avoid: &[InstanceId], now: Instant) -> usize {
        let failed_here = avoid.iter().filter(|id| **id == self.pick.instance.id).count();
        2 * failed_here + usize::from(self.breaker.is_ejected(now))
    }
}

/// Sorted by instance and rank.
#[derive(Debug, Default)]
pub struct Workers<L>(pub Vec<Worker<L>>);

impl<L: Load> Workers<L> {
    /// Follows the fleet. A rank that is still there keeps its load.
    pub fn update<'a>(&mut self, members: impl Iterator<Item = &'a Member>) {
        let mut known: HashMap<_, _> = self.0.drain(..).map(|x| (x.pick.key(), x)).collect();
        for member in members {
            for rank in 0..member.instance.ranks {
                let pick = RankRef { instance: member.instance.clone(), rank };
                let (mut load, mut breaker, mut last_used) = <(L, Breaker, u64)>::default();
                if let Some(old) = known.remove(&pick.key()) {
                    (load, last_used) = (old.load, old.last_used);
                    match old.died == member.died {
                        true => breaker = old.breaker,
                        false => load.restarted(),
                    }
                }
                let (serving, died) = (member.is_serving(), member.died);
                self.0.push(Worker { pick, serving, load, last_used, breaker, died });
            }
        }
        self.0.sort_by_key(|worker| worker.pick.key());
    }

    pub fn index_of(&self, pick: &RankRef) -> Option<usize> {
        self.0.binary_search_by_key(&pick.key(), |worker| worker.pick.key()).ok()
    }

    pub fn load_of(&mut self, pick: &RankRef) -> Option<&mut L> {
        self.index_of(pick).map(|index| &mut self.0[index].load)
    }

    pub fn of_instance(&mut self, id: InstanceId) -> &mut [Worker<L>] {
        let start = self.0.partition_point(|worker| worker.pick.instance.id < id);
        let end = self.0.partition_point(|worker| worker.pick.instance.id <= id);
        &mut self.0[start..end]
    }

    pub fn record_success(&mut self, pick: &RankRef) {
        if let Some(index) = self.index_of(pick) {
            self.0[index].breaker = Breaker::default();
        }
    }

    /// True if this ejects the rank, which never happens to the last one in service.
    pub fn record_failure(&mut self, pick: &RankRef, now: Instant) -> bool {
        let Some(index) = self.index_of(pick) else { return false };
        let in_service = |worker: &Worker<L>| worker.serving && !worker.breaker.is_ejected(now);
        let others =
            self.0.iter().enumerate().any(|(at, worker)| at != index && in_service(worker));
        self.0[index].breaker.fail(others, now)
    }

    pub fn span(&self, id: InstanceId) -> std::ops::Range<usize> {
        let start = self.0.partition_point(|worker| worker.pick.instance.id < id);
        start..self.0.partition_point(|worker| worker.pick.instance.id <= id)
    }

    pub fn report(&self, id: InstanceId, now: Instant) -> Vec<RankLoad> {
        let report = |worker: &Worker<L>| RankLoad {
            rank: worker.pick.rank,
            requests: worker.load.requests(),
            tokens: worker.load.tokens(),
            ejected: worker.breaker.is_ejected(now),
        };
        self.0[self.span(id)].iter().map(report).collect()
    }
}
