//! How many requests of the measured mix a fleet can serve within targets, if they arrive at random.
//!
//! A higher rate makes more of them late. The capacity is the most that are in time at any rate.

use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::forecast::{Forecast, Layout};
use super::tally::Tally;
use crate::schedule::Targets;

/// Rates are tried at this many even steps, up to that which fills a side.
const RATES_TRIED: u32 = 200;
/// A prefill is as full as its target allows, when waiting makes this share of requests late.
const LATE_WHEN_FULL: f64 = 0.1;
/// A target that needs emptier prefills than this is not met by adding more.
const LEAST_USEFUL_LOAD: f64 = 0.25;

/// With fewer, the start and the end of a run outweigh the rest.
const FEWEST_ANSWERS: u64 = 50;

/// Requests a minute.
#[derive(Debug, Serialize, Deserialize)]
pub struct Capacity {
    pub now: f64,
    pub with_one_more_prefill: f64,
    pub with_one_more_decode: f64,
}

/// The prefills as one queue with several servers.
pub struct PromptQueue {
    /// For each size of prompt, its share of the requests and the seconds that it may wait.
    slacks: Vec<(f64, f64)>,
    /// The seconds that are left of the prompt under way, as an arrival finds it.
    residual: f64,
}

impl PromptQueue {
    pub fn of(tally: &Tally, target: Duration) -> Option<Self> {
        let all: f64 = tally.uncached.values().map(|count| *count as f64).sum();
        let sizes = tally.uncached.iter().map(|(size, count)| (*count as f64 / all, size.value()));
        let tokens: f64 = sizes.clone().map(|(share, size)| share * size).sum();
        // A burst is placed long before it is computed, so placements would not match the work done.
        let mean = tally.prefill.full_ranks / tally.answers().max(1) as f64;
        let times = sizes.map(|(share, size)| (share, mean * size / tokens));
        // A longer hand-off is a wait for an overloaded decode, which a lower rate would not have.
        let handoff = (tally.streamed.times.handoff.as_secs_f64()
            / tally.streamed.requests.max(1) as f64)
            .min(target.as_secs_f64() / 4.0);
        (all > 0.0 && mean > 0.0).then(|| Self {
            slacks: times
                .clone()
                .map(|(share, time)| (share, target.as_secs_f64() - handoff - time))
                .collect(),
            residual: times.map(|(share, time)| share * time * time).sum::<f64>() / (2.0 * mean),
        })
    }

    /// By Sakasegawa's chance of waiting, and an exponential wait.
    fn in_time(&self, full: f64, ranks: f64) -> f64 {
        let waits = full.powf((2.0 * (ranks + 1.0)).sqrt() - 1.0);
        let wait = self.residual / (ranks * (1.0 - full));
        let possible = self.slacks.iter().filter(|(_, slack)| *slack > 0.0);
        possible.map(|(share, slack)| share * (1.0 - waits * (-slack / wait).exp())).sum()
    }

    /// How full the prefills may be.
    pub fn most_load(&self, ranks: f64) -> f64 {
        let wanted = (1.0 - LATE_WHEN_FULL) * self.in_time(0.0, ranks);
        let mut loads = (1..RATES_TRIED).rev().map(|step| f64::from(step) / f64::from(RATES_TRIED));
        loads
            .find(|full| self.in_time(*full, ranks) >= wanted)
            .unwrap_or(0.0)
            .max(LEAST_USEFUL_LOAD)
    }
}

impl Capacity {
    /// `in_time` is the share that was. `None` if too little was measured.
    pub fn of(forecast: &Forecast, tally: &Tally, targets: Targets, in_time: f64) -> Option<Self> {
        let queue = targets.ttft.and_then(|target| PromptQueue::of(tally, target));
        let good_at = |layout: Layout, rate: f64| {
            let (full, ranks) =
                (forecast.prefill_full_at(layout, rate), forecast.prefill_ranks(layout));
            let first = queue.as_ref().map_or(1.0, |queue| queue.in_time(full, ranks));
            let within = |target: Duration| {
                let slowdown = forecast.slowdown_at(layout, rate).unwrap_or(f64::INFINITY);
                tally.latencies.share_within_tpot(target.as_secs_f64() / slowdown)
            };
            rate * first * targets.tpot.map_or(1.0, within)
        };
        let peak = |layout| {
            let most = forecast.most_rate(layout);
            let rates =
                (1..RATES_TRIED).map(|step| most * f64::from(step) / f64::from(RATES_TRIED));
            rates.map(|rate| good_at(layout, rate)).fold(0.0, f64::max)
        };
        let (now, measured) = (forecast.measured, 60.0 * tally.mean(tally.answers() as f64));
        // Clients that wait for each answer, and a side that is lent, both do better than the model.
        let beyond = (in_time - peak(now)).max(0.0);
        let a_minute = |layout| (measured * (peak(layout) + beyond)).round();
        (tally.answers() >= FEWEST_ANSWERS && tally.latencies.requests() > 0).then(|| Self {
            now: a_minute(now),
            with_one_more_prefill: a_minute(Layout { prefills: now.prefills + 1, ..now }),
            with_one_more_decode: a_minute(Layout { decodes: now.decodes + 1, ..now }),
        })
    }
}
