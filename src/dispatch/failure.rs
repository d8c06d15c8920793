//! What can go wrong with a leg: whose fault it is, and whether trying again can help.

use std::io;

use http::StatusCode;

use super::Reply;
use super::connection::is_refusal;
use crate::error::ApiError;
use crate::moriio::HandoffError;
use crate::schedule::RankRef;

/// The text never quotes an engine's reply, which may hold a prompt.
#[derive(Debug, thiserror::Error)]
pub enum LegError {
    #[error("cannot be connected to: {0}")]
    Unreachable(io::Error),
    #[error("closed a kept-alive connection without answering")]
    Stale,
    #[error("broke off its reply: {0}")]
    Broken(String),
    /// vLLM does this to a `/v1/responses` stream that it finds invalid.
    #[error("ended the stream before its first token, perhaps because the request is invalid")]
    Withdrawn,
    #[error("aborted the request, as it does while it shuts down")]
    Aborted,
    #[error("answered {}", .0.status)]
    Status(Box<Reply>),
    #[error("did not hand over its KV: {0}")]
    Handoff(#[from] HandoffError),
    #[error("sent a reply over max_payload_size")]
    Oversized,
    #[error("sent {0}")]
    Malformed(&'static str),
    #[error("did not answer within {0}")]
    TimedOut(&'static str),
    #[error(transparent)]
    Late(Lateness),
    #[error("cannot be sent a prompt of this length, which can crash or hang its version")]
    WouldReject,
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
    /// The engine did no work, so this costs neither a try nor budget.
    Free,
    /// Costs a try. When an engine dies, all its requests must be able to move.
    Counted,
    /// Costs budget too, so that retries cannot swamp a fleet that is failing.
    Budgeted,
}

/// Every value of [`LegError::cause`].
pub const RETRY_CAUSES: [&str; 9] = [
    "unreachable",
    "stale_connection",
    "broken_connection",
    "error_status",
    "no_handoff",
    "malformed_reply",
    "timeout",
    "late_handoff",
    "too_long",
];

impl LegError {
    fn status(&self) -> Option<StatusCode> {
        if let Self::Status(reply) = self { Some(reply.status) } else { None }
    }

    pub fn is_rejection(&self) -> bool {
        self.status().is_some_and(|status| status.is_client_error())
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
            Self::Stale | Self::WouldReject => Retry::Free,
            Self::Broken(_) | Self::Withdrawn | Self::Aborted | Self::Late(Lateness::Unstarted) => {
                Retry::Counted
            }
            Self::Late(_) => Retry::Free,
            _ => Retry::Budgeted,
        }
    }

    /// Whether it counts towards ejecting the rank. An engine that says it is busy is not broken.
    pub fn is_engine_fault(&self) -> bool {
        match self {
            Self::Status(reply) => {
                reply.status.is_server_error() && reply.status != StatusCode::SERVICE_UNAVAILABLE
            }
            Self::Late(lateness) => *lateness == Lateness::Unstarted,
            Self::Stale | Self::Withdrawn | Self::WouldReject | Self::Oversized => false,
            _ => true,
        }
    }

    /// A metric label.
    pub fn cause(&self) -> &'static str {
        match self {
            Self::Unreachable(_) => "unreachable",
            Self::Stale => "stale_connection",
            Self::Broken(_) | Self::Withdrawn | Self::Aborted => "broken_connection",
            Self::Status(_) => "error_status",
            Self::Handoff(_) => "no_handoff",
            Self::Malformed(_) | Self::Oversized => "malformed_reply",
            Self::TimedOut(_) => "timeout",
            Self::Late(_) => "late_handoff",
            Self::WouldReject => "too_long",
        }
    }

    pub fn to_api_error(&self, side: &str) -> ApiError {
        let timed_out = matches!(self, Self::TimedOut(_) | Self::Late(_));
        let status = if timed_out { StatusCode::GATEWAY_TIMEOUT } else { StatusCode::BAD_GATEWAY };
        ApiError::new(
            status,
            format!("The {side} instance {self}. See /workers and the engine's log."),
        )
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
        match error {
            LegError::Status(reply) => Self::Engine(reply),
            error => error.to_api_error(at.instance.registration.role.name()).into(),
        }
    }
}
