//! Runs many cells, and prints tables of them.

use std::ops::Range;
use std::sync::Mutex;

use super::cell::Cell;
use super::plain::PlainRule;
use super::rules::Rule;
use super::run::{Contender, run};
use super::score::{Score, with_targets};
use crate::schedule::Options;

pub const PLAIN_RULES: [PlainRule; 3] =
    [PlainRule::RoundRobin, PlainRule::SessionHash, PlainRule::LeastLoaded];
/// A smaller difference between two contenders is none.
pub const MARGIN: f64 = 0.03;
/// A ratio of fewer good requests a minute says nothing.
const FEWEST_GOOD: f64 = 30.0;
/// For each rule and measure, the cells that are run again on other seeds.
const CELLS_CONFIRMED: usize = 3;

/// The mean of each, on all cores.
pub fn scores(jobs: &[(&Cell, Contender)], seeds: Range<u64>) -> Vec<Score> {
    let mut scores = vec![Score::default(); jobs.len()];
    let left = Mutex::new(jobs.iter().zip(&mut scores));
    let next = || left.lock().unwrap().next();
    std::thread::scope(|threads| {
        for _ in 0..std::thread::available_parallelism().map_or(1, usize::from) {
            threads.spawn(|| {
                while let Some(((cell, contender), score)) = next() {
                    let runs = seeds.clone().map(|seed| run(cell, *contender, seed));
                    *score = Score::mean(&runs.collect::<Vec<_>>());
                }
            });
        }
    });
    scores
}

/// By what share the first has more good requests.
pub fn lead(first: &Score, second: &Score) -> f64 {
    (first.good_a_minute - second.good_a_minute) / second.good_a_minute.max(FEWEST_GOOD)
}

fn ttft_saved(first: &Score, second: &Score) -> f64 {
    1.0 - first.mean_ttft / second.mean_ttft
}

pub fn print_grid(cells: &[Cell], seeds: Range<u64>) {
    println!(
        "| Cell | Rule | Good a minute | All | Mean TTFT, s | p99 | TPOT, ms | Cache hits, % | Preemptions | Digest |"
    );
    let plain = PLAIN_RULES.map(|rule| (format!("{rule:?}"), Contender::Plain(rule)));
    let mut contenders = vec![
        ("Ours".into(), Contender::Ours(Options::default())),
        ("Ours, with targets".into(), Contender::Ours(with_targets())),
    ];
    contenders.extend(plain.into_iter().chain([("Limit".into(), Contender::Limit)]));
    for cell in cells {
        let jobs: Vec<_> = contenders.iter().map(|(_, contender)| (cell, *contender)).collect();
        for ((name, _), x) in contenders.iter().zip(scores(&jobs, seeds.clone())) {
            println!(
                "| {cell} | {name} | {:.1} | {:.1} | {:.3} | {:.2} | {:.1} | {:.1} | {:.0} | {:08x} |",
                x.good_a_minute,
                x.requests_a_minute,
                x.mean_ttft,
                x.p99_ttft,
                1e3 * x.mean_tpot,
                1e2 * x.cache_hits,
                x.preemptions,
                x.digest as u32
            );
        }
    }
}

/// Of each cell, with these options.
fn compare(cells: &[&Cell], options: Options, seeds: Range<u64>) -> Vec<Score> {
    scores(&cells.iter().map(|cell| (*cell, Contender::Ours(options))).collect::<Vec<_>>(), seeds)
}

/// Any change moves a busy cell by chance. So one seed picks the cells, and others give the figure.
pub fn print_gains(cells: &[Cell], base: Options, rules: &[Rule], seeds: Range<u64>) {
    println!("| Rule | Measure | Gain, % | Cell |");
    let cells: Vec<_> = cells.iter().collect();
    let with = compare(&cells, base, 0..1);
    let mut confirmed = vec![None; cells.len()];
    for (name, turn_off) in rules {
        let mut options = base;
        turn_off(&mut options);
        let without = compare(&cells, options, 0..1);
        let measures = [("Good requests", lead as fn(&_, &_) -> _), ("Mean TTFT", ttft_saved)];
        for (measure, gain) in measures {
            let first_gain = |cell: &usize| gain(&with[*cell], &without[*cell]);
            let mut best: Vec<_> = (0..cells.len()).collect();
            best.sort_by(|a, b| first_gain(b).total_cmp(&first_gain(a)));
            best.truncate(CELLS_CONFIRMED);
            let again: Vec<_> = best.iter().map(|cell| cells[*cell]).collect();
            let gains =
                best.iter().zip(compare(&again, options, seeds.clone())).map(|(cell, off)| {
                    let on = || compare(&[cells[*cell]], base, seeds.clone())[0];
                    (gain(confirmed[*cell].get_or_insert_with(on), &off), cells[*cell])
                });
            if let Some((gain, cell)) = gains.max_by(|a, b| a.0.total_cmp(&b.0)) {
                println!("| {name} | {measure} | {:.1} | {cell} |", 1e2 * gain);
            }
        }
    }
}

pub fn print_target_gains(cells: &[Cell], options: Options, seeds: Range<u64>) {
    println!(
        "| Cell | Good a minute | With targets | Gain, % | All | With targets | Late first tokens, % | Slow tokens, % |"
    );
    let cells: Vec<_> = cells.iter().collect();
    let [without, with] = [Options::default(), options].map(|x| compare(&cells, x, seeds.clone()));
    for (cell, (without, with)) in cells.iter().zip(without.iter().zip(with)) {
        println!(
            "| {cell} | {:.0} | {:.0} | {:.1} | {:.0} | {:.0} | {:.0} | {:.0} |",
            without.good_a_minute,
            with.good_a_minute,
            1e2 * lead(&with, without),
            without.requests_a_minute,
            with.requests_a_minute,
            1e2 * with.late_first_tokens,
            1e2 * with.slow_tokens
        );
    }
}

/// The good requests a minute of a load that comes at each of these rates.
pub fn sweep(cell: &Cell, options: Options, rates: &[f64], seeds: Range<u64>) -> Vec<f64> {
    let mut cells = vec![cell.clone(); rates.len()];
    cells.iter_mut().zip(rates).for_each(|(cell, rate)| cell.arrivals = Some(*rate));
    compare(&Vec::from_iter(&cells), options, seeds).iter().map(|x| x.good_a_minute).collect()
}
