//! Sees from outside whether a stream moves.

use std::sync::Arc;
use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::Relaxed;

use crate::moriio::Nonce;

/// Set beside the count of batches while the stream waits for its engine, and not for its client.
pub const AWAITING_ENGINE: u32 = 1 << 31;

/// A stream that is not read is never polled, so it cannot say so itself.
pub struct ReadWatch {
    /// The sequences of one request have one client.
    pub request: Nonce,
    awaited: Arc<AtomicU32>,
    last_seen: u32,
    last_batch: u32,
}

impl ReadWatch {
    pub fn new(request: Nonce, awaited: Arc<AtomicU32>) -> Self {
        Self { request, last_seen: AWAITING_ENGINE, last_batch: awaited.load(Relaxed), awaited }
    }

    /// `None` if the stream has moved since the last call. Otherwise, whether it waits for its client.
    pub fn has_stalled(&mut self) -> Option<bool> {
        let awaited = self.awaited.load(Relaxed);
        let is_still = std::mem::replace(&mut self.last_seen, awaited) == awaited;
        is_still.then_some(awaited & AWAITING_ENGINE == 0)
    }

    /// True if the engine has sent more since the last call.
    pub fn has_advanced(&mut self) -> bool {
        let batch = self.awaited.load(Relaxed) & !AWAITING_ENGINE;
        std::mem::replace(&mut self.last_batch, batch) != batch
    }
}
