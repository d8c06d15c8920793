//! Turns an answer's ids into text as vLLM does: whole characters only, and none that could begin a stop.

use serde_json::Value;

use super::text;

#[derive(Default)]
pub struct Detokenizer {
    /// Ids whose text ends inside a character.
    pending: Vec<u64>,
    text: String,
    sent: usize,
    tokens: u64,
    min_tokens: u64,
    stops: Vec<String>,
    shows_stop: bool,
    /// The stop that has ended the answer.
    pub stop: Option<String>,
}

impl Detokenizer {
    pub fn new(prompt: &[u64], sampling: &Value) -> Self {
        let stop = &sampling["stop"];
        let stops = stop.as_array().map_or(std::slice::from_ref(stop), Vec::as_slice);
        // After a prompt that ends inside a character, vLLM's first text is that whole prompt.
        let end = text::detokenize(&prompt[prompt.len().saturating_sub(4)..]);
        let leaks = end.ends_with(char::REPLACEMENT_CHARACTER);
        Self {
            pending: if leaks { prompt.to_vec() } else { Vec::new() },
            min_tokens: sampling["min_tokens"].as_u64().unwrap_or(0),
            stops: stops.iter().filter_map(Value::as_str).map(Into::into).collect(),
            shows_stop: sampling["include_stop_str_in_output"] == true,
            ..Self::default()
        }
    }

    pub fn push(&mut self, id: u64) {
        self.tokens += 1;
        self.pending.push(id);
        let new = text::detokenize(&self.pending);
        if new.ends_with(char::REPLACEMENT_CHARACTER) {
            return;
        }
        self.pending.clear();
        for character in new.chars() {
            self.text.push(character);
            let mut stops = self.stops.iter().filter(|_| self.tokens > self.min_tokens);
            if let Some(stop) = stops.find(|stop| self.text.ends_with(*stop)) {
                self.text.truncate(self.text.len() - if self.shows_stop { 0 } else { stop.len() });
                self.stop = Some(stop.clone());
                return;
            }
        }
    }

    /// The text that has not been taken yet.
    pub fn take(&mut self, is_last: bool) -> String {
        let longest = self.stops.iter().map(|stop| stop.chars().count()).max().unwrap_or(0);
        let held = if is_last || self.shows_stop { 0 } else { longest.saturating_sub(1) };
        let mut new = self.text.get(self.sent..).unwrap_or_default().to_owned();
        for _ in 0..held {
            new.pop();
        }
        self.sent += new.len();
        new
    }
}
