//! How long requests took, in buckets, and whether that was within their targets.

use std::collections::BTreeMap;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::moriio::Role;
use crate::schedule::Targets;

/// A figure that is read from a bucket is within 2.2%.
const BUCKETS_AN_OCTAVE: f64 = 16.0;

/// A size or a time, by its logarithm.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct LogBucket(i16);

impl LogBucket {
    pub fn of(value: f64) -> Self {
        Self((value.clamp(1e-4, 1e7).log2() * BUCKETS_AN_OCTAVE).round() as i16)
    }

    pub fn value(self) -> f64 {
        (f64::from(self.0) / BUCKETS_AN_OCTAVE).exp2()
    }
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Timeliness {
    InTime,
    MissedTtft,
    /// And not the first token's.
    MissedTpot,
    Failed,
}

impl Timeliness {
    pub const ALL: [Self; 4] = [Self::InTime, Self::MissedTtft, Self::MissedTpot, Self::Failed];

    fn of(ttft: f64, tpot: Option<f64>, targets: Targets) -> Self {
        let misses =
            |time, target: Option<Duration>| target.is_some_and(|x| time > Some(x.as_secs_f64()));
        match (misses(Some(ttft), targets.ttft), misses(tpot, targets.tpot)) {
            (true, _) => Self::MissedTtft,
            (_, true) => Self::MissedTpot,
            _ => Self::InTime,
        }
    }

    /// A metric label.
    pub fn name(self) -> &'static str {
        match self {
            Self::InTime => "in_time",
            Self::MissedTtft => "missed_ttft",
            Self::MissedTpot => "missed_tpot",
            Self::Failed => "failed",
        }
    }
}

/// One request's times, in seconds.
#[derive(Debug, Clone, Copy)]
pub struct Timing {
    pub ttft: f64,
    /// `None` for an answer of one token.
    pub tpot: Option<f64>,
    /// The side that took most of each.
    pub sides: [Role; 2],
}

impl Timing {
    pub fn against(&self, targets: Targets) -> Timeliness {
        Timeliness::of(self.ttft, self.tpot, targets)
    }
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
struct LatencyCell {
    ttft: LogBucket,
    tpot: Option<LogBucket>,
    sides: [Role; 2],
    /// By its own targets, if it had any.
    timeliness: Option<Timeliness>,
}

/// In seconds.
#[derive(Debug, Clone, Copy, Serialize, Deserialize)]
pub struct Percentiles {
    pub p50: f64,
    pub p90: f64,
    pub p99: f64,
}

/// By the side that took most of the time.
#[derive(Debug, Default, Serialize, Deserialize)]
pub struct MissShares {
    pub prefill: f64,
    pub decode: f64,
}

/// Shares of the requests that were judged, which add up to 1.
#[derive(Debug, Default, Serialize, Deserialize)]
pub struct Attainment {
    pub requests: u64,
    pub in_time: f64,
    pub missed_ttft: MissShares,
    pub missed_tpot: MissShares,
    pub failed: f64,
}

#[derive(Debug, Clone, Default)]
pub struct Latencies {
    cells: BTreeMap<LatencyCell, u64>,
    /// All that failed, and those of them that had targets.
    failed: [u64; 2],
}

impl Latencies {
    /// `None` is a request that failed.
    pub fn record(&mut self, timing: Option<Timing>, targets: Targets) {
        let Some(timing) = timing else {
            self.failed = [self.failed[0] + 1, self.failed[1] + u64::from(targets.are_set())];
            return;
        };
        let cell = LatencyCell {
            ttft: LogBucket::of(timing.ttft),
            tpot: timing.tpot.map(LogBucket::of),
            sides: timing.sides,
            timeliness: targets.are_set().then(|| timing.against(targets)),
        };
        *self.cells.entry(cell).or_default() += 1;
    }

    pub fn add(&mut self, other: &Self) {
        other.cells.iter().for_each(|(cell, count)| *self.cells.entry(*cell).or_default() += count);
        self.failed = [0, 1].map(|index| self.failed[index] + other.failed[index]);
    }

    pub fn failed(&self) -> u64 {
        self.failed[0]
    }

    pub fn requests(&self) -> u64 {
        self.cells.values().sum::<u64>() + self.failed()
    }

    fn percentiles(&self, time: fn(&LatencyCell) -> Option<LogBucket>) -> Option<Percentiles> {
        let mut counts: Vec<_> =
            self.cells.iter().filter_map(|(x, count)| Some((time(x)?, *count))).collect();
        counts.sort_unstable();
        let all: u64 = counts.iter().map(|(_, count)| count).sum();
        let at = |percent: u64| {
            let mut seen = 0;
            let (bucket, _) = counts.iter().find(|(_, count)| {
                seen += count;
                100 * seen >= percent * all
            })?;
            Some((bucket.value() * 1e4).round() / 1e4)
        };
        Some(Percentiles { p50: at(50)?, p90: at(90)?, p99: at(99)? })
    }

    pub fn ttft(&self) -> Option<Percentiles> {
        self.percentiles(|cell| Some(cell.ttft))
    }

    pub fn tpot(&self) -> Option<Percentiles> {
        self.percentiles(|cell| cell.tpot)
    }

    /// The share of requests whose tokens took at most `seconds` each.
    pub fn share_within_tpot(&self, seconds: f64) -> f64 {
        let slow =
            self.cells.iter().filter(|(cell, _)| cell.tpot.map(LogBucket::value) > Some(seconds));
        1.0 - slow.map(|(_, count)| *count as f64).sum::<f64>() / self.requests().max(1) as f64
    }

    /// By `targets`, or else by each request's own. `None` if no request is judged.
    pub fn attainment(&self, targets: Option<Targets>) -> Option<Attainment> {
        let judge = |cell: &LatencyCell| match targets {
            Some(targets) => {
                Some(Timeliness::of(cell.ttft.value(), cell.tpot.map(LogBucket::value), targets))
            }
            None => cell.timeliness,
        };
        let judged =
            self.cells.iter().filter_map(|(cell, count)| Some((judge(cell)?, cell.sides, *count)));
        let failed = self.failed[usize::from(targets.is_none())];
        let requests = failed + judged.clone().map(|(.., count)| count).sum::<u64>();
        let share = |count: u64| count as f64 / requests as f64;
        let missed = |wanted, time: usize| {
            let [prefill, decode] = [Role::Prefill, Role::Decode].map(|role| {
                share(
                    judged
                        .clone()
                        .filter(|x| x.0 == wanted && x.1[time] == role)
                        .map(|x| x.2)
                        .sum(),
                )
            });
            MissShares { prefill, decode }
        };
        (requests > 0).then(|| Attainment {
            requests,
            in_time: share(judged.clone().filter(|x| x.0 == Timeliness::InTime).map(|x| x.2).sum()),
            missed_ttft: missed(Timeliness::MissedTtft, 0),
            missed_tpot: missed(Timeliness::MissedTpot, 1),
            failed: share(failed),
        })
    }
}
