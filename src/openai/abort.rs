//! Tells an answer that the engine gave up on from one that is finished.
//!
//! While vLLM shuts down or pauses, it ends its requests with status 200 and whatever text it has.
//! No client can ask for that through the proxy, so it is always the engine's failure.

use std::sync::LazyLock;

use bytes::Bytes;
use memchr::memmem::Finder;
use serde_json::Value;

use super::Route;
use crate::json::Object;

static ABORT: LazyLock<Finder> = LazyLock::new(|| Finder::new("\"abort\""));

/// Generated text cannot match, as its quotes are escaped.
pub fn has_aborted_choice(json: &[u8]) -> bool {
    ABORT.find_iter(json).any(|at| {
        let key = json[..at].trim_ascii_end().strip_suffix(b":").unwrap_or_default();
        key.trim_ascii_end().ends_with(b"\"finish_reason\"")
    })
}

/// Responses and Messages have no such reason, but a finished answer has a token and a cause.
fn is_unfinished(answer: &Object) -> bool {
    let no_token = answer.child("usage").and_then(|x| x.count("output_tokens")) == Some(0);
    let cancelled = answer.get("status") == Some(b"\"cancelled\"");
    let no_cause = |holder: &Object| holder.raw("stop_reason") == Some(b"null");
    // A background response is returned before it runs, and its client may cancel it.
    answer.get("background") != Some(b"true")
        && (no_token || cancelled || answer.child("delta").as_ref().is_some_and(no_cause))
}

pub fn is_aborted_reply(route: Route, reply: &Bytes) -> bool {
    if route.has_choices() {
        return has_aborted_choice(reply);
    }
    // A whole message leaves its null fields out.
    let lacks_cause = |x: &Object| x.get("role").is_some() && x.get("stop_reason").is_none();
    Object::parse(reply.clone()).is_ok_and(|reply| is_unfinished(&reply) || lacks_cause(&reply))
}

/// `data` is that of the event which carries a response's or a message's final usage.
pub fn is_aborted_ending(data: &[u8]) -> bool {
    let Ok(event) = Object::parse(Bytes::copy_from_slice(data)) else { return false };
    is_unfinished(&event.child("response").unwrap_or(event))
}

/// Whether a chunk has no choice, or only names the role. An abort, too, sends such chunks.
pub fn holds_no_answer(data: &[u8]) -> bool {
    let says_nothing =
        |(key, value): (&String, &Value)| key == "role" || value.is_null() || value == "";
    let only_role = || {
        let chunk: Value = serde_json::from_slice(data).ok()?;
        Some(chunk["choices"][0]["delta"].as_object()?.iter().all(says_nothing))
    };
    let has = |text: &str| memchr::memmem::find(data, text.as_bytes()).is_some();
    has("\"choices\":[]") || (has("\"role\"") && only_role() == Some(true))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_the_engines_own_word_is_an_abort() {
        for (route, reply, aborted) in [
            (Route::Chat, r#"{"choices":[{"finish_reason" : "abort"}]}"#, true),
            (Route::Chat, r#"{"choices":[{"text":"abort","stop_reason":"abort"}]}"#, false),
            (Route::Chat, r#"{"text":"\"finish_reason\":\"abort\""}"#, false),
            (Route::Messages, r#"{"content":[{"input":{"finish_reason":"abort"}}]}"#, false),
            (Route::Messages, r#"{"usage":{"output_tokens":0}}"#, true),
            (Route::Messages, r#"{"role":"assistant","usage":{"output_tokens":5}}"#, true),
            (Route::Messages, r#"{"role":"assistant","stop_reason":"end_turn"}"#, false),
            (Route::Responses, r#"{"status":"cancelled"}"#, true),
            (Route::Responses, r#"{"background":true,"usage":{"output_tokens":0}}"#, false),
        ] {
            assert_eq!(is_aborted_reply(route, &reply.into()), aborted, "{reply}");
        }
    }
}
