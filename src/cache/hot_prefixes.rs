//! Finds prefixes with more traffic than one rank should carry, such as a common system prompt.
//!
//! A prefix is named by the block at which requests stop matching. In a conversation that block
//! moves on with each turn, so only a prefix that many requests branch from is counted twice.

use std::collections::{BTreeSet, HashMap, VecDeque};

/// Its length in blocks, and the hash of the last.
type PrefixKey = (usize, u64);

#[derive(Debug, Default)]
pub struct HotPrefixes {
    recent: VecDeque<Option<PrefixKey>>,
    counts: HashMap<PrefixKey, usize>,
    hot: BTreeSet<PrefixKey>,
}

impl HotPrefixes {
    /// Notes the blocks of a request that some rank had. `share` is `Params::hot_requests`.
    pub fn record(&mut self, matched: &[u64], share: usize, ranks: usize) {
        let prefix = matched.last().map(|last| (matched.len(), *last));
        self.recent.push_back(prefix);
        if let Some(prefix) = prefix {
            let count = self.counts.entry(prefix).or_default();
            *count += 1;
            self.hot.extend((*count == share).then_some(prefix));
        }
        while self.recent.len() > share * ranks.max(2) {
            let Some(Some(old)) = self.recent.pop_front() else { continue };
            let left = self.counts.remove(&old).unwrap_or(1) - 1;
            self.counts.extend((left > 0).then_some((old, left)));
            if left < share {
                self.hot.remove(&old);
            }
        }
    }

    /// How many leading blocks of a prompt are hot.
    pub fn longest(&self, blocks: &[u64]) -> usize {
        let is_its = |(length, last): &&PrefixKey| blocks.get(length - 1) == Some(last);
        self.hot.iter().rev().find(is_its).map_or(0, |(length, _)| *length)
    }
}
