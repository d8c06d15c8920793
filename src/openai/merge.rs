//! Joins the replies to a request's parts into the one that a single engine would give.

use bytes::Bytes;
use serde_json::Value;

use super::sse::{self, Kind};
use crate::json::{self, Object, Rope, literal};

/// Adds every number in `part` to its place in `total`.
fn add(total: &mut Value, part: &Value) {
    match (&mut *total, part) {
        (Value::Object(total), Value::Object(part)) => {
            for (key, value) in part {
                add(total.entry(key).or_insert(Value::Null), value);
            }
        }
        (Value::Null, _) => *total = part.clone(),
        _ => {
            if let (Some(sum), Some(more)) = (total.as_u64(), part.as_u64()) {
                *total = sum.saturating_add(more).into();
            }
        }
    }
}

/// Sums usage, counting a prompt for its first sample only.
fn add_usage(total: &mut Value, reply: &Object, first_sample: bool) {
    let Some(Value::Object(mut usage)) = reply.decode("usage") else { return };
    if !first_sample {
        let generated = usage.get("completion_tokens").cloned().unwrap_or_default();
        usage.insert("total_tokens".into(), generated);
        for key in ["prompt_tokens", "prompt_tokens_details"] {
            // Null keeps the key's place, should this part be the first to finish.
            usage.entry(key).and_modify(|figure| *figure = Value::Null);
        }
    }
    add(total, &Value::Object(usage));
}

/// A part's choices, without brackets, under its index in the whole request.
fn renumbered(reply: &Object, index: usize) -> Option<Vec<Rope>> {
    let choices = reply.shared("choices")?;
    let renumber = |place| {
        let choice = Object::parse(choices.slice(place)).ok()?;
        Some(choice.splice(&[("index", Some(json::number(index)))]))
    };
    json::elements(&choices, 16)?.into_iter().map(renumber).collect()
}

/// The pieces of a JSON list.
fn list(items: Vec<Rope>) -> Vec<Bytes> {
    let mut pieces = vec![literal("[")];
    for (index, item) in items.into_iter().enumerate() {
        pieces.extend((index > 0).then_some(literal(",")));
        pieces.extend(item.into_pieces());
    }
    pieces.push(literal("]"));
    pieces
}

/// `replies` are in the order of the parts. `None` means that one is not a completion.
pub fn merge_replies(replies: Vec<Bytes>, samples: usize) -> Option<Bytes> {
    let mut first = None;
    let mut choices = Vec::new();
    let mut usage = Value::Null;
    for (index, reply) in replies.into_iter().enumerate() {
        let reply = Object::parse(reply).ok()?;
        choices.extend(renumbered(&reply, index)?);
        add_usage(&mut usage, &reply, index % samples == 0);
        first.get_or_insert(reply);
    }
    let usage = usage.to_string().into();
    // The choices can be large, so they are copied once, straight into their place.
    let envelope = first?.edited(&[("choices", Some(literal("[]"))), ("usage", Some(usage))]);
    let place = Object::parse(envelope.clone()).ok()?.shared("choices")?;
    let start = place.as_ptr().addr() - envelope.as_ptr().addr();
    let mut pieces = list(choices);
    pieces.insert(0, envelope.slice(..start));
    pieces.push(envelope.slice(start + place.len()..));
    Some(pieces.concat().into())
}

/// Interleaves streams, keeping each one's usage and `[DONE]` back for the end.
#[derive(Debug)]
pub struct StreamMerger {
    samples: usize,
    created: Option<Bytes>,
    usage: Value,
    usage_event: Option<Object>,
}

impl StreamMerger {
    pub fn new(samples: usize) -> Self {
        Self { samples, created: None, usage: Value::Null, usage_event: None }
    }

    /// `run` is whole events of part `index`. `None` means that one is not a completion chunk.
    pub fn push(&mut self, index: usize, run: &Bytes) -> Option<Bytes> {
        let mut out = Vec::new();
        for event in sse::events(run).filter(|event| event.kind() == Kind::Output) {
            let chunk = Object::parse(run.slice_ref(event.data()?)).ok()?;
            if self.created.is_none() {
                self.created = chunk.get("created").map(Bytes::copy_from_slice);
            }
            let choices = renumbered(&chunk, index)?;
            if choices.is_empty() {
                add_usage(&mut self.usage, &chunk, index.is_multiple_of(self.samples));
                self.usage_event = Some(chunk);
            } else {
                let choices = list(choices).concat().into();
                let edits = [("created", self.created.clone()), ("choices", Some(choices))];
                out.extend_from_slice(&sse::data_event(&chunk.edited(&edits)));
            }
        }
        Some(out.into())
    }

    pub fn finish(&self) -> Bytes {
        let edits =
            [("created", self.created.clone()), ("usage", Some(self.usage.to_string().into()))];
        let usage = self.usage_event.as_ref().map(|chunk| sse::data_event(&chunk.edited(&edits)));
        [usage.unwrap_or_default(), sse::data_event(b"[DONE]")].concat().into()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_prompt_is_counted_once() {
        let reply = |text: &str| -> Bytes {
            format!(r#"{{"id":"x","choices":[{{"index":0,"text":"{text}"}}],"usage":{{"prompt_tokens":10,"total_tokens":12,"completion_tokens":2}}}}"#).into()
        };
        let merged = merge_replies(["a", "b", "c", "d"].map(reply).into(), 2).unwrap();
        let merged: Value = serde_json::from_slice(&merged).unwrap();
        assert_eq!(merged["choices"][3].to_string(), r#"{"index":3,"text":"d"}"#);
        let usage = r#"{"prompt_tokens":20,"total_tokens":28,"completion_tokens":8}"#;
        assert_eq!(merged["usage"].to_string(), usage);
    }
}
