//! `report`, and the metrics that explain a run.

use serde_json::{Value, json};

use crate::sim::Fault;
use crate::support::*;

async fn report(fleet: &Fleet) -> Value {
    fleet.get("/report").await.json()
}

/// Requests count once their model's instances have been sampled.
async fn sampled(fleet: Fleet) -> Fleet {
    eventually("both sides are sampled", async || {
        let report = report(&fleet).await;
        report["prefill"]["instances"] == 1 && report["decode"]["instances"] == 1
    })
    .await;
    fleet
}

#[tokio::test]
async fn a_run_is_reported_with_the_engines_own_counts() {
    for read in MODES {
        let fleet = sampled(Fleet::of(1, read, &["--access-log"], |_| ()).await).await;
        let prompt = "a long opening ".repeat(1000);
        for (id, stream) in [("first", true), ("second", true), ("third", false)] {
            let body = completion(json!({"prompt": prompt, "stream": stream}));
            Answer::to(fleet.request("/v1/completions", &body).header("x-request-id", id)).await;
        }
        let line = fleet.logged("second").await;
        assert_eq!((&line["model"], &line["output_tokens"]), (&json!("demo"), &json!(4)));
        let [bytes, tokens, cached] =
            ["request_bytes", "prompt_tokens", "cached_tokens"].map(|x| line[x].as_f64().unwrap());
        assert!(bytes > 15_000.0 && cached > 0.99 * tokens, "{line}");

        let labels =
            format!(r#"{{role="prefill",address="{}",rank="0"}}"#, fleet.prefills[0].address);
        let hits = format!("rank_prefix_cache_hits_total{labels}");
        eventually("the engines' counts have come", async || {
            let tokens = &report(&fleet).await["tokens"];
            fleet.metric(&hits).await == Some(2.0 * cached)
                && tokens["generated_by_decodes"] == 12
                && tokens["sent_to_prefills"] == 3 * line["prompt_tokens"].as_u64().unwrap()
        })
        .await;
        let report = report(&fleet).await;
        for share in ["hit_share", "reusable_share"] {
            assert!((0.65..0.68).contains(&report["tokens"][share].as_f64().unwrap()), "{report}");
        }
        assert_eq!((&report["streamed"]["requests"], &report["requests"]), (&json!(2), &json!(3)));
        assert_eq!(report["slowest_pair"]["decode"], fleet.decodes[0].address.to_string());
        assert_eq!(fleet.total("instance_stage_seconds_count").await, 5.0);
        let (succeeded, text) = fleet.cli(&["report", "--model", "demo"]).await;
        assert!(
            succeeded && text.contains("Time to first token") && text.contains("the limit"),
            "{text}"
        );
    }
}

#[tokio::test]
async fn a_full_decode_is_named_and_raises_its_saturation() {
    let fleet = sampled(
        Fleet::of(1, READ, &["--max-decode-sequences=1"], |spec| {
            spec.step = std::time::Duration::from_millis(10);
        })
        .await,
    )
    .await;
    let long = || fleet.begin(&completion(json!({"stream": true, "max_tokens": 100_000})));
    let requests = [long(), long(), long()];
    eventually("a second decode is advised", async || {
        let advice = &report(&fleet).await["advice"];
        advice["limit"] == "decode" && advice["decodes"] == 2
    })
    .await;
    eventually("its saturation is above 1", async || {
        fleet.metric(r#"saturation{model="demo",role="decode"}"#).await > Some(1.0)
    })
    .await;
    assert!(fleet.metric(r#"waited_seconds_total{reason="decode"}"#).await > Some(0.0));
    requests.iter().for_each(tokio::task::JoinHandle::abort);
}

#[tokio::test]
async fn verify_is_no_part_of_the_benchmark_that_follows_it() {
    let fleet = sampled(Fleet::pair(READ).await).await;
    assert!(fleet.cli(&["verify"]).await.0);
    let report = report(&fleet).await;
    assert_eq!(report["advice"]["limit"], "no_requests");
    assert!(report["requests"] == 0 && report["slowest_pair"].is_null(), "{report}");
}

#[tokio::test]
async fn a_report_needs_the_key_and_says_what_is_wrong_with_a_question() {
    let fleet = Fleet::of(1, READ, &["--api-key=key"], |_| ()).await;
    assert_eq!(fleet.get("/report").await.status, 401);
    for (query, status, word) in [
        ("window_secs=0", 400, "3600"),
        ("window_secs=5m", 400, "window_secs"),
        ("window=60", 400, "window_secs"),
        ("model=other", 404, "model"),
    ] {
        let request = fleet.client.get(fleet.url(&format!("/report?{query}")));
        let answer = Answer::to(request.bearer_auth("key")).await;
        assert!(answer.status == status && answer.message().contains(word), "{query}: {answer:?}");
    }
}

#[tokio::test]
async fn a_broken_stream_names_its_decode_to_the_operator_alone() {
    let fleet = Fleet::pair(READ).await;
    fleet.decodes[0].inject(Fault::CutAfter(2));
    let answer = fleet.complete(&completion(json!({"stream": true}))).await;
    let address = fleet.decodes[0].address.to_string();
    assert!(answer.aborted && !answer.body.contains(&address));
    fleet.logged(&format!("a stream from decode {address} rank 0 broke")).await;
}

#[tokio::test]
async fn workers_shows_each_tenants_totals_and_no_key() {
    let file = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&file, "[[tenant]]\nname = 'search'\nkey = 'hunter2'\npriority = 3\n").unwrap();
    let fleet = Fleet::of(1, READ, &["--config", file.path().to_str().unwrap()], |_| ()).await;
    let request = fleet.request("/v1/completions", &completion(json!({})));
    Answer::to(request.bearer_auth("hunter2")).await;
    let workers = Answer::to(fleet.client.get(fleet.url("/workers")).bearer_auth("hunter2")).await;
    let tenant = &workers.json()["tenants"][0];
    let figures = ["priority", "requests", "refused", "output_tokens"].map(|key| &tenant[key]);
    assert!(tenant["name"] == "search" && figures == [3, 1, 0, 4], "{tenant}");
    assert!(!workers.body.contains("hunter2"));
}
