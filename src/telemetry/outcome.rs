//! How a request ended.

use http::StatusCode;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Outcome {
    Ok,
    ClientError,
    /// Its tenant has met a limit of its own, which says nothing of the fleet.
    Limited,
    Overloaded,
    Error,
    Cancelled,
}

impl Outcome {
    pub const ALL: [Self; 6] = [
        Self::Ok,
        Self::ClientError,
        Self::Limited,
        Self::Overloaded,
        Self::Error,
        Self::Cancelled,
    ];

    pub fn of(status: StatusCode) -> Self {
        match status.as_u16() {
            429 => Self::Overloaded,
            400..=499 => Self::ClientError,
            500.. => Self::Error,
            _ => Self::Ok,
        }
    }

    pub fn name(self) -> &'static str {
        match self {
            Self::Ok => "ok",
            Self::ClientError => "client_error",
            Self::Limited => "limited",
            Self::Overloaded => "overloaded",
            Self::Error => "error",
            Self::Cancelled => "cancelled",
        }
    }
}
