//! The latest answered requests of all replicas, from which a new one learns where prefixes are.

use std::collections::{BTreeSet, VecDeque};

use super::hint::{Placed, ReplicaId};

const MOST_PROMPTS: usize = 8192;
/// Four MiB, or about a thousand prompts of 100,000 tokens.
const MOST_BLOCKS: usize = 1 << 19;

#[derive(Debug, Default)]
pub struct Journal {
    /// Oldest first.
    prompts: VecDeque<Placed>,
    ids: BTreeSet<(ReplicaId, u64)>,
    blocks: usize,
}

impl Journal {
    pub fn has(&self, placed: &Placed) -> bool {
        self.ids.contains(&placed.id)
    }

    pub fn record(&mut self, placed: Placed) {
        if placed.booking.prompt.blocks.is_empty() || !self.ids.insert(placed.id) {
            return;
        }
        self.blocks += placed.booking.prompt.blocks.len();
        self.prompts.push_back(placed);
        while (self.prompts.len() > MOST_PROMPTS || self.blocks > MOST_BLOCKS)
            && let Some(oldest) = self.prompts.pop_front()
        {
            self.blocks -= oldest.booking.prompt.blocks.len();
            self.ids.remove(&oldest.id);
        }
    }

    /// The ids go too, so a replica that has not forgotten them could tell of them again.
    pub fn forget(&mut self, is_lost: impl Fn(&Placed) -> bool) {
        let all = std::mem::take(self).prompts;
        all.into_iter().filter(|placed| !is_lost(placed)).for_each(|placed| self.record(placed));
    }

    pub fn all(&self) -> impl Iterator<Item = &Placed> {
        self.prompts.iter()
    }
}
