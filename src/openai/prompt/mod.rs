//! A prompt's size and prefix hashes, taken from its bytes with no tokenizer.

mod conversation;
mod hasher;
pub(super) mod media;
mod settings;
#[cfg(test)]
mod tests;

use super::{Request, Route, Sequence};
use crate::json::{self, Node};
use hasher::Hasher;

const BLOCK_BYTES: usize = 256;
/// Two MiB of prompt. A longer prefix is counted as uncached.
const MAX_BLOCKS: usize = 8192;

#[derive(Debug, Default)]
pub struct Prompt {
    /// One hash for each block, covering all that came before it too.
    pub blocks: Vec<u64>,
    /// A hash of everything, the last partial block included.
    pub whole: u64,
    /// The size as sent, with what most versions drop, so that the text has no more tokens.
    pub bytes: u64,
    /// Exact for token ids, and otherwise an estimate. At least 1.
    pub tokens: u64,
}

impl Prompt {
    /// The tokens in the first `blocks` blocks.
    pub fn tokens_in(&self, blocks: usize) -> u64 {
        // The tokens lie in what was hashed, and an inline image makes `bytes` far more than that.
        let hashed = match self.blocks.len() {
            MAX_BLOCKS => self.bytes,
            full => self.bytes.min(((full + 1) * BLOCK_BYTES) as u64),
        };
        ((blocks * BLOCK_BYTES) as u64 * self.tokens / hashed.max(1)).min(self.tokens)
    }

    /// The tokens left to compute when the first `blocks` blocks are cached. The last always is.
    pub fn uncached(&self, blocks: usize) -> u64 {
        (self.tokens - self.tokens_in(blocks)).max(1)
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
        let listed = self.listed_prompt(sequence);
        let field = |key: &'static str| match listed {
            Some(listed) if key == "prompt" => Some((key, &listed[..])),
            _ => Some((key, self.body.get(key)?)),
        };
        let fields = self.route.prompt_keys().iter().copied().filter_map(field);
        let mut hasher = Hasher::new(fields.clone().map(|(_, raw)| raw.len()).sum());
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
        let mut prompt = hasher.finish();
        prompt.tokens = prompt.tokens.min(self.kept_tokens().unwrap_or(u64::MAX)).max(1);
        prompt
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
