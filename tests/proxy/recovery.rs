//! Pairs that fail though both engines are healthy, engines that hang, and requests that kill them.

use std::time::Duration;

use futures_util::future::join_all;
use serde_json::{Value, json};

use crate::sim::{Engine, Fault, LinkCondition};
use crate::support::*;

const ROUND_ROBIN: &str = "--policy=round_robin";

impl Fleet {
    /// Streamed and not, all at once.
    async fn assert_serves(&self, requests: usize) {
        join_all((0..requests).map(|n| self.assert_completes(json!({"stream": n % 2 == 0})))).await;
    }

    async fn problem_with(&self, words: &[&str]) {
        let has_all = |x: &Value| words.iter().all(|word| x.as_str().unwrap().contains(word));
        eventually(&format!("a problem has {words:?}"), async || {
            self.workers().await["problems"].as_array().unwrap().iter().any(has_all)
        })
        .await;
    }

    async fn has_no_problem(&self) {
        eventually("no problem is left", async || self.workers().await["problems"] == json!([]))
            .await;
    }

    /// The side whose handshake the other keeps.
    fn peer(&mut self, read: bool) -> &mut Engine {
        if read { &mut self.prefills[0] } else { &mut self.decodes[0] }
    }

    async fn restart_peer(&mut self, read: bool, on_same_ports: bool) {
        let discovery = self.discovery;
        self.peer(read).kill().await;
        self.reaches(if read { &self.prefills[0] } else { &self.decodes[0] }, "down").await;
        let peer = self.peer(read);
        match on_same_ports {
            true => peer.restart_on_same_ports(discovery).await.unwrap(),
            false => peer.restart(peer.spec().clone(), discovery).await.unwrap(),
        }
    }
}

#[tokio::test]
async fn a_restart_on_the_same_ports_is_named_with_its_cure() {
    // With DP, an engine gives no start time, so the restart is a guess until a check fails.
    let cases = [(READ, 1, 35), (WRITE, 1, 35), (READ, 2, 35), (READ, 2, 28)];
    join_all(cases.map(async |(read, dp, minor)| {
        let edit = |spec: &mut crate::sim::Spec| (spec.dp, spec.minor) = (dp, minor);
        let mut fleet = Fleet::of(1, read, &["--pair-wait-secs=0"], edit).await;
        fleet.assert_serves(2).await;
        fleet.restart_peer(read, true).await;
        let names = [&fleet.prefills[0], &fleet.decodes[0]].map(|x| x.address.to_string());
        fleet.problem_with(&[&names[0], &names[1], "restarted", "new handshake_port"]).await;
        assert!(fleet.logged("new handshake_port").await.to_string().contains(&names[1]));
        assert_eq!(fleet.get("/ready").await.status, 503);
        let refused = fleet.complete(&completion(json!({}))).await;
        assert!(
            refused.status == 503 && refused.message().contains("handshake_port"),
            "{refused:?}"
        );
        let (is_ready, shown) = fleet.cli(&["status"]).await;
        assert!(!is_ready && shown.contains("new handshake_port"), "{shown}");
        fleet.restart_peer(read, false).await;
        eventually("it is ready", async || fleet.get("/ready").await.status == 200).await;
        fleet.has_no_problem().await;
        fleet.assert_serves(2).await;
    }))
    .await;
}

#[tokio::test]
async fn no_request_goes_to_a_pair_that_a_restart_has_broken() {
    for read in MODES {
        let mut fleet = Fleet::of(2, read, &["--policy=random"], |_| ()).await;
        fleet.assert_serves(60).await;
        fleet.restart_peer(read, true).await;
        fleet.problem_with(&["restarted"]).await;
        fleet.assert_serves(40).await;
        assert_eq!(fleet.total("retries_total").await, 0.0);
        assert_eq!(fleet.metric(r#"broken_pairs{cause="restart"}"#).await, Some(2.0));
        fleet.assert_clean().await;
    }
}

#[tokio::test]
async fn a_dead_link_costs_no_request_and_no_rank() {
    join_all(MODES.map(async |read| {
        let fleet =
            Fleet::of(2, read, &["--policy=random", "--defer-timeout-secs=20"], |_| ()).await;
        fleet.assert_serves(8).await;
        fleet.prefills[0].set_link(&fleet.decodes[0], LinkCondition::Dead);
        fleet.assert_serves(60).await;
        let names = [&fleet.prefills[0], &fleet.decodes[0]].map(|x| x.address.to_string());
        fleet.problem_with(&[&names[0], &names[1], "transfers"]).await;
        assert_eq!(fleet.lines_with("ejected"), [""; 0]);
        assert_eq!(fleet.metric(r#"retries_total{cause="late_handoff"}"#).await, Some(0.0));
        fleet.prefills[0].set_link(&fleet.decodes[0], LinkCondition::Sound);
        fleet.has_no_problem().await;
        fleet.assert_clean().await;
    }))
    .await;
}

#[tokio::test]
async fn a_prefill_whose_pushes_never_come_is_left_for_a_sound_one() {
    let fleet = Fleet::of(2, WRITE, &[ROUND_ROBIN, "--defer-timeout-secs=15"], |_| ()).await;
    fleet.decodes.iter().for_each(|decode| fleet.prefills[0].set_link(decode, LinkCondition::Dead));
    fleet.assert_serves(8).await;
    let before = fleet.total("retries_total").await;
    assert!(before > 0.0);
    for decode in &fleet.decodes {
        assert_eq!(fleet.lines_with(&format!("ejected {}", decode.address)), [""; 0]);
    }
}

#[tokio::test]
async fn a_decode_that_cuts_every_stream_is_ejected() {
    let fleet = Fleet::of(4, READ, &[], |_| ()).await;
    (0..400).for_each(|_| fleet.decodes[0].inject(Fault::CutAfter(1)));
    let client = async || {
        for _ in 0..50 {
            fleet.complete(&completion(json!({"stream": true}))).await;
        }
    };
    join_all((0..8).map(|_| client())).await;
    fleet.logged(&format!("ejected {}", fleet.decodes[0].address)).await;
    assert!(fleet.decodes[0].legs().len() < 20, "{} broke", fleet.decodes[0].legs().len());
}

#[tokio::test]
async fn what_waits_on_a_hung_engine_moves_and_the_engine_comes_back() {
    let cases =
        [(READ, true, false), (READ, false, false), (WRITE, true, false), (READ, false, true)];
    join_all(cases.map(async |(read, is_prefill, api_too)| {
        let fleet = Fleet::of(2, read, &[ROUND_ROBIN], |_| ()).await;
        fleet.assert_serves(8).await;
        let victim = if is_prefill { &fleet.prefills[0] } else { &fleet.decodes[0] };
        if api_too {
            victim.set_stopped(true)
        } else {
            victim.set_hung(true)
        }
        fleet.assert_serves(8).await;
        assert_eq!(fleet.metric(r#"retries_total{cause="rank_lost"}"#).await, Some(4.0));
        fleet.assert_serves(8).await;
        assert_eq!(fleet.total("retries_total").await, 4.0);
        if !api_too {
            fleet.problem_with(&[&victim.address.to_string(), "no progress"]).await;
        }
        victim.set_stopped(false);
        fleet.has_no_problem().await;
        // A decode that never read its legs releases nothing, which leaves that to `defer_timeout`.
        if api_too { fleet.assert_idle().await } else { fleet.assert_clean().await }
    }))
    .await;
}

#[tokio::test]
async fn what_waits_on_a_hung_write_decode_moves_whatever_the_defer_timeout() {
    let fleet = Fleet::of(2, WRITE, &[ROUND_ROBIN, "--defer-timeout-secs=3600"], |_| ()).await;
    fleet.assert_serves(8).await;
    fleet.decodes[0].set_hung(true);
    fleet.assert_serves(4).await;
    fleet.problem_with(&[&fleet.decodes[0].address.to_string()]).await;
}

#[tokio::test]
async fn an_overtaken_write_whose_prefill_dies_before_its_push_is_retried() {
    let mut fleet = Fleet::start(&[], [prefill(WRITE), decode(WRITE)]).await;
    fleet.decodes[0].inject(Fault::Stall(Duration::from_secs(2)));
    let request = completion(json!({}));
    let answer = fleet.begin(&request);
    eventually("prefill has answered", async || fleet.total("prefill_seconds_count").await == 1.0)
        .await;
    fleet.assert_completes(json!({})).await;
    fleet.add(prefill(WRITE));
    fleet.prefills[0].kill().await;
    assert_eq!(answer.await.unwrap().text(), expected(&request));
    fleet.assert_clean().await;
}

#[tokio::test]
async fn a_long_generation_is_not_taken_for_a_hang() {
    let fleet = Fleet::of(2, READ, &[], |spec| spec.step = Duration::from_millis(100)).await;
    fleet.assert_serves(4).await;
    fleet.assert_completes(json!({"max_tokens": 90})).await;
    assert_eq!(fleet.total("retries_total").await, 0.0);
}

#[tokio::test]
async fn a_poison_request_kills_two_engines_at_most_however_often_it_is_sent() {
    for (read, stream) in [(READ, false), (READ, true), (WRITE, false), (WRITE, true)] {
        let fleet = Fleet::of(4, read, &["--write-order=in_sequence"], |_| ()).await;
        let poison = completion(json!({"prompt": "<poison>", "stream": stream}));
        for _ in 0..3 {
            let answer = fleet.complete(&poison).await;
            assert!(answer.status == 502 && answer.message().contains("Two engines"), "{answer:?}");
        }
        assert_eq!(fleet.fabric.crashes().len(), 2);
        fleet.assert_serves(4).await;
    }
}

#[tokio::test]
async fn a_poison_request_that_kills_both_sides_of_a_write_is_not_tried_again() {
    let fleet = Fleet::of(4, WRITE, &[], |_| ()).await;
    let answer = fleet.complete(&completion(json!({"prompt": "<poison>"}))).await;
    assert!(answer.message().contains("Two engines"), "{answer:?}");
    assert_eq!(fleet.fabric.crashes().len(), 2);
}

#[tokio::test]
async fn a_request_that_hangs_engines_hangs_two_at_most() {
    let fleet = Fleet::of(4, READ, &[ROUND_ROBIN, "--prefill-timeout-secs=8"], |_| ()).await;
    fleet.assert_serves(8).await;
    let answer = fleet.complete(&completion(json!({"prompt": "<hang>"}))).await;
    assert!(answer.message().contains("Two engines"), "{answer:?}");
    assert_eq!(fleet.total("rank_hung").await, 2.0);
}

#[tokio::test]
async fn a_drain_outlasts_being_forgotten_and_a_dead_instance_stays_visible() {
    let mut fleet = Fleet::of(2, READ, &["--forget-after-secs=1"], |_| ()).await;
    let names = [&fleet.decodes[0], &fleet.prefills[0]].map(|engine| engine.address.to_string());
    assert!(fleet.cli(&["drain", &names[0]]).await.0);
    fleet.decodes[0].kill().await;
    fleet.prefills[0].kill().await;
    eventually("both are gone", async || fleet.workers().await["gone"][1].is_object()).await;
    let (_, shown) = fleet.cli(&["status"]).await;
    assert!(shown.contains(&names[1]) && shown.contains("drained until it is resumed"), "{shown}");
    let discovery = fleet.discovery;
    for engine in [&mut fleet.decodes[0], &mut fleet.prefills[0]] {
        engine.restart(engine.spec().clone(), discovery).await.unwrap();
    }
    fleet.reaches(&fleet.decodes[0], "draining").await;
    fleet.reaches(&fleet.prefills[0], "serving").await;
    assert_eq!(fleet.workers().await["gone"], json!([]));

    fleet.decodes[0].kill().await;
    eventually("it is gone", async || fleet.workers().await["gone"][0].is_object()).await;
    assert!(fleet.cli(&["resume", &names[0]]).await.0);
    fleet.decodes[0].restart_on_same_ports(discovery).await.unwrap();
    fleet.reaches(&fleet.decodes[0], "serving").await;
}
