//! The health of pairs: which may be used for what, and which the proxy should check next.
//!
//! A *link* is a prefill instance and a decode instance, with every pair of their ranks. Clients'
//! requests can only make a pair suspect, since they may fail by their own fault. It takes a
//! *check*, a request of the proxy's own, to let it serve, to put it out or to bring it back.

mod book;
mod checks;
mod findings;
mod hearsay;
mod lengths;
mod lives;
mod memory;
mod pace;
mod plan;
mod proof;
mod trouble;

pub use book::{Need, PairBook};
pub use checks::{
    Check, Depth, Finding, LONG_PROMPT_TOKENS, MOST_CHECKED_TOKENS, SHORT_PROMPT_TOKENS, Verdict,
};
pub use memory::SavedPairs;
pub use pace::Pace;
pub use plan::Awaited;
pub use trouble::{BrokenPair, Cause, DoubtedPair, PairId};
