//! Reads the few fields that decide how a request can be served. The engine judges the rest.

use std::sync::{Arc, OnceLock};

use bytes::Bytes;
use http::{HeaderMap, HeaderName};

use super::decode_fields::{COMPLETIONS_DEFAULT_LIMIT, DecodeFields};
use super::prompt::Prompt;
use super::resume::{Continued, ResumeRefusal, Terms};
use super::{Route, single_instance};
use crate::error::ApiError;
use crate::json::{self, JsonError, Object, lax};
use crate::moriio::Capabilities;

/// vLLM's `priority`, in which the lowest goes first.
pub const PRIORITY_HEADER: HeaderName = HeaderName::from_static("x-vllm-priority");

/// These are copied for every sequence, so `max_buffered_bytes` does not cover them.
const SMALL_FIELDS: [(&str, usize); 3] =
    [("model", 4096), ("vllm_xargs", 1 << 20), ("sampling_params", 4 << 20)];

#[derive(Debug, Clone, Copy)]
pub struct Limits {
    pub max_depth: usize,
    pub max_sequences: usize,
    pub split_remote_media: bool,
}

/// Why a KV transfer cannot serve a request, or gains it nothing.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) enum SplitObstacle {
    /// Prefill's one token is the whole answer.
    ShortLimit,
    /// Decode has no logits for tokens that it did not compute.
    PromptLogprobs,
    /// A feature that needs one instance, by the field that asks for it.
    Feature(&'static str),
    /// A field that only the decode leg would carry, and that decode would reject.
    Invalid(&'static str),
}

/// One sequence of a request: what a single KV transfer can serve.
#[derive(Debug, Clone, Default)]
pub struct Sequence {
    /// Set when the request has several prompts.
    pub(super) prompt: Option<Bytes>,
    /// Set when the request has several samples.
    pub(super) sample: Option<usize>,
    /// Set for a leg that must share no cached prefix with the usual ones.
    pub(super) cache: Option<u64>,
    /// Which of the request's prompts it has.
    pub(super) index: usize,
}

impl Sequence {
    /// Fills one block, as a prompt of one token does.
    pub fn of_two_tokens() -> Self {
        Self {
            prompt: Some(json::literal("[0,0]")),
            sample: Some(0),
            cache: None,
            index: usize::MAX,
        }
    }

    pub fn in_cache(self, cache: Option<u64>) -> Self {
        Self { cache, ..self }
    }
}

#[derive(Debug)]
pub struct Request {
    pub route: Route,
    pub(super) body: Object,
    /// `sampling_params`, where `/inference/v1/generate` keeps its limits.
    pub(super) nested: Option<Object>,
    pub model: Option<String>,
    pub stream: bool,
    pub limit: Option<u64>,
    pub(super) obstacle: Option<SplitObstacle>,
    pub(super) decode_fields: DecodeFields,
    prompts: Vec<Bytes>,
    /// One for each prompt, which all its samples share.
    pub(super) hashed: Vec<OnceLock<Prompt>>,
    pub samples: usize,
    /// Set for a stream that is to be resumed if it can be.
    pub(super) terms: Option<Result<Arc<Terms>, ResumeRefusal>>,
    pub(super) continued: Option<Continued>,
}

pub fn parse_body(body: Bytes, max_depth: usize) -> Result<Object, ApiError> {
    Object::parse_within(body, max_depth).map_err(|error| {
        ApiError::bad_request(match error {
            JsonError::TooDeep => {
                format!("The body is nested more than {max_depth} deep. See max_json_depth.")
            }
            error => format!("The body is not a valid JSON object: {error}."),
        })
    })
}

/// A field that must be understood, because guessing wrong would corrupt the answer.
fn essential<T>(
    object: &Object,
    key: &'static str,
    read: fn(&[u8]) -> Option<T>,
    form: &str,
) -> Result<Option<T>, ApiError> {
    let invalid = || ApiError::bad_request(format!("`{key}` must be {form}.")).about(key);
    object.get(key).map(|raw| read(raw).ok_or_else(invalid)).transpose()
}

fn flag(object: &Object, key: &'static str) -> Result<bool, ApiError> {
    Ok(essential(object, key, lax::boolean, "true or false")?.unwrap_or(false))
}

impl Request {
    pub fn parse(route: Route, body: Bytes, limits: Limits) -> Result<Self, ApiError> {
        let body = parse_body(body, limits.max_depth)?;
        for (key, most) in SMALL_FIELDS {
            if body.get(key).is_some_and(|raw| raw.len() > most) {
                return Err(
                    ApiError::bad_request(format!("`{key}` is over {most} bytes.")).about(key)
                );
            }
        }
        let nested = match route {
            Route::Generate => Some(body.child("sampling_params").ok_or_else(|| {
                ApiError::bad_request("`sampling_params` must be an object.")
                    .about("sampling_params")
            })?),
            _ => None,
        };
        let mut request = Self {
            route,
            model: body.decode("model").filter(|name: &String| !name.is_empty()),
            stream: flag(&body, "stream")?,
            body,
            nested,
            limit: None,
            obstacle: None,
            decode_fields: DecodeFields::default(),
            prompts: Vec::new(),
            hashed: Vec::new(),
            samples: 1,
            terms: None,
            continued: None,
        };
        request.limit = request.limit_key().and_then(|key| request.sampling().count(key));
        request.decode_fields =
            DecodeFields::read(&request.body, request.sampling(), request.stream);
        request.obstacle = request.find_obstacle(limits)?;
        if !matches!(request.obstacle, Some(SplitObstacle::Feature(_) | SplitObstacle::Invalid(_)))
        {
            request.split(limits.max_sequences)?;
        }
        request.hashed.resize_with(request.prompts.len().max(1), OnceLock::new);
        Ok(request)
    }

    /// The object that holds the sampling fields.
    pub(super) fn sampling(&self) -> &Object {
        self.nested.as_ref().unwrap_or(&self.body)
    }

    fn limit_key(&self) -> Option<&'static str> {
        self.route.limit_keys().iter().copied().find(|key| self.sampling().get(key).is_some())
    }

    fn find_obstacle(&self, limits: Limits) -> Result<Option<SplitObstacle>, ApiError> {
        let echo = matches!(self.route, Route::Completions | Route::Chat);
        let echo = echo && flag(&self.body, "echo")?;
        let has = |key| self.sampling().get(key).is_some();
        // Chat's `top_logprobs` defaults to 0, so there `echo` alone asks for prompt logprobs.
        let prompt_logprobs = has("prompt_logprobs")
            || has("prompt_logprob_token_ids")
            || (echo && (self.route == Route::Chat || has("logprobs")));
        Ok(if let Some(key) = self.invalid_field(echo) {
            Some(SplitObstacle::Invalid(key))
        } else if let Some(key) =
            single_instance::feature(self.route, &self.body, limits.split_remote_media)
        {
            Some(SplitObstacle::Feature(key))
        } else if prompt_logprobs {
            Some(SplitObstacle::PromptLogprobs)
        } else {
            self.limit.filter(|limit| *limit <= 1).map(|_| SplitObstacle::ShortLimit)
        })
    }

    fn invalid_field(&self, echo: bool) -> Option<&'static str> {
        let sampling = self.sampling();
        let least = if echo && self.route == Route::Completions { 0 } else { 1 };
        if let Some(key) = self.limit_key().filter(|_| self.limit.is_none_or(|n| n < least)) {
            return Some(key);
        }
        let within_limit = |minimum| self.limit.is_none_or(|limit| minimum <= limit.max(1));
        if sampling.get("min_tokens").is_some()
            && !sampling.count("min_tokens").is_some_and(within_limit)
        {
            return Some("min_tokens");
        }
        let empty = |stop: &[u8]| stop == b"\"\"";
        let stop = sampling.get("stop")?;
        let listed = json::elements(stop, 1024).unwrap_or_default();
        (empty(stop) || listed.into_iter().any(|at| empty(&stop[at]))).then_some("stop")
    }

    fn split(&mut self, max_sequences: usize) -> Result<(), ApiError> {
        if !self.route.has_choices() {
            return Ok(());
        }
        let samples = essential(self.sampling(), "n", lax::integer, "an integer")?.unwrap_or(1);
        let greedy = self.sampling().get("temperature").and_then(lax::float) == Some(0.0);
        if samples < 1 || (greedy && samples > 1) {
            // Each part alone would be valid, so the engine has to see the whole to refuse it.
            self.obstacle = Some(SplitObstacle::Invalid("n"));
            return Ok(());
        }
        self.samples = usize::try_from(samples).unwrap_or(usize::MAX);
        if let (Route::Completions, Some(prompt)) = (self.route, self.body.shared("prompt")) {
            self.prompts = batched_prompts(&prompt, max_sequences.saturating_add(1))?;
        }
        if self.samples.saturating_mul(self.prompts.len().max(1)) > max_sequences {
            return Err(ApiError::bad_request(format!(
                "Prompts times `n` is over {max_sequences}. Send fewer, or raise max_sequences."
            )));
        }
        Ok(())
    }

    /// In the order of the reply's choices.
    pub fn each_sequence(&self) -> impl Iterator<Item = Sequence> {
        let several = self.prompts.len() > 1;
        (0..self.sequences()).map(move |index| Sequence {
            prompt: self.prompts.get(index / self.samples).filter(|_| several).cloned(),
            sample: (self.samples > 1).then_some(index % self.samples),
            cache: None,
            index: index / self.samples,
        })
    }

    pub fn sequences(&self) -> usize {
        self.prompts.len().max(1) * self.samples
    }

    /// A part's prompt out of its list, so that `["a"]` and `"a"` look alike.
    pub(super) fn listed_prompt<'a>(&'a self, sequence: &'a Sequence) -> Option<&'a Bytes> {
        sequence.prompt.as_ref().or(self.prompts.first())
    }

    /// Whether output comes as soon as the engine has the KV. A streamed response sends no event
    /// while its model reasons unseen, which can take minutes, so its silence proves nothing.
    pub fn shows_first_token(&self) -> bool {
        self.stream && self.route != Route::Responses
    }

    pub fn previous_response(&self) -> Option<String> {
        (self.route == Route::Responses).then(|| self.body.decode("previous_response_id"))?
    }

    /// What the body offers as a session key.
    pub fn session(&self) -> Option<String> {
        let nested = self.body.child("session_params").and_then(|x| x.decode("session_id"));
        nested
            .or_else(|| ["session_id", "user", "user_id"].iter().find_map(|k| self.body.decode(k)))
    }

    /// Whose it is, in the client's own terms.
    pub fn user(&self) -> Option<String> {
        self.body.decode("user").or_else(|| self.body.child("metadata")?.decode("user_id"))
    }

    pub fn min_tokens(&self) -> u64 {
        self.decode_fields.min_tokens
    }

    pub fn highest_stop_id(&self) -> Option<u32> {
        self.decode_fields.highest_stop_id
    }

    /// The limit that decode will apply, unless it depends on the prompt and the server's defaults.
    pub fn known_limit(&self) -> Option<u64> {
        let defaulted = self.route == Route::Completions && self.body.raw("max_tokens").is_none();
        self.limit.or(defaulted.then_some(COMPLETIONS_DEFAULT_LIMIT))
    }

    /// False for a value that the proxy cannot read, as an engine may still make a number of it.
    pub fn body_has_priority(&self, priority: i32) -> bool {
        self.body.get("priority").map_or(Some(0), lax::integer) == Some(priority.into())
    }

    /// As in vLLM, the header beats the body, unless it is no integer. The engine rejects one that
    /// is out of range.
    pub fn priority(&self, headers: &HeaderMap) -> Option<i32> {
        let in_header = || headers.get(PRIORITY_HEADER)?.to_str().ok()?.trim().parse::<i128>().ok();
        let priority = in_header().or_else(|| self.body.get("priority").and_then(lax::integer))?;
        Some(priority.clamp(i32::MIN.into(), i32::MAX.into()) as i32)
    }

    /// Has the engine send token ids with a stream that can be continued.
    pub fn prepare_to_resume(&mut self) {
        let is_ordinary = matches!(self.obstacle, None | Some(SplitObstacle::ShortLimit));
        let read = || {
            Terms::read(self.route, &self.body, is_ordinary, self.known_limit(), self.min_tokens())
        };
        self.terms = self.stream.then(|| read().map(Arc::new));
    }

    /// `None` unless it is a stream that was prepared.
    pub fn terms(&self) -> Option<Result<&Arc<Terms>, ResumeRefusal>> {
        Some(self.terms.as_ref()?.as_ref().map_err(|refusal| *refusal))
    }

    pub fn is_continuation(&self) -> bool {
        self.continued.is_some()
    }

    /// False if it is a continuation that this engine would not serve exactly.
    pub fn can_continue_on(&self, engine: &Capabilities) -> bool {
        self.continued.as_ref().is_none_or(|continued| continued.suits(engine))
    }

    pub fn body_bytes(&self) -> usize {
        let ids = self.continued.as_ref().and_then(|x| x.chat_ids.as_ref());
        self.body.size() + ids.map_or(0, Bytes::len)
    }

    /// The prompt of a chat's continuation.
    pub(super) fn chat_ids(&self) -> Option<&Bytes> {
        self.continued.as_ref()?.chat_ids.as_ref()
    }
}

/// The prompts of a list of strings or of token lists. A flat list of ids is not a batch.
fn batched_prompts(prompt: &Bytes, most: usize) -> Result<Vec<Bytes>, ApiError> {
    let first = prompt.strip_prefix(b"[").and_then(|rest| rest.trim_ascii_start().first());
    let Some(opening @ (b'"' | b'[')) = first.copied() else { return Ok(Vec::new()) };
    let elements = json::elements(prompt, most).unwrap_or_default();
    if elements.iter().any(|element| prompt[element.start] != opening) {
        let message = "A list of prompts must hold only strings or only lists of token ids.";
        return Err(ApiError::bad_request(message).about("prompt"));
    }
    Ok(elements.into_iter().map(|element| prompt.slice(element)).collect())
}

#[cfg(test)]
pub(super) mod tests {
    use super::*;

    pub fn parse(route: Route, body: &str) -> Result<Request, ApiError> {
        Request::parse(
            route,
            body.to_owned().into(),
            Limits { max_depth: 8, max_sequences: 6, split_remote_media: false },
        )
    }

    #[test]
    fn sequences_are_counted_as_vllm_counts_them() {
        for (body, sequences) in [
            (r#"{"prompt":[1,2,3]}"#, 1),
            (r#"{"prompt":[[1,2,3]]}"#, 1),
            (r#"{"prompt":["a"]}"#, 1),
            (r#"{"prompt":[ "a", "b" ]}"#, 2),
            (r#"{"prompt":[[1],[2]],"n":"3"}"#, 6),
            (r#"{"prompt":"a","n":1,"\u006e":2.0}"#, 2),
            (r#"{"prompt":["a","b"],"n":3,"use_beam_search":1}"#, 1),
        ] {
            assert_eq!(parse(Route::Completions, body).unwrap().sequences(), sequences, "{body}");
        }
    }

    #[test]
    fn obstacles_are_found() {
        use Route::*;
        use SplitObstacle::*;
        for (route, body, obstacle) in [
            (Completions, r#"{"max_tokens":null,"logprobs":1}"#, None),
            (Completions, r#"{"echo":true,"logprobs":null}"#, None),
            (Completions, r#"{"echo":true,"logprobs":0}"#, Some(PromptLogprobs)),
            (Completions, r#"{"echo":true,"max_tokens":0}"#, Some(ShortLimit)),
            (Completions, r#"{"max_tokens":0}"#, Some(Invalid("max_tokens"))),
            (Completions, r#"{"max_tokens":4,"min_tokens":5}"#, Some(Invalid("min_tokens"))),
            (Completions, r#"{"stop":["a",""]}"#, Some(Invalid("stop"))),
            (Completions, r#"{"n":2,"temperature":0}"#, Some(Invalid("n"))),
            (Completions, r#"{"truncate_prompt_tokens":9}"#, None),
            (Chat, r#"{"echo":true}"#, Some(PromptLogprobs)),
            (Chat, r#"{"max_tokens":1,"max_completion_tokens":9}"#, None),
            (Responses, r#"{"tools":[{"type":"function"}]}"#, None),
            (Responses, r#"{"tools":[{"type":"code_interpreter"}]}"#, Some(Feature("tools"))),
            (Generate, r#"{"sampling_params":{"prompt_logprobs":0}}"#, Some(PromptLogprobs)),
        ] {
            assert_eq!(parse(route, body).unwrap().obstacle, obstacle, "{body}");
        }
    }

    #[test]
    fn a_limit_names_its_setting() {
        let message = |body| parse(Route::Completions, body).unwrap_err().message;
        assert!(message(r#"{"prompt":"a","n":1e30}"#).contains("max_sequences"));
        assert!(message(r#"{"a":[[[[[[[[1]]]]]]]]}"#).contains("max_json_depth"));
    }
}
