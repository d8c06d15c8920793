//! Requests that prefill's leg would pass and decode's would not, on versions that die of that.

use std::time::Duration;

use serde_json::{Value, json};

use crate::sim::{Fault, Spec};
use crate::support::*;

async fn old_pair(read: bool, minor: u32, edit_decode: impl Fn(&mut Spec)) -> Fleet {
    Fleet::of(1, read, &[], |spec| {
        spec.minor = minor;
        spec.max_model_len = 1024;
        if !spec.prefill {
            edit_decode(spec);
        }
    })
    .await
}

async fn chat(fleet: &Fleet, more: Value) -> Answer {
    let messages = json!([{"role": "user", "content": fresh_prompt().repeat(5)}]);
    fleet.post("/v1/chat/completions", &merged(json!({"messages": messages}), more)).await
}

#[tokio::test]
async fn what_only_decode_would_reject_gets_a_400_and_kills_nothing() {
    for (read, minor) in [(READ, 24), (WRITE, 24), (WRITE, 27), (READ, 29)] {
        let fleet = old_pair(read, minor, |_| ()).await;
        for wrong in [
            json!({"min_tokens": 1000}),
            json!({"min_tokens": 1000, "stream": true}),
            json!({"truncate_prompt_tokens": 1000, "max_tokens": 100}),
            json!({"stop": 7}),
            json!({"stream_options": {"include_usage": true}}),
            json!({"stop_token_ids": [999_999], "min_tokens": 1}),
        ] {
            // As when prefill is between two chunks of the prompt.
            fleet.prefills[0].inject(Fault::Stall(Duration::from_millis(50)));
            let answer = chat(&fleet, wrong.clone()).await;
            assert_eq!(answer.status, 400, "0.{minor} {wrong}: {answer:?}");
        }
        assert_eq!(fleet.complete(&json!({"prompt": "a", "min_tokens": 17})).await.status, 400);
        fleet.assert_clean().await;
    }
}

#[tokio::test]
async fn what_this_decode_alone_would_reject_is_served_by_prefill() {
    let fleet = old_pair(READ, 24, |decode| {
        decode.max_new_tokens = 8;
        decode.speculates = true;
    })
    .await;
    for more in [
        json!({"min_tokens": 10, "max_tokens": 10}),
        json!({"min_p": 0.1}),
        json!({"logit_bias": {"7": 1}}),
    ] {
        fleet.assert_completes(more).await;
    }
    assert_eq!(fleet.decodes[0].generated(), 0);
    fleet.assert_clean().await;
}

#[tokio::test]
async fn sound_uses_of_the_same_fields_keep_their_pair() {
    let fleet = old_pair(READ, 24, |_| ()).await;
    let sound = json!({"min_tokens": 4, "ignore_eos": true, "stop": ["x"], "stop_token_ids": [2],
        "min_p": 0.1, "truncate_prompt_tokens": 900, "stream": true,
        "stream_options": {"include_usage": true}});
    fleet.assert_completes(sound).await;
    assert_eq!(fleet.decodes[0].generated(), 4);
}

#[tokio::test]
async fn a_prompt_of_one_token_never_hangs_a_write_decode() {
    for (minor, status) in [(21, 400), (24, 400), (29, 200), (32, 200)] {
        let fleet = old_pair(WRITE, minor, |_| ()).await;
        for prompt in [json!("a"), json!([5]), json!([[5]])] {
            let answer = fleet.complete(&completion(json!({"prompt": prompt}))).await;
            assert_eq!(answer.status, status, "0.{minor}: {answer:?}");
        }
        fleet.assert_completes(json!({"prompt": [5, 6]})).await;
        fleet.assert_clean().await;
    }
}
