//! Keeps each pair's trouble, and counts what clients' requests show of it.

use std::collections::{BTreeMap, BTreeSet};
use std::time::{Duration, Instant};

use super::lives::Engine;
use super::trouble::{BrokenPair, Cause, PairId, State, Trouble};
use crate::fleet::EngineKey;
use crate::schedule::RankRef;

const FAILURES_TO_SUSPECT: u32 = 3;
const FAILURES_COUNT_FOR: Duration = Duration::from_secs(60);

#[derive(Debug, Default)]
pub(super) struct Link {
    /// The failures since the last success, on any of its ranks.
    pub failures: u32,
    pub has_met: bool,
    /// The last tick at which one of its pairs was suspect or out.
    last_doubt: Option<Instant>,
    /// When KV last got across, in the present lives of both engines.
    pub last_success: Option<Instant>,
    /// When a check, on any replica, last found its text right.
    pub last_right_text: Option<Instant>,
    /// Its checks in rotation so far, and when it was last checked for any reason.
    pub turns: u32,
    pub last_checked: Option<Instant>,
}

#[derive(Debug, Default)]
pub struct PairBook {
    /// `verify_interval_secs`.
    pub(super) interval: Option<Duration>,
    pub(super) engines: BTreeMap<EngineKey, Engine>,
    pub(super) lives: u64,
    pub(super) links: BTreeMap<PairId, Link>,
    /// Empty in a sound fleet, which keeps pairs out of the cost of a placement.
    pub(super) troubles: BTreeMap<PairId, Trouble>,
    /// The checks under way, by their ranks, with the lives that they began in.
    pub(super) running: BTreeMap<PairId, [u64; 2]>,
    /// Sound pairs that share a rank with one that gave wrong text.
    pub(super) urgent: BTreeSet<PairId>,
    pub(super) next_rotation: Option<Instant>,
    /// The pairs that were out when siblings were last told.
    pub(super) told: BTreeMap<PairId, Cause>,
    /// When a check brought back each pair that had given wrong text. A sibling that missed that
    /// may never check the pair itself.
    pub(super) cured: BTreeMap<PairId, Instant>,
}

impl PairBook {
    pub fn new(interval: Option<Duration>) -> Self {
        Self { interval, ..Self::default() }
    }

    /// Whether any pair has a penalty.
    pub fn has_trouble(&self, is_retry: bool) -> bool {
        self.troubles.values().any(|trouble| is_retry || !matches!(trouble.state, State::Failed(_)))
    }

    fn states(&self, prefill: &RankRef, decode: &RankRef) -> impl Iterator<Item = State> {
        let id = PairId::of(prefill, decode);
        [id.link(), id].into_iter().filter_map(|id| Some(self.troubles.get(&id)?.state))
    }

    /// `None` if the pair is out. Pairs with a higher penalty are used only when there are no others.
    pub fn penalty(&self, prefill: &RankRef, decode: &RankRef, is_retry: bool) -> Option<usize> {
        let penalty = |state| match state {
            State::Failed(_) => Some(usize::from(is_retry)),
            State::Suspect => Some(1),
            State::Out(_) => None,
        };
        self.states(prefill, decode).map(penalty).sum()
    }

    /// Why it is known not to work.
    pub fn fault(&self, prefill: &RankRef, decode: &RankRef) -> Option<Cause> {
        let id = PairId::of(prefill, decode);
        let causes = [id.link(), id].into_iter().filter_map(|id| self.troubles.get(&id)?.cause());
        causes.max().filter(|cause| *cause != Cause::Unproven)
    }

    pub fn was_doubted_since(&self, prefill: &RankRef, decode: &RankRef, time: Instant) -> bool {
        let link = self.links.get(&PairId::of(prefill, decode).link());
        link.is_some_and(|link| link.last_doubt > Some(time))
    }

    pub fn has_succeeded_since(&self, prefill: &RankRef, decode: &RankRef, time: Instant) -> bool {
        let link = self.links.get(&PairId::of(prefill, decode).link());
        link.is_some_and(|link| link.last_success > Some(time))
    }

    /// Both have had a leg of one transfer, and so have shaken hands.
    pub fn record_meeting(&mut self, prefill: &RankRef, decode: &RankRef) {
        self.meet(PairId::of(prefill, decode));
    }

    pub(super) fn meet(&mut self, id: PairId) {
        if !std::mem::replace(&mut self.links.entry(id.link()).or_default().has_met, true) {
            self.record_handshake(id, false);
        }
    }

    /// A decode has given output from a prefill's KV.
    pub fn record_success(&mut self, prefill: &RankRef, decode: &RankRef, now: Instant) {
        let id = PairId::of(prefill, decode);
        let link = self.links.entry(id.link()).or_default();
        link.failures = 0;
        link.last_success = Some(now);
        self.record_meeting(prefill, decode);
        for id in [id, id.link()] {
            if self.troubles.get(&id).is_some_and(|trouble| trouble.cause().is_none()) {
                self.troubles.remove(&id);
            }
        }
    }

    /// A request failed in a way that either rank could have caused.
    pub fn record_failure(&mut self, prefill: &RankRef, decode: &RankRef, now: Instant) {
        let id = PairId::of(prefill, decode);
        let link = self.links.entry(id.link()).or_default();
        link.failures = link.failures.saturating_add(1);
        let trouble = self.troubles.entry(id).or_insert(Trouble::new(State::Failed(0), None, now));
        let State::Failed(earlier) = trouble.state else { return };
        *trouble = Trouble::new(State::Failed(earlier + 1), None, now);
        // A dead link of many ranks would take long to fail thrice on any one pair of them.
        if link.failures.max(earlier + 1) >= FAILURES_TO_SUSPECT {
            self.suspect(prefill, decode, now);
        }
    }

    pub fn suspect(&mut self, prefill: &RankRef, decode: &RankRef, now: Instant) {
        if self.states(prefill, decode).all(|state| matches!(state, State::Failed(_))) {
            let trouble = Trouble::new(State::Suspect, Some(now), now);
            self.troubles.insert(PairId::of(prefill, decode), trouble);
        }
    }

    pub fn tick(&mut self, now: Instant) {
        for (id, trouble) in &self.troubles {
            if !matches!(trouble.state, State::Failed(_) | State::Out(Cause::Unproven)) {
                self.links.entry(id.link()).or_default().last_doubt = Some(now);
            }
        }
        // Or a suspect that no check can judge would be avoided for good.
        self.troubles.retain(|_, trouble| {
            trouble.cause().is_some() || now < trouble.since + FAILURES_COUNT_FOR
        });
    }

    pub(super) fn put_out(&mut self, id: PairId, cause: Cause, due: Option<Instant>, now: Instant) {
        let earlier = self.troubles.insert(id, Trouble::new(State::Out(cause), due, now));
        let is_news = cause != Cause::Unproven && earlier.and_then(|x| x.cause()) != Some(cause);
        if let Some(pair) = self.describe(id, cause).filter(|_| is_news) {
            tracing::warn!("{pair}");
        }
    }

    pub(super) fn clear(&mut self, id: PairId) {
        let cause = self.troubles.remove(&id).and_then(|trouble| trouble.cause());
        if let Some(pair) = cause.and_then(|cause| self.describe(id, cause))
            && pair.cause != Cause::Unproven
        {
            let names = [pair.prefill.name(), pair.decode.name()];
            tracing::info!("prefill {} and decode {} are a pair again", names[0], names[1]);
        }
    }

    fn describe(&self, id: PairId, cause: Cause) -> Option<BrokenPair> {
        let present = |key| self.engines.get(&key).filter(|engine| engine.is_member);
        let prefill = present(id.prefill)?.instance.clone();
        let decode = present(id.decode)?.instance.clone();
        Some(BrokenPair { prefill, decode, ranks: id.ranks, cause })
    }

    /// A link that is out stands for its pairs, unless they are out for a worse cause.
    pub fn broken(&self) -> impl Iterator<Item = BrokenPair> {
        self.troubles.iter().filter_map(|(id, trouble)| {
            let cause = trouble.cause()?;
            let link = id.ranks.and(self.troubles.get(&id.link())).and_then(Trouble::cause);
            self.describe(*id, cause).filter(|_| link < Some(cause))
        })
    }
}
