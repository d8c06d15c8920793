//! Pings, probes and who is routed to.

use serde_json::json;

use crate::sim::Spec;
use crate::support::*;

#[tokio::test]
async fn bad_pings_are_dropped_with_one_warning_each() {
    let fleet = Fleet::pair(READ).await;
    let good = fleet.prefills[0].ping();
    let bad =
        rmp_serde::to_vec(&merged(good.clone(), json!({"zmq_address": "tcp://127.0.0.1:5555"})))
            .unwrap();
    let socket = fleet.send_frame(&bad);
    let oversized = rmp_serde::to_vec(&merged(good, json!({"x": "x".repeat(20_000)}))).unwrap();
    for frame in [&bad[..], &bad, b"\x81\xa4type\xa5HELLO", b"not msgpack", &oversized] {
        socket.send(frame, 0).unwrap();
    }
    fleet.logged("max_ping_bytes").await;
    let warnings = fleet.lines_with("zmq_address");
    assert!(
        warnings.len() == 1
            && warnings[0].contains("from 127.")
            && warnings[0].contains("host:HOST,"),
        "{warnings:?}"
    );
    assert_eq!(fleet.metric("rejected_pings_total").await, Some(5.0));
    assert_eq!(fleet.workers().await["rejected_pings"][2]["count"], 3);
    fleet.assert_completes(json!({})).await;
}

#[tokio::test]
async fn ipv6_and_host_names_work() {
    let named = Spec { host_name: Some("localhost".into()), ..Spec::new(true, READ) };
    let has_ipv6 = std::net::TcpListener::bind("[::1]:0").is_ok();
    let other = if has_ipv6 {
        Spec { hosts: vec!["::1".parse().unwrap()], ..decode(READ) }
    } else {
        decode(READ)
    };
    let fleet = Fleet::start(&[], [named, other]).await;
    fleet.assert_completes(json!({})).await;
    let told = &fleet.prefills[0].legs()[0].body["kv_transfer_params"]["remote_host"];
    assert_eq!(*told, fleet.decodes[0].address.ip().to_string());
}

#[tokio::test]
async fn an_instance_is_announced_once_and_only_after_its_health_answers() {
    let mut fleet = Fleet::of(1, READ, &["--pair-wait-secs=0", "--log-level=error"], |_| ()).await;
    fleet.decodes[0].kill().await;
    fleet.proxy = Proxy::start(&["--pair-wait-secs=0", "--log-level=error"]).await;
    let _sockets: Vec<_> = fleet.engines().map(|engine| fleet.send_ping(&engine.ping())).collect();
    fleet.reaches(&fleet.decodes[0], "starting").await;
    fleet.logged("Add Prefill").await;
    let answer = fleet.complete(&completion(json!({}))).await;
    assert!(answer.status == 503 && answer.message().contains("no decode instance"), "{answer:?}");
    assert_eq!([fleet.get("/health").await.status, fleet.get("/ready").await.status], [200, 503]);
    assert!(fleet.lines_with("Add Decode").is_empty());

    let (spec, discovery) = (fleet.decodes[0].spec().clone(), fleet.discovery);
    fleet.decodes[0].restart(spec, discovery).await.unwrap();
    fleet.logged("Registered Decode").await;
    assert_eq!(fleet.get("/readiness").await.status, 200);
    assert_eq!(
        ["Add Prefill", "Registered Prefill", "Add Decode"].map(|x| fleet.lines_with(x).len()),
        [1; 3]
    );
}

#[tokio::test]
async fn a_request_waits_for_a_pair_to_register() {
    let mut fleet = Fleet::start(&["--pair-wait-secs=60"], []).await;
    let request = completion(json!({}));
    let answer = fleet.begin(&request);
    eventually("it waits", async || fleet.metric("queued_requests").await == Some(1.0)).await;
    fleet.add(prefill(WRITE));
    fleet.add(decode(WRITE));
    assert_eq!(answer.await.unwrap().text(), expected(&request));
}

#[tokio::test]
async fn modes_pair_like_with_like_and_follow_a_restart() {
    let mut fleet = Fleet::of(1, READ, &[], |_| ()).await;
    let discovery = fleet.discovery;
    let flipped = |spec: &Spec| Spec { read: WRITE, ..spec.clone() };
    let spec = flipped(fleet.prefills[0].spec());
    fleet.prefills[0].restart(spec, discovery).await.unwrap();
    eventually("they cannot pair", async || fleet.get("/ready").await.body.contains("READ mode"))
        .await;
    let spec = flipped(fleet.decodes[0].spec());
    fleet.decodes[0].restart(spec, discovery).await.unwrap();
    fleet.add(prefill(READ));
    fleet.add(decode(READ));
    eventually("both pairs serve", async || {
        fleet.assert_completes(json!({})).await;
        fleet.engines().all(|engine| !engine.legs().is_empty())
    })
    .await;
    fleet.assert_clean().await;
}

#[tokio::test]
async fn stalled_pings_keep_an_instance_and_a_dead_one_is_forgotten() {
    let mut fleet = Fleet::of(2, READ, &["--forget-after-secs=1"], |_| ()).await;
    fleet.engines().for_each(|engine| engine.stall_pings());
    fleet.decodes[1].kill().await;
    let gone = fleet.decodes[1].address.to_string();
    eventually("its series go", async || !fleet.get("/metrics").await.body.contains(&gone)).await;
    assert_eq!(fleet.workers().await["workers"].as_array().unwrap().len(), 3);
    fleet.assert_completes(json!({})).await;
}

#[tokio::test]
async fn an_engine_that_is_too_old_is_shown_and_not_used() {
    let mut fleet = Fleet::start(&["--pair-wait-secs=0"], [prefill(READ)]).await;
    fleet.add(Spec { minor: 17, ..decode(READ) });
    fleet.reaches(&fleet.decodes[0], "unusable").await;
    assert!(fleet.complete(&completion(json!({}))).await.message().contains("before 0.18"));
}

#[tokio::test]
async fn instances_are_limited() {
    let mut fleet = Fleet::of(1, READ, &["--max-instances=2"], |_| ()).await;
    fleet.add(decode(READ));
    fleet.logged("max_instances").await;
    assert_eq!(fleet.workers().await["workers"].as_array().unwrap().len(), 2);
}

#[tokio::test]
async fn failing_to_bind_is_fatal() {
    let first = Proxy::start(&[]).await;
    for flag in [
        format!("--service-discovery-port={}", first.discovery.port()),
        format!("--port={}", first.http.port()),
    ] {
        let (succeeded, output) = run(Proxy::command(&[&flag])).await;
        assert!(!succeeded && output.contains("in use"), "{output}");
    }
}

#[tokio::test]
async fn the_version_setting_beats_a_development_build_but_not_a_release() {
    for (reported, pairs) in [("0.23.1rc1.dev1451+gd02df748b", true), ("0.23.1+rocm700", false)] {
        let flags = ["--engine-version=0.26.0", "--pair-wait-secs=0"];
        let fleet = Fleet::of(1, READ, &flags, |spec| {
            spec.minor = 26;
            spec.reported_version = Some(reported.into());
            spec.tp = if spec.prefill { 4 } else { 8 };
        })
        .await;
        let answer = fleet.complete(&completion(json!({}))).await;
        assert_eq!(answer.status, if pairs { 200 } else { 503 }, "{answer:?}");
    }
}

#[tokio::test]
async fn a_write_prefill_that_a_long_prompt_would_hang_is_warned_of() {
    for (read, minor, warnings) in [(WRITE, 22, 1), (WRITE, 23, 0), (READ, 22, 0)] {
        let fleet = Fleet::of(1, read, &[], |spec| spec.minor = minor).await;
        let (ready, status) = fleet.cli(&["status"]).await;
        assert!(ready);
        assert_eq!(status.matches("--max-num-batched-tokens").count(), warnings, "{status}");
        if warnings > 0 {
            assert_eq!(fleet.logged("--max-num-batched-tokens").await["level"], "WARN");
        }
    }
}
