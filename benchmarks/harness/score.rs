//! What one run amounts to.

use std::time::Duration;

use xxhash_rust::xxh3::xxh3_64_with_seed;

use crate::schedule::{Options, Targets};

/// A request is good if it meets both, in seconds.
const TTFT_TARGET: f64 = 2.0;
const TPOT_TARGET: f64 = 0.05;

/// The options of a proxy that is told so.
pub fn with_targets() -> Options {
    let [ttft, tpot] = [TTFT_TARGET, TPOT_TARGET].map(|x| Some(Duration::from_secs_f64(x)));
    Options { targets: Targets { ttft, tpot }, ..Options::default() }
}

#[derive(Debug, Clone, Copy, Default, PartialEq)]
pub struct Score {
    pub good_a_minute: f64,
    pub requests_a_minute: f64,
    /// The shares that miss each target.
    pub late_first_tokens: f64,
    pub slow_tokens: f64,
    pub mean_ttft: f64,
    pub p99_ttft: f64,
    pub mean_tpot: f64,
    /// The share of prompt tokens that no engine had to compute.
    pub cache_hits: f64,
    pub preemptions: f64,
    /// Of every placement and its time. Two runs that place alike have the same.
    pub digest: u64,
}

impl Score {
    /// Of the times to the first token, and for each other, of the requests begun in `seconds`.
    pub fn of(mut times: Vec<(f64, f64)>, seconds: f64) -> Self {
        times.sort_by(|a, b| a.0.total_cmp(&b.0));
        let good = times.iter().filter(|(ttft, tpot)| *ttft <= TTFT_TARGET && *tpot <= TPOT_TARGET);
        let count = times.len() as f64;
        Self {
            good_a_minute: 60.0 * good.count() as f64 / seconds,
            requests_a_minute: 60.0 * count / seconds,
            late_first_tokens: times.iter().filter(|x| x.0 > TTFT_TARGET).count() as f64 / count,
            slow_tokens: times.iter().filter(|x| x.1 > TPOT_TARGET).count() as f64 / count,
            mean_ttft: times.iter().map(|x| x.0).sum::<f64>() / count,
            p99_ttft: times.get(times.len() * 99 / 100).map_or(f64::NAN, |x| x.0),
            mean_tpot: times.iter().map(|x| x.1).sum::<f64>() / count,
            ..Self::default()
        }
    }

    pub fn mean(scores: &[Self]) -> Self {
        let mean =
            |part: fn(&Self) -> f64| scores.iter().map(part).sum::<f64>() / scores.len() as f64;
        Self {
            good_a_minute: mean(|x| x.good_a_minute),
            requests_a_minute: mean(|x| x.requests_a_minute),
            late_first_tokens: mean(|x| x.late_first_tokens),
            slow_tokens: mean(|x| x.slow_tokens),
            mean_ttft: mean(|x| x.mean_ttft),
            p99_ttft: mean(|x| x.p99_ttft),
            mean_tpot: mean(|x| x.mean_tpot),
            cache_hits: mean(|x| x.cache_hits),
            preemptions: mean(|x| x.preemptions),
            digest: scores.iter().fold(0, |all, x| xxh3_64_with_seed(&x.digest.to_le_bytes(), all)),
        }
    }
}
