//! Which prompts one decode rank still holds: a tree of their spans, evicted as vLLM evicts blocks.
//!
//! A prefill's index only estimates when a prefix goes. Here a wrong guess makes a decode compute a
//! whole prompt, and much of its cache is pinned by running requests, so the order is kept exactly.

use std::collections::hash_map::Entry;
use std::collections::{BTreeSet, HashMap};

use super::PromptHistory;
use super::conversations::FEWEST_BLOCKS;
use super::landmarks::landmarks;
use crate::openai::Prompt;

/// With the capacity, this bounds the number of spans.
const LEAST_SPAN_TOKENS: u64 = 64;

/// The tokens from the end of its parent to one block of a prompt, whose hash is its key.
#[derive(Debug)]
struct Span {
    parent: Option<u64>,
    tokens: u64,
    /// The tokens from the start of the prompt.
    end: u64,
    /// Its children, and the running requests whose prompts end here.
    users: u32,
    last_used: u64,
}

/// Keeps a running request's prompt from being evicted, until it is released.
#[derive(Debug)]
pub struct Hold {
    span: u64,
    epoch: u32,
}

#[derive(Debug, Default)]
pub struct DecodeCache {
    spans: HashMap<u64, Span>,
    /// The spans that have no users, by when they were last used.
    evictable: BTreeSet<(u64, u64)>,
    tokens: u64,
    loose_tokens: u64,
    clock: u64,
    /// Counts the times that it was cleared.
    epoch: u32,
}

impl DecodeCache {
    /// How many leading blocks it holds of the prompt that has this history, from its last turn.
    pub fn held(&self, history: &PromptHistory) -> usize {
        let has_last_turn = history.last_turn().is_some_and(|x| self.spans.contains_key(&x.end));
        if has_last_turn { history.shared } else { 0 }
    }

    /// Whether the last turn would still be held once the rank had evicted down to `room` tokens.
    pub fn would_keep(&self, history: &PromptHistory, room: u64, foreseen: usize) -> bool {
        let Some(turn) = history.last_turn() else { return false };
        let mut excess = self.tokens.saturating_sub(room);
        for (_, key) in self.evictable.iter().take(foreseen) {
            if excess == 0 || *key == turn.end {
                return excess == 0;
            }
            // A span's parents usually go with it.
            excess = excess.saturating_sub(self.spans.get(key).map_or(0, |span| span.end));
        }
        true
    }

    /// Notes that the rank has a prompt. `None` if it is too short to follow.
    pub fn hold(&mut self, prompt: &Prompt, history: &PromptHistory) -> Option<Hold> {
        let blocks = &prompt.blocks;
        if blocks.len() < FEWEST_BLOCKS {
            return None;
        }
        // Spans also end at landmarks, so that conversations count their common opening once.
        let held = self.held(history);
        let mut parent = history.last_turn().filter(|_| held > 0).map(|turn| turn.end);
        let mut ends = vec![blocks.len()];
        for end in landmarks(blocks.len() - 1).take_while(|end| *end > held.max(FEWEST_BLOCKS)) {
            if self.spans.contains_key(&blocks[end - 1]) {
                parent = Some(blocks[end - 1]);
                break;
            }
            ends.push(end);
        }
        for end in ends.into_iter().rev() {
            self.add(blocks[end - 1], parent, prompt.tokens_in(end));
            parent = Some(blocks[end - 1]);
        }
        let span = parent?;
        self.add_user(span);
        Some(Hold { span, epoch: self.epoch })
    }

    pub fn release(&mut self, hold: Hold) {
        if hold.epoch == self.epoch {
            self.clock += 1;
            self.remove_user(hold.span, self.clock);
        }
    }

    /// Notes tokens that no later prompt is expected to use.
    pub fn add_loose(&mut self, tokens: u64, span_tokens: u64) {
        self.loose_tokens += tokens;
        if self.loose_tokens >= span_tokens {
            self.clock += 1;
            let tokens = std::mem::take(&mut self.loose_tokens);
            self.add(self.clock, None, tokens);
        }
    }

    fn add(&mut self, key: u64, parent: Option<u64>, end: u64) {
        let start = parent.and_then(|parent| self.spans.get(&parent)).map_or(0, |span| span.end);
        let Entry::Vacant(place) = self.spans.entry(key) else { return };
        let tokens = end.saturating_sub(start).max(LEAST_SPAN_TOKENS);
        place.insert(Span { parent, tokens, end, users: 0, last_used: self.clock });
        self.evictable.insert((self.clock, key));
        self.tokens += tokens;
        parent.into_iter().for_each(|parent| self.add_user(parent));
    }

    fn add_user(&mut self, key: u64) {
        if let Some(span) = self.spans.get_mut(&key) {
            self.evictable.remove(&(span.last_used, key));
            span.users += 1;
        }
    }

    fn remove_user(&mut self, key: u64, last_used: u64) {
        let Some(span) = self.spans.get_mut(&key) else { return };
        span.users = span.users.saturating_sub(1);
        span.last_used = span.last_used.max(last_used);
        if span.users == 0 {
            self.evictable.insert((span.last_used, key));
        }
    }

    /// Drops what was used longest ago, from its end, until the rest fits.
    pub fn evict_to(&mut self, capacity: u64) {
        while self.tokens > capacity
            && let Some((_, key)) = self.evictable.pop_first()
            && let Some(span) = self.spans.remove(&key)
        {
            self.tokens -= span.tokens;
            span.parent.into_iter().for_each(|parent| self.remove_user(parent, span.last_used));
        }
    }

    pub fn clear(&mut self) {
        *self = Self { epoch: self.epoch.wrapping_add(1), ..Self::default() };
    }
}
