//! The operator's latency targets.

use std::time::Duration;

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub struct Targets {
    /// From a request's arrival to its first token.
    pub ttft: Option<Duration>,
    /// The mean for each token after that.
    pub tpot: Option<Duration>,
}

impl Targets {
    pub fn of_millis(ttft: Option<impl Into<u32>>, tpot: Option<impl Into<u32>>) -> Self {
        let time = |millis: u32| Duration::from_millis(millis.into());
        Self { ttft: ttft.map(Into::into).map(time), tpot: tpot.map(Into::into).map(time) }
    }

    pub fn are_set(self) -> bool {
        self != Self::default()
    }

    /// With `other`'s in place of those that are not set.
    pub fn or(self, other: Self) -> Self {
        Self { ttft: self.ttft.or(other.ttft), tpot: self.tpot.or(other.tpot) }
    }

    pub fn strictest(self, other: Self) -> Self {
        let least = |a: Option<Duration>, b| a.into_iter().chain(b).min();
        Self { ttft: least(self.ttft, other.ttft), tpot: least(self.tpot, other.tpot) }
    }
}
