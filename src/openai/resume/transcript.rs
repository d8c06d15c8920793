//! What one sequence's stream has said so far. Every chunk passes through it to the client.

use std::sync::Arc;

use serde_json::{Value, json};

use super::chunk::{self, Chunk, Field};
use super::splice::{Envelope, FirstText, Seam, with_text};
use super::stops::{LONGEST_STOP_BYTES, start_of_last};
use super::{ResumeRefusal, Terms};
use crate::openai::Route;
use crate::openai::sse::{self, SseEvent};

/// 16 MiB of them, and more than any model's context.
const MOST_IDS: usize = 1 << 22;
const MOST_WITHHELD_BYTES: usize = 64 << 10;

/// Events for the client.
#[derive(Debug, Clone, Default)]
pub struct Relayed {
    pub bytes: Vec<u8>,
    /// How many of them carry output.
    pub outputs: u64,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) enum AnswerStage {
    /// The client has no chunk yet.
    Unopened,
    Running,
    /// The client has the finish reason.
    Finished,
    /// The client has the final usage.
    Counted,
}

/// The output up to the last chunk that had text. What came after it can be sampled again.
#[derive(Debug, Clone, Default)]
pub(super) struct Shown {
    pub tokens: usize,
    /// The last of those tokens, which came in one chunk.
    pub last_step: usize,
    pub reasoning_tokens: usize,
    pub field: Field,
    /// The end of that field's text.
    pub tail: String,
    /// That chunk's logprobs, as the client got them.
    pub logprobs: Vec<u8>,
}

#[derive(Debug, Clone)]
pub struct Transcript {
    pub(in crate::openai) terms: Arc<Terms>,
    pub(super) stage: AnswerStage,
    /// The proxy ends the answer, and nothing more is taken from the engine.
    pub(super) is_stopped: bool,
    pub(super) envelope: Option<Envelope>,
    /// The prompt's, and then the output's. Empty once `refusal` is set.
    pub(in crate::openai) ids: Vec<u32>,
    pub(super) prompt_tokens: Option<usize>,
    pub(in crate::openai) output_tokens: usize,
    pub(super) shown: Shown,
    /// Chunks with no text that show their tokens in another way, such as logprobs. They may end
    /// inside a character, so they wait for the next chunk that has text.
    pub(super) withheld: Relayed,
    /// Too many had to wait, so the client has tokens beyond `shown`.
    pub(super) has_shown_more: bool,
    /// The engine counts in every chunk, as it may be set to do unasked.
    pub(super) has_running_usage: bool,
    pub(super) refusal: Option<ResumeRefusal>,
    /// Set while the chunks are a continuation's.
    pub(super) seam: Option<Seam>,
}

impl Transcript {
    pub fn new(terms: Arc<Terms>) -> Self {
        Self {
            terms,
            stage: AnswerStage::Unopened,
            is_stopped: false,
            envelope: None,
            ids: Vec::new(),
            prompt_tokens: None,
            output_tokens: 0,
            shown: Shown::default(),
            withheld: Relayed::default(),
            has_shown_more: false,
            has_running_usage: false,
            refusal: None,
            seam: None,
        }
    }

    /// The memory that grows with the prompt and the answer.
    pub fn kept_bytes(&self) -> usize {
        self.ids.capacity() * size_of::<u32>()
    }

    /// Gives up on any further cut. Chunks are still edited.
    pub fn refuse(&mut self, refusal: ResumeRefusal) {
        self.refusal.get_or_insert(refusal);
        self.ids = Vec::new();
    }

    /// Whether the client has all of the answer, and lacks at most its usage and the end marker.
    pub fn is_finished(&self) -> bool {
        !matches!(self.stage, AnswerStage::Unopened | AnswerStage::Running)
    }

    /// Whether the proxy ends the answer, so that only `close` is left to call.
    pub fn is_stopped(&self) -> bool {
        self.is_stopped
    }

    /// Takes an event that carries output, and gives `out` what the client is to get.
    pub fn read(&mut self, event: SseEvent, out: &mut Relayed) {
        let data = event.data().unwrap_or_default();
        let Some(chunk) = Chunk::read(data) else {
            self.refuse(ResumeRefusal::NoIds);
            match &mut self.seam {
                Some(seam) if seam.is_unproven() => seam.is_astray = true,
                _ => self.pass_on(event, out),
            }
            return;
        };
        if self.envelope.is_none() {
            self.envelope = Envelope::of(data);
        }
        self.read_prompt(&chunk);
        let step = self.read_ids(&chunk);
        match self.seam.is_some() {
            true => self.splice(event, &chunk, step, out),
            false => self.relay(event, &chunk, step, out),
        }
    }

    fn pass_on(&mut self, event: SseEvent, out: &mut Relayed) {
        self.release(out);
        out.bytes.extend_from_slice(event.0);
        out.outputs += 1;
    }

    /// Gives the client the chunks that were waiting for text.
    pub fn release(&mut self, out: &mut Relayed) {
        out.bytes.append(&mut self.withheld.bytes);
        out.outputs += std::mem::take(&mut self.withheld.outputs);
    }

    fn read_prompt(&mut self, chunk: &Chunk) {
        let Some(list) = chunk.prompt_ids else { return };
        let mut ids = Vec::new();
        let is_read = chunk::each_id(list, |id| ids.push(id)).is_some();
        match (&mut self.seam, self.prompt_tokens) {
            (Some(seam), Some(_)) => {
                seam.has_right_prompt = is_read && ids == self.ids;
                if !seam.has_right_prompt {
                    seam.is_astray = true;
                    self.refuse(ResumeRefusal::Mismatch);
                }
            }
            (_, None) if is_read && self.output_tokens == 0 => {
                self.prompt_tokens = Some(ids.len());
                ids.shrink_to_fit();
                self.ids = ids;
            }
            _ => self.refuse(ResumeRefusal::NoIds),
        }
    }

    /// Returns how many the chunk has.
    fn read_ids(&mut self, chunk: &Chunk) -> usize {
        let mut step = 0;
        let keeps = self.refusal.is_none();
        let keep = |id| {
            step += 1;
            self.ids.extend(keeps.then_some(id));
        };
        let is_read = chunk.ids.and_then(|list| chunk::each_id(list, keep)).is_some();
        self.output_tokens += step;
        let is_known = is_read && self.prompt_tokens.is_some();
        if !is_known && (!chunk.is_quiet() || chunk.logprobs.is_some()) {
            self.refuse(ResumeRefusal::NoIds);
        }
        if self.ids.len() > MOST_IDS {
            self.refuse(ResumeRefusal::Memory);
        }
        step
    }

    /// `chunk` is in `event`, and reads as if the first engine had sent it.
    fn relay(&mut self, event: SseEvent, chunk: &Chunk, step: usize, out: &mut Relayed) {
        let wants_ids = self.terms.wants_ids;
        let is_quiet = chunk.is_quiet();
        // vLLM sends such a chunk only to carry the ids.
        if chunk.has_empty_delta && is_quiet && chunk.logprobs.is_none() && !wants_ids {
            return;
        }
        self.has_running_usage |= chunk.choice.and(chunk.usage).is_some();
        let shows_tokens = wants_ids || chunk.logprobs.is_some() || chunk.usage.is_some();
        let waits = is_quiet && step > 0 && shows_tokens;
        let is_first = self.stage == AnswerStage::Unopened && self.withheld.outputs == 0;
        if !waits {
            self.has_shown_more |= self.withheld.outputs > 0;
            self.release(out);
            self.note_shown(chunk, step);
        }
        let to = if waits { &mut self.withheld } else { &mut *out };
        let mut hidden: [(_, &[u8]); 2] = [
            (chunk.ids.filter(|_| !wants_ids), b"null"),
            (chunk.prompt_ids.filter(|_| !wants_ids || !is_first), b"null"),
        ];
        chunk::write_edited(event.0, &mut hidden, &mut to.bytes);
        to.outputs += 1;
        if self.withheld.bytes.len() > MOST_WITHHELD_BYTES {
            self.release(out);
            self.has_shown_more = true;
            self.open();
        }
    }

    fn open(&mut self) {
        if self.stage == AnswerStage::Unopened {
            self.stage = AnswerStage::Running;
        }
    }

    fn note_shown(&mut self, chunk: &Chunk, step: usize) {
        self.open();
        if chunk.is_last {
            self.stage = AnswerStage::Finished;
        } else if self.stage == AnswerStage::Finished && chunk.choice.is_none() {
            self.stage = AnswerStage::Counted;
        }
        // A continuation's parser would number its calls from 0, and lack this one's beginning.
        if chunk.has_tool_call {
            self.refuse(ResumeRefusal::ToolCall);
        }
        for (field, raw) in chunk.texts() {
            match chunk::decode(raw) {
                Some(text) => self.shown.add_text(field, &text),
                None => self.refuse(ResumeRefusal::UncleanCut),
            }
        }
        if chunk.texts().next().is_none() {
            return;
        }
        let shown = &mut self.shown;
        if shown.field == Field::Reasoning {
            shown.reasoning_tokens += self.output_tokens - shown.tokens;
        }
        shown.tokens = self.output_tokens;
        shown.last_step = step;
        shown.logprobs.clear();
        shown.logprobs.extend_from_slice(chunk.logprobs.unwrap_or_default());
        self.has_shown_more = false;
    }

    /// Relays a continuation's chunk. Its ids have been read, and `step` of them are new.
    fn splice(&mut self, event: SseEvent, chunk: &Chunk, step: usize, out: &mut Relayed) {
        let is_open = self.stage != AnswerStage::Unopened;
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
        let edited = SseEvent(&edited);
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
        self.stage = AnswerStage::Finished;
        self.is_stopped = true;
    }

    fn lacks_usage(&self) -> bool {
        self.stage != AnswerStage::Counted && (self.terms.wants_usage || self.has_running_usage)
    }

    /// The prompt's tokens, if the output's are known too.
    fn counted_prompt(&self) -> Option<usize> {
        self.prompt_tokens.filter(|_| self.refusal != Some(ResumeRefusal::NoIds))
    }

    /// Takes over the ending of a finished answer.
    pub fn stop(&mut self) -> Result<(), ResumeRefusal> {
        if self.lacks_usage() && self.counted_prompt().is_none() {
            return Err(ResumeRefusal::NoIds);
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
        self.stage = AnswerStage::Counted;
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

impl Shown {
    fn add_text(&mut self, field: Field, text: &str) {
        if std::mem::replace(&mut self.field, field) != field {
            self.tail.clear();
        }
        self.tail.push_str(text);
        // A character has up to four bytes, so this at least halves it.
        if self.tail.len() > 8 * LONGEST_STOP_BYTES {
            self.tail = self.tail[start_of_last(&self.tail, LONGEST_STOP_BYTES)..].to_owned();
        }
    }
}
