//! Comments on a silent stream: the engines', and the proxy's own.

use std::time::Duration;

use serde_json::json;

use crate::sim::Fault;
use crate::support::*;

const COMMENT: &str = ": keep-alive\n\n";

/// A pair in which either the engines or the proxy send comments.
async fn commenting(by_engines: bool, flags: &[&str]) -> Fleet {
    let own = ["--sse-keep-alive-secs", if by_engines { "0" } else { "0.05" }];
    let keep_alive = by_engines.then_some(Duration::from_millis(50));
    Fleet::of(1, READ, &[&own, flags].concat(), |spec| spec.keep_alive = keep_alive).await
}

#[tokio::test]
async fn comments_come_before_the_first_token_and_leave_a_retry_possible() {
    for (by_engines, n) in [(true, 1), (true, 2), (false, 1), (false, 2)] {
        let fleet = commenting(by_engines, &[]).await;
        fleet.decodes[0].set_scheduling(false);
        fleet.decodes[0].inject(Fault::ErrorEvent);
        let request = completion(json!({"stream": true, "n": n}));
        let mut reply = fleet.request("/v1/completions", &request).send().await.unwrap();
        assert_eq!(reply.headers()["content-type"], "text/event-stream; charset=utf-8");
        assert!(reply.chunk().await.unwrap().unwrap().starts_with(COMMENT.as_bytes()));
        assert_eq!(fleet.metric("time_to_first_token_seconds_count").await, Some(0.0));
        fleet.decodes[0].set_scheduling(true);
        assert_eq!(Answer::read(reply).await.text(), expected(&request));
        fleet.assert_clean().await;
    }
}

#[tokio::test]
async fn comments_reach_the_client_but_are_no_sign_of_life() {
    for (by_engines, n) in [(true, 1), (true, 2), (false, 1), (false, 2)] {
        let fleet = commenting(by_engines, &["--stream-idle-timeout-secs=1"]).await;
        fleet.decodes[0].inject(Fault::SilentAfter(1));
        let answer = fleet.complete(&completion(json!({"stream": true, "n": n}))).await;
        assert!(answer.aborted && answer.body.contains("stream_idle_timeout_secs"), "{answer:?}");
        assert!(answer.body.contains(&format!("}}\n\n{COMMENT}")), "{answer:?}");
    }
}

#[tokio::test]
async fn a_failure_after_a_comment_is_an_error_event_and_an_abort() {
    let fleet = commenting(true, &["--first-token-timeout-secs=1", "--max-attempts=1"]).await;
    fleet.decodes[0].set_scheduling(false);
    let answer = fleet.complete(&completion(json!({"stream": true}))).await;
    assert!(answer.aborted && answer.body.starts_with(COMMENT), "{answer:?}");
    assert_eq!(answer.chunks()[0]["error"]["code"], 504);
}

#[tokio::test]
async fn the_proxy_adds_no_comment_unless_asked() {
    let fleet = Fleet::pair(READ).await;
    fleet.decodes[0].inject(Fault::Stall(Duration::from_millis(300)));
    let answer = fleet.complete(&completion(json!({"stream": true, "n": 2}))).await;
    assert!(answer.body.lines().all(|line| line.is_empty() || line.starts_with("data: ")));
}
