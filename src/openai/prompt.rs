//! A prompt's size and prefix hashes, taken from its bytes with no tokenizer.

use memchr::memmem;
use xxhash_rust::xxh3::{xxh3_64, xxh3_64_with_seed};

use super::{Part, Request};

const BLOCK_BYTES: usize = 256;
/// Two MiB of prompt. A longer prefix is counted as uncached.
const MAX_BLOCKS: usize = 8192;
const BYTES_PER_TOKEN: usize = 4;
/// An image costs about this much, however long its encoding is.
const TOKENS_PER_ATTACHMENT: usize = 1024;

#[derive(Debug, Default)]
pub struct Prompt {
    /// One hash for each block, covering all that came before it too.
    pub blocks: Vec<u64>,
    /// A hash of everything, the last partial block included.
    pub whole: u64,
    pub bytes: u64,
    /// Exact for token ids, and otherwise an estimate. At least 1.
    pub tokens: u64,
}

fn estimate_tokens(field: &[u8]) -> usize {
    let first = field.strip_prefix(b"[").and_then(|rest| rest.trim_ascii_start().first());
    if first.is_some_and(u8::is_ascii_digit) {
        return memchr::memchr_iter(b',', field).count() + 1;
    }
    // Only a list of messages can hold attachments.
    let (mut rest, mut tokens) = (field, 0);
    while let Some(start) = first.and_then(|_| memmem::find(rest, b"base64")) {
        // The encoding starts within a few short fields of its label, and runs to a quote.
        let from = (start + 128).min(rest.len());
        let run = memchr::memchr2(b'"', b' ', &rest[from..]).unwrap_or(rest.len() - from);
        tokens += from / BYTES_PER_TOKEN + (run / BYTES_PER_TOKEN).min(TOKENS_PER_ATTACHMENT);
        rest = &rest[from + run..];
    }
    tokens + rest.len().div_ceil(BYTES_PER_TOKEN)
}

impl Prompt {
    /// The tokens in the first `blocks` blocks.
    pub fn tokens_in(&self, blocks: usize) -> u64 {
        ((blocks * BLOCK_BYTES) as u64 * self.tokens / self.bytes.max(1)).min(self.tokens)
    }

    /// The tokens left to compute when the first `blocks` blocks are cached. The last always is.
    pub fn uncached(&self, blocks: usize) -> u64 {
        (self.tokens - self.tokens_in(blocks)).max(1)
    }

    fn chain(&mut self, bytes: &[u8]) {
        self.whole = xxh3_64_with_seed(&xxh3_64(bytes).to_le_bytes(), self.whole);
    }

    fn append(&mut self, field: &[u8]) {
        self.bytes += field.len() as u64;
        self.tokens += estimate_tokens(field) as u64;
        let room = MAX_BLOCKS - self.blocks.len();
        self.blocks.reserve((field.len() / BLOCK_BYTES).min(room));
        for block in field.chunks(BLOCK_BYTES).take(room) {
            self.chain(block);
            // A short last block ends in a closing quote or bracket, which the next turn lacks.
            if block.len() == BLOCK_BYTES {
                self.blocks.push(self.whole);
            }
        }
    }
}

impl Request {
    pub fn prompt(&self, part: &Part) -> Prompt {
        let mut prompt = Prompt::default();
        prompt.chain(self.model.as_deref().unwrap_or_default().as_bytes());
        prompt.chain(self.body.get("cache_salt").unwrap_or_default());
        match self.listed_prompt(part) {
            Some(listed) => prompt.append(listed),
            None => {
                let fields = self.route.prompt_keys().iter().filter_map(|key| self.body.get(key));
                fields.for_each(|field| prompt.append(field));
            }
        }
        prompt.tokens = prompt.tokens.max(1);
        prompt
    }
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::super::Route;
    use super::super::request::tests::parse;
    use super::*;

    fn prompt(route: Route, body: Value) -> Prompt {
        parse(route, &body.to_string()).unwrap().prompt(&Part::default())
    }

    #[test]
    fn the_next_turn_of_a_chat_extends_its_prefix() {
        let turn = json!({"role": "user", "content": "word ".repeat(300)});
        let first = prompt(Route::Chat, json!({"messages": [turn], "tools": [{"a": 1}]}));
        let next = prompt(Route::Chat, json!({"tools": [{"a": 1}], "messages": [turn, turn]}));
        assert_eq!(first.blocks.len(), 5);
        assert!(next.blocks.starts_with(&first.blocks));
    }

    #[test]
    fn model_and_salt_separate_prefixes() {
        let first_block = |model, salt| {
            let body = json!({"prompt": "x".repeat(300), "model": model, "cache_salt": salt});
            prompt(Route::Completions, body).blocks[0]
        };
        assert_ne!(first_block("a", "s"), first_block("b", "s"));
        assert_ne!(first_block("a", "s"), first_block("a", "t"));
    }

    #[test]
    fn ids_are_counted_and_images_are_not_text() {
        assert_eq!(prompt(Route::Completions, json!({"prompt": [[10, 200, 3000]]})).tokens, 3);
        let url = format!("data:image/png;base64,{}", "A".repeat(1 << 20));
        let image = prompt(Route::Chat, json!({"messages": [{"content": [{"url": url}]}]}));
        assert!((1024..1100).contains(&image.tokens), "{}", image.tokens);
        let prose =
            prompt(Route::Chat, json!({"messages": [{"content": "base64 a".repeat(8000)}]}));
        assert!((15_000..16_100).contains(&prose.tokens), "{}", prose.tokens);
    }
}
