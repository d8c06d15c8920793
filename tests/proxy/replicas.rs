//! Several proxies, of which the engines ping one.

mod group;
mod hints;

use serde_json::json;

use crate::support::*;

/// Each is told of all, itself too, as it would be by a headless Service.
async fn replica(hosts: &[String], index: usize) -> Proxy {
    let peers: Vec<_> = hosts.iter().map(|host| format!("{host}:26367")).collect();
    Proxy::start(&[
        "--host",
        &hosts[index],
        "--service-discovery-port=26367",
        "--peer",
        &peers.join(","),
        "--forget-after-secs=1",
    ])
    .await
}

#[tokio::test]
async fn a_sibling_learns_the_fleet_and_outlives_the_one_that_is_pinged() {
    let hosts = [(); 2].map(|()| own_loopback().to_string());
    let mut fleet = Fleet::behind(replica(&hosts, 0).await, [prefill(WRITE), decode(WRITE)]).await;
    let sibling = replica(&hosts, 1).await;
    for engine in fleet.engines() {
        sibling.sees(engine, "serving").await;
    }
    drop(std::mem::replace(&mut fleet.proxy, sibling));
    // With a loop, the sibling would go on hearing its own relays.
    eventually("pings have stopped", async || {
        fleet.workers().await["workers"][0]["last_ping_secs"].as_f64() > Some(2.0)
    })
    .await;
    fleet.assert_completes(json!({})).await;
}

#[tokio::test]
async fn a_relayed_ping_is_checked_against_its_first_sender() {
    let fleet = Fleet::pair(READ).await;
    let proxy = Proxy::start(&["--allow-instance=127.0.0.1"]).await;
    let ping = rmp_serde::to_vec(&fleet.prefills[0].ping()).unwrap();
    let socket = proxy.send_frame(b"\x81\xa4type\xa5HELLO");
    socket
        .send_multipart([&b"moriio-proxy relay 1"[..], b"other", b"127.0.0.7", &ping], 0)
        .unwrap();
    proxy.logged("its sender 127.0.0.7 is outside").await;
    assert_eq!(proxy.workers().await["workers"], json!([]));
}
