//! Cuts the pieces of a prompt into chained blocks, and counts its tokens.

use xxhash_rust::xxh3::{xxh3_64, xxh3_64_with_seed};

use super::media::Placed;
use super::{BLOCK_BYTES, MAX_BLOCKS, Prompt};

const BYTES_PER_TOKEN: usize = 4;
/// An image costs about this much, however long its encoding is.
const TOKENS_PER_ATTACHMENT: usize = 1024;

pub struct Hasher {
    prompt: Prompt,
    /// The start of the next block. Blocks run across pieces, so a later turn only adds to them.
    pending: [u8; BLOCK_BYTES],
    filled: usize,
    text_bytes: usize,
    /// Of the options that decide what an attachment becomes.
    media_seed: u64,
}

impl Hasher {
    pub fn new(sent_bytes: usize) -> Self {
        let blocks = Vec::with_capacity((sent_bytes / BLOCK_BYTES).min(MAX_BLOCKS));
        let prompt = Prompt { blocks, bytes: sent_bytes as u64, ..Prompt::default() };
        Self { prompt, pending: [0; BLOCK_BYTES], filled: 0, text_bytes: 0, media_seed: 0 }
    }

    fn chain(&mut self, digest: u64) {
        self.prompt.whole = xxh3_64_with_seed(&digest.to_le_bytes(), self.prompt.whole);
    }

    fn write(&mut self, mut bytes: &[u8]) {
        while !bytes.is_empty() && self.prompt.blocks.len() < MAX_BLOCKS {
            let (piece, rest) = bytes.split_at(bytes.len().min(BLOCK_BYTES - self.filled));
            bytes = rest;
            let digest = if piece.len() == BLOCK_BYTES {
                xxh3_64(piece)
            } else {
                self.pending[self.filled..][..piece.len()].copy_from_slice(piece);
                self.filled += piece.len();
                if self.filled < BLOCK_BYTES {
                    return;
                }
                self.filled = 0;
                xxh3_64(&self.pending)
            };
            self.chain(digest);
            self.prompt.blocks.push(self.prompt.whole);
        }
    }

    /// Changes every block from here on, and adds no tokens.
    pub fn mix(&mut self, bytes: &[u8]) {
        self.chain(xxh3_64(bytes));
    }

    /// Changes every block from the first attachment on.
    pub fn mix_into_media(&mut self, bytes: &[u8]) {
        self.media_seed = xxh3_64_with_seed(bytes, self.media_seed);
    }

    /// Adds tokens, and changes no block.
    pub fn count(&mut self, bytes: &[u8]) {
        self.text_bytes += bytes.len();
    }

    pub fn text(&mut self, bytes: &[u8]) {
        self.count(bytes);
        self.write(bytes);
    }

    /// It takes as many blocks as text of its cost would, so that a hit is valued rightly.
    pub fn attachment(&mut self, identity: &[u8]) {
        if self.prompt.blocks.len() < MAX_BLOCKS {
            self.chain(xxh3_64(identity) ^ self.media_seed);
        }
        self.text(&[0; TOKENS_PER_ATTACHMENT * BYTES_PER_TOKEN]);
    }

    /// A string or a list of ids that meets no template. `media` has its tokens among the ids.
    pub fn plain(&mut self, raw: &[u8], media: &[Placed]) {
        let first = raw.strip_prefix(b"[").and_then(|rest| rest.trim_ascii_start().first());
        if first.is_some_and(u8::is_ascii_digit) {
            self.prompt.tokens += memchr::memchr_iter(b',', raw).count() as u64 + 1;
        } else {
            self.count(raw);
        }
        // The next turn lacks the closing quote or bracket.
        let mut rest = raw.split_last().map_or(raw, |(_, open)| open);
        let mut position = 0;
        for item in media {
            let commas = memchr::memchr_iter(b',', rest).take(item.offset - position);
            let (before, after) = rest.split_at(commas.last().map_or(0, |comma| comma + 1));
            self.write(before);
            self.chain(item.digest);
            rest = after;
            position = item.offset;
        }
        self.write(rest);
    }

    pub fn finish(mut self) -> Prompt {
        self.chain(xxh3_64(&self.pending[..self.filled]));
        self.prompt.tokens += self.text_bytes.div_ceil(BYTES_PER_TOKEN) as u64;
        self.prompt.bytes = self.prompt.bytes.max(self.text_bytes as u64);
        self.prompt
    }
}
