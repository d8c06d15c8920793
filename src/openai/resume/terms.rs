//! Which requests can be continued exactly, and what must be known of them to do it.

use std::sync::Arc;

use memchr::memmem;

use super::Refusal;
use super::stops::Stops;
use crate::json::{Object, lax};
use crate::moriio::Capabilities;
use crate::openai::rejection::COMPLETIONS_DEFAULT_LIMIT;
use crate::openai::request::Obstacle;
use crate::openai::{Request, Route};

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
    pub(super) limit: Option<u64>,
    pub(super) min_tokens: u64,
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

impl Request {
    /// Has the engine send token ids with a stream that can be continued.
    pub fn prepare_to_resume(&mut self) {
        self.terms = self.stream.then(|| self.read_terms().map(Arc::new));
    }

    /// `None` unless it is a stream that was prepared.
    pub fn terms(&self) -> Option<Result<&Arc<Terms>, Refusal>> {
        Some(self.terms.as_ref()?.as_ref().map_err(|refusal| *refusal))
    }

    fn read_terms(&self) -> Result<Terms, Refusal> {
        let body = &self.body;
        let refuse_if = |applies: bool, refusal| if applies { Err(refusal) } else { Ok(()) };
        let any_set = |keys: &[&str]| keys.iter().any(|key| is_set(body, key));
        refuse_if(!matches!(self.route, Route::Completions | Route::Chat), Refusal::Route)?;
        refuse_if(any_set(&SAMPLER_STATE), Refusal::Sampling)?;
        let is_ordinary = matches!(self.obstacle, None | Some(Obstacle::ShortLimit));
        refuse_if(!is_ordinary || any_set(&PROMPT_FEATURES), Refusal::Prompt)?;
        refuse_if(has_grammar(body), Refusal::Grammar)?;
        let is_unknown = |(key, _): (&[u8], _)| {
            let key = String::from_utf8_lossy(key);
            let known: [&[&str]; 5] =
                [&RESUMABLE, &IGNORED, &SAMPLER_STATE, &PROMPT_FEATURES, &["structured_outputs"]];
            !known.iter().any(|keys| keys.contains(&&*key)) && body.get(&key).is_some()
        };
        refuse_if(body.members().any(is_unknown), Refusal::Sampling)?;
        let stops = Stops::read(body.get("stop"), is_set(body, "include_stop_str_in_output"))
            .ok_or(Refusal::Memory)?;
        let has_tools = is_set(body, "tools") && body.get("tool_choice") != Some(b"\"none\"");
        // After a cut the proxy matches the stops, and it never sees the raw text of a call.
        refuse_if(has_tools && !stops.is_empty(), Refusal::Parser)?;
        let has_null_limit = self.route == Route::Completions && self.known_limit().is_none();
        Ok(Terms {
            route: self.route,
            limit: self.known_limit().or(has_null_limit.then_some(COMPLETIONS_DEFAULT_LIMIT)),
            min_tokens: self.min_tokens(),
            stops,
            wants_ids: is_set(body, "return_token_ids"),
            wants_usage: body.child("stream_options").is_some_and(|x| is_set(&x, "include_usage")),
            has_tools,
            has_null_limit,
        })
    }
}
