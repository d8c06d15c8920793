//! The simulated model: a prompt's KV is a number, and its answer is a function of that number.
//!
//! A prompt of ids that ends in some of its own answer gets the rest of that answer.

use std::hash::{DefaultHasher, Hash, Hasher};

use serde_json::Value;

/// What decode has when its transfer went wrong.
pub(super) const GARBAGE: u64 = 0xbad;
const WORDS: [&str; 16] = [
    "amber", "brook", "cedar", "dune", "ember", "fern", "glade", "heath", "isle", "juniper",
    "kelp", "larch", "moss", "north", "oak", "pine",
];
/// The model writes only these ids: one for each word, and then one for each byte of a character.
const FIRST_WORD: u64 = 49_900;
const FIRST_BYTE: u64 = FIRST_WORD + WORDS.len() as u64;
const CHARACTER: &[u8] = "語".as_bytes();
/// The text of every other id.
pub const PROMPT_WORD: &str = "word";

pub(super) fn hash(value: impl Hash) -> u64 {
    let mut hasher = DefaultHasher::new();
    value.hash(&mut hasher);
    hasher.finish()
}

pub(super) fn count_tokens(prompt: &Value) -> u64 {
    match prompt {
        Value::Array(ids) if ids.iter().all(Value::is_u64) => ids.len() as u64,
        _ => prompt.to_string().len() as u64 / 4 + 1,
    }
}

/// Each id stands for four bytes.
pub(super) fn ids_of(prompt: &Value) -> Vec<u64> {
    let id = |bytes: &[u8]| bytes.iter().fold(0, |id, byte| (id * 31 + u64::from(*byte)) % 30_000);
    match prompt {
        Value::Array(ids) if ids.iter().all(Value::is_u64) => {
            ids.iter().filter_map(Value::as_u64).collect()
        }
        _ => (prompt.to_string() + " ").as_bytes().chunks(4).map(id).collect(),
    }
}

pub fn tokenize(prompt: &Value) -> Value {
    ids_of(prompt).into()
}

pub fn any_word() -> u64 {
    FIRST_WORD + fastrand::u64(..WORDS.len() as u64)
}

fn output_bytes(id: u64) -> Option<Vec<u8>> {
    let word = WORDS.get(id.checked_sub(FIRST_WORD)? as usize);
    let byte = || Some(vec![*CHARACTER.get((id - FIRST_BYTE) as usize)?]);
    word.map(|word| format!(" {word}").into_bytes()).or_else(byte)
}

pub(super) fn detokenize(ids: &[u64]) -> String {
    let bytes = ids.iter().flat_map(|id| output_bytes(*id).unwrap_or(PROMPT_WORD.into()));
    String::from_utf8_lossy(&bytes.collect::<Vec<_>>()).into()
}

/// A prompt's own ids, and those of an answer that it ends in.
fn split(ids: &[u64]) -> (&[u64], &[u64]) {
    ids.split_at(ids.iter().rposition(|id| output_bytes(*id).is_none()).map_or(0, |at| at + 1))
}

pub(super) fn kv_of(ids: &[u64]) -> u64 {
    let (prompt, answer) = split(ids);
    hash(prompt) ^ hash(answer)
}

/// Gives the ids of one answer.
#[derive(Debug, Clone, Copy)]
pub(super) struct TokenSampler {
    state: u64,
    seed: i64,
    position: u64,
    splits_characters: bool,
}

impl TokenSampler {
    /// The answer is right only if `kv` is that of `ids`, and they end in the right answer so far.
    pub fn new(kv: u64, ids: &[u64], seed: i64, splits_characters: bool) -> Self {
        let (_, answer) = split(ids);
        let mut sampler = Self { state: kv ^ hash(answer), seed, position: 0, splits_characters };
        if !answer.iter().all(|id| *id == sampler.next_id()) {
            sampler.state = GARBAGE;
        }
        sampler
    }

    pub fn next_id(&mut self) -> u64 {
        let position = self.position;
        self.position += 1;
        // Two words, and then a character.
        match (position % 5).checked_sub(2).filter(|_| self.splits_characters) {
            Some(byte) => FIRST_BYTE + byte,
            None => FIRST_WORD + hash((self.state, self.seed, position)) % WORDS.len() as u64,
        }
    }
}

/// What one plain instance answers.
pub fn expected(prompt: &Value, seed: i64, tokens: u64) -> String {
    let ids = ids_of(prompt);
    let mut sampler = TokenSampler::new(kv_of(&ids), &ids, seed, false);
    detokenize(&(0..tokens).map(|_| sampler.next_id()).collect::<Vec<_>>())
}
