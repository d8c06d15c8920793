//! Finding the request that was slow or failed, and what happened to the fleet meanwhile.

use serde_json::{Value, json};

use crate::support::*;

async fn listed(fleet: &Fleet, query: &str, list: &str) -> Vec<Value> {
    let lists = fleet.get(&format!("/requests?{query}")).await.json();
    lists[list]["requests"].as_array().unwrap().clone()
}

#[tokio::test]
async fn a_request_is_found_while_it_waits_and_afterwards_but_not_its_prompt() {
    let fleet = Fleet::pair(READ).await;
    fleet.assert_completes(json!({"user": "another"})).await;
    fleet.prefills[0].set_scheduling(false);
    let request = completion(json!({"prompt": "a secret", "user": "waiter", "stream": true}));
    let answer = fleet.begin(&request);
    eventually("prefill has it", async || fleet.prefills[0].waiting() == 1).await;
    let running = listed(&fleet, "user=waiter", "running").await.remove(0);
    assert_eq!(running["prefill"], format!("{}/0", fleet.prefills[0].address));
    assert_eq!(running["first_token_ms"], Value::Null);

    fleet.prefills[0].set_scheduling(true);
    let id = answer.await.unwrap().chunks()[0]["id"].as_str().unwrap().to_owned();
    eventually("it has ended", async || listed(&fleet, "", "running").await.is_empty()).await;
    let [ended] = &listed(&fleet, &format!("text={id}"), "slowest").await[..] else { panic!() };
    assert_eq!((&ended["user"], &ended["attempts"]), (&json!("waiter"), &json!(1)));
    assert!(ended["first_token_ms"].as_f64() >= running["total_ms"].as_f64(), "{ended}");
    assert!(ended["longest_gap_ms"].is_number() && ended["reason"].is_string(), "{ended}");
    assert!(!fleet.get("/requests").await.body.contains("secret"));

    let arrived = ended["arrived"].as_f64().unwrap();
    for (at, found) in [(arrived + 60.0, 2), (arrived - 600.0, 0)] {
        assert_eq!(listed(&fleet, &format!("at={at}"), "slowest").await.len(), found);
    }
    let (succeeded, text) = fleet.cli(&["requests", "--user", "waiter"]).await;
    assert!(succeeded && text.contains("Slowest: 1 of 1") && !text.contains("another"), "{text}");
}

#[tokio::test]
async fn a_failure_is_listed_with_its_cause_and_the_timeline_has_the_death() {
    let mut fleet = Fleet::of(1, READ, &["--pair-wait-secs=0"], |_| ()).await;
    fleet.decodes[0].kill().await;
    fleet.reaches(&fleet.decodes[0], "down").await;
    let answer = fleet.complete(&completion(json!({"user": "a\u{1b}[31m\nb"}))).await;
    assert_eq!(answer.status, 503);
    let death = format!("decode {} is down", fleet.decodes[0].address);
    eventually("the timeline has both", async || {
        let timeline = fleet.get("/timeline").await;
        timeline.body.contains(&death) && timeline.json()["last_minute"]["failed"] == 1
    })
    .await;
    let (_, text) = fleet.cli(&["requests"]).await;
    assert!(text.contains("503: No usable pair") && !text.contains('\u{1b}'), "{text}");
}
