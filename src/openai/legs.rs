//! The body of each leg: the client's bytes, with a few keys replaced.

use bytes::Bytes;
use xxhash_rust::xxh3::xxh3_128_with_seed;

use super::{Request, Route, Sequence};
use crate::json::{self, Edit, Object, Rope, lax, literal};

const PARAMS: &str = "kv_transfer_params";
/// Fields that name an address for an engine to dial, or that steer its connectors or ranks.
const STEERING_KEYS: [&str; 4] = [PARAMS, "ec_transfer_params", "kv_hints", "data_parallel_rank"];

#[derive(Debug, Clone)]
pub enum Leg {
    /// Holds its `kv_transfer_params`, as do the next three.
    Prefill(Bytes),
    /// A chat's prefill leg whose reply gives the prompt's token ids.
    PrefillForIds(Bytes),
    Decode(Bytes),
    /// A one-token decode, sent only so that prefill lets go of its blocks.
    Discard(Bytes),
    /// No transfer. A stored response is continued under the id that its engine knows.
    Plain {
        previous_response: Option<Bytes>,
    },
}

fn steering_removed(object: &Object) -> impl Iterator<Item = Edit> {
    STEERING_KEYS.into_iter().filter(|key| object.raw(key).is_some()).map(|key| (key, None))
}

/// `object[key]` without steering keys, which vLLM would take from there too.
fn without_params(object: &Object, key: &'static str) -> Option<Edit> {
    object.raw(key)?;
    // Always an edit, so that an earlier repetition of the key goes too. What is not an object
    // is left for the engine to reject, and one too large to index is dropped.
    let value = match object.child(key) {
        Some(child) if steering_removed(&child).next().is_some() => {
            Some(child.edited(&steering_removed(&child).collect::<Vec<_>>()))
        }
        None if object.get(key).is_some_and(|raw| raw.starts_with(b"{")) => None,
        _ => object.shared(key).or(Some(literal("null"))),
    };
    Some((key, value))
}

/// vLLM takes the ids out before its connector sees the params, so they may stand alone.
fn with_prompt_ids(params: Option<Bytes>, ids: &[u8]) -> Bytes {
    let others = params.as_ref().and_then(|params| params.strip_prefix(b"{"));
    let (separator, rest): (&[u8], &[u8]) = others.map_or((b"", b"}"), |others| (b",", others));
    [br#"{"prompt_token_ids":"#, ids, separator, rest].concat().into()
}

pub fn leg_body(request: &Request, sequence: &Sequence, id: Bytes, leg: Leg) -> Rope {
    let mut sampling = Vec::with_capacity(16);
    choose_sample(request, sequence, &mut sampling);
    let one_token = matches!(leg, Leg::Prefill(_) | Leg::PrefillForIds(_) | Leg::Discard(_));
    if matches!(leg, Leg::Discard(_)) {
        // Asking decode for prompt logprobs can crash it.
        let unwanted = ["echo", "logprobs", "top_logprobs", "prompt_logprobs"];
        sampling.extend(unwanted.map(|key| (key, None)));
    }
    if one_token {
        // With `echo`, a limit of 0 already runs one step, and keeps its token out of the reply.
        let keep_limit = request.limit == Some(0) && !matches!(leg, Leg::Discard(_));
        limit_to_one_token(request, keep_limit, &mut sampling);
    }
    let mut edits = match &request.nested {
        Some(nested) => {
            sampling.extend(without_params(nested, "extra_args"));
            vec![("sampling_params", Some(nested.edited(&sampling)))]
        }
        None => sampling,
    };
    if one_token {
        edits.extend([("stream", Some(literal("false"))), ("stream_options", None)]);
    }
    let may_resume = matches!(request.terms, Some(Ok(_))) || request.is_continuation();
    if matches!(leg, Leg::PrefillForIds(_)) || (may_resume && !one_token) {
        edits.push(("return_token_ids", Some(literal("true"))));
    }
    if let Leg::Plain { previous_response: Some(id) } = &leg {
        edits.push(("previous_response_id", Some(id.clone())));
    }
    let params = match leg {
        Leg::Prefill(params)
        | Leg::PrefillForIds(params)
        | Leg::Decode(params)
        | Leg::Discard(params) => Some(params),
        Leg::Plain { .. } => None,
    };
    let params = match request.chat_ids() {
        Some(ids) => Some(with_prompt_ids(params, ids)),
        None => params,
    };
    edits.extend(sequence.prompt.clone().map(|prompt| ("prompt", Some(prompt))));
    if let Some(cache) = sequence.cache {
        // Clients' own salts still keep their prefixes apart within it.
        let salt = xxh3_128_with_seed(request.body.get("cache_salt").unwrap_or_default(), cache);
        edits.push(("cache_salt", Some(format!("\"{salt:032x}\"").into())));
    }
    edits.extend(without_params(&request.body, "vllm_xargs"));
    edits.extend([("request_id", Some(id)), (PARAMS, params)]);
    // The first edit of a key is the one that counts, so the proxy's own params stay.
    edits.extend(steering_removed(&request.body));
    request.body.splice(&edits)
}

pub(super) fn choose_sample(request: &Request, sequence: &Sequence, sampling: &mut Vec<Edit>) {
    if let Some(sample) = sequence.sample {
        sampling.push(("n", Some(literal("1"))));
        // As vLLM seeds its own samples. To it, -1 means no seed.
        let seed = request.sampling().get("seed").and_then(lax::integer).filter(|s| *s != -1);
        let seed = seed.map(|seed| json::number(seed.saturating_add(sample as i128)));
        sampling.extend(seed.map(|seed| ("seed", Some(seed))));
    }
}

/// Prefill hands over only when it ends by length, and stops are tested before the length.
fn limit_to_one_token(request: &Request, keep_limit: bool, edits: &mut Vec<Edit>) {
    let one = || Some(literal("1"));
    let keys = request.route.limit_keys();
    if !keep_limit {
        let present = |key: &&&str| request.sampling().raw(key).is_some();
        let others = ["max_completion_tokens"].iter().filter(present);
        edits.extend(keys.last().into_iter().chain(others).map(|key| (*key, one())));
    }
    let ignore_eos = ("ignore_eos", Some(literal("true")));
    let no_stops = [("stop", None), ("stop_token_ids", None)];
    match request.route {
        Route::Messages => edits.extend([("min_tokens", one()), ("stop_sequences", None)]),
        Route::Responses => {
            edits.extend([ignore_eos, ("store", Some(literal("false")))]);
            // Only newer versions know the field.
            edits.extend(request.body.raw("min_tokens").map(|_| ("min_tokens", one())));
        }
        _ => edits.extend([ignore_eos, ("min_tokens", one())]),
    }
    edits.extend(no_stops);
}

#[cfg(test)]
mod tests {
    use super::super::request::tests::parse;
    use super::*;

    fn leg(route: Route, body: &str, sequence: usize, leg: fn(Bytes) -> Leg) -> String {
        let request = parse(route, body).unwrap();
        let sequence = request.each_sequence().nth(sequence).unwrap();
        let body = leg_body(&request, &sequence, literal("\"ID\""), leg(literal("\"KV\"")));
        String::from_utf8(body.into_bytes().into()).unwrap()
    }

    #[test]
    fn the_prefill_leg_can_only_end_by_length() {
        let body = r#"{"max_completion_tokens":null,"stop":["a"],"stop_token_ids":[2],"stream":true,"stream_options":{},"min_tokens":9}"#;
        assert_eq!(
            leg(Route::Chat, body, 0, Leg::Prefill),
            r#"{"max_completion_tokens":1,"stream":false,"min_tokens":1,"max_tokens":1,"ignore_eos":true,"request_id":"ID","kv_transfer_params":"KV"}"#
        );
    }

    #[test]
    fn the_decode_leg_keeps_every_other_byte() {
        let kept = r#""z" : {"b":1.0e0,  "a":"\u00e9"},"max_tokens":null"#;
        assert_eq!(
            leg(Route::Chat, &format!("{{{kept}}}"), 0, Leg::Decode),
            format!(r#"{{{kept},"request_id":"ID","kv_transfer_params":"KV"}}"#)
        );
    }

    #[test]
    fn no_spelling_of_a_steering_key_survives() {
        let body = r#"{"request\u005fid":"x","vllm_xargs":{"kv_transfer_params":"x"},"kv_transfer_params":"x","request_id":"x","vllm_xargs":{"a":1,"\u006bv_transfer_params":"x"}}"#;
        assert_eq!(
            leg(Route::Chat, body, 0, Leg::Decode),
            r#"{"request_id":"ID","vllm_xargs":{"a":1},"kv_transfer_params":"KV"}"#
        );
        let body = r#"{"sampling_params":{"extra_args":{"kv_transfer_params":"x"}}}"#;
        assert!(!leg(Route::Generate, body, 0, Leg::Decode).contains("\"x\""));
    }

    #[test]
    fn a_part_has_its_own_prompt_and_seed() {
        assert_eq!(
            leg(Route::Completions, r#"{"prompt":["a","b"],"n":3,"seed":10}"#, 5, Leg::Decode),
            r#"{"prompt":"b","n":1,"seed":12,"request_id":"ID","kv_transfer_params":"KV"}"#
        );
    }
}
