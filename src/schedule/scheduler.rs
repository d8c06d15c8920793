//! The scheduler's state, and the events that change it.

use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::Arc;
use std::time::{Duration, Instant};

use super::decode_load::{DecodeLimits, DecodeLoad, Evidence, Stage};
use super::homes::Homes;
use super::hot_prefixes::HotPrefixes;
use super::placement::{Affinity, Choice, Survey, decode_tokens};
use super::pools::Pools;
use super::prefill_load::PrefillLoad;
use super::queue::{Line, Turn, Waiter};
use super::sizes::Sizes;
use super::workers::Workers;
use super::{Ask, Pick, Policy, QueuePlace, RankLoad};
use crate::fleet::{EngineReport, Fleet, Instance, InstanceId};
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

#[derive(Debug, Clone)]
pub struct Placement {
    pub ticket: u64,
    pub prefill: Pick,
    pub decode: Pick,
    pub decode_tokens: u64,
    pub expected_hit_tokens: u64,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum PrefillEnd {
    Computed,
    Dropped,
}

/// `T` is whatever tells a waiting request of its placement.
#[derive(Debug)]
pub struct Scheduler<T> {
    options: Options,
    prefills: Workers<PrefillLoad>,
    decodes: Workers<DecodeLoad>,
    pools: Pools,
    hot: HotPrefixes,
    homes: Homes,
    sizes: Sizes,
    /// One for each model that has requests waiting.
    lines: BTreeMap<Option<Arc<str>>, Line<T>>,
    waiting: usize,
    /// The line that gets the next room on its decodes. Adapters of one model share them.
    next_for_decode: Option<Option<Arc<str>>>,
    /// Counts arrivals and placements.
    sequence: u64,
    /// Tokens sent to the average prefill rank so far. Ageing runs on this, not on time.
    work_clock: f64,
}

impl<T> Scheduler<T> {
    pub fn new(options: Options) -> Self {
        Self {
            options,
            prefills: Workers::default(),
            decodes: Workers::default(),
            pools: Pools::default(),
            hot: HotPrefixes::default(),
            homes: Homes::default(),
            sizes: Sizes::default(),
            lines: BTreeMap::new(),
            waiting: 0,
            next_for_decode: None,
            sequence: 0,
            work_clock: 0.0,
        }
    }

    pub fn follow(&mut self, fleet: &Fleet) {
        let of = |role| fleet.members().filter(move |x| x.instance.registration.role == role);
        self.prefills.update(of(Role::Prefill));
        self.decodes.update(of(Role::Decode));
        self.pools = Pools::new(&self.prefills.0, &self.decodes.0);
        // An affinity holds a worker's index.
        let waiters = self.lines.values_mut().flat_map(|line| line.waiters.values_mut());
        waiters.for_each(|waiter| waiter.affinity = None);
    }

    pub fn has_pair(&self, model: Option<&str>) -> bool {
        !self.pools.groups(model).is_empty()
    }

    pub fn waiting(&self) -> usize {
        self.waiting
    }

    /// When this model's line last moved.
    pub fn last_placement(&self, model: &Option<Arc<str>>) -> Option<Instant> {
        self.lines.get(model)?.moved
    }

    fn survey(&self, model: Option<&str>, line: Option<&Line<T>>, now: Instant) -> Survey<'_> {
        let groups = self.pools.groups(model);
        let ranks = groups.iter().map(|group| group.prefills.len()).max().unwrap_or(1);
        // The proxy needs only a few requests a rank to choose from.
        let backlog = line.map_or(0, |line| {
            let surplus = line.waiters.len().saturating_sub(2 * ranks);
            line.tokens / line.waiters.len().max(1) as u64 * surplus as u64 / (2 * ranks) as u64
        });
        let least_window = backlog.max(self.sizes.window());
        let (prefills, decodes) = (&self.prefills.0[..], &self.decodes.0[..]);
        let (hot, options, claims) = (&self.hot, &self.options, Vec::new());
        let ahead = self.next_for_decode.as_ref().filter(|next| next.as_deref() != model);
        let reserved = ahead.map_or(&[][..], |next| self.pools.groups(next.as_deref()));
        let homes = &self.homes;
        Survey {
            prefills,
            decodes,
            groups,
            reserved,
            hot,
            homes,
            options,
            least_window,
            claims,
            now,
        }
    }

    /// Places a request if nothing is ahead of it and a pair is free. Otherwise it comes back.
    pub fn place_now(&mut self, ask: &Ask, now: Instant) -> Result<Placement, Affinity> {
        let survey = self.survey(ask.model.as_deref(), None, now);
        let affinity = survey.affinity(ask);
        let first = ask.retry || !self.lines.contains_key(&ask.model);
        let choice = first.then(|| survey.choose(ask, affinity, now));
        let prefix = affinity.matched.checked_sub(1).map(|last| ask.prompt.blocks[last]);
        self.hot.record(prefix, self.prefills.0.len());
        self.sizes.record(ask.prompt.uncached(affinity.matched));
        match choice {
            Some(Choice::Pair { prefill, decode }) => {
                Ok(self.commit(ask, affinity, prefill, decode, now))
            }
            _ => Err(affinity),
        }
    }

    /// Places a request on the given ranks, whatever their load.
    pub fn place_on(
        &mut self,
        ask: &Ask,
        prefill: &Pick,
        decode: &Pick,
        now: Instant,
    ) -> Option<Placement> {
        let (prefill, decode) = (self.prefills.index_of(prefill)?, self.decodes.index_of(decode)?);
        Some(self.commit(ask, Affinity::default(), prefill, decode, now))
    }

    /// `None` when the queue is full. A retry is always taken, having been counted before.
    pub fn enqueue(
        &mut self,
        ask: Ask,
        affinity: Affinity,
        handle: T,
        now: Instant,
    ) -> Option<QueuePlace> {
        if self.waiting >= self.options.max_queued && !ask.retry {
            return None;
        }
        let tokens = ask.prompt.uncached(affinity.matched);
        let priority =
            if ask.retry { 0 } else { (self.work_clock + AGEING * tokens as f64) as u64 };
        self.sequence += 1;
        self.waiting += 1;
        let place = QueuePlace { model: ask.model.clone(), turn: (priority, self.sequence) };
        let waiter = Waiter { ask, affinity: Some(affinity), since: now, tokens, handle };
        self.lines.entry(place.model.clone()).or_default().push(place.turn, waiter);
        Some(place)
    }

    fn dequeue(&mut self, model: &Option<Arc<str>>, turn: Turn) -> Option<Waiter<T>> {
        let line = self.lines.get_mut(model)?;
        let waiter = line.remove(turn)?;
        if line.waiters.is_empty() {
            self.lines.remove(model);
            self.next_for_decode.take_if(|next| next == model);
        }
        self.waiting -= 1;
        Some(waiter)
    }

    pub fn cancel(&mut self, place: &QueuePlace) {
        self.dequeue(&place.model, place.turn);
    }

    /// Places every waiting request that can go now.
    pub fn advance(&mut self, now: Instant) -> Vec<(T, Placement)> {
        let mut placed = Vec::new();
        let served = self.lines.keys().filter(|model| self.has_pair(model.as_deref()));
        let mut models: Vec<_> = served.cloned().collect();
        // In turns, and from a random start, as adapters of one model share its ranks.
        fastrand::shuffle(&mut models);
        while !models.is_empty() {
            models.retain(|model| self.place_next(model, now).map(|x| placed.push(x)).is_some());
        }
        placed
    }

    fn place_next(&mut self, model: &Option<Arc<str>>, now: Instant) -> Option<(T, Placement)> {
        let line = self.lines.get(model)?;
        let mut survey = self.survey(model.as_deref(), Some(line), now);
        let opening = survey.best_opening()?;
        let (mut refreshed, mut chosen, mut lacks_decode) = (Vec::new(), None, false);
        for (turn, Waiter { ask, affinity, since, .. }) in line.waiters.iter().take(LOOK_AHEAD) {
            let waits = affinity.filter(|known| survey.still_waits(ask, *known, *since, opening));
            let affinity = waits.unwrap_or_else(|| survey.affinity(ask));
            if waits.is_none() {
                match survey.choose(ask, affinity, *since) {
                    Choice::Pair { prefill, decode } => {
                        chosen = Some((*turn, affinity, prefill, decode))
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
            self.next_for_decode.get_or_insert_with(|| model.clone());
        } else {
            self.next_for_decode.take_if(|next| next == model);
        }
        let waiters = &mut self.lines.get_mut(model)?.waiters;
        for (turn, affinity) in refreshed {
            waiters.entry(turn).and_modify(|waiter| waiter.affinity = Some(affinity));
        }
        let (turn, affinity, prefill, decode) = chosen?;
        self.lines.get_mut(model)?.moved = Some(now);
        let waiter = self.dequeue(model, turn)?;
        Some((waiter.handle, self.commit(&waiter.ask, affinity, prefill, decode, now)))
    }

    fn commit(
        &mut self,
        ask: &Ask,
        affinity: Affinity,
        prefill: usize,
        decode: usize,
        now: Instant,
    ) -> Placement {
        self.sequence += 1;
        let (ticket, ranks) = (self.sequence, self.prefills.0.len());
        let (prefill, decode) = (&mut self.prefills.0[prefill], &mut self.decodes.0[decode]);
        let indexed = prefill.load.cache.matched(&ask.prompt.blocks);
        let once_sent = affinity.once_sent(&prefill.load);
        let uncached = ask.prompt.uncached(prefill.load.expected_blocks(indexed, once_sent));
        let share = |blocks| ask.prompt.tokens_in(blocks) as f64 / ask.prompt.tokens.max(1) as f64;
        if self.options.prefill_policy == Policy::CacheAware {
            prefill.load.cache.insert(&ask.prompt, prefill.pick.instance.cache_tokens());
            // No two caches have the same first ticket.
            let cache = *prefill.load.cache_id.get_or_insert(ticket as u32);
            self.homes.record(&ask.prompt.blocks, cache);
        }
        let decode_tokens = decode_tokens(ask, affinity);
        prefill.load.start(ticket, uncached, share(indexed)..share(once_sent), now);
        decode.load.start(decode_tokens);
        prefill.last_used = ticket;
        if ask.output_tokens.is_some() {
            decode.last_used = ticket;
        }
        self.work_clock += uncached as f64 / ranks as f64;
        let (prefill, decode) = (prefill.pick.clone(), decode.pick.clone());
        let expected_hit_tokens = ask.prompt.tokens.saturating_sub(uncached);
        Placement { ticket, prefill, decode, decode_tokens, expected_hit_tokens }
    }

    pub fn prefill_load(&mut self, pick: &Pick) -> Option<&mut PrefillLoad> {
        self.prefills.load_of(pick)
    }

    pub fn decode_load(&mut self, pick: &Pick) -> Option<&mut DecodeLoad> {
        self.decodes.load_of(pick)
    }

    pub fn end_prefill(&mut self, pick: &Pick, ticket: u64, end: PrefillEnd, now: Instant) {
        let held_back = self.waiting > 0;
        if end == PrefillEnd::Computed {
            self.prefills.record_success(pick);
        }
        if let Some(load) = self.prefills.load_of(pick) {
            load.finish(ticket, end == PrefillEnd::Computed, held_back, now);
        }
    }

    pub fn record_success(&mut self, pick: &Pick) {
        match pick.instance.registration.role {
            Role::Prefill => self.prefills.record_success(pick),
            Role::Decode => self.decodes.record_success(pick),
        }
    }

    /// True if this ejects the rank.
    pub fn record_failure(&mut self, pick: &Pick, now: Instant) -> bool {
        match pick.instance.registration.role {
            Role::Prefill => self.prefills.record_failure(pick, now),
            Role::Decode => self.decodes.record_failure(pick, now),
        }
    }

    /// Whether an instance has legs that only its own `/metrics` can show to have started.
    pub fn wants_report(&mut self, id: InstanceId, now: Instant) -> bool {
        let limits = self.options.decode;
        self.decodes.of_instance(id).iter().any(|worker| worker.load.wants_report(limits, now))
    }

    /// The engine wrote `report` at some time in `read`.
    pub fn observe(&mut self, id: InstanceId, report: &EngineReport, read: Range<Instant>) {
        for worker in self.decodes.of_instance(id) {
            let rank = report.ranks.get(&worker.pick.rank).copied().unwrap_or_default();
            worker.load.observe(rank, read.clone());
        }
    }

    /// What a decode's reports say of a leg that it was handed.
    pub fn evidence(&mut self, pick: &Pick, stage: Stage) -> Evidence {
        let limits = self.options.decode;
        self.decodes.load_of(pick).map(|load| load.evidence(stage, limits)).unwrap_or_default()
    }

    pub fn forget_prefixes(&mut self) {
        self.homes = Homes::default();
        self.prefills.0.iter_mut().for_each(|worker| worker.load.cache = Default::default());
    }

    pub fn loads(&mut self, instance: &Instance, now: Instant) -> Vec<RankLoad> {
        match instance.registration.role {
            Role::Prefill => self.prefills.report(instance.id, now),
            Role::Decode => self.decodes.report(instance.id, now),
        }
    }
}
