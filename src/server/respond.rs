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

use crate::dispatch::{Answer, Failure, Flow, Piece, Reply};
use crate::error::{ApiError, Dialect};
use crate::openai::Route;
use crate::telemetry::{Observation, Outcome};

pub fn dialect_of(path: &str) -> Dialect {
    if path.starts_with(Route::Messages.path()) { Dialect::Anthropic } else { Dialect::OpenAi }
}

fn response(status: StatusCode, headers: HeaderMap, body: Body) -> Response {
    let mut response = Response::new(body);
    (*response.status_mut(), *response.headers_mut()) = (status, headers);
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
) -> Response {
    let trail = observation.trail.clone();
    let whole = |Reply { status, headers, body }| response(status, headers, body.into());
    let mut observed = |response: Response| {
        (observation.status, observation.outcome) =
            (Some(response.status()), Outcome::of(response.status()));
        response
    };
    let mut response = match result {
        Ok(Answer::Whole(reply)) => observed(whole(reply)),
        Err(Failure::Engine(reply)) => observed(whole(*reply)),
        Err(Failure::Proxy(failure)) => {
            let response = observed(error(&failure, dialect));
            if failure.status.is_server_error() {
                observation.fail(failure.message);
            }
            response
        }
        Ok(Answer::Stream(headers, pieces)) => {
            observation.status = Some(StatusCode::OK);
            response(
                StatusCode::OK,
                headers,
                Body::new(ClientStream { state: State::Open(pieces), observation }),
            )
        }
    };
    if let Ok(id) = HeaderValue::from_str(trail.client_id.as_deref().unwrap_or(trail.id.as_str())) {
        response.headers_mut().insert("x-request-id", id);
    }
    response
}

enum State {
    Open(BoxStream<'static, Piece>),
    /// The error event is in hyper's buffer, which an abort would drop.
    Flushing,
    Aborting,
}

struct ClientStream {
    state: State,
    observation: Observation,
}

impl http_body::Body for ClientStream {
    type Data = Bytes;
    type Error = io::Error;

    fn poll_frame(
        self: Pin<&mut Self>,
        cx: &mut Context,
    ) -> Poll<Option<io::Result<Frame<Bytes>>>> {
        let Self { state, observation } = self.get_mut();
        let piece = match state {
            State::Open(pieces) => ready!(pieces.poll_next_unpin(cx)),
            State::Flushing => {
                *state = State::Aborting;
                cx.waker().wake_by_ref();
                return Poll::Pending;
            }
            // Some clients take any stream that ends normally for a success.
            State::Aborting => {
                return Poll::Ready(Some(Err(io::ErrorKind::ConnectionAborted.into())));
            }
        };
        let Some(Piece { bytes, outputs, flow }) = piece else { return Poll::Ready(None) };
        observation.count_events(outputs);
        match flow {
            Flow::Continues => {}
            Flow::Complete => observation.outcome = Outcome::Ok,
            Flow::Broken(reason) => {
                observation.fail(reason);
                *state = State::Flushing;
            }
        }
        Poll::Ready(Some(Ok(Frame::data(bytes))))
    }
}
