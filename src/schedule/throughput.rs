//! Learns from a prefill rank's replies how fast it works and how much it takes in one step.
//!
//! Work that waits in the proxy can still be reordered, so the window should be small. But an
//! engine that batches needs its next batch queued while it runs this one. The window therefore
//! starts wide, and narrows only when a step is seen to leave work behind.

use std::time::{Duration, Instant};

/// Enough to hide the round trip and the tokenizer.
const NARROWEST_WINDOW: f64 = 512.0;
/// Two of the largest batches in common use.
const FIRST_WINDOW: f64 = 131_072.0;
const WIDEST_WINDOW: f64 = 16_777_216.0;
/// The running batch, the next one, and room to find out that batches can be larger.
const BATCHES_IN_WINDOW: f64 = 3.0;
const NARROWING: f64 = 0.25;
const WIDENING: f64 = 1.05;
/// The weight that the speed estimate keeps from one step to the next.
const MEMORY: f64 = 0.9;
/// A reply this much sooner than its size explains was computed along with the one before.
const SAME_STEP: f64 = 0.25;
/// Tokens a second, until a reply has shown the speed. Most engines are faster.
const ASSUMED_SPEED: f64 = 4000.0;
/// Tiny prompts show the round trip more than the speed, so a lower estimate is not believed.
const LEAST_SPEED: f64 = 500.0;
/// No prompt takes an engine that works longer than this.
const LONGEST_PROMPT_SECONDS: f64 = 600.0;

#[derive(Debug)]
pub struct ThroughputEstimate {
    window: f64,
    tokens: f64,
    seconds: f64,
    last_reply: Option<Instant>,
    step_began: Option<Instant>,
    /// Tokens of the latest step, apart from its first request.
    batched: f64,
    /// The same, for the fullest of the recent steps.
    batched_peak: f64,
}

impl Default for ThroughputEstimate {
    fn default() -> Self {
        Self {
            window: FIRST_WINDOW,
            tokens: 0.0,
            seconds: 0.0,
            last_reply: None,
            step_began: None,
            batched: 0.0,
            batched_peak: 0.0,
        }
    }
}

impl ThroughputEstimate {
    /// The most unfinished tokens at which the rank is given more.
    pub fn window(&self) -> u64 {
        self.window.max(BATCHES_IN_WINDOW * self.batched_peak) as u64
    }

    /// When the rank turned to the oldest request, which left at `sent`.
    fn began(&self, sent: Instant) -> Instant {
        self.last_reply.map_or(sent, |reply| reply.max(sent))
    }

    pub fn working_time(&self, sent: Instant, now: Instant) -> Duration {
        now.saturating_duration_since(self.began(sent))
    }

    /// Tokens a second.
    fn speed(&self) -> Option<f64> {
        (self.seconds > 0.0).then(|| self.tokens / self.seconds)
    }

    pub fn seconds_for(&self, tokens: u64) -> f64 {
        tokens as f64 / self.speed().unwrap_or(ASSUMED_SPEED).max(f64::MIN_POSITIVE)
    }

    /// When `tokens` will be done, the oldest of which left at `sent`.
    pub fn finish_time(&self, tokens: u64, sent: Instant) -> Option<Instant> {
        let needed = Duration::try_from_secs_f64(tokens as f64 / self.speed()?).ok()?;
        self.began(sent).checked_add(needed)
    }

    /// A time in which `tokens` are very likely done. Long prompts are slower for each token, so
    /// it allows for half the speed that was seen.
    pub fn ample_time_for(&self, tokens: u64) -> Duration {
        let speed = self.speed().map_or(ASSUMED_SPEED, |speed| speed / 2.0).max(LEAST_SPEED);
        Duration::from_secs_f64((tokens as f64 / speed).min(LONGEST_PROMPT_SECONDS))
    }

    /// Notes a reply whose time says nothing of the speed.
    pub fn skip_reply(&mut self, now: Instant) {
        self.last_reply = Some(now);
    }

    /// The tokens that have probably been computed of the oldest request, which left at `sent`.
    pub fn progress(&self, sent: Instant, now: Instant) -> u64 {
        match self.seconds > 0.0 {
            true => {
                (self.working_time(sent, now).as_secs_f64() * self.tokens / self.seconds) as u64
            }
            false => 0,
        }
    }

    /// `held_back` says that the proxy has requests waiting.
    pub fn record_reply(&mut self, tokens: u64, sent: Instant, held_back: bool, now: Instant) {
        let tokens = tokens as f64;
        let took = self.working_time(sent, now).as_secs_f64();
        let was_queued = self.last_reply.is_some_and(|reply| sent <= reply);
        if was_queued && took * self.tokens < SAME_STEP * tokens * self.seconds {
            self.batched += tokens;
            self.batched_peak = self.batched_peak.max(self.batched);
        } else {
            let left_behind = self.step_began.is_some_and(|began| sent < began);
            if left_behind {
                self.window = (self.window * NARROWING).max(NARROWEST_WINDOW);
                self.batched_peak = self.batched.max(self.batched_peak * MEMORY);
            } else if held_back {
                self.window = (self.window * WIDENING).min(WIDEST_WINDOW);
            }
            self.step_began = Some(self.began(sent));
            self.tokens *= MEMORY;
            self.seconds *= MEMORY;
            self.batched = 0.0;
        }
        self.tokens += tokens;
        self.seconds += took;
        self.last_reply = Some(now);
    }
}
