//! Requests that wait in the proxy, in the order in which they are considered.

use std::collections::BTreeMap;
use std::ops::{Bound, RangeInclusive};
use std::sync::Arc;
use std::time::Instant;

use super::affinity::Affinity;
use super::fair_shares::FairShares;
use super::route::{Group, Route};
use super::{Demand, Ticket};
use super::{Standing, TenantId};
use crate::cache::History;

/// A smaller change in how a model counts tokens is not worth a pass over its queue.
const LEAST_RESCALE: f32 = 0.05;
/// What an engine has been sent can no longer be overtaken. This fills a step of vLLM's usual size,
/// and a rank that takes more widens its own window.
const MOST_BULK_SURPLUS: u64 = 8192;
/// The share of tokens that goes to the requests which have waited longest, whatever their priority.
const SHARE_OF_THE_OVERTAKEN: f64 = 0.1;

/// Requests share a queue only if they have the same model and can go to the same ranks. So none
/// waits behind one that needs something else, such as a decode.
#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord)]
pub struct QueueId {
    pub model: Option<Arc<str>>,
    pub route: Arc<Route>,
}

impl QueueId {
    /// Adapters have pools of their own, within the one of their base model.
    fn shares_ranks_with(&self, other: &Self) -> bool {
        self.route.classes.iter().any(|class| other.route.classes.contains(class))
    }
}

/// The requests of one tenant at one priority.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct Lane {
    /// A retry's is below that of any request.
    pub priority: i64,
    pub tenant: TenantId,
}

impl Lane {
    pub fn of(demand: &Demand) -> Self {
        let priority = if demand.retry { i64::MIN } else { demand.standing.priority.into() };
        Self { priority, tenant: demand.standing.tenant }
    }

    fn keys(self) -> RangeInclusive<QueueKey> {
        let key = |end| QueueKey { lane: self, order: end, ticket: Ticket(end) };
        key(0)..=key(u64::MAX)
    }
}

/// A place in a queue. Within a lane, the lowest goes first.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct QueueKey {
    pub lane: Lane,
    pub order: u64,
    pub ticket: Ticket,
}

#[derive(Debug)]
pub struct Waiter {
    pub demand: Demand,
    pub history: History,
    pub since: Instant,
    /// Its uncached tokens on arrival.
    pub tokens: u64,
    pub affinity: Affinity,
    /// The version of the fleet in which `affinity` was found. In a later one it is void.
    pub fleet_version: u64,
}

impl Waiter {
    /// What it counts for in its tenant's share.
    pub fn cost(&self) -> u64 {
        self.tokens.saturating_add(self.demand.output_tokens)
    }

    /// Others are meant to be able to pass it.
    fn is_bulk(&self) -> bool {
        self.demand.standing != Standing::default()
    }
}

#[derive(Debug, Default)]
pub struct ModelQueue {
    pub waiters: BTreeMap<QueueKey, Waiter>,
    /// The oldest first.
    arrivals: BTreeMap<Ticket, QueueKey>,
    bulk: usize,
    /// The tokens that overtaken requests may take out of turn.
    owed: f64,
    tokens: u64,
    /// When a request last left it for an engine.
    pub moved: Option<Instant>,
    /// The scale of tokens by which its prompts were last counted.
    scale: f32,
}

impl ModelQueue {
    /// Its lanes of the best priority after `after`, with the least served tenant first.
    fn next_lanes(&self, after: Option<i64>, shares: &FairShares) -> Vec<Lane> {
        let lane_after = |lane: Option<Lane>| {
            let start = lane.map_or(Bound::Unbounded, |lane| Bound::Excluded(*lane.keys().end()));
            self.waiters.range((start, Bound::Unbounded)).next().map(|(key, _)| key.lane)
        };
        let first = lane_after(after.map(|priority| Lane { priority, tenant: TenantId(u64::MAX) }));
        let next = |lane: &Lane| lane_after(Some(*lane)).filter(|x| x.priority == lane.priority);
        let mut lanes: Vec<_> = std::iter::successors(first, next).collect();
        // None is negative, so their bits are in the same order.
        lanes.sort_by_cached_key(|lane| shares.served(*lane).to_bits());
        lanes
    }

    pub fn best_priority(&self) -> Option<i64> {
        self.waiters.first_key_value().map(|(key, _)| key.lane.priority)
    }

    fn worst_priority(&self) -> Option<i64> {
        self.waiters.last_key_value().map(|(key, _)| key.lane.priority)
    }

    /// The oldest request, if better priorities have passed it by enough to owe it a turn.
    pub fn overtaken(&self) -> Option<(&QueueKey, &Waiter)> {
        let oldest = self.waiters.get_key_value(self.arrivals.values().next()?)?;
        (self.owed >= oldest.1.cost().max(1) as f64).then_some(oldest)
    }

    /// Its least served lane of this priority.
    fn first_lane(&self, priority: i64, shares: &FairShares) -> Option<Lane> {
        let lanes = self.next_lanes(priority.checked_sub(1), shares);
        lanes.first().copied().filter(|lane| lane.priority == priority)
    }

    /// By priority, then by each tenant's share, and then by their own order.
    pub fn in_turn<'a>(
        &'a self,
        shares: &'a FairShares,
    ) -> impl Iterator<Item = (&'a QueueKey, &'a Waiter)> {
        let mut after = None;
        let priorities = std::iter::from_fn(move || {
            let lanes = self.next_lanes(after, shares);
            after = Some(lanes.first()?.priority);
            Some(lanes)
        });
        priorities.flatten().flat_map(|lane| self.waiters.range(lane.keys()))
    }

    /// Counts its prompts again, unless that would change little. Their order stays.
    pub fn rescale(&mut self, scale: f32) {
        if (scale - self.scale).abs() > LEAST_RESCALE * scale {
            self.scale = scale;
            for Waiter { demand, history, .. } in self.waiters.values_mut() {
                demand.prompt.rescale(history.token_scale.unwrap_or(scale));
            }
        }
    }

    /// Half of each rank's share of the tokens that wait, beyond the two requests a rank that the
    /// proxy needs to choose from.
    pub fn surplus_per_rank(&self, ranks: usize) -> u64 {
        let kept = 2 * ranks.max(1);
        let surplus = self.waiters.len().saturating_sub(kept);
        let mean_tokens = self.tokens / self.waiters.len().max(1) as u64;
        let surplus = mean_tokens * surplus as u64 / kept as u64;
        if self.bulk > 0 { surplus.min(MOST_BULK_SURPLUS) } else { surplus }
    }
}

/// No queue is empty, so there are never more queues than requests.
#[derive(Debug, Default)]
pub struct Queues {
    queues: BTreeMap<QueueId, ModelQueue>,
    places: BTreeMap<Ticket, (QueueId, QueueKey)>,
    /// The queue that gets the next room on its decodes, which other queues may share.
    next_for_decode: Option<QueueId>,
    pub shares: FairShares,
}

impl Queues {
    pub fn len(&self) -> usize {
        self.places.len()
    }

    pub fn get(&self, id: &QueueId) -> Option<&ModelQueue> {
        self.queues.get(id)
    }

    pub fn get_mut(&mut self, id: &QueueId) -> Option<&mut ModelQueue> {
        self.queues.get_mut(id)
    }

    pub fn holding(&self, ticket: Ticket) -> Option<&ModelQueue> {
        self.get(&self.places.get(&ticket)?.0)
    }

    pub fn all(&self) -> impl Iterator<Item = (&QueueId, &ModelQueue)> {
        self.queues.iter()
    }

    pub fn next_for_decode(&self) -> Option<&QueueId> {
        self.next_for_decode.as_ref()
    }

    /// The queues that have somewhere to go.
    pub fn routed(&self) -> Vec<QueueId> {
        self.queues.keys().filter(|id| id.route.exists()).cloned().collect()
    }

    pub fn push(&mut self, id: QueueId, key: QueueKey, waiter: Waiter) {
        let own = self.queues.get(&id);
        if own.is_none_or(|queue| queue.waiters.range(key.lane.keys()).next().is_none()) {
            let first_lane = |queue: &ModelQueue| queue.first_lane(key.lane.priority, &self.shares);
            let mut rivals = self.queues.iter().filter(|(other, _)| other.shares_ranks_with(&id));
            let rival =
                own.and_then(first_lane).or_else(|| rivals.find_map(|(_, x)| first_lane(x)));
            if let Some(least) = rival.map(|lane| self.shares.served(lane)) {
                self.shares.join(key.lane, least);
            }
        }
        self.shares.add(key.ticket, waiter.demand.standing, waiter.cost());
        self.file(id, key, waiter);
    }

    /// A retry was let in once already, so it is never turned away.
    pub fn to_refuse(&self, newcomer: Standing, tokens: u64) -> Option<Ticket> {
        let is_new = |ticket: &Ticket| {
            self.places.get(ticket).is_some_and(|(_, key)| key.lane.priority > i64::MIN)
        };
        self.shares.to_refuse(newcomer, tokens).find(is_new)
    }

    /// For a request of `id` that goes to an engine.
    pub fn count_overtaking(
        &mut self,
        id: &QueueId,
        priority: i32,
        tokens: u64,
        is_out_of_turn: bool,
    ) {
        let tokens = tokens as f64;
        for (other, queue) in &mut self.queues {
            let passes_some = queue.worst_priority() > Some(priority.into());
            if other == id && (is_out_of_turn || !passes_some) {
                queue.owed = (queue.owed - tokens).max(0.0);
            } else if passes_some && other.shares_ranks_with(id) {
                queue.owed += tokens * SHARE_OF_THE_OVERTAKEN / (1.0 - SHARE_OF_THE_OVERTAKEN);
            }
        }
    }

    fn file(&mut self, id: QueueId, key: QueueKey, waiter: Waiter) -> &mut ModelQueue {
        // The queue's own copy of the route serves all its requests.
        let entry = self.queues.entry(id);
        self.places.insert(key.ticket, (entry.key().clone(), key));
        let queue = entry.or_default();
        queue.tokens += waiter.tokens;
        queue.bulk += usize::from(waiter.is_bulk());
        queue.arrivals.insert(key.ticket, key);
        queue.waiters.insert(key, waiter);
        queue
    }

    pub fn remove(&mut self, ticket: Ticket) -> Option<Waiter> {
        let (id, key) = self.places.remove(&ticket)?;
        let queue = self.queues.get_mut(&id)?;
        let waiter = queue.waiters.remove(&key)?;
        queue.tokens -= waiter.tokens;
        queue.bulk -= usize::from(waiter.is_bulk());
        queue.arrivals.remove(&ticket);
        self.shares.remove(ticket, waiter.demand.standing, waiter.cost());
        if queue.waiters.is_empty() {
            self.queues.remove(&id);
            self.set_lacks_decode(&id, false);
        }
        Some(waiter)
    }

    pub fn lacks_decode(&self, id: &QueueId) -> bool {
        self.next_for_decode.as_ref() == Some(id)
    }

    /// The first queue to lack room on a decode keeps the next room until it no longer does.
    pub fn set_lacks_decode(&mut self, id: &QueueId, lacks_decode: bool) {
        if lacks_decode {
            self.next_for_decode.get_or_insert_with(|| id.clone());
        } else {
            self.next_for_decode.take_if(|next| next == id);
        }
    }

    /// The groups whose decodes this queue must leave to another. Single requests leave none.
    pub fn reserved_from(&self, id: &QueueId) -> &[Group] {
        let has_prefill = !id.route.prefills.is_empty();
        let ahead = self.next_for_decode.as_ref().filter(|next| has_prefill && *next != id);
        ahead.map_or(&[], |next| &next.route.groups)
    }

    /// Moves each request to the queue of its new route. It keeps its place.
    pub fn reroute(&mut self, route: impl Fn(&Demand) -> Route) {
        let was_next = self.next_for_decode.take();
        for (old_id, old) in std::mem::take(&mut self.queues) {
            for (key, waiter) in old.waiters {
                let id =
                    QueueId { model: old_id.model.clone(), route: route(&waiter.demand).into() };
                if was_next.as_ref() == Some(&old_id) && id.route.exists() {
                    self.set_lacks_decode(&id, true);
                }
                let queue = self.file(id, key, waiter);
                queue.moved = queue.moved.max(old.moved);
            }
        }
    }
}
