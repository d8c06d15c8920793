//! An attempt's timers.

use std::time::Instant;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Timer {
    /// `prefill_timeout_secs` is over.
    PrefillReply,
    /// Time to note that prefill has still not replied, which bounds the age of its hand-off.
    WatchPrefill,
    /// `first_token_timeout_secs` is over, unless the engine has shown work since.
    FirstOutput,
    /// An appended turn is far later than its decode should have been with it.
    AppendPatience,
    /// Prefill is about to free a READ hand-off's blocks.
    HandOffExpiry,
    /// Time to check that a WRITE decode can still get its KV.
    WatchWrite,
    /// An engine has had time to take in a leg or a frame.
    Grace,
}

impl Timer {
    const ALL: [Self; 7] = [
        Self::PrefillReply,
        Self::WatchPrefill,
        Self::FirstOutput,
        Self::AppendPatience,
        Self::HandOffExpiry,
        Self::WatchWrite,
        Self::Grace,
    ];
}

#[derive(Debug, Default)]
pub struct Timers([Option<Instant>; Timer::ALL.len()]);

impl Timers {
    pub fn set(&mut self, timer: Timer, at: Instant) {
        self.0[timer as usize] = Some(at);
    }

    pub fn stop(&mut self, timer: Timer) {
        self.0[timer as usize] = None;
    }

    pub fn next_expiry(&self) -> Option<Instant> {
        self.0.iter().flatten().copied().min()
    }

    /// Stops and returns the timer that expired first.
    pub fn take_expired(&mut self, now: Instant) -> Option<Timer> {
        let expiry = self.next_expiry().filter(|expiry| *expiry <= now)?;
        let timer = Timer::ALL.into_iter().find(|timer| self.0[*timer as usize] == Some(expiry))?;
        self.stop(timer);
        Some(timer)
    }
}
