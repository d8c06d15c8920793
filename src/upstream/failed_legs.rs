//! The legs of one request that have failed.

use std::time::Instant;

use bytes::Bytes;
use parking_lot::Mutex;

use crate::request::SentLeg;

pub struct FailedLeg {
    pub(super) leg: SentLeg,
    pub(super) failed: Instant,
    /// Its rank had hung under it, though that may have passed since.
    pub(super) hung_its_rank: bool,
}

/// The failed legs of all of one request's sequences.
pub struct Losses {
    pub(super) body: Bytes,
    pub(super) legs: Mutex<Vec<FailedLeg>>,
    pub(super) is_convicted: Mutex<bool>,
}

impl Losses {
    pub fn new(body: Bytes) -> Self {
        Self { body, legs: Mutex::default(), is_convicted: Mutex::default() }
    }
}
