//! Decides when and where each request runs. No I/O, no clock and no global random numbers.
//!
//! A [`Demand`] goes through these steps. `docs/design/scheduler.md` gives the rules and their reasons.
//!
//! | Step | Module |
//! |---|---|
//! | Its shape, and the pools of ranks that can take it | `route`, over `pools` |
//! | The ranks that it should have now, or what it should wait for | `select` |
//! | Waiting for its turn | `queue`, with `fair_shares` |
//! | Counting as load until its events have freed it | `load` |

mod demand;

mod fair_shares;
mod load;
mod options;
mod pools;
mod queue;
mod reason;
mod route;
mod scheduler;
mod select;
mod sizes;
mod targets;
#[cfg(test)]
mod tests;

pub use demand::{
    Assignment, Demand, PairRule, Pin, Placement, Precedence, Shape, Submitted, TenantId,
};

pub use load::{Booking, DecodeRank, GenerationSums, Rank};
pub use options::{AppendOnDecode, Options, Policy};
pub use reason::Reason;
pub use scheduler::{Change, Event, Scheduler};
pub use targets::Targets;
