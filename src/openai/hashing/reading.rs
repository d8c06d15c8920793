//! Reads a request's prompt.

use std::sync::Arc;

use super::conversation;
use super::hasher::Hasher;
use super::settings::hash_settings;
use crate::json;
use crate::openai::prompt::{Basis, Prompt, each_item, media};
use crate::openai::{Request, Route, Sequence};

/// About 16 million tokens, which is past any model's context. A few bytes of a request can name
/// an attachment, so its size alone would not bound the work.
const MOST_HASHED_BYTES: usize = 64 << 20;

/// The `whole` of the prompt that is this one's first `length` bytes. `None` for a request that is
/// not to be taken for a turn only because it extends another.
pub fn hash_head(request: &Request, sequence: &Sequence, length: u64) -> Option<u64> {
    let body = &request.body;

    // With one seed, `vllm bench serve` makes each prompt a prefix of its fellow in a run with
    // longer ones, and an append would spare the transfer that it is run to measure. No hash tells
    // that from a turn. But an answer made with `ignore_eos`, to a lone text, is one nobody replies to.
    let has_history =
        || body.get("messages").is_some_and(|x| json::elements(x, 2).is_some_and(|x| x.len() > 1));
    let is_synthetic = body.get("ignore_eos") == Some(b"true") && !has_history();
    (!is_synthetic).then(|| hash_first(request, sequence, length as usize).whole)
}

pub fn hash_prompt(request: &Request, sequence: &Sequence) -> Prompt {
    let hash = || hash_first(request, sequence, MOST_HASHED_BYTES);
    let mut prompt =
        request.hashed.get(sequence.index).map_or_else(hash, |x| x.get_or_init(hash).clone());
    if let Some(kept) = kept_tokens(request).filter(|kept| *kept < prompt.nominal_tokens) {
        prompt.nominal_tokens = kept;
        prompt.basis = Basis::Exact;
        // vLLM keeps the end, so what it computes does not start as this does.
        prompt.blocks = Arc::default();
    }
    if let Some(tokens) = request.continued.as_ref().and_then(|x| x.prompt_tokens) {
        prompt.nominal_tokens = tokens;
        prompt.basis = Basis::Exact;
    }
    prompt.nominal_tokens = prompt.nominal_tokens.max(1);
    prompt.tokens = prompt.nominal_tokens;
    prompt
}

fn hash_first(request: &Request, sequence: &Sequence, most_bytes: usize) -> Prompt {
    let listed = request.listed_prompt(sequence);
    let field = |key: &'static str| match listed {
        Some(listed) if key == "prompt" => Some((key, &listed[..])),
        _ => Some((key, request.body.get(key)?)),
    };
    let fields = request.route.prompt_keys().iter().copied().filter_map(field);
    let mut hasher = Hasher::new(fields.clone().map(|(_, raw)| raw.len()).sum(), most_bytes);
    hash_settings(request, &mut hasher);
    for (key, raw) in fields {
        match key {
            "prompt" | "token_ids" => hasher.plain(raw, &placed_media(request)),
            "prompt_embeds" => {
                each_item(raw, |embeds| hasher.attachment(embeds.raw()));
            }
            _ => conversation::hash_field(&mut hasher, request.route, key, raw),
        }
    }
    hasher.finish()
}

fn kept_tokens(request: &Request) -> Option<u64> {
    let truncates = matches!(request.route, Route::Completions | Route::Chat);
    truncates.then(|| request.body.count("truncate_prompt_tokens"))?
}

fn placed_media(request: &Request) -> Vec<media::PlacedMedia> {
    let features = (request.route == Route::Generate).then(|| request.body.get("features"));
    features.flatten().map(media::placed).unwrap_or_default()
}
