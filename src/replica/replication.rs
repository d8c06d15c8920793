//! Sends this replica's changes, and receives each other replica's hints in their order.

use std::collections::{BTreeMap, BTreeSet};
use std::time::{Duration, Instant};

use super::hint::{Hint, MOST_BLOCKS_SENT, Placed, Position, ReplicaId};
use super::journal::Journal;
use super::spoiled::SpoiledCaches;
use crate::attempt::{Progress, Ticket};
use crate::fleet::{EngineKey, Health, InstanceId, RankId};
use crate::schedule::{Change, Event, Scheduler};

/// How long a replica's load counts after its last word.
pub const TIME_TO_LIVE: Duration = Duration::from_secs(5);
const MOST_REPLICAS: usize = 32;
const MOST_UNKNOWN_ENGINES: usize = 1024;
/// The link takes them within a millisecond, unless its thread is starved.
const MOST_NEWS: usize = 1 << 16;
/// For each replica. Its further requests are not counted.
const MOST_FLIGHTS: usize = 1 << 15;
/// The same, in the blocks of their prompts. It is 16 MiB, or about 500 million tokens.
const MOST_BLOCKS: usize = 1 << 21;
/// More than a request has of different ones.
const MOST_STEPS: usize = 12;
/// A reply's time shows a rank's speed only if the link moved it by less than one of this many
/// parts. Hints that were held up come together, and would make the rank look very fast.
const PARTS_OF_A_REPLY: u32 = 4;

/// A request that is running, on any replica.
#[derive(Debug)]
struct Flight {
    placed: Placed,
    /// In this replica's scheduler.
    ticket: Ticket,
    since: Instant,
    steps: Vec<(Progress, Duration)>,
    blocks: usize,
}

#[derive(Debug)]
struct OtherReplica {
    last_number: u64,
    last_heard: Instant,
    /// It told of an engine that this replica has only since come to know.
    has_missed_hints: bool,
    flights: usize,
    blocks: usize,
}

#[derive(Debug)]
pub struct Replication {
    own: ReplicaId,
    others: BTreeMap<ReplicaId, OtherReplica>,
    /// Some peer does not answer, and so may be placing requests that nobody hears of.
    is_cut_off: bool,
    /// The members that have answered a probe, and so whose capacity is known.
    engines: BTreeMap<EngineKey, InstanceId>,
    /// Those that hints have named and that are not in `engines`.
    unknown: BTreeSet<EngineKey>,
    flights: BTreeMap<(ReplicaId, u64), Flight>,
    journal: Journal,
    spoiled: SpoiledCaches,
    news: Vec<Hint>,
}

/// Only at its start does an append say how long its decode will be busy.
fn in_hindsight(placed: &Placed) -> Box<Placed> {
    let mut placed = Box::new(placed.clone());
    placed.booking.append = None;
    placed
}

impl Replication {
    /// It must come before the scheduler's first member.
    pub fn new(own: ReplicaId, scheduler: &mut Scheduler) -> Self {
        scheduler.take_changes();
        let (others, engines, unknown, flights, journal, spoiled, news) = Default::default();
        Self { own, others, is_cut_off: false, engines, unknown, flights, journal, spoiled, news }
    }

    pub fn set_cut_off(&mut self, is_cut_off: bool, scheduler: &mut Scheduler, now: Instant) {
        self.is_cut_off = is_cut_off;
        scheduler.apply(Event::Replicas { heard: self.others.len(), is_cut_off }, now);
    }

    /// Takes the scheduler's changes since the last call.
    pub fn follow(&mut self, scheduler: &mut Scheduler, now: Instant) {
        for change in scheduler.take_changes() {
            let hint = self.hint_of(change, scheduler, now);
            self.news.extend(hint.filter(|_| self.news.len() < MOST_NEWS));
        }
    }

    fn hint_of(&mut self, change: Change, scheduler: &mut Scheduler, now: Instant) -> Option<Hint> {
        match change {
            Change::Booked(ticket, ranks, mut booking) => {
                if let Some(first) = booking.prompt.blocks.get(..MOST_BLOCKS_SENT) {
                    booking.prompt.blocks = first.to_vec().into();
                }
                let ranks = ranks.map(|rank| rank.map(|x| (x.instance.key, x.rank)));
                // One value out of range would cost its whole batch.
                let placed = booking.is_valid().then_some(Placed {
                    id: (self.own, ticket.0),
                    ranks,
                    booking: *booking,
                })?;
                self.start(placed.clone(), ticket, now);
                return Some(Hint::Placed(placed.into()));
            }
            Change::Stepped(_, Progress::Advanced | Progress::NotHeld) => {}
            Change::Stepped(Ticket(ticket), progress) => {
                let (_, took) = self.step((self.own, ticket), progress, now)?;
                return Some(Hint::Step(ticket, progress, took));
            }
            Change::CacheSpoiled(rank) => {
                self.record_spoiled(rank.instance.key, self.own, now);
                return Some(Hint::Spoiled(rank.instance.key));
            }
            Change::PrefixesReset => {
                self.forget_prompts(|_| true);
                return Some(Hint::PrefixesReset);
            }
            Change::Pair(id, news) => return Some(Hint::Pair(id, news)),
            Change::Member(member) => {
                let key = member.instance.key;
                if member.is_down() {
                    self.forget_prompts(|engine| engine == key);
                }
                (member.health != Health::Starting).then_some(())?;
                self.engines.insert(key, member.instance.id);
                if self.unknown.remove(&key) {
                    self.others.values_mut().for_each(|other| other.has_missed_hints = true);
                }
            }
            Change::MemberRemoved(id) => {
                let (key, _) = self.engines.extract_if(.., |_, instance| *instance == id).next()?;
                self.forget_prompts(|engine| engine == key);
            }
            Change::Tick => {
                self.spoiled.age(self.is_cut_off, now);
                let silent = self.others.extract_if(.., |_, x| now > x.last_heard + TIME_TO_LIVE);
                for (id, _) in silent.collect::<Vec<_>>() {
                    self.drop_load(id, scheduler, now);
                }
            }
        }
        None
    }

    pub fn has_news(&self) -> bool {
        !self.news.is_empty()
    }

    /// The hints since the last call. `None` if some were dropped, so that all must catch up.
    pub fn take_news(&mut self) -> Option<Vec<Hint>> {
        Some(std::mem::take(&mut self.news)).filter(|news| news.len() < MOST_NEWS)
    }

    /// What brings a replica up to date, in place of all the news that has been taken so far.
    pub fn recap(&self, scheduler: &Scheduler, now: Instant) -> Vec<Hint> {
        let mut hints: Vec<_> =
            scheduler.health().pairs().recap(now).map(|(id, x)| Hint::Pair(id, x)).collect();
        hints.extend(self.spoiled.found_by(self.own).map(Hint::Spoiled));
        // Load goes before the past, as the receiver has just dropped what it knew of it.
        for ((_, ticket), flight) in self.flights.range((self.own, 0)..=(self.own, u64::MAX)) {
            hints.push(Hint::Placed(in_hindsight(&flight.placed)));
            hints.extend(flight.steps.iter().map(|&(step, took)| Hint::Step(*ticket, step, took)));
        }
        hints.extend(self.journal.all().map(|placed| Hint::Past(in_hindsight(placed))));
        hints
    }

    /// Takes in a batch of valid hints. False if this replica needs a recap from their sender.
    pub fn receive(
        &mut self,
        position: Position,
        hints: Vec<Hint>,
        scheduler: &mut Scheduler,
        now: Instant,
    ) -> bool {
        self.follow(scheduler, now);
        let Position { from, number, starts_recap } = position;
        if starts_recap
            && from != self.own
            && (self.others.len() < MOST_REPLICAS || self.others.contains_key(&from))
        {
            let last_number = number.wrapping_sub(1);
            let other = OtherReplica {
                last_number,
                last_heard: now,
                has_missed_hints: false,
                flights: 0,
                blocks: 0,
            };
            self.others.insert(from, other);
            self.drop_load(from, scheduler, now);
        }
        let follows = |other: &&mut OtherReplica| other.last_number.wrapping_add(1) == number;
        let Some(other) = self.others.get_mut(&from).filter(follows) else { return false };
        (other.last_number, other.last_heard) = (number, now);
        let is_up_to_date = !other.has_missed_hints;
        hints.into_iter().for_each(|hint| _ = self.take_hint(from, hint, scheduler, now));
        // What was received is no news.
        scheduler.take_changes();
        is_up_to_date
    }

    fn take_hint(
        &mut self,
        from: ReplicaId,
        hint: Hint,
        scheduler: &mut Scheduler,
        now: Instant,
    ) -> Option<()> {
        match hint {
            Hint::Placed(placed) => {
                let OtherReplica { flights, blocks, .. } = self.others.get(&from)?;
                let has_room = *flights < MOST_FLIGHTS
                    && blocks + placed.booking.prompt.blocks.len() <= MOST_BLOCKS;
                (has_room && placed.id.0 == from && !self.flights.contains_key(&placed.id))
                    .then_some(())?;
                let ticket = scheduler.book_for_replica(
                    self.ranks_of(&placed)?,
                    placed.booking.clone(),
                    now,
                );
                self.start(*placed, ticket, now);
            }
            Hint::Step(ticket, progress, took) => {
                let (ticket, seen) = self.step((from, ticket), progress, now)?;
                if matches!(progress, Progress::Prefilled(_))
                    && took.abs_diff(seen) >= took / PARTS_OF_A_REPLY
                {
                    scheduler.apply(Event::Request(ticket, Progress::Delayed), now);
                }
                scheduler.apply(Event::Request(ticket, progress), now);
            }
            // Every replica tells of every replica's past, so most of it is known already.
            Hint::Past(mut placed) => {
                let ranks = self.ranks_of(&placed)?;
                let has_engines = placed.engines().all(|engine| self.engines.contains_key(&engine));
                let is_known = placed.id.0 == self.own || self.journal.has(&placed);
                (has_engines && !is_known && !self.spoiled.may_hold(&placed, from)).then_some(())?;
                placed.booking.is_new_work = false;
                let ticket = scheduler.book_for_replica(ranks, placed.booking.clone(), now);
                for progress in [Progress::FirstOutput, Progress::Unread, Progress::Cancelled] {
                    scheduler.apply(Event::Request(ticket, progress), now);
                }
                self.journal.record(*placed);
            }
            Hint::Spoiled(engine) => {
                scheduler.apply(Event::CacheSpoiled(self.instance(engine)?), now);
                self.record_spoiled(engine, from, now);
            }
            Hint::PrefixesReset => {
                scheduler.apply(Event::PrefixesReset, now);
                self.forget_prompts(|_| true);
            }
            Hint::Pair(id, news) => {
                self.instance(id.prefill).zip(self.instance(id.decode))?;
                scheduler.apply(Event::Pair(id, news), now);
            }
        }
        Some(())
    }

    /// An engine that is not known yet is noted, so as to catch up once it is.
    fn instance(&mut self, engine: EngineKey) -> Option<InstanceId> {
        let instance = self.engines.get(&engine).copied();
        if instance.is_none()
            && self.unknown.insert(engine)
            && self.unknown.len() > MOST_UNKNOWN_ENGINES
        {
            self.unknown.pop_first();
        }
        instance
    }

    /// `None` if no engine of it is known. One that is not known is a rank that has left.
    fn ranks_of(&mut self, placed: &Placed) -> Option<[Option<RankId>; 2]> {
        let instances = placed.ranks.map(|rank| self.instance(rank?.0));
        let id = |side: usize| {
            Some(RankId {
                instance: instances[side].unwrap_or(InstanceId(u64::MAX)),
                rank: placed.ranks[side]?.1,
            })
        };
        (instances != [None; 2]).then(|| [0, 1].map(id))
    }

    fn start(&mut self, placed: Placed, ticket: Ticket, now: Instant) {
        let blocks = placed.booking.prompt.blocks.len();
        if let Some(other) = self.others.get_mut(&placed.id.0) {
            (other.flights, other.blocks) = (other.flights + 1, other.blocks + blocks);
        }
        self.flights
            .insert(placed.id, Flight { placed, ticket, since: now, steps: Vec::new(), blocks });
    }

    /// Gives the flight's ticket here, and its age. `None` for a step that is not new.
    fn step(
        &mut self,
        id: (ReplicaId, u64),
        progress: Progress,
        now: Instant,
    ) -> Option<(Ticket, Duration)> {
        let Flight { ticket, since, steps, .. } = self.flights.get_mut(&id)?;
        let (ticket, age) = (*ticket, now.saturating_duration_since(*since));
        let has = |step| steps.iter().any(|x| x.0 == step);
        if progress != Progress::Cancelled {
            (steps.len() < MOST_STEPS && !has(progress)).then(|| steps.push((progress, age)))?;
            return Some((ticket, age));
        }
        let was_answered = has(Progress::FirstOutput);
        let flight = self.flights.remove(&id)?;
        if let Some(other) = self.others.get_mut(&id.0) {
            (other.flights, other.blocks) = (other.flights - 1, other.blocks - flight.blocks);
        }
        if was_answered {
            self.journal.record(flight.placed);
        }
        Some((ticket, age))
    }

    fn drop_load(&mut self, replica: ReplicaId, scheduler: &mut Scheduler, now: Instant) {
        for (_, flight) in self.flights.extract_if((replica, 0)..=(replica, u64::MAX), |_, _| true)
        {
            scheduler.apply(Event::Request(flight.ticket, Progress::Cancelled), now);
        }
        self.set_cut_off(self.is_cut_off, scheduler, now);
    }

    /// Keeps the prompts of caches that are lost or spoiled from being passed on to a new replica.
    fn forget_prompts(&mut self, is_lost: impl Fn(EngineKey) -> bool) {
        self.journal.forget(|placed| placed.engines().any(&is_lost));
        for flight in self.flights.values_mut().filter(|x| x.placed.engines().any(&is_lost)) {
            flight.placed.booking.prompt.blocks = Default::default();
        }
    }

    fn record_spoiled(&mut self, decode: EngineKey, finder: ReplicaId, now: Instant) {
        self.forget_prompts(|engine| engine == decode);
        self.spoiled.record(decode, finder, now);
    }
}
