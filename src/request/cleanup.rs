//! Frees the blocks of a transfer that no client waits for, in the way that its engines survive.
//!
//! Simply closing the legs can leak blocks or crash an engine. `docs/design/protocol.md` has the cases.

use std::time::{Duration, Instant};

use super::context::Context;
use super::timer::Timer;
use super::transfer::{DecodeLeg, PrefillLeg, Transfer, WATCH_WRITE_EVERY};
use super::{Action, Input, LegError, Note, Output, Release};
use crate::attempt::Progress;
use crate::fleet::RankRef;
use crate::moriio::{Mode, Role, release_frame, write_failed_frame};
use crate::openai::PrefillUsage;

/// By this time an engine has taken in a leg or a frame that was sent to it.
const GRACE: Duration = Duration::from_millis(500);

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) enum CleanupCause {
    ClientLeft,
    /// A leg failed, or a whole answer has been given.
    Ended,
    /// Decode missed a deadline after prefill had handed over.
    DecodeOverdue,
    /// Decode's stream is with the client, but prefill has yet to reply.
    Streaming,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) enum CleanupStage {
    /// Aborting a prefill races with its hand-over on every version, so it runs to its end.
    AwaitingPrefill,
    /// Decode frees prefill's blocks itself, once it has started or is closed cleanly.
    AwaitingDecode,
    /// A WRITE decode often rejects what prefill rejected, and a write that is under way must
    /// end before its blocks are freed. So it is given a moment before it is told to fail.
    AboutToFailDecode,
    FailingDecode,
    ConnectingDiscard,
    Discarding,
    Done,
}

pub(super) struct Cleanup {
    pub transfer: Transfer,
    pub stage: CleanupStage,
    cause: CleanupCause,
    began: Instant,
    tried_failing_decode: bool,
    /// The decodes that could take a discarded leg. The last is being tried.
    pub discard_at: Vec<RankRef>,
}

impl Cleanup {
    pub fn start(transfer: Transfer, cause: CleanupCause, context: &mut Context) -> Self {
        let mut cleanup = Self {
            transfer,
            stage: CleanupStage::AwaitingPrefill,
            cause,
            began: context.now,
            tried_failing_decode: false,
            discard_at: Vec::new(),
        };
        let transfer = &mut cleanup.transfer;
        for timer in [Timer::FirstOutput, Timer::HandOffExpiry, Timer::WatchWrite] {
            transfer.timers.stop(timer);
        }
        if transfer.decode == DecodeLeg::Unsent {
            context.act(Action::Close(transfer.leg(Role::Decode)));
        }
        match transfer.prefill {
            PrefillLeg::Running => {
                let patience = context.work.rules.prefill_timeout;
                transfer.timers.set(Timer::PrefillReply, context.now + patience);
            }
            _ => cleanup.release_blocks(context),
        }
        cleanup
    }

    pub fn handle(&mut self, input: Input, context: &mut Context) {
        match input {
            Input::Connected(_) => self.send_discard(context),
            Input::LegEnded(leg, result) if leg.role == Role::Prefill => {
                self.on_prefill_ended(result, context)
            }
            Input::LegEnded(_, result) => self.on_decode_ended(&result, context),
            _ => {
                while let Some(timer) = self.transfer.timers.take_expired(context.now) {
                    self.on_timer(timer, context);
                }
            }
        }
    }

    fn on_prefill_ended(&mut self, result: Result<Output, LegError>, context: &mut Context) {
        let ended = self.transfer.end_prefill(result, context);
        if ended.is_ok() && self.transfer.decode == DecodeLeg::Running {
            let streamed = context.shows_first_token();
            context.report(self.transfer.ticket, Progress::HandedOff { streamed });
        }
        if self.cause == CleanupCause::Streaming {
            context.act(Action::Confirm(match ended {
                Err(LegError::Handoff(error)) => Err(error),
                // With no reply at all, the tokens still show that the KV arrived.
                ended => Ok(ended.unwrap_or(PrefillUsage::default())),
            }));
        }
        self.release_blocks(context);
    }

    fn on_decode_ended(&mut self, result: &Result<Output, LegError>, context: &mut Context) {
        if let Err(error) = result {
            self.transfer.check_for_misread(error, context);
        }
        match self.stage {
            CleanupStage::ConnectingDiscard => {
                self.discard_at.pop();
                self.connect_discard(context);
            }
            // Whatever came of it, this decode may have released the blocks, so no other is asked.
            CleanupStage::Discarding => self.finish(context),
            CleanupStage::AwaitingPrefill => self.transfer.end_decode(result),
            _ => {
                self.transfer.end_decode(result);
                if self.transfer.prefilled().is_some() {
                    self.release_blocks(context);
                } else {
                    self.finish(context);
                }
            }
        }
    }

    fn on_timer(&mut self, timer: Timer, context: &mut Context) {
        match (timer, self.stage) {
            (Timer::WatchPrefill, _) => self.transfer.note_no_reply(context),
            (Timer::PrefillReply, _) => {
                context.act(Action::Close(self.transfer.leg(Role::Prefill)));
                self.on_prefill_ended(Err(LegError::TimedOut("prefill_timeout_secs")), context);
            }
            (_, CleanupStage::AwaitingDecode) => self.await_decode(context),
            (_, CleanupStage::AboutToFailDecode) => self.fail_decode(context),
            (_, CleanupStage::FailingDecode) => self.after_failing_decode(context),
            _ => self.finish(context),
        }
    }

    /// Chooses what to do, once the prefill leg is not running.
    fn release_blocks(&mut self, context: &mut Context) {
        let overdue = self.cause == CleanupCause::DecodeOverdue;
        match (&self.transfer.prefill, self.transfer.decode) {
            (PrefillLeg::Unsent | PrefillLeg::Running, _) | (_, DecodeLeg::Collected) => {
                self.finish(context)
            }
            (PrefillLeg::HandedOver(_), DecodeLeg::Unsent) => self.release_unclaimed(context),
            (PrefillLeg::HandedOver(_), DecodeLeg::Failed) => {
                // By the time that decode is overdue, prefill frees them by its own timer.
                if !overdue {
                    self.release_if_harmless(context);
                }
                self.finish(context);
            }
            (PrefillLeg::HandedOver(_), DecodeLeg::Running) => {
                let can_be_failed = self.transfer.mode() == Mode::Write
                    && self.transfer.decode_rank.instance.capabilities.write_failed_message;
                // When a push fails, prefill does not tell decode.
                if overdue && can_be_failed {
                    self.release_if_harmless(context);
                    self.prepare_to_fail_decode(context);
                } else {
                    self.await_decode(context);
                }
            }
            (PrefillLeg::Failed { may_hold_blocks }, decode) => {
                if *may_hold_blocks {
                    self.release_if_harmless(context);
                }
                match decode {
                    DecodeLeg::Running => self.prepare_to_fail_decode(context),
                    _ => self.finish(context),
                }
            }
        }
    }

    pub(super) fn finish(&mut self, context: &mut Context) {
        self.stage = CleanupStage::Done;
        self.transfer.timers = Default::default();
        context.act(Action::Close(self.transfer.leg(Role::Prefill)));
        context.act(Action::Close(self.transfer.leg(Role::Decode)));
        if self.cause != CleanupCause::Streaming {
            context.report(self.transfer.ticket, Progress::Cancelled);
        }
    }

    /// Waits until the running decode leg has ended, or may be closed.
    fn await_decode(&mut self, context: &mut Context) {
        let transfer = &self.transfer;
        if !self.tried_failing_decode && transfer.writer_has_died(context) {
            return self.prepare_to_fail_decode(context);
        }
        if self.may_close_before_push(context) {
            return self.close_before_push(context);
        }
        // Closed while it waits for a push that is lost, a WRITE decode keeps its blocks for good.
        // Told to fail too soon, it frees blocks that a slow push may still write to.
        if !self.tried_failing_decode && transfer.may_await_push(context) {
            if context.now < transfer.write_expiry() {
                return self.wait(CleanupStage::AwaitingDecode, context.now + GRACE);
            }
            self.release_if_harmless(context);
            return self.prepare_to_fail_decode(context);
        }
        let closes_cleanly = |rank: &RankRef| match transfer.mode() {
            Mode::Read => rank.instance.capabilities.clean_read_abort,
            Mode::Write => rank.instance.capabilities.clean_write_abort,
        };
        let deadline =
            if closes_cleanly(&transfer.prefill_rank) && closes_cleanly(&transfer.decode_rank) {
                // Closed before it has seen the leg, it would free nothing.
                transfer.prefill_ended + GRACE
            } else {
                let waiting_since = self.began.max(transfer.prefill_ended);
                context.output_deadline(&transfer.decode_rank.instance, waiting_since)
            };
        if deadline <= context.now {
            return self.finish(context);
        }
        self.wait(CleanupStage::AwaitingDecode, deadline.min(context.now + WATCH_WRITE_EVERY));
    }

    /// An unstreamed leg never shows that it has its KV, and generates for nobody until its rank's
    /// gauges do. A new decode can be closed first, and be told later if the push was lost.
    fn may_close_before_push(&self, context: &Context) -> bool {
        let Transfer { prefill_rank, decode_rank, .. } = &self.transfer;
        let is_new = |rank: &RankRef| rank.instance.capabilities.clean_write_abort;
        self.cause == CleanupCause::ClientLeft
            && !self.tried_failing_decode
            && !context.shows_first_token()
            && self.transfer.mode() == Mode::Write
            && is_new(prefill_rank)
            && is_new(decode_rank)
            && decode_rank.instance.notify_endpoints(decode_rank.rank).is_some()
    }

    fn close_before_push(&mut self, context: &mut Context) {
        let transfer = &self.transfer;
        // Closed before it has seen the leg, it would free nothing.
        let seen = transfer.decode_sent.unwrap_or(context.now) + GRACE;
        if context.now < seen {
            return self.wait(CleanupStage::AwaitingDecode, seen);
        }
        let to = transfer.decode_rank.clone();
        // By then no push can still land. If this one did, decode passes the frame over.
        if let Some(frame) = write_failed_frame(&to.instance.capabilities, transfer.id) {
            context.act(Action::NotifyLater { at: transfer.write_expiry() + GRACE, to, frame });
        }
        self.finish(context);
    }

    pub(super) fn wait(&mut self, stage: CleanupStage, until: Instant) {
        self.stage = stage;
        self.transfer.timers.set(Timer::Grace, until);
    }

    fn prepare_to_fail_decode(&mut self, context: &Context) {
        self.tried_failing_decode = true;
        self.wait(CleanupStage::AboutToFailDecode, context.now + GRACE);
    }

    /// A WRITE decode has no timer, and closing it does not free the blocks that it has announced.
    fn fail_decode(&mut self, context: &mut Context) {
        let RankRef { instance, rank } = &self.transfer.decode_rank;
        let frame = write_failed_frame(&instance.capabilities, self.transfer.id);
        let Some((endpoints, frame)) = instance.notify_endpoints(*rank).zip(frame) else {
            tracing::warn!(
                "{} may keep the blocks of {}: its prefill failed, and it cannot be told before vLLM 0.33",
                instance.name(),
                self.transfer.id
            );
            return self.after_failing_decode(context);
        };
        context.act(Action::Notify { endpoints, frame });
        context.note(Note::Released(Release::WriteFailed));
        self.wait(CleanupStage::FailingDecode, context.now + 2 * GRACE);
    }

    fn after_failing_decode(&mut self, context: &mut Context) {
        // If prefill handed over, the KV may have arrived after all, and decode be generating.
        match self.transfer.prefilled() {
            Some(_) => self.await_decode(context),
            None => self.finish(context),
        }
    }

    /// False if this prefill knows no such frame, or its ports are not known.
    fn release_by_frame(&self, context: &mut Context) -> bool {
        let RankRef { instance, rank } = &self.transfer.prefill_rank;
        let endpoints = match self.transfer.prefilled().map(|prefilled| &prefilled.handoff) {
            // If the reply shows another layout than the known one, the ports are not known either.
            Some(handoff) if handoff.contradicts(&instance.topology) => None,
            handoff => instance.notify_endpoints(handoff.map_or(*rank, |handoff| handoff.rank)),
        };
        let frame = release_frame(&instance.capabilities, self.transfer.id);
        let Some((endpoints, frame)) = endpoints.zip(frame) else { return false };
        context.act(Action::Notify { endpoints, frame });
        context.note(Note::Released(Release::Frame));
        true
    }

    /// For blocks that may have been freed already. Old versions crash on a second release, and
    /// are left to their `defer_timeout`.
    fn release_if_harmless(&self, context: &mut Context) {
        if self.transfer.prefill_rank.instance.capabilities.survives_second_release {
            self.release_by_frame(context);
        }
    }

    /// For blocks that no decode has heard of.
    fn release_unclaimed(&mut self, context: &mut Context) {
        if self.transfer.has_expired(context) {
            self.release_if_harmless(context);
        } else if !self.release_by_frame(context) {
            self.discard_at = self.spare_decodes(context);
            self.discard_at.push(self.transfer.decode_rank.clone());
            return self.connect_discard(context);
        }
        self.finish(context);
    }
}
