//! The scheduler's state, and the events that change it.

use std::collections::{BTreeMap, HashMap};
use std::time::{Duration, Instant};

use super::decode_load::{DecodeLimits, DecodeLoad, Evidence, Stage};
use super::ledger::Holding;
use super::placement::{Affinity, Choice, Survey, decode_tokens};
use super::pools::{Group, Pools};
use super::prefill_load::PrefillLoad;
use super::queue::{Line, LineId, Turn, Waiter, line_id};
use super::sizes::Sizes;
use super::workers::Workers;
use super::{
    Assignment, Demand, Event, Pin, Placement, Policy, Progress, RankLoad, RankRef, Submitted,
    Ticket,
};
use crate::cache::{Homes, HotPrefixes};
use crate::fleet::{Instance, InstanceId, Member};
use crate::moriio::Role;

/// Smaller requests go first, but one can be overtaken only until each rank has done this many
/// times its own tokens.
const AGEING: f64 = 1.0;
/// How far down a line to look for a request that suits a free rank.
const LOOK_AHEAD: usize = 64;

#[derive(Debug, Clone, Copy)]
pub struct Options {
    pub prefill_policy: Policy,
    pub decode_policy: Policy,
    pub max_queued: usize,
    pub(super) decode: DecodeLimits,
}

impl Options {
    pub fn new(
        (prefill_policy, decode_policy): (Policy, Policy),
        max_queued: usize,
        max_sequences: Option<usize>,
        defer_timeout: Duration,
    ) -> Self {
        let decode = DecodeLimits { max_sequences, patience: defer_timeout / 12 };
        Self { prefill_policy, decode_policy, max_queued, decode }
    }
}

#[derive(Debug)]
pub struct Scheduler {
    options: Options,
    rng: fastrand::Rng,
    members: BTreeMap<InstanceId, Member>,
    pub(super) prefills: Workers<PrefillLoad>,
    pub(super) decodes: Workers<DecodeLoad>,
    pub(super) holdings: HashMap<Ticket, Holding>,
    pools: Pools,
    hot: HotPrefixes,
    homes: Homes,
    sizes: Sizes,
    lines: BTreeMap<LineId, Line>,
    queued: HashMap<Ticket, (LineId, Turn)>,
    /// The line that gets the next room on its decodes. Adapters of one model share them.
    next_for_decode: Option<LineId>,
    /// Counts arrivals and placements.
    sequence: u64,
    /// Tokens sent to the average prefill rank so far. Ageing runs on this, not on time.
    work_clock: f64,
}

impl Scheduler {
    pub fn new(options: Options, seed: u64) -> Self {
        Self {
            options,
            rng: fastrand::Rng::with_seed(seed),
            members: BTreeMap::new(),
            prefills: Workers::default(),
            decodes: Workers::default(),
            holdings: HashMap::new(),
            pools: Pools::default(),
            hot: HotPrefixes::default(),
            homes: Homes::default(),
            sizes: Sizes::default(),
            lines: BTreeMap::new(),
            queued: HashMap::new(),
            next_for_decode: None,
            sequence: 0,
            work_clock: 0.0,
        }
    }

    fn follow(&mut self) {
        let of = |role| self.members.values().filter(move |x| x.instance.registration.role == role);
        self.prefills.update(of(Role::Prefill));
        self.decodes.update(of(Role::Decode));
        self.pools = Pools::new(&self.prefills.0, &self.decodes.0);
        self.next_for_decode = None;
        for line in std::mem::take(&mut self.lines).into_values() {
            for (turn, waiter) in line.waiters {
                let id = line_id(&waiter.ask, self.pools.resolve(&waiter.ask).map(|x| x.0));
                self.queued.insert(waiter.ticket, (id.clone(), turn));
                let new = self.lines.entry(id).or_default();
                new.moved = new.moved.max(line.moved);
                // An affinity holds a worker's index.
                new.push(turn, Waiter { affinity: None, ..waiter });
            }
        }
    }

    pub fn has_pair(&self, model: Option<&str>) -> bool {
        !self.pools.pairs(model, None).is_empty()
    }

    pub fn can_serve(&self, ask: &Demand) -> bool {
        match &ask.pin {
            Some(pin) => self.pinned(pin).is_some(),
            None => self.pools.resolve(ask).is_some(),
        }
    }

    pub fn waiting(&self) -> usize {
        self.queued.len()
    }

    pub fn queue_moved(&self, ticket: Ticket) -> Option<Instant> {
        self.lines.get(&self.queued.get(&ticket)?.0)?.moved
    }

    fn groups(&self, ask: &Demand) -> Vec<Group> {
        self.pools.resolve(ask).map(|x| x.1).unwrap_or_default()
    }

    fn survey(&self, id: &LineId, groups: Vec<Group>, seed: u64, now: Instant) -> Survey<'_> {
        let ranks = groups.iter().map(|group| group.prefills.len()).max().unwrap_or(1).max(1);
        // The proxy needs only a few requests a rank to choose from.
        let backlog = self.lines.get(id).map_or(0, |line| {
            let surplus = line.waiters.len().saturating_sub(2 * ranks);
            line.tokens / line.waiters.len().max(1) as u64 * surplus as u64 / (2 * ranks) as u64
        });
        let ahead = self.next_for_decode.as_ref().filter(|next| *next != id && id.1 == 1);
        Survey {
            prefills: &self.prefills.0,
            decodes: &self.decodes.0,
            groups,
            pinned: false,
            rng: fastrand::Rng::with_seed(seed).into(),
            reserved: ahead
                .map(|next| self.pools.pairs(next.0.as_deref(), None))
                .unwrap_or_default(),
            hot: &self.hot,
            homes: &self.homes,
            options: &self.options,
            least_window: backlog.max(self.sizes.window()),
            claims: Vec::new(),
            now,
        }
    }

    fn pinned(&self, pin: &Pin) -> Option<Group> {
        let single = |instance: &Instance, rank: Option<u32>| {
            let role = instance.registration.role;
            let span = if role == Role::Prefill {
                self.prefills.span(instance.id)
            } else {
                self.decodes.span(instance.id)
            };
            let ranks: Vec<_> = span
                .zip(0..)
                .filter(|x| rank.is_none_or(|rank| rank == x.1))
                .map(|x| x.0)
                .collect();
            (!ranks.is_empty()).then(|| Group::single(role, ranks))
        };
        match pin {
            Pin::Pair { prefill, decode } => Some(Group {
                prefills: vec![self.prefills.index_of(prefill)?],
                decodes: vec![self.decodes.index_of(decode)?],
            }),
            Pin::Rank(rank) => single(&rank.instance, Some(rank.rank)),
            Pin::Instance(instance) => single(instance, None),
        }
    }

    pub fn submit(&mut self, ask: &Demand, now: Instant) -> Submitted {
        self.sequence += 1;
        let ticket = Ticket(self.sequence);
        let (shape, groups) = match &ask.pin {
            Some(pin) => (None, self.pinned(pin).map(|group| vec![group])),
            None => self.pools.resolve(ask).unzip(),
        };
        let (id, seed) = (line_id(ask, shape), self.rng.u64(..));
        let mut survey = self.survey(&id, groups.unwrap_or_default(), seed, now);
        survey.pinned = ask.pin.is_some();
        let affinity = survey.affinity(ask);
        let first = ask.retry || survey.pinned || !self.lines.contains_key(&id);
        let choice = first.then(|| survey.choose(ask, affinity, now));
        let prefix = affinity.matched.checked_sub(1).map(|last| ask.prompt.blocks[last]);
        let tokens = ask.prompt.uncached(affinity.matched);
        self.hot.record(prefix, self.prefills.0.len());
        self.sizes.record(tokens);
        if let Some(Choice::Go { prefill, decode }) = choice
            && let Some(placement) = self.commit(ticket, ask, affinity, prefill, decode, now)
        {
            return Submitted::Placed(placement);
        }
        if ask.pin.is_some() {
            return Submitted::PinGone;
        }
        if self.waiting() >= self.options.max_queued && !ask.retry {
            return Submitted::QueueFull;
        }
        let priority =
            if ask.retry { 0 } else { (self.work_clock + AGEING * tokens as f64) as u64 };
        let turn = (priority, ticket.0);
        let waiter =
            Waiter { ask: ask.clone(), affinity: Some(affinity), since: now, tokens, ticket };
        self.queued.insert(ticket, (id.clone(), turn));
        self.lines.entry(id).or_default().push(turn, waiter);
        Submitted::Queued(ticket)
    }

    fn dequeue(&mut self, ticket: Ticket) -> Option<Waiter> {
        let (id, turn) = self.queued.remove(&ticket)?;
        let line = self.lines.get_mut(&id)?;
        let waiter = line.remove(turn)?;
        if line.waiters.is_empty() {
            self.lines.remove(&id);
            self.next_for_decode.take_if(|next| *next == id);
        }
        Some(waiter)
    }

    /// Places every waiting request that can go now.
    pub fn poll_placements(&mut self, now: Instant) -> Vec<Placement> {
        let mut placed = Vec::new();
        let mut ids: Vec<_> = self.lines.keys().filter(|id| id.1 != 0).cloned().collect();
        // In turns, and from a random start, as adapters of one model share its ranks.
        self.rng.shuffle(&mut ids);
        while !ids.is_empty() {
            ids.retain(|id| self.place_next(id, now).map(|x| placed.push(x)).is_some());
        }
        placed
    }

    fn place_next(&mut self, id: &LineId, now: Instant) -> Option<Placement> {
        let seed = self.rng.u64(..);
        let line = self.lines.get(id)?;
        let mut survey =
            self.survey(id, self.groups(&line.waiters.values().next()?.ask), seed, now);
        let opening = if id.1 == 3 { 0 } else { survey.best_opening()? };
        let (mut refreshed, mut chosen, mut lacks_decode) = (Vec::new(), None, false);
        for (turn, Waiter { ask, affinity, since, ticket, .. }) in
            line.waiters.iter().take(LOOK_AHEAD)
        {
            survey.groups = self.groups(ask);
            let waits = affinity.filter(|known| survey.still_waits(ask, *known, *since, opening));
            let affinity = waits.unwrap_or_else(|| survey.affinity(ask));
            if waits.is_none() {
                match survey.choose(ask, affinity, *since) {
                    Choice::Go { prefill, decode } => {
                        chosen = Some((*ticket, affinity, prefill, decode))
                    }
                    Choice::WaitForPrefill => refreshed.push((*turn, affinity)),
                    // Nobody passes it, or small requests would starve large ones of KV.
                    Choice::WaitForDecode => lacks_decode = true,
                    Choice::NoPair => break,
                }
            }
            if chosen.is_some() || lacks_decode {
                break;
            }
            survey
                .claims
                .extend(affinity.home.map(|home| (home, ask.prompt.uncached(affinity.matched))));
        }
        if lacks_decode {
            self.next_for_decode.get_or_insert_with(|| id.clone());
        } else {
            self.next_for_decode.take_if(|next| next == id);
        }
        let waiters = &mut self.lines.get_mut(id)?.waiters;
        for (turn, affinity) in refreshed {
            waiters.entry(turn).and_modify(|waiter| waiter.affinity = Some(affinity));
        }
        let (ticket, affinity, prefill, decode) = chosen?;
        self.lines.get_mut(id)?.moved = Some(now);
        let waiter = self.dequeue(ticket)?;
        self.commit(ticket, &waiter.ask, affinity, prefill, decode, now)
    }

    fn commit(
        &mut self,
        ticket: Ticket,
        ask: &Demand,
        affinity: Affinity,
        prefill: Option<usize>,
        decode: Option<usize>,
        now: Instant,
    ) -> Option<Placement> {
        self.sequence += 1;
        let ranks = self.prefills.0.len();
        let mut expected_hit_tokens = 0;
        let prefill = prefill.map(|index| {
            let prefill = &mut self.prefills.0[index];
            let indexed = prefill.load.cache.matched(&ask.prompt.blocks);
            let once_sent = affinity.once_sent(&prefill.load);
            let uncached = ask.prompt.uncached(prefill.load.expected_blocks(indexed, once_sent));
            let share =
                |blocks| ask.prompt.tokens_in(blocks) as f64 / ask.prompt.tokens.max(1) as f64;
            if self.options.prefill_policy == Policy::CacheAware {
                prefill.load.cache.insert(&ask.prompt, prefill.pick.instance.cache_tokens());
                // No two caches have the same first ticket.
                let cache = *prefill.load.cache_id.get_or_insert(ticket.0 as u32);
                self.homes.record(&ask.prompt.blocks, cache);
            }
            prefill.load.start(self.sequence, uncached, share(indexed)..share(once_sent), now);
            prefill.last_used = self.sequence;
            self.work_clock += uncached as f64 / ranks as f64;
            expected_hit_tokens = ask.prompt.tokens.saturating_sub(uncached);
            prefill.pick.clone()
        });
        let tokens = decode_tokens(ask, affinity);
        let decode = decode.map(|index| {
            let decode = &mut self.decodes.0[index];
            decode.load.start(tokens);
            decode.last_used = self.sequence;
            decode.pick.clone()
        });
        let assignment = match (prefill.clone(), decode.clone()) {
            (Some(prefill), Some(decode)) => Assignment::Pair { prefill, decode },
            (prefill, decode) => Assignment::Single { rank: prefill.or(decode)? },
        };
        let single = matches!(assignment, Assignment::Single { .. });
        self.holdings.insert(
            ticket,
            Holding {
                number: self.sequence,
                single,
                prefill,
                decode,
                tokens,
                stage: Stage::Counted,
            },
        );
        Some(Placement { ticket, assignment, expected_hit_tokens })
    }

    pub fn apply(&mut self, event: Event, now: Instant) {
        match event {
            Event::Request(ticket, progress) => {
                if progress == Progress::Cancelled {
                    self.dequeue(ticket);
                }
                self.progress(ticket, progress, now);
            }
            Event::MemberChanged(member) => {
                self.members.insert(member.instance.id, member.clone());
                self.follow();
            }
            Event::MemberRemoved(id) => {
                self.members.remove(&id);
                self.follow();
            }
            Event::Report { instance, report, read } => {
                for worker in self.decodes.of_instance(instance) {
                    let rank = report.ranks.get(&worker.pick.rank).copied().unwrap_or_default();
                    worker.load.observe(rank, read.clone());
                }
            }
            Event::RankFailed(rank) => {
                match rank.instance.registration.role {
                    Role::Prefill => self.prefills.record_failure(rank, now),
                    Role::Decode => self.decodes.record_failure(rank, now),
                };
            }
            Event::PrefixesReset => {
                self.homes = Homes::default();
                self.prefills
                    .0
                    .iter_mut()
                    .for_each(|worker| worker.load.cache = Default::default());
            }
        }
    }

    pub fn wants_report(&self, id: InstanceId, now: Instant) -> bool {
        let ranks = &self.decodes.0[self.decodes.span(id)];
        ranks.iter().any(|worker| worker.load.wants_report(self.options.decode, now))
    }

    pub fn evidence(&self, ticket: Ticket) -> Evidence {
        let evidence = self.holdings.get(&ticket).and_then(|held| {
            let index = self.decodes.index_of(held.decode.as_ref()?)?;
            Some(self.decodes.0[index].load.evidence(held.stage, self.options.decode))
        });
        evidence.unwrap_or_default()
    }

    pub fn is_ejected(&self, rank: &RankRef, now: Instant) -> bool {
        self.loads(&rank.instance, now).get(rank.rank as usize).is_some_and(|load| load.ejected)
    }

    pub fn loads(&self, instance: &Instance, now: Instant) -> Vec<RankLoad> {
        match instance.registration.role {
            Role::Prefill => self.prefills.report(instance.id, now),
            Role::Decode => self.decodes.report(instance.id, now),
        }
    }
}
