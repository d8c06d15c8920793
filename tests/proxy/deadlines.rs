//! Engines that are late or silent.

use std::time::Duration;

use serde_json::json;

use crate::sim::Fault;
use crate::support::*;

#[tokio::test]
async fn a_silent_leg_times_out_and_names_its_setting() {
    for (setting, at_prefill, stream) in [
        ("prefill", true, false),
        ("first_token", false, true),
        ("first_token", false, false),
        ("request", false, false),
    ] {
        let flag = format!("--{}-timeout-secs=0.3", setting.replace('_', "-"));
        let fleet = Fleet::of(1, READ, &[&flag, "--max-attempts=1"], |_| ()).await;
        if at_prefill { &fleet.prefills[0] } else { &fleet.decodes[0] }.set_scheduling(false);
        let answer = fleet.complete(&completion(json!({"stream": stream}))).await;
        assert!(
            answer.status == 504 && answer.message().contains(&format!("{setting}_timeout_secs")),
            "{answer:?}"
        );
        fleet.assert_clean().await;
    }
}

#[tokio::test]
async fn a_late_read_never_becomes_an_answer() {
    for (minor, stream) in [(35, true), (35, false), (25, true), (25, false)] {
        let defer_timeout = Duration::from_secs(1);
        let fleet = Fleet::of(1, READ, &["--defer-timeout-secs=1"], |spec| {
            (spec.minor, spec.defer_timeout) = (minor, defer_timeout)
        })
        .await;
        fleet.decodes[0].inject(Fault::Stall(defer_timeout.mul_f64(1.2)));
        fleet.assert_completes(json!({"stream": stream})).await;
        assert!(fleet.metric(r#"retries_total{cause="late_handoff"}"#).await >= Some(1.0));
        fleet.assert_idle().await;
    }
}

#[tokio::test]
async fn a_long_healthy_generation_outlives_every_deadline() {
    let flags = [
        "--defer-timeout-secs=7",
        "--first-token-timeout-secs=7",
        "--stream-idle-timeout-secs=5",
        "--client-timeout-secs=5",
        "--max-attempts=1",
    ];
    let fleet = Fleet::of(1, READ, &flags, |spec| spec.step = Duration::from_millis(100)).await;
    tokio::join!(
        fleet.assert_completes(json!({"max_tokens": 80})),
        fleet.assert_completes(json!({"max_tokens": 80, "stream": true})),
    );
}
