//! Turns answers and failures into HTTP responses.

use std::io;
use std::pin::Pin;
use std::task::{Context, Poll, ready};

use axum::body::Body;
use axum::response::{IntoResponse, Response};
use bytes::Bytes;
use futures_util::StreamExt;
use futures_util::stream::BoxStream;
use http::header::{CONTENT_TYPE, RETRY_AFTER, WWW_AUTHENTICATE};
use http::{HeaderMap, HeaderValue, StatusCode};
use http_body::Frame;

use crate::error::{ApiError, Dialect};
use crate::openai::{HiddenUsage, Route};
use crate::request::{Failure, Reply};
use crate::telemetry::{Observation, Outcome};
use crate::upstream::{Answer, EventBatch, StreamState};

pub fn dialect_of(path: &str) -> Dialect {
    if path.starts_with(Route::Messages.path()) { Dialect::Anthropic } else { Dialect::OpenAi }
}

fn response(status: StatusCode, headers: HeaderMap, body: Body) -> Response {
    let mut response = Response::new(body);
    *response.status_mut() = status;
    *response.headers_mut() = headers;
    response
}

pub fn error(error: &ApiError, dialect: Dialect) -> Response {
    let mut headers =
        HeaderMap::from_iter([(CONTENT_TYPE, HeaderValue::from_static("application/json"))]);
    headers.extend(match error.status {
        StatusCode::TOO_MANY_REQUESTS | StatusCode::SERVICE_UNAVAILABLE => {
            Some((RETRY_AFTER, HeaderValue::from(1)))
        }
        StatusCode::UNAUTHORIZED => Some((WWW_AUTHENTICATE, HeaderValue::from_static("Bearer"))),
        _ => None,
    });
    response(error.status, headers, error.body(dialect).into())
}

impl IntoResponse for ApiError {
    fn into_response(self) -> Response {
        error(&self, Dialect::OpenAi)
    }
}

pub fn finish(
    mut observation: Observation,
    result: Result<Answer, Failure>,
    dialect: Dialect,
    hidden_usage: Option<HiddenUsage>,
) -> Response {
    let trace = observation.trace.clone();
    let whole = |Reply { status, headers, body }| response(status, headers, body.into());
    let mut observed = |response: Response| {
        observation.status = Some(response.status());
        observation.outcome = if trace.notes().is_limited {
            Outcome::Limited
        } else {
            Outcome::of(response.status())
        };
        response
    };
    let mut response = match result {
        Ok(Answer::Whole(reply)) => observed(whole(reply)),
        Err(Failure::Engine(reply)) => observed(whole(*reply)),
        Err(Failure::Proxy(failure)) => {
            let response = observed(error(&failure, dialect));
            if failure.status.is_server_error() {
                observation.fail(failure.message);
            } else {
                trace.notes().error = Some(failure.message);
            }
            response
        }
        Ok(Answer::Stream(headers, batches)) => {
            observation.status = Some(StatusCode::OK);
            response(
                StatusCode::OK,
                headers,
                Body::new(ClientStream {
                    state: BodyState::Open(batches),
                    observation,
                    hidden_usage,
                }),
            )
        }
    };
    if let Ok(id) = HeaderValue::from_str(trace.client_id.as_deref().unwrap_or(trace.id.as_str())) {
        if dialect == Dialect::Anthropic {
            response.headers_mut().insert("request-id", id.clone());
        }
        response.headers_mut().insert("x-request-id", id);
    }
    response
}

enum BodyState {
    Open(BoxStream<'static, EventBatch>),
    /// The error event is in hyper's buffer, which an abort would drop.
    Flushing,
    Aborting,
}

struct ClientStream {
    state: BodyState,
    observation: Observation,
    hidden_usage: Option<HiddenUsage>,
}

impl http_body::Body for ClientStream {
    type Data = Bytes;
    type Error = io::Error;

    fn poll_frame(
        self: Pin<&mut Self>,
        cx: &mut Context,
    ) -> Poll<Option<io::Result<Frame<Bytes>>>> {
        let Self { state, observation, hidden_usage } = self.get_mut();
        let batch = match state {
            BodyState::Open(batches) => ready!(batches.poll_next_unpin(cx)),
            BodyState::Flushing => {
                *state = BodyState::Aborting;
                cx.waker().wake_by_ref();
                return Poll::Pending;
            }
            // Some clients take any stream that ends normally for a success.
            BodyState::Aborting => {
                return Poll::Ready(Some(Err(io::ErrorKind::ConnectionAborted.into())));
            }
        };
        let Some(EventBatch { bytes, outputs, state: upstream }) = batch else {
            return Poll::Ready(None);
        };
        observation.count_events(&bytes, outputs);
        match upstream {
            StreamState::Continues => {}
            StreamState::Complete => observation.outcome = Outcome::Ok,
            StreamState::Broken(reason) => {
                observation.fail(reason);
                *state = BodyState::Flushing;
            }
        }
        let bytes = match hidden_usage {
            Some(usage) => usage.remove(bytes),
            None => bytes,
        };
        Poll::Ready(Some(Ok(Frame::data(bytes))))
    }
}
