//! Proves that KV gets from a prefill rank to a decode rank intact.
//!
//! `trial` asks a pair a `riddle`, and compares the `sample` with the prefill's own answers, until
//! the `evidence` is clear.
//! `verify` runs it through a proxy's port, and the `prover` runs it `in_process`.

mod evidence;
mod finding;
mod in_process;
mod prover;
mod riddle;
mod sample;
#[cfg(test)]
mod tests;
mod trial;

pub use finding::{CheckCounter, FINDINGS, finding_name, verdict};
pub use in_process::Sender;
pub use prover::Prover;
pub use riddle::Length;
pub use trial::{
    AskError, Failed, Passed, TOLERANCE, Trial, TrialError, TrialPair, TrialReply, Way,
};
