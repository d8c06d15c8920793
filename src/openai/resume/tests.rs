//! What the simulator does not have: parsers, and engines that misbehave.

use serde_json::{Value, json};

use super::*;
use crate::json::literal;
use crate::moriio::{Capabilities, Versions};
use crate::openai::request::tests::parse;
use crate::openai::sse::{self, SseEvent};
use crate::openai::{Leg, Limits, Request, Route, Sequence, continuation, leg_body};

const LIMITS: Limits = Limits { max_depth: 8, max_sequences: 6, split_remote_media: false };
const TOOLS: &str = r#""tools":[{"function":{"name":"f"}}]"#;

fn engine(version: &str) -> Capabilities {
    version.parse::<Versions>().unwrap().into()
}

fn streamed(route: Route, fields: &str) -> Request {
    let comma = if fields.is_empty() { "" } else { "," };
    let mut request = parse(route, &format!(r#"{{"stream":true{comma}{fields}}}"#)).unwrap();
    request.prepare_to_resume();
    request
}

fn feed(transcript: &mut Transcript, chunk: Value) -> Vec<Value> {
    let mut out = Relayed::default();
    transcript.read(SseEvent(&sse::data_event(chunk.to_string().as_bytes())), &mut out);
    sse::events(&out.bytes).map(|x| serde_json::from_slice(x.data().unwrap()).unwrap()).collect()
}

fn opening(prompt: &[u32]) -> Value {
    let choice = json!({"delta": {"role": "assistant", "content": ""}});
    json!({"id": "a", "created": 1, "choices": [choice], "prompt_token_ids": prompt})
}

fn delta(delta: Value, ids: &[u32]) -> Value {
    json!({"id": "a", "created": 1, "choices": [{"delta": delta, "token_ids": ids}]})
}

/// A chat whose prompt is the ids 1 and 2, and whose first output is id 3.
fn chat(fields: &str, first: Value) -> Transcript {
    let request = streamed(Route::Chat, fields);
    let mut transcript = Transcript::new(request.terms().unwrap().unwrap().clone());
    feed(&mut transcript, opening(&[1, 2]));
    feed(&mut transcript, delta(first, &[3]));
    transcript
}

fn cut_after_hello(transcript: &Transcript) -> Transcript {
    transcript.after(&transcript.cut_at(1, "Hello").unwrap(), &mut Relayed::default())
}

#[test]
fn only_requests_that_stay_exact_are_taken() {
    use ResumeRefusal::{Grammar, Memory, Parser, Prompt, Sampling};
    for (fields, refusal) in [
        (r#""presence_penalty":0.0,"bad_words":[ ],"echo":false,"repetition_penalty":2"#, None),
        (r#""response_format":{"type":"text"},"tool_choice":"auto""#, None),
        (r#""tools":[{"function":{"strict":false}}]"#, None),
        (r#""frequency_penalty":"0.5""#, Some(Sampling)),
        (r#""bad_words":["a b"]"#, Some(Sampling)),
        (r#""echo":true"#, Some(Prompt)),
        (r#""prompt_logprobs":0"#, Some(Prompt)),
        (r#""response_format":{"type":"json_object"}"#, Some(Grammar)),
        (r#""tool_choice":"required""#, Some(Grammar)),
        (r#""tools":[{"function":{"strict" : true}}]"#, Some(Grammar)),
        (&format!(r#"{TOOLS},"stop":"a""#), Some(Parser)),
        (&format!(r#""stop":"{}""#, "a".repeat(257)), Some(Memory)),
    ] {
        let request = streamed(Route::Chat, fields);
        assert_eq!(request.terms().unwrap().err(), refusal, "{fields}");
        let leg = leg_body(&request, &Sequence::default(), literal("0"), Leg::Decode(literal("0")));
        let leg: Value = serde_json::from_slice(&leg.into_bytes()).unwrap();
        assert_eq!(leg["return_token_ids"] == true, refusal.is_none(), "{fields}");
    }
    assert_eq!(streamed(Route::Messages, "").terms().unwrap().err(), Some(ResumeRefusal::Route));
}

#[test]
fn a_call_ends_resuming_only_once_the_client_has_some_of_it() {
    let mut transcript = chat(TOOLS, json!({"content": "Hello"}));
    assert_eq!(feed(&mut transcript, delta(json!({}), &[4])), [Value::Null; 0]);
    assert_eq!(transcript.places_to_cut(&engine("0.35")), Ok(vec![1]));
    let sent = feed(&mut transcript, delta(json!({"tool_calls": [{"index": 0}]}), &[5]));
    assert_eq!(sent[0]["choices"][0]["token_ids"], Value::Null);
    assert_eq!(transcript.places_to_cut(&engine("0.35")), Err(ResumeRefusal::ToolCall));
}

#[test]
fn text_that_came_with_no_ids_is_not_resumed() {
    let mut transcript = chat("", json!({"content": "Hello"}));
    feed(&mut transcript, json!({"choices": [{"delta": {"content": "!"}, "token_ids": null}]}));
    assert_eq!(transcript.places_to_cut(&engine("0.35")), Err(ResumeRefusal::NoIds));
}

#[test]
fn the_ids_must_end_where_the_text_does() {
    for (fields, decoded, refusal) in [
        ("", "Say Hello", None),
        ("", "Hello\u{fffd}", Some(ResumeRefusal::UncleanCut)),
        ("", "Hello <", Some(ResumeRefusal::UncleanCut)),
        ("", "<|channel|>Hello", Some(ResumeRefusal::Parser)),
        (r#""stop":"end""#, "Helloé語", None),
        (r#""stop":"end""#, "Helloé\u{fffd}", Some(ResumeRefusal::UncleanCut)),
        (r#""stop":"end""#, "Helloa<|special|>b", Some(ResumeRefusal::UncleanCut)),
    ] {
        let transcript = chat(fields, json!({"content": "Hello"}));
        assert_eq!(transcript.cut_at(1, decoded).err(), refusal, "{decoded}");
    }
}

#[test]
fn a_continuation_must_have_the_prompt_and_the_output_as_its_prompt() {
    for (prompt, prefilled, is_right) in [
        (&[1, 2, 3][..], Some(3), true),
        (&[1, 2, 3], None, true),
        (&[1, 2, 3], Some(2), false),
        (&[1, 2], None, false),
        (&[1, 2, 9], None, false),
    ] {
        let mut next = cut_after_hello(&chat("", json!({"content": "Hello"})));
        assert_eq!(feed(&mut next, opening(prompt)), [Value::Null; 0]);
        feed(&mut next, delta(json!({"content": "!"}), &[4]));
        let expected = if is_right { Ok(&[4][..]) } else { Err(ResumeRefusal::Mismatch) };
        assert_eq!(next.first_ids(prefilled), expected, "{prompt:?} {prefilled:?}");
    }
}

#[test]
fn the_first_text_must_be_that_of_its_own_ids_and_in_the_right_field() {
    use ResumeRefusal::{Mismatch, Parser};
    for (before, field, text, decoded, refusal) in [
        ("content", "content", " there", "there", None),
        ("content", "content", "Secret. Hello語", "\u{fffd}", Some(Mismatch)),
        ("content", "reasoning", "So", "So", Some(Parser)),
        ("content", "content", " {", " {", Some(Parser)),
        ("reasoning", "reasoning", "So", "So", None),
        ("reasoning", "content", "So", "</think>So", None),
        ("reasoning", "content", "So", "So", Some(Parser)),
    ] {
        let mut next = cut_after_hello(&chat(TOOLS, json!({before: "Hello"})));
        feed(&mut next, opening(&[1, 2, 3]));
        assert!(next.awaits_first_text());
        feed(&mut next, delta(json!({field: text}), &[4]));
        assert_eq!(next.check_first_text(decoded).err(), refusal, "{before} {field} {text}");
    }
}

#[test]
fn a_cut_at_the_limit_is_finished_with_the_held_text() {
    let transcript = chat(r#""max_tokens":1,"stop":"end""#, json!({"content": "Hel"}));
    let mut out = Relayed::default();
    assert!(transcript.after(&transcript.cut_at(1, "Hello").unwrap(), &mut out).is_finished());
    let last: Value = serde_json::from_slice(SseEvent(&out.bytes).data().unwrap()).unwrap();
    assert_eq!(last["choices"][0]["delta"]["content"], "lo");
    assert_eq!(last["choices"][0]["finish_reason"], "length");
}

#[test]
fn every_leg_of_a_chats_continuation_has_the_ids() {
    let fields = r#""max_completion_tokens":9,"min_tokens":4,"truncate_prompt_tokens":2"#;
    let next = cut_after_hello(&chat(fields, json!({"content": "Hello"})));
    let sequence = Sequence::default();
    let request = continuation(&streamed(Route::Chat, fields), &sequence, &next, LIMITS).unwrap();
    let body = |leg| -> Value {
        serde_json::from_slice(&leg_body(&request, &sequence, literal("0"), leg).into_bytes())
            .unwrap()
    };
    let prefill = body(Leg::Prefill(literal(r#"{"a":1}"#)));
    assert_eq!(prefill["kv_transfer_params"], json!({"prompt_token_ids": [1, 2, 3], "a": 1}));
    assert_eq!(
        body(Leg::Plain { previous_response: None }),
        json!({"stream": true, "min_tokens": 3, "max_tokens": 8, "return_token_ids": true,
            "request_id": 0, "kv_transfer_params": {"prompt_token_ids": [1, 2, 3]}})
    );
    let takes = |version| request.check_survivable(&engine(version)).is_ok();
    assert_eq!([takes("0.26"), takes("0.35")], [false, true]);
}

#[test]
fn chunks_wait_for_text_only_up_to_a_bound() {
    let mut transcript = chat(r#""return_token_ids":true"#, json!({"content": "Hello"}));
    let released = (0..2000).find(|_| !feed(&mut transcript, delta(json!({}), &[4])).is_empty());
    assert!(released.is_some_and(|waited| waited > 100));
    assert_eq!(transcript.places_to_cut(&engine("0.35")), Err(ResumeRefusal::UncleanCut));
    feed(&mut transcript, delta(json!({"content": "!"}), &[5]));
    assert!(transcript.places_to_cut(&engine("0.35")).is_ok());
}
