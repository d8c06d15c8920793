//! The simulated model: a prompt's KV is a number, and its answer is a function of that number.

use std::hash::{DefaultHasher, Hash, Hasher};

use serde_json::Value;

/// What decode has when its transfer went wrong.
pub(super) const GARBAGE: u64 = 0xbad;
const WORDS: [&str; 16] = [
    "amber", "brook", "cedar", "dune", "ember", "fern", "glade", "heath", "isle", "juniper",
    "kelp", "larch", "moss", "north", "oak", "pine",
];

pub(super) fn hash(value: impl Hash) -> u64 {
    let mut hasher = DefaultHasher::new();
    value.hash(&mut hasher);
    hasher.finish()
}

pub(super) fn kv_of(prompt: &Value) -> u64 {
    hash(prompt.to_string())
}

pub(super) fn count_tokens(prompt: &Value) -> u64 {
    match prompt {
        Value::Array(ids) if ids.iter().all(Value::is_u64) => ids.len() as u64,
        _ => prompt.to_string().len() as u64 / 4 + 1,
    }
}

/// Each id stands for four bytes.
pub fn tokenize(prompt: &Value) -> Value {
    let id = |bytes: &[u8]| bytes.iter().fold(0, |id, byte| (id * 31 + u32::from(*byte)) % 30_000);
    prompt.to_string().as_bytes().chunks(4).map(id).collect()
}

pub(super) fn token(kv: u64, seed: i64, position: u64) -> String {
    format!(" {}", WORDS[hash((kv, seed, position)) as usize % WORDS.len()])
}

/// What one plain instance answers.
pub fn expected(prompt: &Value, seed: i64, tokens: u64) -> String {
    (0..tokens).map(|position| token(kv_of(prompt), seed, position)).collect()
}
