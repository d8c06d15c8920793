//! Chooses where a stream is cut, and checks that its continuation follows on from there.
//!
//! vLLM primes its detokenizer with the prompt. If that ends inside a character, the first text
//! that it sends is the whole prompt. So the ids are decoded before the cut is used, and the
//! continuation's first ids are decoded before their text is relayed.

use super::ResumeRefusal;
use super::chunk::Field;
use super::splice::{Seam, next_text_offset};
use super::stops::{StopMatcher, start_of_last};
use super::transcript::{Relayed, Transcript};
use crate::moriio::Capabilities;
use crate::openai::Route;

/// So much of the client's text must be what the ids end in.
const COMPARED_CHARS: usize = 16;
const MOST_TOKENS_A_CHAR: usize = 4;
/// Each is one more call to an engine.
const MOST_IDS_DROPPED: usize = 8;
/// The first token of a gpt-oss answer. Its parser takes no state from the prompt.
const HARMONY_OPENING: &str = "<|channel|>";

/// A place in the output that a continuation can start from.
#[derive(Debug, Default)]
pub struct Cut {
    tokens: usize,
    /// Text before the cut that the client lacks, as it could have begun a stop.
    held: String,
}

impl Transcript {
    /// The counts of output tokens to try a cut at, best first. None is needed if the client has
    /// no text yet: the default cut then starts the answer again.
    pub fn places_to_cut(&self, source: &Capabilities) -> Result<Vec<usize>, ResumeRefusal> {
        let shown = &self.shown;
        self.refusal.map_or(Ok(()), Err)?;
        if shown.tokens > 0 && !self.terms.suit(source) {
            return Err(ResumeRefusal::Version);
        }
        if self.has_shown_more {
            return Err(ResumeRefusal::UncleanCut);
        }
        // The engine matches stops against the reasoning's end marker too, which the proxy never sees.
        if shown.field == Field::Reasoning && !self.terms.stops.is_empty() {
            return Err(ResumeRefusal::Parser);
        }
        // A chunk's last tokens may have given no text yet. They can go unless the client has them.
        let shows_tokens = self.terms.wants_ids || !shown.logprobs.is_empty();
        let spare = if shows_tokens { 0 } else { shown.last_step.saturating_sub(1) };
        let places = (1..=shown.tokens).rev().take(1 + spare.min(MOST_IDS_DROPPED));
        Ok(places.collect())
    }

    /// The ids whose text `cut_at` needs: the first of the output, and the last before the cut.
    pub fn ids_around(&self, tokens: usize) -> Vec<u32> {
        let prompt = self.prompt_tokens.unwrap_or(0);
        let end = prompt + tokens;
        let chars = COMPARED_CHARS + self.terms.stops.held_chars + 1;
        let last = self.ids.get(end.saturating_sub(chars * MOST_TOKENS_A_CHAR)..end);
        self.ids.get(prompt).into_iter().chain(last.unwrap_or_default()).copied().collect()
    }

    /// `decoded` is the text of `ids_around(tokens)`.
    pub fn cut_at(&self, tokens: usize, decoded: &str) -> Result<Cut, ResumeRefusal> {
        if self.terms.route == Route::Chat && decoded.starts_with(HARMONY_OPENING) {
            return Err(ResumeRefusal::Parser);
        }
        let (sent, held) = decoded.split_at(start_of_last(decoded, self.terms.stops.held_chars));
        let tail = &self.shown.tail;
        // This also fails if a parser was holding text back, which would be lost with it.
        let is_aligned = sent.ends_with(&tail[start_of_last(tail, COMPARED_CHARS)..]);
        if !is_aligned || decoded.ends_with(char::REPLACEMENT_CHARACTER) {
            return Err(ResumeRefusal::UncleanCut);
        }
        Ok(Cut { tokens, held: held.into() })
    }

    /// The transcript for a continuation. This one stays valid, should the continuation fail.
    ///
    /// It is stopped already if the cut is at the limit, and then `out` has the last chunk.
    pub fn after(&self, cut: &Cut, out: &mut Relayed) -> Self {
        let mut next = self.clone();
        next.ids.truncate(self.prompt_tokens.unwrap_or(0) + cut.tokens);
        next.output_tokens = cut.tokens;
        next.withheld = Relayed::default();
        let shown = &mut next.shown;
        shown.last_step = shown.last_step.saturating_sub(shown.tokens - cut.tokens);
        shown.tokens = cut.tokens;
        let matches_stops = cut.tokens > 0 && !self.terms.stops.is_empty();
        next.seam = Some(Seam {
            tokens: cut.tokens,
            reasoning_tokens: shown.reasoning_tokens,
            field: shown.field,
            text_offset: next_text_offset(&shown.logprobs).unwrap_or(0),
            stops: matches_stops.then(|| StopMatcher::new(&shown.tail, &cut.held)),
            ..Seam::default()
        });
        if self.terms.limit.is_some_and(|limit| cut.tokens as u64 >= limit) {
            next.finish_by_length(&cut.held, out);
        }
        next
    }

    /// Whether a continuation has yet to say enough to be checked. Until it has been, nothing
    /// that it gave may reach the client.
    pub fn awaits_first_text(&self) -> bool {
        self.seam.as_ref().is_some_and(|seam| seam.is_unproven() && !seam.is_astray)
    }

    /// The ids whose text `check_first_text` needs, if the continuation's prompt was right.
    /// `prefilled` is prefill's count of that prompt.
    pub fn first_ids(&self, prefilled: Option<u64>) -> Result<&[u32], ResumeRefusal> {
        let Some(seam) = &self.seam else { return Ok(&[]) };
        let expected = self.prompt_tokens.map(|prompt| (prompt + seam.tokens) as u64);
        let counts_differ = prefilled.zip(expected).is_some_and(|(x, expected)| x != expected);
        if seam.is_astray || seam.is_unproven() || counts_differ {
            return Err(ResumeRefusal::Mismatch);
        }
        Ok(seam.first_text.as_ref().map_or(&[], |first| &first.ids))
    }

    /// `decoded` is the text of `first_ids`.
    pub fn check_first_text(&self, decoded: &str) -> Result<(), ResumeRefusal> {
        let Some(seam) = &self.seam else { return Ok(()) };
        let Some(first) = &seam.first_text else { return Ok(()) };
        // Some tokenizers drop a space at the start of what they decode.
        let text = first.text.strip_prefix(' ').unwrap_or(&first.text);
        if text.chars().count() > decoded.chars().count() {
            return Err(ResumeRefusal::Mismatch);
        }
        // Only a marker, which the parser takes out, can end the reasoning.
        let has_marker = decoded.trim() != text.trim();
        let changes_field = first.field != seam.field;
        let lost_its_place = changes_field && (first.field == Field::Reasoning || !has_marker);
        // Some parsers take an output that starts so for a call, and this is not the start.
        let looks_like_call = self.terms.has_tools
            && seam.field == Field::Content
            && decoded.trim_start().starts_with(['{', '[']);
        if lost_its_place || looks_like_call { Err(ResumeRefusal::Parser) } else { Ok(()) }
    }
}
