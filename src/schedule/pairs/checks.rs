//! Chooses the next pair to check, and takes in what a check has found.

use std::time::{Duration, Instant};

use super::PairBook;
use super::trouble::{Cause, PairId, State, Trouble};
use crate::fleet::{transfer_mismatch, usable_prefill_ranks};
use crate::moriio::{Mode, Role};
use crate::schedule::RankRef;

const MOST_AT_ONCE: usize = 4;
const MOST_URGENT: usize = 256;
pub(super) const FIRST_WAIT: Duration = Duration::from_secs(2);
const LONGEST_WAIT: Duration = Duration::from_secs(60);
/// A WRITE decode that cannot be told of a lost push keeps the blocks of each failed check.
const LONGER_IF_IT_LEAKS: u32 = 10;

/// A request of the proxy's own.
#[derive(Debug, Clone)]
pub enum Check {
    Pair {
        prefill: RankRef,
        decode: RankRef,
        why: Why,
    },
    /// For a rank that seems hung: any answer at all shows that it is not.
    Rank(RankRef),
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Why {
    /// Only whether a transfer works at all is in doubt. The others doubt the text.
    Failing,
    FirstUse,
    WrongText,
    Rotation,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Finding {
    Sound,
    WrongText,
    Failed,
    /// It says nothing of the pair, as when the engines refuse the proxy's key.
    Inconclusive,
}

impl PairBook {
    /// A drained engine is left alone, as its operator is waiting for it to be idle.
    fn ranks_of(&self, id: PairId) -> Option<[RankRef; 2]> {
        let present = |key| self.engines.get(&key).filter(|x| x.is_up && !x.is_drained);
        let prefill = present(id.prefill)?;
        let decode = present(id.decode)?;
        transfer_mismatch(&prefill.instance, &decode.instance).is_none().then_some(())?;
        let prefills = usable_prefill_ranks(&prefill.instance, &decode.instance).max(1);
        let decodes = decode.instance.ranks.max(1);
        let ranks = id.ranks.unwrap_or_else(|| match self.cause(id) {
            Some(Cause::Unproven) => {
                (prefill.first_checks % prefills, decode.first_checks % decodes)
            }
            // Each rank comes up soon, and every pair of them in the end.
            _ => {
                let turn = self.links.get(&id).map_or(0, |link| link.turns);
                (turn % prefills, (turn % prefills + turn / prefills) % decodes)
            }
        });
        (ranks.0 < prefills && ranks.1 < decodes).then_some([
            RankRef { instance: prefill.instance.clone(), rank: ranks.0 },
            RankRef { instance: decode.instance.clone(), rank: ranks.1 },
        ])
    }

    fn cause(&self, id: PairId) -> Option<Cause> {
        self.troubles.get(&id).and_then(Trouble::cause)
    }

    fn why(&self, id: PairId, decode: &RankRef) -> Why {
        let instance = &decode.instance;
        let hides_failure =
            instance.registration.mode == Mode::Read && !instance.capabilities.clean_read_abort;
        match self.troubles.get(&id).map(|trouble| trouble.state) {
            None | Some(State::Failed(_)) => Why::Rotation,
            Some(State::Out(Cause::WrongText)) => Why::WrongText,
            Some(State::Out(Cause::Unproven)) => Why::FirstUse,
            Some(State::Out(_)) if self.interval.is_some() || hides_failure => Why::FirstUse,
            Some(_) => Why::Failing,
        }
    }

    /// The link that has gone longest unchecked, once in each interval.
    fn next_in_rotation(
        &mut self,
        is_free: impl Fn(&Self, PairId) -> bool,
        now: Instant,
    ) -> Option<PairId> {
        let interval = self.interval?;
        (*self.next_rotation.get_or_insert(now + interval) <= now).then_some(())?;
        self.next_rotation = Some(now + interval);
        let prefills = self.engines.values().map(|engine| &engine.instance);
        let prefills = prefills.filter(|instance| instance.registration.role == Role::Prefill);
        let links = prefills.flat_map(|prefill| self.links_of(prefill));
        let sound = links.filter(|id| self.cause(*id).is_none() && is_free(self, *id));
        sound.min_by_key(|id| self.links.get(id).and_then(|link| link.last_checked))
    }

    /// `is_hung` ranks are not checked in pairs, and checks that wait on them hold up no others.
    pub fn take_check(
        &mut self,
        is_hung: impl Fn(&RankRef) -> bool,
        now: Instant,
    ) -> Option<Check> {
        let can_run = |book: &Self, id| book.ranks_of(id).is_some_and(|x| !x.iter().any(&is_hung));
        if self.running.keys().filter(|id| can_run(self, **id)).count() >= MOST_AT_ONCE {
            return None;
        }
        let is_free = |book: &Self, id: PairId| {
            let waits_for_link = id.ranks.is_some() && book.cause(id.link()) > book.cause(id);
            !waits_for_link
                && can_run(book, id)
                && book.running.keys().all(|x| x.link() != id.link())
        };
        // Pairs that were in use go first. Then the least checked engines do, so that all get a pair.
        let checks_of = |key| self.engines.get(&key).map_or(0, |engine| engine.first_checks);
        let order = |(id, trouble): &(&PairId, &Trouble)| match trouble.cause() {
            Some(Cause::Unproven) => {
                (Some(checks_of(id.prefill) + checks_of(id.decode)), trouble.due)
            }
            _ => (None, trouble.due),
        };
        let due = self.troubles.iter().filter(|(_, x)| x.due.is_some_and(|due| due <= now));
        let due = due.filter(|(id, _)| is_free(self, **id)).min_by_key(order).map(|(id, _)| *id);
        let urgent = || self.urgent.iter().copied().find(|id| is_free(self, *id));
        let is_pressing = |id: &PairId| self.cause(*id) != Some(Cause::Unproven);
        let id = due
            .filter(is_pressing)
            .or_else(urgent)
            .or(due)
            .or_else(|| self.next_in_rotation(is_free, now))?;
        self.urgent.remove(&id);
        let [prefill, decode] = self.ranks_of(id)?;
        let why = self.why(id, &decode);
        let is_first = self.cause(id) == Some(Cause::Unproven);
        let mut lives = [0; 2];
        for (key, life) in [id.prefill, id.decode].iter().zip(&mut lives) {
            let engine = self.engines.get_mut(key)?;
            engine.first_checks += u32::from(is_first);
            *life = engine.life.number;
        }
        let link = self.links.entry(id.link()).or_default();
        link.turns = link.turns.wrapping_add(u32::from(id.ranks.is_none()));
        self.running.insert(PairId::of(&prefill, &decode), lives);
        Some(Check::Pair { prefill, decode, why })
    }

    /// `is_void` says that a rank was hung or down, which explains a failure. The check may be one
    /// of `verify`, which nobody took.
    pub fn record_finding(
        &mut self,
        [prefill, decode]: [&RankRef; 2],
        why: Why,
        finding: Finding,
        is_void: bool,
        now: Instant,
    ) -> Option<()> {
        let id = PairId::of(prefill, decode);
        let began_in = self.running.remove(&id);
        let engines = [self.engines.get(&id.prefill)?, self.engines.get(&id.decode)?];
        let has_restarted = began_in.is_some_and(|x| x != engines.map(|engine| engine.life.number));
        let has_unchecked_ranks = engines.iter().any(|x| x.first_checks < x.instance.ranks);
        if has_restarted || (is_void && finding != Finding::Sound) {
            return None;
        }
        self.links.entry(id.link()).or_default().last_checked = Some(now);
        let was_unproven = self.cause(id.link()) == Some(Cause::Unproven);
        if was_unproven && !has_unchecked_ranks {
            self.clear(id.link());
        }
        let cause = match finding {
            Finding::Sound => return self.pass(id, why != Why::Failing, now),
            Finding::Inconclusive => return began_in.map(|_| self.leave_open(id, decode, now)),
            Finding::Failed => Cause::Failing,
            Finding::WrongText => Cause::WrongText,
        };
        // Its other ranks have not yet shown that they do any better.
        if was_unproven && prefill.instance.ranks * decode.instance.ranks > 1 {
            self.put_out(id.link(), cause, None, now);
        }
        self.fail(id, cause, [prefill, decode], now);
        Some(())
    }

    /// No KV has moved. A pair that failed is left to clients' requests to judge, as a last resort.
    fn leave_open(&mut self, pair: PairId, decode: &RankRef, now: Instant) {
        for id in [pair, pair.link()] {
            if self.cause(id) == Some(Cause::Failing) {
                self.troubles.insert(id, Trouble::new(State::Suspect, None, now));
            }
            self.postpone(id, decode, now);
        }
    }

    pub(super) fn pass(&mut self, pair: PairId, judged_text: bool, at: Instant) -> Option<()> {
        if judged_text {
            let link = self.links.entry(pair.link()).or_default();
            link.last_right_text = link.last_right_text.max(Some(at));
            if [pair, pair.link()].iter().any(|id| self.cause(*id) == Some(Cause::WrongText)) {
                self.record_cure(pair, at);
            }
        }
        for id in [pair, pair.link()] {
            match self.cause(id) {
                Some(Cause::Unproven) => {}
                Some(Cause::WrongText) if !judged_text => {}
                _ => self.clear(id),
            }
        }
        self.record_handshake(pair, true)
    }

    fn postpone(&mut self, id: PairId, decode: &RankRef, now: Instant) {
        let Some(trouble) = self.troubles.get_mut(&id) else { return };
        let instance = &decode.instance;
        let leaks = instance.registration.mode == Mode::Write
            && !instance.capabilities.write_failed_message;
        let wait = (FIRST_WAIT * (1 << trouble.failed_checks.min(8))).min(LONGEST_WAIT);
        trouble.failed_checks = trouble.failed_checks.saturating_add(1);
        trouble.due = match trouble.cause() {
            Some(Cause::Unproven) => trouble.due,
            Some(Cause::Restart) if trouble.due.is_none() => None,
            Some(Cause::WrongText) if self.interval.is_none() => None,
            _ => Some(now + if leaks { wait * LONGER_IF_IT_LEAKS } else { wait }),
        };
    }

    fn fail(&mut self, id: PairId, cause: Cause, [prefill, decode]: [&RankRef; 2], now: Instant) {
        if let Some(link) = self.troubles.get_mut(&id.link())
            && link.cause() == Some(Cause::Restart)
        {
            // The guess was right, and to try again could kill an engine.
            link.due = None;
        }
        if self.cause(id) < Some(cause) && self.cause(id.link()) <= Some(cause) {
            self.put_out(id, cause, None, now);
            if self.is_whole_link(id, [prefill, decode]) {
                self.put_out(id.link(), cause, None, now);
            }
            if cause == Cause::WrongText && self.interval.is_some() {
                self.hurry_other_pairs([prefill, decode]);
            }
        }
        [id, id.link()].into_iter().for_each(|id| self.postpone(id, decode, now));
    }

    /// Whether another pair of the link is out alike, and no one rank could explain both.
    fn is_whole_link(&self, id: PairId, [prefill, decode]: [&RankRef; 2]) -> bool {
        let is_apart = |(other_prefill, other_decode)| {
            (other_prefill != prefill.rank || prefill.instance.ranks == 1)
                && (other_decode != decode.rank || decode.instance.ranks == 1)
        };
        let mut pairs = self.troubles.range(id.link()..).take_while(|(x, _)| x.link() == id.link());
        pairs.any(|(other, trouble)| {
            *other != id && trouble.cause() == self.cause(id) && other.ranks.is_some_and(is_apart)
        })
    }

    /// One bad rank spoils all its pairs, which a rotation would take long to find.
    fn hurry_other_pairs(&mut self, ranks: [&RankRef; 2]) {
        for (side, rank) in ranks.into_iter().enumerate() {
            for link in self.links_of(&rank.instance) {
                let Some(mut others) = self.ranks_of(link) else { continue };
                others[side] = rank.clone();
                let id = PairId::of(&others[0], &others[1]);
                if self.urgent.len() < MOST_URGENT && self.fault(&others[0], &others[1]).is_none() {
                    self.urgent.insert(id);
                }
            }
        }
    }
}
