//! What the proxy learns of engines, in place of assuming it.

use std::time::Duration;

use futures_util::future::join_all;
use serde_json::json;

use crate::sim::{Fault, LinkCondition, Spec};
use crate::support::*;

type Edit = fn(&mut Spec);

fn edited(mut spec: Spec, edit: Edit) -> Spec {
    edit(&mut spec);
    spec
}

#[tokio::test]
async fn engines_that_are_unlike_are_not_paired_and_both_values_are_named() {
    let cases: [(Edit, Edit, [&str; 2]); 5] = [
        (|_| (), |x| x.cache_dtype = "fp8", ["cache_dtype auto", "cache_dtype fp8"]),
        (|_| (), |x| x.block_size = 64, ["block_size 16", "block_size 64"]),
        (|_| (), |x| x.template = "You are kind.", ["--chat-template", "hash"]),
        (|_| (), |x| x.minor = 32, ["0.36.0", "0.32.0"]),
        (|x| (x.kv_heads, x.tp) = (8, 4), |x| x.tp = 8, ["KV heads", "TP 8"]),
    ];
    join_all(cases.map(async |(all, odd, words)| {
        let specs = [prefill(READ), decode(READ), decode(READ)].map(|spec| edited(spec, all));
        let [prefill, like, unlike] = specs;
        let fleet =
            Fleet::start(&["--policy=round_robin"], [prefill, like, edited(unlike, odd)]).await;
        eventually(&format!("status has {words:?}"), async || {
            fleet.assert_completes(json!({})).await;
            let problems = fleet.problems().await;
            words.iter().all(|word| problems.contains(word))
        })
        .await;
        assert_eq!(fleet.decodes[1].legs().len(), 0);
        fleet.assert_clean().await;
    }))
    .await;
}

#[tokio::test]
async fn engines_that_differ_in_ways_that_vllm_bridges_are_paired() {
    let cases: [(bool, Edit, Edit); 4] = [
        (READ, |_| (), |x| x.cache_dtype = "bfloat16"),
        (READ, |_| (), |x| x.minor = 33),
        (READ, |x| (x.kv_heads, x.tp) = (4, 4), |x| x.tp = 8),
        (WRITE, |x| (x.kv_heads, x.tp) = (8, 4), |x| x.tp = 8),
    ];
    join_all(cases.map(async |(read, all, odd)| {
        let specs = [edited(prefill(read), all), edited(edited(decode(read), all), odd)];
        let fleet = Fleet::start(&[], specs).await;
        fleet.assert_completes(json!({})).await;
        fleet.assert_clean().await;
    }))
    .await;
}

#[tokio::test]
async fn a_write_decode_that_cannot_be_told_of_a_failed_prefill_is_called_after_it() {
    for minor in [22, 29, 32] {
        let fleet = Fleet::of(1, WRITE, &[], |spec| spec.minor = minor).await;
        fleet.prefills[0].inject(Fault::Status(500));
        fleet.assert_completes(json!({})).await;
        assert_eq!(fleet.decodes[0].legs().len(), 1);
        fleet.assert_clean().await;
    }
}

#[tokio::test]
async fn an_error_event_of_any_form_is_retried() {
    let fleet = Fleet::pair(READ).await;
    fleet.decodes[0].inject(Fault::BareErrorEvent);
    fleet.assert_completes(json!({"stream": true})).await;
    assert_eq!(fleet.total("retries_total").await, 1.0);
    fleet.assert_clean().await;
}

#[tokio::test]
async fn an_unstreamed_request_leaves_a_stuck_engine_that_keeps_no_counts() {
    let fleet = Fleet::of(2, READ, &["--policy=round_robin"], |x| x.keeps_stats = false).await;
    let serve = || join_all((0..4).map(|_| fleet.assert_completes(json!({}))));
    serve().await;
    fleet.decodes[0].set_hung(true);
    serve().await;
    let problems = fleet.problems().await;
    assert!(
        problems.contains(&format!("{} makes no progress", fleet.decodes[0].address)),
        "{problems}"
    );
}

#[tokio::test]
async fn with_no_counts_a_long_answer_is_waited_for_and_a_stuck_one_has_a_deadline() {
    let slow = |x: &mut Spec| (x.keeps_stats, x.step) = (false, Duration::from_millis(100));
    let fleet =
        Fleet::of(2, WRITE, &["--first-token-timeout-secs=1", "--max-attempts=1"], slow).await;
    fleet.assert_completes(json!({})).await;
    fleet.assert_completes(json!({"max_tokens": 200})).await;
    assert_eq!(fleet.lines_with("no progress"), [""; 0]);
    fleet.prefills.iter().for_each(|prefill| prefill.set_hung(true));
    let alone = completion(json!({"echo": true, "logprobs": 1}));
    assert_eq!(fleet.complete(&alone).await.status, 504);
}

#[tokio::test]
async fn a_response_with_min_tokens_is_served_by_a_pair() {
    let fleet = Fleet::pair(READ).await;
    let request = json!({"model": "demo", "input": "a b", "max_output_tokens": 8, "min_tokens": 4});
    let answer = fleet.post("/v1/responses", &request).await;
    assert_eq!((answer.status, answer.served_by()), (200, "pair"));
    assert_eq!(fleet.decodes[0].legs()[0].body["min_tokens"], 4);
}

#[tokio::test]
async fn checksums_reach_a_write_decode() {
    for (pace, retries) in [("--threads=1", 0.0), ("--verify-interval-secs=0", 1.0)] {
        let specs = [prefill(WRITE), decode(WRITE)].map(|x| Spec { checksums: true, ..x });
        let fleet = Fleet::behind(Proxy::spawn(Proxy::checking(&[pace])).await, specs).await;
        for stream in [false, true, false] {
            fleet.assert_completes(json!({"stream": stream})).await;
        }
        assert!(fleet.total("retries_total").await <= 2.0 * retries);
    }
}

#[tokio::test]
async fn the_rust_front_end_is_never_sent_a_chats_token_ids() {
    let edit = |x: &mut Spec| x.rust_front_end = true;
    let fleet = Fleet::of(2, READ, &["--resume-streams"], edit).await;
    fleet.decodes.iter().for_each(|decode| decode.inject(Fault::CutAfter(2)));
    let messages = json!([{"role": "user", "content": fresh_prompt().repeat(100)}]);
    let chat = json!({"model": "demo", "messages": messages, "stream": true});
    assert!(fleet.post("/v1/chat/completions", &chat).await.aborted);
    assert_eq!(fleet.metric(r#"unresumed_streams_total{reason="version"}"#).await, Some(1.0));
    let mut legs = fleet.engines().flat_map(|engine| engine.legs());
    assert!(legs.all(|leg| leg.body["kv_transfer_params"]["prompt_token_ids"].is_null()));
}

#[tokio::test]
async fn a_release_that_is_unknown_or_that_leaks_is_named_in_the_log_and_in_status() {
    for (minor, words) in [(99, "newer than any"), (22, "never frees")] {
        let fleet = Fleet::of(1, READ, &[], |spec| spec.minor = minor).await;
        fleet.logged(words).await;
        assert!(fleet.cli(&["status"]).await.1.contains(words));
    }
}

#[tokio::test]
async fn the_engines_own_defer_timeout_beats_a_longer_setting() {
    let edit = |x: &mut Spec| (x.is_in_dev_mode, x.defer_timeout) = (true, Duration::from_secs(1));
    let fleet = Fleet::of(1, READ, &["--defer-timeout-secs=600"], edit).await;
    fleet.decodes[0].inject(Fault::Stall(Duration::from_secs(2)));
    fleet.assert_completes(json!({"stream": true})).await;
    assert_eq!(fleet.metric(r#"retries_total{cause="late_handoff"}"#).await, Some(1.0));
}

#[tokio::test]
async fn a_decode_is_given_no_more_than_its_own_max_num_seqs() {
    let fleet = Fleet::of(1, READ, &[], |x| (x.is_in_dev_mode, x.max_num_seqs) = (true, 2)).await;
    fleet.decodes[0].set_scheduling(false);
    let answers = [(); 5].map(|()| fleet.begin(&completion(json!({}))));
    eventually("three wait", async || fleet.metric("queued_requests").await == Some(3.0)).await;
    fleet.decodes[0].set_scheduling(true);
    assert!(join_all(answers).await.iter().all(|answer| answer.as_ref().unwrap().status == 200));
}

#[tokio::test]
async fn a_response_that_its_engine_cannot_find_names_the_flag() {
    let fleet = Fleet::pair(READ).await;
    let request = json!({"model": "demo", "input": "a b", "max_output_tokens": 4});
    let id = fleet.post("/v1/responses", &request).await.json()["id"].clone();
    fleet.decodes[0].forget_responses();
    let answer =
        fleet.post("/v1/responses", &merged(request, json!({"previous_response_id": id}))).await;
    assert!(
        answer.status == 404 && answer.message().contains("--api-server-count 1"),
        "{answer:?}"
    );
}

#[tokio::test]
async fn a_stream_with_a_field_that_may_count_from_its_start_is_not_resumed() {
    let fleet = Fleet::of(1, READ, &["--resume-streams"], |_| ()).await;
    for (field, value, is_resumed) in [
        ("return_weight_versions", json!(true), false),
        ("a_later_field", json!(false), false),
        ("a_later_field", json!(null), true),
        ("presence_penalty", json!(0), true),
    ] {
        fleet.decodes[0].inject(Fault::CutAfter(2));
        let answer = fleet.complete(&completion(json!({"stream": true, field: value}))).await;
        assert_eq!(answer.aborted, !is_resumed, "{field}");
    }
}

#[tokio::test]
async fn a_websocket_is_told_to_use_http() {
    let proxy = Proxy::start(&[]).await;
    let get = || proxy.client.get(proxy.url("/v1/responses"));
    assert_eq!(
        Answer::to(get().header("connection", "Upgrade").header("upgrade", "websocket"))
            .await
            .status,
        426
    );
    assert_eq!(Answer::to(get()).await.status, 405);
}

#[tokio::test]
async fn the_report_says_what_share_went_through_a_pair() {
    let fleet = Fleet::pair(READ).await;
    let scoring = json!({"echo": true, "logprobs": 1, "max_tokens": 1});
    for more in [json!({}), scoring.clone(), scoring.clone(), scoring] {
        eventually("it is sampled", async || {
            fleet.get("/report").await.json()["model"].is_string()
        })
        .await;
        assert_eq!(fleet.complete(&completion(more)).await.status, 200);
    }
    eventually("it is reported", async || {
        fleet
            .cli(&["report"])
            .await
            .1
            .contains("a pair 25%, a prefill alone 75%, a decode alone 0%")
    })
    .await;
}

#[tokio::test]
async fn a_write_decode_generates_next_to_nothing_for_a_client_that_left_and_keeps_no_block() {
    for link in [LinkCondition::Sound, LinkCondition::Dead] {
        let edit =
            |x: &mut Spec| x.step = Duration::from_millis(if x.prefill { 1000 } else { 200 });
        let fleet = Fleet::of(1, WRITE, &["--defer-timeout-secs=3"], edit).await;
        fleet.prefills[0].set_link(&fleet.decodes[0], link);
        let client = fleet.begin(&completion(json!({"max_tokens": 100})));
        eventually("both run", async || fleet.engines().all(|engine| engine.running() == 1)).await;
        client.abort();
        fleet.assert_clean().await;
        assert!(fleet.decodes[0].generated() <= 5);
    }
}

#[tokio::test]
async fn a_proxy_that_is_stopping_still_frees_the_blocks_of_a_client_that_left() {
    let edit = |x: &mut Spec| x.step = Duration::from_millis(if x.prefill { 1000 } else { 200 });
    let mut fleet = Fleet::of(1, WRITE, &["--defer-timeout-secs=3"], edit).await;
    fleet.prefills[0].set_link(&fleet.decodes[0], LinkCondition::Dead);
    let client = fleet.begin(&completion(json!({"max_tokens": 100})));
    eventually("both run", async || fleet.engines().all(|engine| engine.running() == 1)).await;
    client.abort();
    fleet.proxy.terminate();
    assert!(fleet.proxy.exit_status().await.success());
    eventually("no block is pinned", async || fleet.engines().all(|x| x.pinned() == 0)).await;
}
