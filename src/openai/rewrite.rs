//! Keeps cluster addresses out of replies.

use std::sync::LazyLock;

use bytes::Bytes;
use memchr::memmem::Finder;

use crate::moriio::RequestId;

static MARKER: LazyLock<Finder> = LazyLock::new(|| Finder::new(RequestId::MARKER));

/// Replaces the exact ids that the proxy made, so that generated text is never touched.
#[derive(Debug, Clone, Default)]
pub struct IdRewrite {
    pairs: Vec<(Bytes, Bytes)>,
}

impl IdRewrite {
    pub fn with(mut self, wire: &RequestId, public: Bytes) -> Self {
        self.pairs.push((wire.bytes(), public));
        self
    }

    pub fn apply(&self, text: Bytes) -> Bytes {
        let (mut out, mut copied) = (Vec::new(), 0);
        for at in MARKER.find_iter(&text) {
            let known = self.pairs.iter().find(|(wire, _)| text[at..].starts_with(wire));
            if let (Some((wire, public)), Some(before)) = (known, text.get(copied..at)) {
                out.reserve(text.len() - copied);
                out.extend_from_slice(before);
                out.extend_from_slice(public);
                copied = at + wire.len();
            }
        }
        if copied == 0 {
            return text;
        }
        out.extend_from_slice(&text[copied..]);
        out.into()
    }
}
