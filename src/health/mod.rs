//! May this rank, or this pair, be used, and if not, why? [`FleetHealth::judge`] answers.
//!
//! A rank has a `breaker` for its failures, and a decode rank its `handoffs`. Each instance has a
//! `watchdog` in `silences`. What is known of pairs is in `pairs`. No I/O, and no clock of its own.

mod breaker;
mod check;
mod fleet_health;
mod handoffs;
mod pairs;
mod silences;
mod watchdog;

pub use check::{
    Check, Depth, Finding, LONG_PROMPT_TOKENS, MOST_CHECKED_TOKENS, SHORT_PROMPT_TOKENS, Verdict,
};
pub use fleet_health::{Backlogs, FleetHealth, HUNG_PENALTY, Subject};
pub use handoffs::{Evidence, OVERDUE_TO_CLOSE};
pub use pairs::{Awaited, BrokenPair, Cause, Need, Pace, PairId, PairNews, SavedPairs};
pub use silences::Loss;
