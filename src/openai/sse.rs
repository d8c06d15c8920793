//! Server-sent events: finding whole ones in a byte stream, and telling what each means.

use bytes::{Bytes, BytesMut};

use super::{Route, abort};
use crate::error::ApiError;

pub const KEEP_ALIVE: Bytes = Bytes::from_static(b": keep-alive\n\n");

/// Whether the newline at `at` ends a blank line.
fn ends_event(bytes: &[u8], at: usize) -> bool {
    matches!(bytes[..at], [.., b'\n'] | [.., b'\n', b'\r'])
}

/// Holds back the bytes of an unfinished event.
#[derive(Debug, Default)]
pub struct Framer {
    unfinished: BytesMut,
}

impl Framer {
    /// The events that `chunk` completes, as one run of bytes, which may be empty.
    pub fn push(&mut self, chunk: Bytes) -> Bytes {
        let whole = chunk.ends_with(b"\n") && ends_event(&chunk, chunk.len() - 1);
        if whole && self.unfinished.is_empty() {
            return chunk;
        }
        let seen = self.unfinished.len();
        self.unfinished.extend_from_slice(&chunk);
        let mut newlines = memchr::memrchr_iter(b'\n', &chunk).map(|at| seen + at);
        let end = newlines.find(|at| ends_event(&self.unfinished, *at));
        end.map_or_else(Bytes::new, |end| self.unfinished.split_to(end + 1).freeze())
    }

    pub fn unfinished(&self) -> &[u8] {
        &self.unfinished
    }
}

/// Splits a run of whole events. Each keeps its blank line.
pub fn events(mut run: &[u8]) -> impl Iterator<Item = SseEvent<'_>> {
    std::iter::from_fn(move || {
        let end = memchr::memchr_iter(b'\n', run).find(|at| ends_event(run, *at));
        let (event, rest) = run.split_at(end.map_or(run.len(), |end| end + 1));
        run = rest;
        (!event.is_empty()).then_some(SseEvent(event))
    })
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Kind {
    /// Sent before the request is scheduled, so it proves nothing.
    Preamble,
    /// A comment or a ping. An engine's API server sends them even when the engine has hung.
    KeepAlive,
    Output,
    Error,
    /// The engine gave the request up.
    Aborted,
    /// The stream is complete.
    End,
}

#[derive(Debug, Clone, Copy)]
pub struct SseEvent<'a>(pub &'a [u8]);

impl<'a> SseEvent<'a> {
    fn field(self, name: &[u8]) -> Option<&'a [u8]> {
        let mut rest = self.0;
        while !rest.is_empty() {
            let end = memchr::memchr(b'\n', rest).map_or(rest.len(), |end| end + 1);
            if let Some(value) = rest[..end].strip_prefix(name) {
                return Some(value.trim_ascii());
            }
            rest = &rest[end..];
        }
        None
    }

    pub fn data(self) -> Option<&'a [u8]> {
        self.field(b"data:")
    }

    pub fn kind(self) -> Kind {
        let opens_with_error = |data: &[u8]| {
            let members = data.strip_prefix(b"{").unwrap_or_default();
            members.trim_ascii_start().starts_with(b"\"error\"")
        };
        match (self.field(b"event:"), self.data()) {
            (Some(b"error" | b"response.failed"), _) => Kind::Error,
            (
                Some(b"response.completed" | b"response.incomplete" | b"message_delta"),
                Some(data),
            ) if abort::is_aborted_ending(data) => Kind::Aborted,
            (Some(b"response.completed" | b"response.incomplete" | b"message_stop"), _) => {
                Kind::End
            }
            (Some(b"response.created" | b"response.in_progress"), _) => Kind::Preamble,
            (Some(b"ping"), _) | (_, None) => Kind::KeepAlive,
            (_, Some(b"[DONE]")) => Kind::End,
            (_, Some(data)) if opens_with_error(data) => Kind::Error,
            (None, Some(data)) if abort::has_aborted_choice(data) => Kind::Aborted,
            (_, Some(_)) => Kind::Output,
        }
    }

    /// Whether it holds none of the answer, as a chunk with the role or the usage does.
    pub fn only_opens(self) -> bool {
        self.field(b"event:") == Some(b"message_start")
            || self.data().is_some_and(abort::holds_no_answer)
    }
}

pub fn data_event(data: &[u8]) -> Bytes {
    [b"data: ", data, b"\n\n"].concat().into()
}

/// `body` is an error in the route's dialect.
pub fn error_event(route: Route, body: &[u8]) -> Bytes {
    let name: &[u8] = if route.has_choices() { b"" } else { b"event: error\n" };
    // An event's data is one line, and in JSON a newline is only ever spacing.
    let line: Vec<u8> = body.iter().copied().filter(|byte| !b"\r\n".contains(byte)).collect();
    [name, &data_event(&line)].concat().into()
}

pub fn failure_event(route: Route, error: &ApiError) -> Bytes {
    error_event(route, &error.body(route.dialect()))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn markers_inside_text_are_only_text() {
        for (event, kind) in [
            ("data: {\"text\":\"say data: [DONE] now\"}\n\n", Kind::Output),
            ("data: {\"text\":\"{\\\"error\\\"\"}\n\n", Kind::Output),
            ("data: { \"error\": {}}\r\n\r\n", Kind::Error),
            ("data:[DONE]\n\n", Kind::End),
            (": keep-alive\n\n", Kind::KeepAlive),
            ("event: response.created\ndata: {}\n\n", Kind::Preamble),
            ("event: message_stop\ndata: {}\n\n", Kind::End),
        ] {
            assert_eq!(SseEvent(event.as_bytes()).kind(), kind, "{event}");
        }
    }
}
