//! What makes two right runs differ on a GPU: MoE routing, FP8 and speculation.

use super::text;

#[derive(Debug, Clone, Copy, Default)]
pub struct Noise {
    /// The most by which a logprob is off, in nats.
    pub jitter: f64,
    /// The chance that a token is another one, with no near tie to show why.
    pub flips: f64,
}

impl Noise {
    pub fn id(self, right: u64) -> u64 {
        if fastrand::f64() < self.flips { text::any_word() } else { right }
    }

    pub fn logprob(self) -> f64 {
        0.0 - self.jitter * fastrand::f64()
    }
}
