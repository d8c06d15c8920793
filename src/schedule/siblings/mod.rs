//! Schedules as one with the other replicas of the proxy. `docs/replicas.md` gives the rules.
//!
//! Each replica tells the others of its placements and their steps, and books theirs on its own
//! ranks. Load, prefixes and conversations then follow as they do for its own requests. A sibling's
//! request never enters the `ledger`, so it never proves a hand-off or a hang.

mod agreement;
mod flight;
mod hearing;
mod hint;
mod journal;
mod part;
mod spoiled;
mod telling;

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Instant;

pub use hearing::{Position, TIME_TO_LIVE};
pub use hint::{AppendCost, DecodeUse, Hint, PairName, Placed, RankName, ReplicaId, Step};
pub use part::Totals;

use super::{RankRef, Scheduler, Ticket};
use crate::fleet::{EngineName, Health, Instance, InstanceId, Member};
use agreement::Returns;
use hearing::Sibling;
use journal::Journal;
use spoiled::SpoiledCaches;
use telling::Told;

const MOST_UNKNOWN_ENGINES: usize = 1024;
/// A replica sees first the room that its own requests leave, so one with a long queue could keep
/// it all. A queue that stands still while each sibling starts this many prefills takes a turn.
const PASSED_OVER_AFTER: usize = 4;

#[derive(Debug)]
pub struct Siblings {
    own: ReplicaId,
    /// The members that have answered a probe, and so whose capacity is known.
    engines: BTreeMap<EngineName, Arc<Instance>>,
    /// Those that hints have named and that are not in `engines`.
    unknown: BTreeSet<EngineName>,
    heard: BTreeMap<ReplicaId, Sibling>,
    /// This replica's requests in flight.
    told: BTreeMap<Ticket, Told>,
    news: Vec<Hint>,
    has_dropped_news: bool,
    journal: Journal,
    spoiled: SpoiledCaches,
    /// Some peer does not answer, and so may be placing requests that nobody hears of.
    is_cut_off: bool,
    returns: Returns,
    /// The prefills that siblings have started since this replica's queue last moved.
    overtaken: usize,
}

impl Siblings {
    /// From 0 to 1, how much a new prompt should keep to the ranks that replicas agree on.
    pub(super) fn agreement(&self) -> f64 {
        if self.is_cut_off { self.returns.later_turns().min(1.0) } else { 0.0 }
    }

    pub(super) fn is_passed_over(&self) -> bool {
        self.overtaken >= PASSED_OVER_AFTER * self.heard.len().max(1)
    }

    pub(super) fn queue_moved(&mut self) {
        self.overtaken = 0;
    }

    pub(super) fn sync_member(&mut self, member: &Member) {
        let name = EngineName::of(&member.instance);
        if member.is_down() {
            self.forget_prompts(|engine| engine == name);
        }
        if member.health == Health::Starting {
            return;
        }
        self.engines.insert(name, member.instance.clone());
        if self.unknown.remove(&name) {
            self.heard.values_mut().for_each(|sibling| sibling.has_missed_hints = true);
        }
    }

    pub(super) fn remove_member(&mut self, id: InstanceId) {
        let removed = self.engines.extract_if(.., |_, instance| instance.id == id).next();
        if let Some((name, _)) = removed {
            self.forget_prompts(|engine| engine == name);
        }
    }

    /// Keeps the prompts of caches that are lost or spoiled from being passed on to a new replica.
    pub(super) fn forget_prompts(&mut self, is_lost: impl Fn(EngineName) -> bool) {
        let is_on_lost = |placed: &Placed| placed.ranks().any(|rank| is_lost(rank.engine));
        self.journal.forget(is_on_lost);
        let own = self.told.values_mut().map(|told| &mut told.placed);
        let heard = self.heard.values_mut().flat_map(|sibling| sibling.flights.values_mut());
        for placed in own.chain(heard.map(|flight| &mut flight.placed)) {
            if is_on_lost(placed) {
                placed.blocks = Arc::default();
            }
        }
    }

    fn record_spoiled(&mut self, rank: RankName, finder: ReplicaId, now: Instant) {
        self.forget_prompts(|engine| engine == rank.engine);
        self.spoiled.record(rank, finder, now);
    }

    /// An engine that is not known yet is noted, so as to catch up once it is.
    fn engine(&mut self, name: EngineName) -> Option<Arc<Instance>> {
        let instance = self.engines.get(&name).cloned();
        if instance.is_none() {
            if self.unknown.len() >= MOST_UNKNOWN_ENGINES {
                self.unknown.pop_first();
            }
            self.unknown.insert(name);
        }
        instance
    }

    fn rank(&mut self, name: RankName) -> Option<RankRef> {
        Some(RankRef { instance: self.engine(name.engine)?, rank: name.rank })
    }
}

impl Scheduler {
    /// Starts to tell and to hear. It must come before the first member.
    pub fn join_replicas(&mut self, own: ReplicaId) {
        self.siblings = Some(Box::new(Siblings {
            own,
            engines: BTreeMap::new(),
            unknown: BTreeSet::new(),
            heard: BTreeMap::new(),
            told: BTreeMap::new(),
            news: Vec::new(),
            has_dropped_news: false,
            journal: Journal::default(),
            spoiled: SpoiledCaches::default(),
            is_cut_off: false,
            returns: Returns::default(),
            overtaken: 0,
        }));
    }

    pub fn set_cut_off(&mut self, is_cut_off: bool) {
        if let Some(siblings) = &mut self.siblings {
            siblings.is_cut_off = is_cut_off;
        }
    }
}
