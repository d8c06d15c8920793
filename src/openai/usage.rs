//! Puts prefill's cache figures in a reply. Decode counts the transferred KV as cache hits.

use std::ops::Range;
use std::sync::LazyLock;

use bytes::Bytes;
use memchr::memmem::{Finder, FinderRev};
use serde_json::Value;

use super::sse;
use crate::json::Object;

/// Starts `"cached_tokens"` and Anthropic's `"cache_read_input_tokens"`.
static CACHE_KEY: LazyLock<Finder> = LazyLock::new(|| Finder::new("\"cache"));

static ANY_COUNT: LazyLock<Finder> = LazyLock::new(|| Finder::new("_tokens\":"));
static COMPLETION_TOKENS: LazyLock<FinderRev> =
    LazyLock::new(|| FinderRev::new("\"completion_tokens\":"));
static OUTPUT_TOKENS: LazyLock<FinderRev> = LazyLock::new(|| FinderRev::new("\"output_tokens\":"));

/// The keys under which stream events wrap a reply.
const WRAPPERS: [&str; 2] = ["response", "message"];

/// Where one API keeps its cache figures within `usage`.
struct CacheKeys {
    /// `None` if they are in `usage` itself.
    details: Option<&'static str>,
    read: &'static str,
    written: &'static str,
}

const CHAT: CacheKeys = CacheKeys {
    details: Some("prompt_tokens_details"),
    read: "cached_tokens",
    written: "created_cache_tokens",
};
const RESPONSES: CacheKeys = CacheKeys {
    details: Some("input_tokens_details"),
    read: "cached_tokens",
    written: "cache_write_tokens",
};
const MESSAGES: CacheKeys = CacheKeys {
    details: None,
    read: "cache_read_input_tokens",
    written: "cache_creation_input_tokens",
};

/// Most events of a stream have no usage. This search is vectorized, and `generated_tokens`'s is not.
pub fn mentions_tokens(events: &[u8]) -> bool {
    ANY_COUNT.find(events).is_some()
}

/// The tokens that a whole reply, or the last usage in some events, says were generated.
pub fn generated_tokens(text: &[u8]) -> Option<u64> {
    // Usage comes after all that is echoed of the request, so the later key is the true one.
    let keys = [&*COMPLETION_TOKENS, &*OUTPUT_TOKENS];
    let rest = keys.iter().fold(text, |rest, key| {
        key.rfind(rest).map_or(rest, |at| &rest[at + key.needle().len()..])
    });
    (rest.len() < text.len()).then_some(())?;
    let digits = rest.trim_ascii_start().iter().take_while(|x| x.is_ascii_digit());
    Some(digits.take(12).fold(0, |number, digit| number * 10 + u64::from(digit - b'0')))
}

/// What an engine says of a prompt.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, serde::Serialize, serde::Deserialize)]
pub struct PromptUsage {
    pub tokens: Option<u64>,
    /// Those that it did not have to compute.
    pub cached: Option<u64>,
}

impl PromptUsage {
    /// `None` unless it says anything of the prompt.
    pub fn in_reply(reply: &Bytes) -> Option<Self> {
        let whole = Object::parse(reply.clone()).ok()?;
        let wrapped = WRAPPERS.iter().find_map(|key| whole.child(key));
        let usage = PrefillUsage::of_reply(wrapped.as_ref().unwrap_or(&whole), None).prompt;
        (usage != Self::default()).then_some(usage)
    }

    pub fn in_events(run: &Bytes) -> Option<Self> {
        sse::events(run).filter_map(|x| Self::in_reply(&run.slice_ref(x.data()?))).last()
    }

    /// From 0 to 1.
    pub fn cached_share(self) -> Option<f64> {
        Some((self.cached? as f64 / self.tokens?.max(1) as f64).min(1.0))
    }
}

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub struct PrefillUsage {
    pub prompt: PromptUsage,
    created: Option<u64>,
}

impl PrefillUsage {
    /// `echoed` is the figure in the hand-off, which needs no engine flag.
    pub fn of_reply(reply: &Object, echoed: Option<u64>) -> Self {
        let Some(usage) = reply.child("usage") else {
            return Self { prompt: PromptUsage { tokens: None, cached: echoed }, created: None };
        };
        let figures_at = |keys: CacheKeys| {
            let details = keys.details.and_then(|details| usage.child(details));
            let holder = if keys.details.is_some() { details.as_ref()? } else { &usage };
            Some((holder.count(keys.read), holder.count(keys.written)))
        };
        let (cached, created) =
            [CHAT, RESPONSES, MESSAGES].into_iter().find_map(figures_at).unwrap_or_default();
        // Anthropic's `input_tokens` leaves out what the cache figures count.
        let in_cache = [MESSAGES.read, MESSAGES.written].into_iter().filter_map(|x| usage.count(x));
        let input = || Some(in_cache.fold(usage.count("input_tokens")?, u64::saturating_add));
        let tokens = usage.count("prompt_tokens").or_else(input);
        Self { prompt: PromptUsage { tokens, cached: cached.or(echoed) }, created }
    }

    pub fn is_mentioned(text: &[u8]) -> bool {
        CACHE_KEY.find(text).is_some()
    }

    fn correct(&self, usage: &mut Value) {
        // Anthropic's `input_tokens` leaves out what the cache figures count.
        let in_cache = |usage: &Value| {
            let figure = |key| usage.get(key).and_then(Value::as_u64).unwrap_or(0);
            figure(MESSAGES.read).saturating_add(figure(MESSAGES.written))
        };
        let before = in_cache(usage);
        // Before 0.24, a prefill that had nothing cached gives no figure.
        let cached = self.prompt.cached.unwrap_or(0);
        for keys in [CHAT, RESPONSES, MESSAGES] {
            let holder = match keys.details {
                Some(details) => usage.get_mut(details),
                None => Some(&mut *usage),
            };
            let Some(holder) = holder else { continue };
            for (key, figure) in [(keys.read, Some(cached)), (keys.written, self.created)] {
                if let (Some(slot @ Value::Number(_)), Some(n)) = (holder.get_mut(key), figure) {
                    *slot = n.into();
                }
            }
            if let Some(turn) = holder.get_mut("cached_tokens_per_turn").and_then(|x| x.get_mut(0))
            {
                *turn = cached.into();
            }
        }
        let after = in_cache(usage);
        if let Some(input) = usage.get("input_tokens").and_then(Value::as_u64) {
            usage["input_tokens"] = input.saturating_add(before).saturating_sub(after).into();
        }
    }

    /// Where in `reply` its usage is, and what should stand there.
    fn correction(&self, reply: &Bytes) -> Option<(Range<usize>, String)> {
        let whole = Object::parse(reply.clone()).ok()?;
        let wrapped = || WRAPPERS.iter().find_map(|x| whole.child(x)?.shared("usage"));
        let raw = whole.shared("usage").or_else(wrapped)?;
        let mut usage = serde_json::from_slice(&raw).ok().filter(Value::is_object)?;
        self.correct(&mut usage);
        let start = raw.as_ptr().addr() - reply.as_ptr().addr();
        Some((start..start + raw.len(), usage.to_string()))
    }

    /// Works in place, as a reply can be hundreds of megabytes.
    pub fn apply(&self, reply: Bytes) -> Bytes {
        if *self == Self::default() || !Self::is_mentioned(&reply) {
            return reply;
        }
        let Some((place, usage)) = self.correction(&reply) else { return reply };
        let mut reply = Vec::from(reply);
        reply.splice(place, usage.into_bytes());
        reply.into()
    }

    pub fn apply_to_events(&self, run: Bytes) -> Bytes {
        if *self == Self::default() || !Self::is_mentioned(&run) {
            return run;
        }
        let mut out = Vec::with_capacity(run.len());
        for event in sse::events(&run) {
            let data = event.data().unwrap_or_default();
            let start = memchr::memmem::find(event.0, data).unwrap_or_default();
            out.extend_from_slice(&event.0[..start]);
            out.extend_from_slice(&self.apply(run.slice_ref(data)));
            out.extend_from_slice(&event.0[start + data.len()..]);
        }
        out.into()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const PREFILL: PrefillUsage =
        PrefillUsage { prompt: PromptUsage { tokens: None, cached: Some(32) }, created: None };

    #[test]
    fn every_api_gives_the_whole_prompt_and_its_cached_part() {
        for usage in [
            r#"{"prompt_tokens":100,"prompt_tokens_details":{"cached_tokens":64}}"#,
            r#"{"input_tokens":100,"input_tokens_details":{"cached_tokens":64}}"#,
            r#"{"input_tokens":4,"cache_read_input_tokens":64,"cache_creation_input_tokens":32}"#,
        ] {
            let reply = format!(r#"{{"usage":{usage}}}"#);
            let events = format!("data: {{}}\n\nevent: a\ndata: {{\"message\":{reply}}}\n\n");
            let expected = PromptUsage { tokens: Some(100), cached: Some(64) };
            assert_eq!(PromptUsage::in_reply(&reply.into()), Some(expected), "{usage}");
            assert_eq!(PromptUsage::in_events(&events.into()), Some(expected), "{usage}");
        }
    }

    #[test]
    fn generated_tokens_are_read_from_usage_and_not_from_an_echo() {
        for (text, expected) in [
            (r#"{"tools":[{"completion_tokens":99}],"usage":{"output_tokens":7}}"#, Some(7)),
            (r#"{"x":{"output_tokens":99},"usage":{"completion_tokens": 7}}"#, Some(7)),
            (r#"{"text":"\"completion_tokens\":99","usage":{"prompt_tokens":1}}"#, None),
        ] {
            assert_eq!(generated_tokens(text.as_bytes()), expected, "{text}");
        }
    }

    #[test]
    fn only_usage_is_corrected() {
        let reply =
            r#"{"x":{"cached_tokens":99},"usage":{"prompt_tokens_details":{"cached_tokens":99}}}"#;
        assert_eq!(PREFILL.apply(reply.into()), reply.replace("99}}}", "32}}}"));
    }

    #[test]
    fn anthropic_totals_still_add_up() {
        let event = |input, read| {
            let usage = format!(r#"{{"input_tokens":{input},"cache_read_input_tokens":{read}}}"#);
            format!("event: message_start\ndata: {{\"message\":{{\"usage\":{usage}}}}}\n\n")
        };
        assert_eq!(PREFILL.apply_to_events(event(1, 99).into()), event(68, 32));
    }
}
