//! Clients that leave, at each stage and on each class of version.

use std::time::Duration;

use futures_util::future::join_all;
use serde_json::json;

use crate::sim::Fault;
use crate::support::*;

const CLASSES: [u32; 8] = [19, 21, 23, 25, 27, 30, 33, 35];

async fn leave_while_waiting(read: bool, minor: u32, stream: bool, at_prefill: bool) {
    let fleet = Fleet::of(1, read, &[], |spec| (spec.minor, spec.tp) = (minor, 2)).await;
    let engine = if at_prefill { &fleet.prefills[0] } else { &fleet.decodes[0] };
    engine.set_scheduling(false);
    let client = fleet.begin(&completion(json!({"stream": stream})));
    eventually("the leg waits", async || engine.waiting() == 1).await;
    client.abort();
    eventually("the client has left", async || {
        fleet.metric("requests_in_flight").await == Some(0.0)
    })
    .await;
    let clean_abort = minor >= if read { 31 } else { 35 };
    if clean_abort && !at_prefill {
        eventually("the leg is closed", async || engine.waiting() == 0).await;
    }
    engine.set_scheduling(true);
    // Before 0.23, READ never frees a block, even after a success.
    if read && minor <= 22 { fleet.assert_idle().await } else { fleet.assert_clean().await }
}

#[tokio::test]
async fn leaving_before_the_first_token_frees_both_sides() {
    for (read, minor) in MODES.into_iter().flat_map(|read| CLASSES.map(|minor| (read, minor))) {
        let stages = [(false, false), (false, true), (true, false), (true, true)];
        join_all(
            stages.map(|(stream, at_prefill)| leave_while_waiting(read, minor, stream, at_prefill)),
        )
        .await;
    }
}

#[tokio::test]
async fn leaving_stops_a_long_generation() {
    for (read, minor, stream) in
        [(READ, 35, false), (WRITE, 35, false), (READ, 25, true), (WRITE, 25, true)]
    {
        let fleet = Fleet::of(1, read, &[], |spec| {
            (spec.minor, spec.step) = (minor, Duration::from_millis(5))
        })
        .await;
        let client = fleet.begin(&completion(json!({"stream": stream, "max_tokens": 100_000})));
        eventually("it generates", async || fleet.decodes[0].generated() > 2).await;
        client.abort();
        fleet.assert_clean().await;
    }
}

#[tokio::test]
async fn each_version_is_released_in_its_own_way() {
    for (reported, method) in
        [("0.23.0", "release"), ("0.35.0", "release"), ("0.1.dev0", "discarded_decode")]
    {
        let fleet = Fleet::of(1, READ, &[], |spec| {
            (spec.minor, spec.reported_version) =
                (if reported == "0.23.0" { 23 } else { 35 }, Some(reported.into()));
        })
        .await;
        fleet.prefills[0].set_scheduling(false);
        let client = fleet.begin(&completion(json!({"max_tokens": 500})));
        eventually("prefill has it", async || fleet.prefills[0].waiting() == 1).await;
        client.abort();
        eventually("the client has left", async || {
            fleet.metric("requests_in_flight").await == Some(0.0)
        })
        .await;
        fleet.prefills[0].set_scheduling(true);
        fleet.assert_clean().await;
        assert_eq!(
            fleet.metric(&format!("releases_total{{method=\"{method}\"}}")).await,
            Some(1.0)
        );
        assert_eq!(fleet.decodes[0].generated(), u64::from(method == "discarded_decode"));
    }
}

#[tokio::test]
async fn a_failed_write_prefill_frees_decode_where_the_version_allows() {
    for (minor, leaked) in [(32, 1), (33, 0), (35, 0)] {
        let fleet =
            Fleet::of(1, WRITE, &["--write-order=at_once"], |spec| spec.minor = minor).await;
        fleet.prefills[0].inject(Fault::Status(400));
        assert_eq!(fleet.complete(&completion(json!({"stream": true}))).await.status, 400);
        fleet.assert_idle().await;
        assert_eq!(fleet.decodes[0].pinned(), leaked, "0.{minor}");
    }
}

#[tokio::test]
async fn a_decode_that_a_rejection_would_crash_is_never_sent_one() {
    let fleet = Fleet::of(1, READ, &[], |spec| (spec.minor, spec.max_model_len) = (24, 100)).await;
    for invalid in [json!({"max_tokens": 99}), json!({"max_tokens": 0}), json!({"min_tokens": 5})] {
        assert_eq!(fleet.complete(&completion(invalid)).await.status, 400);
    }
    assert!(fleet.decodes[0].legs().is_empty());
    fleet.assert_clean().await;
}
