//! Metrics, logs and spans.

use std::sync::Arc;

use parking_lot::Mutex;
use serde_json::json;

use crate::support::*;

const TRACE: &str = "0af7651916cd43dd8448eb211c80319c";

fn traced(fleet: &Fleet) -> reqwest::RequestBuilder {
    fleet
        .request("/v1/completions", &completion(json!({"stream": true})))
        .header("traceparent", format!("00-{TRACE}-b7ad6b7169203331-01"))
}

#[tokio::test]
async fn requests_are_counted_and_timed_without_client_text() {
    let fleet = Fleet::of(1, READ, &["--prometheus-port=0"], |_| ()).await;
    fleet.assert_completes(json!({"stream": true})).await;
    fleet.complete(&completion(json!({"model": "client-text"}))).await;
    fleet.get("/client-text").await;
    fleet.assert_clean().await;
    for name in [
        "time_to_first_token",
        "queue_wait",
        "prefill",
        "handoff",
        "time_per_output_token",
        "request_duration",
    ] {
        assert_eq!(fleet.metric(&format!("{name}_seconds_count")).await, Some(1.0), "{name}");
    }
    for outcome in ["ok", "client_error"] {
        assert_eq!(
            fleet
                .metric(&format!(
                    r#"requests_total{{route="/v1/completions",outcome="{outcome}"}}"#
                ))
                .await,
            Some(1.0)
        );
    }
    let second = fleet.logged("serving metrics").await["address"].as_str().unwrap().to_owned();
    let text = Answer::to(fleet.client.get(format!("http://{second}/metrics"))).await.body;
    assert!(text.contains("moriio_proxy_output_tokens_total 4\n") && !text.contains("client-text"));
    assert_eq!(Answer::to(fleet.client.get(format!("http://{second}/workers"))).await.status, 404);
}

#[tokio::test]
async fn the_access_line_has_both_ids_and_no_secret() {
    let fleet =
        Fleet::of(1, WRITE, &["--access-log", "--log-level=debug", "--api-key=hunter2"], |_| ())
            .await;
    let request =
        fleet.request("/v1/completions", &completion(json!({"prompt": "hunter2", "stream": true})));
    Answer::to(request.bearer_auth("hunter2").header("x-request-id", "theirs")).await;
    let line = fleet.logged("theirs").await;
    assert_eq!(line["engine_request_id"], fleet.prefills[0].legs()[0].body["request_id"]);
    assert_eq!(line["decode"], format!("{}/0", fleet.decodes[0].address));
    assert!(
        line["outcome"] == "ok"
            && line["first_token_ms"].is_number()
            && line["prefill_ms"].is_number()
    );
    assert!(fleet.lines_with("hunter2").is_empty());
}

#[tokio::test]
async fn traceparent_is_passed_on() {
    let fleet = Fleet::pair(READ).await;
    Answer::to(traced(&fleet)).await;
    assert!(fleet.engines().all(|engine| engine.legs()[0].headers["traceparent"]
        == format!("00-{TRACE}-b7ad6b7169203331-01")));
}

#[tokio::test]
async fn spans_are_exported_and_parent_the_engines() {
    let received = Arc::<Mutex<Vec<u8>>>::default();
    let store = received.clone();
    let collect =
        axum::routing::post(async move |body: bytes::Bytes| store.lock().extend_from_slice(&body));
    let listener = tokio::net::TcpListener::bind("127.0.0.1:0").await.unwrap();
    let endpoint = format!("--otlp-endpoint=http://{}", listener.local_addr().unwrap());
    tokio::spawn(
        axum::serve(listener, axum::Router::new().route("/v1/traces", collect)).into_future(),
    );

    let mut fleet = Fleet::of(1, READ, &[&endpoint], |_| ()).await;
    Answer::to(traced(&fleet)).await;
    fleet.terminate();
    assert!(fleet.proxy.exit_status().await.success());
    let hex: String = received.lock().iter().map(|byte| format!("{byte:02x}")).collect();
    assert_eq!(hex.matches(TRACE).count(), 3);
    for engine in fleet.engines() {
        let parent = engine.legs()[0].headers["traceparent"].to_str().unwrap().to_owned();
        let (trace, span) = (&parent[3..35], &parent[36..52]);
        assert!(trace == TRACE && span != "b7ad6b7169203331" && hex.contains(span), "{parent}");
    }
}

#[tokio::test]
async fn a_log_that_nobody_reads_loses_lines_and_stops_nothing() {
    let fleet = Fleet::pair(READ).await;
    let unread = fleet.stop_reading_log();
    eventually("lines are dropped", async || {
        for _ in 0..500 {
            let request = fleet.request("/v1/completions", &json!([]));
            assert_eq!(Answer::to(request.header("x-request-id", "a")).await.status, 400);
        }
        fleet.metric("dropped_log_lines_total").await > Some(0.0)
    })
    .await;
    fleet.assert_completes(json!({})).await;
    drop(unread);
}
