//! Which requests can be continued exactly, and what must be known of them to do it.

use std::sync::Arc;

use bytes::Bytes;
use memchr::memmem;

use super::ResumeRefusal;
use super::stops::Stops;
use crate::error::ApiError;
use crate::json::{Object, lax};
use crate::moriio::Capabilities;
use crate::openai::Route;
use crate::openai::decode_fields::COMPLETIONS_DEFAULT_LIMIT;

/// These count or match the output alone, and to a continuation the earlier output is prompt.
/// `vllm_xargs` may be for a logits processor that does the same.
const SAMPLER_STATE: [&str; 8] = [
    "presence_penalty",
    "frequency_penalty",
    "bad_words",
    "repetition_detection",
    "watermarking",
    "vllm_xargs",
    "use_beam_search",
    "return_weight_versions",
];
/// With these, vLLM ignores a prompt of ids, or its answer describes the prompt.
const PROMPT_FEATURES: [&str; 6] = [
    "echo",
    "prompt_embeds",
    "mm_payload",
    "return_prompt_text",
    "return_token_offsets",
    "routed_experts_prompt_start",
];

/// The fields that are known to mean the same to a continuation, as it is made. Any other may count
/// from the start of the answer.
const RESUMABLE: [&str; 57] = [
    "model",
    "user",
    "stream",
    "stream_options",
    "stream_interval",
    "priority",
    "request_id",
    "session_id",
    "cache_salt",
    "temperature",
    "top_p",
    "top_k",
    "min_p",
    "repetition_penalty",
    "logit_bias",
    "allowed_token_ids",
    "stop_token_ids",
    "ignore_eos",
    "thinking_token_budget",
    "seed",
    "length_penalty",
    "logprobs",
    "top_logprobs",
    "logprob_token_ids",
    "return_tokens_as_token_ids",
    "return_token_ids",
    "skip_special_tokens",
    "spaces_between_special_tokens",
    "add_special_tokens",
    "messages",
    "documents",
    "chat_template",
    "chat_template_kwargs",
    "add_generation_prompt",
    "continue_final_message",
    "reasoning_effort",
    "parallel_tool_calls",
    "media_io_kwargs",
    "mm_processor_kwargs",
    "prompt",
    "suffix",
    "n",
    "max_tokens",
    "max_completion_tokens",
    "min_tokens",
    "stop",
    "include_stop_str_in_output",
    "truncate_prompt_tokens",
    "truncation_side",
    "kv_transfer_params",
    "ec_transfer_params",
    "kv_hints",
    "data_parallel_rank",
    "response_format",
    "tools",
    "tool_choice",
    "include_reasoning",
];
/// Clients of OpenAI's own service and of vllm-router send these, and vLLM ignores them.
const IGNORED: [&str; 8] = [
    "metadata",
    "store",
    "service_tier",
    "prompt_cache_key",
    "prompt_cache_retention",
    "safety_identifier",
    "session_params",
    "user_id",
];

#[derive(Debug)]
pub struct Terms {
    pub(super) route: Route,
    pub(in crate::openai) limit: Option<u64>,
    pub(in crate::openai) min_tokens: u64,
    pub(super) stops: Stops,
    pub(super) wants_ids: bool,
    pub(super) wants_usage: bool,
    pub(super) has_tools: bool,
    /// `limit` is right only for some versions.
    has_null_limit: bool,
}

impl Terms {
    /// Whether such a request can be continued from, or on, an engine.
    pub fn suit(&self, engine: &Capabilities) -> bool {
        (self.route != Route::Chat || engine.reuses_prompt_ids)
            && (!self.has_null_limit || engine.null_limit_is_default)
    }

    /// `is_ordinary` says that nothing else keeps it from a pair. `limit` is its known one.
    pub(in crate::openai) fn read(
        route: Route,
        body: &Object,
        is_ordinary: bool,
        limit: Option<u64>,
        min_tokens: u64,
    ) -> Result<Self, ResumeRefusal> {
        let refuse_if = |applies: bool, refusal| if applies { Err(refusal) } else { Ok(()) };
        let any_set = |keys: &[&str]| keys.iter().any(|key| is_set(body, key));
        refuse_if(!matches!(route, Route::Completions | Route::Chat), ResumeRefusal::Route)?;
        refuse_if(any_set(&SAMPLER_STATE), ResumeRefusal::Sampling)?;
        refuse_if(!is_ordinary || any_set(&PROMPT_FEATURES), ResumeRefusal::Prompt)?;
        refuse_if(has_grammar(body), ResumeRefusal::Grammar)?;
        let is_unknown = |(key, _): (&[u8], _)| {
            let key = String::from_utf8_lossy(key);
            let known: [&[&str]; 5] =
                [&RESUMABLE, &IGNORED, &SAMPLER_STATE, &PROMPT_FEATURES, &["structured_outputs"]];
            !known.iter().any(|keys| keys.contains(&&*key)) && body.get(&key).is_some()
        };
        refuse_if(body.members().any(is_unknown), ResumeRefusal::Sampling)?;
        let stops = Stops::read(body.get("stop"), is_set(body, "include_stop_str_in_output"))
            .ok_or(ResumeRefusal::Memory)?;
        let has_tools = is_set(body, "tools") && body.get("tool_choice") != Some(b"\"none\"");
        // After a cut the proxy matches the stops, and it never sees the raw text of a call.
        refuse_if(has_tools && !stops.is_empty(), ResumeRefusal::Parser)?;
        let has_null_limit = route == Route::Completions && limit.is_none();
        Ok(Self {
            route,
            limit: limit.or(has_null_limit.then_some(COMPLETIONS_DEFAULT_LIMIT)),
            min_tokens,
            stops,
            wants_ids: is_set(body, "return_token_ids"),
            wants_usage: body.child("stream_options").is_some_and(|x| is_set(&x, "include_usage")),
            has_tools,
            has_null_limit,
        })
    }
}

/// Whether a field holds anything but zero, false or an empty collection.
fn is_set(body: &Object, key: &str) -> bool {
    let is_empty = |raw: &[u8]| match raw {
        [b'[' | b'{', inner @ .., _] => inner.trim_ascii().is_empty(),
        scalar => lax::float(scalar) == Some(0.0) || lax::boolean(scalar) == Some(false),
    };
    body.get(key).is_some_and(|raw| !is_empty(raw))
}

fn has_strict_tool(tools: &[u8]) -> bool {
    const KEY: &[u8] = b"\"strict\"";
    memmem::find_iter(tools, KEY).any(|at| {
        let value = tools[at + KEY.len()..].trim_ascii_start().strip_prefix(b":");
        value.is_some_and(|value| value.trim_ascii_start().starts_with(b"true"))
    })
}

/// A grammar would start again at the cut.
fn has_grammar(body: &Object) -> bool {
    let is_text = |format: Object| format.get("type") == Some(b"\"text\"");
    let is_free = |choice: &[u8]| matches!(choice, b"\"auto\"" | b"\"none\"");
    is_set(body, "structured_outputs")
        || !body.child("response_format").is_none_or(is_text)
        || !body.get("tool_choice").is_none_or(is_free)
        || body.get("tools").is_some_and(has_strict_tool)
}

/// What sets a continuation apart from a client's request.
#[derive(Debug)]
pub struct Continued {
    pub(in crate::openai) terms: Arc<Terms>,
    /// `None` if no output came before the cut, so that the prompt is the client's own.
    pub prompt_tokens: Option<u64>,
    /// A chat keeps its messages, and has the ids in every leg's `kv_transfer_params`.
    pub chat_ids: Option<Bytes>,
}

impl Continued {
    pub fn suits(&self, engine: &Capabilities) -> bool {
        self.prompt_tokens.is_none() || self.terms.suit(engine)
    }

    pub fn check(&self, engine: &Capabilities) -> Result<(), ApiError> {
        let too_old = || ApiError::bad_gateway("This vLLM version cannot continue the stream.");
        self.suits(engine).then_some(()).ok_or_else(too_old)
    }
}
