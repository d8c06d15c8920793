//! Bounds how much the prompts that a decode computes may delay its other streams.

use std::time::{Duration, Instant};

use crate::params::Params;

/// Seconds. About one step of a decode, which no stream would notice.
const LEAST_DEPTH: f64 = 0.03;
/// The weight of the latest stream in their mean length.
const WEIGHT: f64 = 1.0 / 32.0;

/// A token bucket of seconds. Its depth follows the length of streams, so it means the same for any
/// model and hardware.
#[derive(Debug, Default)]
pub struct DelayBudget {
    /// Seconds of delay that had not been made up for, and when that was.
    spent: Option<(f64, Instant)>,
    stream_seconds: Option<f64>,
}

impl DelayBudget {
    fn spent(&self, params: &Params, now: Instant) -> f64 {
        let left = |(spent, then): (f64, Instant)| {
            spent - params.share_of_time * now.saturating_duration_since(then).as_secs_f64()
        };
        self.spent.map_or(0.0, left).max(0.0)
    }

    /// Whether to accept `delay` seconds, to save one request `saving` seconds. The emptier the
    /// budget, the more a second of it must save, so that it goes to the turns that gain most.
    pub fn allows(&self, delay: f64, saving: f64, params: &Params, now: Instant) -> bool {
        let depth = params.share_of_a_stream * self.stream_seconds.unwrap_or(0.0);
        let fullness = (self.spent(params, now) + delay) / depth.max(LEAST_DEPTH);
        delay <= 0.0 || (fullness <= 1.0 && saving >= delay * params.last_price * fullness)
    }

    /// A turn that costs less than its hand-off would have has a negative `delay`.
    pub fn spend(&mut self, delay: f64, params: &Params, now: Instant) {
        self.spent = Some(((self.spent(params, now) + delay).max(0.0), now));
    }

    /// Of a usual stream.
    pub fn stream_seconds(&self) -> Option<f64> {
        self.stream_seconds
    }

    pub fn record_stream(&mut self, lasted: Duration) {
        let mean = self.stream_seconds.get_or_insert(lasted.as_secs_f64());
        *mean += WEIGHT * (lasted.as_secs_f64() - *mean);
    }
}
