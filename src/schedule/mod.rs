//! Decides when and where each request runs. No I/O, and no clock of its own.
//!
//! `docs/routing.md` gives the rules and the reasons for them.

mod breaker;
mod decode_load;
mod homes;
mod hot_prefixes;
mod pace;
mod placement;
mod policy;
mod pools;
mod prefill_load;
mod prefix_index;
mod queue;
mod scheduler;
mod sizes;
#[cfg(test)]
mod tests;
mod workers;

pub use decode_load::{DecodeLoad, Evidence, Pending, Stage};
pub use policy::Policy;
pub use queue::{Ask, QueuePlace};
pub use scheduler::{Options, Placement, PrefillEnd, Scheduler};
pub use workers::{Pick, RankLoad};
