//! The decode caches that were lately found spoiled, for the replicas that missed the news.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use super::hint::{Placed, ReplicaId};
use crate::fleet::EngineKey;

/// A peer that answers has had its recap long before this.
const KEPT_FOR: Duration = Duration::from_secs(60);
const MOST_KEPT: usize = 4096;

/// Each decode with the replica that found it so, and the time from which it is kept.
#[derive(Debug, Default)]
pub struct SpoiledCaches(BTreeMap<(EngineKey, ReplicaId), Instant>);

impl SpoiledCaches {
    pub fn record(&mut self, decode: EngineKey, finder: ReplicaId, now: Instant) {
        self.0.insert((decode, finder), now);
        if self.0.len() > MOST_KEPT
            && let Some((&oldest, _)) = self.0.iter().min_by_key(|(_, since)| **since)
        {
            self.0.remove(&oldest);
        }
    }

    /// Time does not count while a peer is silent, as it has yet to be told.
    pub fn age(&mut self, is_cut_off: bool, now: Instant) {
        if is_cut_off {
            self.0.values_mut().for_each(|since| *since = now);
        }
        self.0.retain(|_, since| now < *since + KEPT_FOR);
    }

    pub fn found_by(&self, replica: ReplicaId) -> impl Iterator<Item = EngineKey> {
        self.0.keys().filter(move |(_, finder)| *finder == replica).map(|(decode, _)| *decode)
    }

    /// Only the finder is sure to have forgotten the prompts from before.
    pub fn may_hold(&self, past: &Placed, sender: ReplicaId) -> bool {
        past.ranks[1].is_some_and(|(decode, _)| {
            let finders = (decode, ReplicaId(0))..=(decode, ReplicaId(u64::MAX));
            self.0.range(finders).any(|((_, finder), _)| *finder != sender)
        })
    }
}
