//! The work on one decode rank, and whether it is keeping up with its hand-offs.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use super::workers::Load;
use crate::fleet::EngineQueue;

/// By this time a leg has got from the API server into the engine's own counts.
const ARRIVAL_TIME: Duration = Duration::from_secs(1);
/// Several, so that one stuck request does not close a rank.
const OVERDUE_TO_CLOSE: usize = 4;

#[derive(Debug, Clone, Copy)]
pub struct DecodeLimits {
    pub max_sequences: Option<usize>,
    /// A hand-off that has not started after this long is overdue.
    pub patience: Duration,
}

#[derive(Debug, Clone, Copy)]
pub struct Pending {
    pub since: Instant,
    /// Its first token will show when it has started.
    pub streamed: bool,
    /// It has a priority, so later legs may be scheduled before it.
    pub overtakable: bool,
}

/// What is tracked of one leg, beyond its tokens.
#[derive(Debug, Clone, Copy)]
pub enum Stage {
    Counted,
    /// In WRITE, it waits in the engine while prefill runs.
    Early,
    HandedOff(u64),
}

#[derive(Debug, Default)]
pub struct DecodeLoad {
    requests: usize,
    tokens: u64,
    /// Hand-offs whose prefill is done and which are not known to have started, oldest first.
    pending: BTreeMap<u64, Pending>,
    early: u64,
    handoffs: u64,
    latest_started: u64,
}

impl DecodeLoad {
    /// Whether a prefill that starts now would be collected in time.
    pub fn has_room(
        &self,
        tokens: u64,
        capacity: Option<u64>,
        limits: DecodeLimits,
        now: Instant,
    ) -> bool {
        let overdue =
            |(_, leg): (_, &Pending)| now.saturating_duration_since(leg.since) > limits.patience;
        let backed_up = self.pending.len() >= OVERDUE_TO_CLOSE
            && self
                .pending
                .range(self.latest_started..)
                .nth(OVERDUE_TO_CLOSE - 1)
                .is_some_and(overdue);
        // What could never fit is let through, for the engine to reject, and holds up nobody.
        let full = capacity
            .is_some_and(|capacity| tokens <= capacity && self.tokens + tokens > capacity)
            || limits.max_sequences.is_some_and(|most| self.requests >= most);
        self.requests == 0 || !(full || backed_up)
    }

    pub fn start(&mut self, tokens: u64) {
        self.requests += 1;
        self.tokens += tokens;
    }

    fn leave(&mut self, stage: Stage) {
        match stage {
            Stage::Counted => {}
            Stage::Early => self.early = self.early.saturating_sub(1),
            Stage::HandedOff(handoff) => drop(self.pending.remove(&handoff)),
        }
    }

    pub fn finish(&mut self, tokens: u64, stage: Stage) {
        self.requests = self.requests.saturating_sub(1);
        self.tokens = self.tokens.saturating_sub(tokens);
        self.leave(stage);
    }

    pub fn sent_early(&mut self) -> Stage {
        self.early += 1;
        Stage::Early
    }

    pub fn hand_off(&mut self, stage: Stage, pending: Pending) -> Stage {
        self.leave(stage);
        self.handoffs += 1;
        self.pending.insert(self.handoffs, pending);
        Stage::HandedOff(self.handoffs)
    }

    pub fn started(&mut self, stage: Stage) -> Stage {
        self.leave(stage);
        if let Stage::HandedOff(handoff) = stage {
            self.latest_started = self.latest_started.max(handoff);
        }
        Stage::Counted
    }

    pub fn is_pending(&self, stage: Stage) -> bool {
        !matches!(stage, Stage::HandedOff(handoff) if !self.pending.contains_key(&handoff))
    }

    fn arrived(&self, by: Instant) -> impl Iterator<Item = u64> {
        let arrived =
            self.pending.iter().take_while(move |(_, leg)| leg.since + ARRIVAL_TIME <= by);
        arrived.map(|(handoff, _)| *handoff)
    }

    pub fn wants_report(&self, now: Instant) -> bool {
        self.arrived(now).next().is_some()
    }

    /// The engine schedules in order of arrival, so all but the last few that wait have started.
    /// If it gives no count, nothing will ever show that an unstreamed leg has.
    pub fn observe(&mut self, queue: Option<EngineQueue>, asked: Instant) {
        let Some(queue) = queue else { return self.pending.retain(|_, leg| leg.streamed) };
        // A leg that is blocked gets passed over, and it could be any of them.
        if queue.blocked > self.early {
            return;
        }
        let waiting = queue.waiting.saturating_sub(self.early);
        let arrived: Vec<u64> = self.arrived(asked).collect();
        for handoff in arrived.into_iter().rev().skip(waiting as usize) {
            if waiting == 0 || self.pending.get(&handoff).is_some_and(|leg| !leg.overtakable) {
                self.started(Stage::HandedOff(handoff));
            }
        }
    }
}

impl Load for DecodeLoad {
    fn requests(&self) -> usize {
        self.requests
    }

    fn tokens(&self) -> u64 {
        self.tokens
    }

    fn restarted(&mut self) {}
}
