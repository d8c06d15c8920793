//! The latest failures, for `/workers` and for warnings that do not flood the log.

use std::collections::VecDeque;
use std::time::{Duration, Instant};

use parking_lot::Mutex;

use super::RequestTrace;

const REMEMBERED: usize = 50;

#[derive(Debug, Clone)]
pub struct RecentFailure {
    pub at: Instant,
    pub request_id: String,
    pub reason: String,
}

#[derive(Debug, Default)]
pub struct FailureLog(Mutex<VecDeque<RecentFailure>>);

impl FailureLog {
    pub fn record(&self, trace: &RequestTrace, reason: String) {
        let failure =
            RecentFailure { at: Instant::now(), request_id: trace.id.to_string(), reason };
        let mut recent = self.0.lock();
        let flood = recent
            .get(REMEMBERED - 1)
            .is_some_and(|oldest| oldest.at.elapsed() < Duration::from_secs(1));
        recent.push_front(failure.clone());
        recent.truncate(REMEMBERED);
        drop(recent);
        if !flood {
            tracing::warn!(request_id = %trace.id, client_request_id = trace.client_id.as_deref(), "{}", failure.reason);
        }
    }

    /// The latest is first.
    pub fn recent(&self) -> Vec<RecentFailure> {
        self.0.lock().iter().cloned().collect()
    }
}
