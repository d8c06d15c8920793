//! What replicas tell each other, and how they fare when they cannot.

use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use futures_util::future::join_all;
use parking_lot::Mutex;
use serde_json::{Value, json};

use super::group::{Network, link};
use crate::sim::LinkCondition;
use crate::support::*;

async fn two() -> (Network, Fleet, Proxy) {
    let network = Network::new(&[]).await;
    let fleet = network.fleet(|_| ()).await;
    let sibling = network.sibling(&fleet).await;
    (network, fleet, sibling)
}

/// Holds a request of the first replica's on a decode, and gives that decode's place in the fleet.
async fn occupy_a_decode(fleet: &Fleet) -> (tokio::task::JoinHandle<Answer>, usize) {
    fleet.decodes.iter().for_each(|decode| decode.set_scheduling(false));
    let held = fleet.begin(&completion(json!({"max_tokens": 200})));
    let busy = || fleet.decodes.iter().position(|decode| decode.waiting() == 1);
    eventually("a decode has it", async || busy().is_some()).await;
    let busy = busy().unwrap();
    fleet.decodes[1 - busy].set_scheduling(true);
    (held, busy)
}

/// Makes sure that `to` has heard all that `from` has done so far, as hints keep their order.
async fn flush(fleet: &Fleet, from: &Proxy, to: &Proxy) {
    for (order, state) in [("drain", "draining"), ("resume", "serving")] {
        from.order(order, &fleet.prefills[0]).await;
        to.sees(&fleet.prefills[0], state).await;
    }
}

fn turn(opening: &str, number: usize) -> Value {
    completion(json!({"prompt": opening.repeat(1000 + number)}))
}

#[tokio::test]
async fn a_siblings_load_is_avoided_until_it_dies_and_that_ages_out() {
    let (_network, fleet, sibling) = two().await;
    let (_held, busy) = occupy_a_decode(&fleet).await;
    sibling.sees_sibling_requests(1).await;
    for _ in 0..4 {
        sibling.assert_completes(json!({})).await;
    }
    assert_eq!(fleet.decodes[busy].legs().len(), 1);
    assert_eq!(sibling.total("rank_requests").await, 0.0);
    fleet.signal("STOP");
    sibling.assert_completes(json!({})).await;
    sibling.sees_sibling_requests(0).await;
    sibling.logged("takes no hints").await;
}

#[tokio::test]
async fn a_conversation_is_appended_whichever_replica_gets_its_turn() {
    let (_network, fleet, sibling) = two().await;
    let opening = fresh_prompt();
    let mut replicas = [&fleet.proxy, &sibling];
    for number in 0..4 {
        let request = turn(&opening, number);
        let answer = replicas[0].complete(&request).await;
        assert_eq!(answer.text(), expected(&request));
        // Later turns may get a pair because the machine is slow.
        assert!(number != 1 || answer.served_by() == "decode");
        flush(&fleet, replicas[0], replicas[1]).await;
        replicas.reverse();
    }
    assert_eq!(fleet.decodes.iter().filter(|decode| decode.legs().is_empty()).count(), 1);
}

#[tokio::test]
async fn a_pair_that_one_replica_finds_broken_is_out_on_both() {
    let network = Network::new(&["--policy=random", "--defer-timeout-secs=20"]).await;
    let fleet = network.fleet(|_| ()).await;
    let sibling = network.sibling(&fleet).await;
    let has_problem = async || sibling.workers().await["problems"] != json!([]);
    fleet.prefills[0].set_link(&fleet.decodes[0], LinkCondition::Dead);
    eventually("the sibling knows", async || {
        fleet.assert_completes(json!({})).await;
        has_problem().await
    })
    .await;
    for _ in 0..20 {
        sibling.assert_completes(json!({})).await;
    }
    assert_eq!(sibling.total("retries_total").await, 0.0);
    fleet.prefills[0].set_link(&fleet.decodes[0], LinkCondition::Sound);
    eventually("the pair is back", async || !has_problem().await).await;
}

#[tokio::test]
async fn a_stored_response_is_its_tenants_alone_on_every_replica() {
    let config = tempfile::NamedTempFile::new().unwrap();
    let tenants = "[[tenant]]\nname = 'a'\nkey = 'key-a'\n[[tenant]]\nname = 'b'\nkey = 'key-b'\n";
    std::fs::write(&config, tenants).unwrap();
    let network = Network::new(&["--config", config.path().to_str().unwrap()]).await;
    let fleet = network.fleet(|_| ()).await;
    let sibling = network.sibling(&fleet).await;
    let mut replicas = [&fleet.proxy, &sibling];
    let mut previous = Value::Null;
    for input in ["a", "b", "c"] {
        let [here, there] = replicas;
        let body = json!({"input": input, "previous_response_id": previous});
        let answer = Answer::to(here.request("/v1/responses", &body).bearer_auth("key-a")).await;
        previous = answer.json()["id"].take();
        let url = there.url(&format!("/v1/responses/{}", previous.as_str().unwrap()));
        let fetch = async |key| Answer::to(there.client.get(&url).bearer_auth(key)).await;
        let fetched = fetch("key-a").await;
        assert_eq!((&fetched.json()["id"], fetched.text()), (&previous, answer.text()));
        assert!(!fetched.body.contains("_addr_"));
        assert_eq!(fetch("key-b").await.status, 404);
        replicas.reverse();
    }
}

#[tokio::test]
async fn a_request_for_a_response_waits_for_a_siblings_word_of_it() {
    let (_network, fleet, sibling) = two().await;
    // With both the request and the hint waiting for it, it may take either first.
    for _ in 0..10 {
        sibling.signal("STOP");
        let id = fleet.post("/v1/responses", &json!({"input": "a"})).await.json()["id"].take();
        let next = json!({"input": "b", "previous_response_id": id});
        let answer = tokio::spawn(Answer::to(sibling.request("/v1/responses", &next)));
        fleet.assert_completes(json!({})).await;
        sibling.signal("CONT");
        assert_eq!(answer.await.unwrap().status, 200);
    }
}

#[tokio::test]
async fn drain_waits_for_the_requests_of_siblings() {
    let (_network, fleet, sibling) = two().await;
    let (_held, busy) = occupy_a_decode(&fleet).await;
    sibling.sees_sibling_requests(1).await;
    let address = fleet.decodes[busy].address.to_string();
    let (is_drained, said) = sibling.cli(&["drain", &address, "--timeout-secs=1"]).await;
    assert!(!is_drained && said.contains("has 1 to finish"), "{said}");
}

#[tokio::test]
async fn both_sides_of_a_partition_serve_and_the_later_order_wins_when_it_heals() {
    let (network, fleet, sibling) = two().await;
    let [prefill, decode] = [&fleet.prefills[0], &fleet.decodes[0]];
    fleet.order("drain", prefill).await;
    sibling.sees(prefill, "draining").await;
    network.set_cut(true);
    for replica in [&fleet.proxy, &sibling] {
        replica.logged("takes no hints").await;
        replica.assert_completes(json!({})).await;
    }
    sibling.order("resume", prefill).await;
    sibling.order("resume", decode).await;
    fleet.order("drain", decode).await;
    network.set_cut(false);
    link([&fleet, &sibling]).await;
    for replica in [&fleet.proxy, &sibling] {
        replica.sees(prefill, "serving").await;
        replica.sees(decode, "draining").await;
    }
    fleet.assert_clean().await;
}

#[tokio::test]
async fn a_new_replica_catches_up() {
    let network = Network::new(&[]).await;
    let fleet = network.fleet(|_| ()).await;
    let response = fleet.post("/v1/responses", &json!({"input": "a"})).await.json();
    let (held, busy) = occupy_a_decode(&fleet).await;
    fleet.order("drain", &fleet.prefills[1]).await;

    let new = network.start(1).await;
    new.sees(&fleet.prefills[0], "serving").await;
    new.sees(&fleet.prefills[1], "draining").await;
    new.sees_sibling_requests(1).await;
    fleet.decodes[busy].set_scheduling(true);
    held.await.unwrap().text();
    let path = format!("/v1/responses/{}", response["id"].as_str().unwrap());
    eventually("it has the response", async || new.get(&path).await.status == 200).await;
}

#[tokio::test]
async fn a_rolling_restart_under_load_fails_no_request_and_keeps_a_drain() {
    let network = Network::new(&["--shutdown-delay-secs=1"]).await;
    let mut fleet = network.fleet(|spec| spec.step = std::time::Duration::from_millis(2)).await;
    let mut sibling = network.sibling(&fleet).await;
    fleet.order("drain", &fleet.decodes[0]).await;
    sibling.sees(&fleet.decodes[0], "draining").await;

    let client = fleet.client.clone();
    let in_service = Mutex::new(vec![fleet.http, sibling.http]);
    let served = AtomicUsize::new(0);
    let user = async || {
        let next = || {
            let all = in_service.lock();
            all.get(served.load(Relaxed) % all.len().max(1)).copied()
        };
        while let Some(address) = next() {
            let request = completion(json!({"stream": true}));
            let post = client.post(format!("http://{address}/v1/completions"));
            assert_eq!(Answer::to(post.body(request.to_string())).await.text(), expected(&request));
            served.fetch_add(1, Relaxed);
        }
    };
    let Fleet { proxy: first, prefills, decodes, .. } = &mut fleet;
    let roll = async {
        for (number, replica) in [first, &mut sibling].into_iter().enumerate() {
            in_service.lock().retain(|address| *address != replica.http);
            replica.terminate();
            assert!(replica.exit_status().await.success());
            *replica = network.start(number).await;
            replica.sees(&decodes[0], "draining").await;
            replica.sees(&decodes[1], "serving").await;
            replica.sees(&prefills[0], "serving").await;
            in_service.lock().push(replica.http);
            let enough = served.load(Relaxed) + 20;
            eventually("both serve", async || served.load(Relaxed) > enough).await;
        }
        in_service.lock().clear();
    };
    tokio::join!(roll, join_all((0..4).map(|_| user())));
    assert!(fleet.decodes[0].legs().is_empty());
    for replica in [&fleet.proxy, &sibling] {
        replica.sees_sibling_requests(0).await;
    }
    fleet.assert_clean().await;
}

#[tokio::test]
async fn a_peer_that_takes_no_hints_is_only_greeted_and_rejects_nothing() {
    let loner = Proxy::start(&[]).await;
    let specs = [prefill(READ), decode(READ)];
    let fleet = Fleet::start(&["--peer", &loner.discovery.to_string()], specs).await;
    fleet.logged("takes no hints").await;
    let before = fleet.total("hint_bytes_total").await;
    fleet.assert_completes(json!({"prompt": "long ".repeat(400_000)})).await;
    assert!(before > 0.0 && fleet.total("hint_bytes_total").await < before + 16_000.0);
    for engine in fleet.engines() {
        loner.sees(engine, "serving").await;
    }
    loner.assert_completes(json!({})).await;
    assert_eq!(loner.total("rejected_pings_total").await, 0.0);
    assert_eq!(loner.lines_with("dropped"), [""; 0]);
}

#[tokio::test]
async fn malformed_hints_are_counted_and_warned_of_once() {
    let (_network, fleet, sibling) = two().await;
    let socket = zmq::Context::new().socket(zmq::DEALER).unwrap();
    socket.set_linger(0).unwrap();
    socket.connect(&format!("tcp://{}:0;{}", sibling.discovery.ip(), fleet.discovery)).unwrap();
    for body in [vec![0xc1], vec![0; 300_000]] {
        socket.send_multipart([&b"moriio-proxy hints 2"[..], &body], 0).unwrap();
    }
    eventually("both are counted", async || fleet.total("rejected_hints_total").await == 2.0).await;
    fleet.logged("dropped hints from").await;
    fleet.assert_completes(json!({})).await;
    assert_eq!(fleet.lines_with("dropped hints from").len(), 1);
}
