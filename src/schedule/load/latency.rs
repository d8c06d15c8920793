//! Learns how long a rank takes to give a prompt's first token, when nothing is ahead of it.

use std::time::Duration;

use crate::openai::PromptUsage;

/// Seconds for a request, for each token to tokenize or move, for each to compute, and for each
/// pair of a computed token and one before it. Only their ratios matter once a reply has come.
const FIRST_COSTS: [f64; 4] = [0.02, 2e-6, 1e-4, 1e-9];
/// How much of a prediction's error is put right at once, after the first few replies.
const LEARNING_RATE: f64 = 0.125;
/// The log of the largest error that is believed, once the costs have settled. A reply can be late
/// for many reasons that are not its size.
const LARGEST_ERROR: f64 = 0.7;
const SAMPLES_TO_SETTLE: u32 = 4;

#[derive(Debug, Clone, Copy, Default)]
pub struct PromptWork {
    pub tokens: u64,
    /// The last of those, which the rank has to compute.
    pub uncached: u64,
}

impl PromptWork {
    pub fn cached(tokens: u64) -> Self {
        Self { tokens, uncached: 0 }
    }

    /// With the engine's figures in place of the estimates, where it gave them.
    pub fn corrected(self, usage: PromptUsage) -> Self {
        let tokens = usage.tokens.unwrap_or(self.tokens);
        let expected = self.uncached.saturating_mul(tokens) / self.tokens.max(1);
        Self { tokens, uncached: usage.cached.map_or(expected, |x| tokens.saturating_sub(x)) }
    }

    /// What each of the costs is multiplied by.
    fn amounts(self) -> [f64; 4] {
        let tokens = self.tokens as f64;
        let uncached = self.uncached.min(self.tokens) as f64;
        [1.0, tokens, uncached, uncached * (tokens - uncached / 2.0)]
    }
}

#[derive(Debug, Clone, Copy)]
pub struct Latency {
    costs: [f64; 4],
    samples: u32,
}

impl Default for Latency {
    fn default() -> Self {
        Self { costs: FIRST_COSTS, samples: 0 }
    }
}

impl Latency {
    fn parts(&self, work: PromptWork) -> [f64; 4] {
        let amounts = work.amounts();
        std::array::from_fn(|index| self.costs[index] * amounts[index])
    }

    pub fn seconds(&self, work: PromptWork) -> f64 {
        self.parts(work).iter().sum()
    }

    /// The part of `seconds` for which the GPU computes the prompt.
    pub fn compute_seconds(&self, work: PromptWork) -> f64 {
        self.parts(work)[2..].iter().sum()
    }

    /// These costs of a request, with `other`'s costs of computing.
    pub fn with_compute_of(&self, other: &Self) -> Self {
        let [request, token, ..] = self.costs;
        let [.., computed, context] = other.costs;
        Self { costs: [request, token, computed, context], samples: 1 }
    }

    pub fn with_compute_times(mut self, factor: f64) -> Self {
        self.costs[2..].iter_mut().for_each(|cost| *cost *= factor);
        self
    }

    /// Each cost takes the blame for its share of the prediction. The first reply moves all
    /// alike, since hardware and models differ far more in speed than in proportions.
    pub fn record(&mut self, work: PromptWork, took: Duration) {
        let parts = self.parts(work);
        let predicted: f64 = parts.iter().sum();
        let mut error = (took.as_secs_f64().max(1e-6) / predicted).ln();
        self.samples = self.samples.saturating_add(1);
        if self.samples > SAMPLES_TO_SETTLE {
            error = error.clamp(-LARGEST_ERROR, LARGEST_ERROR);
        }
        let step = error * LEARNING_RATE.max(1.0 / f64::from(self.samples));
        let squares: f64 = parts.iter().map(|part| part * part).sum();
        for ((cost, part), first) in self.costs.iter_mut().zip(parts).zip(FIRST_COSTS) {
            let blame = if self.samples == 1 { 1.0 } else { part * predicted / squares };
            // A cost that reached 0 would never be blamed again.
            *cost = (*cost * (step * blame).exp()).clamp(first * 1e-4, first * 1e4);
        }
    }

    /// Moves a little towards `other`.
    pub fn drift_to(&mut self, other: &Self, share: f64) {
        for (cost, other) in self.costs.iter_mut().zip(other.costs) {
            *cost *= (other / *cost).powf(share);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_tokens_cost_is_learnt_at_short_and_long_contexts_on_any_hardware() {
        for costs in
            [[0.012, 1.5e-6, 65e-6, 0.9e-9], [0.1, 1e-5, 5e-3, 1e-8], [2e-3, 1e-7, 4e-6, 2e-10]]
        {
            let truth = Latency { costs, samples: 0 };
            let mut rng = fastrand::Rng::with_seed(1);
            let mut learnt = Latency::default();
            for _ in 0..300 {
                let tokens = rng.u64(1000..200_000);
                let work = PromptWork { tokens, uncached: tokens >> rng.u32(..10) };
                let noise = 0.8 + 0.4 * rng.f64();
                learnt.record(work, Duration::from_secs_f64(truth.seconds(work) * noise));
            }
            for tokens in [10_000, 150_000] {
                let work = PromptWork { tokens, uncached: 2000 };
                let ratio = learnt.seconds(work) / truth.seconds(work);
                assert!((0.75..1.33).contains(&ratio), "{costs:?} {tokens}: {ratio}");
            }
        }
    }
}
