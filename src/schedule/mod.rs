//! Decides when and where each request runs. No I/O, no clock and no global random numbers.
//!
//! A [`Demand`] goes through these steps. `docs/routing.md` gives the rules and their reasons.
//!
//! | Step | Module |
//! |---|---|
//! | Its shape, and the pools of ranks that can take it | `route`, over `pools` |
//! | Whether the decode that holds it should serve it alone | `append` |
//! | The ranks that it should have now, or what it should wait for | `fleet_view`, with `prefill_choice`, `decode_choice` and `policy` |
//! | Placing it at once, or from the queue | `admission`, with `queue` and `fair_shares` |
//! | Counting it as load until its events have freed it | `ledger` |
//! | Keeping it from ranks that have hung and pairs that fail | `watchdog` and `pairs`, with `checking` and `pair_choice` |
//! | Telling other replicas of it, and counting their requests | `siblings` |
//! | Showing operators how full the fleet is | `sample`, with `meter` |

mod admission;
mod affinity;
mod append;
mod batch_limit;
mod breaker;
mod candidates;
mod checking;
mod decode_choice;
mod decode_load;
mod decode_share;
mod delay_budget;
mod demand;
mod event;
mod fair_shares;
mod fleet_view;
mod guesses;
mod latency;
mod ledger;
mod meter;
mod options;
mod orders;
mod pair_choice;
mod pairs;
mod pins;
mod policy;
mod pools;
mod prefill_choice;
mod prefill_load;
mod prefill_share;
mod pulse;
mod queue;
mod rank_load;
mod ranks;
mod reason;
mod route;
mod sample;
mod scheduler;
mod siblings;
mod sizes;
mod slab;
mod standing;
#[cfg(test)]
mod tests;
mod throughput;
mod token_scales;
mod watchdog;

pub use decode_load::Evidence;
pub use demand::{Assignment, Demand, PairRule, Pin, Placement, RankRef, Shape, Submitted, Ticket};
pub use event::{Event, Progress};
pub use meter::StepSums;
pub use options::{AppendOnDecode, Options};
pub use pairs::{
    BrokenPair, Cause, Check, Depth, Finding, LONG_PROMPT_TOKENS, MOST_CHECKED_TOKENS, Pace,
    SHORT_PROMPT_TOKENS, SavedPairs, Verdict,
};
pub use policy::Policy;
pub use rank_load::RankLoad;
pub use reason::Reason;
pub use route::serves_alone;
pub use sample::{ModelSample, RoleLoad, RoleSize, Sample};
pub use scheduler::Scheduler;
pub use siblings::{Hint, Position, ReplicaId, TIME_TO_LIVE};
pub use standing::{Standing, TenantId};
pub use watchdog::Loss;
