//! What is known of one decode instance, for the choice between a hand-off and an append.
//!
//! Its DP ranks step together. So a prompt on one stalls them all, and prompts that run on several
//! at once cost one stall.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use super::booking::Append;
use super::delay_budget::DelayBudget;
use super::latency::{Latency, PromptWork};
use crate::params::Params;
use crate::schedule::reason::Reason;

#[derive(Debug, Default)]
pub struct AppendCosts {
    /// `None` until a stream has shown them.
    append: Option<Latency>,
    handoff: Option<Latency>,
    /// When each rank should have computed the turns that it was given.
    busy_until: BTreeMap<u32, Instant>,
    budget: DelayBudget,
}

fn seconds_until(time: Option<&Instant>, now: Instant) -> f64 {
    time.map_or(0.0, |time| time.saturating_duration_since(now).as_secs_f64())
}

impl AppendCosts {
    /// Of a hand-off and of an append. Both roles run one model, so the prefill's serve at first.
    pub fn latencies(&self, prefill: &Latency) -> [Latency; 2] {
        let handoff = self.handoff.unwrap_or(*prefill);
        [handoff, self.append.unwrap_or(handoff.with_compute_of(prefill))]
    }

    pub fn budget(&self) -> &DelayBudget {
        &self.budget
    }

    /// Seconds behind a rank's earlier turns.
    pub fn wait(&self, rank: u32, now: Instant) -> f64 {
        seconds_until(self.busy_until.get(&rank), now)
    }

    /// Seconds until no rank has a turn to compute.
    pub fn stall(&self, now: Instant) -> f64 {
        seconds_until(self.busy_until.values().max(), now)
    }

    pub(super) fn start(&mut self, rank: u32, append: &Append, params: &Params, now: Instant) {
        let busy = Duration::try_from_secs_f64(self.wait(rank, now) + append.compute);
        self.busy_until.extend(busy.ok().and_then(|busy| Some((rank, now.checked_add(busy)?))));
        self.budget.spend(append.delay, params, now);
    }

    /// Costs are learnt only from the prompts that it is given, so one slow reply could stop it for good.
    pub(super) fn forget_latency(&mut self) {
        self.append = None;
    }

    pub(super) fn record_stream(&mut self, lasted: Duration) {
        self.budget.record_stream(lasted);
    }

    pub(super) fn record_first_token(
        &mut self,
        append: Option<Append>,
        tokens: u64,
        took: Duration,
    ) {
        match append {
            Some(append) => self.append.get_or_insert(append.latency).record(append.work, took),
            None => self.handoff.get_or_insert_default().record(PromptWork::cached(tokens), took),
        }
    }

    /// Notes why a request got its shape. `prefill` has the costs of its pair's, if it has one.
    pub(super) fn record_reason(
        &mut self,
        reason: Reason,
        prefill: Option<Latency>,
        params: &Params,
    ) {
        use Reason::*;
        if let (PairIsSooner | DelayBound, Some(own), Some(prefill)) =
            (reason, &mut self.append, prefill)
        {
            own.drift_to(&prefill, params.drift);
        }
    }
}
