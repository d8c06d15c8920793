//! A guess at what one prefill rank has cached: the prompts that were sent to it most recently.
//!
//! It is a flat table, not a linked LRU list, because a long prompt adds thousands of blocks. Each
//! entry is stamped with a clock that counts the tokens cached so far, and is gone once the clock
//! has moved on by the engine's capacity.

use super::landmarks::tag_of;
use crate::openai::{Prompt, bytes_in};

/// For an engine that does not report its capacity.
const DEFAULT_CAPACITY_TOKENS: u64 = 1 << 19;
/// Makes a table of 4 MiB, whatever an engine claims.
const LARGEST_CAPACITY_TOKENS: u64 = 1 << 23;
/// A miss can have other causes than eviction, so a quarter of the capacity is always counted on.
const LEAST_TRUSTED_PART: u32 = 4;
const WAYS: usize = 8;
/// The smallest entry is 40 to 64 tokens, so a bucket holds two or three at most on average, and
/// seldom overflows.
const TOKENS_PER_BUCKET: u64 = 128;

/// Up to here, which is 64 KiB, every block has an entry.
const DENSE_BLOCKS: usize = 112;
/// After that, only the last of this many has. Each entry costs a miss in the CPU's cache, and a
/// match that is a few blocks short changes no choice.
const BLOCKS_PER_ENTRY: usize = 4;

/// How many entries the first `blocks` blocks of a prompt have.
fn entries_in(blocks: usize) -> usize {
    blocks.min(DENSE_BLOCKS) + blocks.saturating_sub(DENSE_BLOCKS) / BLOCKS_PER_ENTRY
}

/// How many blocks the first `entries` entries stand for.
fn blocks_in(entries: usize) -> usize {
    entries.min(DENSE_BLOCKS) + entries.saturating_sub(DENSE_BLOCKS) * BLOCKS_PER_ENTRY
}

/// The longest match, up to `blocks`, that an index could give.
pub fn round_down(blocks: usize) -> usize {
    blocks_in(entries_in(blocks))
}

/// The first block after a match that an index would have had an entry for.
pub fn first_unmatched(blocks: &[u64], matched: usize) -> Option<u64> {
    blocks.get(blocks_in(entries_in(matched) + 1) - 1).copied()
}

/// The tokens that a rank is taken to hold, given what its engine reports.
pub fn capacity(reported: Option<u64>) -> u64 {
    reported.unwrap_or(DEFAULT_CAPACITY_TOKENS).clamp(1, LARGEST_CAPACITY_TOKENS)
}

/// One cache line. A tag of 0 is an empty way.
#[derive(Debug, Clone, Default)]
#[repr(align(64))]
struct Bucket {
    tags: [u32; WAYS],
    stamps: [u32; WAYS],
}

// Neither search branches on a way, as that would be mispredicted for nearly every block.
impl Bucket {
    fn find(&self, tag: u32) -> Option<usize> {
        let found = (0..WAYS).fold(0, |bits, way| bits | u32::from(self.tags[way] == tag) << way);
        (found != 0).then(|| found.trailing_zeros() as usize)
    }

    /// An empty way has the stamp 0, which no entry precedes.
    fn oldest(&self, clock: u32) -> usize {
        let ranked = |way: usize| u64::from(clock.wrapping_sub(self.stamps[way])) << 3 | way as u64;
        (0..WAYS).map(ranked).fold(0, u64::max) as usize % WAYS
    }
}

#[derive(Debug, Default)]
pub struct PrefixIndex {
    /// Empty until the first prompt.
    buckets: Vec<Bucket>,
    capacity: u32,
    /// The oldest part of the capacity, in which the engine has turned out not to have its entries.
    doubted: u32,
    /// It wraps, long after every entry of its last round has been overwritten.
    clock: u32,
}

impl PrefixIndex {
    fn place(&self, block: u64) -> (usize, u32) {
        ((((block >> 32) * self.buckets.len() as u64) >> 32) as usize, tag_of(block))
    }

    fn contains(&self, block: u64) -> bool {
        let (index, tag) = self.place(block);
        self.buckets.get(index).is_some_and(|bucket| {
            bucket.find(tag).is_some_and(|way| {
                self.clock.wrapping_sub(bucket.stamps[way]) < self.capacity - self.doubted
            })
        })
    }

    /// Forgets later by this share of the capacity, or sooner if it is negative.
    pub fn correct(&mut self, share: f64) {
        let most = self.capacity - self.capacity / LEAST_TRUSTED_PART;
        let step = (f64::from(self.capacity) * share) as i32;
        self.doubted = self.doubted.saturating_add_signed(-step).min(most);
    }

    /// How many leading blocks are present, if the first `known` are.
    pub fn matched(&self, blocks: &[u64], known: usize) -> usize {
        // An entry never outlives those before it, so a binary search will do. Most ranks lack
        // even the next, so that one is tried first.
        let mut present = entries_in(known);
        let mut at_most = entries_in(blocks.len());
        let mut probe = present;
        while present < at_most {
            if self.contains(blocks[blocks_in(probe + 1) - 1]) {
                present = probe + 1;
            } else {
                at_most = probe;
            }
            probe = present.midpoint(at_most);
        }
        blocks_in(present)
    }

    pub fn insert(&mut self, prompt: &Prompt, capacity_tokens: Option<u64>) {
        let capacity = capacity(capacity_tokens);
        if u64::from(self.capacity) != capacity && !prompt.blocks.is_empty() {
            let buckets = vec![Bucket::default(); capacity.div_ceil(TOKENS_PER_BUCKET) as usize];
            *self = Self { buckets, capacity: capacity as u32, doubted: 0, clock: 0 };
        }
        let tokens_per_byte = prompt.tokens as f32 / prompt.length.max(1) as f32;
        // Using a block again pushes out only the share of the cache that was newer than it.
        let share_per_age = 1.0 / capacity as f32;
        // Last block first, so that a prompt is evicted from its end, as vLLM does it.
        for entry in (0..entries_in(prompt.blocks.len())).rev() {
            let end = blocks_in(entry + 1);
            let size = (bytes_in(end) - bytes_in(blocks_in(entry))) as f32 * tokens_per_byte;
            let (index, tag) = self.place(prompt.blocks[end - 1]);
            let clock = self.clock;
            let bucket = &mut self.buckets[index];
            let (way, tokens) = match bucket.find(tag) {
                Some(way) => {
                    let age = clock.wrapping_sub(bucket.stamps[way]).min(self.capacity);
                    (way, size * age as f32 * share_per_age)
                }
                None => (bucket.oldest(clock), size.max(1.0)),
            };
            self.clock = clock.wrapping_add((tokens + 0.5) as u32);
            bucket.tags[way] = tag;
            bucket.stamps[way] = self.clock;
        }
    }
}
