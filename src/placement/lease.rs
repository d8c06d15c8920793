//! A stream's share of its rank's load, which is given back once, when the stream is dropped.

use std::sync::Arc;
use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::Relaxed;

use super::Placer;
use crate::moriio::{Nonce, Role};
use crate::openai::PromptUsage;
use crate::schedule::{Event, Progress, Ticket};

/// Set beside the count of batches while the stream waits for its engine, and not for its client.
const AWAITING_ENGINE: u32 = 1 << 31;

pub struct StreamLease {
    placer: Arc<Placer>,
    ticket: Ticket,
    role: Role,
    is_complete: bool,
    /// Numbers the batches of events that have been given to the client.
    batch: u32,
    /// The latest batch, and `AWAITING_ENGINE` once the client has taken it.
    awaited: Arc<AtomicU32>,
}

/// Sees from outside whether a stream's client reads. A stream that is not read is never polled,
/// so it cannot say so itself.
pub(super) struct ReadWatch {
    /// The sequences of one request have one client.
    pub request: Nonce,
    awaited: Arc<AtomicU32>,
    last_seen: u32,
    last_batch: u32,
}

impl ReadWatch {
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

impl StreamLease {
    pub(super) fn new(
        placer: Arc<Placer>,
        ticket: Ticket,
        role: Role,
        request: Nonce,
    ) -> (Self, ReadWatch) {
        let batch = 1;
        let awaited = Arc::new(AtomicU32::new(batch));
        let watch = ReadWatch {
            request,
            awaited: awaited.clone(),
            last_seen: AWAITING_ENGINE,
            last_batch: batch,
        };
        (Self { placer, ticket, role, is_complete: false, batch, awaited }, watch)
    }

    pub fn report_usage(&self, usage: PromptUsage) {
        self.placer.apply(Event::Request(self.ticket, Progress::Counted(usage)));
    }

    pub fn complete(&mut self) {
        self.is_complete = true;
    }

    pub fn awaits_client(&mut self) {
        self.batch = self.batch.wrapping_add(1) & !AWAITING_ENGINE;
        self.awaited.store(self.batch, Relaxed);
    }

    pub fn awaits_engine(&self) {
        self.awaited.store(self.batch | AWAITING_ENGINE, Relaxed);
    }
}

impl Drop for StreamLease {
    fn drop(&mut self) {
        let ending = if self.is_complete { Progress::Completed } else { Progress::Ended };
        self.placer.end_stream(self.ticket, ending(self.role));
    }
}
