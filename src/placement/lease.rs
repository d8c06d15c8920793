//! A stream's share of its rank's load, which is given back once, when the stream is dropped.

use std::sync::Arc;
use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::Relaxed;

use super::Placer;
use crate::moriio::Role;
use crate::openai::PromptUsage;
use crate::schedule::{Event, Progress, Ticket};

/// In place of a count: the stream is waiting for its engine, so its client is keeping up.
const AWAITING_ENGINE: u32 = 0;

pub struct StreamLease {
    placer: Arc<Placer>,
    ticket: Ticket,
    role: Role,
    is_complete: bool,
    /// Numbers the batches of events that have been given to the client.
    batch: u32,
    /// The batch that the client has yet to take, or `AWAITING_ENGINE`.
    awaited: Arc<AtomicU32>,
}

/// Sees from outside whether a stream's client reads. A stream that is not read is never polled,
/// so it cannot say so itself.
pub(super) struct ReadWatch {
    awaited: Arc<AtomicU32>,
    last_seen: u32,
}

impl ReadWatch {
    /// True if the stream waits for its client just as it did at the last call.
    pub fn has_stalled(&mut self) -> bool {
        let awaited = self.awaited.load(Relaxed);
        std::mem::replace(&mut self.last_seen, awaited) == awaited && awaited != AWAITING_ENGINE
    }
}

impl StreamLease {
    pub(super) fn new(placer: Arc<Placer>, ticket: Ticket, role: Role) -> (Self, ReadWatch) {
        let batch = 1;
        let awaited = Arc::new(AtomicU32::new(batch));
        let watch = ReadWatch { awaited: awaited.clone(), last_seen: AWAITING_ENGINE };
        (Self { placer, ticket, role, is_complete: false, batch, awaited }, watch)
    }

    pub fn report_usage(&self, usage: PromptUsage) {
        self.placer.apply(Event::Request(self.ticket, Progress::Counted(usage)));
    }

    pub fn complete(&mut self) {
        self.is_complete = true;
    }

    pub fn awaits_client(&mut self) {
        self.batch = self.batch.wrapping_add(1);
        self.awaited.store(self.batch, Relaxed);
    }

    pub fn awaits_engine(&self) {
        self.awaited.store(AWAITING_ENGINE, Relaxed);
    }
}

impl Drop for StreamLease {
    fn drop(&mut self) {
        let ending = if self.is_complete { Progress::Completed } else { Progress::Ended };
        self.placer.end_stream(self.ticket, ending(self.role));
    }
}
