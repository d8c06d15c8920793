//! Latency targets, as the operator sees them. The scheduler's harness tests what they gain.

use std::time::Duration;

use serde_json::json;

use crate::support::*;

/// Its tokens take at least 5 ms each.
async fn slow_pair(flags: &[&str]) -> Fleet {
    Fleet::of(1, READ, flags, |spec| spec.step = Duration::from_millis(5)).await
}

#[tokio::test]
async fn requests_are_judged_by_the_targets_of_the_last_reload() {
    let file = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&file, "config_version = 1").unwrap();
    let fleet = slow_pair(&["--config", file.path().to_str().unwrap()]).await;
    let long_stream = json!({"stream": true, "max_tokens": 64});
    fleet.assert_completes(long_stream.clone()).await;
    for (setting, result) in [
        ("target_ttft_ms = 60000", "in_time"),
        ("target_ttft_ms = 1", "missed_ttft"),
        ("target_tpot_ms = 1", "missed_tpot"),
    ] {
        std::fs::write(&file, setting).unwrap();
        assert!(fleet.reload().await);
        fleet.assert_completes(long_stream.clone()).await;
        let series = format!("judged_requests_total{{result=\"{result}\"}}");
        eventually(result, async || fleet.metric(&series).await == Some(1.0)).await;
    }
    assert_eq!(fleet.total("judged_requests_total").await, 3.0);
}

#[tokio::test]
async fn the_report_judges_by_its_own_flags_for_a_proxy_with_no_targets() {
    let fleet = slow_pair(&[]).await;
    let send = || fleet.assert_completes(json!({"stream": true, "max_tokens": 64}));
    eventually("it names the side that misses", async || {
        futures_util::future::join_all((0..8).map(|_| send())).await;
        let (_, text) = fleet.cli(&["report", "--target-tpot-ms=1"]).await;
        text.contains("100% had slow tokens, on a decode") && text.contains("This mix fits about")
    })
    .await;
    let (_, text) = fleet.cli(&["report", "--target-ttft-ms=60000"]).await;
    assert!(text.contains("Within the targets: 100%"), "{text}");
    let (_, text) = fleet.cli(&["report"]).await;
    assert!(text.contains("P99") && !text.contains("Within the targets"), "{text}");
}

#[tokio::test]
async fn a_client_that_asks_for_no_usage_sees_none_though_the_engine_counts() {
    let fleet = slow_pair(&["--target-tpot-ms=50"]).await;
    let request = completion(json!({"stream": true}));
    let answer = fleet.complete(&request).await;
    assert_eq!(answer.text(), expected(&request));
    assert!(!answer.body.contains("completion_tokens") && answer.body.ends_with("[DONE]\n\n"));
    let leg = fleet.decodes[0].legs().pop().unwrap();
    assert_eq!(leg.body["stream_options"], json!({"include_usage": true}));
}
