//! What is noted about one request as it goes, for its access line and its span.

use std::time::Duration;

use parking_lot::{Mutex, MutexGuard};

use crate::moriio::{Nonce, RequestId};
use crate::schedule::RankRef;

pub struct Trail {
    pub id: Nonce,
    /// The client's `X-Request-Id`.
    pub client_id: Option<Box<str>>,
    pub(super) span: Option<opentelemetry::Context>,
    pub(super) notes: Mutex<Notes>,
}

/// With several attempts or sequences, these describe the latest.
#[derive(Debug, Default, Clone)]
pub struct Notes {
    pub attempts: u32,
    pub engine_id: Option<RequestId>,
    pub prefill: Option<RankRef>,
    pub decode: Option<RankRef>,
    pub queue_wait: Duration,
    pub prefill_time: Option<Duration>,
    pub handoff_time: Option<Duration>,
}

impl Trail {
    pub fn notes(&self) -> MutexGuard<'_, Notes> {
        self.notes.lock()
    }

    /// Returns the new attempt's number, from 1.
    pub fn count_attempt(&self) -> u32 {
        let mut notes = self.notes();
        notes.attempts += 1;
        notes.attempts
    }

    pub fn note_attempt(&self, id: &RequestId, prefill: &RankRef, decode: Option<&RankRef>) {
        let mut notes = self.notes();
        (notes.engine_id, notes.prefill, notes.decode) =
            (Some(id.clone()), Some(prefill.clone()), decode.cloned());
    }
}
