//! Where each conversation last ran, for long after a rank's prefix index has forgotten it.
//!
//! The index forgets at the GPU's capacity, but a host cache that `/metrics` does not show may
//! hold many times that. A conversation is filed under a few of its blocks, its landmarks, at
//! positions that the next turn can name without knowing how long the last one was.

/// Recomputing a shorter prompt costs next to nothing.
const FEWEST_BLOCKS: usize = 8;
/// Enough that one is left when a turn rewrites the end of the last, or a slot is overwritten.
const LANDMARKS_FILED: usize = 4;
/// Three MiB, of which only the touched pages are ever resident.
const SLOTS: usize = 1 << 18;

/// Names one prefill rank's cache. It changes when the engine restarts.
pub type CacheId = u32;

/// A block's tag, the cache that it went to, and the length in blocks of its prompt.
type Slot = [u32; 3];

#[derive(Debug, Default)]
pub struct Homes {
    /// Empty until the first prompt.
    slots: Vec<Slot>,
}

/// The prefix lengths that have only three significant bits, such as 8, 10, 12, 14, 16 and 20.
/// They are at most a quarter apart. The longest comes first.
fn landmarks(blocks: usize) -> impl Iterator<Item = usize> {
    let at_most = |length: usize| {
        let dropped_bits = (length >= FEWEST_BLOCKS).then(|| length.ilog2() - 2)?;
        Some(length >> dropped_bits << dropped_bits)
    };
    std::iter::successors(at_most(blocks), move |length| at_most(length - 1))
}

fn slot_and_tag(block: u64) -> (usize, u32) {
    ((block >> 32) as usize % SLOTS, block as u32 | 1)
}

impl Homes {
    pub fn record(&mut self, blocks: &[u64], cache: CacheId) {
        for length in landmarks(blocks.len()).take(LANDMARKS_FILED) {
            if self.slots.is_empty() {
                self.slots = vec![[0; 3]; SLOTS];
            }
            let (slot, tag) = slot_and_tag(blocks[length - 1]);
            self.slots[slot] = [tag, cache, blocks.len() as u32];
        }
    }

    /// The cache that last got more than `beyond` of these blocks, and about how many it got.
    pub fn find(&self, blocks: &[u64], beyond: usize) -> Option<(CacheId, usize)> {
        let mut differs_at = blocks.len() + 1;
        for length in landmarks(blocks.len()).take_while(|length| *length > beyond) {
            let (slot, tag) = slot_and_tag(blocks[length - 1]);
            let [filed_tag, cache, filed_length] = *self.slots.get(slot)?;
            if filed_tag == tag {
                // A prompt that ended before the next landmark was most likely the last turn.
                let whole = Some(filed_length as usize).filter(|filed| *filed < differs_at);
                return Some((cache, whole.unwrap_or(length)));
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
        let mut homes = Homes::default();
        homes.record(&first, 7);
        assert_eq!(homes.find(&[first.clone(), blocks(5000)].concat(), 0), Some((7, 1000)));
        assert_eq!(homes.find(&[&first[..700], &blocks(400)].concat(), 0), Some((7, 640)));
        assert_eq!(homes.find(&first, 1000), None);
        assert_eq!(homes.find(&blocks(1000), 0), None);
    }
}
