//! How much recent requests differ in size. Holding one back gains nothing when all are alike.

/// The weight of the latest request.
const WEIGHT: f64 = 1.0 / 16.0;

#[derive(Debug, Default)]
pub struct Sizes {
    mean: Option<f64>,
    deviation: f64,
}

impl Sizes {
    pub fn record(&mut self, tokens: u64) {
        let mean = self.mean.get_or_insert(tokens as f64);
        self.deviation += WEIGHT * ((tokens as f64 - *mean).abs() - self.deviation);
        *mean += WEIGHT * (tokens as f64 - *mean);
    }

    /// A window of two requests when they are alike, and of nothing when they vary. An engine
    /// fills the end of a long prompt's last batch from the next, which no reply shows.
    pub fn window(&self, varied: f64) -> u64 {
        (2.0 * (self.mean.unwrap_or(0.0) - self.deviation / varied)) as u64
    }
}
