//! A stream's share of its rank's load, which is given back once, when the stream is dropped.

use std::sync::Arc;
use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::Relaxed;

use super::placer::Placer;
use super::read_watch::{AWAITING_ENGINE, ReadWatch};
use crate::attempt::{Progress, Ticket};
use crate::moriio::{Nonce, Role};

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

impl StreamLease {
    /// Hands one rank's share of a ticket to the stream that the rank is sending.
    pub fn new(placer: Arc<Placer>, ticket: Ticket, role: Role, request: Nonce) -> Self {
        let batch = 1;
        let awaited = Arc::new(AtomicU32::new(batch));
        placer.watch_stream(ticket, ReadWatch::new(request, awaited.clone()));
        Self { placer, ticket, role, is_complete: false, batch, awaited }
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
