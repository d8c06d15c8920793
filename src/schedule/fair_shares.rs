//! What each tenant has waiting and has been given, and what lower priorities are owed.
//!
//! Only requests that have waited are counted, so a tenant owes nothing for using an idle fleet.

use std::collections::{BTreeMap, BTreeSet};

use super::{Standing, TenantId, Ticket};

/// The share of tokens that goes to the requests which have waited longest, whatever their priority.
const SHARE_OF_THE_OVERTAKEN: f64 = 0.1;
const MOST_IDLE_TENANTS: usize = 4096;

#[derive(Debug, Default)]
struct Share {
    /// The tokens that it has been given, over its weight.
    served: f64,
    waiting: BTreeSet<Ticket>,
    waiting_tokens: u64,
    weight: f64,
}

#[derive(Debug, Default)]
pub struct FairShares {
    tenants: BTreeMap<TenantId, Share>,
    /// The `served` of the tenant that went last, just before it did.
    clock: f64,
    /// How many sequences each request of several has waiting.
    batches: BTreeMap<u64, u64>,
    /// The tokens that overtaken requests may take out of turn.
    owed: f64,
}

impl FairShares {
    /// The lowest goes first, among those of one priority.
    pub fn served(&self, tenant: TenantId) -> f64 {
        self.tenants.get(&tenant).map_or(self.clock, |share| share.served)
    }

    pub fn siblings_waiting(&self, standing: Standing) -> u64 {
        standing.batch.and_then(|batch| self.batches.get(&batch)).copied().unwrap_or(0)
    }

    pub fn add(&mut self, ticket: Ticket, standing: Standing, tokens: u64) {
        if self.tenants.len() > MOST_IDLE_TENANTS {
            self.tenants.retain(|_, share| !share.waiting.is_empty());
        }
        let share = self.tenants.entry(standing.tenant).or_default();
        // Time spent idle earns nothing, or a tenant that came back would shut the others out.
        if share.waiting.is_empty() {
            share.served = share.served.max(self.clock);
        }
        share.weight = standing.weight;
        share.waiting.insert(ticket);
        share.waiting_tokens += tokens;
        if let Some(batch) = standing.batch {
            *self.batches.entry(batch).or_default() += 1;
        }
    }

    pub fn remove(&mut self, ticket: Ticket, standing: Standing, tokens: u64) {
        if let Some(share) = self.tenants.get_mut(&standing.tenant) {
            share.waiting.remove(&ticket);
            share.waiting_tokens -= tokens;
        }
        match (standing.batch, self.siblings_waiting(standing)) {
            (None, _) => {}
            (Some(batch), ..=1) => drop(self.batches.remove(&batch)),
            (Some(batch), waiting) => drop(self.batches.insert(batch, waiting - 1)),
        }
    }

    /// For a request that leaves the queue for an engine.
    pub fn charge(&mut self, standing: Standing, tokens: u64) {
        let waiting = self.tenants.values().filter(|share| !share.waiting.is_empty());
        let least = waiting.map(|share| share.served).fold(self.served(standing.tenant), f64::min);
        self.clock = self.clock.max(least);
        if let Some(share) = self.tenants.get_mut(&standing.tenant) {
            share.served += tokens as f64 / standing.weight;
        }
    }

    pub fn record_overtaking(&mut self, tokens: u64) {
        self.owed += tokens as f64 * SHARE_OF_THE_OVERTAKEN / (1.0 - SHARE_OF_THE_OVERTAKEN);
    }

    pub fn is_owed(&self, tokens: u64) -> bool {
        self.owed >= tokens as f64
    }

    /// For a request of the worst priority that waits, in its turn or out of it.
    pub fn repay(&mut self, tokens: u64) {
        self.owed = (self.owed - tokens as f64).max(0.0);
    }

    /// For a full queue: the newest requests of the tenant that is furthest over its share, unless
    /// the newcomer's own would be.
    pub fn to_refuse(&self, newcomer: Standing, tokens: u64) -> impl Iterator<Item = Ticket> {
        let excess = |share: &Share| share.waiting_tokens as f64 / share.weight;
        let own = self.tenants.get(&newcomer.tenant).map_or(0, |share| share.waiting_tokens);
        let own = (own + tokens) as f64 / newcomer.weight;
        let worst = self.tenants.values().max_by(|a, b| excess(a).total_cmp(&excess(b)));
        let worst = worst.filter(|share| excess(share) > own);
        worst.into_iter().flat_map(|share| share.waiting.iter().rev().copied())
    }
}
