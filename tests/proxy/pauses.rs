//! Engines that are slow, or stand still for a while, and are not dead.

use std::time::Duration;

use crate::sim::{Engine, Fault};
use serde_json::json;

use crate::support::*;

/// The legs that clients' requests have caused, without the proxy's own questions.
fn legs(engines: &[Engine]) -> usize {
    let all = engines.iter().flat_map(Engine::legs);
    all.filter(|leg| leg.body["prompt"] != "Are you there?").count()
}

#[tokio::test]
async fn a_request_that_blocks_each_api_server_reaches_two() {
    let fleet = Fleet::of(3, READ, &[], |_| ()).await;
    for _ in 0..3 {
        fleet.assert_completes(json!({})).await;
    }

    fleet.assert_completes(json!({"blocks_a_prefill_secs": 22})).await;
    assert_eq!(legs(&fleet.prefills), 3 + 2);
}

#[tokio::test]
async fn answers_continue_when_every_decode_has_stood_still() {
    let run = async |instances, dp| {
        let fleet = Fleet::of(instances, READ, &["--resume-streams"], |spec| {
            (spec.dp, spec.step) = (dp, Duration::from_millis(5));
        })
        .await;
        let whole = fleet.assert_completes(json!({"max_tokens": 300}));
        let stream = completion(json!({"max_tokens": 300, "stream": true, "n": 2}));
        let pause = async {
            let generated = || fleet.decodes.iter().map(Engine::generated).sum::<u64>();
            eventually("all three generate", async || generated() > 200).await;
            fleet.decodes.iter().for_each(|decode| decode.set_hung(true));
            for decode in fleet.decodes.iter().filter(|x| legs(std::slice::from_ref(x)) > 0) {
                fleet
                    .logged(&format!("{} has had work and shown no progress", decode.address))
                    .await;
            }
            for decode in &fleet.decodes {
                // They wake one by one.
                let probed = decode.health_probes();
                eventually("a second has passed", async || decode.health_probes() > probed + 1)
                    .await;
                decode.set_hung(false);
            }
        };
        let ((), stream, ()) = tokio::join!(whole, fleet.complete(&stream), pause);
        assert!(stream.body.ends_with("[DONE]\n\n") && !stream.body.contains("error"));
        assert_eq!((legs(&fleet.prefills), legs(&fleet.decodes)), (3, 3));
    };
    tokio::join!(run(4, 1), run(1, 4));
}

#[tokio::test]
async fn a_request_that_waits_for_its_grammar_is_left_alone() {
    let fleet = Fleet::of(2, READ, &[], |_| ()).await;
    fleet.prefills.iter().for_each(|x| x.inject(Fault::Stall(Duration::from_secs(12))));
    let slow = fleet.assert_completes(json!({}));
    let only_one = async {
        eventually("it has arrived", async || legs(&fleet.prefills) == 1).await;
        fleet.prefills.iter().for_each(Engine::clear_faults);
    };
    tokio::join!(slow, only_one);
    assert_eq!(legs(&fleet.prefills), 1);
    assert_eq!(fleet.lines_with("no progress"), [""; 0]);
}

#[tokio::test]
async fn a_decode_that_sheds_load_costs_one_prefill_for_each_decode() {
    for (read, decodes) in [(READ, 1), (WRITE, 1), (READ, 2)] {
        let fleet = Fleet::of(decodes, read, &[], |_| ()).await;
        for _ in 0..5 {
            fleet.decodes.iter().for_each(|decode| decode.inject(Fault::Status(503)));
            assert_eq!(fleet.complete(&completion(json!({}))).await.status, 503);
        }
        fleet.assert_clean().await;
        assert_eq!(legs(&fleet.prefills), 5 * decodes);
    }
}
