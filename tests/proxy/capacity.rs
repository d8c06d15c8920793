//! What the proxy makes of the KV capacity that a rank reports.

use serde_json::json;

use crate::support::*;

/// How many of sixteen prompts of 8,000 tokens reach a decode that finishes none.
async fn admitted(minor: u32, dp: u32, kv_tokens: u64, context_parallel: u64) -> u64 {
    let decode = crate::sim::Spec { minor, dp, kv_tokens, context_parallel, ..decode(READ) };
    let prefill = crate::sim::Spec { minor, ..prefill(READ) };
    let fleet = Fleet::start(&["--policy=round_robin"], [prefill, decode]).await;
    fleet.decodes[0].set_scheduling(false);
    let _clients: Vec<_> =
        (0..16).map(|id| fleet.begin(&completion(json!({"prompt": vec![id; 8000]})))).collect();
    eventually("each runs or waits", async || {
        fleet.decodes[0].waiting() + fleet.total("queued_requests").await as u64 == 16
    })
    .await;
    fleet.decodes[0].waiting()
}

#[tokio::test]
async fn a_rank_is_filled_to_the_capacity_that_it_states() {
    assert_eq!(admitted(35, 1, 256_000, 8).await, 16);
    assert_eq!(admitted(35, 1, 32_000, 1).await, 3);
    assert_eq!(admitted(35, 2, 32_000, 1).await, 6);
}

#[tokio::test]
async fn a_capacity_that_is_not_stated_holds_nothing_back() {
    assert_eq!(admitted(23, 1, 256_000, 8).await, 16);
}

#[tokio::test]
async fn a_conversation_that_the_index_has_forgotten_goes_back_to_its_prefill() {
    // Each prefill's index holds about one conversation.
    let small = |spec: &mut crate::sim::Spec| spec.kv_tokens = 3000;
    let fleet = Fleet::of(3, READ, &[], small).await;
    let mut conversations: Vec<_> = (0..10).map(|_| fresh_prompt().repeat(200)).collect();
    for _ in 0..3 {
        for conversation in &mut conversations {
            *conversation += &fresh_prompt().repeat(10);
            fleet.assert_completes(json!({"prompt": conversation})).await;
        }
    }
    for conversation in &conversations {
        let is_turn = |leg: &crate::sim::ReceivedRequest| {
            conversation.starts_with(leg.body["prompt"].as_str().unwrap())
        };
        assert_eq!(fleet.prefills.iter().filter(|x| x.legs().iter().any(is_turn)).count(), 1);
    }
}
