//! How a continuation's chunks are edited to follow on from the cut.

use bytes::Bytes;
use serde_json::Value;

use super::chunk::Field;
use super::stops::StopMatcher;
use crate::json::{Object, literal};
use crate::openai::{Route, sse};

/// What all of an answer's chunks have in common.
#[derive(Debug, Clone)]
pub struct Envelope {
    members: Vec<u8>,
    pub created: Vec<u8>,
}

impl Envelope {
    pub fn of(chunk: &[u8]) -> Option<Self> {
        let mut members = Vec::new();
        let mut created = Vec::new();
        crate::json::each_member(chunk, |key, value| {
            if matches!(key, b"id" | b"object" | b"created" | b"model") {
                [b"\"", key, b"\":", value, b","].iter().for_each(|x| members.extend_from_slice(x));
            }
            if key == b"created" {
                created = value.to_vec();
            }
        })?;
        Some(Self { members, created })
    }

    /// `rest` is an object that is not empty.
    pub fn event(&self, rest: &Value) -> Bytes {
        let rest = rest.to_string();
        sse::data_event(&[b"{", &self.members[..], &rest.as_bytes()[1..]].concat())
    }
}

/// A continuation's first text, and the ids that it came from.
#[derive(Debug, Clone)]
pub struct FirstText {
    pub ids: Vec<u32>,
    pub field: Field,
    pub text: String,
}

/// How a continuation's chunks differ from those that the first engine would have sent.
#[derive(Debug, Clone, Default)]
pub struct Seam {
    /// The output tokens before the cut, which the continuation counts as its prompt.
    pub tokens: usize,
    pub reasoning_tokens: usize,
    pub field: Field,
    pub text_offset: u64,
    pub stops: Option<StopMatcher>,
    pub has_right_prompt: bool,
    pub is_astray: bool,
    pub first_text: Option<FirstText>,
}

impl Seam {
    /// With no output before the cut, the request has simply been sent again.
    pub fn is_unproven(&self) -> bool {
        self.tokens > 0 && self.first_text.is_none()
    }

    pub fn shift_usage(&self, usage: &[u8]) -> Option<Vec<u8>> {
        let mut usage: Value = serde_json::from_slice(usage).ok()?;
        let mut change = |pointer: &str, change: &dyn Fn(u64) -> u64| {
            let figure = usage.pointer_mut(pointer)?;
            *figure = change(figure.as_u64()?).into();
            figure.as_u64()
        };
        let moved = self.tokens as u64;
        let reasoned = self.reasoning_tokens as u64;
        let prompt = change("/prompt_tokens", &|n| n.saturating_sub(moved))?;
        change("/completion_tokens", &|n| n.saturating_add(moved));
        change("/completion_tokens_details/reasoning_tokens", &|n| n.saturating_add(reasoned));
        let cached = change("/prompt_tokens_details/cached_tokens", &|n| n.min(prompt));
        let uncached = prompt - cached.unwrap_or(0);
        change("/prompt_tokens_details/created_cache_tokens", &|n| n.min(uncached));
        serde_json::to_vec(&usage).ok()
    }

    pub fn shift_logprobs(&self, logprobs: &[u8]) -> Option<Bytes> {
        let logprobs = Object::parse(Bytes::copy_from_slice(logprobs)).ok()?;
        let offsets: Vec<u64> = logprobs.decode("text_offset")?;
        let shifted: Value = offsets.iter().map(|x| x.saturating_add(self.text_offset)).collect();
        Some(logprobs.edited(&[("text_offset", Some(shifted.to_string().into()))]))
    }
}

/// The `text_offset` of the token that follows those in a completion's `logprobs`.
pub fn next_text_offset(logprobs: &[u8]) -> Option<u64> {
    let logprobs = Object::parse(Bytes::copy_from_slice(logprobs)).ok()?;
    let offset = logprobs.decode::<Vec<u64>>("text_offset")?.pop()?;
    let token = logprobs.decode::<Vec<String>>("tokens")?.pop()?;
    offset.checked_add(token.chars().count() as u64)
}

/// A choice with other text, which ends the answer if there is a `stop`.
pub fn with_text(route: Route, choice: &[u8], text: &str, stop: Option<&str>) -> Option<Bytes> {
    let choice = Object::parse(Bytes::copy_from_slice(choice)).ok()?;
    let quoted = |text: &str| Some(Bytes::from(Value::from(text).to_string()));
    let mut edits = vec![match route {
        Route::Chat => ("delta", Some(choice.child("delta")?.edited(&[("content", quoted(text))]))),
        _ => ("text", quoted(text)),
    }];
    if let Some(stop) = stop {
        edits.extend([("finish_reason", Some(literal("\"stop\""))), ("stop_reason", quoted(stop))]);
    }
    Some(choice.edited(&edits))
}
