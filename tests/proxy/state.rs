//! What the proxy knows outlasts it, and holds only for the engines that it knew.

use std::path::PathBuf;

use serde_json::{Value, json};
use tempfile::TempDir;

use crate::sim::{Engine, LinkCondition};
use crate::support::*;

/// A proxy's own address and home, which it keeps through its restarts.
struct Place {
    home: TempDir,
    host: String,
}

impl Place {
    fn new() -> Self {
        Self { home: tempfile::tempdir().unwrap(), host: own_loopback().to_string() }
    }

    async fn proxy(&self, more: &[&str]) -> Proxy {
        let flags = ["--host", &self.host, "--port=10001", "--service-discovery-port=36367"];
        let mut command = Proxy::checking(&[&flags, more].concat());
        command.env("XDG_STATE_HOME", self.home.path());
        Proxy::spawn(command).await
    }

    async fn fleet(&self, count: usize, read: bool, dp: u32) -> Fleet {
        let specs = (0..count).flat_map(|_| [prefill(read), decode(read)]);
        let fleet =
            Fleet::behind(self.proxy(&[]).await, specs.map(|x| crate::sim::Spec { dp, ..x })).await;
        eventually("all have passed", async || fleet.workers().await["broken_pairs"] == json!([]))
            .await;
        fleet
    }
}

impl Fleet {
    async fn crash(&mut self) {
        self.signal("KILL");
        self.proxy.exit_status().await;
    }

    async fn state_file(&self) -> PathBuf {
        self.workers().await["state_file"].as_str().unwrap().into()
    }

    async fn restored(&self) -> Value {
        self.workers().await["restored"].clone()
    }

    async fn drain(&self, engine: &Engine) {
        assert!(self.cli(&["drain", &engine.address.to_string(), "--force"]).await.0);
    }

    async fn has_saved_a_handshake(&self) {
        let path = self.state_file().await;
        let has_one = async || std::fs::read_to_string(&path).is_ok_and(|x| x.contains("\"port\""));
        eventually("a handshake is saved", has_one).await;
    }
}

#[tokio::test]
async fn a_drain_outlasts_a_crash_and_its_engines_upgrade_until_it_is_resumed() {
    let place = Place::new();
    let mut fleet = place.fleet(2, READ, 1).await;
    let (discovery, name) = (fleet.discovery, fleet.decodes[0].address.to_string());
    fleet.drain(&fleet.decodes[0]).await;
    for is_upgraded in [false, true] {
        fleet.crash().await;
        if is_upgraded {
            let spec = fleet.decodes[0].spec().clone();
            fleet.decodes[0].restart(spec, discovery).await.unwrap();
        }
        fleet.proxy = place.proxy(&[]).await;
        fleet.reaches(&fleet.decodes[0], "draining").await;
        fleet.assert_completes(json!({})).await;
        let (_, shown) = fleet.cli(&["status"]).await;
        assert!(
            shown.contains("From the state file") && shown.contains(&format!("{name} is drained")),
            "{shown}"
        );
    }
    assert!(fleet.cli(&["resume", &name]).await.0);
    fleet.crash().await;
    fleet.proxy = place.proxy(&[]).await;
    fleet.reaches(&fleet.decodes[0], "serving").await;
    assert_eq!(fleet.restored().await, json!([]));
}

#[tokio::test]
async fn a_stale_handshake_is_not_tried_whether_the_engine_restarted_before_the_crash_or_after() {
    for (read, is_before) in [(WRITE, true), (WRITE, false), (READ, false)] {
        let place = Place::new();
        let mut fleet = place.fleet(1, read, 1).await;
        fleet.has_saved_a_handshake().await;
        // No real engine restarts between the two legs of a check.
        eventually("its checks are over", async || fleet.total("checks_total").await >= 2.0).await;
        let discovery = fleet.discovery;
        if !is_before {
            fleet.crash().await;
        }
        let peer = if read { &mut fleet.prefills[0] } else { &mut fleet.decodes[0] };
        peer.restart_on_same_ports(discovery).await.unwrap();
        if is_before {
            eventually("it is seen", async || fleet.problems().await.contains("restarted")).await;
            fleet.crash().await;
        }
        fleet.proxy = place.proxy(&["--pair-wait-secs=0"]).await;
        eventually("it is named", async || fleet.restored().await.to_string().contains("restart"))
            .await;
        assert_eq!(fleet.complete(&completion(json!({}))).await.status, 503);
        assert_eq!(fleet.total("checks_total").await, 0.0);
        fleet.assert_idle().await;
    }
}

#[tokio::test]
async fn a_pair_that_failed_a_long_prompt_must_pass_one_after_a_crash() {
    let place = Place::new();
    let mut fleet = place.fleet(1, READ, 1).await;
    fleet.prefills[0].set_link(&fleet.decodes[0], LinkCondition::CorruptPast(22_000));
    let pin = format!("{}/0 {}/0", fleet.prefills[0].address, fleet.decodes[0].address);
    let report = fleet.request("/findings/wrong_text?tokens=24000", &json!({}));
    assert_eq!(Answer::to(report.header("x-moriio-proxy-pin", pin)).await.status, 204);
    fleet.crash().await;
    fleet.proxy = place.proxy(&[]).await;
    fleet.logged("on the long prompt of about 24000").await;
    assert!(fleet.restored().await.to_string().contains("wrong_text"));
    fleet.prefills[0].set_link(&fleet.decodes[0], LinkCondition::Sound);
    eventually("it is back", async || fleet.get("/ready").await.status == 200).await;
}

#[tokio::test]
async fn yesterdays_fleet_does_not_block_todays_on_the_same_addresses() {
    // With DP an engine has no start time, and only its count of requests shows a restart.
    for dp in [1, 2] {
        let place = Place::new();
        let mut fleet = place.fleet(1, WRITE, dp).await;
        for _ in 0..16 {
            fleet.assert_completes(json!({})).await;
        }
        let path = fleet.state_file().await;
        eventually("the counts are saved", async || {
            let state: Value = serde_json::from_slice(&std::fs::read(&path).unwrap()).unwrap();
            [0, 1].iter().all(|n| state["engines"][n]["http_requests"].as_u64() >= Some(16))
        })
        .await;
        fleet.prefills[0].set_link(&fleet.decodes[0], LinkCondition::Corrupt);
        assert!(!fleet.cli(&["verify"]).await.0);
        fleet.drain(&fleet.decodes[0]).await;
        fleet.crash().await;
        let discovery = fleet.discovery;
        for engine in fleet.prefills.iter_mut().chain(&mut fleet.decodes) {
            engine.restart_on_same_ports(discovery).await.unwrap();
        }
        fleet.proxy = place.proxy(&[]).await;
        fleet.assert_completes(json!({})).await;
        assert_eq!(fleet.restored().await, json!([]));
    }
}

#[tokio::test]
async fn a_file_that_cannot_be_used_is_named_once_and_kept() {
    let place = Place::new();
    let path = place.home.path().join(format!("{}-10001.json", place.host));
    let flag = format!("--state-dir={}", place.home.path().display());
    for (text, cause) in [
        ("", "damaged"),
        (r#"{"state_version": 1, "dra"#, "damaged"),
        (r#"{"state_version": 2}"#, "version 2"),
    ] {
        std::fs::write(&path, text).unwrap();
        let fleet = Fleet::behind(place.proxy(&[&flag]).await, [prefill(READ), decode(READ)]).await;
        fleet.assert_completes(json!({})).await;
        assert!(fleet.problems().await.contains(cause));
        assert_eq!(fleet.lines_with("state file").len(), 1);
        let mut files = std::fs::read_dir(place.home.path()).unwrap().map(|x| x.unwrap().path());
        assert!(files.any(|x| x != path && std::fs::read_to_string(x).is_ok_and(|x| x == text)));
    }
}

#[tokio::test]
async fn a_home_that_cannot_be_written_stops_nothing() {
    let place = Place::new();
    // Permissions do not stop root, and a file in the place of a folder does.
    std::fs::write(place.home.path().join("moriio-proxy"), "").unwrap();
    let fleet = place.fleet(2, READ, 1).await;
    fleet.drain(&fleet.decodes[0]).await;
    fleet.assert_completes(json!({})).await;
    assert!(fleet.problems().await.contains("--state-dir"));
    assert_eq!(fleet.lines_with("state file").len(), 1);
}

#[tokio::test]
async fn proxies_on_other_ports_have_other_files() {
    let place = Place::new();
    let first = place.proxy(&[]).await;
    let second = place.proxy(&["--port=10002", "--service-discovery-port=36368"]).await;
    let paths = [first.workers().await, second.workers().await].map(|x| x["state_file"].clone());
    assert!(
        paths[0] != paths[1]
            && paths[0].as_str().unwrap().starts_with(place.home.path().to_str().unwrap())
    );
}
