//! Sets a rank aside for a while when it keeps failing.

use std::time::{Duration, Instant};

use crate::fleet::RankId;

const FAILURES_TO_EJECT: u32 = 3;
const FIRST_EJECTION: Duration = Duration::from_secs(1);
const LONGEST_EJECTION: Duration = Duration::from_secs(30);
/// For this long after an ejection, a rank that has not yet succeeded gets one request at a time.
const PROBATION: Duration = Duration::from_secs(5);

#[derive(Debug, Default)]
pub struct Breaker {
    /// Its own failures in a row.
    failures: u32,
    /// The transfers in a row that have failed, through its fault or its partners'.
    failed_transfers: u32,
    first_partner: Option<RankId>,
    partners_agree: bool,
    ejections: u32,
    until: Option<Instant>,
}

impl Breaker {
    pub fn is_ejected(&self, now: Instant) -> bool {
        self.until.is_some_and(|until| now < until)
    }

    /// A rank that fails at once is always the least loaded, so it would draw every request.
    pub fn is_on_probation(&self, now: Instant) -> bool {
        self.until.is_some_and(|until| now < until + PROBATION)
    }

    /// Failures with one `partner` may all be that partner's, so they count only with another's.
    /// After an ejection, one more failure is enough. True if this one ejects it.
    pub fn fail(&mut self, partner: Option<RankId>, may_eject: bool, now: Instant) -> bool {
        let count = if partner.is_some() { &mut self.failed_transfers } else { &mut self.failures };
        *count = count.saturating_add(1);
        self.partners_agree |= partner.is_some_and(|x| *self.first_partner.get_or_insert(x) != x);
        let is_to_blame = *count >= FAILURES_TO_EJECT && (partner.is_none() || self.partners_agree);
        let ejects = may_eject && is_to_blame && !self.is_ejected(now);
        if ejects {
            let length = FIRST_EJECTION.saturating_mul(1 << self.ejections.min(8));
            self.until = Some(now + length.min(LONGEST_EJECTION));
            self.ejections = self.ejections.saturating_add(1);
        }
        ejects
    }

    /// It has finished a leg, which says nothing of its transfers.
    pub fn succeed(&mut self) {
        self.failures = 0;
        self.close_if_clear();
    }

    /// KV has got across, which does not show that a decode will finish its answer.
    pub fn transfer_succeeded(&mut self) {
        self.failed_transfers = 0;
        self.first_partner = None;
        self.partners_agree = false;
        self.close_if_clear();
    }

    fn close_if_clear(&mut self) {
        if self.failures == 0 && self.failed_transfers == 0 {
            *self = Self::default();
        }
    }
}
