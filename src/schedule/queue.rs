//! Requests that wait in the proxy, in the order in which they are considered.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Instant;

use super::placement::Affinity;
use super::{Demand, Shape, Ticket};
use crate::moriio::Role;

#[derive(Debug)]
pub struct Waiter {
    pub ask: Demand,
    pub affinity: Option<Affinity>,
    pub since: Instant,
    /// Its uncached tokens on arrival.
    pub tokens: u64,
    pub ticket: Ticket,
}

/// Priority, then arrival number.
pub type Turn = (u64, u64);

/// A model, and the shape that its requests wait for.
pub type LineId = (Option<Arc<str>>, u8);

pub fn line_id(ask: &Demand, shape: Option<Shape>) -> LineId {
    let lane = match shape {
        None => 0,
        Some(Shape::Pair) => 1,
        Some(Shape::Single(Role::Prefill)) => 2,
        Some(Shape::Single(Role::Decode)) => 3,
    };
    (ask.model.clone(), lane)
}

#[derive(Debug, Default)]
pub struct Line {
    pub waiters: BTreeMap<Turn, Waiter>,
    pub tokens: u64,
    pub moved: Option<Instant>,
}

impl Line {
    pub fn push(&mut self, turn: Turn, waiter: Waiter) {
        self.tokens += waiter.tokens;
        self.waiters.insert(turn, waiter);
    }

    pub fn remove(&mut self, turn: Turn) -> Option<Waiter> {
        self.waiters.remove(&turn).inspect(|waiter| self.tokens -= waiter.tokens)
    }
}
