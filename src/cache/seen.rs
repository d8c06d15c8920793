//! What one cache of the whole fleet's prompts would hold, whatever the policy and the ranks' sizes.
//!
//! It decides nothing. The report compares the engines' hits with it.

use super::landmarks::{landmarks, slot_of, tag_of};

/// One MiB, of which only the touched pages are ever resident. A long prompt takes about 30.
const SLOTS: usize = 1 << 18;

#[derive(Debug, Default)]
pub struct SeenPrefixes {
    /// Empty until the first prompt.
    tags: Vec<u32>,
}

impl SeenPrefixes {
    /// Returns how many leading blocks an earlier prompt had. That is up to a fifth too few.
    pub fn record(&mut self, blocks: &[u64]) -> usize {
        if self.tags.is_empty() {
            self.tags = vec![0; SLOTS];
        }
        let was_seen = |length: &usize| {
            let block = blocks[length - 1];
            std::mem::replace(&mut self.tags[slot_of(block, SLOTS)], tag_of(block)) == tag_of(block)
        };
        landmarks(blocks.len()).find(was_seen).unwrap_or(0)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn any_earlier_prompts_opening_counts() {
        let mut rng = fastrand::Rng::with_seed(1);
        let mut blocks = |count| (0..count).map(|_| rng.u64(..)).collect::<Vec<_>>();
        let first = blocks(1000);
        let mut seen = SeenPrefixes::default();
        assert_eq!(seen.record(&first), 0);
        assert_eq!(seen.record(&blocks(1000)), 0);
        assert_eq!(seen.record(&[&first[..3], &blocks(400)].concat()), 3);
        assert_eq!(seen.record(&[&first[..700], &blocks(400)].concat()), 640);
        assert_eq!(seen.record(&[]), 0);
    }
}
