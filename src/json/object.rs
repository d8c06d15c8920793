//! One level of a JSON object, as places in its buffer.

use std::ops::Range;

use bytes::Bytes;

use super::Rope;
use super::scan::{self, JsonError, MAX_DEPTH};

/// Each key takes an entry in the index, so a hostile body's must be bounded. No API has a
/// twentieth of this many.
const MAX_KEYS: usize = 4096;
const BYTE_ORDER_MARK: &[u8] = b"\xef\xbb\xbf";

/// A key and its new value. `None` removes the key.
pub type Edit = (&'static str, Option<Bytes>);

#[derive(Debug)]
struct JsonMember {
    quoted_key: Range<usize>,
    /// Set when the key is spelt with escapes.
    decoded_key: Option<Box<str>>,
    value: Range<usize>,
}

#[derive(Debug)]
pub struct Object {
    text: Bytes,
    members: Vec<JsonMember>,
    /// The `key_bit` of every key. Most keys that are asked for are absent, and this shows it at once.
    key_bits: u64,
}

fn key_bit(key: &[u8]) -> u64 {
    1 << ((key.len() * 7 + usize::from(key.first().copied().unwrap_or(0))) % 64)
}

impl Object {
    pub fn parse(text: Bytes) -> Result<Self, JsonError> {
        Self::parse_within(text, MAX_DEPTH)
    }

    pub fn parse_within(text: Bytes, max_depth: usize) -> Result<Self, JsonError> {
        if let Err(error) = simdutf8::compat::from_utf8(&text) {
            return Err(JsonError::Syntax { expected: "UTF-8", at: error.valid_up_to() });
        }
        let mark = if text.starts_with(BYTE_ORDER_MARK) { BYTE_ORDER_MARK.len() } else { 0 };
        let mut members = Vec::with_capacity(16);
        let mut index = |quoted_key: Range<usize>, value| {
            let key = &text[quoted_key.clone()];
            // A key with a lone surrogate does not decode, and is none that the proxy knows.
            let decoded_key = key.contains(&b'\\').then(|| serde_json::from_slice(key).ok());
            members.push(JsonMember { quoted_key, decoded_key: decoded_key.flatten(), value });
            if members.len() > MAX_KEYS { Err(JsonError::TooManyKeys) } else { Ok(()) }
        };
        let start = scan::skip_space(&text, mark);
        let end = scan::object(&text, start, max_depth.min(MAX_DEPTH), &mut index)?;
        let at = scan::skip_space(&text, end);
        if at != text.len() {
            return Err(JsonError::Syntax { expected: "the end of the body", at });
        }
        let mut object = Self { text, members, key_bits: 0 };
        object.key_bits = object.members().fold(0, |bits, (key, _)| bits | key_bit(key));
        Ok(object)
    }

    /// In bytes.
    pub fn size(&self) -> usize {
        self.text.len()
    }

    fn key<'a>(&'a self, member: &'a JsonMember) -> &'a [u8] {
        match &member.decoded_key {
            Some(key) => key.as_bytes(),
            None => &self.text[member.quoted_key.start + 1..member.quoted_key.end - 1],
        }
    }

    /// The raw value of `key`, null included. The last of repeated keys wins, as in Python.
    #[inline]
    pub fn raw(&self, key: &str) -> Option<&[u8]> {
        if self.key_bits & key_bit(key.as_bytes()) == 0 {
            return None;
        }
        let member = self.members.iter().rfind(|member| self.key(member) == key.as_bytes())?;
        Some(&self.text[member.value.clone()])
    }

    /// The raw value of `key`, unless it is null.
    pub fn get(&self, key: &str) -> Option<&[u8]> {
        self.raw(key).filter(|value| *value != b"null")
    }

    pub fn shared(&self, key: &str) -> Option<Bytes> {
        self.get(key).map(|value| self.text.slice_ref(value))
    }

    pub fn child(&self, key: &str) -> Option<Self> {
        Self::parse(self.shared(key)?).ok()
    }

    pub fn decode<T: serde::de::DeserializeOwned>(&self, key: &str) -> Option<T> {
        serde_json::from_slice(self.get(key)?).ok()
    }

    pub fn count(&self, key: &str) -> Option<u64> {
        super::lax::integer(self.get(key)?)?.try_into().ok()
    }

    /// Each key with its whole `"key":value` text.
    pub fn members(&self) -> impl Iterator<Item = (&[u8], &[u8])> {
        let whole = |member: &JsonMember| &self.text[member.quoted_key.start..member.value.end];
        self.members.iter().map(move |member| (self.key(member), whole(member)))
    }

    /// The object with `edits` made. An edited key appears once, whatever its spellings were, and
    /// the first edit of a key is the one that counts.
    pub fn splice(&self, edits: &[Edit]) -> Rope {
        let mut out = Writer { rope: Rope::with_capacity(self.text.len()), opened: false };
        let mut written = vec![false; edits.len()];
        let edit_of = |key: &[u8]| edits.iter().position(|(name, _)| name.as_bytes() == key);
        let mut untouched: Option<Range<usize>> = None;
        for member in &self.members {
            let Some(edit) = edit_of(self.key(member)) else {
                let start = untouched.map_or(member.quoted_key.start, |run| run.start);
                untouched = Some(start..member.value.end);
                continue;
            };
            out.run(&self.text, untouched.take());
            if !std::mem::replace(&mut written[edit], true) {
                out.edit(&edits[edit]);
            }
        }
        out.run(&self.text, untouched);
        for (index, edit) in edits.iter().enumerate() {
            if !written[index] && edit_of(edit.0.as_bytes()) == Some(index) {
                out.edit(edit);
            }
        }
        out.rope.copy(if out.opened { b"}" } else { b"{}" });
        out.rope
    }

    pub fn edited(&self, edits: &[Edit]) -> Bytes {
        self.splice(edits).into_bytes()
    }
}

struct Writer {
    rope: Rope,
    opened: bool,
}

impl Writer {
    fn separate(&mut self) {
        self.rope.copy(if std::mem::replace(&mut self.opened, true) { b"," } else { b"{" });
    }

    fn run(&mut self, text: &Bytes, run: Option<Range<usize>>) {
        if let Some(run) = run {
            self.separate();
            self.rope.share(text, &text[run]);
        }
    }

    fn edit(&mut self, (key, value): &Edit) {
        if let Some(value) = value {
            self.separate();
            for part in ["\"", key, "\":"] {
                self.rope.copy(part.as_bytes());
            }
            self.rope.share(value, value);
        }
    }
}
