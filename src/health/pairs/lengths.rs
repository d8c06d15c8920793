//! How long clients' prompts have lately been.

use std::time::{Duration, Instant};

/// A prompt is remembered for one or two of these.
const PERIOD: Duration = Duration::from_secs(300);

/// The two longest. One prompt alone is no reason to check every engine at its length.
#[derive(Debug, Clone, Copy, Default)]
pub struct Longest([u64; 2]);

impl Longest {
    pub fn add(&mut self, tokens: u64) {
        let [first, second] = self.0;
        self.0 = [first.max(tokens), second.max(first.min(tokens))];
    }

    pub fn merge(&mut self, other: Self) {
        other.0.into_iter().for_each(|tokens| self.add(tokens));
    }

    pub fn second(self) -> u64 {
        self.0[1]
    }
}

#[derive(Debug, Default)]
pub struct RecentLengths {
    began: Option<Instant>,
    current: Longest,
    previous: Longest,
}

impl RecentLengths {
    pub fn record(&mut self, tokens: u64, now: Instant) {
        if self.began.is_none_or(|began| now >= began + PERIOD) {
            let is_recent = self.began.is_some_and(|began| now < began + 2 * PERIOD);
            self.previous = if is_recent { self.current } else { Longest::default() };
            self.current = Longest::default();
            self.began = Some(now);
        }
        self.current.add(tokens);
    }

    pub fn longest(&self, now: Instant) -> Longest {
        let mut longest = Longest::default();
        for (lengths, periods) in [(self.previous, 1), (self.current, 2)] {
            if self.began.is_some_and(|began| now < began + periods * PERIOD) {
                longest.merge(lengths);
            }
        }
        longest
    }
}
