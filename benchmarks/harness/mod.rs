//! Drives the real scheduler in model time, against a model of the engines. A run repeats exactly.
//!
//! `docs/design/scheduler.md` has the commands, and what the model leaves out.

mod cell;
mod engine;
mod grid;
mod kv_cache;
mod plain;
mod proxies;
mod rules;
mod run;
mod score;
mod workload;

use std::ops::Range;

use crate::schedule::{AppendOnDecode, Options};
use cell::Cell;
use grid::{MARGIN, PLAIN_RULES, lead, scores};
use rules::RULES;
use run::{Contender, run};
use score::with_targets;

const SEEDS: Range<u64> = 1..4;

fn cells_named(part: &str) -> Vec<Cell> {
    let mut cells = cell::cells();
    cells.retain(|cell| cell.to_string().contains(part));
    assert!(!cells.is_empty(), "no cell has {part:?} in its name");
    cells
}

fn chosen_cells() -> Vec<Cell> {
    cells_named(&std::env::var("CELLS").unwrap_or_default())
}

#[test]
#[ignore = "a benchmark; run it with --release and --nocapture"]
fn every_cell() {
    grid::print_grid(&chosen_cells(), SEEDS);
}

#[test]
#[ignore = "a benchmark; run it with --release and --nocapture"]
fn every_rule() {
    grid::print_gains(&chosen_cells(), Options::default(), &RULES, SEEDS);
}

#[test]
#[ignore = "a benchmark; run it with --release and --nocapture"]
fn every_target() {
    grid::print_target_gains(&chosen_cells(), with_targets(), SEEDS);
}

#[test]
#[ignore = "a benchmark; run it with --release and --nocapture"]
fn overload() {
    for (name, fits) in [
        ("random 8192/128, 2P2D, 8 users", 350.0),
        ("random 1024/2048, 2P2D, 500 users, 500K", 400.0),
        ("chat, 3P2D, 60 users", 100.0),
    ] {
        let rates = [0.5, 0.75, 1.0, 1.25, 2.0].map(|x| x * fits);
        for cell in cells_named(name) {
            let [without, with] =
                [Options::default(), with_targets()].map(|x| grid::sweep(&cell, x, &rates, SEEDS));
            println!(
                "{cell}\n  offered {rates:.0?}\n  good {without:.0?}\n  with targets {with:.0?}"
            );
        }
    }
}

#[test]
fn a_run_repeats_exactly_and_another_seed_differs() {
    let mut cell = cells_named("chat, 3P2D, 200 users, 4 replicas").remove(0);
    cell.seconds = 60.0;
    let [first, again, other] =
        [1, 1, 2].map(|seed| run(&cell, Contender::Ours(Options::default()), seed));
    assert!(first == again && first.digest != other.digest, "{first:?} {again:?} {other:?}");
}

#[test]
fn in_the_quick_cells_ours_is_behind_no_plain_rule_and_short_of_the_limit() {
    let quick = [
        "agents, 1P1D, 36 users",
        "agents, 4P4D, 48 users",
        "agents, 3P3D, 108 users",
        "agents, 4P4D, 144 users, 2 replicas, link cut, WRITE",
        "chat, 3P2D, 150 users",
        "random 1024/2048, 2P2D, 500 users, 500K of KV, READ",
        "random 8192/128, 2P2D, 8 users",
        "few-shot of 2 tasks, 3P3D, 96 users",
    ];
    for cell in quick.into_iter().flat_map(cells_named) {
        let both_ends = [Contender::Ours(Options::default()), Contender::Limit];
        let contenders = both_ends.into_iter().chain(PLAIN_RULES.map(Contender::Plain));
        let jobs: Vec<_> = contenders.map(|contender| (&cell, contender)).collect();
        let [ours, limit, plain @ ..] = &scores(&jobs, 1..2)[..] else { panic!() };
        assert!(plain.iter().all(|x| lead(ours, x) > -MARGIN), "{cell}: {ours:?} {plain:?}");
        assert!(lead(limit, ours) > 0.0, "{cell}: {ours:?} {limit:?}");
    }
}

#[test]
fn on_dp_instances_appends_gain_and_slow_no_stream_much() {
    let never = Options { append_on_decode: AppendOnDecode::Never, ..Options::default() };
    let contenders = [Contender::Ours(Options::default()), Contender::Ours(never)];
    for cell in cells_named("agents, 2P2D, 96 users, DP8") {
        let [ours, never] = &scores(&contenders.map(|x| (&cell, x)), 1..2)[..] else { panic!() };
        assert!(
            lead(ours, never) > 0.0 && ours.mean_tpot < 1.15 * never.mean_tpot,
            "{ours:?} {never:?}"
        );
    }
}

#[test]
fn targets_rescue_a_fleet_of_the_wrong_split() {
    let contenders = [Options::default(), with_targets()].map(Contender::Ours);
    for name in ["random 8192/128, 2P2D, 24 users", "random 1024/2048, 2P2D, 500 users, 500K"] {
        let cell = cells_named(name).remove(0);
        let [without, with] = &scores(&contenders.map(|x| (&cell, x)), 1..2)[..] else { panic!() };
        let gain = with.good_a_minute - without.good_a_minute;
        assert!(gain > without.requests_a_minute / 2.0, "{cell}: {without:?} {with:?}");
    }
}

#[test]
fn with_targets_twice_the_load_that_fits_keeps_most_good_requests() {
    for (name, rate) in [("8192/128, 2P2D, 8 users", 260.0), ("2P2D, 500 users, 500K", 400.0)] {
        let cell = cells_named(name).remove(0);
        let [fits, twice] = grid::sweep(&cell, with_targets(), &[rate, 2.0 * rate], 1..2)[..]
        else {
            panic!()
        };
        assert!(twice > 0.7 * fits && fits > 0.8 * rate, "{cell}: {fits} {twice}");
    }
}
