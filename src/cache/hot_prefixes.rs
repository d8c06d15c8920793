//! Finds prefixes with more traffic than one rank should carry, such as a common system prompt.
//!
//! A prefix is named by the block at which requests stop matching. In a conversation that block
//! moves on with each turn, so only a prefix that many requests branch from is counted twice.

use std::collections::{HashMap, VecDeque};

/// A rank's fair share of the recent requests that are remembered.
const REQUESTS_PER_RANK: usize = 8;

#[derive(Debug, Default)]
pub struct HotPrefixes {
    recent: VecDeque<Option<u64>>,
    counts: HashMap<u64, usize>,
}

impl HotPrefixes {
    pub fn record(&mut self, prefix: Option<u64>, ranks: usize) {
        self.recent.push_back(prefix);
        if let Some(prefix) = prefix {
            *self.counts.entry(prefix).or_default() += 1;
        }
        while self.recent.len() > REQUESTS_PER_RANK * ranks.max(2) {
            let Some(Some(old)) = self.recent.pop_front() else { continue };
            match self.counts.get_mut(&old) {
                Some(count) if *count > 1 => *count -= 1,
                _ => drop(self.counts.remove(&old)),
            }
        }
    }

    pub fn is_hot(&self, prefix: u64) -> bool {
        self.counts.get(&prefix).is_some_and(|count| *count >= REQUESTS_PER_RANK)
    }
}
