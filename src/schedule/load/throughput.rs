//! Learns from a prefill rank's replies how fast it works and how much it takes in one step.
//!
//! Work that waits in the proxy can still be reordered, so the window should be small. But an
//! engine that batches needs its next batch queued while it runs this one. The window therefore
//! starts wide, and narrows only when a step is seen to leave work behind.

use std::time::{Duration, Instant};

use crate::params::Params;

const WIDEST_WINDOW: f64 = 16_777_216.0;
/// Tiny prompts show the round trip more than the speed, so a lower estimate is not believed.
const LEAST_SPEED: f64 = 500.0;
/// No prompt takes an engine that works longer than this.
const LONGEST_PROMPT_SECONDS: f64 = 600.0;

#[derive(Debug, Default)]
pub struct Throughput {
    window: Option<f64>,
    tokens: f64,
    seconds: f64,
    last_reply: Option<Instant>,
    step_began: Option<Instant>,
    /// Tokens of the latest step, apart from its first request.
    batched: f64,
    /// The same, for the fullest of the recent steps.
    batched_peak: f64,
}

impl Throughput {
    /// The most unfinished tokens at which the rank is given more.
    pub fn window(&self, params: &Params) -> u64 {
        self.window.unwrap_or(params.first_window).max(params.batches_in_window * self.batched_peak)
            as u64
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

    pub fn tokens_in(&self, seconds: f64) -> Option<u64> {
        Some((self.speed()? * seconds) as u64)
    }

    pub fn seconds_for(&self, tokens: u64, params: &Params) -> f64 {
        tokens as f64 / self.speed().unwrap_or(params.assumed_speed).max(f64::MIN_POSITIVE)
    }

    /// A time in which `tokens` are very likely done. Long prompts are slower for each token, so
    /// it allows for half the speed that was seen.
    pub fn ample_time_for(&self, tokens: u64, params: &Params) -> Duration {
        let speed = self.speed().map_or(params.assumed_speed, |speed| speed / 2.0).max(LEAST_SPEED);
        Duration::from_secs_f64((tokens as f64 / speed).min(LONGEST_PROMPT_SECONDS))
    }

    /// Notes a reply whose time says nothing of the speed.
    pub fn skip_reply(&mut self, now: Instant) {
        self.last_reply = Some(now);
    }

    /// The tokens that have probably been computed of the oldest request, which left at `sent`.
    pub fn progress(&self, sent: Instant, now: Instant) -> f64 {
        self.speed().map_or(0.0, |speed| self.working_time(sent, now).as_secs_f64() * speed)
    }

    /// `held_back` says that the proxy has requests waiting.
    pub fn record_reply(
        &mut self,
        tokens: u64,
        sent: Instant,
        held_back: bool,
        params: &Params,
        now: Instant,
    ) {
        let tokens = tokens as f64;
        let took = self.working_time(sent, now).as_secs_f64();
        let was_queued = self.last_reply.is_some_and(|reply| sent <= reply);
        if was_queued && took * self.tokens < params.same_step * tokens * self.seconds {
            self.batched += tokens;
            self.batched_peak = self.batched_peak.max(self.batched);
        } else {
            let left_behind = self.step_began.is_some_and(|began| sent < began);
            let window = self.window.get_or_insert(params.first_window);
            if left_behind {
                *window = (*window * params.narrowing).max(params.narrowest_window);
                self.batched_peak = self.batched.max(self.batched_peak * params.speed_memory);
            } else if held_back {
                *window = (*window * params.widening).min(WIDEST_WINDOW);
            }
            self.step_began = Some(self.began(sent));
            self.tokens *= params.speed_memory;
            self.seconds *= params.speed_memory;
            self.batched = 0.0;
        }
        self.tokens += tokens;
        self.seconds += took;
        self.last_reply = Some(now);
    }
}
