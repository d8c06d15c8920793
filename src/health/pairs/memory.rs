//! What is known of engines and pairs, as it is saved, and what of it holds for the next run.
//!
//! It holds only for an engine that is still in the same life. So yesterday's fleet blocks nothing.

use std::collections::{BTreeMap, BTreeSet};
use std::num::NonZeroU16;
use std::time::{Duration, Instant};

use serde::{Deserialize, Serialize};

use super::fault::{Cause, PairId};
use crate::fleet::{EngineKey, Instance, PING_SILENCE};
use crate::health::check::MOST_CHECKED_TOKENS;
use crate::moriio::{Host, HttpAddress};

pub const MOST_FORGOTTEN_ENGINES: usize = 1024;
/// An engine that lived on pings within this time of one that did not.
const WAIT_FOR_SURVIVORS: Duration = PING_SILENCE;

/// One run of an engine's process.
#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize)]
pub(super) struct EngineLife {
    pub number: u64,
    /// The number of the latest life that is known, and not just guessed, to have been a new one.
    pub last_certain: u64,
}

#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct SavedPairs {
    pub(super) engines: Vec<SavedEngine>,
    pub(super) failed_pairs: Vec<FailedPair>,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub(super) struct SavedEngine {
    pub address: HttpAddress,
    pub zmq_address: String,
    pub life: EngineLife,
    pub started: Option<u64>,
    /// No more than it had answered.
    pub http_requests: Option<u64>,
    pub handshakes: Vec<Handshake>,
    pub fresh_cache: Option<u64>,
    pub kills_decodes: bool,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub(super) struct Handshake {
    pub host: Host,
    pub port: NonZeroU16,
    pub life: EngineLife,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub(super) struct FailedPair {
    pub prefill: HttpAddress,
    pub decode: HttpAddress,
    pub ranks: Option<(u32, u32)>,
    pub cause: Cause,
    pub tokens: u64,
}

impl FailedPair {
    fn link(&self) -> PairId {
        PairId {
            prefill: EngineKey::at(&self.prefill),
            decode: EngineKey::at(&self.decode),
            ranks: None,
        }
    }
}

/// What was saved of the engines that this run has yet to meet.
#[derive(Debug, Default)]
pub struct Memory {
    engines: BTreeMap<EngineKey, SavedEngine>,
    failed_pairs: BTreeMap<PairId, Vec<FailedPair>>,
    /// The lives up to this one began in an earlier run.
    last_life: u64,
    /// Those whose counts of requests have fallen.
    counting_anew: BTreeSet<EngineKey>,
    survivors: BTreeSet<EngineKey>,
    /// When the first engine was met that has restarted.
    first_restarted: Option<Instant>,
}

impl Memory {
    pub fn of(mut saved: SavedPairs) -> Self {
        saved.engines.sort_by_key(|engine| std::cmp::Reverse(engine.life.number));
        saved.engines.truncate(2 * MOST_FORGOTTEN_ENGINES);
        let peers = saved.engines.iter().flat_map(|x| x.handshakes.iter().map(|x| x.life));
        let last_life = saved.engines.iter().map(|x| x.life).chain(peers).map(|x| x.number).max();
        let engines: BTreeMap<_, _> =
            saved.engines.into_iter().map(|x| (EngineKey::at(&x.address), x)).collect();
        let mut failed_pairs = BTreeMap::<_, Vec<_>>::new();
        for pair in saved.failed_pairs {
            let link = pair.link();
            if [link.prefill, link.decode].iter().all(|key| engines.contains_key(key)) {
                let tokens = pair.tokens.min(MOST_CHECKED_TOKENS);
                failed_pairs.entry(link).or_default().push(FailedPair { tokens, ..pair });
            }
        }
        Self { engines, failed_pairs, last_life: last_life.unwrap_or(0), ..Self::default() }
    }

    /// To be saved again, with what this run knows.
    pub fn unmet(&self) -> SavedPairs {
        SavedPairs {
            engines: self.engines.values().cloned().collect(),
            failed_pairs: self.failed_pairs.values().flatten().cloned().collect(),
        }
    }

    pub fn last_life(&self) -> u64 {
        self.last_life
    }

    pub fn observe(&mut self, key: EngineKey, http_requests: u64) {
        if self.engines.get(&key).is_some_and(|saved| Some(http_requests) < saved.http_requests) {
            self.counting_anew.insert(key);
        }
    }

    /// What was saved of an engine, unless it has restarted since.
    pub(super) fn meet(&mut self, instance: &Instance, now: Instant) -> Option<SavedEngine> {
        let saved = self.engines.remove(&instance.key)?;
        let started = saved.started.zip(instance.profile.started);
        let has_restarted = self.counting_anew.remove(&instance.key)
            || started.is_some_and(|(then, now)| then != now)
            || saved.zmq_address != instance.registration.kv.to_string();
        if has_restarted {
            self.first_restarted.get_or_insert(now);
            return None;
        }
        self.survivors.insert(instance.key);
        Some(saved)
    }

    /// Those that still count, of a link whose engines have been met. With each, whether both lived on.
    pub(super) fn take_failed(&mut self, link: PairId) -> Vec<(FailedPair, bool)> {
        let survivors = [link.prefill, link.decode].map(|key| self.survivors.contains(&key));
        let both_live = survivors == [true; 2];
        // Wrong text can come from hardware, which no restart mends.
        let counts = |x: &FailedPair| {
            both_live || (x.cause == Cause::WrongText && survivors.contains(&true))
        };
        let pairs = self.failed_pairs.remove(&link).into_iter().flatten();
        pairs.filter(counts).map(|pair| (pair, both_live)).collect()
    }

    /// Whether the fleet that was saved has been replaced by another on its addresses.
    pub fn is_of_another_fleet(&self, now: Instant) -> bool {
        let has_waited = |first| self.engines.is_empty() || now >= first + WAIT_FOR_SURVIVORS;
        self.survivors.is_empty() && self.first_restarted.is_some_and(has_waited)
    }
}
