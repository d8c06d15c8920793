//! Whom a failure counts against, when to leave a rank that is lost, and when the request itself may be what kills engines.

use super::context::Context;
use super::failure::{Blame, LegError, LegFailure};
use super::messages::{Accusation, SentLeg};
use super::state::State;
use super::transfer::{DecodeLeg, PrefillLeg};
use crate::error::ApiError;
use crate::fleet::RankRef;
use crate::health::{Cause, Loss};
use crate::moriio::Role;
use crate::schedule::Demand;

/// One death is most likely chance. A third would be one engine too many to find out.
pub const MOST_DEATHS: usize = 2;

pub fn poison_error() -> ApiError {
    ApiError::bad_gateway(
        "Two engines died or hung while they had this request, so it may be what kills them. It \
         is not tried again. See /workers and the engines' logs.",
    )
}

impl State {
    /// The legs that are running, or that have just failed.
    pub(super) fn unanswered_legs(&self) -> Vec<SentLeg> {
        let leg = |rank: &RankRef, sent| SentLeg { rank: rank.clone(), sent };
        match self {
            Self::Single(attempt) => Vec::from_iter(attempt.sent.map(|x| leg(&attempt.rank, x))),
            Self::Pair(attempt) => {
                let transfer = &attempt.transfer;
                let at_prefill =
                    matches!(transfer.prefill, PrefillLeg::Running | PrefillLeg::Failed { .. });
                let at_decode = matches!(transfer.decode, DecodeLeg::Running | DecodeLeg::Failed);
                let prefill =
                    at_prefill.then(|| leg(&transfer.prefill_rank, transfer.prefill_sent));
                let decode = transfer
                    .decode_sent
                    .filter(|_| at_decode)
                    .map(|x| leg(&transfer.decode_rank, x));
                prefill.into_iter().chain(decode).collect()
            }
            _ => Vec::new(),
        }
    }

    pub(super) fn accusation(&self, LegFailure { at, error }: &LegFailure) -> Accusation {
        let mut blame = error.blame();
        let partner = match self {
            Self::Pair(attempt) if at.instance.registration.role == Role::Decode => {
                let is_shared = blame == Some(Blame::Fault) && error.may_be_transfer();
                is_shared.then(|| attempt.transfer.prefill_rank.clone())
            }
            _ => None,
        };
        if partner.is_some() {
            blame = Some(Blame::Shared);
        }
        let suspects = if error.may_be_death() { self.unanswered_legs() } else { Vec::new() };
        Accusation { at: at.clone(), blame, partner, suspects }
    }

    /// The failure that ends the attempt now, if it waits in vain and had better not wait on.
    pub(super) fn loss(&self, demand: &Demand, context: &Context) -> Option<LegFailure> {
        let (ticket, prefill, decode) = match self {
            Self::Single(attempt) => (attempt.leg.ticket, &attempt.rank, &attempt.rank),
            Self::Pair(x) => (x.transfer.ticket, &x.transfer.prefill_rank, &x.transfer.decode_rank),
            _ => return None,
        };
        let loss = context.surroundings.loss(ticket)?;
        let (role, error) = match loss {
            Loss::Hung(role, _) => (role, LegError::Hung),
            Loss::Down(role) => (role, LegError::WentDown),
            Loss::Pair(_) => (Role::Decode, LegError::PairBroken),
            Loss::Push => (Role::Decode, LegError::PushLost),
        };
        let is_hung = matches!(error, LegError::Hung);
        let gives_up = match demand.pin {
            // It has nowhere else to go, and a rank that seems hung may only be compiling.
            Some(_) => !is_hung,
            None if loss == Loss::Pair(Cause::WrongText) => true,
            None if !context.surroundings.has_working_ranks(demand) => false,
            // Perhaps every engine is slow with this request. Then to stay is its only chance.
            None => !is_hung || context.surroundings.deaths(&self.unanswered_legs()) < MOST_DEATHS,
        };
        let at = if role == Role::Prefill { prefill } else { decode };
        gives_up.then(|| LegFailure { at: at.clone(), error })
    }
}
