//! Instances that span nodes or have several ranks.

use std::collections::HashSet;
use std::io::Write;
use std::time::Duration;

use futures_util::{StreamExt, stream};
use serde_json::json;

use crate::sim::{Engine, Spec};
use crate::support::*;

fn ranks_used(engine: &Engine) -> usize {
    let legs = engine.legs();
    legs.iter().map(|leg| leg.rank).collect::<HashSet<_>>().len()
}

/// The build that crashed in the field: TP16 on two nodes, about 0.21, with no usable version.
fn tp16(spec: &mut Spec) {
    spec.hosts.push(own_loopback());
    (spec.tp, spec.minor, spec.max_model_len) = (16, 21, 4096);
    (spec.reported_version, spec.step) = (Some("0.1.dev0".into()), Duration::from_millis(1));
}

#[tokio::test]
async fn tp16_survives_an_evaluation_with_rejections_and_cancellations() {
    for read in MODES {
        // In READ the host list comes from prefill's echo. WRITE needs it before there is one.
        let fleet = Fleet::of(1, read, &[], |spec| {
            tp16(spec);
            spec.pings_its_hosts = !read;
        })
        .await;
        let ask = async |number: usize| match number % 10 {
            3 => assert_eq!(
                fleet.complete(&completion(json!({"max_tokens": 5000}))).await.status,
                400
            ),
            7 => {
                let request = completion(json!({"max_tokens": 40, "stream": number % 20 == 7}));
                let patience = Duration::from_millis(number as u64 % 60);
                let _ = tokio::time::timeout(patience, fleet.complete(&request)).await;
            }
            _ => fleet.assert_completes(json!({})).await,
        };
        stream::iter(0..1319).for_each_concurrent(30, &ask).await;
        fleet.assert_idle().await;
    }
}

#[tokio::test]
async fn tp16_dies_when_the_id_and_the_fields_are_withheld() {
    let params = json!({"do_remote_prefill": true, "transfer_id": "tx-1", "remote_engine_id": "a", "remote_block_ids": [1]});
    let slots = |zmq| format!("___prefill_addr_{zmq}___decode_addr_{zmq}_{}", "0".repeat(32));
    for (header, max_tokens, crash) in [
        ("0123456789abcdef".into(), 4, "Cannot parse peer zmq_address"),
        (slots("tcp://127.0.0.1:5555"), 4, "Malformed zmq_address"),
        // A good header is not enough: the cleanup after a rejection is named by the body.
        (slots("host:127.0.0.1,handshake:1,notify:2"), 5000, "Cannot parse peer zmq_address"),
    ] {
        let fleet = Fleet::of(1, READ, &[], tp16).await;
        let request =
            fleet.client.post(format!("http://{}/v1/completions", fleet.decodes[0].address));
        let body = completion(json!({"kv_transfer_params": params, "max_tokens": max_tokens}));
        Answer::to(request.header("x-request-id", header).json(&body)).await;
        assert!(fleet.fabric.crashes()[0].starts_with(crash), "{:?}", fleet.fabric.crashes());
    }
}

#[tokio::test]
async fn every_dp_rank_gets_traffic_with_unequal_sizes() {
    for read in MODES {
        let specs = [
            Spec { dp: 4, tp: 2, ..prefill(read) },
            Spec { dp: 4, ..prefill(read) },
            Spec { dp: 3, ..decode(read) },
        ];
        let fleet = Fleet::start(&[], specs).await;
        for _ in 0..24 {
            fleet.assert_completes(json!({})).await;
        }
        assert_eq!(fleet.engines().map(ranks_used).collect::<Vec<_>>(), [4, 4, 3]);
        fleet.assert_clean().await;
    }
}

#[tokio::test]
async fn old_read_uses_prefill_rank_0_only_and_says_so() {
    let fleet = Fleet::of(1, READ, &[], |spec| (spec.minor, spec.dp) = (26, 2)).await;
    for _ in 0..4 {
        fleet.assert_completes(json!({})).await;
    }
    assert_eq!(fleet.engines().map(ranks_used).collect::<Vec<_>>(), [1, 2]);
    assert!(fleet.workers().await["problems"][0].as_str().unwrap().contains("rank 0"));
}

#[tokio::test]
async fn configured_hosts_and_ranks_apply() {
    let mut fleet = Fleet::of(1, WRITE, &[], |spec| {
        spec.hosts.push(own_loopback());
        spec.dp = 4;
    })
    .await;
    let mut file = tempfile::NamedTempFile::new().unwrap();
    for (engine, ranks) in fleet.engines().zip([4, 3]) {
        let (address, hosts) = (engine.address, json!(engine.spec().hosts));
        writeln!(
            file,
            "[[instance]]\naddress = '{address}'\nhosts = {hosts}\nusable_dp_ranks = {ranks}"
        )
        .unwrap();
    }
    fleet.proxy = Proxy::start(&["--config", file.path().to_str().unwrap()]).await;
    for engine in fleet.engines() {
        let _socket = fleet.send_ping(&engine.ping());
        fleet.reaches(engine, "serving").await;
    }
    for _ in 0..8 {
        fleet.assert_completes(json!({})).await;
    }
    assert_eq!(fleet.engines().map(ranks_used).collect::<Vec<_>>(), [4, 3]);
}
