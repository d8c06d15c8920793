//! DP instances on several nodes, of which a ping names only the head.

use std::collections::BTreeSet;

use crate::sim::{Engine, Spec};
use serde_json::json;

use crate::support::*;

fn on_two_nodes(spec: &mut Spec) {
    spec.hosts.push(own_loopback());
    spec.dp = 4;
}

/// Sends requests until each engine has had legs on this many ranks.
async fn uses_ranks(fleet: &Fleet, wanted: [usize; 2]) {
    let used = |x: &Engine| x.legs().iter().filter_map(|x| x.rank).collect::<BTreeSet<_>>().len();
    let mut sent = 0;
    eventually(&format!("{wanted:?} ranks are used"), async || {
        fleet.assert_completes(json!({"stream": sent % 2 == 0})).await;
        sent += 1;
        sent > 16 && fleet.engines().map(used).eq(wanted)
    })
    .await;
    fleet.assert_clean().await;
}

async fn problems(fleet: &Fleet) -> String {
    fleet.workers().await["problems"].to_string()
}

fn table(engine: &Engine) -> String {
    let (address, hosts) = (engine.address, json!(engine.spec().hosts));
    format!("[[instance]]\naddress = '{address}'\nhosts = {hosts}\n")
}

/// With a config file that has no table yet.
async fn reloadable(read: bool, edit: impl Fn(&mut Spec)) -> (Fleet, tempfile::NamedTempFile) {
    let file = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&file, "config_version = 1").unwrap();
    (Fleet::of(1, read, &["--config", file.path().to_str().unwrap()], edit).await, file)
}

#[tokio::test]
async fn every_rank_is_used_with_no_table() {
    for (read, pings, publishes) in
        [(READ, false, false), (READ, true, false), (WRITE, true, false), (WRITE, false, true)]
    {
        let fleet = Fleet::of(1, read, &[], |spec| {
            on_two_nodes(spec);
            (spec.pings_its_hosts, spec.publishes_events) = (pings, publishes && !spec.prefill);
        })
        .await;
        uses_ranks(&fleet, [4, 4]).await;
        let hosts = json!(fleet.prefills[0].spec().hosts);
        eventually("its nodes show", async || {
            fleet.workers().await["workers"][0]["hosts"] == hosts
        })
        .await;
        assert_eq!(problems(&fleet).await, "[]");
    }
}

#[tokio::test]
async fn a_write_decode_serves_on_its_head_until_a_table_names_the_rest() {
    let (fleet, file) = reloadable(WRITE, on_two_nodes).await;
    let said = problems(&fleet).await;
    assert!(said.contains("only 2 of 4 DP ranks") && said.contains("--kv-events-config"), "{said}");
    uses_ranks(&fleet, [4, 2]).await;

    std::fs::write(&file, table(&fleet.decodes[0])).unwrap();
    assert!(fleet.reload().await);
    uses_ranks(&fleet, [4, 4]).await;
    assert_eq!(problems(&fleet).await, "[]");
}

#[tokio::test]
async fn a_table_that_matches_no_ping_is_named_and_misleads_nobody() {
    let (fleet, file) = reloadable(WRITE, on_two_nodes).await;
    let stale = format!("{}:1", own_loopback());
    let current = fleet.decodes[0].address.to_string();
    std::fs::write(&file, table(&fleet.decodes[0]).replace(&current, &stale)).unwrap();
    assert!(fleet.reload().await);
    assert!(problems(&fleet).await.contains(&format!("{stale}: no engine pings")));
    uses_ranks(&fleet, [4, 2]).await;
}

#[tokio::test]
async fn with_a_server_on_each_node_every_rank_is_reached_through_its_own() {
    for read in MODES {
        let (fleet, file) = reloadable(read, |spec| {
            on_two_nodes(spec);
            spec.has_server_a_node = true;
        })
        .await;
        assert!(problems(&fleet).await.contains("each node has its own HTTP server"));
        uses_ranks(&fleet, [2, 2]).await;

        std::fs::write(&file, fleet.engines().map(table).collect::<String>()).unwrap();
        assert!(fleet.reload().await);
        uses_ranks(&fleet, [4, 4]).await;
        Answer::to(fleet.client.post(fleet.url("/reset_prefix_cache"))).await;
        let resets =
            |x: &Engine| x.legs().iter().filter(|x| x.path == "/reset_prefix_cache").count();
        assert!(fleet.engines().map(resets).eq([2, 2]));
    }
}

#[tokio::test]
async fn a_dead_node_takes_its_instance_down_until_all_of_it_restarts() {
    for (read, publishes) in [(WRITE, true), (READ, true), (READ, false)] {
        let mut fleet = Fleet::of(2, read, &[], |spec| {
            on_two_nodes(spec);
            spec.publishes_events = publishes;
        })
        .await;
        let probed = fleet.decodes[0].health_probes();
        eventually("its nodes are watched", async || fleet.decodes[0].health_probes() > probed + 1)
            .await;
        fleet.decodes[0].kill_other_nodes();
        if publishes {
            fleet.reaches(&fleet.decodes[0], "down").await;
            let gone = format!("its node {} is gone", fleet.decodes[0].spec().hosts[1]);
            assert!(fleet.workers().await.to_string().contains(&gone));
        }
        for _ in 0..16 {
            fleet.assert_completes(json!({})).await;
        }
        fleet.reaches(&fleet.decodes[0], "down").await;

        let mut moved = fleet.decodes[0].spec().clone();
        moved.hosts[1] = own_loopback();
        fleet.decodes[0].restart(moved, fleet.proxy.discovery).await.unwrap();
        eventually("its new node serves", async || {
            fleet.assert_completes(json!({})).await;
            fleet.decodes[0].legs().iter().any(|leg| leg.rank == Some(3))
        })
        .await;
        fleet.assert_idle().await;
    }
}
