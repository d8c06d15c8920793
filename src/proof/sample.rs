//! An answer with its logprobs, and how two answers to one prompt are compared.

use std::collections::HashMap;

use serde_json::Value;

use crate::openai::sse;

#[derive(Debug)]
struct Token {
    text: String,
    logprob: f64,
    top_logprobs: HashMap<String, f64>,
}

impl Token {
    /// The least by which `other`, at the same place, disagrees about this token's logprob.
    fn gap_in(&self, other: &Self) -> f64 {
        let listed = other.top_logprobs.get(&self.text);
        match if self.text == other.text { Some(&other.logprob) } else { listed } {
            // Two infinities are equal, and have no difference.
            Some(there) if *there == self.logprob => 0.0,
            Some(there) => (there - self.logprob).abs(),
            // It is less likely there than all that are listed. With random weights that is little.
            None => {
                let least = other.top_logprobs.values().copied().reduce(f64::min);
                least.map_or(f64::INFINITY, |least| (self.logprob - least).max(0.0))
            }
        }
    }
}

#[derive(Debug, Default)]
pub struct Completion {
    pub(super) text: String,
    tokens: Vec<Token>,
}

impl Completion {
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

    /// The largest difference in a token's logprob, in nats. It ends at the first token that
    /// differs, since noise can flip a near tie, after which the texts part for good.
    pub fn gap(&self, other: &Self) -> f64 {
        let mut gap: f64 = 0.0;
        for (ours, theirs) in self.tokens.iter().zip(&other.tokens) {
            gap = gap.max(ours.gap_in(theirs)).max(theirs.gap_in(ours));
            if ours.text != theirs.text {
                return gap;
            }
        }
        let says_something = !self.text.is_empty() || !self.tokens.is_empty();
        if self.text == other.text && says_something { gap } else { f64::INFINITY }
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    /// A token, and then the other likeliest ones at its place.
    type Place<'a> = &'a [(&'a str, f64)];

    fn sample(places: &[Place]) -> Completion {
        let event = |top: &Place| {
            let (text, logprob) = top[0];
            let top: HashMap<_, _> = top.iter().copied().collect();
            let logprobs =
                json!({"tokens": [text], "token_logprobs": [logprob], "top_logprobs": [top]});
            format!("data: {}\n\n", json!({"choices": [{"text": text, "logprobs": logprobs}]}))
        };
        Completion::from_stream(places.iter().map(event).collect::<String>().as_bytes())
    }

    #[test]
    fn the_gap_is_what_the_logprobs_prove() {
        let reference = sample(&[&[("a", -0.5), ("b", -0.75)], &[("c", -0.25), ("d", -6.0)]]);
        let cases: [(&[Place], f64); 5] = [
            (&[&[("a", -0.5)], &[("c", -0.25)]], 0.0),
            (&[&[("a", -0.5)], &[("c", -3.25)]], 3.0),
            // A near tie, and then other text.
            (&[&[("b", -0.5), ("a", -0.75)], &[("x", 0.0)]], 0.25),
            (&[&[("a", -0.5)], &[("x", -1.0), ("y", -2.0)]], 5.0),
            (&[&[("a", -0.5)]], f64::INFINITY),
        ];
        for (places, gap) in cases {
            assert_eq!(sample(places).gap(&reference), gap, "{places:?}");
            assert_eq!(reference.gap(&sample(places)), gap, "{places:?}");
        }
    }

    #[test]
    fn tokens_with_no_logprobs_are_compared_as_text() {
        let bare = |text| {
            let choice = json!({"text": text, "logprobs": {"tokens": [text]}});
            Completion::from_stream(format!("data: {{\"choices\": [{choice}]}}\n\n").as_bytes())
        };
        assert_eq!(bare("a").gap(&bare("a")), 0.0);
        assert_eq!(bare("a").gap(&bare("b")), f64::INFINITY);
    }

    #[test]
    fn a_model_with_random_weights_agrees_with_itself_and_no_answer_does_not() {
        let flat = |first, second| sample(&[&[(first, -11.5), (second, -11.75)]]);
        assert_eq!(flat("a", "b").gap(&flat("c", "d")), 0.25);
        let undefined = || sample(&[&[("!", f64::NAN)]]);
        assert_eq!(undefined().gap(&undefined()), 0.0);
        assert_eq!(sample(&[]).gap(&sample(&[])), f64::INFINITY);
    }
}
