//! `status`, `verify`, `drain` and `resume`.

use serde_json::json;

use crate::sim::Spec;
use crate::support::*;

#[tokio::test]
async fn status_shows_the_fleet_and_what_is_wrong() {
    let hostile = Spec { models: vec!["\u{1b}[2Jmodel".into()], tp: 2, ..prefill(READ) };
    let fleet = Fleet::start(&[], [hostile, decode(WRITE)]).await;
    let _socket = fleet.send_frame(b"junk");
    fleet.logged("dropped a ping").await;
    let (ready, output) = fleet.cli(&["status"]).await;
    assert!(fleet.cli(&["status", "--alive"]).await.0);
    assert!(!ready && !output.contains('\u{1b}'), "{output}");
    for shown in [
        &fleet.prefills[0].address.to_string(),
        "0.36.0",
        "unpaired",
        "READ mode and the other in WRITE",
        "msgpack",
    ] {
        assert!(output.contains(shown), "{shown} is not in {output}");
    }
}

#[tokio::test]
async fn verify_covers_every_rank_and_names_a_broken_pair() {
    for read in MODES {
        let fleet = Fleet::of(2, read, &[], |spec| spec.dp = 2).await;
        let (sound, output) = fleet.cli(&["verify"]).await;
        assert!(
            sound && output.contains("16 sound, 0 broken") && output.contains(" ms"),
            "{output}"
        );
        fleet.prefills[1].drop_kv();
        let (sound, output) = fleet.cli(&["verify", "--max-pairs=1"]).await;
        assert!(!sound && output.contains("2 sound, 2 broken"), "{output}");
        assert!(
            output.contains(&format!("BROKEN prefill {}/1", fleet.prefills[1].address)),
            "{output}"
        );
        fleet.assert_clean().await;
    }
}

#[tokio::test]
async fn verify_fails_when_there_is_nothing_to_verify() {
    let (sound, output) = Fleet::start(&[], [prefill(READ)]).await.cli(&["verify"]).await;
    assert!(!sound && output.contains("no decode instance"), "{output}");
}

#[tokio::test]
async fn draining_loses_no_request() {
    let fleet = Fleet::of(2, READ, &["--policy=round_robin"], |_| ()).await;
    let (engine, other) = (&fleet.decodes[0], fleet.decodes[1].address.to_string());
    let address = engine.address.to_string();
    engine.set_scheduling(false);
    let answers = [(); 2].map(|()| fleet.begin(&completion(json!({}))));
    eventually("it has a request", async || engine.waiting() == 1).await;
    let meanwhile = async {
        fleet.reaches(engine, "draining").await;
        for _ in 0..4 {
            fleet.assert_completes(json!({})).await;
        }
        engine.set_scheduling(true);
    };
    let drain = ["drain", &address];
    let ((drained, output), ()) = tokio::join!(fleet.cli(&drain), meanwhile);
    assert!(drained && engine.legs().len() == 1 && engine.running() == 0, "{output}");
    for answer in answers {
        assert_eq!(answer.await.unwrap().status, 200);
    }
    assert!(fleet.cli(&["drain", &other]).await.1.contains("No other instance"));
    assert!(fleet.cli(&["resume", &address]).await.0);
    fleet.assert_completes(json!({})).await;
    assert_eq!(engine.legs().len(), 2);
}
