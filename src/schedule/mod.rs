//! Decides when and where each request runs. No I/O, and no clock of its own.
//!
//! `docs/routing.md` gives the rules and the reasons for them.

mod breaker;
mod decode_load;
mod demand;
mod event;
mod ledger;
mod pace;
mod placement;
mod policy;
mod pools;
mod prefill_load;
mod queue;
mod scheduler;
mod sizes;
#[cfg(any())]
mod tests;
mod workers;

pub use decode_load::Evidence;
pub use demand::{Assignment, Demand, PairRule, Pin, Placement, RankRef, Shape, Submitted, Ticket};
pub use event::{Event, Progress};
pub use policy::Policy;
pub use scheduler::{Options, Scheduler};
pub use workers::RankLoad;
