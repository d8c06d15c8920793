//! How a request ended.

use http::StatusCode;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Outcome {
    Ok,
    ClientError,
    Overloaded,
    Error,
    Cancelled,
}

impl Outcome {
    pub const ALL: [Self; 5] =
        [Self::Ok, Self::ClientError, Self::Overloaded, Self::Error, Self::Cancelled];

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
            Self::Overloaded => "overloaded",
            Self::Error => "error",
            Self::Cancelled => "cancelled",
        }
    }
}
