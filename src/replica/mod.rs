//! Schedules as one with the other replicas of the proxy. `docs/replicas.md` gives the rules.
//!
//! [`Replication`] turns the scheduler's changes into hints, and hints into the scheduler's events.
//! Load, prefixes and conversations then follow as they do for its own requests. No I/O, no clock.

mod hint;
mod journal;
mod replication;
mod spoiled;

pub use hint::{Hint, Position, ReplicaId};
pub use replication::{Replication, TIME_TO_LIVE};
