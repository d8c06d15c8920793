//! One sequence's life, as a state machine with no I/O, no clock and no random numbers.
//!
//! A *sequence* is one prompt and one sample of a request. An *attempt* is one try at it on the
//! ranks that the scheduler assigned, and a *leg* is the HTTP request to one of those ranks.
//! [`Machine`] says how to drive it, and `docs/design/architecture.md` follows a request through it.

mod cleanup;
mod context;
mod deadlines;
mod discard;
mod failure;
mod life;
mod losses;
mod machine;
mod messages;
mod pair;
mod preflight;
mod retries;
mod retry_budget;
mod shapes;
mod single;
mod state;
#[cfg(test)]
mod tests;
mod timer;
mod transfer;

pub use context::{Rules, Surroundings, Target, Work};
pub use failure::{Blame, Break, Failure, LegError, RETRY_CAUSES, Reply, is_refusal};
pub use losses::{MOST_DEATHS, poison_error};
pub use machine::Machine;
pub use messages::{
    Accusation, Action, Answered, Input, LegId, Note, Output, Question, Release, SentLeg, Unplaced,
};
pub use retry_budget::RetryBudget;
