//! The running requests, and the slowest and the failed ones of the last hour.
//!
//! Each minute keeps its own for each tenant, so that neither a bad minute nor a batch hides the rest.

use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;
use std::time::{Duration, Instant};

use parking_lot::Mutex;

use super::{RequestRecord, RequestTrace};
use crate::schedule::TenantId;

const MINUTES_KEPT: u64 = 60;
const MOST_ON_A_SHELF: usize = 16;
/// An hour of a dozen busy tenants. With more, the oldest minutes go early.
const MOST_SHELVES: usize = 4096;

/// What a request may be kept for.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Symptom {
    FirstToken,
    TokenTime,
    Gap,
    Failure,
    Refusal,
}

type Shelves = BTreeMap<(u64, TenantId, Symptom), Vec<(Duration, Arc<RequestRecord>)>>;

pub struct RequestLog {
    began: Instant,
    /// By their addresses.
    running: Mutex<HashMap<usize, Arc<RequestTrace>>>,
    shelves: Mutex<Shelves>,
}

impl RequestLog {
    pub(super) fn new() -> Self {
        Self { began: Instant::now(), running: Mutex::default(), shelves: Mutex::default() }
    }

    fn minute(&self, now: Instant) -> u64 {
        now.saturating_duration_since(self.began).as_secs() / 60
    }

    pub(super) fn start(&self, trace: &Arc<RequestTrace>) {
        self.running.lock().insert(Arc::as_ptr(trace).addr(), trace.clone());
    }

    /// Keeps it for each symptom in which it is among the worst. Gives its record if it is kept.
    pub(super) fn end(
        &self,
        trace: &Arc<RequestTrace>,
        symptoms: impl Iterator<Item = (Symptom, Duration)>,
        record: impl Fn() -> RequestRecord,
        now: Instant,
    ) -> Option<Arc<RequestRecord>> {
        self.running.lock().remove(&Arc::as_ptr(trace).addr());
        let (minute, mut shelves, mut kept) = (self.minute(now), self.shelves.lock(), None);
        for (name, time) in symptoms {
            // The worst is first.
            let shelf = shelves.entry((minute, trace.tenant_id(), name)).or_default();
            let place = shelf.partition_point(|(other, _)| *other >= time);
            if place < MOST_ON_A_SHELF {
                shelf.truncate(MOST_ON_A_SHELF - 1);
                shelf.insert(place, (time, kept.get_or_insert_with(|| Arc::new(record())).clone()));
            }
        }
        while shelves.len() > MOST_SHELVES
            || shelves.keys().next().is_some_and(|(then, ..)| then + MINUTES_KEPT < minute)
        {
            shelves.pop_first();
        }
        kept
    }

    /// All of them, each once.
    pub fn records(&self, now: Instant) -> Vec<Arc<RequestRecord>> {
        let (minute, shelves) = (self.minute(now), self.shelves.lock());
        let recent = shelves.iter().filter(|((then, ..), _)| then + MINUTES_KEPT >= minute);
        let mut records: Vec<_> =
            recent.flat_map(|(_, shelf)| shelf).map(|(_, x)| x.clone()).collect();
        drop(shelves);
        records.sort_unstable_by_key(Arc::as_ptr);
        records.dedup_by(|a, b| Arc::ptr_eq(a, b));
        let running: Vec<_> = self.running.lock().values().cloned().collect();
        records.extend(running.iter().map(|trace| Arc::new(RequestRecord::of(trace, None, None))));
        records
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::moriio::Nonce;

    #[test]
    fn each_minute_keeps_its_slowest_for_an_hour() {
        let log = RequestLog::new();
        let trace = Arc::new(RequestTrace {
            id: Nonce::fresh(),
            client_id: None,
            tenant: None,
            targets: Default::default(),
            caller: None,
            route: "",
            began: log.began,
            tenant_series: None,
            span: None,
            notes: Default::default(),
        });
        let at = |minutes: u64| log.began + Duration::from_secs(60 * minutes);
        for (minute, attempts) in (0..100).map(|x| (0, 100 + x * 37 % 100)).chain([(1, 1)]) {
            let symptoms = [Symptom::FirstToken, Symptom::Gap]
                .map(|x| (x, Duration::from_secs(attempts.into())));
            let record = || RequestRecord { attempts, ..RequestRecord::of(&trace, None, None) };
            log.end(&trace, symptoms.into_iter(), record, at(minute));
        }
        let kept = |minute| {
            let mut kept: Vec<_> = log.records(at(minute)).iter().map(|x| x.attempts).collect();
            kept.sort_unstable();
            kept
        };
        assert_eq!(kept(60), Vec::from_iter([1].into_iter().chain(184..200)));
        assert_eq!(kept(61), [1]);
    }
}
