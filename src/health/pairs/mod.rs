//! The health of pairs: which may be used for what, and which the proxy should check next.
//!
//! A *link* is a prefill instance and a decode instance, with every pair of their ranks. Clients'
//! requests can only make a pair suspect, since they may fail by their own fault. It takes a
//! *check*, a request of the proxy's own, to let it serve, to put it out or to bring it back.

mod book;
mod fault;
mod lengths;
mod lives;
mod memory;
mod news;
mod pace;
mod planner;
mod proof;

pub use book::{Need, PairBook};
pub use fault::{BrokenPair, Cause, PairId};
pub use memory::SavedPairs;
pub use news::PairNews;
pub use pace::Pace;
pub use planner::{Awaited, Planner};
