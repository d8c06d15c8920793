//! Cuts the pieces of a prompt into chained blocks, and counts its tokens.

use xxhash_rust::xxh3::{xxh3_64, xxh3_64_with_seed};

use crate::openai::prompt::blocks::{BLOCK_BYTES, Basis, Prompt, SMALL_BLOCK_BYTES, SMALL_BLOCKS};
use crate::openai::prompt::media::PlacedMedia;

const BYTES_PER_TOKEN: usize = 4;
/// An image costs about this much, however long its encoding is.
const TOKENS_PER_ATTACHMENT: usize = 1024;

pub struct Hasher {
    blocks: Vec<u64>,
    /// The hash of all that has been chained.
    state: u64,
    /// The start of the next block. Blocks run across pieces, so a later turn only adds to them.
    pending: [u8; BLOCK_BYTES],
    filled: usize,
    hashed_bytes: usize,
    /// What comes after these is counted, and not hashed.
    most_bytes: usize,
    text_bytes: usize,
    ids: usize,
    has_attachment: bool,
    /// Of the options that decide what an attachment becomes.
    media_seed: u64,
}

impl Hasher {
    pub fn new(sent_bytes: usize, most_bytes: usize) -> Self {
        let expected = sent_bytes.min(most_bytes);
        let blocks = (expected / SMALL_BLOCK_BYTES).min(SMALL_BLOCKS + expected / BLOCK_BYTES);
        Self {
            blocks: Vec::with_capacity(blocks),
            state: 0,
            pending: [0; BLOCK_BYTES],
            filled: 0,
            hashed_bytes: 0,
            most_bytes,
            text_bytes: 0,
            ids: 0,
            has_attachment: false,
            media_seed: 0,
        }
    }

    fn chain(&mut self, digest: u64) {
        self.state = xxh3_64_with_seed(&digest.to_le_bytes(), self.state);
    }

    fn chain_media(&mut self, digest: u64) {
        if self.hashed_bytes < self.most_bytes {
            self.chain(digest);
        }
    }

    fn write(&mut self, bytes: &[u8]) {
        let mut bytes = &bytes[..bytes.len().min(self.most_bytes - self.hashed_bytes)];
        self.hashed_bytes += bytes.len();
        while !bytes.is_empty() {
            let size =
                if self.blocks.len() < SMALL_BLOCKS { SMALL_BLOCK_BYTES } else { BLOCK_BYTES };
            let (piece, rest) = bytes.split_at(bytes.len().min(size - self.filled));
            bytes = rest;
            let digest = if piece.len() == size {
                xxh3_64(piece)
            } else {
                self.pending[self.filled..][..piece.len()].copy_from_slice(piece);
                self.filled += piece.len();
                if self.filled < size {
                    return;
                }
                self.filled = 0;
                xxh3_64(&self.pending[..size])
            };
            self.chain(digest);
            self.blocks.push(self.state);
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
        self.has_attachment = true;
        self.chain_media(xxh3_64(identity) ^ self.media_seed);
        self.text(&[0; TOKENS_PER_ATTACHMENT * BYTES_PER_TOKEN]);
    }

    /// A string or a list of ids that meets no template. `media` has its tokens among the ids.
    pub fn plain(&mut self, raw: &[u8], media: &[PlacedMedia]) {
        let first = raw.strip_prefix(b"[").and_then(|rest| rest.trim_ascii_start().first());
        if first.is_some_and(u8::is_ascii_digit) {
            self.ids += memchr::memchr_iter(b',', raw).count() + 1;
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
            self.chain_media(item.digest);
            rest = after;
            position = item.offset;
        }
        self.write(rest);
    }

    pub fn finish(mut self) -> Prompt {
        self.chain(xxh3_64(&self.pending[..self.filled]));
        let tokens = (self.ids + self.text_bytes.div_ceil(BYTES_PER_TOKEN)) as u64;
        Prompt {
            blocks: self.blocks.into(),
            whole: self.state,
            length: self.hashed_bytes as u64,
            basis: match (self.has_attachment, self.ids) {
                (true, _) => Basis::Media,
                (false, 0) => Basis::Text,
                (false, _) => Basis::Exact,
            },
            nominal_tokens: tokens,
            tokens,
        }
    }
}
