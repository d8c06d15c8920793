//! Keeps retries from multiplying the load on a fleet that is already failing.

use std::time::Instant;

/// Enough for every request on an engine that dies with a full batch.
const MOST_SAVED: f64 = 4096.0;
const EARNED_PER_SUCCESS: f64 = 0.5;
const EARNED_PER_SECOND: f64 = 10.0;

#[derive(Debug)]
pub struct RetryBudget {
    saved: f64,
    counted: Instant,
}

impl RetryBudget {
    pub fn new(now: Instant) -> Self {
        Self { saved: MOST_SAVED / 4.0, counted: now }
    }

    pub fn record_success(&mut self) {
        self.saved = (self.saved + EARNED_PER_SUCCESS).min(MOST_SAVED);
    }

    pub fn spend(&mut self, now: Instant) -> bool {
        let idle = now.saturating_duration_since(std::mem::replace(&mut self.counted, now));
        self.saved = (self.saved + idle.as_secs_f64() * EARNED_PER_SECOND).min(MOST_SAVED);
        let affordable = self.saved >= 1.0;
        self.saved -= f64::from(u8::from(affordable));
        affordable
    }
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use super::*;

    #[test]
    fn it_runs_out_and_is_earned_back() {
        let now = Instant::now();
        let mut budget = RetryBudget::new(now);
        assert_eq!((0..9999).filter(|_| budget.spend(now)).count(), 1024);
        (0..10).for_each(|_| budget.record_success());
        assert_eq!((0..99).filter(|_| budget.spend(now + Duration::from_secs(1))).count(), 15);
    }
}
