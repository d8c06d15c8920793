//! Keeps the checks that no request waits for under 1% of an engine's time.

use std::time::{Duration, Instant};

use crate::health::check::{Finding, Verdict};

/// Short checks in rotation get 0.8% of the time, and all others 0.2%.
const REST_AFTER_SHORT: u32 = 125;
const REST_AFTER_OTHER: u32 = 500;
const SHORTEST_REST: Duration = Duration::from_secs(10);
/// Under load a check mostly waits, so its time says too much of its cost.
const LONGEST_REST: Duration = Duration::from_secs(300);
/// First checks may take this much in advance. Links that stay unused unbalance a small fleet.
const ADVANCE: Duration = Duration::from_secs(5);
/// Conversations pause for minutes, and come back to their cached prefixes.
const IDLE_AFTER: Duration = Duration::from_secs(300);

/// How often links that have passed are checked again.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub enum Pace {
    /// Nor is a link checked before its first use.
    #[default]
    Never,
    /// As often as each engine's `Budget` allows.
    ByCost,
    /// One link of the fleet in each such interval.
    Every(Duration),
}

/// One engine's.
#[derive(Debug, Default)]
pub struct Budget {
    last_used: Option<Instant>,
    last_short: Option<Instant>,
    /// The least that a short check has cost it, which is that of one that did not have to wait.
    short_cost: Option<Duration>,
    /// When its other checks will have been paid for.
    owed_until: Option<Instant>,
}

impl Budget {
    pub fn record_use(&mut self, now: Instant) {
        self.last_used = Some(now);
    }

    /// No client has work on it, or anything of worth in its cache.
    pub fn is_idle(&self, now: Instant) -> bool {
        self.last_used.is_none_or(|used| now > used + IDLE_AFTER)
    }

    pub fn allows_repeat(&self, is_long: bool, now: Instant) -> bool {
        if is_long {
            return self.owed_until <= Some(now);
        }
        let rest = self.short_cost.unwrap_or_default() * REST_AFTER_SHORT;
        self.last_short.is_none_or(|last| now >= last + rest.clamp(SHORTEST_REST, LONGEST_REST))
    }

    pub fn allows_first(&self, now: Instant) -> bool {
        self.is_idle(now) || self.owed_until <= Some(now + ADVANCE * REST_AFTER_OTHER)
    }

    /// For a check of this replica or another.
    pub fn charge(&mut self, verdict: Verdict, is_repeat: bool, now: Instant) {
        let has_run = matches!(verdict.finding, Finding::Sound | Finding::Unclear);
        if !verdict.is_long() {
            // An engine's first request also compiles kernels.
            if self.last_short.replace(now).is_some() && has_run && !verdict.cost.is_zero() {
                self.short_cost = Some(verdict.cost.min(self.short_cost.unwrap_or(Duration::MAX)));
            }
        }
        if verdict.is_long() && is_repeat || !is_repeat && !self.is_idle(now) {
            let rest = (verdict.cost * REST_AFTER_OTHER).max(SHORTEST_REST);
            self.owed_until = Some(self.owed_until.map_or(now, |until| until.max(now)) + rest);
        }
    }
}
