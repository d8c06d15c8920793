//! A sequence's transitions: it is placed, makes attempts until one answers, and
//! cleans up after each.

use super::cleanup::{Cleanup, CleanupCause, CleanupStage};
use super::context::Context;
use super::failure::LegFailure;
use super::pair::PairAttempt;
use super::preflight::{self, OnNo};
use super::retries::{FailedAttempt, Retries};
use super::shapes::{self, PREFILL_ALONE, choose_plan};
use super::single::SingleAttempt;
use super::state::{Assigned, State};
use super::timer::Timers;
use super::transfer::{DecodeLeg, Transfer};
use super::{Action, Answered, Failure, Input, LegError, Note, Output, Unplaced};
use crate::attempt::Progress;
use crate::error::ApiError;
use crate::openai::{Plan, Prompt};
use crate::schedule::{Assignment, Demand, Pin, Placement};

pub(super) struct Life {
    state: State,
    /// `None` only for a sequence that was refused before it was ever submitted.
    demand: Option<Demand>,
    retries: Retries,
    /// No instance lists the model, so the sequence is sent only for an engine to judge the name.
    model_is_unlisted: bool,
    /// Attempts that are over, and whose blocks are still being freed.
    cleanups: Vec<Cleanup>,
}

fn advance_cleanup(cleanup: &mut Cleanup, input: Input, context: &mut Context) {
    let before = cleanup.stage;
    cleanup.handle(input, context);
    if before != cleanup.stage {
        tracing::debug!("cleanup of {}: {before:?} -> {:?}", cleanup.transfer.id, cleanup.stage);
    }
}

impl Life {
    pub fn begin(context: &mut Context) -> Self {
        let mut life = Self {
            state: State::Finished,
            demand: None,
            retries: Retries::default(),
            model_is_unlisted: false,
            cleanups: Vec::new(),
        };
        match context.surroundings.check_poison().and_then(|()| shapes::first_demand(context)) {
            Ok(demand) => life.submit(demand, context),
            Err(error) => life.fail(error, context),
        }
        life
    }

    pub fn timers(&self) -> impl Iterator<Item = &Timers> {
        let current = match &self.state {
            State::Pair(attempt) => Some(&attempt.transfer.timers),
            State::Single(attempt) => Some(&attempt.timers),
            _ => None,
        };
        current.into_iter().chain(self.cleanups.iter().map(|cleanup| &cleanup.transfer.timers))
    }

    pub fn is_over(&self) -> bool {
        matches!(self.state, State::Finished) && self.cleanups.is_empty()
    }

    pub fn handle(&mut self, input: Input, context: &mut Context) {
        let before = self.state.name();
        self.dispatch(input, context);
        self.cleanups.retain(|cleanup| cleanup.stage != CleanupStage::Done);
        if before != self.state.name() {
            tracing::debug!("{before:?} -> {:?}", self.state.name());
        }
    }

    fn dispatch(&mut self, input: Input, context: &mut Context) {
        match input {
            Input::Placed(placement) => self.on_placed(placement, context),
            Input::Unplaced(Unplaced::UnknownModel(error)) => self.on_unknown_model(error, context),
            Input::Unplaced(Unplaced::Refused(error)) => self.fail(error, context),
            Input::Told(yes) => self.on_told(yes, context),
            Input::Blamed => {
                if let State::Blaming(failed) = self.state.take() {
                    self.retry_or_fail(failed, context);
                }
            }
            Input::Connected(leg) | Input::LegEnded(leg, _) => {
                match self.cleanups.iter_mut().find(|x| x.transfer.ticket == leg.ticket) {
                    Some(cleanup) => advance_cleanup(cleanup, input, context),
                    None => self.advance_attempt(input, context),
                }
            }
            Input::Timeout => {
                for cleanup in &mut self.cleanups {
                    advance_cleanup(cleanup, Input::Timeout, context);
                }
                self.advance_attempt(Input::Timeout, context);
            }
            Input::MayBeLost => {
                if let Some(loss) = self.demand.as_ref().and_then(|x| self.state.loss(x, context)) {
                    self.on_leg_failed(loss, context);
                }
            }
            Input::ClientLeft => self.abandon(CleanupCause::ClientLeft, context),
        }
    }

    fn submit(&mut self, demand: Demand, context: &mut Context) {
        context.act(Action::Submit(demand.clone()));
        self.demand = Some(demand);
        self.state = State::Queued { since: context.now };
    }

    fn fail(&mut self, failure: impl Into<Failure>, context: &mut Context) {
        context.act(Action::Fail(failure.into()));
        self.state = State::Finished;
    }

    /// An engine may load an adapter when it is first named, so a prefill judges the name.
    fn on_unknown_model(&mut self, not_found: ApiError, context: &mut Context) {
        self.model_is_unlisted = true;
        // It will nearly always be refused, so it counts as no prompt. As a retry, it skips the queue.
        let on_any_prefill = |demand| Demand {
            model: None,
            prompt: Prompt::default(),
            shapes: PREFILL_ALONE,
            retry: true,
            ..demand
        };
        match self.demand.take().map(on_any_prefill) {
            Some(demand) if context.surroundings.can_serve(&demand) => self.submit(demand, context),
            _ => self.fail(not_found, context),
        }
    }

    fn on_placed(&mut self, placement: Placement, context: &mut Context) {
        let State::Queued { since } = self.state else {
            return context.report(placement.ticket, Progress::Cancelled);
        };
        if !placement.explanation.is_empty() {
            let (shape, reason) = (placement.assignment.shape_name(), placement.reason.name());
            tracing::debug!("placed as {shape} ({reason}): {}", placement.explanation);
        }
        let request = &context.work.request;
        let plan = match &placement.assignment {
            Assignment::Single { rank } => {
                request.check_survivable(&rank.instance.capabilities).map(|()| Plan::PrefillAlone)
            }
            Assignment::Pair { prefill, decode } => choose_plan(
                context.work,
                &prefill.instance,
                &decode.instance,
                placement.prompt_tokens,
            ),
        };
        let plan = match plan {
            Ok(plan) => plan,
            Err(error) => {
                context.report(placement.ticket, Progress::Cancelled);
                return self.fail(error, context);
            }
        };
        let checks = preflight::checks(request, &placement.assignment);
        let waited = context.now.saturating_duration_since(since);
        self.check_or_start(Assigned { placement, waited, plan, checks }, context);
    }

    fn on_told(&mut self, yes: bool, context: &mut Context) {
        let State::Checking(mut assigned) = self.state.take() else { return };
        match assigned.checks.pop().filter(|_| !yes).map(|check| check.on_no) {
            None => self.check_or_start(assigned, context),
            Some(OnNo::UsePrefillAlone) => self.move_to_prefill(assigned.placement, context),
            Some(OnNo::Refuse(error)) => {
                context.report(assigned.placement.ticket, Progress::Cancelled);
                self.fail(error, context);
            }
        }
    }

    fn check_or_start(&mut self, assigned: Assigned, context: &mut Context) {
        if let Some(check) = assigned.checks.last() {
            context.act(Action::Ask(check.question.clone()));
            self.state = State::Checking(assigned);
            return;
        }
        let Assigned { placement, waited, plan, .. } = assigned;
        // The scheduler does not ask a pinned pair whether it can split the request.
        if plan == Plan::PrefillAlone && matches!(placement.assignment, Assignment::Pair { .. }) {
            return self.move_to_prefill(placement, context);
        }
        if !self.model_is_unlisted {
            context.note(Note::Placed { placement: placement.clone(), waited });
        }
        self.state = match &placement.assignment {
            Assignment::Single { rank } => {
                State::Single(SingleAttempt::start(&placement, rank.clone(), context))
            }
            Assignment::Pair { prefill, decode } => State::Pair(PairAttempt::start(
                &placement,
                prefill.clone(),
                decode.clone(),
                plan,
                context,
            )),
        };
    }

    /// Gives back a pair that has been sent nothing, and asks for a prefill alone.
    fn move_to_prefill(&mut self, placement: Placement, context: &mut Context) {
        context.report(placement.ticket, Progress::Cancelled);
        let Some(mut demand) = self.demand.take() else { return };
        if let Some(Pin::Pair { prefill, .. }) = demand.pin {
            demand.pin = Some(Pin::Rank(prefill));
        }
        // It has had its turn in the queue, as a retry has.
        self.submit(Demand { shapes: PREFILL_ALONE, retry: true, ..demand }, context);
    }

    fn advance_attempt(&mut self, input: Input, context: &mut Context) {
        let step = match &mut self.state {
            State::Pair(attempt) => attempt.handle(input, context),
            State::Single(attempt) => attempt.handle(input, context),
            _ => return,
        };
        match step {
            Ok(None) => {}
            Ok(Some(answered)) => self.answer(answered, context),
            Err(failure) => self.on_leg_failed(failure, context),
        }
    }

    fn answer(&mut self, answered: Answered, context: &mut Context) {
        let leg = answered.leg;
        let streaming = matches!(answered.output, Output::Stream);
        let from_decode_leg =
            matches!(&self.state, State::Pair(x) if x.transfer.decode == DecodeLeg::Collected);
        if from_decode_leg || matches!(self.state, State::Single(_)) {
            context.report(leg.ticket, Progress::FirstOutput);
        }
        if !streaming {
            context.report(leg.ticket, Progress::Completed(leg.role));
        }
        context.act(Action::Answer(Box::new(answered)));
        let State::Pair(PairAttempt { transfer, .. }) = self.state.take() else { return };
        // Usually prefill has handed over and decode has collected, which leaves nothing to free.
        if !from_decode_leg || transfer.prefilled().is_none() {
            self.clean_up(
                transfer,
                if streaming { CleanupCause::Streaming } else { CleanupCause::Ended },
                context,
            );
        }
    }

    fn on_leg_failed(&mut self, failure: LegFailure, context: &mut Context) {
        let transfer = match &self.state {
            State::Pair(attempt) => Some(&attempt.transfer),
            _ => None,
        };
        let prefill_serves_alone = transfer.is_some_and(|x| x.prefill_rank.instance.serves_alone());
        let decode_overdue = transfer.is_some_and(|transfer| transfer.prefilled().is_some())
            && matches!(failure.error, LegError::Late(_) | LegError::TimedOut(_));
        if let Some(transfer) =
            transfer.filter(|x| x.decode_rank.instance.id == failure.at.instance.id)
        {
            transfer.check_for_misread(&failure.error, context);
        }
        let accusation = self.state.accusation(&failure);
        self.abandon(
            if decode_overdue { CleanupCause::DecodeOverdue } else { CleanupCause::Ended },
            context,
        );
        // An adapter that cannot be loaded gives a 500 on every engine, and that is no fault of theirs.
        if self.model_is_unlisted && matches!(failure.error, LegError::Status(_)) {
            return self.fail(failure, context);
        }
        let partner = accusation.partner.clone();
        let failed = FailedAttempt { failure, partner, prefill_serves_alone };
        if accusation.blame.is_none() && accusation.suspects.is_empty() {
            return self.retry_or_fail(failed, context);
        }
        context.act(Action::Blame(Box::new(accusation)));
        self.state = State::Blaming(failed);
    }

    fn retry_or_fail(&mut self, failed: FailedAttempt, context: &mut Context) {
        let Some(mut demand) = self.demand.take() else {
            return self.fail(failed.failure, context);
        };
        match self.retries.prepare_next(failed, &mut demand, context) {
            Ok(()) => self.submit(demand, context),
            Err(failure) => self.fail(failure, context),
        }
    }

    /// Gives up whatever the sequence is doing for its client.
    fn abandon(&mut self, cause: CleanupCause, context: &mut Context) {
        match self.state.take() {
            State::Queued { .. } => context.act(Action::Withdraw),
            State::Checking(Assigned { placement, .. }) => {
                context.act(Action::Withdraw);
                context.report(placement.ticket, Progress::Cancelled);
            }
            State::Pair(attempt) => self.clean_up(attempt.transfer, cause, context),
            State::Single(attempt) => attempt.abandon(context),
            State::Blaming(_) | State::Finished => {}
        }
    }

    fn clean_up(&mut self, transfer: Transfer, cause: CleanupCause, context: &mut Context) {
        let cleanup = Cleanup::start(transfer, cause, context);
        tracing::debug!("cleanup of {}: {cause:?} -> {:?}", cleanup.transfer.id, cleanup.stage);
        self.cleanups.push(cleanup);
    }
}
