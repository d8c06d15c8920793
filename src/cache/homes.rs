//! Where each conversation last ran, for long after a rank's prefix index has forgotten it.
//!
//! The index forgets at the GPU's capacity, but a host cache that `/metrics` does not show may
//! hold many times that. A conversation is filed under the last few of its landmarks.

use super::conversations::FEWEST_BLOCKS;
use super::landmarks::{landmarks, slot_of, tag_of};

/// Enough that one is left when a turn rewrites the end of the last, or a slot is overwritten.
const LANDMARKS_FILED: usize = 4;
/// Only the touched pages of its 768 KiB are ever resident.
const SLOTS: usize = 1 << 16;

/// Names the contents of one rank's cache. It changes when they are lost.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct CacheId(pub u32);

/// The cache that last got a prefix, and about how many blocks of it.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Home {
    pub cache: CacheId,
    pub blocks: usize,
}

#[derive(Debug, Default)]
pub struct Homes {
    /// A block's tag, the cache's id, and the blocks of its prompt. Empty until the first prompt.
    slots: Vec<[u32; 3]>,
}

fn long_landmarks(blocks: usize) -> impl Iterator<Item = usize> {
    landmarks(blocks).take_while(|length| *length >= FEWEST_BLOCKS)
}

impl Homes {
    pub fn record(&mut self, blocks: &[u64], cache: CacheId) {
        for length in long_landmarks(blocks.len()).take(LANDMARKS_FILED) {
            if self.slots.is_empty() {
                self.slots = vec![[0; 3]; SLOTS];
            }
            let block = blocks[length - 1];
            self.slots[slot_of(block, SLOTS)] = [tag_of(block), cache.0, blocks.len() as u32];
        }
    }

    /// The cache that last got more than `beyond` of these blocks.
    pub fn find(&self, blocks: &[u64], beyond: usize) -> Option<Home> {
        let mut differs_at = blocks.len() + 1;
        for length in long_landmarks(blocks.len()).take_while(|length| *length > beyond) {
            let block = blocks[length - 1];
            let [tag, cache, filed_length] = *self.slots.get(slot_of(block, SLOTS))?;
            if tag == tag_of(block) {
                // A prompt that ended before the next landmark was most likely the last turn, so
                // all of it is a prefix of this one.
                let whole = Some(filed_length as usize).filter(|filed| *filed < differs_at);
                return Some(Home { cache: CacheId(cache), blocks: whole.unwrap_or(length) });
            }
            differs_at = length;
        }
        None
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_later_turn_or_a_branch_finds_its_home() {
        let mut rng = fastrand::Rng::with_seed(1);
        let mut blocks = |count| (0..count).map(|_| rng.u64(..)).collect::<Vec<_>>();
        let first = blocks(1000);
        let cache = CacheId(7);
        let home = |blocks| Some(Home { cache, blocks });
        let mut homes = Homes::default();
        homes.record(&first, cache);
        assert_eq!(homes.find(&[first.clone(), blocks(5000)].concat(), 0), home(1000));
        assert_eq!(homes.find(&[&first[..700], &blocks(400)].concat(), 0), home(640));
        assert_eq!(homes.find(&first, 1000), None);
        assert_eq!(homes.find(&blocks(1000), 0), None);
    }
}
