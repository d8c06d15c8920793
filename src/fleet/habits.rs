//! What an engine has shown of itself in its replies, which no route of its tells beforehand.

use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;

/// Shared by all the values that stand for one instance, so the next leg goes by the last reply.
#[derive(Debug, Default)]
pub struct Habits {
    wants_key: AtomicBool,
    has_handed_off: AtomicBool,
    hands_off_checksums: AtomicBool,
}

impl Habits {
    /// For an engine that may have restarted with other flags.
    pub fn forget(&self) {
        for habit in [&self.wants_key, &self.has_handed_off, &self.hands_off_checksums] {
            habit.store(false, Relaxed);
        }
    }

    /// It has refused a request that had no key. No other engine is sent the proxy's.
    pub fn wants_key(&self) -> bool {
        self.wants_key.load(Relaxed)
    }

    pub fn record_refusal(&self) {
        self.wants_key.store(true, Relaxed);
    }

    /// `None` until its first hand-off.
    pub fn hands_off_checksums(&self) -> Option<bool> {
        self.has_handed_off.load(Relaxed).then(|| self.hands_off_checksums.load(Relaxed))
    }

    pub fn record_handoff(&self, has_checksums: bool) {
        if self.hands_off_checksums() != Some(has_checksums) {
            self.hands_off_checksums.store(has_checksums, Relaxed);
            self.has_handed_off.store(true, Relaxed);
        }
    }
}
