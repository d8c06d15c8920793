//! What a client sees of a stream.

use std::time::Duration;

use serde_json::json;

use crate::sim::Fault;
use crate::support::*;

#[tokio::test]
async fn events_are_relayed_as_they_come() {
    let fleet = Fleet::pair(READ).await;
    fleet.decodes[0].inject(Fault::SilentAfter(1));
    let mut reply = fleet
        .request("/v1/completions", &completion(json!({"stream": true})))
        .send()
        .await
        .unwrap();
    assert_eq!(reply.headers()["content-type"], "text/event-stream; charset=utf-8");
    let first = reply.chunk().await.unwrap().unwrap();
    assert!(
        first.starts_with(b"data: {")
            && first.ends_with(b"}\n\n")
            && !String::from_utf8_lossy(&first).contains("127.")
    );
}

#[tokio::test]
async fn a_write_stream_does_not_wait_for_prefills_reply() {
    let fleet = Fleet::pair(WRITE).await;
    fleet.prefills[0].inject(Fault::LateReply(2 * PATIENCE));
    fleet.decodes[0].inject(Fault::SilentAfter(1));
    let mut reply = fleet
        .request("/v1/completions", &completion(json!({"stream": true})))
        .send()
        .await
        .unwrap();
    assert!(reply.chunk().await.unwrap().is_some());
}

#[tokio::test]
async fn a_failure_after_the_first_byte_is_an_error_event_and_an_abort() {
    let fleet = Fleet::of(1, READ, &["--stream-idle-timeout-secs=1"], |spec| {
        spec.step = Duration::from_millis(5)
    })
    .await;
    for (fault, n) in [
        (Fault::CutAfter(2), 1),
        (Fault::EndAfter(2), 1),
        (Fault::SilentAfter(2), 1),
        (Fault::AbortAfter(2), 1),
        (Fault::CutAfter(2), 3),
        (Fault::AbortAfter(2), 3),
    ] {
        fleet.decodes[0].inject(fault);
        let answer = fleet.complete(&completion(json!({"stream": true, "n": n}))).await;
        assert!(
            answer.status == 200 && answer.aborted && !answer.body.contains("[DONE]"),
            "{answer:?}"
        );
        assert!(answer.chunks().last().unwrap()["error"]["message"].is_string(), "{answer:?}");
    }
    assert_eq!(fleet.total("retries_total").await, 0.0);
    fleet.assert_clean().await;
}

#[tokio::test]
async fn the_request_deadline_breaks_a_stream_loudly() {
    let fleet = Fleet::of(1, READ, &["--request-timeout-secs=2"], |_| ()).await;
    fleet.assert_completes(json!({"stream": true})).await;
    fleet.decodes[0].inject(Fault::SilentAfter(1));
    let answer = fleet.complete(&completion(json!({"stream": true}))).await;
    assert!(answer.aborted && answer.body.contains("request_timeout_secs"), "{answer:?}");
}

#[tokio::test]
async fn cached_tokens_are_prefills_figure() {
    let fleets = [(READ, 23), (READ, 30), (WRITE, 35)];
    for ((read, minor), stream) in fleets.into_iter().flat_map(|x| [(x, false), (x, true)]) {
        let fleet = Fleet::of(1, read, &[], |spec| spec.minor = minor).await;
        fleet.prefills[0].inject(Fault::LateReply(Duration::from_millis(100)));
        let options = stream.then(|| json!({"include_usage": true}));
        let answer =
            fleet.complete(&completion(json!({"stream": stream, "stream_options": options}))).await;
        assert_eq!(
            answer.chunks().last().unwrap()["usage"]["prompt_tokens_details"]["cached_tokens"],
            0,
            "{answer:?}"
        );
    }
}

#[tokio::test]
async fn a_slow_client_holds_back_only_its_own_stream() {
    let fleet = Fleet::pair(READ).await;
    let tokens = 1_000_000;
    let unread = fleet
        .request("/v1/completions", &completion(json!({"stream": true, "max_tokens": tokens})))
        .send()
        .await;
    let mut before = 0;
    eventually("the engine is held back", async || {
        for _ in 0..10 {
            fleet.assert_completes(json!({})).await;
        }
        let generated = fleet.decodes[0].generated();
        generated - std::mem::replace(&mut before, generated) == 10 * 4
    })
    .await;
    assert!(before < tokens / 2, "{before} tokens were buffered");
    drop(unread);
    fleet.assert_clean().await;
}
