//! Where one prompt is cached, as last seen. A queued request keeps it, to save looking again.

use super::ranks::RankKey;
use crate::cache::Home;

const HOLDERS_KEPT: usize = 5;

/// A prefill, and how many of the prompt's leading blocks it is expected to have.
#[derive(Debug, Clone, Copy, Default)]
pub struct Holder {
    /// `None` in a place that no rank with a match has taken.
    pub rank: Option<RankKey>,
    pub blocks: usize,
}

#[derive(Debug, Clone, Copy, Default)]
pub struct Affinity {
    /// Longest match first. No other prefill has a longer match than the last.
    pub holders: [Holder; HOLDERS_KEPT],
    /// The blocks of a prefix so popular that every rank ought to hold it.
    pub hot: usize,
    /// The cache that last got more of the prompt than any rank is known to have.
    pub home: Option<Home>,
}

impl Affinity {
    pub fn best(&self) -> Option<RankKey> {
        self.holders[0].rank
    }

    /// The longest match, in blocks.
    pub fn matched(&self) -> usize {
        self.holders[0].blocks
    }

    /// Notes a match. A rank that is noted twice keeps the longer one.
    pub fn consider(&mut self, rank: RankKey, blocks: usize) {
        let mut moving = Holder { rank: Some(rank), blocks };
        let mut is_placed = false;
        for holder in &mut self.holders {
            let is_earlier_note = holder.rank == Some(rank);
            if is_placed || blocks > holder.blocks {
                std::mem::swap(holder, &mut moving);
                is_placed = true;
            }
            if is_earlier_note {
                break;
            }
        }
    }
}
