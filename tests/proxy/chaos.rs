//! Seeded chaos: faults, kills, restarts, disconnects and late hand-offs, all at once.
//!
//! One pair is spared, so every request has a healthy pair to end up on.

mod outages;

use std::cell::{Cell, RefCell};
use std::ops::RangeInclusive;
use std::time::Duration;

use fastrand::Rng;
use futures_util::future::{OptionFuture, join};
use futures_util::{FutureExt, StreamExt, stream};
use serde_json::json;

use crate::sim::{Fault, text};
use crate::support::*;

const CLIENTS: usize = 32;
/// Just under the HTTP client's own timeout.
const HANG: Duration = PATIENCE.saturating_sub(Duration::from_secs(1));
const REQUESTS_PER_KILL: usize = 150;
const SHORT_DEFER_TIMEOUT: Duration = Duration::from_secs(3);
/// Long enough for prefill to free a hand-off's blocks.
const TOO_LONG: Duration = Duration::from_millis(3200);
const REQUESTS_PER_LATE_LEG: usize = 100;
const REQUESTS_PER_PAUSE: usize = 10_000;
/// These versions take a release frame, and crash on one that was meant for their previous life.
const DIES_OF_A_STALE_RELEASE: RangeInclusive<u32> = 23..=27;
/// The proxy keeps a frame for an absent engine for up to 3 s. No real engine restarts so fast.
const LONGER_THAN_A_FRAME_WAITS: Duration = Duration::from_secs(5);

#[derive(Debug, Clone, Copy, PartialEq)]
enum Handoffs {
    /// None expires, so any block that is left at the end has leaked.
    InTime,
    /// Some are overtaken until they expire, or expire while the proxy is paused.
    Late,
}

#[derive(Debug, Default)]
struct Tally {
    answered: Cell<usize>,
    broken: Cell<usize>,
    rejected: Cell<usize>,
    left: Cell<usize>,
    /// Refused for having coincided with two deaths.
    suspected: Cell<usize>,
}

fn random_fault(rng: &mut Rng, on_prefill: bool) -> Fault {
    let stall = Fault::Stall(Duration::from_millis(rng.u64(..200)));
    let own = match on_prefill {
        true => {
            vec![Fault::NoHandoff, Fault::EmptyHandoff, Fault::LateReply(Duration::from_millis(30))]
        }
        false => {
            vec![Fault::CutAfter(2), Fault::EndAfter(1), Fault::CutAfter(0), Fault::AbortAfter(0)]
        }
    };
    let common = [Fault::Status(500), Fault::Status(503), Fault::Reset, Fault::ErrorEvent, stall];
    rng.choice([&own[..], &common].concat()).unwrap()
}

async fn client(proxy: &Proxy, mut rng: Rng, tally: &Tally) {
    let (stream, too_long, samples) =
        (rng.bool(), rng.u8(..30) == 0, if rng.u8(..10) == 0 { 2 } else { 1 });
    let tokens = if too_long { 5000 } else { rng.u64(2..9) };
    let prompt = format!("{} {}", "shared ".repeat(rng.usize(..100)), rng.u64(..));
    let request =
        json!({"prompt": prompt, "max_tokens": tokens, "stream": stream, "n": samples, "seed": 0});
    let patience = if rng.u8(..8) == 0 { Duration::from_micros(rng.u64(..60_000)) } else { HANG };
    let Ok(answer) = tokio::time::timeout(patience, proxy.complete(&request)).await else {
        assert!(patience < HANG, "it hangs: {request}, {}", proxy.workers().await);
        return tally.left.update(|n| n + 1);
    };
    let is_suspected = answer.body.contains("Two engines died");
    if is_suspected && answer.status != 200 {
        return tally.suspected.update(|n| n + 1);
    }
    assert_eq!(answer.status, if too_long { 400 } else { 200 }, "{answer:?}");
    if too_long {
        return tally.rejected.update(|n| n + 1);
    }
    for sample in 0..samples {
        let (got, right) =
            (answer.text_of(sample), text::expected(&request["prompt"], sample as i64, tokens));
        assert!(
            got == right || (answer.aborted && right.starts_with(&got)),
            "wrong text: {answer:?}"
        );
    }
    assert_eq!(
        answer.aborted,
        answer.chunks().iter().any(|chunk| chunk.get("error").is_some()),
        "{answer:?}"
    );
    match answer.aborted {
        true if is_suspected => &tally.suspected,
        true => &tally.broken,
        false => &tally.answered,
    }
    .update(|n| n + 1);
}

fn footprint(pid: u32) -> String {
    let status = std::fs::read_to_string(format!("/proc/{pid}/status")).unwrap_or_default();
    let resident =
        status.lines().find_map(|line| line.strip_prefix("VmRSS:")).unwrap_or("?").trim();
    format!(
        "{resident} resident, {} descriptors",
        std::fs::read_dir(format!("/proc/{pid}/fd")).map_or(0, Iterator::count)
    )
}

/// Stops the proxy until every hand-off that it knew of has expired.
async fn pause(proxy: &Proxy) {
    proxy.signal("STOP");
    // The length of the pause is the fault, so there is no condition to wait for.
    tokio::time::sleep(TOO_LONG).await;
    proxy.signal("CONT");
}

async fn chaos(read: bool, minor: u32, handoffs: Handoffs, requests: usize, seed: u64) {
    let late = handoffs == Handoffs::Late;
    let defer_timeout = if late { SHORT_DEFER_TIMEOUT } else { PATIENCE };
    let defer_flag = format!("--defer-timeout-secs={}", defer_timeout.as_secs());
    let flags = ["--max-attempts=6", "--first-token-timeout-secs=15", &defer_flag];
    let mut fleet = Fleet::of(3, read, &flags, |spec| {
        spec.minor = minor;
        spec.max_model_len = 4096;
        spec.step = Duration::from_millis(1);
        spec.defer_timeout = defer_timeout;
    })
    .await;
    // Another replica's legs wait on this decode all the time.
    fleet.decodes[0].defer_for_others(2);
    let victims = RefCell::new(
        [fleet.prefills.split_off(1), fleet.decodes.split_off(1)]
            .into_iter()
            .flatten()
            .collect::<Vec<_>>(),
    );
    let (mut rng, tally) = (Rng::with_seed(seed), Tally::default());
    let (kills, mut killed) = tokio::sync::mpsc::unbounded_channel();
    let turns = stream::iter(0..requests).for_each_concurrent(CLIENTS, |number| {
        if let Some(victim) = rng.choice(victims.borrow().iter()).filter(|_| rng.u8(..8) == 0) {
            victim.inject(random_fault(&mut rng, victim.spec().prefill));
        }
        if number % REQUESTS_PER_KILL == 50 {
            kills.send(rng.usize(..4)).unwrap();
        }
        if late && number % REQUESTS_PER_LATE_LEG == 20 {
            let decodes = victims.borrow();
            let decodes = decodes.iter().filter(|victim| !victim.spec().prefill);
            // Later legs are admitted before this one.
            decodes.take(1).for_each(|decode| decode.inject(Fault::Stall(TOO_LONG)));
        }
        if number > 0 && number % 10_000 == 0 {
            println!("{number} requests: {}", footprint(fleet.pid()));
        }
        let paused = (late && number % REQUESTS_PER_PAUSE == 300).then(|| pause(&fleet));
        join(OptionFuture::from(paused), client(&fleet, rng.fork(), &tally)).map(drop)
    });
    let restarts = async {
        while let Some(index) = killed.recv().await {
            let mut victim = victims.borrow_mut().remove(index);
            victim.kill().await;
            // A real engine is away for minutes, so the proxy always sees it go.
            fleet.reaches(&victim, "down").await;
            if victim.spec().prefill && DIES_OF_A_STALE_RELEASE.contains(&minor) {
                // Nothing shows when the proxy drops a frame, so there is no condition to wait for.
                tokio::time::sleep(LONGER_THAN_A_FRAME_WAITS).await;
            }
            victim.restart(victim.spec().clone(), fleet.discovery).await.unwrap();
            fleet.reaches(&victim, "serving").await;
            victims.borrow_mut().push(victim);
            while killed.try_recv().is_ok() {}
        }
    };
    tokio::select! {
        () = turns => {}
        () = restarts => unreachable!("the sender lives on"),
    }
    for engine in victims.take() {
        if engine.spec().prefill { &mut fleet.prefills } else { &mut fleet.decodes }.push(engine);
    }
    // Earlier versions cannot free every failed transfer: see docs/versions.md.
    if !late && minor >= if read { 28 } else { 33 } {
        fleet.assert_clean().await
    } else {
        fleet.assert_idle().await
    }
    println!(
        "read {read}, 0.{minor}: {tally:?}, {} retries; {}",
        fleet.total("retries_total").await,
        footprint(fleet.pid())
    );
    let late_handoffs = fleet.metric(r#"retries_total{cause="late_handoff"}"#).await;
    assert!(!(late && read) || late_handoffs > Some(0.0));
    assert!(tally.answered.get() > requests / 2 && fleet.total("retries_total").await > 0.0);
}

#[tokio::test]
async fn read_fleets_keep_the_invariants() {
    for minor in [19, 21, 23, 25, 28, 31, 35] {
        chaos(READ, minor, Handoffs::InTime, 400, minor.into()).await;
    }
}

#[tokio::test]
async fn write_fleets_keep_the_invariants() {
    for minor in [19, 21, 23, 25, 28, 33, 35] {
        chaos(WRITE, minor, Handoffs::InTime, 400, minor.into()).await;
    }
}

#[tokio::test]
async fn late_hand_offs_keep_the_invariants() {
    for (read, minor) in [(READ, 25), (READ, 31), (READ, 35), (WRITE, 30), (WRITE, 35)] {
        chaos(read, minor, Handoffs::Late, 400, minor.into()).await;
    }
}
