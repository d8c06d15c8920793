//! What replicas tell each other of pairs.
//!
//! A pair that another replica has put out is out here too, and from then on is checked like any
//! other. So it comes back even if that replica is never heard from again.

use std::collections::BTreeMap;
use std::time::Instant;

use super::{MOST_PAIRS, PairBook};
use crate::health::check::{Finding, Verdict};
use crate::health::pairs::fault::{Cause, PairId};
use crate::health::pairs::news::PairNews;
use crate::health::pairs::proof::FIRST_WAIT;

impl PairBook {
    /// How the pairs that are out have changed since the last call.
    pub fn take_news(&mut self, now: Instant) -> Vec<(PairId, PairNews)> {
        let out = self.faults.iter().filter_map(|(id, x)| Some((*id, (x.cause()?, x.tokens))));
        let before: BTreeMap<_, _> = std::mem::replace(&mut self.told, out.collect());
        // A fault also goes when its engine is forgotten or replaced, which mends nothing.
        let withdrawn =
            before.keys().filter(|id| !self.told.contains_key(id) && self.lives.are_up(**id));
        let found = self
            .faults
            .iter()
            .filter(|(id, x)| !x.is_received && before.get(id) != self.told.get(id));
        let found = found.filter_map(|fault| PairNews::broken(fault, now));
        withdrawn.map(|id| (*id, PairNews::Withdrawn)).chain(found).collect()
    }

    /// What was received is passed on too, so that it outlives the replica that found it.
    pub fn recap(&self, now: Instant) -> impl Iterator<Item = (PairId, PairNews)> {
        let cured = self.cured.iter().map(move |(id, &(at, tokens))| {
            (
                *id,
                PairNews::Passed {
                    tokens,
                    fills_context: false,
                    age: now.saturating_duration_since(at),
                },
            )
        });
        let broken = self.faults.iter().filter_map(move |fault| PairNews::broken(fault, now));
        let met = self.links.iter().filter(|(_, link)| link.has_met).take(MOST_PAIRS);
        cured.chain(broken).chain(met.map(|(id, _)| (*id, PairNews::Met)))
    }

    pub fn receive(&mut self, id: PairId, news: PairNews, now: Instant) -> Option<()> {
        let restarted = self.lives.of_pair(id)?.map(|engine| engine.restarted).into_iter().max()?;
        let link = self.link(id);
        match news {
            PairNews::Met => self.record_meeting(id, None),
            PairNews::Broken { cause, tokens, age, may_check } => {
                let found = now.checked_sub(age);
                // KV that gets across says nothing of the text, and no restart mends hardware.
                let is_outdated = match cause {
                    Cause::WrongText => {
                        link.is_some_and(|x| x.proof.has_passed_since(tokens, found))
                    }
                    _ => restarted.max(link.and_then(|link| link.last_success)) > found,
                };
                let known = self.faults.get(&id).and_then(|x| Some((x.cause()?, x.tokens)));
                (!is_outdated && known < Some((cause, tokens)) && self.faults.len() < MOST_PAIRS)
                    .then_some(())?;
                if cause == Cause::Restart {
                    self.lives.record_stale_handshake(id, !may_check);
                }
                // Its finder is checking it too, and says so if it passes.
                let due = (may_check || cause == Cause::Failing).then_some(now + FIRST_WAIT);
                let fault = self.put_out(id, cause, due, found.unwrap_or(now));
                (fault.is_received, fault.tokens) = (true, tokens);
            }
            PairNews::Withdrawn => {
                // Only a pass clears wrong text, and that is news of its own.
                let cause = self.faults.get(&id).filter(|fault| fault.is_received)?.cause();
                (cause != Some(Cause::WrongText)).then_some(())?;
                if cause == Some(Cause::Restart) {
                    self.lives.record_handshake(id, true);
                }
                self.clear(id);
            }
            // A check says nothing against a later one, a later fault, or an engine's next life.
            PairNews::Passed { tokens, fills_context, age } => {
                let at = now.checked_sub(age)?;
                let verdict = Verdict { fills_context, ..Verdict::new(Finding::Sound, tokens) };
                let checked = link.and_then(|link| link.proof.last_checked(verdict.is_long()));
                let failed = [id, id.link()].map(|id| self.faults.get(&id).map(|x| x.since));
                let latest = failed.into_iter().fold(checked.max(restarted), Option::max);
                (self.lives.are_up(id) && latest <= Some(at)).then_some(())?;
                // It takes the place of one of this replica's own.
                self.lives.charge(id, verdict, true, at);
                self.admit(id, verdict, at);
            }
        }
        Some(())
    }
}
