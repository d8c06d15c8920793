//! An answer with its logprobs, and how two answers to one prompt are compared.

use std::collections::HashMap;

use serde_json::Value;

use crate::openai::sse;

/// How an answer shows that the KV did not arrive intact.
#[derive(Debug, PartialEq, thiserror::Error)]
pub enum Mismatch {
    #[error("it answered {answer:?}, and the prompt says {expected:?}")]
    KnownAnswer { answer: String, expected: String },
    #[error("it answered {answer:?}, and {reference:?} without a transfer")]
    Text { answer: String, reference: String },
    #[error(
        "the logprob of {token:?} is off by {gap:.2}: it answered {answer:?}, and {reference:?} without a transfer"
    )]
    Logprob { token: String, gap: f64, answer: String, reference: String },
}

#[derive(Debug)]
struct Token {
    text: String,
    logprob: f64,
    top_logprobs: HashMap<String, f64>,
}

#[derive(Debug, Default)]
pub struct Sample {
    pub(super) text: String,
    tokens: Vec<Token>,
}

impl Sample {
    pub fn from_stream(events: &[u8]) -> Self {
        let mut sample = Self::default();
        for chunk in sse::events(events)
            .filter_map(|event| serde_json::from_slice::<Value>(event.data()?).ok())
        {
            let choice = &chunk["choices"][0];
            let logprobs = &choice["logprobs"];
            sample.text += choice["text"].as_str().unwrap_or_default();
            // With no numbers to compare, only the text can be.
            if !logprobs["token_logprobs"].is_array() {
                continue;
            }
            for (index, text) in logprobs["tokens"].as_array().into_iter().flatten().enumerate() {
                sample.tokens.push(Token {
                    text: text.as_str().unwrap_or_default().into(),
                    logprob: logprobs["token_logprobs"][index]
                        .as_f64()
                        .unwrap_or(f64::NEG_INFINITY),
                    top_logprobs: serde_json::from_value(logprobs["top_logprobs"][index].clone())
                        .unwrap_or_default(),
                });
            }
        }
        sample
    }

    /// Noise moves logprobs a little, and can flip a near tie, after which the texts part for good.
    pub fn compare(&self, reference: &Self, tolerance: f64) -> Result<(), Mismatch> {
        let differs =
            || Mismatch::Text { answer: self.text.clone(), reference: reference.text.clone() };
        for (ours, theirs) in self.tokens.iter().zip(&reference.tokens) {
            let gap = |token: &Token, other: &Token| {
                let there = if token.text == other.text {
                    Some(&other.logprob)
                } else {
                    other.top_logprobs.get(&token.text)
                };
                there.map_or(f64::INFINITY, |there| (there - token.logprob).abs())
            };
            let gap = gap(ours, theirs).max(gap(theirs, ours));
            match (gap <= tolerance, ours.text == theirs.text) {
                (true, true) => {}
                (true, false) => return Ok(()),
                (false, true) => {
                    return Err(Mismatch::Logprob {
                        token: ours.text.clone(),
                        gap,
                        answer: self.text.clone(),
                        reference: reference.text.clone(),
                    });
                }
                (false, false) => return Err(differs()),
            }
        }
        if self.text == reference.text && !self.text.is_empty() { Ok(()) } else { Err(differs()) }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn sample(text: &str, logprob: f64, rival: (&str, f64)) -> Sample {
        let top_logprobs = HashMap::from([(rival.0.to_owned(), rival.1)]);
        Sample {
            text: text.into(),
            tokens: vec![Token { text: text.into(), logprob, top_logprobs }],
        }
    }

    #[test]
    fn tokens_with_no_logprobs_are_compared_as_text() {
        let bare = |text| {
            let choice = serde_json::json!({"text": text, "logprobs": {"tokens": [text]}});
            Sample::from_stream(format!("data: {{\"choices\": [{choice}]}}\n\n").as_bytes())
        };
        assert_eq!(bare("a").compare(&bare("a"), 0.5), Ok(()));
        assert!(bare("a").compare(&bare("b"), 0.5).is_err());
    }

    #[test]
    fn noise_passes_and_damage_does_not() {
        let reference = sample("a", -0.7, ("b", -0.8));
        assert_eq!(sample("a", -0.6, ("b", -0.9)).compare(&reference, 0.5), Ok(()));
        assert_eq!(sample("b", -0.7, ("a", -0.8)).compare(&reference, 0.5), Ok(()));
        assert!(sample("a", -2.0, ("b", -2.1)).compare(&reference, 0.5).is_err());
        assert!(sample("c", -0.7, ("a", -0.8)).compare(&reference, 0.5).is_err());
        assert!(Sample::default().compare(&Sample::default(), 0.5).is_err());
    }
}
