//! A prompt whose answer lies only in its KV.

use std::fmt;

use serde_json::{Value, json};

use super::sample::Completion;
use crate::health::SHORT_PROMPT_TOKENS;

const WORDS: [&str; 32] = [
    "apple", "river", "tiger", "cloud", "stone", "piano", "lemon", "horse", "glass", "storm",
    "bread", "eagle", "chair", "ocean", "paper", "snake", "candle", "forest", "mirror", "garden",
    "silver", "button", "rocket", "window", "pepper", "castle", "rabbit", "violin", "desert",
    "engine", "island", "monkey",
];
/// Decode computes the end of a prompt itself. This puts the answer several blocks earlier, where
/// only transferred KV can supply it.
const FILLER: &str = "The keeper wrote it in the log, locked the door, checked the lamp and went down to the harbour. ";
const FILLER_REPEATS: usize = 8;
/// The password, and room for words of two tokens.
const ANSWER_TOKENS: u64 = 6;
/// The words and marks of an entry. Most tokenizers make one token of each, and some make more.
const ENTRY_TOKENS: u64 = 13;
const ORDINALS: [&str; 4] = ["first", "second", "third", "fourth"];

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Length {
    Short,
    /// At least this many tokens, and with most tokenizers few more.
    Long(u64),
}

impl Length {
    pub fn tokens(self) -> u64 {
        match self {
            Self::Short => SHORT_PROMPT_TOKENS,
            Self::Long(tokens) => tokens,
        }
    }
}

impl fmt::Display for Length {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Short => write!(f, "the short prompt"),
            Self::Long(tokens) => write!(f, "the long prompt of about {tokens} tokens"),
        }
    }
}

pub struct Riddle {
    prompt: String,
    answer: [&'static str; 4],
}

/// Random, so that a stale block of an earlier riddle does not hold nearly the right KV.
fn entry(words: &[&str]) -> String {
    let word = || fastrand::choice(words).copied().unwrap_or_default();
    format!("Then the keeper moved the {} from the {} to the {}. ", word(), word(), word())
}

/// The password's words are spread evenly from the start to the end, so that the answer needs KV
/// from every part of the prompt.
fn scattered(answer: &[&str; 4], other_words: &[&str], tokens: u64) -> String {
    let gaps = answer.len() as u64 - 1;
    let entries = tokens.saturating_sub(SHORT_PROMPT_TOKENS).div_ceil(ENTRY_TOKENS * gaps);
    let mut text = String::new();
    for (index, (ordinal, word)) in ORDINALS.iter().zip(answer).enumerate() {
        if index > 0 {
            text.extend((0..entries).map(|_| entry(other_words)));
        }
        text += &format!("\nThe {ordinal} word of the password is: {word}.\n");
    }
    text
}

impl Riddle {
    /// Both the start and the answer are new, so that no cache or stale block can supply it.
    pub fn fresh(length: Length) -> Self {
        let mut words = WORDS;
        fastrand::shuffle(&mut words);
        let [first, second, third, fourth, other_words @ ..] = words;
        let answer = [first, second, third, fourth];
        let (facts, question) = match length {
            Length::Short => (
                format!("The password is: {}. ", answer.join(" ")),
                "What is the password?\nAnswer: The password is:",
            ),
            Length::Long(tokens) => (
                scattered(&answer, &other_words, tokens),
                "What are the four words of the password?\nAnswer: The four words are:",
            ),
        };
        let number = fastrand::u64(..1_000_000_000_000);
        let filler = FILLER.repeat(FILLER_REPEATS);
        let prompt =
            format!("{number} is this page of the log. {facts}{filler}\nQuestion: {question}");
        Self { prompt, answer }
    }

    pub fn request(&self, model: Option<&str>) -> Value {
        let mut request = json!({"prompt": self.prompt, "max_tokens": ANSWER_TOKENS, "temperature": 0, "logprobs": 5, "ignore_eos": true, "stream": true});
        if let Some(model) = model {
            request["model"] = model.into();
        }
        request
    }

    pub fn password(&self) -> String {
        self.answer.join(" ")
    }

    /// The last word may be cut off by the limit on tokens.
    pub fn is_solved_by(&self, sample: &Completion) -> bool {
        let text = sample.text.to_lowercase();
        self.answer.iter().filter(|word| text.contains(**word)).count() + 1 >= self.answer.len()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn tokens(text: &str) -> usize {
        text.split_whitespace().count() + text.matches(['.', ',', ':']).count()
    }

    #[test]
    fn the_short_riddle_is_as_long_as_the_prompts_that_it_covers() {
        assert!(tokens(&Riddle::fresh(Length::Short).prompt) as u64 >= SHORT_PROMPT_TOKENS);
    }

    #[test]
    fn a_long_riddle_has_its_length_and_facts_from_end_to_end() {
        let Riddle { prompt, answer } = Riddle::fresh(Length::Long(9000));
        assert!((9000..=9100).contains(&tokens(&prompt)), "{}", tokens(&prompt));
        let place = |word| tokens(&prompt[..prompt.find(word).unwrap()]);
        let places = answer.map(place);
        assert!(places[0] < 32 && places[2] > 4096 && places[3] > 8192, "{places:?}");
    }
}
