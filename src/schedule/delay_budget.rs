//! Bounds how much the prompts that a decode computes may delay its other streams.

use std::time::{Duration, Instant};

/// The share of a decode's time that appends may take, beyond what hand-offs would have. Slower
/// streams overlap more, which slows them again, so a token takes up to about a tenth longer.
const SHARE_OF_TIME: f64 = 1.0 / 16.0;
/// The share of a stream of the usual length that a burst of appends may add to it.
const SHARE_OF_A_STREAM: f64 = 1.0 / 8.0;
/// Seconds. About one step of a decode, which no stream would notice.
const LEAST_DEPTH: f64 = 0.03;
/// The seconds that the last second of the budget must save.
const LAST_PRICE: f64 = 8.0;
/// The weight of the latest stream in their mean length.
const WEIGHT: f64 = 1.0 / 32.0;
/// From this many streams on, a delay counts in full.
const STREAMS_OF_A_BUSY_DECODE: u64 = 8;

/// What a delay to a decode's streams takes of the budget. A nearly idle decode has time to spare,
/// and delays few.
pub fn weighted_delay(seconds: f64, streams: u64) -> f64 {
    seconds * streams.min(STREAMS_OF_A_BUSY_DECODE) as f64 / STREAMS_OF_A_BUSY_DECODE as f64
}

/// A token bucket of seconds. Its depth follows the length of streams, so it means the same for any
/// model and hardware.
#[derive(Debug, Default)]
pub struct DelayBudget {
    /// Seconds of delay that had not been made up for, and when that was.
    spent: Option<(f64, Instant)>,
    stream_seconds: Option<f64>,
}

impl DelayBudget {
    fn spent(&self, now: Instant) -> f64 {
        let left = |(spent, then): (f64, Instant)| {
            spent - SHARE_OF_TIME * now.saturating_duration_since(then).as_secs_f64()
        };
        self.spent.map_or(0.0, left).max(0.0)
    }

    fn depth(&self) -> f64 {
        (SHARE_OF_A_STREAM * self.stream_seconds.unwrap_or(0.0)).max(LEAST_DEPTH)
    }

    /// Whether to accept `delay` seconds, to save one request `saving` seconds. The emptier the
    /// budget, the more a second of it must save, so that it goes to the turns that gain most.
    pub fn allows(&self, delay: f64, saving: f64, now: Instant) -> bool {
        let fullness = (self.spent(now) + delay) / self.depth();
        delay <= 0.0 || (fullness <= 1.0 && saving >= delay * LAST_PRICE * fullness)
    }

    /// A turn that costs less than its hand-off would have has a negative `delay`.
    pub fn spend(&mut self, delay: f64, now: Instant) {
        self.spent = Some(((self.spent(now) + delay).max(0.0), now));
    }

    pub fn record_stream(&mut self, lasted: Duration) {
        let mean = self.stream_seconds.get_or_insert(lasted.as_secs_f64());
        *mean += WEIGHT * (lasted.as_secs_f64() - *mean);
    }
}
