//! Requests that wait in the proxy, and who goes next.
//!
//! Requests share a queue only if they have the same route. So none waits behind one that needs
//! something else, such as a decode.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::{Bound, RangeInclusive};
use std::sync::Arc;
use std::time::Instant;

use super::demand::{Demand, Precedence, TenantId};
use super::fair_shares::{FairShares, Lane};
use super::route::PoolSet;
use super::select::Wait;
use crate::attempt::Ticket;
use crate::cache::PromptHistory;
use crate::params::Params;

fn lane_of(demand: &Demand) -> Lane {
    let priority = if demand.retry { i64::MIN } else { demand.precedence.priority.into() };
    Lane { priority, tenant: demand.precedence.tenant }
}

fn keys_of(lane: Lane) -> RangeInclusive<QueueKey> {
    let key = |end| QueueKey { lane, is_late: end > 0, order: end, ticket: Ticket(end) };
    key(0)..=key(u64::MAX)
}

/// A place in a queue. Within a lane, the lowest goes first.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
struct QueueKey {
    lane: Lane,
    is_late: bool,
    order: u64,
    ticket: Ticket,
}

#[derive(Debug)]
pub struct Waiter {
    pub ticket: Ticket,
    pub demand: Demand,
    pub history: PromptHistory,
    pub since: Instant,
    /// Its uncached tokens on arrival.
    pub tokens: u64,
    /// When it gives way to those that are likelier to meet their target.
    pub late_at: Option<Instant>,
    /// What it last chose to wait for, when, and its uncached tokens then.
    pub wait: Option<(Wait, Instant, u64)>,
}

impl Waiter {
    /// What it counts for in its tenant's share.
    fn cost(&self) -> u64 {
        self.tokens.saturating_add(self.demand.output_tokens)
    }

    /// Others are meant to be able to pass it.
    fn is_bulk(&self) -> bool {
        self.demand.precedence != Precedence::default()
    }
}

#[derive(Debug, Default)]
struct Queue {
    waiters: BTreeMap<QueueKey, Waiter>,
    /// The oldest first.
    arrivals: BTreeMap<Ticket, QueueKey>,
    bulk: usize,
    late: usize,
    tokens: u64,
    /// The tokens that overtaken requests may take out of turn.
    owed: f64,
    /// When a request last left it for an engine.
    moved: Option<Instant>,
}

impl Queue {
    /// Its lanes of the best priority after `after`, with the least served tenant first.
    fn next_lanes(&self, after: Option<i64>, shares: &FairShares) -> Vec<Lane> {
        let lane_after = |lane: Option<Lane>| {
            let start = lane.map_or(Bound::Unbounded, |lane| Bound::Excluded(*keys_of(lane).end()));
            self.waiters.range((start, Bound::Unbounded)).next().map(|(key, _)| key.lane)
        };
        let first = lane_after(after.map(|priority| Lane { priority, tenant: TenantId(u64::MAX) }));
        let next = |lane: &Lane| lane_after(Some(*lane)).filter(|x| x.priority == lane.priority);
        let mut lanes: Vec<_> = std::iter::successors(first, next).collect();
        // None is negative, so their bits are in the same order.
        lanes.sort_by_cached_key(|lane| shares.served(*lane).to_bits());
        lanes
    }

    /// The oldest request, if others have passed it by enough to owe it a turn.
    fn overtaken(&self) -> Option<&Waiter> {
        let oldest = self.waiters.get(self.arrivals.values().next()?)?;
        (self.owed >= oldest.cost().max(1) as f64).then_some(oldest)
    }
}

/// No queue is empty, so there are never more queues than requests.
#[derive(Debug, Default)]
pub struct Queues {
    queues: BTreeMap<Arc<PoolSet>, Queue>,
    places: BTreeMap<Ticket, (Arc<PoolSet>, QueueKey)>,
    /// The queue that gets the next room on its decodes, which other queues may share.
    next_for_decode: Option<Arc<PoolSet>>,
    shares: FairShares,
    /// The `late_at` of those that are not late yet.
    deadlines: BTreeSet<(Instant, Ticket)>,
}

impl Queues {
    pub fn len(&self) -> usize {
        self.places.len()
    }

    pub fn all(
        &self,
    ) -> impl Iterator<Item = (&Arc<PoolSet>, impl ExactSizeIterator<Item = &Waiter>)> {
        self.queues.iter().map(|(route, queue)| (route, queue.waiters.values()))
    }

    /// When a request last left the queue in which this one waits.
    pub fn moved(&self, ticket: Ticket) -> Option<Instant> {
        self.queues.get(&self.places.get(&ticket)?.0)?.moved
    }

    pub fn next_for_decode(&self) -> Option<&PoolSet> {
        self.next_for_decode.as_deref()
    }

    /// Whether nothing that waits would go before a newcomer.
    pub fn is_first(&self, route: &PoolSet, demand: &Demand) -> bool {
        let passes = |x: &Queue| {
            x.waiters
                .keys()
                .next()
                .is_some_and(|key| key.lane.priority > demand.precedence.priority.into())
        };
        demand.retry
            || self
                .queues
                .get(route)
                .is_none_or(|queue| passes(queue) && queue.overtaken().is_none())
    }

    /// One that is owed a turn, and then by priority, by each tenant's share, and by their own order.
    pub fn in_turn(&self, route: &PoolSet) -> impl Iterator<Item = &Waiter> {
        self.queues.get(route).into_iter().flat_map(|queue| {
            let first = queue.next_lanes(None, &self.shares);
            let next = |lanes: &Vec<Lane>| {
                Some(queue.next_lanes(Some(lanes.first()?.priority), &self.shares))
            };
            let lanes = std::iter::successors(Some(first), next).flatten();
            queue
                .overtaken()
                .into_iter()
                .chain(lanes.flat_map(|lane| queue.waiters.range(keys_of(lane)).map(|x| x.1)))
        })
    }

    /// The lowest goes first, among queues that may share ranks.
    pub fn turn_of(&self, route: &PoolSet) -> Option<(i64, u64)> {
        let queue = self.queues.get(route)?;
        let lane = *queue.next_lanes(None, &self.shares).first()?;
        Some((
            queue.overtaken().map_or(lane.priority, |_| i64::MIN),
            self.shares.served(lane).to_bits(),
        ))
    }

    /// Each rank's part of the tokens that wait, beyond the two requests a rank that the proxy
    /// needs to choose from. What an engine has been sent can no longer be overtaken.
    pub fn surplus_per_rank(&self, route: &PoolSet, ranks: usize, params: &Params) -> u64 {
        let Some(queue) = self.queues.get(route) else { return 0 };
        let tokens = queue.tokens / queue.waiters.len() as u64
            * queue.waiters.len().saturating_sub(2 * ranks) as u64;
        let surplus = (params.surplus_share * tokens as f64) as u64 / ranks.max(1) as u64;
        if queue.bulk > 0 { surplus.min(params.most_bulk_surplus) } else { surplus }
    }

    /// Ageing runs on `work_clock`, and not on time.
    pub fn push(&mut self, route: Arc<PoolSet>, waiter: Waiter, work_clock: f64, params: &Params) {
        let (lane, precedence) = (lane_of(&waiter.demand), waiter.demand.precedence);
        let own = self.queues.get(&route);
        if own.is_none_or(|queue| queue.waiters.range(keys_of(lane)).next().is_none()) {
            let first_lane = |queue: &Queue| {
                let lanes = queue.next_lanes(lane.priority.checked_sub(1), &self.shares);
                lanes.first().copied().filter(|first| first.priority == lane.priority)
            };
            let rivals = self.queues.iter().filter(|(other, _)| other.shares_prefills_with(&route));
            if let Some(rival) = own.into_iter().chain(rivals.map(|x| x.1)).find_map(first_lane) {
                self.shares.join(lane, self.shares.served(rival));
            }
        }
        // Each sequence of a request counts those before it, so that other requests come between.
        let in_line = waiter.tokens.saturating_mul(1 + self.shares.sequences_waiting(precedence));
        let order = if waiter.demand.retry {
            0
        } else {
            (work_clock + params.ageing * in_line as f64) as u64
        };
        self.shares.add(waiter.ticket, precedence, waiter.cost());
        self.deadlines.extend(waiter.late_at.map(|late_at| (late_at, waiter.ticket)));
        self.file(route, QueueKey { lane, is_late: false, order, ticket: waiter.ticket }, waiter);
    }

    /// Moves the requests that have become late behind the others of their lanes.
    pub fn mark_late(&mut self, now: Instant) {
        while self.deadlines.first().is_some_and(|(late_at, _)| *late_at <= now) {
            self.deadlines.pop_first().and_then(|(_, ticket)| self.demote(ticket));
        }
    }

    fn demote(&mut self, ticket: Ticket) -> Option<()> {
        let (route, key) = self.places.get_mut(&ticket)?;
        let queue = self.queues.get_mut(route)?;
        let waiter = queue.waiters.remove(key)?;
        key.is_late = true;
        queue.late += 1;
        queue.arrivals.insert(ticket, *key);
        queue.waiters.insert(*key, waiter);
        Some(())
    }

    pub fn is_owed(&self, route: &PoolSet, ticket: Ticket) -> bool {
        self.queues.get(route).and_then(Queue::overtaken).is_some_and(|x| x.ticket == ticket)
    }

    pub fn has_bulk(&self, route: &PoolSet) -> bool {
        self.queues.get(route).is_some_and(|queue| queue.bulk > 0)
    }

    pub fn has_late(&self, route: &PoolSet) -> bool {
        self.queues.get(route).is_some_and(|queue| queue.late > 0)
    }

    fn file(&mut self, route: Arc<PoolSet>, key: QueueKey, waiter: Waiter) -> &mut Queue {
        // The queue's own copy of the route serves all its requests.
        let entry = self.queues.entry(route);
        self.places.insert(key.ticket, (entry.key().clone(), key));
        let queue = entry.or_default();
        queue.tokens += waiter.tokens;
        queue.bulk += usize::from(waiter.is_bulk());
        queue.late += usize::from(key.is_late);
        queue.arrivals.insert(key.ticket, key);
        queue.waiters.insert(key, waiter);
        queue
    }

    /// Turns a request away, to let a newcomer into a full queue. A retry was let in once already.
    pub fn make_room(&mut self, newcomer: &Waiter) -> Option<Ticket> {
        let is_new = |ticket: &Ticket| {
            self.places.get(ticket).is_some_and(|(_, key)| key.lane.priority > i64::MIN)
        };
        let refused =
            self.shares.to_refuse(newcomer.demand.precedence, newcomer.cost()).find(is_new)?;
        Some(self.remove(refused)?.ticket)
    }

    pub fn remove(&mut self, ticket: Ticket) -> Option<Waiter> {
        let (route, key) = self.places.remove(&ticket)?;
        let queue = self.queues.get_mut(&route)?;
        let waiter = queue.waiters.remove(&key)?;
        queue.tokens -= waiter.tokens;
        queue.bulk -= usize::from(waiter.is_bulk());
        queue.late -= usize::from(key.is_late);
        waiter.late_at.map(|late_at| self.deadlines.remove(&(late_at, ticket)));
        queue.arrivals.remove(&ticket);
        self.shares.remove(ticket, waiter.demand.precedence, waiter.cost());
        if queue.waiters.is_empty() {
            self.queues.remove(&route);
            self.set_lacks_decode(&route, false);
        }
        Some(waiter)
    }

    /// For a request that leaves its queue for an engine.
    pub fn take(
        &mut self,
        route: &PoolSet,
        ticket: Ticket,
        params: &Params,
        now: Instant,
    ) -> Option<Waiter> {
        let is_late = self.places.get(&ticket)?.1.is_late;
        self.queues.get_mut(route)?.moved = Some(now);
        let is_out_of_turn = self.is_owed(route, ticket);
        let waiter = self.remove(ticket)?;
        self.shares.charge(lane_of(&waiter.demand), waiter.demand.precedence.weight, waiter.cost());
        self.count_overtaking(route, &waiter, [is_out_of_turn, is_late], params);
        Some(waiter)
    }

    /// For any request that goes to an engine.
    pub fn count_overtaking(
        &mut self,
        route: &PoolSet,
        gone: &Waiter,
        [is_out_of_turn, is_late]: [bool; 2],
        params: &Params,
    ) {
        let (tokens, share) = (gone.cost() as f64, params.share_of_the_overtaken);
        for (other, queue) in &mut self.queues {
            let worst = queue.waiters.keys().next_back().map(|key| key.lane.priority);
            let passes_some = worst > Some(gone.demand.precedence.priority.into())
                || (queue.late > 0 && !is_late);
            if **other == *route && (is_out_of_turn || !passes_some) {
                queue.owed = (queue.owed - tokens).max(0.0);
            } else if passes_some && other.shares_prefills_with(route) {
                queue.owed += tokens * share / (1.0 - share);
            }
        }
    }

    pub fn record_wait(&mut self, ticket: Ticket, wait: (Wait, Instant, u64)) -> Option<()> {
        let (route, key) = self.places.get(&ticket)?;
        self.queues.get_mut(route)?.waiters.get_mut(key)?.wait = Some(wait);
        Some(())
    }

    /// The first queue to lack room on a decode keeps the next room until it no longer does.
    pub fn set_lacks_decode(&mut self, route: &Arc<PoolSet>, lacks_decode: bool) {
        if lacks_decode {
            self.next_for_decode.get_or_insert_with(|| route.clone());
        } else {
            self.next_for_decode.take_if(|next| next == route);
        }
    }

    /// The decode pools that a queue must leave to another. Single requests leave none.
    pub fn reserved_from(&self, route: &PoolSet) -> &[usize] {
        let ahead =
            self.next_for_decode().filter(|next| !route.prefills.is_empty() && *next != route);
        ahead.map_or(&[], |next| &next.decodes)
    }

    /// Moves each request to the queue of its new route. It keeps its place.
    pub fn reroute(&mut self, route_of: impl Fn(&Demand) -> PoolSet) {
        let was_next = self.next_for_decode.take();
        for (old_route, old) in std::mem::take(&mut self.queues) {
            for (key, waiter) in old.waiters {
                let route = Arc::new(route_of(&waiter.demand));
                if was_next.as_ref() == Some(&old_route) && route.exists() {
                    self.set_lacks_decode(&route, true);
                }
                let queue = self.file(route, key, Waiter { wait: None, ..waiter });
                (queue.moved, queue.owed) = (queue.moved.max(old.moved), queue.owed.max(old.owed));
            }
        }
    }
}
