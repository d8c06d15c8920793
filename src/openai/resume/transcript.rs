//! What one sequence's stream has said so far. Every chunk passes through it to the client.

use std::sync::Arc;

use super::chunk::{self, Chunk, Field};
use super::splice::{Envelope, Seam};
use super::stops::{LONGEST_STOP_BYTES, start_of_last};
use super::{Refusal, Terms};
use crate::openai::sse::Event;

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
pub(super) enum Stage {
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
    pub(super) terms: Arc<Terms>,
    pub(super) stage: Stage,
    /// The proxy ends the answer, and nothing more is taken from the engine.
    pub(super) is_stopped: bool,
    pub(super) envelope: Option<Envelope>,
    /// The prompt's, and then the output's. Empty once `refusal` is set.
    pub(super) ids: Vec<u32>,
    pub(super) prompt_tokens: Option<usize>,
    pub(super) output_tokens: usize,
    pub(super) shown: Shown,
    /// Chunks with no text that show their tokens in another way, such as logprobs. They may end
    /// inside a character, so they wait for the next chunk that has text.
    pub(super) withheld: Relayed,
    /// Too many had to wait, so the client has tokens beyond `shown`.
    pub(super) has_shown_more: bool,
    /// The engine counts in every chunk, as it may be set to do unasked.
    pub(super) has_running_usage: bool,
    pub(super) refusal: Option<Refusal>,
    /// Set while the chunks are a continuation's.
    pub(super) seam: Option<Seam>,
}

impl Transcript {
    pub fn new(terms: Arc<Terms>) -> Self {
        Self {
            terms,
            stage: Stage::Unopened,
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
    pub fn refuse(&mut self, refusal: Refusal) {
        self.refusal.get_or_insert(refusal);
        self.ids = Vec::new();
    }

    /// Whether the client has all of the answer, and lacks at most its usage and the end marker.
    pub fn is_finished(&self) -> bool {
        !matches!(self.stage, Stage::Unopened | Stage::Running)
    }

    /// Whether the proxy ends the answer, so that only `close` is left to call.
    pub fn is_stopped(&self) -> bool {
        self.is_stopped
    }

    /// Takes an event that carries output, and gives `out` what the client is to get.
    pub fn read(&mut self, event: Event, out: &mut Relayed) {
        let data = event.data().unwrap_or_default();
        let Some(chunk) = Chunk::read(data) else {
            self.refuse(Refusal::NoIds);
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

    fn pass_on(&mut self, event: Event, out: &mut Relayed) {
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
                    self.refuse(Refusal::Mismatch);
                }
            }
            (_, None) if is_read && self.output_tokens == 0 => {
                self.prompt_tokens = Some(ids.len());
                ids.shrink_to_fit();
                self.ids = ids;
            }
            _ => self.refuse(Refusal::NoIds),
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
            self.refuse(Refusal::NoIds);
        }
        if self.ids.len() > MOST_IDS {
            self.refuse(Refusal::Memory);
        }
        step
    }

    /// `chunk` is in `event`, and reads as if the first engine had sent it.
    pub(super) fn relay(&mut self, event: Event, chunk: &Chunk, step: usize, out: &mut Relayed) {
        let wants_ids = self.terms.wants_ids;
        let is_quiet = chunk.is_quiet();
        // vLLM sends such a chunk only to carry the ids.
        if chunk.has_empty_delta && is_quiet && chunk.logprobs.is_none() && !wants_ids {
            return;
        }
        self.has_running_usage |= chunk.choice.and(chunk.usage).is_some();
        let shows_tokens = wants_ids || chunk.logprobs.is_some() || chunk.usage.is_some();
        let waits = is_quiet && step > 0 && shows_tokens;
        let is_first = self.stage == Stage::Unopened && self.withheld.outputs == 0;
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
        if self.stage == Stage::Unopened {
            self.stage = Stage::Running;
        }
    }

    fn note_shown(&mut self, chunk: &Chunk, step: usize) {
        self.open();
        if chunk.is_last {
            self.stage = Stage::Finished;
        } else if self.stage == Stage::Finished && chunk.choice.is_none() {
            self.stage = Stage::Counted;
        }
        // A continuation's parser would number its calls from 0, and lack this one's beginning.
        if chunk.has_tool_call {
            self.refuse(Refusal::ToolCall);
        }
        for (field, raw) in chunk.texts() {
            match chunk::decode(raw) {
                Some(text) => self.shown.add_text(field, &text),
                None => self.refuse(Refusal::UncleanCut),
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
