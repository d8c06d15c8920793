//! When an attempt has waited too long, or can no longer be trusted.
//!
//! Prefill frees a hand-off's blocks `defer_timeout` after it finishes, and tells nobody. So a READ
//! decode's output is used only with proof that it began before then: the output itself, or an
//! empty queue on its rank, seen in time.

use std::time::Duration;

use tokio::time::{Instant, timeout_at};

use crate::dispatch::direct::frozen_at;
use crate::dispatch::failure::{Lateness, LegError, LegFailure};
use crate::dispatch::lease::DecodeLease;
use crate::moriio::Mode;
use crate::schedule::Evidence;

use super::{Attempt, PrefillLeg, Step};

/// Prefill's timer starts before its reply arrives, and an abort takes time to land.
const USABLE_DEFER_TIME: f64 = 0.9;
/// A deadline that is noticed after this share of `defer_timeout` was slept through.
const LAST_DEFER_TIME: f64 = 0.95;
/// How often, as a share of `defer_timeout`, a running prefill is noted to have no reply yet.
const WATCH_PREFILL_EVERY: f64 = 0.02;
pub(super) const WATCH_WRITER_EVERY: Duration = Duration::from_secs(2);
/// No healthy decode is slower than this for a whole answer.
const SLOWEST_TOKEN: Duration = Duration::from_millis(250);

impl Attempt {
    fn defer_time(&self, share: f64) -> Duration {
        self.job.app.settings().defer_timeout_secs.0.mul_f64(share)
    }

    /// Waits for a leg to end, until `deadline` at the latest. It may give up sooner.
    pub(super) async fn step_by(&mut self, deadline: Instant) -> Option<Step> {
        if !matches!(self.prefill, PrefillLeg::Running(_)) {
            return timeout_at(deadline, self.step()).await.ok();
        }
        let began = Instant::now();
        let period = self.defer_time(WATCH_PREFILL_EVERY);
        let step = timeout_at(deadline.min(began + period), self.step()).await.ok();
        // A paused process wakes to its timers before it reads its sockets. So only a wait of the
        // usual length shows that the reply had not come when that wait began.
        if step.is_none() && (period..2 * period).contains(&began.elapsed()) {
            self.unanswered_at = began;
        }
        step
    }

    /// Whether prefill may have freed the hand-off's blocks, or is about to.
    pub(super) fn has_expired(&self) -> bool {
        self.prefill_at.instance.capabilities.frees_after_defer_timeout
            && self.unanswered_at.elapsed() >= self.defer_time(USABLE_DEFER_TIME)
    }

    /// When to look again, unless the leg that is awaited is already overdue.
    pub(super) fn deadline(&mut self) -> Result<Instant, LegFailure> {
        let settings = self.job.app.settings();
        let now = Instant::now();
        if self.prefilled().is_none() {
            let deadline = self.stage_began + settings.prefill_timeout_secs.0;
            let overdue = || self.at_prefill(LegError::TimedOut("prefill_timeout_secs"));
            return (now < deadline).then_some(deadline).ok_or_else(overdue);
        }
        let mut deadline = self.stage_began + settings.first_token_timeout_secs.0;
        if !self.job.request.shows_first_token() && now >= deadline {
            deadline = frozen_at(&self.job.app, &self.decode_at.instance, self.stage_began);
        }
        let next_check = match self.mode() {
            Mode::Read => self.check_read()?,
            Mode::Write => self.check_write(now)?,
        };
        if now >= deadline {
            return Err(self.at_decode(LegError::TimedOut("first_token_timeout_secs")));
        }
        Ok(next_check.map_or(deadline, |check| check.min(deadline)))
    }

    fn evidence(&self) -> Evidence {
        self.decode_lease.as_ref().map(DecodeLease::evidence).unwrap_or_default()
    }

    fn late(&self, lateness: Lateness) -> LegFailure {
        self.at_decode(LegError::Late(lateness))
    }

    /// Fails once the read may be of freed blocks. Otherwise says when to check again.
    pub(super) fn check_read(&mut self) -> Result<Option<Instant>, LegFailure> {
        if self.read_in_time || !self.prefill_at.instance.capabilities.frees_after_defer_timeout {
            return Ok(None);
        }
        if !self.has_expired() {
            return Ok(Some(self.unanswered_at + self.defer_time(USABLE_DEFER_TIME)));
        }
        let last_moment = self.unanswered_at + self.defer_time(LAST_DEFER_TIME);
        let streamed = self.job.request.shows_first_token();
        let evidence = self.evidence();
        // A stream that had started would have shown a token.
        if !streamed && evidence.started_by.is_some_and(|time| time.le(&last_moment.into_std())) {
            self.read_in_time = true;
            return Ok(None);
        }
        Err(self.late(if Instant::now() > last_moment {
            Lateness::Unwatched
        } else if streamed || evidence.rank_idle {
            Lateness::Unstarted
        } else {
            Lateness::Unproven
        }))
    }

    /// A late WRITE gives no wrong text, but its decode may wait for good. Says when to check again.
    fn check_write(&self, now: Instant) -> Result<Option<Instant>, LegFailure> {
        let streamed = self.job.request.shows_first_token();
        let given_up = self.stage_began + self.defer_time(USABLE_DEFER_TIME);
        if now < given_up.min(self.stage_began + WATCH_WRITER_EVERY) {
            return Ok(Some(given_up.min(self.stage_began + WATCH_WRITER_EVERY)));
        }
        let evidence = self.evidence();
        if !streamed && evidence.likely_started {
            return Ok(None);
        }
        if self.writer_has_died() {
            let died = LegError::Broken("it died before decode had its KV".into());
            return Err(self.at_prefill(died));
        }
        let prefill = &self.prefill_at.instance.capabilities;
        if now < given_up {
            return Ok(Some(given_up.min(now + WATCH_WRITER_EVERY)));
        }
        if prefill.frees_after_defer_timeout {
            if streamed || evidence.rank_idle || now >= self.longest_generation() {
                return Err(self.late(Lateness::Unstarted));
            }
            // Such a prefill drops a late decode's request without a word, but can stand in.
            if !prefill.write_failed_message && prefill.plain_write_prefill {
                return Err(self.late(Lateness::Unproven));
            }
        }
        Ok(Some(now + WATCH_WRITER_EVERY))
    }

    /// When even a slow decode would have written the longest answer that the request allows.
    fn longest_generation(&self) -> Instant {
        let tokens = self.job.request.limit.or(self.decode_at.instance.context_length());
        let tokens = u32::try_from(tokens.unwrap_or(u64::MAX)).unwrap_or(u32::MAX);
        let first_token = self.job.app.settings().first_token_timeout_secs.0;
        self.stage_began + first_token + SLOWEST_TOKEN * tokens
    }

    /// WRITE prefill answers before it pushes, and decode would wait for that push for good.
    pub(super) fn writer_has_died(&self) -> bool {
        let died = self.job.app.fleet().member(&self.prefill_at.instance).map(|member| member.died);
        self.mode() == Mode::Write
            && died.is_none_or(|died| died.is_some_and(|when| when >= self.began))
    }
}
