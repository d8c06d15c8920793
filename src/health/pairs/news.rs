//! What one replica tells another of a pair.

use std::time::{Duration, Instant};

use serde::{Deserialize, Serialize};

use super::fault::{Cause, PairFault, PairId};
use crate::health::check::MOST_CHECKED_TOKENS;

#[derive(Debug, Clone, Copy, Serialize, Deserialize)]
pub enum PairNews {
    /// The two have shaken hands.
    Met,
    /// `may_check` is false if a check could kill an engine, or only an operator's can clear it.
    Broken {
        cause: Cause,
        tokens: u64,
        age: Duration,
        may_check: bool,
    },
    /// Its sender no longer has the pair out, for whatever reason.
    Withdrawn,
    Passed {
        tokens: u64,
        fills_context: bool,
        age: Duration,
    },
}

impl PairNews {
    pub fn is_valid(&self) -> bool {
        !matches!(*self, Self::Broken { cause, tokens, .. } if cause == Cause::Unproven || tokens > MOST_CHECKED_TOKENS)
    }

    pub(super) fn broken(
        (id, fault): (&PairId, &PairFault),
        now: Instant,
    ) -> Option<(PairId, Self)> {
        let (age, may_check) = (now.saturating_duration_since(fault.since), fault.due.is_some());
        Some((*id, Self::Broken { cause: fault.cause()?, tokens: fault.tokens, age, may_check }))
    }
}
