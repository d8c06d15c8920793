//! The work on one decode rank, and whether it is keeping up with its hand-offs.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use super::workers::Load;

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

#[derive(Debug)]
struct Pending {
    since: Instant,
    streamed: bool,
}

#[derive(Debug, Default)]
pub struct DecodeLoad {
    requests: usize,
    tokens: u64,
    /// Hand-offs whose prefill is done and which are not known to have started, oldest first.
    pending: BTreeMap<u64, Pending>,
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
        let full = capacity.is_some_and(|capacity| self.tokens + tokens > capacity)
            || limits.max_sequences.is_some_and(|most| self.requests >= most);
        self.requests == 0 || !(full || backed_up)
    }

    pub fn start(&mut self, tokens: u64) {
        self.requests += 1;
        self.tokens += tokens;
    }

    pub fn finish(&mut self, tokens: u64, handoff: Option<u64>) {
        self.requests = self.requests.saturating_sub(1);
        self.tokens = self.tokens.saturating_sub(tokens);
        handoff.and_then(|handoff| self.pending.remove(&handoff));
    }

    /// Returns the hand-off's number.
    pub fn hand_off(&mut self, streamed: bool, now: Instant) -> u64 {
        self.handoffs += 1;
        self.pending.insert(self.handoffs, Pending { since: now, streamed });
        self.handoffs
    }

    pub fn started(&mut self, handoff: u64) {
        self.pending.remove(&handoff);
        self.latest_started = self.latest_started.max(handoff);
    }

    pub fn is_pending(&self, handoff: u64) -> bool {
        self.pending.contains_key(&handoff)
    }

    fn arrived(&self, by: Instant) -> impl Iterator<Item = u64> {
        let arrived =
            self.pending.iter().take_while(move |(_, leg)| leg.since + ARRIVAL_TIME <= by);
        arrived.map(|(handoff, _)| *handoff)
    }

    pub fn wants_report(&self, now: Instant) -> bool {
        self.arrived(now).next().is_some()
    }

    /// The engine schedules in order of arrival, so all but the last `waiting` have started.
    /// If it gives no count, nothing will ever show that an unstreamed leg has.
    pub fn observe(&mut self, waiting: Option<u64>, asked: Instant) {
        let Some(waiting) = waiting else { return self.pending.retain(|_, leg| leg.streamed) };
        let arrived: Vec<u64> = self.arrived(asked).collect();
        for handoff in arrived.into_iter().rev().skip(waiting as usize) {
            self.started(handoff);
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
