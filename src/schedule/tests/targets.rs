//! Whom targets let go first, and which engines they may lend.

use super::*;
use crate::schedule::Targets;

const TARGETS: Targets =
    Targets { ttft: Some(Duration::from_secs(2)), tpot: Some(Duration::from_millis(50)) };

fn timed(tokens: u64) -> Demand {
    Demand { targets: TARGETS, ..demand(tokens) }
}

/// Its decode takes one sequence, and has it.
fn full_rig(prefill_version: &str) -> (Rig, Ticket) {
    let options = Options { targets: TARGETS, max_sequences: Some(1), ..Options::default() };
    let mut rig = Rig::with(options);
    for (number, role) in [(1, Role::Prefill), (2, Role::Decode)] {
        let mut engine = test_instance(number, role, prefill_version, |ping| {
            ping.mode = crate::moriio::Mode::Write;
        });
        engine.profile.capacity.rank_tokens = Some(1_000_000);
        rig.add(engine);
    }
    let first = rig.place(&timed(100)).ticket;
    rig.report(first, Progress::Prefilled(PromptUsage::default()));
    (rig, first)
}

#[test]
fn a_prefill_is_lent_for_a_trial_and_no_more_until_it_shows_its_speed() {
    let (mut rig, _) = full_rig("0.36.0");
    (0..10).for_each(|_| _ = rig.enqueue(&timed(100)));
    assert!(rig.poll().is_empty(), "none is late yet");
    rig.pass(2000);
    let lent = rig.poll();
    assert_eq!(lent.len(), Options::default().params.trial_sequences as usize);
    assert!(lent.iter().all(|x| x.reason == Reason::DecodesFull));
    assert!(lent.iter().all(|x| ranks_of(x)[1].instance.id == InstanceId(1)));
}

#[test]
fn nothing_is_lent_to_a_request_with_no_target_or_by_a_version_that_cannot_serve_alone() {
    for (version, demand) in [("0.36.0", demand(100)), ("0.27.0", timed(100))] {
        let (mut rig, _) = full_rig(version);
        rig.enqueue(&demand);
        rig.pass(60_000);
        assert!(rig.poll().is_empty(), "{version}");
    }
}

#[test]
fn a_late_request_gives_way_but_does_not_starve() {
    let (mut rig, mut running) = full_rig("0.27.0");
    let late = rig.enqueue(&timed(100));
    rig.pass(2000);
    let passed_by = (0..100).position(|_| {
        rig.enqueue(&timed(100));
        rig.finish(running);
        running = rig.poll()[0].ticket;
        running == late
    });
    assert!(passed_by.is_some_and(|others| (5..=10).contains(&others)), "{passed_by:?}");
}
