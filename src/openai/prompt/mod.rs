//! A prompt's size and prefix hashes, taken from its bytes with no tokenizer.

mod conversation;
mod hasher;
pub(super) mod media;
mod settings;
#[cfg(test)]
mod tests;

use std::sync::Arc;

use super::{Request, Route, Sequence};
use crate::json::{self, Node};
use hasher::Hasher;

/// A short prompt is worth matching closely, so its blocks are small.
const SMALL_BLOCK_BYTES: usize = 256;
const SMALL_BLOCKS: usize = 64;
/// The blocks after those. Hashing costs half as much a byte at this size.
const BLOCK_BYTES: usize = 1024;
/// About 16 million tokens, which is past any model's context. A few bytes of a request can name
/// an attachment, so its size alone would not bound the work.
const MOST_HASHED_BYTES: usize = 64 << 20;

/// The scheduler reads a prompt again while it holds its lock, and this takes under a millisecond.
const MOST_BYTES_READ_AGAIN: usize = 2 << 20;

/// What a prompt's count of tokens was taken from.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub enum Basis {
    /// Token ids, or the length that it is truncated to.
    #[default]
    Exact,
    Text,
    /// Text and attachments, whose tokens say nothing of the tokenizer.
    Media,
}

#[derive(Debug, Clone, Default)]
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

/// A prompt that can be read again.
#[derive(Debug, Clone)]
pub struct PromptText {
    request: Arc<Request>,
    sequence: Sequence,
}

impl PromptText {
    /// `None` for a request that is not to be taken for a turn only because it extends another.
    pub fn of(request: &Arc<Request>, sequence: &Sequence) -> Option<Self> {
        let body = &request.body;
        let size = |key: &&str| body.get(key).map_or(0, <[u8]>::len);
        let bytes: usize = request.route.prompt_keys().iter().map(size).sum();
        // With one seed, `vllm bench serve` makes each prompt a prefix of its fellow in a run with
        // longer ones. It sets `ignore_eos`, and sends a lone text or message.
        let has_history = || {
            body.get("messages").is_some_and(|x| json::elements(x, 2).is_some_and(|x| x.len() > 1))
        };
        let is_synthetic = body.get("ignore_eos") == Some(b"true") && !has_history();
        let text = || Self { request: request.clone(), sequence: sequence.clone() };
        (bytes <= MOST_BYTES_READ_AGAIN && !is_synthetic).then(text)
    }

    /// The `whole` of the prompt that is this one's first `length` bytes.
    pub fn hash_of_first(&self, length: u64) -> u64 {
        self.request.hash_prompt(&self.sequence, length as usize).whole
    }
}

/// Visits each message, tool or part of a field, and returns the tail that it could not read.
pub(super) fn each_item(field: &[u8], visit: impl FnMut(Node)) -> &[u8] {
    // Schemas, arguments and embeddings are long, and are only ever taken whole.
    let opens = |key: &[u8]| {
        matches!(key, b"content" | b"output" | b"summary" | b"reasoning")
            || matches!(key, b"tools" | b"tool_calls" | b"function")
            || matches!(
                key,
                b"source" | b"input_audio" | b"image_url" | b"audio_url" | b"video_url"
            )
    };
    json::outline(field, opens, visit)
}

impl Request {
    pub fn prompt(&self, sequence: &Sequence) -> Prompt {
        let mut prompt = self.hash_prompt(sequence, MOST_HASHED_BYTES);
        if let Some(kept) = self.kept_tokens().filter(|kept| *kept < prompt.nominal_tokens) {
            prompt.nominal_tokens = kept;
            prompt.basis = Basis::Exact;
            // vLLM keeps the end, so what it computes does not start as this does.
            prompt.blocks = Arc::default();
        }
        if let Some(tokens) = self.continued.as_ref().and_then(|x| x.prompt_tokens) {
            prompt.nominal_tokens = tokens;
            prompt.basis = Basis::Exact;
        }
        prompt.nominal_tokens = prompt.nominal_tokens.max(1);
        prompt.tokens = prompt.nominal_tokens;
        prompt
    }

    fn hash_prompt(&self, sequence: &Sequence, most_bytes: usize) -> Prompt {
        let listed = self.listed_prompt(sequence);
        let field = |key: &'static str| match listed {
            Some(listed) if key == "prompt" => Some((key, &listed[..])),
            _ => Some((key, self.body.get(key)?)),
        };
        let fields = self.route.prompt_keys().iter().copied().filter_map(field);
        let mut hasher = Hasher::new(fields.clone().map(|(_, raw)| raw.len()).sum(), most_bytes);
        self.hash_settings(&mut hasher);
        for (key, raw) in fields {
            match key {
                "prompt" | "token_ids" => hasher.plain(raw, &self.placed_media()),
                "prompt_embeds" => {
                    each_item(raw, |embeds| hasher.attachment(embeds.raw()));
                }
                _ => conversation::hash_field(&mut hasher, self.route, key, raw),
            }
        }
        hasher.finish()
    }

    fn kept_tokens(&self) -> Option<u64> {
        let truncates = matches!(self.route, Route::Completions | Route::Chat);
        truncates.then(|| self.body.count("truncate_prompt_tokens"))?
    }

    fn placed_media(&self) -> Vec<media::Placed> {
        let features = (self.route == Route::Generate).then(|| self.body.get("features"));
        features.flatten().map(media::placed).unwrap_or_default()
    }
}
