//! What goes back to a client.

use bytes::Bytes;
use futures_util::stream::BoxStream;
use http::{HeaderMap, StatusCode};

#[derive(Debug, Clone)]
pub struct Reply {
    pub status: StatusCode,
    pub headers: HeaderMap,
    pub body: Bytes,
}

pub enum Answer {
    Whole(Reply),
    /// A 200 whose first piece is at hand.
    Stream(HeaderMap, BoxStream<'static, Piece>),
}

/// Whole events of a stream.
#[derive(Debug)]
pub struct Piece {
    pub bytes: Bytes,
    /// How many of them carry output.
    pub outputs: u64,
    pub flow: Flow,
}

#[derive(Debug, PartialEq, Eq)]
pub enum Flow {
    Continues,
    Complete,
    /// The bytes end in an error event, and the body must be aborted after them.
    Broken(String),
}
