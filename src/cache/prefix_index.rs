//! A guess at what one prefill rank has cached: the prompts that were sent to it most recently.
//!
//! It is a flat table, not a linked LRU list, because a long prompt adds thousands of blocks. Each
//! entry is stamped with a clock that counts the tokens cached so far, and is gone once the clock
//! has moved on by the engine's capacity.

use wide::u32x8;

use crate::openai::Prompt;

/// For an engine that does not report its capacity.
const DEFAULT_CAPACITY_TOKENS: u64 = 1 << 19;
/// Makes a table of 4 MiB, whatever an engine claims.
const LARGEST_CAPACITY_TOKENS: u64 = 1 << 23;
const WAYS: usize = 8;
/// A block is 40 to 64 tokens, so a bucket holds two or three on average and seldom overflows.
const TOKENS_PER_BUCKET: u64 = 128;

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
        let found = u32x8::from_array(self.tags).simd_eq(u32x8::splat(tag)).to_bitmask();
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
    /// It wraps, long after every entry of its last round has been overwritten.
    clock: u32,
}

impl PrefixIndex {
    fn place(&self, block: u64) -> (usize, u32) {
        ((((block >> 32) * self.buckets.len() as u64) >> 32) as usize, block as u32 | 1)
    }

    fn contains(&self, block: u64) -> bool {
        let (index, tag) = self.place(block);
        self.buckets.get(index).is_some_and(|bucket| {
            bucket
                .find(tag)
                .is_some_and(|way| self.clock.wrapping_sub(bucket.stamps[way]) < self.capacity)
        })
    }

    /// How many leading blocks are present.
    pub fn matched(&self, blocks: &[u64]) -> usize {
        // A block never outlives those before it, so a binary search will do.
        match blocks.first() {
            Some(first) if self.contains(*first) => blocks.partition_point(|x| self.contains(*x)),
            _ => 0,
        }
    }

    pub fn insert(&mut self, prompt: &Prompt, capacity_tokens: Option<u64>) {
        let capacity = capacity(capacity_tokens);
        if u64::from(self.capacity) != capacity && !prompt.blocks.is_empty() {
            let buckets = vec![Bucket::default(); capacity.div_ceil(TOKENS_PER_BUCKET) as usize];
            *self = Self { buckets, capacity: capacity as u32, clock: 0 };
        }
        let weight = prompt.tokens_in(1).max(1);
        // Using a block again pushes out only the share of the cache that was newer than it.
        let share_per_age = (weight << 24) / capacity;
        // Last block first, so that a prompt is evicted from its end, as vLLM does it.
        for block in prompt.blocks.iter().rev() {
            let (index, tag) = self.place(*block);
            let clock = self.clock;
            let bucket = &mut self.buckets[index];
            let (way, tokens) = match bucket.find(tag) {
                Some(way) => {
                    let age = u64::from(clock.wrapping_sub(bucket.stamps[way])).min(capacity);
                    (way, (age * share_per_age) >> 24)
                }
                None => (bucket.oldest(clock), weight),
            };
            self.clock = clock.wrapping_add(tokens as u32);
            bucket.tags[way] = tag;
            bucket.stamps[way] = self.clock;
        }
    }
}
