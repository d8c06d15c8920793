//! Keeps cluster addresses out of replies.

mod listing;

use std::ops::Range;
use std::sync::LazyLock;

use bytes::Bytes;
use memchr::memmem::Finder;

use crate::moriio::RequestId;

/// Starts a response's id. vLLM's Rust front end adds it to the id that it is given, and its
/// Python front end does not.
pub const RESPONSE_PREFIX: &str = "resp_";

static MARKER: LazyLock<Finder> = LazyLock::new(|| Finder::new(RequestId::MARKER));

/// Replaces the exact ids that the proxy made, so that generated text is never touched.
#[derive(Debug, Clone, Default)]
pub struct IdRewrite {
    pairs: Vec<(Bytes, Bytes)>,
}

impl IdRewrite {
    /// `public` is never the longer: `wire` holds the same nonce and two addresses.
    pub fn with(mut self, wire: &RequestId, public: Bytes) -> Self {
        self.pairs.push((wire.bytes(), public));
        self
    }

    /// The first of the proxy's ids in `text`, and what takes its place.
    fn find(&self, text: &[u8]) -> Option<(Range<usize>, &[u8])> {
        MARKER.find_iter(text).find_map(|at| {
            let (wire, public) =
                self.pairs.iter().find(|(wire, _)| text[at..].starts_with(wire))?;
            let prefix = RESPONSE_PREFIX.as_bytes();
            let bare = public.strip_prefix(prefix).filter(|_| text[..at].ends_with(prefix));
            Some((at..at + wire.len(), bare.unwrap_or(public)))
        })
    }

    /// Works in place, as a reply can be hundreds of megabytes.
    pub fn apply(&self, text: Bytes) -> Bytes {
        let mut next = self.find(&text);
        if next.is_none() {
            return text;
        }
        let mut text = Vec::from(text);
        let mut read = 0;
        let mut written = 0;
        while let Some((wire, public)) = next.filter(|(wire, public)| public.len() <= wire.len()) {
            text.copy_within(read..read + wire.start, written);
            written += wire.start;
            text[written..][..public.len()].copy_from_slice(public);
            written += public.len();
            read += wire.end;
            next = self.find(&text[read..]);
        }
        text.drain(written..read);
        text.into()
    }
}
