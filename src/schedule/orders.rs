//! The ranks of a large class, kept sorted, so that a choice need not look at all of them.

use std::collections::BTreeSet;
use std::time::Instant;

use super::ranks::RankKey;

/// The lightest rank comes first.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct Weight {
    /// It has `max_decode_sequences` requests.
    pub is_full: bool,
    pub tokens: u64,
    pub last_used: u64,
}

/// Where a rank is filed. It is left out of an order that the policy does not read.
#[derive(Debug, Clone, Copy)]
pub struct Standing {
    pub weight: Weight,
    pub turn: Option<u64>,
    pub idle_at: Option<Instant>,
    /// Its KV capacity in tokens, or the largest number if that is not known.
    pub capacity: u64,
}

#[derive(Debug, Default)]
pub struct Orders {
    by_weight: BTreeSet<(Weight, RankKey)>,
    by_turn: BTreeSet<(u64, RankKey)>,
    by_idle_time: BTreeSet<(Instant, RankKey)>,
    by_capacity: BTreeSet<(u64, RankKey)>,
}

fn refile<T: Ord>(set: &mut BTreeSet<(T, RankKey)>, rank: RankKey, old: Option<T>, new: Option<T>) {
    if old == new {
        return;
    }
    if let Some(old) = old {
        set.remove(&(old, rank));
    }
    if let Some(new) = new {
        set.insert((new, rank));
    }
}

impl Orders {
    /// Adds, moves or removes a rank.
    pub fn refile(&mut self, rank: RankKey, old: Option<Standing>, new: Option<Standing>) {
        refile(&mut self.by_weight, rank, old.map(|x| x.weight), new.map(|x| x.weight));
        refile(&mut self.by_turn, rank, old.and_then(|x| x.turn), new.and_then(|x| x.turn));
        refile(
            &mut self.by_idle_time,
            rank,
            old.and_then(|x| x.idle_at),
            new.and_then(|x| x.idle_at),
        );
        refile(&mut self.by_capacity, rank, old.map(|x| x.capacity), new.map(|x| x.capacity));
    }

    /// Lightest first. It ends where no later rank can have room for `room_for` more tokens.
    pub fn lightest(&self, room_for: Option<u64>) -> impl Iterator<Item = RankKey> {
        let smallest = self.by_capacity.first().map_or(0, |(capacity, _)| *capacity);
        let largest = self.by_capacity.last().map_or(0, |(capacity, _)| *capacity);
        // A rank lets through what could never fit it, so its tokens rule out only what could.
        let most_tokens = room_for.filter(|x| *x <= smallest).map_or(u64::MAX, |x| largest - x);
        let may_have_room = move |weight: &Weight| !weight.is_full && weight.tokens <= most_tokens;
        self.by_weight
            .iter()
            .take_while(move |(weight, _)| may_have_room(weight))
            .map(|(_, rank)| *rank)
    }

    /// The one that was used longest ago comes first.
    pub fn in_turn(&self) -> impl Iterator<Item = RankKey> {
        self.by_turn.iter().map(|(_, rank)| *rank)
    }

    /// The `count` busy ranks that should be idle soonest, and the one that last should have been.
    /// A rank that has hung is long overdue, so it is not among them.
    pub fn nearly_idle(&self, count: usize, now: Instant) -> impl Iterator<Item = RankKey> {
        let present = (now, RankKey::default());
        let overdue = self.by_idle_time.range(..present).next_back();
        self.by_idle_time.range(present..).take(count).chain(overdue).map(|(_, rank)| *rank)
    }
}
