//! Frees the blocks of an abandoned attempt, in the way that is safe for its engines' version.

use std::time::Duration;

use tokio::time::{Instant, sleep, timeout, timeout_at};

use super::deadlines::WATCH_WRITER_EVERY;
use super::{Attempt, DecodeLeg, PrefillLeg};
use crate::dispatch::Notifier;
use crate::dispatch::direct::frozen_at;
use crate::fleet::mismatch;
use crate::moriio::{Mode, Role, release_frame, write_failed_frame};
use crate::openai::{Leg, Part};
use crate::schedule::RankRef;

/// By this time an engine has taken in a leg or a frame that was sent to it.
const GRACE: Duration = Duration::from_millis(500);
const MOST_DISCARD_TRIES: usize = 3;

impl Attempt {
    /// `overdue` says that decode missed a deadline after prefill had handed over.
    pub(super) async fn settle(&mut self, overdue: bool) {
        // Aborting a prefill races with its hand-over on every version, so it runs to its end.
        let patience = Instant::now() + self.job.app.settings().prefill_timeout_secs.0;
        while matches!(self.prefill, PrefillLeg::Running(_)) {
            if self.step_by(patience).await.is_none() && Instant::now() >= patience {
                self.give_up_on_prefill();
            }
        }
        match (&self.prefill, &self.decode) {
            (PrefillLeg::Unsent, _) | (_, DecodeLeg::Collected) => {}
            (PrefillLeg::HandedOver(_), DecodeLeg::Unsent) => self.release().await,
            (PrefillLeg::HandedOver(_), _) => {
                if overdue
                    && self.mode() == Mode::Write
                    && self.decode_at.instance.capabilities.write_failed_message
                {
                    // When a push fails, prefill does not tell decode.
                    self.release_if_harmless().await;
                    self.free_waiting_decode().await;
                }
                self.let_decode_collect().await;
                if matches!(self.decode, DecodeLeg::Failed) && !overdue {
                    self.release_if_harmless().await;
                }
            }
            (prefill, _) => {
                if matches!(prefill, PrefillLeg::Failed { may_hold_blocks: true }) {
                    self.release_if_harmless().await;
                }
                self.free_waiting_decode().await;
            }
        }
    }

    /// Waits until `deadline` for a running decode leg. True if it is still running then.
    async fn decode_outlasts(&mut self, deadline: Instant) -> bool {
        matches!(self.decode, DecodeLeg::Running(_))
            && timeout_at(deadline, self.step()).await.is_err()
    }

    /// Returns once the decode leg has ended or may be closed. Decode then frees prefill itself.
    async fn let_decode_collect(&mut self) {
        let (app, decode) = (self.job.app.clone(), self.decode_at.instance.clone());
        let clean_abort =
            [&decode, &self.prefill_at.instance].iter().all(|side| match self.mode() {
                Mode::Read => side.capabilities.clean_read_abort,
                Mode::Write => side.capabilities.clean_write_abort,
            });
        let (began, mut told) = (Instant::now(), false);
        loop {
            let deadline = match (clean_abort, self.job.request.shows_first_token()) {
                // Closed before it has seen the leg, it would free nothing.
                (true, _) => self.stage_began + GRACE,
                (false, true) => began + app.settings().first_token_timeout_secs.0,
                // This shows no first token, so it runs for as long as its engine works.
                (false, false) => frozen_at(&app, &decode, began),
            };
            if !self.decode_outlasts(deadline.min(Instant::now() + WATCH_WRITER_EVERY)).await {
                return;
            }
            if !told && self.writer_has_died() {
                told = true;
                self.free_waiting_decode().await;
            }
            if Instant::now() >= deadline {
                return;
            }
        }
    }

    /// WRITE decode has no timer, and closing it does not free the blocks that it has announced.
    async fn free_waiting_decode(&mut self) {
        // It often rejects what prefill rejected. And a write that is under way must end first.
        if !self.decode_outlasts(Instant::now() + GRACE).await {
            return;
        }
        let RankRef { instance, rank } = &self.decode_at;
        let frame = write_failed_frame(&instance.capabilities, self.transfer);
        if self.notify(instance.notify_endpoints(*rank), frame, "write_failed") {
            self.decode_outlasts(Instant::now() + 2 * GRACE).await;
        } else {
            tracing::warn!(
                "{} may keep the blocks of {}: its prefill failed, and it cannot be told before vLLM 0.33",
                instance.name(),
                self.transfer
            );
        }
    }

    fn notify(
        &self,
        endpoints: Option<Vec<std::net::SocketAddr>>,
        frame: Option<Vec<u8>>,
        method: &'static str,
    ) -> bool {
        let app = &self.job.app;
        let sent = endpoints
            .zip(frame)
            .is_some_and(|(endpoints, frame)| app.notifier.send(endpoints, frame));
        if sent {
            app.telemetry.count_release(method);
        }
        sent
    }

    async fn release_by_frame(&mut self) -> bool {
        let (instance, handoff) = (&self.prefill_at.instance, self.prefilled().map(|x| &x.handoff));
        // If the reply shows another layout than the known one, the ports are not known either.
        let endpoints = match handoff {
            Some(handoff) if handoff.contradicts(&instance.topology) => None,
            _ => instance
                .notify_endpoints(handoff.map_or(self.prefill_at.rank, |handoff| handoff.rank)),
        };
        let sent =
            self.notify(endpoints, release_frame(&instance.capabilities, self.transfer), "release");
        if sent {
            sleep(Notifier::FLIGHT_TIME).await;
        }
        sent
    }

    /// For blocks that may have been freed already. Old versions crash on a second release, and
    /// are left to their `defer_timeout`.
    async fn release_if_harmless(&mut self) {
        if self.prefill_at.instance.capabilities.survives_second_release {
            self.release_by_frame().await;
        }
    }

    /// For blocks that no decode has heard of.
    async fn release(&mut self) {
        if self.has_expired() {
            return self.release_if_harmless().await;
        }
        if self.release_by_frame().await {
            return;
        }
        let (job, prefill) = (self.job.clone(), self.prefill_at.instance.clone());
        let mut decodes = vec![self.decode_at.clone()];
        // In WRITE, prefill is bound to the decode that it was told of.
        if self.mode() == Mode::Read {
            let fleet = job.app.fleet();
            let fits = fleet.serving(Role::Decode).filter(|other| {
                other.id != self.decode_at.instance.id
                    && other.capabilities == self.decode_at.instance.capabilities
                    && job.request.model.as_deref().is_none_or(|model| other.may_serve(model))
                    && mismatch(&prefill, other).is_none()
            });
            decodes.extend(
                fits.map(|other| RankRef { instance: other.clone(), rank: 0 })
                    .take(MOST_DISCARD_TRIES),
            );
        }
        // An old WRITE decode hangs on a prompt of one token. The answer is dropped anyway.
        let one_token = self.prefilled().is_some_and(|x| x.usage.prompt_tokens == Some(1));
        let part = if one_token && self.mode() == Mode::Write {
            Part::of_two_tokens()
        } else {
            self.part.clone()
        };
        for decode in decodes {
            let Ok(connection) = job.connect(&decode).await else { continue };
            let (id, params) = self.decode_leg(&decode);
            let leg = job.send_leg(connection, &decode, &part, &id, Leg::Discard(params));
            job.app.telemetry.count_release("discarded_decode");
            // Whatever came of it, this decode may have released the blocks, so no other is asked.
            return drop(timeout(job.app.settings().first_token_timeout_secs.0, leg).await);
        }
        tracing::warn!(
            "{} keeps the blocks of {}: no decode could collect them",
            prefill.name(),
            self.transfer
        );
    }
}
