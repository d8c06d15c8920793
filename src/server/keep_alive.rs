//! Comments on a silent stream, so that a load balancer does not cut its client off.
//!
//! A comment needs the status to have been sent. Attempts can still be retried after one, but a
//! failure can then reach the client only as an error event.

use std::sync::Arc;
use std::time::Duration;

use futures_util::future::{BoxFuture, OptionFuture};
use futures_util::stream::{self, BoxStream, StreamExt};
use http::header::CONTENT_TYPE;
use http::{HeaderMap, HeaderValue};
use tokio::sync::Notify;

use crate::dispatch::{Answer, Failure, Job, Piece};
use crate::error::ApiError;
use crate::openai::Route;

const EVENT_STREAM: HeaderValue = HeaderValue::from_static("text/event-stream; charset=utf-8");

pub struct KeepAlive {
    route: Route,
    from_engines: Arc<Notify>,
    /// `sse_keep_alive_secs`.
    interval: Option<Duration>,
    merged: bool,
}

impl KeepAlive {
    /// `None` for a request that is not streamed.
    pub fn of(job: &Job) -> Option<Self> {
        Some(Self {
            route: job.request.route,
            from_engines: job.keep_alives.clone()?,
            interval: job.app.settings().sse_keep_alive(),
            merged: job.request.sequences() > 1,
        })
    }

    async fn due(&self) {
        tokio::select! {
            () = self.from_engines.notified() => {}
            Some(()) = OptionFuture::from(self.interval.map(tokio::time::sleep)) => {}
        }
    }

    fn interleave(self, pieces: BoxStream<'static, Piece>) -> BoxStream<'static, Piece> {
        let next = async |(this, mut pieces): (Self, BoxStream<'static, Piece>)| {
            let piece = tokio::select! {
                biased;
                piece = pieces.next() => piece?,
                () = this.due() => Piece::keep_alive(),
            };
            Some((piece, (this, pieces)))
        };
        stream::unfold((self, pieces), next).boxed()
    }

    pub async fn around(
        self,
        mut serving: BoxFuture<'static, Result<Answer, Failure>>,
    ) -> Result<Answer, Failure> {
        let answer = tokio::select! {
            biased;
            answer = &mut serving => Some(answer?),
            () = self.due() => None,
        };
        Ok(match answer {
            // One engine's own comments are relayed as they are, at no cost to each token.
            Some(Answer::Stream(headers, pieces)) if self.merged || self.interval.is_some() => {
                Answer::Stream(headers, self.interleave(pieces))
            }
            Some(answer) => answer,
            None => {
                let route = self.route;
                let rest = stream::once(serving).flat_map(move |result| pieces_of(route, result));
                let pieces = stream::iter([Piece::keep_alive()]).chain(rest).boxed();
                let headers = HeaderMap::from_iter([(CONTENT_TYPE, EVENT_STREAM)]);
                Answer::Stream(headers, self.interleave(pieces))
            }
        })
    }
}

fn pieces_of(route: Route, result: Result<Answer, Failure>) -> BoxStream<'static, Piece> {
    let failure = match result {
        Ok(Answer::Stream(_, pieces)) => return pieces,
        Ok(Answer::Whole(_)) => ApiError::bad_gateway("The engine did not stream.").into(),
        Err(failure) => failure,
    };
    stream::iter([Piece::broken(route, &failure)]).boxed()
}
