//! Checks of pairs, in the background and by `verify`, and what comes of them.

use std::time::Instant;

use futures_util::future::join_all;
use serde_json::{Value, json};

use crate::sim::{Engine, LinkCondition, Noise, Spec};
use crate::support::*;

const OFTEN: &str = "--verify-interval-secs=0.2";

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
async fn corruption_of_long_prompts_takes_a_pair_out_until_it_is_mended() {
    for read in MODES {
        let fleet = Fleet::of(2, read, &[OFTEN, IN_TURN], |spec| spec.max_model_len = 6000).await;
        wait_until_proved(&fleet, 4).await;
        fleet.prefills[0].set_link(&fleet.decodes[0], LinkCondition::CorruptPast(4096));
        wait_for_causes(&fleet, &["wrong_text"]).await;
        assert_first_pair_is_out(&fleet).await;
        fleet.logged("on the long prompt").await;
        fleet.prefills[0].set_link(&fleet.decodes[0], LinkCondition::Sound);
        wait_for_causes(&fleet, &[]).await;
    }
}

#[tokio::test]
async fn verify_takes_a_pair_out_and_brings_it_back() {
    for read in MODES {
        let fleet = Fleet::of(2, read, &[IN_TURN], |_| ()).await;
        fleet.prefills[0].set_link(&fleet.decodes[0], LinkCondition::CorruptPast(4096));
        assert!(fleet.cli(&["verify", "--long-prompt-tokens=0"]).await.0);
        let (sound, output) = fleet.cli(&["verify"]).await;
        assert!(!sound && output.contains("3 sound, 1 broken"), "{output}");
        assert!(
            output.contains("on the long prompt") && output.contains("taken 1 out"),
            "{output}"
        );
        assert_eq!(causes(&fleet).await, ["wrong_text"]);
        assert_first_pair_is_out(&fleet).await;
        fleet.prefills[0].set_link(&fleet.decodes[0], LinkCondition::Sound);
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
        fleet.prefills[0].set_link(&fleet.decodes[0], LinkCondition::CorruptPast(4096));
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
    let problems = fleet.workers().await["problems"].to_string();
    assert!(problems.contains("unproved") && problems.contains("--engine-api-key"), "{problems}");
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

    fleet.prefills[0].set_link(&fleet.decodes[0], LinkCondition::Dead);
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

/// With no option set. The link of the first prefill and the first decode is so from the start.
async fn by_default(specs: impl IntoIterator<Item = Spec>, link: LinkCondition) -> Fleet {
    let mut fleet = Fleet::behind(Proxy::spawn(Proxy::checking(&[])).await, []).await;
    // Tests run on one thread, so no engine answers before its link is set.
    specs.into_iter().for_each(|spec| fleet.add(spec));
    fleet.prefills[0].set_link(&fleet.decodes[0], link);
    fleet
}

#[tokio::test]
async fn with_no_option_no_client_is_answered_by_a_corrupt_pair_at_any_length() {
    let links = [
        LinkCondition::Corrupt,
        LinkCondition::CorruptPast(100),
        LinkCondition::CorruptPast(4096),
        LinkCondition::CorruptPast(40_000),
    ];
    for (read, link) in MODES.into_iter().flat_map(|read| links.map(|link| (read, link))) {
        let fleet = by_default([prefill(read), decode(read), decode(read)], link).await;
        eventually("it is found out", async || {
            let prompts = [1, 20, 500, 5000].map(|times| fresh_prompt().repeat(times));
            join_all(prompts.map(|prompt| fleet.assert_completes(json!({"prompt": prompt})))).await;
            causes(&fleet).await == ["wrong_text"]
        })
        .await;
        assert_first_pair_is_out(&fleet).await;
    }
}

#[tokio::test]
async fn a_prompt_with_more_tokens_than_it_seems_to_have_waits_for_its_check_too() {
    for read in MODES {
        let fleet =
            by_default([prefill(read), decode(read)], LinkCondition::CorruptPast(30_000)).await;
        wait_until_proved(&fleet, 2).await;
        // The simulator counts every byte of an image, and the proxy takes it to be of a usual size.
        let messages = json!([{"role": "user", "content": [{"type": "image_url", "image_url": {"url": format!("data:,{}", "x".repeat(200_000))}}]}]);

        let request = json!({"model": "demo", "messages": messages, "max_tokens": 4});
        let answer = fleet.post("/v1/chat/completions", &request).await;
        assert!(answer.status == 503 && answer.message().contains("wrong text"), "{answer:?}");
        assert_eq!(fleet.metric(r#"retries_total{cause="too_long"}"#).await, Some(1.0));
        fleet.assert_idle().await;
    }
}

#[tokio::test]
async fn a_script_that_polls_ready_is_served_and_a_corrupt_fleet_is_never_ready() {
    for read in MODES {
        let fleet = by_default([prefill(read), decode(read)], LinkCondition::Sound).await;
        eventually("it is ready", async || fleet.get("/ready").await.status == 200).await;
        fleet.assert_completes(json!({"prompt": fresh_prompt().repeat(5000)})).await;

        let fleet = by_default([prefill(read), decode(read)], LinkCondition::Corrupt).await;
        eventually("it is found out", async || {
            assert_eq!(fleet.get("/ready").await.status, 503);
            causes(&fleet).await == ["wrong_text"]
        })
        .await;
    }
}

#[tokio::test]
async fn noisy_engines_stay_in_service_until_their_kv_is_wrong() {
    let faults = [Some(LinkCondition::Corrupt), Some(LinkCondition::CorruptPast(4096)), None];
    for (read, fault) in MODES.into_iter().cycle().zip(faults) {
        let noisy = |spec: &mut Spec| spec.noise = Noise { jitter: 1.0, flips: 0.03 };
        let fleet = Fleet::of(1, read, &["--verify-interval-secs=0.001"], noisy).await;
        eventually("many have run", async || fleet.total("checks_total").await >= 40.0).await;
        assert_eq!(checks(&fleet, "wrong_text").await, 0.0);
        match fault {
            Some(link) => fleet.prefills[0].set_link(&fleet.decodes[0], link),
            None => fleet.prefills[0].drop_kv(),
        }
        wait_for_causes(&fleet, &["wrong_text"]).await;
    }
}

#[tokio::test]
async fn a_shorter_check_does_not_bring_back_a_pair_that_failed_a_longer_one() {
    let fleet = Fleet::of(1, READ, &[OFTEN], |_| ()).await;
    wait_until_proved(&fleet, 2).await;
    fleet.prefills[0].set_link(&fleet.decodes[0], LinkCondition::CorruptPast(22_000));
    assert!(!fleet.cli(&["verify", "--long-prompt-tokens=24000"]).await.0);
    assert!(fleet.cli(&["verify"]).await.0);
    eventually("it is checked again", async || checks(&fleet, "wrong_text").await > 0.0).await;
    assert_eq!(causes(&fleet).await, ["wrong_text"]);
    fleet.prefills[0].set_link(&fleet.decodes[0], LinkCondition::Sound);
    wait_for_causes(&fleet, &[]).await;
}

#[tokio::test]
async fn a_decode_that_had_wrong_kv_gets_a_cache_of_its_own_and_an_old_one_for_every_leg() {
    let salts = async |fleet: &Fleet| {
        let request = completion(json!({"cache_salt": "mine"}));
        for _ in 0..2 {
            assert_eq!(fleet.complete(&request).await.text(), expected(&request));
        }
        let salts_of = |engine: &Engine| {
            let legs = engine.legs().into_iter().filter(|x| x.body["prompt"] == request["prompt"]);
            legs.map(|leg| leg.body["cache_salt"].as_str().unwrap().to_owned()).collect::<Vec<_>>()
        };
        assert_eq!(salts_of(&fleet.prefills[0]), ["mine"; 2]);
        salts_of(&fleet.decodes[0])
    };
    let old = salts(&Fleet::of(1, READ, &[], |spec| spec.minor = 30).await).await;
    assert!(
        old[0] != old[1] && old.iter().all(|x| x.bytes().all(|x| x.is_ascii_hexdigit())),
        "{old:?}"
    );

    let fleet = Fleet::pair(READ).await;
    assert_eq!(salts(&fleet).await, ["mine"; 2]);
    for link in [LinkCondition::Corrupt, LinkCondition::Sound] {
        fleet.prefills[0].set_link(&fleet.decodes[0], link);
        assert_eq!(fleet.cli(&["verify"]).await.0, link == LinkCondition::Sound);
    }
    let fresh = salts(&fleet).await;
    assert!(fresh[0] == fresh[1] && fresh[0] != "mine", "{fresh:?}");
}

#[tokio::test]
async fn a_prefill_whose_kv_kills_decodes_kills_two_at_most() {
    for pace in ["--log-level=info", "--verify-interval-secs=0"] {
        let hybrid = |spec| Spec { is_hybrid: true, ..spec };
        let specs =
            [prefill(READ), prefill(READ)].into_iter().chain(vec![decode(READ); 5]).map(hybrid);
        let fleet =
            Fleet::behind(Proxy::spawn(Proxy::checking(&[pace, IN_TURN])).await, specs).await;
        wait_for_causes(&fleet, &[]).await;
        // Each read that is already under way would kill a decode too.
        let first_checks = if pace.contains("verify") { 0.0 } else { 20.0 };
        eventually("all are checked", async || fleet.total("checks_total").await >= first_checks)
            .await;
        fleet
            .decodes
            .iter()
            .for_each(|decode| fleet.prefills[0].set_link(decode, LinkCondition::Dead));
        eventually("the prefill is out", async || {
            fleet.assert_completes(json!({})).await;
            causes(&fleet).await.contains(&json!("kills_decodes"))
        })
        .await;
        fleet.cli(&["verify"]).await;
        for _ in 0..8 {
            fleet.assert_completes(json!({})).await;
        }
        assert_eq!(fleet.fabric.crashes().len(), 2);
    }
}

#[tokio::test]
async fn checks_leave_no_socket_open_to_an_engine_that_has_gone() {
    let mut fleet =
        by_default([prefill(READ), decode(READ), decode(READ)], LinkCondition::Sound).await;
    wait_until_proved(&fleet, 4).await;
    let port = format!(":{:04X}", fleet.decodes[1].address.port());
    fleet.decodes[1].kill().await;
    const CLOSE_WAIT: &str = "08";
    eventually("none is half closed", async || {
        let table = std::fs::read_to_string("/proc/net/tcp").unwrap();
        let mut sockets = table.lines().map(|line| line.split_whitespace().collect::<Vec<_>>());
        !sockets.any(|socket| socket[2].ends_with(&port) && socket[3] == CLOSE_WAIT)
    })
    .await;
}
