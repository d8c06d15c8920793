//! Checks of pairs, in the background and by `verify`, and what comes of them.

use std::time::Instant;

use serde_json::{Value, json};

use crate::sim::{Engine, Link, Spec};
use crate::support::*;

const OFTEN: &str = "--verify-interval-secs=0.2";
const SELDOM: &str = "--verify-interval-secs=3600";
const IN_TURN: &str = "--policy=round_robin";

async fn checks(proxy: &Proxy, finding: &str) -> f64 {
    proxy.metric(&format!(r#"checks_total{{finding="{finding}"}}"#)).await.unwrap()
}

async fn causes(proxy: &Proxy) -> Vec<Value> {
    let workers = proxy.workers().await;
    workers["broken_pairs"].as_array().unwrap().iter().map(|pair| pair["cause"].clone()).collect()
}

async fn wait_for_causes(proxy: &Proxy, wanted: &[&str]) {
    eventually(&format!("pairs are out for {wanted:?}"), async || causes(proxy).await == wanted)
        .await;
}

async fn wait_until_proved(proxy: &Proxy, pairs: u32) {
    eventually("all have passed", async || checks(proxy, "sound").await >= pairs.into()).await;
    wait_for_causes(proxy, &[]).await;
}

/// The first prefill and the first decode are named together, and clients get only right text.
async fn assert_first_pair_is_out(fleet: &Fleet) {
    let addresses = [&fleet.prefills[0], &fleet.decodes[0]].map(|x| x.address.to_string());
    let names_both =
        |problem: &Value| addresses.iter().all(|x| problem.as_str().unwrap().contains(x));
    let problems = &fleet.workers().await["problems"];
    assert!(problems.as_array().unwrap().iter().any(names_both), "{problems}");
    for _ in 0..8 {
        fleet.assert_completes(json!({"prompt": fresh_prompt().repeat(500)})).await;
    }
}

fn prompt_sizes(engine: &Engine) -> Vec<usize> {
    engine.legs().iter().filter_map(|leg| leg.body["prompt"].as_str().map(str::len)).collect()
}

#[tokio::test]
async fn a_corrupt_pair_never_serves_a_client() {
    for read in MODES {
        let mut fleet = Fleet::start(&[SELDOM, IN_TURN], [prefill(read), decode(read)]).await;
        fleet.add(decode(read));
        fleet.prefills[0].set_link(&fleet.decodes[1], Link::Corrupt);
        eventually("it is found out", async || {
            fleet.assert_completes(json!({})).await;
            causes(&fleet).await == ["wrong_text"]
        })
        .await;
        for _ in 0..4 {
            fleet.assert_completes(json!({})).await;
        }
        assert!(fleet.decodes[1].legs().iter().all(|leg| leg.body["logprobs"] == 5));
    }
}

#[tokio::test]
async fn corruption_of_long_prompts_takes_a_pair_out_until_it_is_mended() {
    for read in MODES {
        let fleet = Fleet::of(2, read, &[OFTEN, IN_TURN], |_| ()).await;
        wait_until_proved(&fleet, 4).await;
        fleet.prefills[0].set_link(&fleet.decodes[0], Link::CorruptPast(4096));
        wait_for_causes(&fleet, &["wrong_text"]).await;
        assert_first_pair_is_out(&fleet).await;
        fleet.logged("on the long prompt").await;
        fleet.prefills[0].set_link(&fleet.decodes[0], Link::Sound);
        wait_for_causes(&fleet, &[]).await;
    }
}

#[tokio::test]
async fn verify_takes_a_pair_out_and_brings_it_back() {
    for read in MODES {
        let fleet = Fleet::of(2, read, &[IN_TURN], |_| ()).await;
        fleet.prefills[0].set_link(&fleet.decodes[0], Link::CorruptPast(4096));
        assert!(fleet.cli(&["verify", "--long-prompt-tokens=0"]).await.0);
        let (sound, output) = fleet.cli(&["verify"]).await;
        assert!(!sound && output.contains("3 sound, 1 broken"), "{output}");
        assert!(
            output.contains("on the long prompt") && output.contains("taken 1 out"),
            "{output}"
        );
        assert_eq!(causes(&fleet).await, ["wrong_text"]);
        assert_first_pair_is_out(&fleet).await;
        fleet.prefills[0].set_link(&fleet.decodes[0], Link::Sound);
        assert!(fleet.cli(&["verify"]).await.0);
        assert_eq!(causes(&fleet).await, [""; 0]);
        fleet.assert_clean().await;
    }
}

#[tokio::test]
async fn verify_sends_nothing_through_a_restarted_pair_unless_told_to() {
    let mut fleet = Fleet::pair(READ).await;
    fleet.assert_completes(json!({})).await;
    fleet.prefills[0].restart_on_same_ports(fleet.proxy.discovery).await.unwrap();
    wait_for_causes(&fleet, &["restart"]).await;
    fleet.reaches(&fleet.prefills[0], "serving").await;
    let (sound, output) = fleet.cli(&["verify"]).await;
    assert!(!sound && output.contains("old handshake_port"), "{output}");
    assert_eq!(fleet.decodes[0].legs().len(), 1);
    let (sound, output) = fleet.cli(&["verify", "--try-restarted"]).await;
    assert!(!sound && output.contains("on the short prompt"), "{output}");
    assert!(fleet.decodes[0].legs().len() > 1);
}

#[tokio::test]
async fn the_long_prompt_shrinks_to_the_smaller_context() {
    for (read, minor) in [(READ, 35), (WRITE, 35), (READ, 24), (WRITE, 29)] {
        let small = Spec { minor, max_model_len: 8192, ..decode(read) };
        let fleet = Fleet::start(&[], [Spec { minor, ..prefill(read) }, small]).await;
        fleet.prefills[0].set_link(&fleet.decodes[0], Link::CorruptPast(4096));
        let (_, output) = fleet.cli(&["verify"]).await;
        assert!(output.contains("without a transfer"), "{read} {minor}: {output}");
        fleet.assert_idle().await;
    }
}

/// The simulated model never knows the password, and such a prefill may hang on a long prompt.
#[tokio::test]
async fn with_no_reference_a_missed_answer_takes_no_pair_out() {
    let fleet = Fleet::of(1, WRITE, &[OFTEN], |spec| spec.minor = 22).await;
    eventually("a check ends", async || checks(&fleet, "inconclusive").await > 0.0).await;
    assert!(!fleet.cli(&["verify"]).await.0);
    fleet.assert_completes(json!({})).await;
    assert!(prompt_sizes(&fleet.prefills[0]).iter().all(|bytes| *bytes < 2000));
}

#[tokio::test]
async fn checks_use_the_engine_key_and_without_it_take_no_pair_out() {
    let with_key = |spec: &mut Spec| spec.api_key = Some("key".into());
    wait_until_proved(&*Fleet::of(1, READ, &[OFTEN, "--engine-api-key=key"], with_key).await, 1)
        .await;
    let fleet = Fleet::of(1, READ, &[OFTEN], with_key).await;
    eventually("a check ends", async || checks(&fleet, "inconclusive").await > 0.0).await;
    let request = completion(json!({}));
    let answer = Answer::to(fleet.request("/v1/completions", &request).bearer_auth("key")).await;
    assert_eq!(answer.text(), expected(&request));
}

#[tokio::test]
async fn checks_keep_their_pace_and_are_not_counted_as_requests() {
    let began = Instant::now();
    let fleet = Fleet::of(2, READ, &[OFTEN, "--access-log"], |_| ()).await;
    wait_until_proved(&fleet, 12).await;
    let sizes: Vec<usize> = fleet.decodes.iter().flat_map(prompt_sizes).collect();
    let most_checks = 4 + 1 + (began.elapsed().as_millis() / 200) as usize;
    assert!(sizes.len() <= 2 * most_checks, "{} legs", sizes.len());
    assert!(sizes.iter().all(|bytes| *bytes < 100_000), "{sizes:?}");

    fleet.prefills[0].set_link(&fleet.decodes[0], Link::Dead);
    wait_for_causes(&fleet, &["failing"]).await;
    for series in ["requests_total", "placements_total", "prompt_tokens", "prefill_seconds_count"] {
        assert_eq!(fleet.total(series).await, 0.0, "{series}");
    }
    assert_eq!(fleet.workers().await["recent_failures"], json!([]));
    assert_eq!(fleet.lines_with("served_by"), [""; 0]);
}

#[tokio::test]
async fn a_running_check_does_not_hold_up_shutdown_or_pin_blocks() {
    let mut fleet = Fleet::of(1, READ, &[OFTEN], |_| ()).await;
    wait_until_proved(&fleet, 1).await;
    fleet.decodes[0].set_scheduling(false);
    eventually("a check waits", async || fleet.decodes[0].waiting() > 0).await;
    fleet.terminate();
    assert!(fleet.proxy.exit_status().await.success());
    eventually("no block is pinned", async || fleet.engines().all(|x| x.pinned() == 0)).await;
}

#[tokio::test]
async fn only_an_admin_may_report_a_finding_and_only_of_a_pair() {
    let fleet = Fleet::of(1, READ, &["--admin-key=admin"], |_| ()).await;
    let pair = format!("{}/0 {}/0", fleet.prefills[0].address, fleet.decodes[0].address);
    let report = async |finding: &str, pin: &str, key: &str| {
        let post = fleet.client.post(fleet.url(&format!("/findings/{finding}")));
        Answer::to(post.header("x-moriio-proxy-pin", pin).bearer_auth(key)).await.status
    };
    assert_eq!(report("wrong_text", &pair, "other").await, 401);
    assert_eq!(report("odd", &pair, "admin").await, 400);
    assert_eq!(report("wrong_text", &format!("{pair} alone"), "admin").await, 400);
    assert_eq!(causes(&fleet).await, [""; 0]);
    assert_eq!(report("wrong_text", &pair, "admin").await, 204);
    assert_eq!(causes(&fleet).await, ["wrong_text"]);
}

/// Stands in for a proxy from before findings, by relaying every other route.
async fn without_findings(proxy: &Proxy) -> String {
    let (client, base) = (proxy.client.clone(), proxy.url(""));
    let relay = async move |head: http::request::Parts, body: bytes::Bytes| {
        if head.uri.path().starts_with("/findings") {
            return (http::StatusCode::NOT_FOUND, bytes::Bytes::new());
        }
        let request = client.request(head.method, format!("{base}{}", head.uri));
        let reply = request.headers(head.headers).body(body).send().await.unwrap();
        (reply.status(), reply.bytes().await.unwrap())
    };
    let listener = tokio::net::TcpListener::bind("127.0.0.1:0").await.unwrap();
    let address = listener.local_addr().unwrap().to_string();
    let service =
        hyper::service::service_fn(move |request: http::Request<hyper::body::Incoming>| {
            let relay = relay.clone();
            async move {
                let (head, body) = request.into_parts();
                let body = axum::body::to_bytes(axum::body::Body::new(body), usize::MAX).await?;
                Ok::<_, axum::Error>(axum::response::IntoResponse::into_response(
                    relay(head, body).await,
                ))
            }
        });
    tokio::spawn(async move {
        while let Ok((stream, _)) = listener.accept().await {
            let stream = hyper_util::rt::TokioIo::new(stream);
            let server = hyper::server::conn::http1::Builder::new();
            tokio::spawn(server.serve_connection(stream, service.clone()));
        }
    });
    address
}

#[tokio::test]
async fn verify_works_against_a_proxy_that_takes_no_findings() {
    let fleet = Fleet::of(2, READ, &[], |_| ()).await;
    fleet.prefills[0].set_link(&fleet.decodes[0], Link::Corrupt);
    let (sound, output) = run(command(&["verify", "--url", &without_findings(&fleet).await])).await;
    assert!(!sound && output.contains("3 sound, 1 broken"), "{output}");
    assert!(!output.contains("taken") && !output.contains("cannot tell"), "{output}");
}
