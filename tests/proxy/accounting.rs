//! Every request that reaches an engine counts as load, for as long as the engine works on it.

use serde_json::{Value, json};

use crate::sim::Spec;
use crate::support::*;

async fn rank_total(fleet: &Fleet, gauge: &str, role: &str) -> f64 {
    fleet.total(&format!("rank_{gauge}{{role=\"{role}\"")).await
}

#[tokio::test]
async fn a_batch_whose_client_reads_nothing_holds_up_nobody_else() {
    // Twelve of its prompts fill the decode.
    let fleet = Fleet::of(1, READ, &[], |spec| spec.kv_tokens = 250_000).await;
    let prompts: Vec<_> = (0..60).map(|_| fresh_prompt().repeat(1500)).collect();
    let batch = json!({"prompt": prompts, "max_tokens": 2000, "stream": true});
    let _unread = fleet.request("/v1/completions", &batch).send().await.unwrap();
    fleet.assert_completes(json!({"prompt": fresh_prompt().repeat(6000)})).await;
    eventually("prefill is idle", async || {
        fleet.prefills[0].legs().len() == 61 && rank_total(&fleet, "tokens", "prefill").await == 0.0
    })
    .await;
}

#[tokio::test]
async fn a_prompt_that_prefill_serves_alone_counts_there_and_nowhere_else() {
    let fleet = Fleet::pair(READ).await;
    fleet.prefills[0].set_scheduling(false);
    let _client =
        fleet.begin(&completion(json!({"prompt": vec![7; 100_000], "prompt_logprobs": 0})));
    eventually("prefill has it", async || fleet.prefills[0].waiting() == 1).await;
    assert_eq!(rank_total(&fleet, "tokens", "prefill").await, 100_000.0);
    assert_eq!(rank_total(&fleet, "requests", "decode").await, 0.0);
}

#[tokio::test]
async fn a_continued_response_counts_on_its_decode_and_is_logged_there() {
    let fleet = Fleet::of(1, READ, &["--access-log"], |_| ()).await;
    let first = fleet.post("/v1/responses", &json!({"input": "a"})).await.json();
    fleet.decodes[0].set_scheduling(false);
    let next = json!({"input": "b", "previous_response_id": first["id"]});
    let answer = tokio::spawn(Answer::to(
        fleet.request("/v1/responses", &next).header("x-request-id", "next"),
    ));
    eventually("decode has it", async || fleet.decodes[0].waiting() == 1).await;
    let drain = format!("/workers/{}/drain?force=true", fleet.decodes[0].address);
    assert_eq!(fleet.post(&drain, &json!({})).await.json()["ranks"][0]["requests"], 1);
    fleet.decodes[0].set_scheduling(true);
    assert_eq!(answer.await.unwrap().status, 200);
    let line = fleet.logged("\"next\"").await;
    assert_eq!(line["prefill"], Value::Null);
    assert_eq!(line["decode"], format!("{}/0", fleet.decodes[0].address));
    fleet.assert_clean().await;
}

#[tokio::test]
async fn what_prefill_serves_alone_needs_no_decode() {
    let fleet = Fleet::start(&["--pair-wait-secs=0"], [Spec { minor: 30, ..prefill(READ) }]).await;
    fleet.assert_completes(json!({"max_tokens": 1})).await;
    fleet.assert_completes(json!({"prompt_logprobs": 0})).await;
    let message = json!({"messages": [{"role": "user", "content": "a"}], "max_tokens": 4});
    assert_eq!(fleet.post("/v1/messages", &message).await.status, 200);
    assert_eq!(fleet.complete(&completion(json!({}))).await.status, 503);
}
