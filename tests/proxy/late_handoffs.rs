//! No text from blocks that may have been freed, and no healthy generation failed for want of proof.

use std::time::Duration;

use futures_util::future::join_all;
use serde_json::json;

use crate::sim::{Engine, Fault, Spec};
use crate::support::*;

const STEP: Duration = Duration::from_millis(100);

async fn pair(read: bool, defer_secs: u64, edit: impl Fn(&mut Spec)) -> Fleet {
    let flags = [&format!("--defer-timeout-secs={defer_secs}"), "--max-attempts=1"];
    Fleet::of(1, read, &flags, |spec| {
        spec.defer_timeout = Duration::from_secs(defer_secs);
        spec.step = STEP;
        edit(spec);
    })
    .await
}

/// How many requests an engine was sent with a transfer, and how many without.
fn paired_and_alone(engine: &Engine) -> (usize, usize) {
    let mut legs = engine.legs();
    // The rest ask a rank with no counts whether it works.
    legs.retain(|leg| leg.body["prompt"] != "Are you there?");
    let alone = legs.iter().filter(|leg| leg.body["kv_transfer_params"].is_null()).count();
    (legs.len() - alone, alone)
}

#[tokio::test]
async fn a_leg_that_newer_ones_overtake_gives_no_wrong_text() {
    let late = Duration::from_secs(7);
    let overtaken = async |(minor, fault)| {
        let fleet = pair(READ, 6, |spec| spec.minor = minor).await;
        fleet.decodes[0].inject(fault);
        let older = completion(json!({}));
        let answer = fleet.begin(&older);
        eventually("decode has the older leg", async || fleet.decodes[0].running() == 1).await;
        fleet.assert_completes(json!({"max_tokens": 70})).await;
        assert_eq!(answer.await.unwrap().text(), expected(&older));
        fleet.assert_idle().await;
    };
    let cases = [(35, Fault::Stall(late)), (25, Fault::Stall(late)), (35, Fault::Tokenize(late))];
    join_all(cases.map(overtaken)).await;
}

#[tokio::test]
async fn a_hand_off_that_aged_while_the_proxy_was_paused_is_not_used() {
    let paused = async |(minor, stream, in_prefill)| {
        let fleet = pair(READ, 2, |spec| spec.minor = minor).await;
        let engine = if in_prefill { &fleet.prefills[0] } else { &fleet.decodes[0] };
        engine.set_scheduling(false);
        let request = completion(json!({"stream": stream}));
        let answer = fleet.begin(&request);
        eventually("the leg waits", async || engine.waiting() == 1).await;
        fleet.signal("STOP");
        fleet.prefills[0].set_scheduling(true);
        eventually("the blocks are freed", async || fleet.prefills[0].expired() == 1).await;
        fleet.decodes[0].set_scheduling(true);
        eventually("decode is done", async || fleet.decodes[0].running() == 0).await;
        fleet.signal("CONT");
        assert_eq!(answer.await.unwrap().text(), expected(&request));
        assert_eq!(fleet.metric(r#"retries_total{cause="late_handoff"}"#).await, Some(1.0));
        fleet.assert_idle().await;
    };
    let stages = |minor| {
        [(minor, false, true), (minor, true, true), (minor, false, false), (minor, true, false)]
    };
    join_all([25, 35].into_iter().flat_map(stages).map(paused)).await;
}

#[tokio::test]
async fn a_prefill_that_outlasts_the_defer_timeout_is_not_late() {
    let fleet = pair(READ, 3, |_| ()).await;
    fleet.prefills[0].inject(Fault::Stall(Duration::from_secs(4)));
    fleet.assert_completes(json!({})).await;
    assert_eq!(paired_and_alone(&fleet.prefills[0]), (1, 0));
}

#[tokio::test]
async fn a_long_generation_is_served_whether_or_not_it_can_be_proved() {
    // The last two columns: requests that prefill and decode serve alone.
    let cases = [
        (READ, 35, 0, true, 0, 0),
        (READ, 35, 3, true, 0, 1),
        (READ, 35, 0, false, 0, 1),
        (READ, 31, 3, true, 1, 0),
        (WRITE, 35, 3, true, 0, 0),
        (WRITE, 30, 0, true, 0, 0),
        (WRITE, 30, 3, true, 1, 0),
        (WRITE, 25, 3, true, 0, 0),
    ];
    let serve = async |case @ (read, minor, others, keeps_stats, on_prefill, on_decode)| {
        let fleet = pair(read, 7, |spec| {
            spec.minor = minor;
            spec.keeps_stats = keeps_stats;
        })
        .await;
        fleet.decodes[0].defer_for_others(others);
        fleet.assert_completes(json!({"max_tokens": 75})).await;
        assert_eq!(paired_and_alone(&fleet.prefills[0]), (1, on_prefill), "{case:?}");
        assert_eq!(paired_and_alone(&fleet.decodes[0]), (1, on_decode), "{case:?}");
        fleet.assert_idle().await;
    };
    join_all(cases.map(serve)).await;
}

#[tokio::test]
async fn a_write_decode_that_never_starts_is_not_waited_for() {
    let fleet = pair(WRITE, 2, |_| ()).await;
    fleet.decodes[0].set_scheduling(false);
    fleet.assert_completes(json!({})).await;
    assert_eq!(paired_and_alone(&fleet.prefills[0]), (1, 1));
}
