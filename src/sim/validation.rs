//! What vLLM refuses in a request, and what it dies of.

use serde_json::Value;

use super::replies::Api;
use super::{Spec, text};

pub const VOCABULARY: u64 = 50_000;

fn has_unknown_stop_id(sampling: &Value) -> bool {
    let mut ids = sampling["stop_token_ids"].as_array().into_iter().flatten();
    ids.any(|id| id.as_u64().is_none_or(|id| id >= VOCABULARY))
}

/// Why the request gets a 400.
pub fn rejection(spec: &Spec, api: Api, body: &Value) -> Option<&'static str> {
    let sampling = api.sampling(body);
    let prompt_tokens: u64 = api.prompts(body).iter().map(text::count_tokens).sum();
    let limit = api.limit(body);
    let room = spec.max_model_len.saturating_sub(prompt_tokens);
    let unlimited = api == Api::Chat && api.stated_limit(body).is_none();
    let most_tokens = if unlimited { room } else { limit }.min(spec.max_new_tokens);
    let truncated = body["truncate_prompt_tokens"].as_u64().unwrap_or(0);
    let biased = sampling["min_p"].as_f64() > Some(0.0) || sampling["logit_bias"].is_object();
    Some(if limit > room || truncated + limit > spec.max_model_len {
        "This model's maximum context length is exceeded."
    } else if sampling["min_tokens"].as_u64() > Some(most_tokens.max(1)) {
        "min_tokens must be less than or equal to max_tokens."
    } else if limit == 0 && body["echo"] != true {
        "max_tokens must be at least 1."
    } else if body["stream_options"].is_object() && body["stream"] != true {
        "Stream options can only be defined when `stream=True`."
    } else if sampling["stop"].is_number() {
        "stop must be a string or a list of strings."
    } else if spec.minor >= 29 && has_unknown_stop_id(sampling) {
        "stop_token_ids contains an out-of-vocabulary id."
    } else if spec.speculates && biased {
        "min_p and logit_bias are not supported with speculative decoding."
    } else {
        return None;
    })
}

/// Why the request kills the engine, with or without a transfer.
pub fn crash(spec: &Spec, api: Api, body: &Value) -> Option<&'static str> {
    let sampling = api.sampling(body);
    let masks_stops = sampling["min_tokens"].as_u64() > Some(0);
    (spec.minor <= 28 && masks_stops && has_unknown_stop_id(sampling))
        .then_some("min_tokens masked a logit beyond the vocabulary")
}
