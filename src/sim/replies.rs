//! The shapes of each API's requests and replies.

use axum::Json;
use axum::response::{IntoResponse, Response};
use http::StatusCode;
use serde_json::{Value, json};

use super::{ReceivedRequest, text};

pub fn error_body(code: u16, message: &str) -> Value {
    let kind = match code {
        400 => "BadRequestError",
        404 => "NotFoundError",
        _ => "InternalServerError",
    };
    json!({"error": {"message": message, "type": kind, "param": null, "code": code}})
}

pub fn error(code: u16, message: &str) -> Response {
    (StatusCode::from_u16(code).unwrap_or_default(), Json(error_body(code, message)))
        .into_response()
}

#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Api {
    Completions,
    Chat,
    Responses,
    Messages,
    Generate,
}

impl Api {
    pub fn at(path: &str) -> Option<Self> {
        Some(match path {
            "/v1/completions" => Self::Completions,
            "/v1/chat/completions" => Self::Chat,
            "/v1/responses" => Self::Responses,
            "/v1/messages" => Self::Messages,
            "/inference/v1/generate" => Self::Generate,
            _ => return None,
        })
    }

    pub fn sampling(self, body: &Value) -> &Value {
        if self == Self::Generate { &body["sampling_params"] } else { body }
    }

    pub fn limit(self, body: &Value) -> u64 {
        self.stated_limit(body).unwrap_or(16)
    }

    pub fn stated_limit(self, body: &Value) -> Option<u64> {
        let keys: &[&str] = match self {
            Self::Responses => &["max_output_tokens"],
            Self::Chat => &["max_completion_tokens", "max_tokens"],
            _ => &["max_tokens"],
        };
        keys.iter().find_map(|key| self.sampling(body)[key].as_u64())
    }

    pub fn prompts(self, body: &Value) -> Vec<Value> {
        match (self, &body["prompt"]) {
            (Self::Completions, Value::Array(list)) if !list.iter().all(Value::is_u64) => {
                list.clone()
            }
            (Self::Completions, prompt) => vec![prompt.clone()],
            (Self::Chat | Self::Messages, _) => vec![body["messages"].clone()],
            (Self::Responses, _) => vec![body["input"].clone()],
            (Self::Generate, _) => vec![body["token_ids"].clone()],
        }
    }

    /// The ids of the first prompt. From 0.27 a chat can bring its own, but not to the Rust front end.
    pub fn prompt_ids(self, body: &Value, takes_ids: bool) -> Vec<u64> {
        match &body["kv_transfer_params"]["prompt_token_ids"] {
            ids @ Value::Array(_) if self == Self::Chat && takes_ids => text::ids_of(ids),
            _ => self.prompts(body).first().map(text::ids_of).unwrap_or_default(),
        }
    }

    /// The id of the cleanup request, which never comes from the header.
    pub fn body_id(self, leg: &ReceivedRequest) -> String {
        let given = leg.body["request_id"].as_str().filter(|_| self != Self::Messages);
        given.map_or_else(|| format!("{:016x}", fastrand::u64(..)), Into::into)
    }

    pub fn reply_id(self, leg: &ReceivedRequest) -> String {
        let header = leg.headers.get("x-request-id").and_then(|id| id.to_str().ok());
        let id = header
            .filter(|_| self != Self::Responses)
            .map_or_else(|| self.body_id(leg), Into::into);
        match self {
            Self::Completions => format!("cmpl-{id}"),
            Self::Chat | Self::Messages => format!("chatcmpl-{id}"),
            Self::Generate => format!("generate-tokens-{id}"),
            Self::Responses => id,
        }
    }
}

/// All that a reply is made from.
pub struct ReplyShell {
    pub api: Api,
    pub id: String,
    pub model: String,
    pub prompt_tokens: u64,
    pub cached_tokens: u64,
    pub tokens: u64,
    pub aborted: bool,
    pub minor: u32,
    /// In seconds. It differs between engines.
    pub created: u64,
    /// The stop string that ended the answer.
    pub stop: Option<String>,
}

/// What a streamed chunk has besides its text, if the request asks for it.
#[derive(Default)]
pub struct Extras {
    pub prompt_ids: Option<Vec<u64>>,
    pub ids: Option<Vec<u64>>,
    pub logprobs: Value,
    /// The output so far, for continuous usage.
    pub tokens: Option<u64>,
}

fn named(name: &str, mut data: Value) -> String {
    data["type"] = name.into();
    format!("event: {name}\ndata: {data}\n\n")
}

impl ReplyShell {
    fn usage(&self) -> Value {
        let prompt = self.prompt_tokens;
        let cached = self.cached_tokens;
        let tokens = self.tokens;
        match self.api {
            Api::Responses => {
                json!({"input_tokens": prompt, "output_tokens": tokens, "input_tokens_details": {"cached_tokens": cached}})
            }
            Api::Messages => {
                json!({"input_tokens": prompt - cached, "output_tokens": tokens, "cache_read_input_tokens": cached})
            }
            _ => {
                json!({"prompt_tokens": prompt, "total_tokens": prompt + tokens, "completion_tokens": tokens,
                "prompt_tokens_details": (cached > 0 || self.minor >= 24).then(|| json!({"cached_tokens": cached}))})
            }
        }
    }

    fn with_choices(&self, streamed: bool, choices: Value) -> Value {
        let object = match (self.api, streamed) {
            (Api::Chat, true) => "chat.completion.chunk",
            (Api::Chat, false) => "chat.completion",
            _ => "text_completion",
        };
        json!({"id": self.id, "object": object, "created": self.created, "model": self.model, "choices": choices})
    }

    fn choice(&self, text: &str, streamed: bool, last: bool) -> Value {
        let unaborted = if self.stop.is_some() { "stop" } else { "length" };
        let reason = last.then_some(if self.aborted { "abort" } else { unaborted });
        let mut choice = json!({"index": 0, "logprobs": null, "finish_reason": reason});
        if let Some(stop) = &self.stop {
            choice["stop_reason"] = stop.as_str().into();
        }
        match (self.api, streamed) {
            (Api::Chat, true) => choice["delta"] = json!({"content": text}),
            (Api::Chat, false) => choice["message"] = json!({"role": "assistant", "content": text}),
            _ => choice["text"] = text.into(),
        }
        json!([choice])
    }

    pub fn whole(&self, text: &str, params: Value) -> Value {
        let mut reply = match self.api {
            Api::Responses => {
                json!({"id": self.id, "object": "response", "output": [{"content": [{"text": text}]}]})
            }
            Api::Messages => {
                json!({"id": self.id, "type": "message", "content": [{"type": "text", "text": text}]})
            }
            _ => self.with_choices(false, self.choice(text, false, true)),
        };
        reply["usage"] = self.usage();
        reply["kv_transfer_params"] = params;
        reply
    }

    /// What is sent before the request is even scheduled.
    pub fn preamble(&self) -> Option<String> {
        (self.api == Api::Responses)
            .then(|| named("response.created", json!({"response": {"id": self.id}})))
    }

    /// What is sent with the engine's first output, be that a token or an abort.
    pub fn opening(&self, extras: Extras) -> Option<String> {
        let role = json!([{"index": 0, "delta": {"role": "assistant", "content": ""}}]);
        match self.api {
            Api::Chat => Some(self.chunk(role, extras)),
            Api::Messages => Some(named("message_start", json!({"message": {"id": self.id}}))),
            _ => None,
        }
    }

    fn chunk(&self, choices: Value, extras: Extras) -> String {
        let mut chunk = self.with_choices(true, choices);
        if extras.prompt_ids.is_some() || (self.api == Api::Completions && extras.ids.is_some()) {
            let holder = if self.api == Api::Chat { &mut chunk } else { &mut chunk["choices"][0] };
            holder["prompt_token_ids"] = extras.prompt_ids.into();
        }
        if let Some(ids) = extras.ids {
            chunk["choices"][0]["token_ids"] = ids.into();
        }
        if !extras.logprobs.is_null() {
            chunk["choices"][0]["logprobs"] = extras.logprobs;
        }
        if let Some(tokens) = extras.tokens {
            let prompt = self.prompt_tokens;
            chunk["usage"] = json!({"prompt_tokens": prompt, "total_tokens": prompt + tokens, "completion_tokens": tokens});
        }
        format!("data: {chunk}\n\n")
    }

    pub fn token(&self, text: &str, last: bool, extras: Extras) -> String {
        match self.api {
            Api::Responses => named("response.output_text.delta", json!({"delta": text})),
            Api::Messages => named("content_block_delta", json!({"delta": {"text": text}})),
            _ => self.chunk(self.choice(text, true, last), extras),
        }
    }

    pub fn ending(&self, include_usage: bool) -> String {
        let mut usage = self.with_choices(true, json!([]));
        usage["usage"] = self.usage();
        let has_choices = !matches!(self.api, Api::Responses | Api::Messages);
        let abort = (self.aborted && has_choices && (self.minor >= 33 || self.tokens > 0))
            .then(|| self.token("", true, Extras::default()));
        abort.unwrap_or_default()
            + &match self.api {
                Api::Responses => named(
                    "response.completed",
                    json!({"response": {"id": self.id, "usage": self.usage()}}),
                ),
                Api::Messages => {
                    named("message_delta", json!({"usage": self.usage()}))
                        + &named("message_stop", json!({}))
                }
                _ if include_usage => format!("data: {usage}\n\ndata: [DONE]\n\n"),
                _ => "data: [DONE]\n\n".into(),
            }
    }
}
