//! Counts the bytes of request bodies, which are held for as long as a leg may need them.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use crate::error::ApiError;

#[derive(Debug)]
pub struct BufferBudget {
    held: AtomicUsize,
    /// The part of that which bodies hold that are slow to arrive.
    slow: AtomicUsize,
    limit: usize,
}

impl BufferBudget {
    pub fn new(limit: usize) -> Arc<Self> {
        Arc::new(Self { held: AtomicUsize::new(0), slow: AtomicUsize::new(0), limit })
    }

    pub fn reserve(self: &Arc<Self>) -> Reservation {
        Reservation { budget: self.clone(), bytes: 0 }
    }

    pub fn slow_upload(&self) -> SlowUpload<'_> {
        SlowUpload { budget: self, bytes: 0 }
    }

    pub fn held(&self) -> usize {
        self.held.load(Ordering::Relaxed)
    }
}

/// Counts a body that is slow to arrive. Together such bodies get half of the budget, so that they
/// cannot shut out the rest.
pub struct SlowUpload<'a> {
    budget: &'a BufferBudget,
    bytes: usize,
}

impl SlowUpload<'_> {
    /// One that is alone may be as large as any body.
    pub fn grow_to(&mut self, bytes: usize) -> Result<(), ApiError> {
        let more = bytes.saturating_sub(self.bytes);
        self.bytes += more;
        let all = self.budget.slow.fetch_add(more, Ordering::Relaxed) + more;
        match more == 0 || all <= self.bytes.max(self.budget.limit / 2) {
            true => Ok(()),
            false => Err(ApiError::overloaded(
                "Too many slow uploads are under way. Retry later, or raise max_buffered_bytes.",
            )),
        }
    }
}

impl Drop for SlowUpload<'_> {
    fn drop(&mut self) {
        self.budget.slow.fetch_sub(self.bytes, Ordering::Relaxed);
    }
}

/// A body's share of the budget, until it is dropped.
#[derive(Debug)]
pub struct Reservation {
    budget: Arc<BufferBudget>,
    bytes: usize,
}

impl Reservation {
    /// An empty share of the same budget.
    pub fn another(&self) -> Self {
        self.budget.reserve()
    }

    pub fn bytes(&self) -> usize {
        self.bytes
    }

    pub fn grow(&mut self, bytes: usize) -> Result<(), ApiError> {
        self.bytes += bytes;
        match self.budget.held.fetch_add(bytes, Ordering::Relaxed) + bytes <= self.budget.limit {
            true => Ok(()),
            false => Err(ApiError::overloaded(
                "Too many request bytes are held. Retry later, or raise max_buffered_bytes.",
            )),
        }
    }
}

impl Drop for Reservation {
    fn drop(&mut self) {
        self.budget.held.fetch_sub(self.bytes, Ordering::Relaxed);
    }
}
