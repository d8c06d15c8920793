//! A simulated instance's prefix cache, with the counters that vLLM keeps of it.

use std::collections::HashSet;

use serde_json::Value;

use super::text;

const BLOCK_TOKENS: usize = 16;
/// It forgets everything at once when it has this many.
const MOST_BLOCKS: usize = 1 << 18;

#[derive(Default)]
pub struct PrefixCache {
    blocks: HashSet<u64>,
    pub queries: u64,
    pub hits: u64,
}

impl PrefixCache {
    /// Caches a prompt's whole blocks, and returns how many of its tokens were there already.
    pub fn admit(&mut self, prompt: &Value, salt: Option<&str>) -> u64 {
        if self.blocks.len() >= MOST_BLOCKS {
            self.clear();
        }
        let tokens = text::count_tokens(prompt);
        let mut found = 0;
        let mut chain = text::hash(salt);
        for block in prompt.to_string().as_bytes().chunks_exact(4 * BLOCK_TOKENS) {
            chain = text::hash((chain, block));
            found += if self.blocks.insert(chain) { 0 } else { BLOCK_TOKENS as u64 };
        }
        // The last token is always computed.
        let hits = found.min(tokens.saturating_sub(1));
        self.queries += tokens;
        self.hits += hits;
        hits
    }

    pub fn clear(&mut self) {
        self.blocks.clear();
    }
}
