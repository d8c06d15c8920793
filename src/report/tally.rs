//! Sums for one model over some time. Two of them add up to that of both their times.

use std::collections::BTreeMap;
use std::ops::AddAssign;
use std::time::Duration;

use super::RoleLoad;
use super::latencies::{Latencies, LogBucket};

/// Where the time to an answer's first output went.
#[derive(Debug, Clone, Copy, Default, PartialEq)]
pub struct StageTimes {
    pub queue: Duration,
    pub prefill: Duration,
    /// From prefill's reply on.
    pub handoff: Duration,
    /// On an instance that served it with no partner.
    pub single: Duration,
}

#[derive(Debug, Clone, Copy, Default)]
pub struct StageSums {
    pub requests: u64,
    pub times: StageTimes,
}

impl AddAssign for StageSums {
    fn add_assign(&mut self, other: Self) {
        self.requests += other.requests;
        self.times.queue += other.times.queue;
        self.times.prefill += other.times.prefill;
        self.times.handoff += other.times.handoff;
        self.times.single += other.times.single;
    }
}

/// The prompt tokens of this replica's placements, by its own count.
#[derive(Debug, Clone, Copy, Default)]
pub struct PromptSums {
    pub sequences: u64,
    /// Those of them that one rank of each role served alone.
    pub prefill_alone: u64,
    pub decode_alone: u64,
    pub on_prefills: u64,
    /// Those that a decode got with no prefill, and the part that it was expected to hold.
    pub on_decodes: u64,
    pub held_by_decodes: u64,
    pub reusable: u64,
}

impl AddAssign for PromptSums {
    fn add_assign(&mut self, other: Self) {
        self.sequences += other.sequences;
        self.prefill_alone += other.prefill_alone;
        self.decode_alone += other.decode_alone;
        self.on_prefills += other.on_prefills;
        self.on_decodes += other.on_decodes;
        self.held_by_decodes += other.held_by_decodes;
        self.reusable += other.reusable;
    }
}

#[derive(Debug, Clone, Default)]
pub struct Tally {
    pub seconds: f64,
    pub prefill: RoleLoad,
    pub decode: RoleLoad,
    pub streamed: StageSums,
    pub unstreamed: StageSums,
    pub prompts: PromptSums,
    /// How many prompts had each number of tokens to compute.
    pub uncached: BTreeMap<LogBucket, u64>,
    pub latencies: Latencies,
}

impl Tally {
    pub fn of<'a>(parts: impl IntoIterator<Item = &'a Self>) -> Self {
        let mut sum = Self::default();
        for part in parts {
            sum.seconds += part.seconds;
            sum.prefill += part.prefill;
            sum.decode += part.decode;
            sum.streamed += part.streamed;
            sum.unstreamed += part.unstreamed;
            sum.prompts += part.prompts;
            sum.latencies.add(&part.latencies);
            part.uncached.iter().for_each(|(size, x)| *sum.uncached.entry(*size).or_default() += x);
        }
        sum
    }

    /// The mean of a figure that was multiplied by seconds.
    pub fn mean(&self, figure: f64) -> f64 {
        if self.seconds > 0.0 { figure / self.seconds } else { 0.0 }
    }

    /// The mean number of sequences that were waiting or being served.
    pub fn in_flight(&self) -> f64 {
        let of = |role: &RoleLoad| role.served + role.waiting();
        self.mean(of(&self.prefill) + of(&self.decode))
    }

    pub fn answers(&self) -> u64 {
        self.streamed.requests + self.unstreamed.requests
    }

    /// Whether clients sent any. The proxy's own checks count only as load.
    pub fn has_requests(&self) -> bool {
        self.prompts.sequences > 0 || self.answers() > 0
    }
}
