//! Streams that go on after their engine has failed, or been drained.

use std::time::Duration;

use serde_json::{Value, json};

use crate::sim::{Engine, Fault, Spec, text};
use crate::support::*;

const RESUME: &[&str] = &["--resume-streams"];
const COMPLETIONS: &str = "/v1/completions";
const CHAT: &str = "/v1/chat/completions";

fn stream(path: &str, more: Value) -> Value {
    let prompt = match path {
        CHAT => json!({"messages": [{"role": "user", "content": fresh_prompt()}]}),
        _ => json!({"prompt": fresh_prompt()}),
    };
    let options = json!({"model": "demo", "max_tokens": 12, "stream": true, "stream_options": {"include_usage": true}});
    merged(merged(options, prompt), more)
}

/// Every chunk, without what differs between two requests. Checks that they share that.
fn chunks(answer: &Answer) -> Vec<Value> {
    assert!(!answer.aborted && answer.body.ends_with("data: [DONE]\n\n"), "{answer:?}");
    assert_eq!(answer.body.matches("[DONE]").count(), 1);
    let mut chunks = answer.chunks();
    let first = chunks[0].clone();
    for chunk in &mut chunks {
        for key in ["id", "created"] {
            assert_eq!(chunk[key].take(), first[key], "{answer:?}");
        }
        if let Some(usage) = chunk.get_mut("usage").and_then(Value::as_object_mut) {
            usage.remove("prompt_tokens_details");
        }
    }
    chunks
}

/// The same, without the chunks of a character's first tokens, which may be repeated.
fn telling_chunks(answer: &Answer) -> Vec<Value> {
    let tells = |chunk: &Value| {
        let choice = &chunk["choices"][0];
        let has_text = choice["text"] != "" && choice["delta"] != json!({"content": ""});
        let shown = [&chunk["usage"], &choice["token_ids"], &choice["finish_reason"]];
        has_text || shown.iter().any(|x| !x.is_null())
    };
    chunks(answer).into_iter().filter(tells).collect()
}

async fn resumed(fleet: &Fleet, cause: &str) -> f64 {
    fleet.metric(&format!(r#"resumed_streams_total{{cause="{cause}"}}"#)).await.unwrap()
}

async fn unresumed(fleet: &Fleet, reason: &str) -> f64 {
    fleet.metric(&format!(r#"unresumed_streams_total{{reason="{reason}"}}"#)).await.unwrap()
}

async fn splitting_pair(read: bool) -> Fleet {
    Fleet::of(1, read, RESUME, |spec| spec.splits_characters = true).await
}

/// Cuts the answer after each of its tokens in turn.
async fn assert_same_at_every_cut(fleet: &Fleet, path: &str, request: &Value) {
    let whole = telling_chunks(&fleet.post(path, request).await);
    let tokens = whole.last().unwrap()["usage"]["completion_tokens"].as_u64().unwrap();
    for cut in 1..=tokens {
        fleet.decodes[0].inject(Fault::CutAfter(cut));
        let answer = fleet.post(path, request).await;
        assert_eq!(telling_chunks(&answer), whole, "cut after {cut} of {request}");
    }
}

#[tokio::test]
async fn a_cut_at_any_token_gives_the_same_chunks() {
    let running_usage = json!({"include_usage": true, "continuous_usage_stats": true});
    let everything = json!({"return_token_ids": true, "logprobs": 1, "min_tokens": 7, "stream_options": running_usage});
    for read in MODES {
        let fleet = splitting_pair(read).await;
        for path in [COMPLETIONS, CHAT] {
            assert_same_at_every_cut(&fleet, path, &stream(path, json!({}))).await;
            assert_same_at_every_cut(&fleet, path, &stream(path, everything.clone())).await;
        }
        assert!(resumed(&fleet, "failure").await >= 48.0);
        fleet.assert_clean().await;
    }
}

#[tokio::test]
async fn a_stop_is_found_wherever_the_cut_falls() {
    let fleet = splitting_pair(READ).await;
    for path in [COMPLETIONS, CHAT] {
        let request = stream(path, json!({"max_tokens": 14}));
        let text = fleet.post(path, &request).await.text();
        // From the end of the seventh token to inside the eleventh.
        let second = text.match_indices('語').nth(1).unwrap().0;
        let stop = &text[second - 2..second + 6];
        for more in [
            json!({"stop": [stop, "never"]}),
            json!({"stop": stop, "include_stop_str_in_output": true}),
            json!({"stop": "語 ", "min_tokens": 8}),
            json!({"stop": "not in the answer", "return_token_ids": true}),
        ] {
            assert_same_at_every_cut(&fleet, path, &merged(request.clone(), more)).await;
        }
    }
    fleet.assert_clean().await;
}

#[tokio::test]
async fn a_chunk_that_ends_inside_a_character_never_brings_out_the_prompt() {
    let fleet = splitting_pair(READ).await;
    // Its first chunk has two words, and two of a character's three tokens.
    let request = stream(COMPLETIONS, json!({"stream_interval": 4}));
    let text = fleet.complete(&request).await.text();
    fleet.decodes[0].inject(Fault::CutAfter(4));
    assert_eq!(fleet.complete(&request).await.text(), text);

    // Ids that the client has cannot be taken back.
    fleet.decodes[0].inject(Fault::CutAfter(4));
    let answer = fleet.complete(&merged(request, json!({"return_token_ids": true}))).await;
    assert!(answer.aborted && !answer.body.contains(text::PROMPT_WORD), "{answer:?}");
    assert_eq!(unresumed(&fleet, "unclean_cut").await, 1.0);
}

#[tokio::test]
async fn every_kind_of_failure_is_resumed_on_old_and_new_versions() {
    for (read, minor) in [(READ, 25), (WRITE, 28), (WRITE, 35)] {
        let args = ["--resume-streams", "--stream-idle-timeout-secs=1"];
        let fleet = Fleet::of(1, read, &args, |spec| spec.minor = minor).await;
        for fault in
            [Fault::CutAfter(2), Fault::EndAfter(2), Fault::SilentAfter(2), Fault::AbortAfter(2)]
        {
            fleet.decodes[0].inject(fault);
            // With no limit stated, the answer is 16 tokens in all.
            let request = json!({"prompt": fresh_prompt(), "stream": true});
            let answer = fleet.complete(&request).await;
            assert_eq!(answer.text(), expected(&request), "{fault:?} on 0.{minor}");
            assert!(!answer.body.contains("token_ids\":["), "{answer:?}");
        }
        fleet.assert_idle().await;
    }
}

#[tokio::test]
async fn each_sequence_of_a_merged_stream_is_resumed_with_its_own_prompt_and_seed() {
    let fleet = Fleet::of(1, READ, RESUME, |_| ()).await;
    let prompts = json!([fresh_prompt(), fresh_prompt()]);
    let request = stream(COMPLETIONS, json!({"prompt": prompts, "n": 2, "seed": 5}));
    let usage = chunks(&fleet.complete(&request).await).pop();
    (2..8).for_each(|tokens| fleet.decodes[0].inject(Fault::CutAfter(tokens)));
    let answer = fleet.complete(&request).await;
    for index in 0..4 {
        let seed = 5 + index as i64 % 2;
        assert_eq!(answer.text_of(index), text::expected(&prompts[index / 2], seed, 12));
    }
    assert_eq!(chunks(&answer).pop(), usage);
    fleet.assert_clean().await;
}

#[tokio::test]
async fn a_stream_is_resumed_eight_times_and_no_more() {
    let fleet = Fleet::of(1, READ, RESUME, |_| ()).await;
    let request = stream(COMPLETIONS, json!({"max_tokens": 40, "stop": "zz"}));
    for cuts in [8, 9] {
        (0..cuts).for_each(|_| fleet.decodes[0].inject(Fault::CutAfter(2)));
        let answer = fleet.complete(&request).await;
        assert_eq!(answer.aborted, cuts == 9);
        assert_eq!(answer.text_of(0) == expected(&request), cuts == 8);
    }
    assert_eq!(unresumed(&fleet, "too_often").await, 1.0);
    fleet.assert_clean().await;
}

#[tokio::test]
async fn a_broken_stream_leaves_its_room_to_its_continuation() {
    let args = ["--resume-streams", "--max-decode-sequences=1", "--queue-timeout-secs=0.2"];
    let fleet = Fleet::of(1, READ, &args, |_| ()).await;
    fleet.decodes[0].inject(Fault::CutAfter(2));
    fleet.assert_completes(json!({"stream": true})).await;
    fleet.assert_clean().await;
}

#[tokio::test]
async fn a_continuation_is_never_appended_as_a_returning_turn() {
    let fleet = Fleet::of(1, READ, RESUME, |_| ()).await;
    let request = stream(COMPLETIONS, json!({"prompt": vec![12_345; 4000]}));
    fleet.decodes[0].inject(Fault::CutAfter(2));
    assert_eq!(fleet.complete(&request).await.text(), expected(&request));
    assert_eq!(fleet.total(r#"placements_total{shape="pair""#).await, 2.0);
}

#[tokio::test]
async fn what_would_not_stay_exact_fails_as_it_does_without_the_setting() {
    let image = json!([{"content": [{"type": "image_url", "image_url": {"url": "data:,"}}]}]);
    for (minor, path, more, reason) in [
        (35, COMPLETIONS, json!({"presence_penalty": 1}), "sampling"),
        (35, CHAT, json!({"messages": image}), "prompt"),
        (35, "/v1/messages", json!({}), "route"),
        (26, CHAT, json!({}), "version"),
    ] {
        let fleet = Fleet::of(1, READ, RESUME, |spec| spec.minor = minor).await;
        fleet.decodes[0].inject(Fault::CutAfter(2));
        let answer = fleet.post(path, &stream(path, more)).await;
        assert!(answer.aborted && answer.chunks().last().unwrap()["error"].is_object(), "{reason}");
        assert_eq!(unresumed(&fleet, reason).await, 1.0, "{reason}");
    }
}

#[tokio::test]
async fn a_prefill_that_serves_alone_is_resumed_too() {
    let fleet = Fleet::of(1, READ, RESUME, |_| ()).await;
    // A continuation with one token to go needs no decode.
    for path in [COMPLETIONS, CHAT] {
        let request = stream(path, json!({}));
        let whole = chunks(&fleet.post(path, &request).await);
        fleet.decodes[0].inject(Fault::CutAfter(11));
        fleet.prefills[0].inject(Fault::Stall(Duration::ZERO));
        fleet.prefills[0].inject(Fault::CutAfter(1));
        assert_eq!(chunks(&fleet.post(path, &request).await), whole);
    }
    assert_eq!(resumed(&fleet, "failure").await, 4.0);
}

/// A stream that takes a few seconds, and the index of the decode that it has begun on.
async fn slow_stream(fleet: &Fleet, request: &Value) -> (tokio::task::JoinHandle<Answer>, usize) {
    let reply = fleet.request(COMPLETIONS, request).send().await.unwrap();
    let decode = fleet.decodes.iter().position(|x| x.running() > 0).unwrap();
    (tokio::spawn(Answer::read(reply)), decode)
}

async fn slow_fleet(read: bool, decodes: usize) -> Fleet {
    let slow = Spec { step: Duration::from_millis(10), ..decode(read) };
    Fleet::start(RESUME, [vec![prefill(read)], vec![slow; decodes]].concat()).await
}

async fn drain_now(fleet: &Fleet, engine: &Engine) {
    let (drained, output) =
        fleet.cli(&["drain", "--now", "--force", &engine.address.to_string()]).await;
    assert!(drained, "{output}");
}

#[tokio::test]
async fn a_stream_outlives_a_decode_that_dies_or_hangs() {
    for (read, cause) in [(READ, "failure"), (WRITE, "failure"), (READ, "stall")] {
        let mut fleet = slow_fleet(read, 2).await;
        let request = stream(COMPLETIONS, json!({"max_tokens": 100}));
        let (answer, decode) = slow_stream(&fleet, &request).await;
        match cause {
            "stall" => fleet.decodes[decode].set_stopped(true),
            _ => fleet.decodes[decode].kill().await,
        }
        let answer = answer.await.unwrap();
        assert_eq!(answer.text(), expected(&request));
        assert_eq!(chunks(&answer).len(), 101);
        assert_eq!(resumed(&fleet, cause).await, 1.0);
    }
}

#[tokio::test]
async fn drain_now_moves_what_it_can_and_blames_nobody() {
    for (more, moved) in [(json!({}), 1.0), (json!({"presence_penalty": 1}), 0.0)] {
        let fleet = slow_fleet(READ, 2).await;
        let request = stream(COMPLETIONS, merged(json!({"max_tokens": 300}), more));
        let (answer, decode) = slow_stream(&fleet, &request).await;
        drain_now(&fleet, &fleet.decodes[decode]).await;
        assert_eq!(answer.await.unwrap().text(), expected(&request));
        assert_eq!(fleet.decodes[decode].generated() < 300, moved == 1.0);
        assert_eq!(resumed(&fleet, "drain").await, moved);
        assert_eq!(fleet.total("unresumed_streams").await + fleet.total("retries").await, 0.0);
        fleet.assert_clean().await;
    }
}

#[tokio::test]
async fn a_stream_that_finds_no_other_place_finishes_where_it_is() {
    for decodes in [1, 2] {
        let fleet = slow_fleet(READ, decodes).await;
        let request = stream(COMPLETIONS, json!({"max_tokens": 300}));
        let (answer, decode) = slow_stream(&fleet, &request).await;
        fleet.prefills[0].inject(Fault::Status(400));
        drain_now(&fleet, &fleet.decodes[decode]).await;
        assert_eq!(answer.await.unwrap().text(), expected(&request));
        assert_eq!(fleet.decodes[decode].generated(), 300);
        fleet.assert_clean().await;
    }
}

#[tokio::test]
async fn without_the_setting_no_ids_are_asked_for_and_no_stream_can_be_moved() {
    let fleet = Fleet::of(2, READ, &[], |_| ()).await;
    fleet.assert_completes(json!({"stream": true})).await;
    let mut legs = fleet.engines().flat_map(Engine::legs);
    assert!(legs.all(|leg| leg.body["return_token_ids"].is_null()));
    let (drained, output) =
        fleet.cli(&["drain", "--now", &fleet.decodes[0].address.to_string()]).await;
    assert!(!drained && output.contains("--resume-streams"), "{output}");
}
