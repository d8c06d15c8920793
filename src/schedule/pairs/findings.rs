//! Takes in what a check has found.

use std::time::Instant;

use super::PairBook;
use super::checks::{Depth, Finding, Verdict};
use super::pace::Pace;
use super::proof::{COSTS_TO_WAIT, backoff};
use super::trouble::{Cause, PairId};
use crate::moriio::Mode;
use crate::schedule::RankRef;

const MOST_URGENT: usize = 256;
/// A WRITE decode that cannot be told of a lost push keeps the blocks of each failed check.
const LONGER_IF_IT_LEAKS: u32 = 10;

impl PairBook {
    /// Ends a check that `take_check` gave. Returns its verdict as it is to count, if it does.
    ///
    /// `is_void` says that a rank was hung or down, which explains a failure.
    pub fn end_check(
        &mut self,
        [prefill, decode]: [&RankRef; 2],
        mut verdict: Verdict,
        is_void: bool,
        now: Instant,
    ) -> Option<Verdict> {
        let id = PairId::of(prefill, decode);
        let running = self.running.remove(&id)?;
        self.next_survey = None;
        if self.lives_of(id) != Some(running.lives)
            || (is_void && verdict.finding != Finding::Sound)
        {
            return None;
        }
        self.charge(id, verdict, running.is_repeat, now);
        // Shorter prompts may well work, so only those of this length go on waiting.
        if verdict.finding == Finding::Failed && verdict.is_long() {
            verdict.finding = Finding::Inconclusive;
        }
        if !matches!(verdict.finding, Finding::WrongText | Finding::Failed) {
            [id, id.link()].into_iter().for_each(|id| self.postpone(id, decode, now));
        }
        Some(verdict)
    }

    pub(super) fn charge(&mut self, id: PairId, verdict: Verdict, is_repeat: bool, now: Instant) {
        for key in [id.prefill, id.decode] {
            if let Some(engine) = self.engines.get_mut(&key) {
                engine.budget.charge(verdict, is_repeat, now);
            }
        }
    }

    /// Of one of the proxy's own checks, or of one of `verify`.
    pub fn record_verdict(&mut self, ranks: [&RankRef; 2], verdict: Verdict, now: Instant) {
        let id = PairId::of(ranks[0], ranks[1]);
        match verdict.finding {
            Finding::Failed => self.fail(Cause::Failing, ranks, verdict, now),
            Finding::WrongText => self.fail(Cause::WrongText, ranks, verdict, now),
            _ => drop(self.admit(id, verdict, now)),
        }
    }

    /// For a verdict that holds nothing against a pair.
    pub(super) fn admit(&mut self, pair: PairId, verdict: Verdict, at: Instant) -> Option<()> {
        self.lives_of(pair)?;
        self.next_survey = None;
        let proof = &mut self.links.entry(pair.link()).or_default().proof;
        let (longest, doubt) = (proof.longest(), proof.doubt());
        proof.record(verdict, at);
        self.open_to = self.open_to.min(if proof.longest() < longest { 0 } else { u64::MAX });
        if let Some(doubted) = self.doubted_pair(pair.link()).filter(|_| doubt.is_none()) {
            tracing::warn!("{doubted}");
        }
        (verdict.finding != Finding::Inconclusive).then_some(())?;
        let (prefill_rank, decode_rank) = pair.ranks?;
        self.engines.get_mut(&pair.prefill)?.new_ranks.remove(&prefill_rank);
        self.engines.get_mut(&pair.decode)?.new_ranks.remove(&decode_rank);
        // No KV has moved, so it mends nothing.
        (verdict.finding != Finding::Refused).then_some(())?;
        self.acquit(pair.prefill);
        for id in [pair, pair.link()] {
            let Some(trouble) = self.troubles.get(&id) else { continue };
            let is_wrong_text = trouble.cause() == Some(Cause::WrongText);
            // Only a check as strong as the one that it failed brings it back.
            if verdict.tokens < trouble.tokens
                || (is_wrong_text && verdict.finding != Finding::Sound)
            {
                continue;
            }
            if is_wrong_text {
                self.record_cure(pair, verdict.tokens, at);
            }
            self.clear(id);
        }
        self.record_handshake(pair, true)
    }

    fn postpone(&mut self, id: PairId, decode: &RankRef, now: Instant) {
        let Some(trouble) = self.troubles.get_mut(&id) else { return };
        let instance = &decode.instance;
        let leaks = instance.registration.mode == Mode::Write
            && !instance.capabilities.write_failed_message;
        let wait = backoff(trouble.failed_checks);
        trouble.failed_checks = trouble.failed_checks.saturating_add(1);
        trouble.due = match trouble.cause() {
            Some(Cause::Restart | Cause::KillsDecodes) if trouble.due.is_none() => None,
            Some(Cause::WrongText) if self.pace == Pace::Never => None,
            _ => Some(now + if leaks { wait * LONGER_IF_IT_LEAKS } else { wait }),
        };
    }

    fn fail(&mut self, cause: Cause, ranks: [&RankRef; 2], verdict: Verdict, now: Instant) {
        let id = PairId::of(ranks[0], ranks[1]);
        self.links.entry(id.link()).or_default().proof.record(verdict, now);
        if let Some(link) = self.troubles.get_mut(&id.link())
            && link.cause() == Some(Cause::Restart)
        {
            // The guess was right, and to try again could kill an engine.
            link.due = None;
        }
        if self.cause(id) < Some(cause) && self.cause(id.link()) <= Some(cause) {
            self.put_out(id, cause, None, now);
            if self.is_whole_link(id, ranks) {
                self.put_out(id.link(), cause, None, now);
            }
            if cause == Cause::WrongText && self.pace != Pace::Never {
                self.hurry_other_pairs(ranks, Depth::covering(verdict.tokens));
            }
        }
        // A transfer that fails on a short prompt is mended by any that works.
        let tokens =
            if cause == Cause::WrongText || verdict.is_long() { verdict.tokens } else { 0 };
        for id in [id, id.link()] {
            if let Some(trouble) = self.troubles.get_mut(&id).filter(|x| x.cause() == Some(cause)) {
                trouble.tokens = trouble.tokens.max(tokens);
            }
            self.postpone(id, ranks[1], now);

            let due = self.troubles.get_mut(&id).and_then(|trouble| trouble.due.as_mut());
            if let Some(due) = due.filter(|_| verdict.is_long()) {
                *due = (*due).max(now + verdict.cost * COSTS_TO_WAIT);
            }
        }
    }

    /// Whether another pair of the link is out alike, and no one rank could explain both.
    fn is_whole_link(&self, id: PairId, [prefill, decode]: [&RankRef; 2]) -> bool {
        let is_apart = |(other_prefill, other_decode)| {
            (other_prefill != prefill.rank || prefill.instance.ranks == 1)
                && (other_decode != decode.rank || decode.instance.ranks == 1)
        };
        self.troubles_of_link(id).any(|(other, trouble)| {
            *other != id && trouble.cause() == self.cause(id) && other.ranks.is_some_and(is_apart)
        })
    }

    /// One bad rank spoils all its pairs, and a bad link all of its own. A rotation would take
    /// long to find them.
    fn hurry_other_pairs(&mut self, ranks: [&RankRef; 2], depth: Depth) {
        let failed = PairId::of(ranks[0], ranks[1]).link();
        for (side, rank) in ranks.into_iter().enumerate() {
            for link in self.links_of(&rank.instance) {
                let has_rank = |pair: &[RankRef; 2]| link == failed || pair[side].rank == rank.rank;
                let is_in_use = self.links.get(&link).is_some_and(|x| x.proof.longest() > 0);
                let other = self
                    .pairs_of(link)
                    .filter(has_rank)
                    .find(|x| self.fault(&x[0], &x[1]).is_none());
                if let Some(other) = other.filter(|_| is_in_use && self.urgent.len() < MOST_URGENT)
                {
                    self.urgent.insert(PairId::of(&other[0], &other[1]), depth);
                }
            }
        }
    }
}
