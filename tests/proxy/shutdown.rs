//! Signals.

use serde_json::json;

use crate::sim::Fault;
use crate::support::*;

#[tokio::test]
async fn running_requests_finish_and_then_it_exits() {
    let mut fleet = Fleet::pair(READ).await;
    fleet.decodes[0].set_scheduling(false);
    let request = completion(json!({"stream": true}));
    let answer = fleet.begin(&request);
    eventually("decode has it", async || fleet.decodes[0].waiting() == 1).await;
    fleet.terminate();
    eventually("it is not ready", async || fleet.get("/ready").await.status == 503).await;
    assert_eq!(fleet.get("/health").await.headers["connection"], "close");
    fleet.decodes[0].set_scheduling(true);
    assert_eq!(answer.await.unwrap().text(), expected(&request));
    assert!(fleet.proxy.exit_status().await.success());
}

#[tokio::test]
async fn it_frees_blocks_before_it_exits() {
    let mut fleet = Fleet::pair(READ).await;
    fleet.prefills[0].set_scheduling(false);
    let client = fleet.begin(&completion(json!({})));
    eventually("prefill has it", async || fleet.prefills[0].waiting() == 1).await;
    client.abort();
    fleet.terminate();
    fleet.logged("stopping").await;
    fleet.prefills[0].set_scheduling(true);
    assert!(fleet.proxy.exit_status().await.success());
    eventually("the blocks are free", async || fleet.prefills[0].pinned() == 0).await;
}

#[tokio::test]
async fn the_drain_ends_at_its_deadline_or_at_a_second_signal() {
    for (seconds, signals) in [("0.2", 1), ("600", 2)] {
        let mut fleet = Fleet::of(1, READ, &["--shutdown-timeout-secs", seconds], |_| ()).await;
        fleet.decodes[0].inject(Fault::SilentAfter(1));
        let reply = fleet
            .request("/v1/completions", &completion(json!({"stream": true})))
            .send()
            .await
            .unwrap();
        for _ in 0..signals {
            fleet.terminate();
            fleet.logged("stopping").await;
        }
        assert!(fleet.proxy.exit_status().await.success());
        assert!(Answer::read(reply).await.aborted);
    }
}
