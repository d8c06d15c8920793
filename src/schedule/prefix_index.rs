//! A guess at what one prefill rank has cached: the prompts that were sent to it most recently.

use std::hash::{BuildHasherDefault, Hasher};

use lru::LruCache;

use crate::openai::Prompt;

/// For an engine that does not report its capacity.
const DEFAULT_CAPACITY_TOKENS: u64 = 1 << 19;
/// About 8 MiB, whatever an engine claims.
const MAX_BLOCKS: usize = 1 << 17;

/// The keys are hashes already.
#[derive(Default)]
struct Unchanged(u64);

impl Hasher for Unchanged {
    fn write(&mut self, bytes: &[u8]) {
        self.0 = xxhash_rust::xxh3::xxh3_64(bytes);
    }

    fn write_u64(&mut self, hash: u64) {
        self.0 = hash;
    }

    fn finish(&self) -> u64 {
        self.0
    }
}

#[derive(Debug)]
pub struct PrefixIndex {
    /// The tokens that each block stands for.
    blocks: LruCache<u64, u64, BuildHasherDefault<Unchanged>>,
    tokens: u64,
}

impl Default for PrefixIndex {
    fn default() -> Self {
        Self { blocks: LruCache::unbounded_with_hasher(Default::default()), tokens: 0 }
    }
}

impl PrefixIndex {
    /// How many leading blocks are present.
    pub fn matched(&self, blocks: &[u64]) -> usize {
        // A block never outlives those before it, so a binary search is exact.
        match blocks.first() {
            Some(first) if self.blocks.contains(first) => {
                blocks.partition_point(|block| self.blocks.contains(block))
            }
            _ => 0,
        }
    }

    pub fn insert(&mut self, prompt: &Prompt, capacity_tokens: Option<u64>) {
        let weight = prompt.tokens_in(1).max(1);
        let capacity = capacity_tokens.unwrap_or(DEFAULT_CAPACITY_TOKENS);
        // Last block first, so that a prompt is evicted from its end, as vLLM does it.
        for block in prompt.blocks.iter().rev() {
            self.tokens += weight;
            self.tokens -= self.blocks.put(*block, weight).unwrap_or(0);
        }
        while self.tokens > capacity || self.blocks.len() > MAX_BLOCKS {
            let Some((_, evicted)) = self.blocks.pop_lru() else { break };
            self.tokens -= evicted;
        }
    }
}
