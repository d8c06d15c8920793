//! A prompt as the proxy knows it: its size, and a hash for each block.

use std::sync::Arc;

/// A short prompt is worth matching closely, so its blocks are small.
pub const SMALL_BLOCK_BYTES: usize = 256;
pub const SMALL_BLOCKS: usize = 64;
/// The blocks after those. Hashing costs half as much a byte at this size.
pub const BLOCK_BYTES: usize = 1024;

/// What a prompt's count of tokens was taken from.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, serde::Serialize, serde::Deserialize)]
pub enum Basis {
    /// Token ids, or the length that it is truncated to.
    #[default]
    Exact,
    Text,
    /// Text and attachments, whose tokens say nothing of the tokenizer.
    Media,
}

#[derive(Debug, Clone, Default, serde::Serialize, serde::Deserialize)]
pub struct Prompt {
    /// One hash for each block, covering all that came before it too.
    pub blocks: Arc<Vec<u64>>,
    /// A hash of everything, the last partial block included.
    pub whole: u64,
    /// The bytes that `whole` covers.
    pub length: u64,
    pub basis: Basis,
    /// The tokens at four bytes of text to each. At least 1.
    pub nominal_tokens: u64,
    /// The best count so far. At least 1.
    pub tokens: u64,
}

/// The bytes in the first `blocks` blocks.
pub fn bytes_in(blocks: usize) -> u64 {
    let small = blocks.min(SMALL_BLOCKS);
    (small * SMALL_BLOCK_BYTES + (blocks - small) * BLOCK_BYTES) as u64
}

impl Prompt {
    /// The tokens in the first `blocks` blocks.
    pub fn tokens_in(&self, blocks: usize) -> u64 {
        (bytes_in(blocks).saturating_mul(self.tokens) / self.length.max(1)).min(self.tokens)
    }

    /// The tokens left to compute when the first `blocks` blocks are cached. The last always is.
    pub fn uncached(&self, blocks: usize) -> u64 {
        (self.tokens - self.tokens_in(blocks)).max(1)
    }

    pub fn set_exact(&mut self, tokens: u64) {
        self.basis = Basis::Exact;
        self.nominal_tokens = tokens.max(1);
        self.tokens = self.nominal_tokens;
    }

    /// Counts again, given the engine's tokens to one nominal token.
    pub fn rescale(&mut self, scale: f32) {
        if self.basis != Basis::Exact {
            self.tokens = ((self.nominal_tokens as f32 * scale).round() as u64).max(1);
        }
    }
}
