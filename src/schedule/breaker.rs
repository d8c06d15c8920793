//! Sets a rank aside for a while when it keeps failing.

use std::time::{Duration, Instant};

const FAILURES_TO_EJECT: u32 = 3;
const FIRST_EJECTION: Duration = Duration::from_secs(1);
const LONGEST_EJECTION: Duration = Duration::from_secs(30);

#[derive(Debug, Default)]
pub struct Breaker {
    failures: u32,
    ejections: u32,
    until: Option<Instant>,
}

impl Breaker {
    pub fn is_ejected(&self, now: Instant) -> bool {
        self.until.is_some_and(|until| now < until)
    }

    /// After an ejection, one more failure is enough.
    pub fn fail(&mut self, may_eject: bool, now: Instant) {
        self.failures = self.failures.saturating_add(1);
        let eject = may_eject && self.failures >= FAILURES_TO_EJECT && !self.is_ejected(now);
        if eject {
            let length = FIRST_EJECTION.saturating_mul(1 << self.ejections.min(8));
            self.until = Some(now + length.min(LONGEST_EJECTION));
            self.ejections = self.ejections.saturating_add(1);
        }
    }
}
