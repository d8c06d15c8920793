//! Foresees what decode would reject after prefill has accepted it.
//!
//! The prefill leg has its own limit, `min_tokens`, stops and streaming, so prefill never judges
//! the client's. Some versions die of a rejected decode leg: see `docs/design/protocol.md`.

use crate::json::{self, Object, lax};

/// vLLM's sampler has room for 128, of which the model's own end tokens take a few.
pub const MOST_STOP_IDS: usize = 120;
/// A longer list is not looked into, and is taken to hold anything.
const MOST_STOPS: usize = 1024;
pub(super) const COMPLETIONS_DEFAULT_LIMIT: u64 = 16;

fn all_elements(list: &[u8], test: impl Fn(&[u8]) -> bool) -> bool {
    json::elements(list, MOST_STOPS).is_some_and(|elements| {
        elements.len() < MOST_STOPS && elements.into_iter().all(|at| test(&list[at]))
    })
}

fn is_stop_string(raw: &[u8]) -> bool {
    serde_json::from_slice::<String>(raw).is_ok_and(|stop| !stop.is_empty())
}

fn token_id(raw: &[u8]) -> Option<u32> {
    lax::integer(raw)?.try_into().ok()
}

/// What the fields that only decode sees amount to. They are read once, when the request is
/// parsed, because the scheduler asks about them under its lock.
#[derive(Debug, Default)]
pub(super) struct DecodeFields {
    pub min_tokens: u64,
    pub highest_stop_id: Option<u32>,
    /// There are too many, or one that no vocabulary has.
    pub has_unsafe_stop_ids: bool,
    pub is_malformed: bool,
    pub needs_plain_sampling: bool,
}

impl DecodeFields {
    pub fn read(body: &Object, sampling: &Object, is_streamed: bool) -> Self {
        let list = sampling.get("stop_token_ids").unwrap_or_default();
        let elements = json::elements(list, MOST_STOPS).unwrap_or_default();
        let stop_ids: Vec<_> = elements.into_iter().map(|at| token_id(&list[at])).collect();
        Self {
            min_tokens: sampling.count("min_tokens").unwrap_or(0),
            highest_stop_id: stop_ids.iter().flatten().copied().max(),
            has_unsafe_stop_ids: stop_ids.len() > MOST_STOP_IDS || stop_ids.contains(&None),
            is_malformed: !Self::are_sound(body, sampling, is_streamed),
            needs_plain_sampling: Self::needs_plain_sampling(sampling),
        }
    }

    /// Whether every field that the prefill leg replaces has a form that vLLM takes.
    fn are_sound(body: &Object, sampling: &Object, is_streamed: bool) -> bool {
        let is_flag = |raw: &[u8]| lax::boolean(raw).is_some();
        let stream_options_are_sound = || {
            let flags = ["include_usage", "continuous_usage_stats"];
            let options = body.child("stream_options").filter(|_| is_streamed);
            options.is_some_and(|x| flags.iter().all(|flag| x.get(flag).is_none_or(is_flag)))
        };
        let stops_are_sound = |raw| is_stop_string(raw) || all_elements(raw, is_stop_string);
        let ids_are_sound = |raw| all_elements(raw, |id| token_id(id).is_some());
        sampling.raw("ignore_eos").is_none_or(is_flag)
            && sampling.raw("min_tokens") != Some(b"null")
            && sampling.get("max_tokens").is_none_or(|raw| lax::integer(raw).is_some())
            && sampling.get("stop").is_none_or(stops_are_sound)
            && sampling.get("stop_token_ids").is_none_or(ids_are_sound)
            && body.get("store").is_none_or(is_flag)
            && (body.get("stream_options").is_none() || stream_options_are_sound())
    }

    fn needs_plain_sampling(sampling: &Object) -> bool {
        sampling.get("min_p").and_then(lax::float).is_some_and(|min_p| min_p > 0.0)
            || sampling.child("logit_bias").is_some_and(|bias| bias.members().next().is_some())
    }
}
