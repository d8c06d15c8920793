//! Errors as a client sees them.

use bytes::Bytes;
use http::StatusCode;
use serde_json::json;

/// An error that the proxy raises itself. Its message names the cause and the fix, and never a
/// cluster address.
#[derive(Debug, Clone, thiserror::Error)]
#[error("{message}")]
pub struct ApiError {
    pub status: StatusCode,
    pub message: String,
    pub param: Option<&'static str>,
}

impl ApiError {
    pub fn new(status: StatusCode, message: impl Into<String>) -> Self {
        Self { status, message: message.into(), param: None }
    }

    pub fn bad_request(message: impl Into<String>) -> Self {
        Self::new(StatusCode::BAD_REQUEST, message)
    }

    pub fn bad_gateway(message: impl Into<String>) -> Self {
        Self::new(StatusCode::BAD_GATEWAY, message)
    }

    pub fn unavailable(message: impl Into<String>) -> Self {
        Self::new(StatusCode::SERVICE_UNAVAILABLE, message)
    }

    pub fn overloaded(message: impl Into<String>) -> Self {
        Self::new(StatusCode::TOO_MANY_REQUESTS, message)
    }

    pub fn about(self, param: &'static str) -> Self {
        Self { param: Some(param), ..self }
    }

    /// The type's name in vLLM's OpenAI routes, and in Anthropic's API.
    fn type_names(&self) -> (&'static str, &'static str) {
        match self.status.as_u16() {
            401 => ("AuthenticationError", "authentication_error"),
            403 => ("PermissionDeniedError", "permission_error"),
            404 => ("NotFoundError", "not_found_error"),
            413 => ("BadRequestError", "request_too_large"),
            429 => ("RateLimitError", "rate_limit_error"),
            400..=499 => ("BadRequestError", "invalid_request_error"),
            502 => ("BadGatewayError", "api_error"),
            503 => ("ServiceUnavailableError", "overloaded_error"),
            504 => ("GatewayTimeoutError", "timeout_error"),
            _ => ("InternalServerError", "api_error"),
        }
    }

    pub fn body(&self, dialect: Dialect) -> Bytes {
        let (openai, anthropic) = self.type_names();
        let error = |name| json!({"message": self.message, "type": name, "param": self.param, "code": self.status.as_u16()});
        let body = match dialect {
            Dialect::OpenAi => json!({"error": error(openai)}),
            Dialect::Anthropic => json!({"type": "error", "error": error(anthropic)}),
        };
        body.to_string().into()
    }
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Dialect {
    OpenAi,
    Anthropic,
}
