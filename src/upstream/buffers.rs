//! Counts the bytes of request bodies, which are held for as long as a leg may need them.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use crate::error::ApiError;

#[derive(Debug)]
pub struct BufferBudget {
    held: AtomicUsize,
    limit: usize,
}

impl BufferBudget {
    pub fn new(limit: usize) -> Arc<Self> {
        Arc::new(Self { held: AtomicUsize::new(0), limit })
    }

    pub fn reserve(self: &Arc<Self>) -> Reservation {
        Reservation { budget: self.clone(), bytes: 0 }
    }

    pub fn held(&self) -> usize {
        self.held.load(Ordering::Relaxed)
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
