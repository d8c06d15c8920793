//! Drives the real scheduler in model time, against a model of the engines. A run repeats exactly.
//!
//! `docs/harness.md` has the commands, and what the model leaves out.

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
    grid::print_gains(&chosen_cells(), &RULES, SEEDS);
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
