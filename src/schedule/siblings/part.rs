//! Keeps apart the siblings' part of each rank's load, which the rank counts with its own.

use crate::schedule::ranks::{Load, Rank, RankKey, Ranks};

#[derive(Debug, Clone, Copy, Default)]
pub struct Totals {
    pub requests: usize,
    pub sequences: usize,
    pub tokens: u64,
}

impl<L: Load> Rank<L> {
    pub(super) fn totals(&self) -> Totals {
        let load = &self.load;
        Totals { requests: load.requests(), sequences: load.sequences(), tokens: load.tokens() }
    }

    /// Takes all that has changed since `before` to be the doing of siblings.
    pub(super) fn ascribe_to_siblings(&mut self, before: Totals) {
        let after = self.totals();
        let part = &mut self.siblings;
        part.requests = (part.requests + after.requests).saturating_sub(before.requests);
        part.sequences = (part.sequences + after.sequences).saturating_sub(before.sequences);
        part.tokens = (part.tokens + after.tokens).saturating_sub(before.tokens);
    }

    pub fn own_requests(&self) -> usize {
        self.load.requests().saturating_sub(self.siblings.requests)
    }
}

impl<L: Load> Ranks<L> {
    pub(super) fn update_for_sibling<R>(
        &mut self,
        key: RankKey,
        change: impl FnOnce(&mut Rank<L>) -> R,
    ) -> Option<R> {
        self.update(key, |rank| {
            let before = rank.totals();
            let result = change(rank);
            rank.ascribe_to_siblings(before);
            result
        })
    }
}
