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

use crate::error::ApiError;
use crate::openai::Route;
use crate::request::Failure;
use crate::upstream::{Answer, EventBatch, Job};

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
            interval: job.config.settings.sse_keep_alive(),
            merged: job.request.sequences() > 1,
        })
    }

    async fn due(&self) {
        tokio::select! {
            () = self.from_engines.notified() => {}
            Some(()) = OptionFuture::from(self.interval.map(tokio::time::sleep)) => {}
        }
    }

    fn interleave(self, batches: BoxStream<'static, EventBatch>) -> BoxStream<'static, EventBatch> {
        let next = async |(this, mut batches): (Self, BoxStream<'static, EventBatch>)| {
            let batch = tokio::select! {
                biased;
                batch = batches.next() => batch?,
                () = this.due() => EventBatch::keep_alive(),
            };
            Some((batch, (this, batches)))
        };
        stream::unfold((self, batches), next).boxed()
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
            Some(Answer::Stream(headers, batches)) if self.merged || self.interval.is_some() => {
                Answer::Stream(headers, self.interleave(batches))
            }
            Some(answer) => answer,
            None => {
                let route = self.route;
                let rest = stream::once(serving).flat_map(move |result| batches_of(route, result));
                let batches = stream::iter([EventBatch::keep_alive()]).chain(rest).boxed();
                let headers = HeaderMap::from_iter([(CONTENT_TYPE, EVENT_STREAM)]);
                Answer::Stream(headers, self.interleave(batches))
            }
        })
    }
}

fn batches_of(route: Route, result: Result<Answer, Failure>) -> BoxStream<'static, EventBatch> {
    let failure = match result {
        Ok(Answer::Stream(_, batches)) => return batches,
        Ok(Answer::Whole(_)) => ApiError::bad_gateway("The engine did not stream.").into(),
        Err(failure) => failure,
    };
    stream::iter([EventBatch::broken(route, &failure)]).boxed()
}
