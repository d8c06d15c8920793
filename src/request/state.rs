//! What a sequence is doing for its client.

use std::time::{Duration, Instant};

use super::pair::{PairAttempt, PairStage};
use super::preflight::Precondition;
use super::retries::FailedAttempt;
use super::single::SingleAttempt;
use crate::openai::Plan;
use crate::schedule::Placement;

/// A placement that no attempt has used yet.
pub(super) struct Assigned {
    pub placement: Placement,
    pub waited: Duration,
    pub plan: Plan,
    /// What an engine has yet to confirm. The last is being asked.
    pub checks: Vec<Precondition>,
}

pub(super) enum State {
    Queued {
        since: Instant,
    },
    Checking(Assigned),
    Pair(PairAttempt),
    Single(SingleAttempt),
    /// Blame can take an instance out of service, so it comes before the choice to retry.
    Blaming(FailedAttempt),
    /// The client has its answer or its error, or has left.
    Finished,
}

/// A state, as the debug log names it.
#[derive(Debug, PartialEq)]
pub(super) enum StateName {
    Queued,
    Checking,
    Pair(PairStage),
    Single,
    Blaming,
    Finished,
}

impl State {
    pub fn name(&self) -> StateName {
        match self {
            Self::Queued { .. } => StateName::Queued,
            Self::Checking(_) => StateName::Checking,
            Self::Pair(attempt) => StateName::Pair(attempt.stage),
            Self::Single(_) => StateName::Single,
            Self::Blaming(_) => StateName::Blaming,
            Self::Finished => StateName::Finished,
        }
    }

    pub fn take(&mut self) -> Self {
        std::mem::replace(self, Self::Finished)
    }
}
