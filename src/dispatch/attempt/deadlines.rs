//! When an attempt has waited too long, or can no longer be trusted.

use tokio::time::Instant;

use crate::dispatch::direct::frozen_at;
use crate::dispatch::failure::{LegError, LegFailure};
use crate::dispatch::lease::DecodeLease;
use crate::moriio::Mode;

use super::Attempt;

/// Prefill's timer starts before its reply arrives, and an abort takes time to land.
const USABLE_DEFER_TIME: f64 = 0.9;

pub(super) const WATCH_WRITER_EVERY: std::time::Duration = std::time::Duration::from_secs(2);

impl Attempt {
    /// When to look again, unless the leg that is awaited is already overdue.
    pub(super) fn deadline(&self) -> Result<Instant, LegFailure> {
        let (settings, now) = (self.job.app.settings(), Instant::now());
        let until =
            |deadline: Instant, error| if now < deadline { Ok(deadline) } else { Err(error) };
        if self.prefilled().is_none() {
            let deadline = self.stage_began + settings.prefill_timeout_secs.0;
            return until(deadline, LegError::TimedOut("prefill_timeout_secs"))
                .map_err(|x| self.at_prefill(x));
        }
        let streamed = self.job.request.shows_first_token();
        let mut deadline = self.stage_began + settings.first_token_timeout_secs.0;
        if !streamed && now >= deadline {
            deadline = frozen_at(&self.job.app, &self.decode_at.instance, self.stage_began);
        }
        if self.mode() == Mode::Write && self.is_pending() {
            if self.writer_has_died() {
                return Err(
                    self.at_prefill(LegError::Broken("it died before decode had its KV".into()))
                );
            }
            deadline = deadline.min(now + WATCH_WRITER_EVERY);
        }
        let freed = self.stage_began + settings.defer_timeout_secs.0.mul_f64(USABLE_DEFER_TIME);
        // A late READ gives wrong text, so a stream must show its token. The others can only go
        // by what the engine says of its queue.
        let unproven = || (streamed && self.mode() == Mode::Read) || self.is_pending();
        if self.prefill_at.instance.capabilities.frees_after_defer_timeout
            && (now < freed || unproven())
        {
            deadline = deadline.min(until(freed, LegError::Late).map_err(|x| self.at_decode(x))?);
        }
        until(deadline, LegError::TimedOut("first_token_timeout_secs"))
            .map_err(|x| self.at_decode(x))
    }

    fn is_pending(&self) -> bool {
        self.decode_lease.as_ref().is_some_and(DecodeLease::is_pending)
    }

    /// WRITE prefill answers before it pushes, and decode would wait for that push for good.
    pub(super) fn writer_has_died(&self) -> bool {
        let died = self.job.app.fleet().member(&self.prefill_at.instance).map(|member| member.died);
        self.mode() == Mode::Write
            && died.is_none_or(|died| died.is_some_and(|when| when >= self.began))
    }
}
