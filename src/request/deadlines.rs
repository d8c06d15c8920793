//! When an attempt on a pair has waited too long, or can no longer be trusted.
//!
//! Prefill frees a hand-off's blocks `defer_timeout` after it finishes, and tells nobody. So a READ
//! decode's output is used only with proof that it began before then: the output itself, or an
//! empty queue on its rank, seen in time.

use std::time::Instant;

use super::context::Context;
use super::failure::{Lateness, LegFailure};
use super::pair::PairAttempt;
use super::timer::Timer;
use super::transfer::WATCH_WRITE_EVERY;
use super::{Action, Break, LegError};
use crate::fleet::RankRef;
use crate::moriio::{Mode, write_failed_frame};

/// An expiry that is noticed after this share of `defer_timeout` was slept through.
const LAST_DEFER_TIME: f64 = 0.95;

impl PairAttempt {
    pub(super) fn set_decode_timers(&mut self, context: &Context) {
        let first_output = self.transfer.prefill_ended + context.work.rules.first_token_timeout;
        self.transfer.timers.set(Timer::FirstOutput, first_output);
        match (self.transfer.mode(), self.transfer.expiry()) {
            (Mode::Read, Some(expiry)) => self.transfer.timers.set(Timer::HandOffExpiry, expiry),
            (Mode::Read, None) => {}
            (Mode::Write, _) => self.watch_write(context),
        }
    }

    pub(super) fn on_timeout(&mut self, context: &mut Context) -> Result<(), LegFailure> {
        while let Some(timer) = self.transfer.timers.take_expired(context.now) {
            match timer {
                Timer::PrefillReply => {
                    return Err(self.at_prefill(LegError::TimedOut("prefill_timeout_secs")));
                }
                Timer::WatchPrefill => self.transfer.note_no_reply(context),
                Timer::FirstOutput => self.check_output(context)?,
                Timer::HandOffExpiry => self.check_read(context)?,
                Timer::WatchWrite => self.check_write(context)?,
                Timer::AppendPatience | Timer::Grace => {}
            }
        }
        Ok(())
    }

    fn check_output(&mut self, context: &Context) -> Result<(), LegFailure> {
        // After a pause both deadlines may be over, and lateness says more of what is safe next.
        if self.transfer.mode() == Mode::Read {
            self.check_read(context)?;
        }
        let decode = &self.transfer.decode_rank.instance;
        let deadline = context.output_deadline(decode, self.transfer.prefill_ended);
        if deadline <= context.now {
            return Err(self.at_decode(LegError::TimedOut("first_token_timeout_secs")));
        }
        self.transfer.timers.set(Timer::FirstOutput, deadline);
        Ok(())
    }

    fn late(&self, lateness: Lateness) -> LegFailure {
        self.at_decode(LegError::Late(lateness))
    }

    /// Fails once a READ decode may be reading freed blocks.
    pub(super) fn check_read(&mut self, context: &Context) -> Result<(), LegFailure> {
        if self.read_in_time || !self.transfer.has_expired(context) {
            return Ok(());
        }
        let margin = self.transfer.defer_timeout.mul_f64(LAST_DEFER_TIME);
        let last_moment = self.transfer.unanswered_at + margin;
        let streamed = context.shows_first_token();
        let evidence = context.surroundings.evidence(self.transfer.ticket);
        // A stream that had started would have shown a token.
        if !streamed && evidence.started_by.is_some_and(|time| time <= last_moment) {
            self.read_in_time = true;
            return Ok(());
        }
        Err(self.late(if context.now > last_moment {
            Lateness::Unwatched
        } else if streamed || evidence.rank_idle {
            Lateness::Unstarted
        } else {
            Lateness::Unproven
        }))
    }

    fn watch_write(&mut self, context: &Context) {
        let next = context.now + WATCH_WRITE_EVERY;
        let expiry = Some(self.transfer.write_expiry()).filter(|expiry| *expiry > context.now);
        self.transfer.timers.set(Timer::WatchWrite, expiry.map_or(next, |expiry| expiry.min(next)));
    }

    /// A late WRITE gives no wrong text, but its decode may wait for its KV for good.
    fn check_write(&mut self, context: &mut Context) -> Result<(), LegFailure> {
        let streamed = context.shows_first_token();
        let evidence = context.surroundings.evidence(self.transfer.ticket);
        if !streamed && evidence.started_by.is_none() {
            self.fail_lost_push(context);
        }
        // A leg that is older than this when its prefill dies has long had its KV.
        let may_be_orphaned = evidence.push_is_overdue
            && context.now < self.transfer.write_expiry()
            && self.transfer.writer_has_died(context);
        if !streamed && evidence.likely_started && !may_be_orphaned {
            if evidence.started_by.is_some() {
                return Ok(());
            }
            // Later legs overtake one whose KV never comes, so the guess is trusted only for as
            // long as an answer could take.
            if context.now < self.longest_generation(context) {
                self.watch_write(context);
                return Ok(());
            }
        }
        if self.transfer.writer_has_died(context) {
            return Err(self.at_prefill(LegError::Broken(Break::WriterDied)));
        }
        let prefill = &self.transfer.prefill_rank.instance.capabilities;
        if prefill.frees_after_defer_timeout && context.now >= self.transfer.write_expiry() {
            if streamed || evidence.rank_idle || context.now >= self.longest_generation(context) {
                return Err(self.late(Lateness::Unstarted));
            }
            // Such a prefill drops a late decode's transfer without telling it, so the leg may be
            // stuck. It can also serve the request itself, so nothing is lost by giving up.
            if !prefill.write_failed_message && prefill.plain_write_prefill {
                return Err(self.late(Lateness::Unproven));
            }
        }
        self.watch_write(context);
        Ok(())
    }

    /// Nothing shows whether an unstreamed leg has its KV. Once no push can still land, its decode is
    /// told that the push has failed. One that has the KV passes the frame over.
    fn fail_lost_push(&mut self, context: &mut Context) {
        let transfer = &self.transfer;
        if self.has_failed_push || context.now < transfer.prefill_ended + transfer.defer_timeout {
            return;
        }
        self.has_failed_push = true;
        let RankRef { instance, rank } = &transfer.decode_rank;
        let frame = write_failed_frame(&instance.capabilities, transfer.id);
        if let Some((endpoints, frame)) = instance.notify_endpoints(*rank).zip(frame) {
            context.act(Action::Notify { endpoints, frame });
        }
    }

    fn longest_generation(&self, context: &Context) -> Instant {
        context.longest_generation(&self.transfer.decode_rank.instance, self.transfer.prefill_ended)
    }
}
