//! Reports of made-up samples, in model time.

use std::time::Duration;

use super::*;
use super::{ModelSample, RoleLoad, RoleSize, Sample};
use crate::fleet::test_instance;
use crate::moriio::Role;
use crate::schedule::{GenerationSums, Targets};

/// Instances of 8 GPUs, how full they are, and the sequences that they serve and that wait.
type Load = (u64, f64, f64, f64);

fn second((count, full, served, waiting): Load) -> (RoleSize, RoleLoad) {
    let ranks = count as f64;
    let load = RoleLoad { ranks, full_ranks: full * ranks, served, ..RoleLoad::default() };
    (
        RoleSize { nodes: 1, instances: count, gpus: 8 * count },
        RoleLoad { waiting_in_proxy: waiting, ..load },
    )
}

fn model(prefill: Load, decode: Load) -> ModelSample {
    let ((prefills, prefill), (decodes, decode)) = (second(prefill), second(decode));
    ModelSample { prefills, decodes, prefill, decode }
}

fn pass(history: &mut History, seconds: usize, model: ModelSample) {
    let instance = test_instance(1, Role::Prefill, "0.35.0", |_| ());
    let name = instance.base_model().to_owned();
    let sample = Sample { seconds: 1.0, models: [(name, model)].into(), ..Sample::default() };
    for _ in 0..seconds {
        history.record_sample(&sample);
        if model.prefill.served > 0.0 {
            history.record_answer(&instance, true, StageTimes::default());
        }
    }
}

fn report(history: &History) -> Report {
    Report::of(
        history,
        &ReportScope { window: Duration::from_secs(300), ..ReportScope::default() },
        |key| Some(format!("{key:?}")),
    )
}

fn advise(model: ModelSample) -> (Limit, Option<(u64, u64)>, f64) {
    let mut history = History::default();
    pass(&mut history, 60, model);
    let advice = report(&history).advice;
    (advice.limit, advice.prefills.zip(advice.decodes), advice.gain.unwrap_or(1.0))
}

const PREFILL_BOUND: (Load, Load) = ((2, 1.0, 6.0, 50.0), (2, 0.1, 8.0, 0.0));
const IDLE: (Load, Load) = ((2, 0.0, 0.0, 0.0), (2, 0.0, 0.0, 0.0));

#[test]
fn the_full_side_is_named_with_the_smallest_change_that_helps() {
    for (prefill, decode, limit, layout, gain) in [
        (PREFILL_BOUND.0, PREFILL_BOUND.1, Limit::Prefill, Some((3, 1)), 1.45..1.55),
        // One decode could not take the load, so no split helps.
        (PREFILL_BOUND.0, (2, 0.5, 8.0, 0.0), Limit::Prefill, Some((3, 2)), 1.45..1.55),
        ((3, 0.2, 1.0, 0.0), (1, 1.0, 100.0, 100.0), Limit::Decode, Some((2, 2)), 1.9..2.01),
        ((1, 0.95, 3.0, 0.0), (1, 1.0, 50.0, 150.0), Limit::Both, Some((2, 2)), 1.9..2.1),
        ((2, 0.1, 0.3, 0.0), (2, 0.4, 20.0, 0.0), Limit::Neither, Some((1, 2)), 1.0..1.01),
        ((1, 0.1, 0.3, 0.0), (1, 0.1, 2.0, 0.0), Limit::Neither, None, 1.0..1.01),
        (PREFILL_BOUND.0, (0, 0.0, 0.0, 0.0), Limit::NoPair, None, 1.0..1.01),
        // Only one of the prefills can take these requests.
        ((2, 0.5, 3.0, 200.0), PREFILL_BOUND.1, Limit::Prefill, None, 1.0..1.01),
        // A check of the proxy's own is no request.
        (IDLE.0, (2, 0.1, 1.0, 0.0), Limit::NoRequests, None, 1.0..1.01),
        (IDLE.0, IDLE.1, Limit::NoRequests, None, 1.0..1.01),
    ] {
        let advice = advise(model(prefill, decode));
        assert_eq!((advice.0, advice.1), (limit, layout), "{prefill:?} {decode:?}");
        assert!(gain.contains(&advice.2), "{prefill:?} {decode:?}: {}", advice.2);
    }
}

#[test]
fn no_gain_is_promised_that_the_clients_would_not_take() {
    for (prefills, decoding) in [(4, 400.0), (1, 0.1), (2, 0.2), (3, 0.3)] {
        let prefill = (prefills, 0.9, 0.92 * prefills as f64, 0.0);
        let advice = advise(model(prefill, (2, 0.01, decoding, 0.0)));
        assert_eq!((advice.0, advice.1), (Limit::Prefill, None), "{prefills}");
    }
}

#[test]
fn a_split_keeps_the_number_of_gpus() {
    let mut fleet = model(PREFILL_BOUND.0, PREFILL_BOUND.1);
    fleet.decodes.gpus *= 2;
    assert_eq!(advise(fleet).1, Some((4, 1)));
}

#[test]
fn a_decode_whose_steps_slow_with_its_batch_is_not_taken_away() {
    for (load_share, layout) in [(0.05, (3, 1)), (0.6, (3, 2))] {
        let mut fleet = model(PREFILL_BOUND.0, PREFILL_BOUND.1);
        slow_down(&mut fleet, 0.02, 0.02 / (1.0 - load_share));
        assert_eq!(advise(fleet).1, Some(layout), "{load_share}");
    }
}

#[test]
fn pauses_and_an_earlier_fleet_are_left_out() {
    let mut history = History::default();
    pass(&mut history, 60, model((3, 0.1, 1.0, 0.0), (1, 1.0, 100.0, 100.0)));
    pass(&mut history, 30, model(PREFILL_BOUND.0, PREFILL_BOUND.1));
    pass(&mut history, 100, model((2, 0.01, 0.1, 0.0), (2, 0.01, 1.0, 0.0)));
    pass(&mut history, 20, model(IDLE.0, (1, 0.0, 0.0, 0.0)));
    let Report { busy_secs, in_flight, prefill, advice, .. } = report(&history);
    assert_eq!((busy_secs, in_flight, prefill.full), (30.0, 64.0, 1.0));
    assert_eq!(advice.limit, Limit::Prefill);

    pass(&mut history, 300, model(IDLE.0, IDLE.1));
    assert_eq!(report(&history).advice.limit, Limit::NoRequests);
}

#[test]
fn nothing_is_kept_for_longer_than_an_hour() {
    let mut history = History::default();
    pass(&mut history, 5, model(IDLE.0, IDLE.1));
    assert_eq!(history.recent(Duration::MAX).count(), 1);
    history.record_sample(&Sample { seconds: 3600.0, ..Sample::default() });
    assert_eq!(history.recent(Duration::MAX).count(), 0);
}

#[test]
fn the_slowest_pair_is_not_one_that_has_only_made_its_handshake() {
    let mut history = History::default();
    pass(&mut history, 1, model(PREFILL_BOUND.0, PREFILL_BOUND.1));
    let prefill = test_instance(1, Role::Prefill, "0.35.0", |_| ());
    let decodes = [2, 3, 4].map(|number| test_instance(number, Role::Decode, "0.35.0", |_| ()));
    for (decode, (count, millis)) in decodes.iter().zip([(9, 250), (5, 500), (1, 2750)]) {
        (0..count)
            .for_each(|_| history.record_handoff(&prefill, decode, Duration::from_millis(millis)));
    }
    let pair = report(&history).slowest_pair.unwrap();
    assert_eq!(pair.decode, format!("{:?}", decodes[1].key));
    assert_eq!((pair.handoffs, pair.handoff_secs, pair.others_handoff_secs), (5, 0.5, Some(0.5)));
}

#[test]
fn saturation_passes_one_with_a_queue_and_falls_when_the_load_does() {
    let mut history = History::default();
    let figures = |history: &History| {
        history.saturation(Targets::default()).iter().map(|x| x.2).collect::<Vec<_>>()
    };
    pass(&mut history, 60, model((2, 1.0, 6.0, 50.0), (2, 0.25, 8.0, 0.0)));
    assert_eq!(figures(&history), [2.0, 0.25]);
    pass(&mut history, 60, model((2, 0.5, 1.0, 0.0), (2, 0.25, 8.0, 0.0)));
    assert_eq!(figures(&history), [0.5, 0.25]);
    // New instances count at once.
    pass(&mut history, 1, model((4, 0.25, 1.0, 0.0), (2, 0.25, 8.0, 0.0)));
    assert_eq!(figures(&history), [0.25, 0.25]);
}

fn slow_down(fleet: &mut ModelSample, floor: f64, tpot: f64) {
    let sequence_seconds = fleet.decode.served;
    fleet.decode.generation = GenerationSums {
        sequence_seconds,
        tokens: sequence_seconds / tpot,
        ..GenerationSums::default()
    };
    fleet.decode.floor = Some(floor);
}

fn targets(ttft: u32, tpot: u32) -> Targets {
    Targets::of_millis(Some(ttft), Some(tpot))
}

#[test]
fn a_decode_whose_tokens_have_slowed_severalfold_or_past_their_target_has_no_room() {
    for (tpot, targets, limit, saturation) in [
        (0.025, Targets::default(), Limit::Neither, 0.26..0.27),
        (0.160, Targets::default(), Limit::Decode, 1.16..1.17),
        (0.025, targets(2000, 25), Limit::Decode, 0.99..1.01),
        // No number of decodes would meet this one.
        (0.025, targets(2000, 10), Limit::Neither, 0.26..0.27),
    ] {
        let mut fleet = model((1, 0.1, 0.3, 0.0), (1, 0.23, 50.0, 0.0));
        slow_down(&mut fleet, 0.02, tpot);
        let mut history = History::default();
        pass(&mut history, 60, fleet);
        let scope = ReportScope { window: LONGEST_WINDOW, targets, ..ReportScope::default() };
        assert_eq!(Report::of(&history, &scope, |_| None).advice.limit, limit, "{tpot}");
        let figure = history.saturation(targets)[1].2;
        assert!(saturation.contains(&figure), "{tpot} {targets:?}: {figure}");
    }
}

#[test]
fn misses_are_counted_by_target_and_side_with_any_targets() {
    let mut history = History::default();
    pass(&mut history, 1, model((1, 0.1, 0.3, 0.0), (1, 0.1, 2.0, 0.0)));
    let sides = [Role::Prefill, Role::Decode];
    for (count, ttft, tpot) in [(60, 0.5, 0.02), (20, 3.0, 0.08), (15, 0.5, 0.08)] {
        let timing = Timing { ttft, tpot: Some(tpot), sides };
        (0..count).for_each(|_| history.record_end(None, Some(timing), targets(2000, 50)));
    }
    (0..5).for_each(|_| history.record_end(None, None, targets(2000, 50)));
    let judged = |targets, by_own_targets| {
        let scope = ReportScope { window: LONGEST_WINDOW, model: None, targets, by_own_targets };
        Report::of(&history, &scope, |_| None)
    };
    let own = judged(targets(1, 1), true);
    let shares =
        own.attainment.map(|x| [x.in_time, x.missed_ttft.prefill, x.missed_tpot.decode, x.failed]);
    assert_eq!(shares, Some([0.6, 0.2, 0.15, 0.05]));
    assert_eq!(own.advice.limit, Limit::Prefill);
    let Percentiles { p50, p90, .. } = own.ttft_secs.unwrap();
    assert!(p50 == 0.5 && (2.93..3.07).contains(&p90), "{p50} {p90}");
    assert_eq!(judged(targets(4000, 100), false).attainment.unwrap().in_time, 0.95);
}
