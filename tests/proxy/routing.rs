//! The policies, as the engines see them.

mod agents;
mod appends;
mod media;
mod policies;

use futures_util::future::join_all;
use serde_json::{Value, json};

use crate::support::*;

/// For tests of which prefill a turn gets.
const ONLY_PAIRS: [&str; 2] = ["--append-on-decode", "never"];

fn legs_per_prefill(fleet: &Fleet) -> Vec<usize> {
    let mut counts: Vec<_> = fleet.prefills.iter().map(|engine| engine.legs().len()).collect();
    counts.sort_unstable();
    counts
}

#[tokio::test]
async fn a_conversation_stays_where_its_prefix_is() {
    let fleet = Fleet::of(3, READ, &ONLY_PAIRS, |_| ()).await;
    let mut messages = Vec::new();
    for _ in 0..12 {
        messages.push(json!({"role": "user", "content": fresh_prompt().repeat(20)}));
        assert_eq!(
            fleet.post("/v1/chat/completions", &json!({"messages": messages})).await.status,
            200
        );
    }
    assert_eq!(legs_per_prefill(&fleet), [0, 0, 12]);
    assert!(
        fleet.total("expected_prefix_hit_tokens").await > 0.7 * fleet.total("prompt_tokens").await
    );
}

#[tokio::test]
async fn a_prefix_that_everyone_shares_makes_no_hot_spot() {
    let fleet = Fleet::of(3, READ, &[], |_| ()).await;
    fleet.prefills.iter().for_each(|engine| engine.set_scheduling(false));
    // Few and short, as prefills that are held for 10 s are taken to have hung.
    let request =
        || completion(json!({"prompt": "shared ".repeat(1000) + &fresh_prompt().repeat(8)}));
    let answers: Vec<_> = (0..60).map(|_| fleet.begin(&request())).collect();
    eventually("all are placed", async || legs_per_prefill(&fleet).iter().sum::<usize>() == 60)
        .await;
    assert!(legs_per_prefill(&fleet)[0] > 12, "{:?}", legs_per_prefill(&fleet));
    fleet.prefills.iter().for_each(|engine| engine.set_scheduling(true));
    assert!(join_all(answers).await.into_iter().all(|answer| answer.unwrap().status == 200));
}

/// Sends a request, and returns the number of the prefill that got it.
async fn prefill_of(fleet: &Fleet, path: &str, body: &Value) -> usize {
    let legs = || fleet.prefills.iter().map(|engine| engine.legs().len());
    let before: Vec<_> = legs().collect();
    fleet.post(path, body).await.text();
    legs().zip(before).position(|(now, before)| now > before).unwrap()
}

#[tokio::test]
async fn rejected_prompts_do_not_evict_conversations() {
    let fleet = Fleet::of(3, READ, &[], |spec| spec.max_model_len = 8192).await;
    let turn = |prompt: &str| completion(json!({"prompt": prompt}));
    let mut conversations = Vec::new();
    for _ in 0..40 {
        // Too short to be filed under a home, so only the index can bring it back.
        let prompt = fresh_prompt().repeat(1000)[..1500].to_owned();
        let home = prefill_of(&fleet, "/v1/completions", &turn(&prompt)).await;
        conversations.push((prompt, home));
    }
    for _ in 0..4 {
        let too_long = fresh_prompt() + &"word ".repeat(440_000);
        assert_eq!(fleet.complete(&turn(&too_long)).await.status, 400);
    }
    for (prompt, home) in conversations.into_iter().rev() {
        assert_eq!(prefill_of(&fleet, "/v1/completions", &turn(&(prompt + " more"))).await, home);
    }
}

#[tokio::test]
async fn a_session_sticks_on_the_role_that_hashes() {
    let fleet = Fleet::of(
        3,
        READ,
        &["--prefill-policy=consistent_hash", "--decode-policy=round_robin"],
        |_| (),
    )
    .await;
    for _ in 0..6 {
        Answer::to(
            fleet.request("/v1/completions", &completion(json!({}))).header("x-session-id", "s1"),
        )
        .await;
        fleet.assert_completes(json!({"user": "s1"})).await;
    }
    assert_eq!(legs_per_prefill(&fleet), [0, 0, 12]);
    assert!(fleet.decodes.iter().all(|engine| engine.legs().len() == 4));
}

#[tokio::test]
async fn requests_wait_before_prefill_and_a_full_queue_is_a_429() {
    let fleet =
        Fleet::of(1, READ, &["--max-decode-sequences=1", "--max-queued-requests=2"], |_| ()).await;
    fleet.decodes[0].set_scheduling(false);
    let answers: Vec<_> = (0..3).map(|_| fleet.begin(&completion(json!({})))).collect();
    eventually("two wait", async || {
        fleet.metric("queued_requests").await == Some(2.0) && fleet.decodes[0].waiting() == 1
    })
    .await;
    let refused = fleet.complete(&completion(json!({}))).await;
    assert!(refused.status == 429 && refused.message().contains("max_queued_requests"));
    assert_eq!(
        (refused.headers["retry-after"].as_bytes(), fleet.prefills[0].legs().len()),
        (&b"1"[..], 1)
    );
    fleet.decodes[0].set_scheduling(true);
    assert!(join_all(answers).await.into_iter().all(|answer| answer.unwrap().status == 200));
    fleet.assert_clean().await;
}
