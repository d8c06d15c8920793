//! Proves that KV gets from a prefill rank to a decode rank intact.
//!
//! `trial` asks a pair a `riddle`, and compares the `sample` with the prefill's own answer.

mod riddle;
mod sample;
mod trial;

pub use riddle::Length;
pub use trial::{
    AskError, Depth, Failed, Fault, LONG_PROMPT_TOKENS, Passed, Reply, Subject, TOLERANCE, Trial,
    Way,
};
