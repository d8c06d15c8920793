//! The ranks of one role, and the sums of what each has to do.

use crate::attempt::{LegStage, Origin};
use crate::fleet::{InstanceId, Member, RankId, RankRef};

/// A sum over legs.
#[derive(Debug, Clone, Copy, Default)]
pub struct LegSums {
    /// What drain waits for.
    pub requests: u64,
    /// Those that the engine is probably still to work on, and their tokens.
    pub sequences: u64,
    pub tokens: u64,
    /// Those that the engine has, as opposed to those whose prefill still runs.
    pub batch: u64,
    pub early: u64,
    pub handed_off: u64,
}

impl LegSums {
    pub fn of(stage: LegStage, tokens: u64) -> Self {
        let is_active = !matches!(stage, LegStage::Unread | LegStage::Over);
        Self {
            requests: (stage != LegStage::Over).into(),
            sequences: is_active.into(),
            tokens: if is_active { tokens } else { 0 },
            batch: (is_active && !matches!(stage, LegStage::Reserved | LegStage::Early)).into(),
            early: (stage == LegStage::Early).into(),
            handed_off: matches!(stage, LegStage::HandedOff { .. }).into(),
        }
    }

    fn replace(&mut self, old: Self, new: Self) {
        let sum = |part: fn(Self) -> u64| (part(*self) + part(new)).saturating_sub(part(old));
        *self = Self {
            requests: sum(|x| x.requests),
            sequences: sum(|x| x.sequences),
            tokens: sum(|x| x.tokens),
            batch: sum(|x| x.batch),
            early: sum(|x| x.early),
            handed_off: sum(|x| x.handed_off),
        };
    }
}

#[derive(Debug)]
pub struct Rank<L> {
    pub at: RankRef,
    /// `at.id()`, which a scan can read without following a pointer.
    pub id: RankId,
    pub is_serving: bool,
    /// The number of the placement that it was last chosen for.
    pub last_used: u64,
    /// Of every replica's legs, and of this one's.
    pub all: LegSums,
    pub own: LegSums,
    pub load: L,
    died: Option<std::time::Instant>,
}

impl<L> Rank<L> {
    /// Breaks a tie. The rank that was used longest ago goes first, and then the first to register.
    pub fn turn(&self) -> (u64, RankId) {
        (self.last_used, self.id)
    }

    pub(super) fn recount(&mut self, origin: Origin, old: LegSums, new: LegSums) {
        self.all.replace(old, new);
        if origin != Origin::Replica {
            self.own.replace(old, new);
        }
    }
}

/// In the order of their ids. A position holds until the next change of members.
#[derive(Debug, Default)]
pub struct Ranks<L>(Vec<Rank<L>>);

impl<L: Default> Ranks<L> {
    pub fn all(&self) -> &[Rank<L>] {
        &self.0
    }

    fn span(&self, instance: InstanceId) -> std::ops::Range<usize> {
        let start = self.0.partition_point(|rank| rank.id.instance < instance);
        start..start + self.0[start..].partition_point(|rank| rank.id.instance == instance)
    }

    pub fn of_instance(&self, instance: InstanceId) -> &[Rank<L>] {
        &self.0[self.span(instance)]
    }

    pub fn get(&self, id: RankId) -> Option<&Rank<L>> {
        self.0.get(self.0.binary_search_by_key(&id, |rank| rank.id).ok()?)
    }

    pub(super) fn get_mut(&mut self, id: RankId) -> Option<&mut Rank<L>> {
        let position = self.0.binary_search_by_key(&id, |rank| rank.id).ok()?;
        self.0.get_mut(position)
    }

    /// `None` is every instance.
    pub(super) fn each_mut(&mut self, instance: Option<InstanceId>) -> &mut [Rank<L>] {
        let span = instance.map_or(0..self.0.len(), |instance| self.span(instance));
        &mut self.0[span]
    }

    /// A rank that the member had before keeps its load. `restart` is for one that has died since.
    /// True if the member is new, or has died since.
    pub(super) fn sync_member(&mut self, member: &Member, restart: impl Fn(&mut L)) -> bool {
        let span = self.span(member.instance.id);
        let is_fresh = self.0[span.clone()].first().is_none_or(|rank| rank.died != member.died);
        let mut earlier = self.0.drain(span.clone()).collect::<Vec<_>>().into_iter();
        let ranks = (0..member.instance.ranks).map(|rank| {
            let at = RankRef { instance: member.instance.clone(), rank };
            let (last_used, all, own, mut load, died) = earlier
                .next()
                .map_or_else(Default::default, |x| (x.last_used, x.all, x.own, x.load, x.died));
            if died != member.died {
                restart(&mut load);
            }
            Rank {
                id: at.id(),
                at,
                is_serving: member.is_serving(),
                last_used,
                all,
                own,
                load,
                died: member.died,
            }
        });
        self.0.splice(span.start..span.start, ranks);
        is_fresh
    }

    pub(super) fn remove_member(&mut self, instance: InstanceId) {
        self.0.drain(self.span(instance));
    }
}
