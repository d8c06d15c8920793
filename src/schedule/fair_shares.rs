//! What each tenant has waiting, and what it has been given at each priority.
//!
//! Only requests that have waited are counted, so a tenant owes nothing for using an idle fleet.

use std::collections::{BTreeMap, BTreeSet};

use super::demand::{Precedence, TenantId};
use crate::attempt::Ticket;

/// Clients choose priorities, and so lanes. To forget them all costs each at most one turn.
const MOST_LANES: usize = 65_536;

/// The requests of one tenant at one priority.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct Lane {
    /// A retry's is below that of any request.
    pub priority: i64,
    pub tenant: TenantId,
}

#[derive(Debug, Default)]
struct Share {
    waiting: BTreeSet<Ticket>,
    waiting_tokens: u64,
    weight: f64,
}

/// Tokens over a tenant's weight.
#[derive(Debug, Clone, Copy, Default)]
struct LaneTokens {
    total: f64,
    last_request: f64,
}

#[derive(Debug, Default)]
pub struct FairShares {
    /// Those that have a request waiting.
    tenants: BTreeMap<TenantId, Share>,
    lanes: BTreeMap<Lane, LaneTokens>,
    /// How many sequences each request of several has waiting.
    batches: BTreeMap<u64, u64>,
}

impl FairShares {
    /// The lowest goes first, among the lanes of one priority.
    pub fn served(&self, lane: Lane) -> f64 {
        self.lanes.get(&lane).map_or(0.0, |served| served.total)
    }

    /// For a lane that begins to wait beside others, the least served of which has had `least`. It
    /// has earned nothing by being idle, and owes no more than its last request.
    pub fn join(&mut self, lane: Lane, least: f64) {
        let served = self.lane(lane);
        served.total = served.total.clamp(least, least + served.last_request);
    }

    fn lane(&mut self, lane: Lane) -> &mut LaneTokens {
        if self.lanes.len() >= MOST_LANES {
            self.lanes.clear();
        }
        self.lanes.entry(lane).or_default()
    }

    pub fn sequences_waiting(&self, precedence: Precedence) -> u64 {
        precedence.batch.and_then(|batch| self.batches.get(&batch)).copied().unwrap_or(0)
    }

    pub fn add(&mut self, ticket: Ticket, precedence: Precedence, tokens: u64) {
        let share = self.tenants.entry(precedence.tenant).or_default();
        share.weight = precedence.weight;
        share.waiting.insert(ticket);
        share.waiting_tokens += tokens;
        if let Some(batch) = precedence.batch {
            *self.batches.entry(batch).or_default() += 1;
        }
    }

    pub fn remove(&mut self, ticket: Ticket, precedence: Precedence, tokens: u64) {
        if let Some(share) = self.tenants.get_mut(&precedence.tenant) {
            share.waiting.remove(&ticket);
            share.waiting_tokens -= tokens;
            if share.waiting.is_empty() {
                self.tenants.remove(&precedence.tenant);
            }
        }
        match (precedence.batch, self.sequences_waiting(precedence)) {
            (None, _) => {}
            (Some(batch), ..=1) => drop(self.batches.remove(&batch)),
            (Some(batch), waiting) => drop(self.batches.insert(batch, waiting - 1)),
        }
    }

    /// For a request that leaves the queue for an engine.
    pub fn charge(&mut self, lane: Lane, weight: f64, tokens: u64) {
        let served = self.lane(lane);
        served.last_request = tokens as f64 / weight;
        served.total += served.last_request;
    }

    /// For a full queue: the newest requests of the tenant that is furthest over its share, unless
    /// the newcomer's own would be.
    pub fn to_refuse(&self, newcomer: Precedence, tokens: u64) -> impl Iterator<Item = Ticket> {
        let excess = |share: &Share| share.waiting_tokens as f64 / share.weight;
        let own = self.tenants.get(&newcomer.tenant).map_or(0, |share| share.waiting_tokens);
        let own = (own + tokens) as f64 / newcomer.weight;
        let worst = self.tenants.values().max_by(|a, b| excess(a).total_cmp(&excess(b)));
        let worst = worst.filter(|share| excess(share) > own);
        worst.into_iter().flat_map(|share| share.waiting.iter().rev().copied())
    }
}
