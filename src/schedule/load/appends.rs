//! What is known of one decode rank, for the choice between a hand-off and an append.

use std::time::{Duration, Instant};

use super::booking::Append;
use super::latency::{Latency, PromptWork};
use crate::params::Params;
use crate::schedule::reason::Reason;

#[derive(Debug, Default)]
pub struct AppendCosts {
    /// `None` until a stream has shown them.
    append: Option<Latency>,
    handoff: Option<Latency>,
    /// When it should have computed the turns that it was given.
    busy_until: Option<Instant>,
    /// The share of its conversations' recent turns that it could not take.
    forced_share: f64,
}

impl AppendCosts {
    /// Of a hand-off and of an append. Both roles run one model, so the prefill's serve at first.
    pub fn latencies(&self, prefill: &Latency) -> [Latency; 2] {
        let handoff = self.handoff.unwrap_or(*prefill);
        [handoff, self.append.unwrap_or(handoff.with_compute_of(prefill))]
    }

    pub fn forced_share(&self) -> f64 {
        self.forced_share
    }

    /// Seconds behind earlier turns.
    pub fn wait(&self, now: Instant) -> f64 {
        self.busy_until.map_or(0.0, |until| until.saturating_duration_since(now).as_secs_f64())
    }

    pub fn start(&mut self, append: &Append, now: Instant) {
        let busy = Duration::try_from_secs_f64(self.wait(now) + append.compute);
        self.busy_until = busy.ok().and_then(|busy| now.checked_add(busy));
    }

    pub fn record_first_token(&mut self, append: Option<Append>, tokens: u64, took: Duration) {
        match append {
            Some(append) => self.append.get_or_insert(append.latency).record(append.work, took),
            None => self.handoff.get_or_insert_default().record(PromptWork::cached(tokens), took),
        }
    }

    /// Notes why a request got its shape. `prefill` has the costs of its pair's, if it has one.
    pub fn record_reason(&mut self, reason: Reason, prefill: Option<&Latency>, params: &Params) {
        use Reason::*;
        if matches!(reason, ReturningTurn | NotOnDecode | DecodeBusy | DelayBound) {
            self.forced_share +=
                params.forced_weight * (f64::from(reason != ReturningTurn) - self.forced_share);
        }
        if let (PairIsSooner | DelayBound, Some(own), Some(prefill)) =
            (reason, &mut self.append, prefill)
        {
            own.drift_to(prefill, params.drift);
        }
    }
}
