//! The health of pairs: which are distrusted and why, and which the proxy should check next.
//!
//! A *link* is a prefill instance and a decode instance, with every pair of their ranks. Clients'
//! requests can only make a pair suspect, since they may fail by their own fault. It takes a
//! *check*, a request of the proxy's own, to put it out or to bring it back.

mod book;
mod checks;
mod hearsay;
mod lives;
mod trouble;

pub use book::PairBook;
pub use checks::{Check, Finding, Why};
pub use trouble::{BrokenPair, Cause, PairId};
