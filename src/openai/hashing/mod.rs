//! Takes a prompt's size and prefix hashes from its bytes, with no tokenizer.

mod conversation;
mod hasher;
mod reading;
mod settings;
#[cfg(test)]
mod tests;

pub use reading::{hash_head, hash_prompt};
