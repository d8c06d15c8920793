//! The real scheduler of each replica, driven as `placement` and `sources` drive it.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use super::cell::Cell;
use super::engine::ModelEngine;
use super::workload::Turn;
use crate::attempt::{Progress, Ticket};
use crate::cache::Head;
use crate::fleet::{Addresses, Fleet, Instance, InstanceId, Profile};
use crate::moriio::{Registration, Role};
use crate::replica::{Position, ReplicaId, Replication};
use crate::schedule::{
    Demand, Event, Options, Placement, Precedence, Scheduler, Shape, Submitted, TenantId,
};

/// Of the probes, which come once a second, one in this many reads a report unasked.
const PROBES_A_REPORT: u64 = 5;

fn instances(cell: &Cell) -> impl Iterator<Item = Instance> {
    let roles = [Role::Prefill, Role::Decode].into_iter().zip(cell.fleet);
    let each = roles.flat_map(|(role, (count, spec))| (0..count).map(move |_| (role, spec)));
    each.zip(0..).map(|((role, spec), number)| {
        let http = std::net::SocketAddr::from(([127, 0, 0, 1], 8000 + number));
        let registration = Registration {
            role,
            mode: cell.mode,
            http: http.to_string().parse().unwrap(),
            kv: format!("host:127.0.0.1,handshake:{},notify:1", http.port()).parse().unwrap(),
            tp_size: 1,
            dp_size: spec.ranks,
            node_hosts: Vec::new(),
            legacy: false,
        };
        let mut profile = Profile { version: Some("0.36.0".into()), ..Profile::default() };
        profile.capacity.rank_tokens = Some(spec.kv_tokens * cell.overstated);
        profile.nodes.dp_size_local = Some(spec.ranks);
        let addresses = Addresses { http, nodes: vec![Some(http.ip())] };
        Instance::new(InstanceId(number.into()), registration, None, addresses, profile, None)
    })
}

/// A replica, and a ticket of its scheduler.
pub type Owner = (usize, Ticket);

pub struct Proxies {
    schedulers: Vec<Scheduler>,
    /// One for each, if there are several.
    replications: Vec<Replication>,
    /// The request that each queued ticket is for.
    queued: BTreeMap<Owner, usize>,
    start: Instant,
    token_scale: f64,
    is_cut: bool,
    batches: u64,
    probes: u64,
}

impl Proxies {
    pub fn new(cell: &Cell, options: Options, seed: u64) -> Self {
        let start = Instant::now();
        let mut fleet = Fleet::default();
        for instance in instances(cell) {
            fleet.register(instance.into(), start);
        }
        let mut replications = Vec::new();
        let scheduler = |replica| {
            let mut scheduler = Scheduler::new(options, seed + replica);
            if cell.replicas > 1 {
                let replication =
                    replications.push_mut(Replication::new(ReplicaId(replica), &mut scheduler));
                replication.set_cut_off(cell.is_cut, &mut scheduler, start);
            }
            for mut member in fleet.members().cloned() {
                member.record_healthy(start);
                scheduler.apply(Event::MemberChanged(&member), start);
            }
            scheduler
        };
        Self {
            schedulers: (0..cell.replicas as u64).map(scheduler).collect(),
            replications,
            queued: BTreeMap::new(),
            start,
            token_scale: cell.token_scale,
            is_cut: cell.is_cut,
            batches: 0,
            probes: 0,
        }
    }

    fn instant(&self, now: f64) -> Instant {
        self.start + Duration::from_secs_f64(now)
    }

    /// `batch` is the priority of a request of the batch tenant.
    pub fn submit(
        &mut self,
        (replica, request): (usize, usize),
        turn: &Turn,
        batch: Option<i32>,
        retry: bool,
        now: f64,
    ) -> Option<Placement> {
        let of_batch =
            |priority| Precedence { priority, tenant: TenantId(1), ..Precedence::default() };
        let mut demand = Demand {
            model: None,
            precedence: batch.map(of_batch).unwrap_or_default(),
            targets: if batch.is_none() {
                self.schedulers[replica].options().targets
            } else {
                Default::default()
            },
            prompt: turn.prompt(self.token_scale),
            head: None,
            session: turn.session,
            conversation: None,
            output_tokens: Demand::expected_output(Some(turn.output)),
            shows_first_token: true,
            shapes: &[Shape::Pair],
            pair_rule: None,
            pin: None,
            avoid: Vec::new(),
            retry,
        };
        let now = self.instant(now);
        let mut submitted = self.schedulers[replica].submit(&demand, now);
        if let Submitted::NeedsHead(length) = submitted {
            demand.head = Some(Head { length, hash: turn.hash_of_first(length) });
            submitted = self.schedulers[replica].submit(&demand, now);
        }
        match submitted {
            Submitted::Placed(placement) => return Some(placement),
            Submitted::Queued(ticket) => self.queued.insert((replica, ticket), request),
            refused => panic!("{refused:?}"),
        };
        None
    }

    pub fn report(&mut self, (replica, ticket): Owner, progress: Progress, now: f64) {
        let now = self.instant(now);
        self.schedulers[replica].apply(Event::Request(ticket, progress), now);
    }

    /// The queued requests of one replica that can go.
    pub fn poll(&mut self, replica: usize, now: f64) -> Vec<(usize, Placement)> {
        let now = self.instant(now);
        let placements = self.schedulers[replica].poll_placements(now);
        let request = |x: Placement| (self.queued.remove(&(replica, x.ticket)).unwrap(), x);
        placements.into_iter().map(request).collect()
    }

    /// The link takes no time.
    pub fn pass_news(&mut self, now: f64) {
        let now = self.instant(now);
        self.replications
            .iter_mut()
            .zip(&mut self.schedulers)
            .for_each(|(x, scheduler)| x.follow(scheduler, now));
        if self.replications.iter().any(Replication::has_news) {
            self.send_batches(now);
        }
    }

    fn send_batches(&mut self, now: Instant) {
        let replicas = self.replications.len();
        for from in 0..replicas {
            let hints = self.replications[from].take_news().unwrap();
            let position = Position {
                from: ReplicaId(from as u64),
                number: self.batches,
                starts_recap: self.batches == 0,
            };
            for to in (0..replicas).filter(|to| *to != from && !self.is_cut) {
                assert!(self.replications[to].receive(
                    position,
                    hints.clone(),
                    &mut self.schedulers[to],
                    now
                ));
            }
        }
        self.batches += 1;
    }

    pub fn probe(&mut self, engines: &[ModelEngine], now: f64) {
        let now = self.instant(now);
        self.probes += 1;
        // A replica that has no news still says so.
        self.send_batches(now);
        for scheduler in &mut self.schedulers {
            for (instance, engine) in (0..).map(InstanceId).zip(engines) {
                if self.probes.is_multiple_of(PROBES_A_REPORT)
                    || scheduler.wants_report(instance, now).is_some()
                {
                    let report = &engine.report();
                    scheduler.apply(Event::Report { instance, report, read: now..now }, now);
                }
            }
            scheduler.apply(Event::Tick, now);
        }
    }
}
