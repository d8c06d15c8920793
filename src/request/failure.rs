//! What can go wrong with a leg: whose fault it is, and whether trying again can help.

use std::error::Error;
use std::io;

use bytes::Bytes;
use http::{HeaderMap, StatusCode};

use crate::error::ApiError;
use crate::fleet::RankRef;
use crate::json::JsonError;
use crate::moriio::{HandoffError, Role};

/// An engine's reply that is not a stream.
#[derive(Debug, Clone)]
pub struct Reply {
    pub status: StatusCode,
    pub headers: HeaderMap,
    pub body: Bytes,
}

/// Whether the instance is gone, as opposed to this machine being short of ports or descriptors.
pub fn is_refusal(error: &io::Error) -> bool {
    use io::ErrorKind::*;
    matches!(error.kind(), ConnectionRefused | HostUnreachable | NetworkUnreachable)
}

/// How a reply was cut short.
#[derive(Debug, thiserror::Error)]
pub enum Break {
    #[error(transparent)]
    Connection(Box<dyn Error + Send + Sync>),
    #[error("the stream ended before its first token")]
    NoToken,
    #[error("the stream ended without its end marker")]
    NoEndMarker,
    #[error("it died before decode had its KV")]
    WriterDied,
}

/// The text never quotes an engine's reply, which may hold a prompt.
#[derive(Debug, thiserror::Error)]
pub enum LegError {
    #[error("cannot be connected to: {0}")]
    Unreachable(#[source] io::Error),
    #[error("closed a kept-alive connection without answering")]
    Stale,
    #[error("broke off its reply: {0}")]
    Broken(#[source] Break),
    /// vLLM does this to a `/v1/responses` stream that it finds invalid.
    #[error("ended the stream before its first token, perhaps because the request is invalid")]
    EndedAfterPreamble,
    #[error("aborted the request, as it does while it shuts down")]
    Aborted,
    #[error("answered {}", .0.status)]
    Status(Box<Reply>),
    #[error("did not hand over its KV: {0}")]
    Handoff(#[from] HandoffError),
    #[error("sent a reply over max_payload_size")]
    Oversized,
    #[error("sent a reply that is not JSON")]
    NotJson(#[source] JsonError),
    #[error("sent {0}")]
    Malformed(&'static str),
    #[error("did not answer within {0}")]
    TimedOut(&'static str),
    #[error(transparent)]
    Late(Lateness),
    #[error("cannot be sent a prompt of this length, which can crash or hang its version")]
    UnfitPrompt,
    #[error("has not been checked with a prompt of {0} tokens")]
    Unchecked(u64),
    #[error("was too slow with a turn that it was thought to have cached")]
    NotHeld,
    #[error("has stopped making progress")]
    Hung,
    #[error("has gone down")]
    WentDown,
    #[error("is in a pair that has failed its check")]
    PairBroken,
    #[error("did not get the KV that prefill had to push")]
    PushLost,
}

/// How a hand-off came too near the time at which prefill frees its blocks.
#[derive(Debug, Clone, Copy, PartialEq, Eq, thiserror::Error)]
pub enum Lateness {
    #[error("was not sent a hand-off that may have been older than defer_timeout_secs")]
    Unsent,
    #[error("did not collect the KV within defer_timeout_secs, after which prefill frees it")]
    Unstarted,
    #[error("never had an empty queue, to show that it collected the KV within defer_timeout_secs")]
    Unproven,
    /// Nobody closed the leg in time, so decode may have read freed blocks, and cached them.
    #[error("may have collected the KV after defer_timeout_secs, while the proxy was paused")]
    Unwatched,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Retry {
    Never,
    /// The engine did no work, or nothing wrong, so this costs neither a try nor budget.
    Free,
    /// Costs a try. When an engine dies, all its requests must be able to move.
    Counted,
    /// Costs budget too, so that retries cannot swamp a fleet that is failing.
    Budgeted,
}

/// What a failure says of the rank that it came from.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Blame {
    /// Its instance takes no connections.
    Down,
    /// It counts towards ejecting the rank.
    Fault,
    /// Its prefill could have caused it just as well, so it counts against the pair.
    Shared,
}

/// Every value of [`LegError::cause`].
pub const RETRY_CAUSES: [&str; 12] = [
    "unreachable",
    "stale_connection",
    "broken_connection",
    "error_status",
    "no_handoff",
    "malformed_reply",
    "timeout",
    "late_handoff",
    "too_long",
    "slow_append",
    "rank_lost",
    "pair_broken",
];

impl LegError {
    fn status(&self) -> Option<StatusCode> {
        if let Self::Status(reply) = self { Some(reply.status) } else { None }
    }

    pub fn is_rejection(&self) -> bool {
        self.status().is_some_and(|status| status.is_client_error())
    }

    /// As under `--max-num-queued-reqs`.
    pub(super) fn is_busy(&self) -> bool {
        self.status() == Some(StatusCode::SERVICE_UNAVAILABLE)
    }

    pub fn is_refusal(&self) -> bool {
        matches!(self, Self::Unreachable(error) if is_refusal(error))
    }

    pub fn retry(&self) -> Retry {
        match self {
            _ if self.is_rejection() => Retry::Never,
            // Any engine would generate as much again.
            Self::Oversized => Retry::Never,
            _ if self.is_refusal() => Retry::Free,
            Self::Stale | Self::UnfitPrompt | Self::Unchecked(_) | Self::NotHeld => Retry::Free,
            Self::Broken(_)
            | Self::EndedAfterPreamble
            | Self::Aborted
            | Self::Late(Lateness::Unstarted) => Retry::Counted,
            Self::Late(_) | Self::Hung | Self::WentDown | Self::PairBroken => Retry::Free,
            _ => Retry::Budgeted,
        }
    }

    /// `None` when the engine did nothing wrong. One that says it is busy is not broken.
    pub fn blame(&self) -> Option<Blame> {
        let at_fault = match self {
            _ if self.is_refusal() => return Some(Blame::Down),
            Self::Status(reply) => {
                reply.status.is_server_error() && reply.status != StatusCode::SERVICE_UNAVAILABLE
            }
            Self::Late(lateness) => *lateness == Lateness::Unstarted,
            Self::Stale
            | Self::EndedAfterPreamble
            | Self::UnfitPrompt
            | Self::Unchecked(_)
            | Self::NotHeld
            | Self::Oversized => false,
            // The scheduler has told of these itself.
            Self::Hung | Self::WentDown | Self::PairBroken | Self::PushLost => false,
            _ => true,
        };
        at_fault.then_some(Blame::Fault)
    }

    /// Whether a decode would fail so if its KV did not get across.
    pub(super) fn may_be_transfer(&self) -> bool {
        matches!(self, Self::Status(_) | Self::Late(_) | Self::TimedOut(_))
    }

    /// Whether a leg would end so if it had killed its engine, or made it hang.
    pub(super) fn may_be_death(&self) -> bool {
        match self {
            Self::Status(reply) => reply.status.is_server_error(),
            Self::Stale | Self::Broken(_) | Self::EndedAfterPreamble => true,
            Self::Hung | Self::WentDown | Self::TimedOut(_) | Self::Late(Lateness::Unstarted) => {
                true
            }
            _ => false,
        }
    }

    /// A metric label.
    pub fn cause(&self) -> &'static str {
        match self {
            Self::Unreachable(_) => "unreachable",
            Self::Stale => "stale_connection",
            Self::Broken(_) | Self::EndedAfterPreamble | Self::Aborted => "broken_connection",
            Self::Status(_) => "error_status",
            Self::Handoff(_) => "no_handoff",
            Self::Malformed(_) | Self::NotJson(_) | Self::Oversized => "malformed_reply",
            Self::TimedOut(_) => "timeout",
            Self::Late(_) => "late_handoff",
            Self::UnfitPrompt | Self::Unchecked(_) => "too_long",
            Self::NotHeld => "slow_append",
            Self::Hung | Self::WentDown => "rank_lost",
            Self::PairBroken | Self::PushLost => "pair_broken",
        }
    }

    /// What the client is told, when an engine of this role had the error.
    pub fn into_failure(self, role: Role) -> Failure {
        let status = match self {
            Self::Status(reply) => return Failure::Engine(reply),
            Self::TimedOut(_) | Self::Late(_) | Self::Hung | Self::PushLost => {
                StatusCode::GATEWAY_TIMEOUT
            }
            _ => StatusCode::BAD_GATEWAY,
        };
        let message =
            format!("The {} instance {self}. See /workers and the engine's log.", role.name());
        ApiError::new(status, message).into()
    }
}

#[derive(Debug)]
pub struct LegFailure {
    pub at: RankRef,
    pub error: LegError,
}

/// Why a request has no answer.
#[derive(Debug)]
pub enum Failure {
    Proxy(ApiError),
    /// An engine's own error, to be relayed unchanged.
    Engine(Box<Reply>),
}

impl From<ApiError> for Failure {
    fn from(error: ApiError) -> Self {
        Self::Proxy(error)
    }
}

impl From<LegFailure> for Failure {
    fn from(LegFailure { at, error }: LegFailure) -> Self {
        error.into_failure(at.instance.registration.role)
    }
}
