//! An attempt on one rank. With no transfer, its leg can be closed at any time.

use std::time::{Duration, Instant};

use super::context::Context;
use super::failure::LegFailure;
use super::timer::{Timer, Timers};
use super::{Action, Answered, Input, LegError, LegId, Note, Output, Target};
use crate::attempt::Progress;
use crate::fleet::RankRef;
use crate::moriio::RequestId;
use crate::openai::{Leg, PrefillUsage};
use crate::schedule::{Assignment, Placement};

#[derive(Debug)]
pub(super) struct SingleAttempt {
    pub leg: LegId,
    pub rank: RankRef,
    id: RequestId,
    pub sent: Option<Instant>,

    patience: Option<Duration>,
    cache: Option<u64>,
    pub timers: Timers,
}

impl SingleAttempt {
    pub fn start(placement: &Placement, rank: RankRef, context: &mut Context) -> Self {
        let registration = &rank.instance.registration;
        let leg = LegId { ticket: placement.ticket, role: registration.role };
        // Nothing reads these addresses without transfer params, but no engine gets a short id.
        let nonce = context.surroundings.next_nonce();
        let id = RequestId::new(&registration.kv, &registration.kv, nonce);
        let assignment = Assignment::Single { rank: rank.clone() };
        context.note(Note::Attempt { id: id.clone(), assignment });
        context.act(Action::Connect(leg, rank.clone()));
        Self {
            leg,
            rank,
            id,
            sent: None,

            patience: placement.patience,
            cache: placement.decode_cache,
            timers: Timers::default(),
        }
    }

    pub fn handle(
        &mut self,
        input: Input,
        context: &mut Context,
    ) -> Result<Option<Answered>, LegFailure> {
        let result = match input {
            Input::Connected(_) => {
                self.send(context);
                Ok(None)
            }
            Input::LegEnded(_, result) => result.map(|output| Some(self.answer(output))),
            _ => self.check_deadline(context).map(|()| None),
        };
        result.map_err(|error| {
            if error.is_rejection() {
                context.report(self.leg.ticket, Progress::Rejected);
            }
            LegFailure { at: self.rank.clone(), error }
        })
    }

    fn send(&mut self, context: &mut Context) {
        let previous_response = match &context.work.target {
            Target::StoredResponse { name, .. } => Some(format!("\"{name}\"").into()),
            _ => None,
        };
        context.act(Action::Send {
            leg: self.leg,
            to: self.rank.clone(),
            id: self.id.clone(),
            sequence: context.work.sequence.clone().in_cache(self.cache),
            body: Leg::Plain { previous_response },
        });
        self.sent = Some(context.now);
        self.timers.set(Timer::FirstOutput, context.now + context.work.rules.first_token_timeout);
        if let Some(patience) = self.patience {
            self.timers.set(Timer::AppendPatience, context.now + patience);
        }
    }

    fn check_deadline(&mut self, context: &mut Context) -> Result<(), LegError> {
        match self.timers.take_expired(context.now) {
            None => return Ok(()),
            // Closing the leg stops the decode from computing the rest of the prompt.
            Some(Timer::AppendPatience) => {
                context.report(self.leg.ticket, Progress::NotHeld);
                return Err(LegError::NotHeld);
            }
            Some(_) => {}
        }
        let deadline =
            context.output_deadline(&self.rank.instance, self.sent.unwrap_or(context.now));
        if deadline <= context.now {
            return Err(LegError::TimedOut("first_token_timeout_secs"));
        }
        self.timers.set(Timer::FirstOutput, deadline);
        Ok(())
    }

    fn answer(&self, output: Output) -> Answered {
        Answered {
            leg: self.leg,
            rank: self.rank.clone(),
            id: self.id.clone(),
            output,
            // The engine's own cache figures are right.
            prefill_usage: Some(PrefillUsage::default()),
        }
    }

    pub fn abandon(&self, context: &mut Context) {
        context.act(Action::Close(self.leg));
        context.report(self.leg.ticket, Progress::Cancelled);
    }
}
