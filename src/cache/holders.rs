//! Names a few ranks that may hold a prefix, for fleets too large to ask every rank's index.
//!
//! An entry is only a hint, which the rank's own index confirms. So none is ever removed.

use super::landmarks::{landmarks, slot_of, tag_of};

/// Twelve MiB, of which only the touched pages are ever resident.
const SLOTS: usize = 1 << 20;

/// A block's tag, and the last two ranks that it went to. A plain array is allocated as zero pages.
type Slot = [u32; 3];

#[derive(Debug, Default)]
pub struct Holders {
    /// Empty until the first prompt.
    slots: Vec<Slot>,
}

impl Holders {
    pub fn record(&mut self, blocks: &[u64], rank: u32) {
        for length in landmarks(blocks.len()) {
            if self.slots.is_empty() {
                self.slots = vec![[0; 3]; SLOTS];
            }
            let block = blocks[length - 1];
            let slot = &mut self.slots[slot_of(block, SLOTS)];
            let [tag, latest, _] = *slot;
            if tag != tag_of(block) {
                *slot = [tag_of(block), rank, rank];
            } else if latest != rank {
                *slot = [tag, rank, latest];
            }
        }
    }

    /// Ranks that were sent a prefix of these blocks, longest prefix first, and with repeats.
    pub fn find(&self, blocks: &[u64]) -> impl Iterator<Item = u32> {
        let filed_under = |length: usize| {
            let block = blocks[length - 1];
            let [tag, latest, earlier] = *self.slots.get(slot_of(block, SLOTS))?;
            (tag == tag_of(block)).then_some([latest, earlier])
        };
        landmarks(blocks.len()).filter_map(filed_under).flatten()
    }
}
