//! The face of a sequence's state machine: inputs and the time go in, and actions come out.

use std::collections::VecDeque;
use std::time::Instant;

use super::context::Context;
use super::life::Life;
use super::timer::Timers;
use super::{Action, Input, Surroundings, Work};

/// After `new` and after each `handle`, perform all that `poll_action` gives, in order. Then stop
/// if `is_done`, or else wait for the next input, until `poll_timeout` at the latest.
///
/// The machine can outlive its answer and its client, to free blocks.
pub struct Machine {
    work: Work,
    life: Life,
    actions: VecDeque<Action>,
}

impl Machine {
    pub fn new(work: Work, now: Instant, surroundings: &dyn Surroundings) -> Self {
        let mut actions = VecDeque::with_capacity(4);
        let life =
            Life::begin(&mut Context { now, work: &work, surroundings, actions: &mut actions });
        Self { work, life, actions }
    }

    pub fn handle(&mut self, input: Input, now: Instant, surroundings: &dyn Surroundings) {
        let Self { work, life, actions } = self;
        life.handle(input, &mut Context { now, work, surroundings, actions });
    }

    pub fn poll_action(&mut self) -> Option<Action> {
        self.actions.pop_front()
    }

    pub fn poll_timeout(&self) -> Option<Instant> {
        self.life.timers().filter_map(Timers::next_expiry).min()
    }

    pub fn is_done(&self) -> bool {
        self.life.is_over()
    }
}
