//! Requests that wait in the proxy, in the order in which they are considered.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Instant;

use super::placement::Affinity;
use crate::fleet::InstanceId;
use crate::openai::Prompt;

/// What a request needs.
#[derive(Debug, Clone, Default)]
pub struct Ask {
    pub model: Option<Arc<str>>,
    pub prompt: Arc<Prompt>,
    pub session: u64,
    /// The output that decode is expected to hold. `None` if prefill will serve it alone.
    pub output_tokens: Option<u64>,
    /// One entry for each time that an instance has failed it.
    pub avoid: Vec<InstanceId>,
    /// It has had its turn in the queue.
    pub retry: bool,
}

#[derive(Debug)]
pub struct Waiter<T> {
    pub ask: Ask,
    pub affinity: Option<Affinity>,
    pub since: Instant,
    /// Its uncached tokens on arrival.
    pub tokens: u64,
    pub handle: T,
}

/// Priority, then arrival number.
pub type Turn = (u64, u64);

#[derive(Debug, Clone)]
pub struct QueuePlace {
    pub(super) model: Option<Arc<str>>,
    pub(super) turn: Turn,
}

#[derive(Debug)]
pub struct Line<T> {
    pub waiters: BTreeMap<Turn, Waiter<T>>,
    pub tokens: u64,
    pub moved: Option<Instant>,
}

impl<T> Default for Line<T> {
    fn default() -> Self {
        Self { waiters: BTreeMap::new(), tokens: 0, moved: None }
    }
}

impl<T> Line<T> {
    pub fn push(&mut self, turn: Turn, waiter: Waiter<T>) {
        self.tokens += waiter.tokens;
        self.waiters.insert(turn, waiter);
    }

    pub fn remove(&mut self, turn: Turn) -> Option<Waiter<T>> {
        self.waiters.remove(&turn).inspect(|waiter| self.tokens -= waiter.tokens)
    }
}
