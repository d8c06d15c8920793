//! Chooses the next pair to check, and with how long a prompt.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet};
use std::time::{Duration, Instant};

use super::book::{Link, PairBook};
use super::fault::{Cause, PairId};
use super::lengths::Longest;
use super::lives::KnownEngine;
use super::pace::Pace;
use crate::fleet::{EngineKey, RankRef};
use crate::health::check::{Check, Depth, LONG_PROMPT_TOKENS, SHORT_PROMPT_TOKENS};
use crate::moriio::Mode;

const MOST_AT_ONCE: usize = 16;
/// Going through every link costs a large fleet milliseconds. A change has it done at once.
const SURVEY_EVERY: Duration = Duration::from_secs(1);

/// Queued requests for which no link has been checked, and the engines that could serve them.
#[derive(Debug)]
pub struct Awaited {
    pub lengths: Vec<u64>,
    pub engines: BTreeSet<EngineKey>,
}

impl Awaited {
    fn is_for(&self, id: PairId) -> bool {
        self.engines.contains(&id.prefill) && self.engines.contains(&id.decode)
    }
}

/// Why a link with no fault is checked. The first is the most pressing.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Purpose {
    NewRank,
    /// A request waits for it, or one of its engines has no link for the prompts in use.
    Needed,
    /// It gives requests one more way.
    Extra,
    Repeat,
}

struct DueCheck {
    id: PairId,
    purpose: Purpose,
    depth: Depth,
    /// Among those of one purpose, the link that is furthest on, and then that which waited longest.
    turn: (Reverse<u64>, Option<Instant>),
}

/// What the choice goes by, for one engine.
#[derive(Default)]
struct Coverage {
    /// The longest prompt that any of its links may be given.
    reach: u64,
    /// When its link that has gone longest without a short check, and a long one, last had one.
    oldest: [Option<Option<Instant>>; 2],
}

#[derive(Debug)]
struct RunningCheck {
    /// Those that its engines had when it began.
    lives: [u64; 2],
    depth: Depth,
    is_repeat: bool,
}

#[derive(Debug, Default)]
pub struct Planner {
    running: BTreeMap<PairId, RunningCheck>,
    next_survey: Option<Instant>,
    /// Under `Pace::Every`, when a short check is next repeated, and a long one.
    next_repeat: [Option<Instant>; 2],
}

/// Whether neither rank of a pair is hung or down.
type Works<'a> = &'a dyn Fn(&[RankRef; 2]) -> bool;

fn sound_pairs(book: &PairBook, id: PairId, works: Works) -> impl Iterator<Item = [RankRef; 2]> {
    book.pairs_of(id).filter(move |x| book.fault(PairId::of(&x[0], &x[1])).is_none() && works(x))
}

/// A long check evicts as much cache as it has tokens, so a link must have been used since.
fn may_repeat(link: &Link, pace: Pace, is_long: bool, now: Instant) -> bool {
    let was_used = pace != Pace::ByCost || link.last_used > link.proof.last_checked(true);
    link.proof.may_be_checked(Depth::covering(if is_long { u64::MAX } else { 0 }), now)
        && if is_long {
            link.proof.longest() > SHORT_PROMPT_TOKENS && was_used
        } else {
            link.proof.longest() > 0
        }
}

impl Planner {
    /// `is_lost` ranks are not checked in pairs, and checks that wait on them hold up no others.
    pub fn take_check(
        &mut self,
        book: &mut PairBook,
        awaited: &[Awaited],
        is_lost: impl Fn(&RankRef) -> bool,
        now: Instant,
    ) -> Option<Check> {
        let works: Works = &|ranks| !ranks.iter().any(&is_lost);
        let advancing = self.running.keys().filter(|id| book.pairs_of(**id).any(|x| works(&x)));
        let advancing: Vec<_> = advancing.copied().collect();
        (advancing.len() < MOST_AT_ONCE).then_some(())?;
        // An engine is in the checks of one link at a time, so a fault of its own harms one other.
        let is_open = |id: PairId| {
            let shares_engine = |x: &&PairId| x.has(id.prefill) || x.has(id.decode);
            advancing.iter().filter(shares_engine).all(|other| other.link() == id.link())
        };
        let ([prefill, decode], depth, purpose) = match self.next_faulty(book, is_open, works, now)
        {
            Some((ranks, depth)) => (ranks, depth, Purpose::Needed),
            None if awaited.is_empty() && book.is_surveyed() && self.next_survey > Some(now) => {
                return None;
            }
            None => {
                let mut due = self.survey(book, awaited, works, now);
                due.retain(|check| is_open(check.id));
                due.sort_by_key(|check| (check.purpose, check.turn));
                let next = due
                    .iter()
                    .find_map(|x| Some((self.ranks_for(book, x, works)?, x.depth, x.purpose)));
                self.next_survey = next.is_none().then_some(now + SURVEY_EVERY);
                next?
            }
        };
        let id = PairId::of(&prefill, &decode);
        let is_repeat = purpose == Purpose::Repeat;
        if let (Pace::Every(interval), true) = (book.pace(), is_repeat) {
            self.next_repeat[usize::from(depth != Depth::Short)] = Some(now + interval);
        }
        book.start_check(id, depth);
        self.running
            .insert(id, RunningCheck { lives: book.lives().numbers(id)?, depth, is_repeat });
        Some(Check::Pair {
            prefill,
            decode,
            depth,
            is_retrial: book.fault(id) == Some(Cause::WrongText),
        })
    }

    /// Whether it was a repeat. `None` if one of its engines has restarted meanwhile.
    pub fn end_check(&mut self, book: &PairBook, id: PairId) -> Option<bool> {
        let check = self.running.remove(&id)?;
        self.next_survey = None;
        (book.lives().numbers(id) == Some(check.lives)).then_some(check.is_repeat)
    }

    fn is_running(&self, id: PairId) -> bool {
        self.running.keys().any(|running| running.link() == id.link())
    }

    /// A pair that is suspect or out, or that shares a rank with one that gave wrong text.
    fn next_faulty(
        &self,
        book: &PairBook,
        is_open: impl Fn(PairId) -> bool,
        works: Works,
        now: Instant,
    ) -> Option<([RankRef; 2], Depth)> {
        let runnable = |id: PairId| {
            let waits_for_link = id.ranks.is_some() && book.cause(id.link()) > book.cause(id);
            let is_free = !waits_for_link && is_open(id) && !self.is_running(id);
            is_free.then(|| book.pairs_of(id).find(works))?
        };
        // Pairs that still serve go first, or those that are out could keep them waiting for good.
        let urgent = book.urgent().iter().find_map(|(id, depth)| Some((runnable(*id)?, *depth)));
        urgent.or_else(|| {
            let due = book.faults().iter().filter(|(_, x)| x.due.is_some_and(|due| due <= now));
            let mut due: Vec<_> = due.collect();
            due.sort_by_key(|(_, fault)| fault.due);
            let (fault, ranks) =
                due.iter().find_map(|(id, fault)| Some((fault, runnable(**id)?)))?;
            // It is as strong as the check that it failed.
            let hides_failure = fault.cause().is_some() && ranks[1].instance.may_cache_wrong_kv();
            let judges_text = fault.tokens > 0 || book.pace() != Pace::Never || hides_failure;
            Some((
                ranks,
                if judges_text { Depth::covering(fault.tokens) } else { Depth::Completes },
            ))
        })
    }

    fn ranks_for(&self, book: &PairBook, check: &DueCheck, works: Works) -> Option<[RankRef; 2]> {
        let sound = sound_pairs(book, check.id, works);
        if check.purpose != Purpose::NewRank {
            return sound.take(usize::from(!self.is_running(check.id))).next();
        }
        // The ranks of an instance step together, so their checks cost least all at once.
        let running = self.running.keys().filter(|running| running.link() == check.id);
        let running: Vec<_> = running.filter_map(|running| running.ranks).collect();
        let new_ranks = |[prefill, decode]: &[RankRef; 2]| {
            let at_prefill = book.is_new(prefill) && running.iter().all(|x| x.0 != prefill.rank);
            let at_decode = book.is_new(decode) && running.iter().all(|x| x.1 != decode.rank);
            usize::from(at_prefill) + usize::from(at_decode)
        };
        sound.filter(|ranks| new_ranks(ranks) > 0).min_by_key(|ranks| Reverse(new_ranks(ranks)))
    }

    /// The checks that links with no fault could have now.
    fn survey(
        &mut self,
        book: &mut PairBook,
        awaited: &[Awaited],
        works: Works,
        now: Instant,
    ) -> Vec<DueCheck> {
        let mut links = book.survey();
        let (book, pace) = (&*book, book.pace());
        // A link that cannot be checked must not keep its turn, nor stand in for one that can.
        links.retain(|id| sound_pairs(book, *id, works).next().is_some());
        let links =
            links.iter().filter_map(|id| Some((*id, book.link(*id)?, book.lives().of_pair(*id)?)));
        let mut in_use = BTreeMap::<&str, Longest>::new();
        for engine in book.lives().all() {
            in_use
                .entry(engine.instance.base_model())
                .or_default()
                .merge(engine.lengths.longest(now));
        }
        let mut coverages = BTreeMap::<EngineKey, Coverage>::new();
        for (id, link, _) in links.clone() {
            for key in [id.prefill, id.decode] {
                let coverage = coverages.entry(key).or_default();
                coverage.reach = coverage.reach.max(link.proof.longest());
                for (oldest, is_long) in coverage.oldest.iter_mut().zip([false, true]) {
                    let last = link.proof.last_checked(is_long);
                    if may_repeat(link, pace, is_long, now) {
                        *oldest = Some(oldest.map_or(last, |oldest| oldest.min(last)));
                    }
                }
            }
        }
        let mut due = Vec::new();
        for (id, link, engines) in links {
            let mut lengths =
                in_use.get(engines[1].instance.base_model()).copied().unwrap_or_default();
            let mut awaited_tokens = 0;
            for awaited in awaited.iter().filter(|awaited| awaited.is_for(id)) {
                awaited.lengths.iter().for_each(|tokens| lengths.add(*tokens));
                let longest = awaited.lengths.iter().copied().max().unwrap_or(0);
                // One link is enough for the longest.
                let is_under_way = self
                    .running
                    .iter()
                    .any(|(x, check)| awaited.is_for(*x) && check.depth.tokens() >= longest);
                awaited_tokens = awaited_tokens.max(if is_under_way { 0 } else { longest });
            }
            let coverages = [id.prefill, id.decode].map(|key| &coverages[&key]);
            let prospect = Prospect { id, link, engines, coverages, usual: lengths.second(), now };
            let depth = if pace == Pace::Never { Depth::Completes } else { Depth::Short };
            let mut wanted = Vec::from_iter(
                book.lives().has_new_rank(id).then(|| prospect.check(Purpose::NewRank, depth)),
            );
            if pace != Pace::Never {
                wanted.extend(prospect.extension(awaited_tokens));
                wanted.extend(
                    [false, true].into_iter().filter_map(|x| self.repeat(&prospect, pace, x)),
                );
            }
            due.extend(wanted.into_iter().filter(|x| link.proof.may_be_checked(x.depth, now)));
        }
        if let Pace::Every(interval) = pace {
            self.next_repeat.iter_mut().for_each(|next| *next = next.or(Some(now + interval)));
        }
        due
    }

    fn repeat(&self, prospect: &Prospect, pace: Pace, is_long: bool) -> Option<DueCheck> {
        let Prospect { link, engines, coverages, usual, now, .. } = *prospect;
        let kind = usize::from(is_long);
        let (is_due, tokens) = match pace {
            // One at a time, or repeats that overlap could keep two engines from ever meeting.
            Pace::Every(_) => {
                let is_due = self.next_repeat[kind].is_some_and(|next| next <= now);
                (is_due && self.running.is_empty(), LONG_PROMPT_TOKENS)
            }
            // Or two engines that rest in step would only ever be checked with each other.
            _ => {
                let is_next = coverages[0].oldest[kind] == Some(link.proof.last_checked(is_long));
                (is_next && engines.iter().all(|x| x.budget.allows_repeat(is_long, now)), 0)
            }
        };
        let doubted = link.proof.doubt().map_or(0, |doubt| doubt.tokens);
        let depth = Depth::covering(if is_long { tokens.max(usual).max(doubted) } else { 0 });
        let is_wanted = is_due && is_long == (depth != Depth::Short) && !prospect.leaks();
        (is_wanted && may_repeat(link, pace, is_long, now))
            .then(|| prospect.check(Purpose::Repeat, depth))
    }
}

/// A link that could be checked.
struct Prospect<'a> {
    id: PairId,
    link: &'a Link,
    engines: [&'a KnownEngine; 2],
    coverages: [&'a Coverage; 2],
    /// The length that its model's prompts have lately reached.
    usual: u64,
    now: Instant,
}

impl Prospect<'_> {
    fn check(&self, purpose: Purpose, depth: Depth) -> DueCheck {
        let proof = &self.link.proof;
        let progress = if purpose == Purpose::Needed { proof.longest() } else { 0 };
        let turn = (Reverse(progress), proof.last_checked(matches!(depth, Depth::Long(_))));
        DueCheck { id: self.id, purpose, depth, turn }
    }

    /// Its prefill keeps the blocks of every transfer for good, so it gets only needed checks.
    fn leaks(&self) -> bool {
        let prefill = &self.engines[0].instance;
        prefill.registration.mode == Mode::Read && prefill.capabilities.read_never_frees
    }

    /// The check that lets it take longer prompts. A request waits for one of `awaited` tokens.
    fn extension(&self, awaited: u64) -> Option<DueCheck> {
        let proof = &self.link.proof;
        let longest = proof.longest();
        // Estimates of a prompt's length are loose, and conversations grow.
        let wanted = self.usual.saturating_add(self.usual / 8).max(1);
        let is_idle = self.engines.iter().all(|engine| engine.budget.is_idle(self.now));
        let looks_ahead = is_idle && !self.leaks() && !proof.has_missed(LONG_PROMPT_TOKENS);
        let ahead = if looks_ahead { LONG_PROMPT_TOKENS } else { 0 };
        let is_needed = longest < awaited || self.coverages.iter().any(|x| x.reach < wanted);
        let is_affordable = self.engines.iter().all(|engine| engine.budget.allows_first(self.now));
        let purpose = match is_needed {
            true => Purpose::Needed,
            false if longest < wanted.max(ahead) && is_affordable => Purpose::Extra,
            false => return None,
        };
        // Or prompts that grow would have every link checked again and again.
        let grown =
            (awaited.max(self.usual).saturating_mul(3) / 2).max(2 * SHORT_PROMPT_TOKENS).max(ahead);
        let least = if longest < awaited { awaited } else { wanted };
        let tokens = if proof.has_missed(grown) { least } else { grown };
        // A model that is lost in a long prompt shows corruption less clearly, so short goes first.
        Some(self.check(purpose, Depth::covering(if longest == 0 { 0 } else { tokens })))
    }
}
