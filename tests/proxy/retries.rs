//! Failures before the first byte.

use std::collections::HashSet;

use serde_json::json;

use crate::sim::Fault;
use crate::support::*;

#[tokio::test]
async fn every_early_fault_is_retried_elsewhere_with_fresh_ids() {
    let common = [Fault::Status(500), Fault::Status(503), Fault::Reset, Fault::ErrorEvent];
    let on_prefill = common
        .into_iter()
        .chain([Fault::NoHandoff, Fault::EmptyHandoff])
        .map(|fault| (true, fault));
    let faults: Vec<_> = on_prefill.chain(common.map(|fault| (false, fault))).collect();
    for (read, stream) in [(READ, false), (READ, true), (WRITE, false), (WRITE, true)] {
        let fleet = Fleet::of(2, read, &["--policy=round_robin"], |_| ()).await;
        for (on_prefill, fault) in &faults {
            let before = fleet.total("retries_total").await;
            if *on_prefill { &fleet.prefills[0] } else { &fleet.decodes[0] }.inject(*fault);
            eventually("the fault is met", async || {
                fleet.assert_completes(json!({"stream": stream})).await;
                fleet.total("retries_total").await > before
            })
            .await;
        }
        fleet.assert_clean().await;
        let legs: Vec<_> = fleet.prefills.iter().flat_map(|engine| engine.legs()).collect();
        let transfers: HashSet<_> = legs
            .iter()
            .map(|leg| leg.body["kv_transfer_params"]["transfer_id"].to_string())
            .collect();
        assert_eq!(transfers.len(), legs.len());
    }
}

#[tokio::test]
async fn a_rejection_is_relayed_and_not_retried_or_held_against_the_engine() {
    for (read, on_prefill) in [(READ, true), (READ, false), (WRITE, true), (WRITE, false)] {
        let fleet = Fleet::pair(read).await;
        let engine = if on_prefill { &fleet.prefills[0] } else { &fleet.decodes[0] };
        for (code, stream) in [(400, false), (400, true), (429, false), (404, true)] {
            engine.inject(Fault::Status(code));
            let answer = fleet.complete(&completion(json!({"stream": stream}))).await;
            assert_eq!((answer.status, answer.message().as_str()), (code, "An injected fault."));
            assert_eq!(answer.headers["content-type"], "application/json");
        }
        assert_eq!(engine.legs().len(), 4);
        fleet.assert_clean().await;
        assert_eq!(fleet.workers().await["recent_failures"], json!([]));
    }
}

#[tokio::test]
async fn a_rejection_in_mid_stream_is_not_held_against_the_engine() {
    let fleet = Fleet::of(2, READ, &[], |_| ()).await;
    for _ in 0..4 {
        fleet.decodes.iter().for_each(|decode| decode.inject(Fault::RejectAfter(1)));
    }
    for _ in 0..8 {
        let answer = fleet.complete(&completion(json!({"stream": true}))).await;
        assert!(answer.body.contains("An injected fault."), "{}", answer.body);
    }
    assert_eq!(fleet.lines_with("ejected"), [""; 0]);
}

#[tokio::test]
async fn killing_an_engine_in_mid_request_loses_nothing() {
    for (read, kill_prefill) in [(READ, true), (READ, false), (WRITE, true), (WRITE, false)] {
        let mut fleet = Fleet::of(2, read, &[], |_| ()).await;
        let victim = |fleet: &Fleet| {
            if kill_prefill { fleet.prefills[0].waiting() } else { fleet.decodes[0].waiting() }
        };
        if kill_prefill { &fleet.prefills[0] } else { &fleet.decodes[0] }.set_scheduling(false);
        let requests: Vec<_> = (0..8).map(|n| completion(json!({"stream": n % 2 == 0}))).collect();
        let answers: Vec<_> = requests.iter().map(|request| fleet.begin(request)).collect();
        eventually("the victim has work", async || victim(&fleet) > 0).await;
        if kill_prefill { &mut fleet.prefills[0] } else { &mut fleet.decodes[0] }.kill().await;
        for (request, answer) in requests.iter().zip(answers) {
            assert_eq!(answer.await.unwrap().text(), expected(request));
        }
        fleet.assert_clean().await;
    }
}

#[tokio::test]
async fn a_write_prefill_that_dies_after_answering_is_noticed() {
    let mut fleet = Fleet::start(&[], [prefill(WRITE), decode(WRITE)]).await;
    fleet.decodes[0].set_scheduling(false);
    let request = completion(json!({"stream": true}));
    let answer = fleet.begin(&request);
    eventually("prefill has answered", async || {
        fleet.metric("prefill_seconds_count").await == Some(1.0)
    })
    .await;
    fleet.add(prefill(WRITE));
    fleet.reaches(&fleet.prefills[1], "serving").await;
    fleet.prefills[0].kill().await;
    fleet.decodes[0].set_scheduling(true);
    assert_eq!(answer.await.unwrap().text(), expected(&request));
    fleet.assert_clean().await;
}

#[tokio::test]
async fn connections_that_an_engine_closed_cost_no_request() {
    let mut fleet = Fleet::of(1, READ, &["--max-attempts=1"], |_| ()).await;
    for _ in 0..3 {
        fleet.assert_completes(json!({})).await;
        // Closed just as it is used again.
        fleet.decodes[0].inject(Fault::Reset);
        fleet.assert_completes(json!({})).await;
        // Closed while idle.
        let discovery = fleet.discovery;
        fleet.decodes[0].restart_on_same_ports(discovery).await.unwrap();
    }
    fleet.assert_clean().await;
}

#[tokio::test]
async fn the_last_failure_is_the_answer() {
    let mut fleet = Fleet::of(1, READ, &["--max-attempts=3"], |_| ()).await;
    (0..3).for_each(|_| fleet.prefills[0].inject(Fault::Status(500)));
    assert_eq!(fleet.complete(&completion(json!({}))).await.message(), "An injected fault.");
    assert_eq!(fleet.prefills[0].legs().len(), 3);
    // It was the only prefill, so it was not ejected.
    assert_eq!(fleet.total("rank_ejected").await, 0.0);
    fleet.decodes[0].set_scheduling(false);
    let answer = fleet.begin(&completion(json!({})));
    eventually("decode has it", async || fleet.decodes[0].waiting() == 1).await;
    fleet.decodes[0].kill().await;
    assert_eq!(answer.await.unwrap().status, 502);
    fleet.assert_clean().await;
}

#[tokio::test]
async fn a_rank_that_keeps_failing_is_ejected_and_comes_back() {
    let fleet = Fleet::of(2, READ, &[], |_| ()).await;
    (0..3).for_each(|_| fleet.prefills[0].inject(Fault::Status(500)));
    eventually("it is ejected and used again", async || {
        fleet.assert_completes(json!({})).await;
        fleet.prefills[0].legs().len() > 3
    })
    .await;
    assert!(
        fleet.logged("ejected").await["message"]
            .as_str()
            .unwrap()
            .contains(&fleet.prefills[0].address.to_string())
    );
}

#[tokio::test]
async fn an_answer_that_the_engine_aborted_is_retried_on_every_route() {
    for read in MODES {
        let fleet = Fleet::pair(read).await;
        for (path, prompt, body) in [false, true].into_iter().flat_map(crate::routes::requests) {
            fleet.decodes[0].inject(Fault::AbortAfter(0));
            let right = crate::sim::text::expected(&body[prompt], 0, 4);
            assert_eq!(fleet.post(path, &body).await.text(), right, "{path} {body}");
        }
        fleet.decodes[0].inject(Fault::AbortAfter(2));
        fleet.assert_completes(json!({})).await;
        fleet.prefills[0].inject(Fault::AbortAfter(0));
        fleet.assert_completes(json!({"max_tokens": 1})).await;
        assert_eq!(fleet.total("retries_total").await, 10.0);
        fleet.assert_clean().await;
    }
}

#[tokio::test]
async fn an_old_stream_that_ends_with_no_token_is_retried() {
    let fleet = Fleet::of(1, READ, &[], |spec| spec.minor = 32).await;
    for usage in [false, true] {
        fleet.decodes[0].inject(Fault::AbortAfter(0));
        let streamed = json!({"stream": true, "stream_options": {"include_usage": usage}});
        fleet.assert_completes(streamed).await;
    }
}
