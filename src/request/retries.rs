//! Decides whether a failed sequence is tried again, and in what shape.

use super::context::Context;
use super::failure::{Lateness, LegFailure, Retry};
use super::shapes::{DECODE_IF_ABLE, PREFILL_ALONE};
use super::{Failure, LegError, Note};
use crate::fleet::RankRef;
use crate::moriio::{Mode, Role};
use crate::openai::needs_one_instance;
use crate::schedule::{Demand, Shape};

/// Bounds the retries that cost no try.
const MOST_FREE_RETRIES: u32 = 16;
const MOST_STALE_RETRIES: u32 = 3;

#[derive(Debug, Default)]
pub(super) struct Retries {
    /// Failures that count against `max_attempts`.
    counted: u32,
    free: u32,
    was_late: bool,
}

/// An attempt that has failed and been abandoned.
pub(super) struct FailedAttempt {
    pub failure: LegFailure,
    /// The prefill, if it could have caused the failure too.
    pub partner: Option<RankRef>,
    /// It ran on a pair whose prefill could serve the sequence by itself.
    pub prefill_serves_alone: bool,
}

fn has_untried_decode(demand: &Demand, context: &Context) -> bool {
    let mut decodes = context.surroundings.serving(Role::Decode).into_iter();
    decodes.any(|x| {
        !demand.avoid.contains(&x.id)
            && demand.model.as_deref().is_none_or(|model| x.may_serve(model))
    })
}

impl Retries {
    /// The shapes that take a pair's place after a late hand-off, unless another pair is worth a try.
    fn after_lateness(
        &mut self,
        lateness: Lateness,
        decode: &RankRef,
        context: &Context,
    ) -> Option<&'static [Shape]> {
        let first_time = !std::mem::replace(&mut self.was_late, true);
        let may_pair_again = first_time && self.counted + 1 < context.work.rules.max_attempts;
        // A READ leg that cannot be closed goes on to read freed blocks into decode's prefix cache,
        // where the same prompt would find them.
        let left_no_trace = decode.instance.registration.mode == Mode::Write
            || decode.instance.capabilities.clean_read_abort;
        match lateness {
            Lateness::Unsent if may_pair_again => None,
            Lateness::Unstarted if may_pair_again && left_no_trace => None,
            // Another pair would be no easier to prove, and generating is a decode's work.
            Lateness::Unproven => Some(DECODE_IF_ABLE),
            _ => Some(PREFILL_ALONE),
        }
    }

    /// Changes `demand` for the next attempt, or gives what the client is to be told.
    pub fn prepare_next(
        &mut self,
        FailedAttempt { failure, partner, prefill_serves_alone }: FailedAttempt,
        demand: &mut Demand,
        context: &mut Context,
    ) -> Result<(), Failure> {
        let LegFailure { at, error } = &failure;
        let is_routine = matches!(
            error,
            LegError::UnfitPrompt | LegError::Unchecked(_) | LegError::Stale | LegError::NotHeld
        );
        if let LegError::Unchecked(tokens) = error {
            demand.prompt.set_exact(*tokens);
        }
        if !is_routine && !error.is_rejection() {
            let reason = match &partner {
                Some(prefill) => {
                    format!("{error}, with KV from prefill {}", prefill.instance.name())
                }
                None => error.to_string(),
            };
            context.note(Note::LegFailed { at: at.clone(), reason });
            let blameless = matches!(error, LegError::Late(_)) && error.blame().is_none();
            demand.avoid.extend((!blameless).then_some(at.instance.id));
            demand.avoid.extend(partner.map(|prefill| prefill.instance.id));
        }
        context.surroundings.check_poison()?;
        let stand_in = match error {
            // Prefill gives the very error, or the very answer, that one vLLM would.
            LegError::UnfitPrompt if prefill_serves_alone => Some(PREFILL_ALONE),
            // Any READ prefill serves alone, and in WRITE only this length is unfit.
            LegError::UnfitPrompt => {
                return Err(needs_one_instance("A prompt of one token").about("prompt").into());
            }
            LegError::Late(lateness) if prefill_serves_alone => {
                self.after_lateness(*lateness, at, context)
            }
            _ => None,
        };
        let retry = match error {
            _ if stand_in.is_some() => Retry::Free,
            // When connections close again and again, it is more likely this request that does it.
            LegError::Stale if self.free >= MOST_STALE_RETRIES => Retry::Counted,
            _ => error.retry(),
        };
        match retry {
            Retry::Free => self.free += 1,
            _ => self.counted += 1,
        }
        demand.shapes = stand_in.unwrap_or(demand.shapes);
        demand.retry = true;
        let has_somewhere_to_go = match demand.pin {
            // A pin is there to learn how those very ranks do.
            Some(_) => matches!(error, LegError::Stale),
            // Each further try would cost a prefill, and the client's own backoff costs nothing.
            None if error.is_busy()
                && at.instance.registration.role == Role::Decode
                && !has_untried_decode(demand, context) =>
            {
                false
            }
            // The proxy itself gave this turn up, so it waits for a pair if there is none now.
            None => {
                matches!(error, LegError::NotHeld | LegError::Unchecked(_))
                    || context.surroundings.can_serve(demand)
            }
        };
        let allowed = retry != Retry::Never
            && self.counted < context.work.rules.max_attempts
            && self.free <= MOST_FREE_RETRIES
            && has_somewhere_to_go
            && (retry != Retry::Budgeted || context.surroundings.spend_retry());
        if !allowed {
            return Err(failure.into());
        }
        context.note(Note::Retry { cause: error.cause() });
        Ok(())
    }
}
