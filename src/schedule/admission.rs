//! Places a demand at once or queues it, and takes demands from the queues when ranks open.

use std::collections::BTreeSet;
use std::time::Instant;

use super::Standing;
use super::affinity::Affinity;
use super::candidates::Candidates;
use super::fleet_view::{Choice, Chosen, Claim, FleetView};
use super::queue::{Lane, QueueId, QueueKey, Waiter};
use super::route::Group;
use super::{Demand, Placement, Scheduler, Submitted, Ticket};

/// Smaller requests go first, but one can be overtaken only until each rank has done this many
/// times its own tokens.
const AGEING: f64 = 1.0;
/// How far down a queue to look for a request that suits an open rank.
const LOOK_AHEAD: usize = 64;

/// A queued request that can go.
struct Ready {
    ticket: Ticket,
    affinity: Affinity,
    chosen: Chosen,
}

/// Why no request of a queue can go.
enum Blocked {
    LacksDecode,
    AllWaitForPrefill,
}

impl Scheduler {
    /// Places a demand if nothing is ahead of it and ranks are free, and otherwise queues it.
    pub fn submit(&mut self, demand: &Demand, now: Instant) -> Submitted {
        self.discount_overdue_singles(now);
        self.tickets += 1;
        let ticket = Ticket(self.tickets);
        let history =
            self.conversations.find(&demand.prompt, demand.text.as_ref(), demand.conversation);
        let mut counted = demand.clone();
        counted.prompt.rescale(history.token_scale.unwrap_or(self.token_scales.get(&demand.model)));
        let demand = &counted;
        if let Some(pin) = &demand.pin {
            let chosen = self.choose_pinned(pin, demand, now);
            let placement = chosen
                .and_then(|x| self.place(ticket, demand, history, Affinity::default(), x, now));
            return placement.map_or(Submitted::PinGone, Submitted::Placed);
        }

        let id = QueueId { model: demand.model.clone(), route: self.router().route(demand).into() };
        let mut rng = self.rng.fork();
        let view = self.view(&id, now);
        let matches = view.matches(demand);
        let affinity = view.affinity(demand, &matches);
        let lane = Lane::of(demand);
        let cost = demand.prompt.uncached(affinity.matched()).saturating_add(demand.output_tokens);
        let is_first = demand.retry
            || self.queues.get(&id).is_none_or(|queue| {
                Some(lane.priority) < queue.best_priority() && queue.overtaken().is_none()
            });
        let choice = if is_first {
            Some(view.choose(demand, &history, &matches, affinity, now, &mut rng))
        } else if self.queues.lacks_decode(&id) {
            None
        } else {
            // Those in the queue wait for a prefill, which an appended turn takes nothing from.
            view.choose_append(demand, &history, &matches, affinity, &mut rng).ok().map(Choice::Go)
        };
        let is_appended = matches!(choice, Some(Choice::Go(Chosen { append: Some(_), .. })));

        let tokens = demand.prompt.uncached(affinity.matched());
        // A request that no prefill computes says nothing of the prefills' work.
        if !is_appended && (!id.route.exists() || !id.route.prefills.is_empty()) {
            let last_matched = affinity.matched().checked_sub(1);
            let prefix = last_matched.and_then(|last| demand.prompt.blocks.get(last));
            self.hot.record(prefix.copied(), self.prefills.len());
            self.sizes.record(tokens);
        }
        if let Some(Choice::Go(chosen)) = choice
            && let Some(placement) = self.place(ticket, demand, history, affinity, chosen, now)
        {
            self.queues.count_overtaking(&id, demand.standing.priority, cost, false);
            return Submitted::Placed(placement);
        }
        // A retry was let in once already, so it is never turned away.
        let mut refused = None;
        if self.queues.len() >= self.options.max_queued && !demand.retry {
            refused = self.queues.to_refuse(demand.standing, cost);
            if refused.and_then(|ticket| self.queues.remove(ticket)).is_none() {
                return Submitted::QueueFull;
            }
        }
        // Each sequence of a request counts those before it, so that other requests come between.
        let in_line =
            tokens.saturating_mul(1 + self.queues.shares.siblings_waiting(demand.standing));
        let order =
            if demand.retry { 0 } else { (self.work_clock + AGEING * in_line as f64) as u64 };
        let waiter = Waiter {
            demand: counted,
            history,
            since: now,
            tokens,
            affinity,
            fleet_version: self.fleet_version,
        };
        self.queues.push(id, QueueKey { lane, order, ticket }, waiter);
        refused.map_or(Submitted::Queued(ticket), |refused| {
            Submitted::QueuedInPlaceOf(ticket, refused)
        })
    }

    /// The lowest goes first, among queues that may share ranks.
    fn turn_of(&self, id: &QueueId) -> Option<(i64, u64)> {
        let queue = self.queues.get(id)?;
        let lane = queue.in_turn(&self.queues.shares).next()?.0.lane;
        let priority = if queue.overtaken().is_some() { i64::MIN } else { lane.priority };
        Some((priority, self.queues.shares.served(lane).to_bits()))
    }

    /// Places every queued demand that can go now. A rank opens as its work advances, which no
    /// event announces. So call this after each event, and every few milliseconds while any waits.
    pub fn poll_placements(&mut self, now: Instant) -> Vec<Placement> {
        self.discount_overdue_singles(now);
        let mut placements = Vec::new();
        let mut moving = self.queues.routed();
        // Queues may share ranks, so they take turns, from a random start.
        self.rng.shuffle(&mut moving);
        let is_contested = moving.len() > 1;
        let turn_of = |this: &Self, id: &_| if is_contested { this.turn_of(id) } else { None };
        let turns = moving.into_iter().enumerate().map(|(n, id)| (turn_of(self, &id), n, id));
        let mut turns: BTreeSet<_> = turns.collect();
        let mut taken = turns.len();
        while let Some((_, _, id)) = turns.pop_first() {
            if let Some(placement) = self.place_next(&id, now) {
                placements.push(placement);
                taken += 1;
                turns.insert((turn_of(self, &id), taken, id));
            }
        }
        placements
    }

    fn view<'a>(&'a self, id: &'a QueueId, now: Instant) -> FleetView<'a> {
        FleetView {
            prefills: &self.prefills,
            decodes: &self.decodes,
            pairs: &self.pairs,
            route: &id.route,
            reserved: self.queues.reserved_from(id),
            hot: &self.hot,
            homes: &self.homes,
            holders: &self.holders,
            options: &self.options,
            least_window: self.sizes.window(),
            overtaken: None,
            is_passed_over: false,
            agreement: self.siblings.as_ref().map_or(0.0, |x| x.agreement()),
            claims: Vec::new(),
            now,
        }
    }

    fn place_next(&mut self, id: &QueueId, now: Instant) -> Option<Placement> {
        let finding = self.look_down(id, now)?;
        self.queues.set_lacks_decode(id, matches!(finding, Err(Blocked::LacksDecode)));
        let Ready { ticket, affinity, chosen } = finding.ok()?;
        self.queues.get_mut(id)?.moved = Some(now);
        self.siblings.iter_mut().for_each(|siblings| siblings.queue_moved());
        let queue = self.queues.get(id)?;
        let is_out_of_turn = queue.overtaken().is_some_and(|(key, _)| key.ticket == ticket);
        let waiter = self.queues.remove(ticket)?;
        let Standing { priority, weight, .. } = waiter.demand.standing;
        self.queues.shares.charge(Lane::of(&waiter.demand), weight, waiter.cost());
        self.queues.count_overtaking(id, priority, waiter.cost(), is_out_of_turn);
        self.place(ticket, &waiter.demand, waiter.history, affinity, chosen, now)
    }

    /// Finds the first request of a queue that can go. `None` if no prefill is open to any.
    fn look_down(&mut self, id: &QueueId, now: Instant) -> Option<Result<Ready, Blocked>> {
        let mut rng = self.rng.fork();
        // A burst is queued before any reply has told how the model counts.
        let scale = self.token_scales.get(&id.model);
        self.queues.get_mut(id)?.rescale(scale);
        let queue = self.queues.get(id)?;
        let size = |group: &Group| Candidates::new(&self.prefills, &group.prefills).len();
        let ranks = id.route.groups.iter().map(size).max()?;
        let mut view = self.view(id, now);
        view.least_window = view.least_window.max(queue.surplus_per_rank(ranks));
        view.is_passed_over = self.siblings.as_ref().is_some_and(|x| x.is_passed_over());
        let overtaken = queue.overtaken();
        view.overtaken = overtaken.map(|(_, waiter)| waiter.demand.standing.priority);
        let opening = match view.best_opening() {
            None if self.ledger.has_worse_than(queue.best_priority()?) => 0,
            opening => opening?,
        };

        let mut finding = Err(Blocked::AllWaitForPrefill);
        let mut refreshed = Vec::new();
        // Prompts of this length have no pair. Shorter ones may.
        let mut unpaired = u64::MAX;
        for (key, waiter) in
            overtaken.into_iter().chain(queue.in_turn(&self.queues.shares)).take(LOOK_AHEAD)
        {
            let demand = &waiter.demand;
            if demand.prompt.tokens >= unpaired {
                continue;
            }
            let mut affinity = waiter.affinity;
            let mut awaited = affinity.best();
            let is_current = waiter.fleet_version == self.fleet_version;
            if !(is_current && view.still_waits(demand, affinity, waiter.since, opening)) {
                let matches = view.matches(demand);
                affinity = view.affinity(demand, &matches);
                match view.choose(
                    demand,
                    &waiter.history,
                    &matches,
                    affinity,
                    waiter.since,
                    &mut rng,
                ) {
                    Choice::Go(chosen) => {
                        finding = Ok(Ready { ticket: key.ticket, affinity, chosen });
                        break;
                    }
                    // Small requests would starve a large one of KV, so nobody passes it.
                    Choice::WaitForDecode => {
                        finding = Err(Blocked::LacksDecode);
                        break;
                    }
                    Choice::WaitForPair => {
                        unpaired = demand.prompt.tokens;
                        continue;
                    }
                    Choice::WaitForPrefill(rank) => awaited = rank,
                }
                refreshed.push((*key, affinity));
            }
            let tokens = demand.prompt.uncached(affinity.matched());
            view.claims.extend(awaited.map(|rank| Claim { rank, tokens }));
        }

        let waiters = &mut self.queues.get_mut(id)?.waiters;
        for (key, affinity) in refreshed {
            if let Some(waiter) = waiters.get_mut(&key) {
                waiter.affinity = affinity;
                waiter.fleet_version = self.fleet_version;
            }
        }
        Some(finding)
    }
}
