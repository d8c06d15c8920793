//! What becomes of one transfer's blocks, by vLLM's minor version. It panics where vLLM would break.
//!
//! It goes by version numbers and not by `Capabilities`, so that it checks that table too.

use std::time::{Duration, Instant};

use crate::moriio::Mode;

pub const DEFER_TIMEOUT: Duration = Duration::from_secs(60);

#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Blocks {
    NotComputed,
    Held { since: Instant },
    Freed,
}

#[derive(Debug)]
pub struct ModelTransfer {
    pub mode: Mode,
    pub minor: u32,
    pub blocks: Blocks,
    /// When decode began, and whether it got the right KV.
    pub started: Option<(Instant, bool)>,
    /// A leg failed in a way that leaves the proxy unable to know whether the blocks are held.
    pub uncertain: bool,
    pub told_to_fail: bool,
}

impl ModelTransfer {
    pub fn new(mode: Mode, minor: u32) -> Self {
        let blocks = Blocks::NotComputed;
        Self { mode, minor, blocks, started: None, uncertain: false, told_to_fail: false }
    }

    pub fn is_held(&self, now: Instant) -> bool {
        let expired = |since| self.minor >= 23 && now >= since + DEFER_TIMEOUT;
        matches!(self.blocks, Blocks::Held { since } if !expired(since))
    }

    /// A WRITE decode cannot begin without its KV. A READ decode reads whatever is there.
    pub fn start_decode(&mut self, now: Instant) {
        let held = self.is_held(now);
        if self.started.is_none() && !self.told_to_fail && (held || self.mode == Mode::Read) {
            self.started = Some((now, held));
            self.blocks = Blocks::Freed;
        }
    }

    pub fn closes_cleanly(&self) -> bool {
        self.minor >= if self.mode == Mode::Read { 31 } else { 35 }
    }

    pub fn receive_frame(&mut self, frame: &[u8], now: Instant) {
        let message: serde_json::Value = rmp_serde::from_slice(frame).unwrap_or_default();
        let known_from = match message["type"].as_str() {
            Some("write_failed") => 33,
            Some("release") => 24,
            _ => 23,
        };
        assert!(self.minor >= known_from, "0.{} does not know {frame:?}", self.minor);
        if message["type"] == "write_failed" {
            assert_eq!(self.mode, Mode::Write);
            self.told_to_fail = true;
            return;
        }
        assert!(self.is_held(now) || self.minor >= 28, "0.{} dies of a second release", self.minor);
        if self.blocks != Blocks::NotComputed {
            self.blocks = Blocks::Freed;
        }
    }
}
