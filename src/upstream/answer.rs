//! What goes back to a client.

use bytes::Bytes;
use futures_util::stream::BoxStream;
use http::HeaderMap;

use crate::openai::{Route, sse};
use crate::request::{Failure, Reply};

pub enum Answer {
    Whole(Reply),
    /// A 200 whose first batch is at hand.
    Stream(HeaderMap, BoxStream<'static, EventBatch>),
}

/// Whole events of a stream.
#[derive(Debug)]
pub struct EventBatch {
    pub bytes: Bytes,
    /// How many of them carry output.
    pub outputs: u64,
    pub state: StreamState,
}

impl EventBatch {
    pub fn keep_alive() -> Self {
        Self { bytes: sse::KEEP_ALIVE, outputs: 0, state: StreamState::Continues }
    }

    /// The error event for a failure that comes after the stream's status has been sent.
    pub fn broken(route: Route, failure: &Failure) -> Self {
        let (bytes, reason) = match failure {
            Failure::Proxy(error) => (sse::failure_event(route, error), error.message.clone()),
            Failure::Engine(reply) => (
                sse::error_event(route, &reply.body),
                format!("An engine answered {}.", reply.status),
            ),
        };
        Self { bytes, outputs: 0, state: StreamState::Broken(reason) }
    }
}

#[derive(Debug, PartialEq, Eq)]
pub enum StreamState {
    Continues,
    Complete,
    /// The bytes end in an error event, and the body must be aborted after them.
    Broken(String),
}
