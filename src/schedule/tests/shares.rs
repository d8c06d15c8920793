//! Priorities, tenants' shares, and the turns of a request's sequences.

use std::collections::BTreeMap;

use super::*;

fn of(tenant: u64, weight: f64, priority: i32, tokens: u64) -> Demand {
    let precedence = Precedence { priority, tenant: TenantId(tenant), weight, batch: None };
    Demand { precedence, ..demand(tokens) }
}

/// One decode that takes one request at a time, so that the queue alone decides the order.
struct Gate {
    rig: Rig,
    running: Ticket,
    waiting: BTreeMap<Ticket, Demand>,
}

impl Gate {
    fn new(max_queued: usize) -> Self {
        let (prefill_policy, decode_policy) = (Policy::RoundRobin, Policy::RoundRobin);
        let mut rig = Rig::with(Options {
            prefill_policy,
            decode_policy,
            max_queued,
            max_sequences: Some(1),
            ..Options::default()
        });
        rig.add(instance(1, Role::Prefill, 1));
        rig.add(instance(2, Role::Decode, 1));
        Self { running: rig.place(&demand(1)).ticket, rig, waiting: BTreeMap::new() }
    }

    fn add(&mut self, demand: Demand) {
        self.waiting.insert(self.rig.enqueue(&demand), demand);
    }

    fn next(&mut self) -> Demand {
        self.rig.finish(self.running);
        self.running = self.rig.poll()[0].ticket;
        self.waiting.remove(&self.running).unwrap()
    }

    /// Each request that goes is replaced by its like. Gives each tenant's share of the tokens.
    fn shares(&mut self, turns: usize) -> BTreeMap<u64, f64> {
        let mut tokens = BTreeMap::<_, f64>::new();
        for _ in 0..turns {
            let demand = self.next();
            *tokens.entry(demand.precedence.tenant.0).or_default() += demand.prompt.tokens as f64;
            self.add(demand);
        }
        let total: f64 = tokens.values().sum();
        tokens.into_iter().map(|(tenant, tokens)| (tenant, tokens / total)).collect()
    }
}

#[test]
fn the_lowest_priority_goes_first_whatever_its_size_or_age() {
    let mut gate = Gate::new(100);
    [(5, 900), (0, 1000), (-3, 2000), (0, 1001)]
        .into_iter()
        .for_each(|(x, tokens)| gate.add(of(0, 1.0, x, tokens)));
    assert_eq!([(); 4].map(|()| gate.next().prompt.tokens), [2000, 1000, 1001, 900]);
}

#[test]
fn the_overtaken_get_a_tenth_of_the_tokens() {
    let mut gate = Gate::new(100);
    for _ in 0..4 {
        gate.add(of(1, 1.0, -1, 1000));
        gate.add(of(2, 1.0, 7, 3000));
    }
    let share = gate.shares(1000)[&2];
    assert!((0.09..0.11).contains(&share), "{share}");
}

#[test]
fn tenants_share_by_weight_in_tokens_however_much_each_sends() {
    let mut gate = Gate::new(1000);
    (0..200).for_each(|_| gate.add(of(1, 1.0, 0, 500)));
    (0..2).for_each(|_| gate.add(of(2, 3.0, 0, 8000)));
    let share = gate.shares(2000)[&2];
    assert!((0.73..0.77).contains(&share), "{share}");
}

#[test]
fn a_tenant_earns_nothing_by_being_idle_and_owes_nothing_for_having_been_alone() {
    let mut gate = Gate::new(1000);
    (0..5).for_each(|_| gate.add(of(1, 1.0, 0, 1000)));
    assert_eq!(gate.shares(500)[&1], 1.0);
    (0..5).for_each(|_| gate.add(of(2, 1.0, 0, 1000)));
    let share = gate.shares(20)[&2];
    assert!((0.45..0.56).contains(&share), "{share}");
}

#[test]
fn a_full_queue_refuses_the_tenant_that_is_furthest_over_its_share() {
    let mut gate = Gate::new(6);
    (0..6).for_each(|_| gate.add(of(1, 1.0, 0, 100)));
    assert!(matches!(gate.rig.submit(&of(1, 1.0, 0, 100)), Submitted::QueueFull));
    for newest in gate.waiting.keys().rev().take(4) {
        let submitted = gate.rig.submit(&of(2, 2.0, 0, 100));
        assert!(
            matches!(submitted, Submitted::QueuedInPlaceOf(_, x) if x == *newest),
            "{submitted:?}"
        );
    }
    assert!(matches!(gate.rig.submit(&of(2, 2.0, 0, 100)), Submitted::QueueFull));
    assert_eq!(gate.rig.scheduler.queues().len(), 6);
}

#[test]
fn another_request_comes_between_the_sequences_of_a_batch() {
    let mut gate = Gate::new(100);
    let precedence = Precedence { batch: Some(1), ..Precedence::default() };
    (0..64).for_each(|_| gate.add(Demand { precedence, ..demand(1000) }));
    gate.add(demand(1500));
    assert_eq!([(); 2].map(|()| gate.next().prompt.tokens), [1000, 1500]);
}

#[test]
fn a_tenant_of_a_worse_priority_gives_a_newcomer_no_head_start() {
    let mut gate = Gate::new(1000);
    for _ in 0..5 {
        gate.add(of(1, 1.0, 0, 1000));
        gate.add(of(2, 1.0, 1, 1000));
    }
    gate.shares(1000);
    (0..5).for_each(|_| gate.add(of(3, 1.0, 0, 1000)));
    let share = gate.shares(100)[&3];
    assert!((0.4..0.5).contains(&share), "{share}");
}
