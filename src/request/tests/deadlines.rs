//! Each deadline, to the second, at the default settings.

use std::time::Duration;

use super::run::{Run, TIMEOUT};
use crate::attempt::Ticket;
use crate::moriio::Mode::{self, Read, Write};
use crate::moriio::Role::{Decode, Prefill};
use crate::request::Input;
use crate::schedule::Shape;

const FIRST: Ticket = Ticket(0);
const SECOND: Duration = Duration::from_secs(1);
const HOUR: Duration = Duration::from_secs(3600);

fn prefilling(mode: Mode, minor: u32, streamed: bool, max_attempts: u32) -> Run {
    let mut run = Run::new(mode, minor, streamed, max_attempts);
    run.proceed();
    run
}

fn hand_off(mut run: Run) -> Run {
    run.finish_prefill(FIRST);
    run.deliver_hand_off(FIRST);
    run.proceed();
    run
}

fn start_decode(run: &mut Run) {
    run.transfers.get_mut(&FIRST).unwrap().start_decode(run.world.now);
}

fn fails_after(mut run: Run, time: Duration, setting: &str) {
    run.pass(time - SECOND);
    assert_eq!(run.result, None);
    run.pass(SECOND);
    let told = run.result.unwrap().unwrap_err();
    assert!(told.starts_with("504") && told.contains(setting), "{told}");
}

#[test]
fn a_silent_leg_times_out_and_names_its_setting() {
    fails_after(prefilling(Read, 35, false, 1), TIMEOUT, "prefill_timeout_secs");
    for streamed in [false, true] {
        // This version never frees a hand-off, so no earlier deadline applies.
        let run = hand_off(prefilling(Read, 21, streamed, 1));
        fails_after(run, TIMEOUT, "first_token_timeout_secs");
    }
}

#[test]
fn a_hand_off_is_given_up_at_nine_tenths_of_the_defer_timeout() {
    for (mode, minor, streamed, next) in [
        (Read, 35, true, Shape::Pair),
        (Read, 30, true, Shape::Single(Prefill)),
        (Read, 35, false, Shape::Single(Decode)),
        (Read, 32, false, Shape::Single(Prefill)),
        (Write, 35, true, Shape::Pair),
        (Write, 30, false, Shape::Single(Prefill)),
    ] {
        let mut run = hand_off(prefilling(mode, minor, streamed, 4));
        run.pass(53 * SECOND);
        assert!(run.submitted.is_none());
        run.pass(SECOND);
        run.proceed();
        assert_eq!(run.placements, [Shape::Pair, next], "{mode:?} 0.{minor} {streamed}");
    }
}

#[test]
fn a_long_healthy_generation_outlives_every_deadline() {
    for mode in [Read, Write] {
        let mut run = hand_off(prefilling(mode, 35, false, 1));
        start_decode(&mut run);
        run.world.engines_work = true;
        run.world.evidence.started_by = Some(run.world.now + 10 * SECOND);
        run.world.evidence.likely_started = true;
        run.pass(HOUR);
        run.deliver_output((FIRST, Decode));
        assert_eq!(run.result, Some(Ok(Decode)));
    }
}

#[test]
fn a_slow_prefill_uses_up_none_of_the_defer_timeout() {
    let mut run = prefilling(Read, 35, true, 1);
    run.pass(200 * SECOND);
    let mut run = hand_off(run);
    run.pass(50 * SECOND);
    start_decode(&mut run);
    run.deliver_output((FIRST, Decode));
    assert_eq!(run.result, Some(Ok(Decode)));
}

#[test]
fn a_hand_off_that_came_during_a_pause_is_not_sent_to_decode() {
    let mut run = prefilling(Read, 35, true, 4);
    run.finish_prefill(FIRST);
    run.world.now += 70 * SECOND;
    run.handle(Input::Timeout);
    run.deliver_hand_off(FIRST);
    run.proceed();
    assert!(!run.links.contains_key(&(FIRST, Decode)));
    assert_eq!(run.placements, [Shape::Pair, Shape::Pair]);
}

#[test]
fn an_unproven_write_is_given_time_for_its_longest_answer_and_no_more() {
    let mut run = hand_off(prefilling(Write, 25, false, 1));
    run.world.engines_work = true;
    // A quarter of a second for each of 1,000 tokens.
    fails_after(run, TIMEOUT + 250 * SECOND, "defer_timeout_secs");
}

#[test]
fn an_overtaken_write_does_not_wait_for_good_on_a_busy_decode() {
    for prefill_died in [false, true] {
        let mut run = hand_off(prefilling(Write, 35, false, 4));
        run.world.engines_work = true;
        run.world.evidence.likely_started = true;
        run.world.prefill_died = prefill_died;
        run.pass(TIMEOUT + 249 * SECOND);
        assert!(run.submitted.is_none());
        run.pass(4 * SECOND);
        run.proceed();
        assert_eq!(run.placements.len(), 2, "{prefill_died}: {:?}", run.result);
    }
}
