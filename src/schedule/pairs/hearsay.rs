//! What replicas tell each other of pairs.
//!
//! A pair that a sibling has put out is out here too, and from then on is checked like any other.
//! So it comes back even if that sibling is never heard from again.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use super::PairBook;
use super::checks::{Finding, Verdict};
use super::proof::FIRST_WAIT;
use super::trouble::{Cause, PairId, Trouble};
use crate::fleet::EngineName;
use crate::schedule::siblings::{Hint, PairName};

/// Past this many troubles, siblings add none. It also bounds a recap's handshakes and cures.
const MOST_PAIRS: usize = 4096;

impl PairBook {
    fn name(&self, id: PairId) -> Option<PairName> {
        let name = |key| self.engines.get(&key).map(|engine| EngineName::of(&engine.instance));
        Some(PairName { prefill: name(id.prefill)?, decode: name(id.decode)?, ranks: id.ranks })
    }

    fn hint_of(&self, id: PairId, trouble: &Trouble, now: Instant) -> Option<Hint> {
        Some(Hint::Broken {
            pair: self.name(id)?,
            cause: trouble.cause()?,
            tokens: trouble.tokens,
            age: now.saturating_duration_since(trouble.since),
            may_check: trouble.due.is_some(),
        })
    }

    /// How the pairs that are out have changed since the last call.
    pub fn take_news(&mut self, now: Instant) -> Vec<Hint> {
        let out = self.troubles.iter().filter_map(|(id, x)| Some((*id, (x.cause()?, x.tokens))));
        let out: BTreeMap<_, _> = out.collect();
        let before = std::mem::replace(&mut self.told, out);
        // A trouble also goes when its engine is forgotten or replaced, which mends nothing.
        let withdrawn = before.keys().filter(|id| !self.told.contains_key(id) && self.are_up(**id));
        let withdrawn = withdrawn.filter_map(|id| self.name(*id)).map(Hint::Withdrawn);
        let found = self
            .troubles
            .iter()
            .filter(|(id, trouble)| !trouble.is_hearsay && before.get(id) != self.told.get(id));
        withdrawn.chain(found.filter_map(|(id, x)| self.hint_of(*id, x, now))).collect()
    }

    /// Hearsay is passed on too, so that it outlives the replica that found it.
    pub fn recap(&self, now: Instant) -> Vec<Hint> {
        let met = self.links.iter().filter(|(_, link)| link.has_met).take(MOST_PAIRS);
        let met = met.filter_map(|(id, _)| self.name(*id)).map(Hint::Met);
        let cured = self.cured.iter().filter_map(|(id, &(at, tokens))| {
            let age = now.saturating_duration_since(at);
            Some(Hint::Passed { pair: self.name(*id)?, tokens, fills_context: false, age })
        });
        let broken = self.troubles.iter().filter_map(|(id, x)| self.hint_of(*id, x, now));
        cured.chain(broken).chain(met).collect()
    }

    pub(super) fn record_cure(&mut self, id: PairId, tokens: u64, at: Instant) {
        self.cured.insert(id, (at, tokens));
        if self.cured.len() > MOST_PAIRS
            && let Some((&oldest, _)) = self.cured.iter().min_by_key(|(_, at)| **at)
        {
            self.cured.remove(&oldest);
        }
    }

    /// A sibling may already be using the next life of an engine that is still down here.
    fn are_up(&self, id: PairId) -> bool {
        [id.prefill, id.decode].iter().all(|key| self.engines.get(key).is_some_and(|x| x.is_up))
    }

    pub fn hear_met(&mut self, id: PairId) -> Option<()> {
        self.are_up(id).then(|| self.meet(id))
    }

    pub fn hear_broken(
        &mut self,
        id: PairId,
        (cause, tokens): (Cause, u64),
        age: Duration,
        may_check: bool,
        now: Instant,
    ) -> Option<()> {
        let found = now.checked_sub(age);
        let is_later = |time: Option<Instant>| time.is_some() && time > found;
        let engines = [self.engines.get(&id.prefill)?, self.engines.get(&id.decode)?];
        let has_restarted = engines.iter().any(|engine| is_later(engine.restarted));
        // KV that gets across says nothing of the text, and no restart mends hardware.
        let is_outdated = match (cause, self.links.get(&id.link())) {
            (Cause::WrongText, link) => {
                link.is_some_and(|link| link.proof.has_passed_since(tokens, found))
            }
            (_, link) => has_restarted || link.is_some_and(|link| is_later(link.last_success)),
        };
        let known = self.troubles.get(&id).and_then(|x| Some((x.cause()?, x.tokens)));
        if is_outdated || known >= Some((cause, tokens)) || self.troubles.len() >= MOST_PAIRS {
            return None;
        }
        if cause == Cause::Restart {
            self.record_stale_handshake(id, !may_check);
        }
        // The sibling is checking it too, and says so if it passes.
        let due = (may_check || cause == Cause::Failing).then_some(now + FIRST_WAIT);
        self.put_out(id, cause, due, found.unwrap_or(now));
        let trouble = self.troubles.get_mut(&id)?;
        trouble.is_hearsay = true;
        trouble.tokens = tokens;
        Some(())
    }

    pub fn hear_withdrawn(&mut self, id: PairId) {
        // Only a pass clears wrong text, and that is a hint of its own.
        let may_go = |x: &&Trouble| x.is_hearsay && x.cause() != Some(Cause::WrongText);
        let Some(trouble) = self.troubles.get(&id).filter(may_go) else { return };
        if trouble.cause() == Some(Cause::Restart) {
            self.record_handshake(id, true);
        }
        self.clear(id);
    }

    /// A check says nothing against a later one, a later trouble, or an engine's next life.
    pub fn hear_passed(
        &mut self,
        id: PairId,
        (tokens, fills_context): (u64, bool),
        age: Duration,
        now: Instant,
    ) -> Option<()> {
        let at = now.checked_sub(age)?;
        let verdict = Verdict { fills_context, ..Verdict::new(Finding::Sound, tokens) };
        let checked =
            self.links.get(&id.link()).and_then(|x| x.proof.last_checked(verdict.is_long()));
        let troubled = [id, id.link()].map(|id| self.troubles.get(&id).map(|x| x.since));
        let restarted = [id.prefill, id.decode].map(|key| self.engines.get(&key)?.restarted);
        let latest = troubled.into_iter().chain(restarted).fold(checked, Option::max);
        (self.are_up(id) && latest <= Some(at)).then_some(())?;
        // It takes the place of one of this replica's own.
        self.charge(id, verdict, true, at);
        self.admit(id, verdict, at)
    }
}
