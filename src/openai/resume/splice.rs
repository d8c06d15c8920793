//! Edits a continuation's chunks to follow on from the cut, and writes those that no engine will.

use bytes::Bytes;
use serde_json::{Value, json};

use super::Refusal;
use super::chunk::{self, Chunk, Field};
use super::stops::StopMatcher;
use super::transcript::{Relayed, Stage, Transcript};
use crate::json::{Object, literal};
use crate::openai::Route;
use crate::openai::sse::{self, Event};

/// What all of an answer's chunks have in common.
#[derive(Debug, Clone)]
pub struct Envelope {
    members: Vec<u8>,
    created: Vec<u8>,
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
    fn event(&self, rest: &Value) -> Bytes {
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

    fn shift_usage(&self, usage: &[u8]) -> Option<Vec<u8>> {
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

    fn shift_logprobs(&self, logprobs: &[u8]) -> Option<Bytes> {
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
fn with_text(route: Route, choice: &[u8], text: &str, stop: Option<&str>) -> Option<Bytes> {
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

impl Transcript {
    /// Relays a continuation's chunk. Its ids have been read, and `step` of them are new.
    pub(super) fn splice(&mut self, event: Event, chunk: &Chunk, step: usize, out: &mut Relayed) {
        let is_open = self.stage != Stage::Unopened;
        if chunk.only_names_role() && is_open {
            return;
        }
        self.note_first_text(chunk);
        let Some(seam) = &mut self.seam else { return };
        let usage = chunk.usage.and_then(|usage| seam.shift_usage(usage));
        let logprobs = chunk.logprobs.and_then(|logprobs| seam.shift_logprobs(logprobs));
        let mut choice = Vec::new();
        let mut edit =
            [(logprobs.as_ref().and(chunk.logprobs), logprobs.as_deref().unwrap_or(b""))];
        chunk::write_edited(chunk.choice.unwrap_or_default(), &mut edit, &mut choice);

        let mut stop = None;
        let terms = self.terms.clone();
        if let Some(matcher) = seam.stops.as_mut().filter(|_| !chunk.is_quiet()) {
            let new = chunk.content.and_then(chunk::decode).unwrap_or_default();
            let may_stop = self.output_tokens as u64 > terms.min_tokens;
            let text;
            (text, stop) = matcher.push(&terms.stops, &new, may_stop, chunk.is_last);
            choice = with_text(terms.route, &choice, &text, stop).map_or(choice, Vec::from);
        }

        let created = self.envelope.as_ref().map(|envelope| &envelope.created[..]);
        let mut edits = [
            (chunk.choice, &choice[..]),
            (created.and(chunk.created), created.unwrap_or_default()),
            (usage.as_ref().and(chunk.usage), usage.as_deref().unwrap_or_default()),
        ];
        let mut edited = Vec::with_capacity(event.0.len() + 32);
        chunk::write_edited(event.0, &mut edits, &mut edited);
        let edited = Event(&edited);
        if let Some(chunk) = edited.data().and_then(Chunk::read) {
            self.relay(edited, &chunk, step, out);
        }
        self.is_stopped = stop.is_some();
    }

    fn note_first_text(&mut self, chunk: &Chunk) {
        let Some(seam) = self.seam.as_mut().filter(|seam| seam.is_unproven()) else { return };
        if chunk.is_quiet() {
            return;
        }
        let before = self.prompt_tokens.unwrap_or(0) + seam.tokens;
        let texts: Option<String> = chunk.texts().map(|(_, raw)| chunk::decode(raw)).collect();
        let ids = self.ids.get(before..);
        seam.is_astray |= !seam.has_right_prompt || texts.is_none() || ids.is_none();
        seam.first_text = Some(FirstText {
            ids: ids.unwrap_or_default().to_vec(),
            field: chunk.texts().next().map_or(seam.field, |(field, _)| field),
            text: texts.unwrap_or_default(),
        });
    }

    /// Ends an answer that has reached its limit, with the text that was held back for stops.
    pub(super) fn finish_by_length(&mut self, held: &str, out: &mut Relayed) {
        let mut choice = json!({"index": 0, "logprobs": null, "finish_reason": "length"});
        match self.terms.route {
            Route::Chat => choice["delta"] = json!({"content": held}),
            _ => choice["text"] = held.into(),
        }
        self.write(&json!({"choices": [choice]}), out);
        self.stage = Stage::Finished;
        self.is_stopped = true;
    }

    fn lacks_usage(&self) -> bool {
        self.stage != Stage::Counted && (self.terms.wants_usage || self.has_running_usage)
    }

    /// The prompt's tokens, if the output's are known too.
    fn counted_prompt(&self) -> Option<usize> {
        self.prompt_tokens.filter(|_| self.refusal != Some(Refusal::NoIds))
    }

    /// Takes over the ending of a finished answer.
    pub fn stop(&mut self) -> Result<(), Refusal> {
        if self.lacks_usage() && self.counted_prompt().is_none() {
            return Err(Refusal::NoIds);
        }
        self.is_stopped = true;
        Ok(())
    }

    /// Writes what a finished answer still lacks. False if its usage is due, and is not known.
    pub fn close(&mut self, out: &mut Relayed) -> bool {
        if self.lacks_usage() {
            let Some(prompt) = self.counted_prompt() else { return false };
            let usage = json!({
                "prompt_tokens": prompt,
                "total_tokens": prompt + self.output_tokens,
                "completion_tokens": self.output_tokens,
            });
            self.write(&json!({"choices": [], "usage": usage}), out);
        }
        self.stage = Stage::Counted;
        out.bytes.extend_from_slice(&sse::data_event(b"[DONE]"));
        true
    }

    fn write(&self, rest: &Value, out: &mut Relayed) {
        if let Some(envelope) = &self.envelope {
            out.bytes.extend_from_slice(&envelope.event(rest));
            out.outputs += 1;
        }
    }
}
