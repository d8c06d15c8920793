//! Chooses the next pair to check, and with how long a prompt.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet};
use std::time::{Duration, Instant};

use super::PairBook;
use super::book::{Link, Running};
use super::checks::{Check, Depth, LONG_PROMPT_TOKENS, SHORT_PROMPT_TOKENS};
use super::lengths::Longest;
use super::lives::Engine;
use super::pace::Pace;
use super::trouble::{Cause, PairId, State};
use crate::fleet::{EngineKey, transfer_mismatch, usable_prefill_ranks};
use crate::moriio::Mode;
use crate::schedule::RankRef;

const MOST_AT_ONCE: usize = 16;
/// Going through every link costs a large fleet milliseconds. A change has it done at once.
const SURVEY_EVERY: Duration = Duration::from_secs(1);

/// Queued requests for which no link has been checked, and the engines that could serve them.
#[derive(Debug, Default)]
pub struct Awaited {
    lengths: Longest,
    engines: BTreeSet<EngineKey>,
}

impl Awaited {
    pub fn new(
        lengths: impl Iterator<Item = u64>,
        engines: impl Iterator<Item = EngineKey>,
    ) -> Self {
        let mut awaited = Self { engines: engines.collect(), ..Self::default() };
        lengths.for_each(|tokens| awaited.lengths.add(tokens));
        awaited
    }

    fn is_for(&self, id: PairId) -> bool {
        self.engines.contains(&id.prefill) && self.engines.contains(&id.decode)
    }
}

/// Why a link with no trouble is checked. The first is the most pressing.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Purpose {
    NewRank,
    /// A request waits for it, or one of its engines has no link for the prompts in use.
    Needed,
    /// It gives requests one more way.
    Extra,
    Repeat,
}

struct Candidate {
    id: PairId,
    purpose: Purpose,
    depth: Depth,
    /// Among those of one purpose, the link that is furthest on, and then that which waited longest.
    turn: (Reverse<u64>, Option<Instant>),
}

/// What the choice goes by, for one engine.
#[derive(Default)]
struct Standing {
    /// The longest prompt that any of its links may be given.
    reach: u64,
    /// When its link that has gone longest without a short check, and a long one, last had one.
    oldest: [Option<Option<Instant>>; 2],
}

/// Estimates of a prompt's length are loose, and conversations grow.
fn with_headroom(tokens: u64) -> u64 {
    tokens.saturating_add(tokens / 8)
}

/// Or prompts that grow would have every link checked again and again.
fn with_room_to_grow(tokens: u64) -> u64 {
    tokens.saturating_add(tokens / 2).max(2 * SHORT_PROMPT_TOKENS)
}

impl PairBook {
    /// A drained engine is left alone, as its operator is waiting for it to be idle.
    fn serving(&self, id: PairId) -> Option<[&Engine; 2]> {
        let present = |key| self.engines.get(&key).filter(|x| x.is_up && !x.is_drained);
        let [prefill, decode] = [present(id.prefill)?, present(id.decode)?];
        transfer_mismatch(&prefill.instance, &decode.instance)
            .is_none()
            .then_some([prefill, decode])
    }

    /// Each pair of a link's ranks, from the one whose turn it is. Each rank comes up soon.
    pub(super) fn pairs_of(&self, id: PairId) -> impl Iterator<Item = [RankRef; 2]> {
        let first = self.links.get(&id.link()).map_or(0, |link| link.turns);
        self.serving(id).into_iter().flat_map(move |[prefill, decode]| {
            let prefills = usable_prefill_ranks(&prefill.instance, &decode.instance).max(1);
            let decodes = decode.instance.ranks.max(1);
            let in_turn = move |step: u32| {
                let turn = first.wrapping_add(step);
                (turn % prefills, (turn % prefills + turn / prefills) % decodes)
            };
            let pairs = if id.ranks.is_some() { 1 } else { prefills * decodes };
            let ranks = (0..pairs).map(move |step| id.ranks.unwrap_or(in_turn(step)));
            ranks.filter(move |ranks| ranks.0 < prefills && ranks.1 < decodes).map(|ranks| {
                [
                    RankRef { instance: prefill.instance.clone(), rank: ranks.0 },
                    RankRef { instance: decode.instance.clone(), rank: ranks.1 },
                ]
            })
        })
    }

    /// As strong as the check that it failed.
    fn depth_for_trouble(&self, id: PairId, decode: &RankRef) -> Depth {
        let hides_failure = decode.instance.may_cache_wrong_kv();
        let trouble = self.troubles.get(&id);
        let is_out = trouble.is_some_and(|trouble| matches!(trouble.state, State::Out(_)));
        match trouble.map_or(0, |trouble| trouble.tokens) {
            0 if self.pace == Pace::Never && !(is_out && hides_failure) => Depth::Completes,
            tokens => Depth::covering(tokens),
        }
    }

    /// `is_hung` ranks are not checked in pairs, and checks that wait on them hold up no others.
    pub fn take_check(
        &mut self,
        awaited: &[Awaited],
        is_hung: impl Fn(&RankRef) -> bool,
        now: Instant,
    ) -> Option<Check> {
        let works = |ranks: &[RankRef; 2]| !ranks.iter().any(&is_hung);
        let advancing = self.running.keys().filter(|id| self.pairs_of(**id).any(|x| works(&x)));
        let advancing: Vec<_> = advancing.copied().collect();
        if advancing.len() >= MOST_AT_ONCE {
            return None;
        }
        // An engine is in the checks of one link at a time, so a fault of its own harms one other.
        let is_open = |id: PairId| {
            let shares_engine = |x: &&PairId| x.has(id.prefill) || x.has(id.decode);
            advancing.iter().filter(shares_engine).all(|other| other.link() == id.link())
        };
        let (ranks, depth, purpose) = match self.next_troubled(is_open, works, now) {
            Some((ranks, depth)) => (ranks, depth, Purpose::Needed),
            None if awaited.is_empty() && self.next_survey > Some(now) => return None,
            None => {
                let mut candidates = self.survey(awaited, works, now);
                candidates.retain(|candidate| is_open(candidate.id));
                candidates.sort_by_key(|candidate| (candidate.purpose, candidate.turn));
                let mut runnable = candidates
                    .iter()
                    .filter_map(|x| Some((self.ranks_for(x, works)?, x.depth, x.purpose)));
                let next = runnable.next();
                self.next_survey = next.is_none().then_some(now + SURVEY_EVERY);
                next?
            }
        };
        let [prefill, decode] = ranks;
        let id = PairId::of(&prefill, &decode);
        let is_repeat = purpose == Purpose::Repeat;
        if let (Pace::Every(interval), true) = (self.pace, is_repeat) {
            self.next_repeat[usize::from(depth != Depth::Short)] = Some(now + interval);
        }
        let link = self.links.entry(id.link()).or_default();
        link.turns = link.turns.wrapping_add(u32::from(depth.tokens() <= SHORT_PROMPT_TOKENS));
        self.urgent.remove(&id);
        self.running.insert(id, Running { lives: self.lives_of(id)?, depth, is_repeat });
        let is_retrial = self.fault(&prefill, &decode) == Some(Cause::WrongText);
        Some(Check::Pair { prefill, decode, depth, is_retrial })
    }

    fn is_running(&self, id: PairId) -> bool {
        self.running.keys().any(|running| running.link() == id.link())
    }

    /// A pair that is suspect or out, or that shares a rank with one that gave wrong text.
    fn next_troubled(
        &self,
        is_open: impl Fn(PairId) -> bool,
        works: impl Fn(&[RankRef; 2]) -> bool,
        now: Instant,
    ) -> Option<([RankRef; 2], Depth)> {
        let runnable = |id: PairId| {
            let waits_for_link = id.ranks.is_some() && self.cause(id.link()) > self.cause(id);
            let is_free = !waits_for_link && is_open(id) && !self.is_running(id);
            is_free.then(|| self.pairs_of(id).find(&works))?
        };
        // Pairs that still serve go first, or those that are out could keep them waiting for good.
        let urgent = || self.urgent.iter().find_map(|(id, depth)| Some((runnable(*id)?, *depth)));
        let due = self.troubles.iter().filter(|(_, x)| x.due.is_some_and(|due| due <= now));
        let mut due: Vec<_> = due.map(|(id, trouble)| (trouble.due, *id)).collect();
        due.sort_unstable();
        urgent().or_else(|| {
            let (id, ranks) = due.iter().find_map(|(_, id)| Some((*id, runnable(*id)?)))?;
            let depth = self.depth_for_trouble(id, &ranks[1]);
            Some((ranks, depth))
        })
    }

    fn sound_pairs(
        &self,
        id: PairId,
        works: impl Fn(&[RankRef; 2]) -> bool,
    ) -> impl Iterator<Item = [RankRef; 2]> {
        self.pairs_of(id).filter(move |x| self.fault(&x[0], &x[1]).is_none() && works(x))
    }

    fn ranks_for(
        &self,
        Candidate { id, purpose, .. }: &Candidate,
        works: impl Fn(&[RankRef; 2]) -> bool,
    ) -> Option<[RankRef; 2]> {
        let sound = self.sound_pairs(*id, works);
        if *purpose != Purpose::NewRank {
            return sound.take(usize::from(!self.is_running(*id))).next();
        }
        // The ranks of an instance step together, so their checks cost least all at once.
        let running = self.running.keys().filter(|running| running.link() == *id);
        let running: Vec<_> = running.filter_map(|running| running.ranks).collect();
        let new_ranks = |[prefill, decode]: &[RankRef; 2]| {
            let at_prefill = self.is_new(prefill) && running.iter().all(|x| x.0 != prefill.rank);
            let at_decode = self.is_new(decode) && running.iter().all(|x| x.1 != decode.rank);
            usize::from(at_prefill) + usize::from(at_decode)
        };
        sound.filter(|ranks| new_ranks(ranks) > 0).min_by_key(|ranks| Reverse(new_ranks(ranks)))
    }

    /// The checks that links with no trouble could have now. It also updates `open_to`.
    fn survey(
        &mut self,
        awaited: &[Awaited],
        works: impl Fn(&[RankRef; 2]) -> bool,
        now: Instant,
    ) -> Vec<Candidate> {
        let links = self.links.iter().filter(|(id, _)| self.cause(**id).is_none());
        let mut links: Vec<_> =
            links.filter_map(|(id, x)| Some((*id, x, self.serving(*id)?))).collect();
        let open_to =
            links.iter().map(
                |(_, link, engines)| {
                    if has_new_rank(*engines) { 0 } else { self.longest_prompt_of(link) }
                },
            );
        let open_to = open_to.min().unwrap_or(u64::MAX);
        // A link that cannot be checked must not keep its turn, nor stand in for one that can.
        links.retain(|(id, ..)| self.sound_pairs(*id, &works).next().is_some());

        let mut in_use = BTreeMap::<&str, Longest>::new();
        for engine in self.engines.values() {
            let lengths = in_use.entry(engine.instance.base_model()).or_default();
            lengths.merge(engine.lengths.longest(now));
        }
        let mut standings = BTreeMap::<EngineKey, Standing>::new();
        for (id, link, _) in &links {
            let longest = self.longest_prompt_of(link);
            for key in [id.prefill, id.decode] {
                let standing = standings.entry(key).or_default();
                standing.reach = standing.reach.max(longest);
                for (oldest, is_long) in standing.oldest.iter_mut().zip([false, true]) {
                    let last = link.proof.last_checked(is_long);
                    if self.may_repeat(link, is_long, now) {
                        *oldest = Some(oldest.map_or(last, |oldest| oldest.min(last)));
                    }
                }
            }
        }

        let mut candidates = Vec::new();
        for (id, link, engines) in links {
            let mut lengths =
                in_use.get(engines[1].instance.base_model()).copied().unwrap_or_default();
            let mut awaited_tokens = 0;
            for awaited in awaited.iter().filter(|awaited| awaited.is_for(id)) {
                lengths.merge(awaited.lengths);
                // One link is enough for the longest.
                let is_under_way = self.running.iter().any(|(other, running)| {
                    awaited.is_for(*other) && running.depth.tokens() >= awaited.lengths.first()
                });
                awaited_tokens =
                    awaited_tokens.max(if is_under_way { 0 } else { awaited.lengths.first() });
            }
            let standings = [id.prefill, id.decode].map(|key| &standings[&key]);
            let prospect = Prospect { id, link, engines, standings, usual: lengths.second(), now };
            let mut wanted = Vec::from_iter(self.new_rank(&prospect));
            if self.pace != Pace::Never {
                wanted.extend(prospect.extension(awaited_tokens));
                wanted.extend([false, true].into_iter().filter_map(|x| self.repeat(&prospect, x)));
            }
            candidates
                .extend(wanted.into_iter().filter(|x| link.proof.may_be_checked(x.depth, now)));
        }
        self.open_to = open_to;
        if let Pace::Every(interval) = self.pace {
            self.next_repeat.iter_mut().for_each(|next| *next = next.or(Some(now + interval)));
        }
        candidates
    }

    fn new_rank(&self, prospect: &Prospect) -> Option<Candidate> {
        let depth = if self.pace == Pace::Never { Depth::Completes } else { Depth::Short };
        has_new_rank(prospect.engines).then(|| prospect.candidate(Purpose::NewRank, depth))
    }

    /// A long check evicts as much cache as it has tokens, so a link must have been used since.
    fn may_repeat(&self, link: &Link, is_long: bool, now: Instant) -> bool {
        let was_used =
            || self.pace != Pace::ByCost || link.last_used > link.proof.last_checked(true);
        link.proof.may_be_checked(Depth::covering(if is_long { u64::MAX } else { 0 }), now)
            && match is_long {
                true => link.proof.longest() > SHORT_PROMPT_TOKENS && was_used(),
                false => link.proof.longest() > 0,
            }
    }

    fn repeat(&self, prospect: &Prospect, is_long: bool) -> Option<Candidate> {
        let Prospect { link, engines, standings, usual, now, .. } = *prospect;
        let kind = usize::from(is_long);
        let (is_due, tokens) = match self.pace {
            // One at a time, or repeats that overlap could keep two engines from ever meeting.
            Pace::Every(_) => {
                let is_due = self.next_repeat[kind].is_some_and(|next| next <= now);
                (is_due && self.running.is_empty(), LONG_PROMPT_TOKENS)
            }
            // Or two engines that rest in step would only ever be checked with each other.
            _ => {
                let is_next = standings[0].oldest[kind] == Some(link.proof.last_checked(is_long));
                (is_next && engines.iter().all(|x| x.budget.allows_repeat(is_long, now)), 0)
            }
        };
        let doubted = link.proof.doubt().map_or(0, |doubt| doubt.tokens);
        let depth = Depth::covering(if is_long { tokens.max(usual).max(doubted) } else { 0 });
        let is_wanted = is_due && is_long == (depth != Depth::Short) && !prospect.leaks();
        (is_wanted && self.may_repeat(link, is_long, now))
            .then(|| prospect.candidate(Purpose::Repeat, depth))
    }

    pub(super) fn cause(&self, id: PairId) -> Option<Cause> {
        self.troubles.get(&id).and_then(|trouble| trouble.cause())
    }
}

fn has_new_rank([prefill, decode]: [&Engine; 2]) -> bool {
    let usable = usable_prefill_ranks(&prefill.instance, &decode.instance);
    prefill.new_ranks.first().is_some_and(|rank| *rank < usable) || !decode.new_ranks.is_empty()
}

/// A link that could be checked.
struct Prospect<'a> {
    id: PairId,
    link: &'a Link,
    engines: [&'a Engine; 2],
    standings: [&'a Standing; 2],
    /// The length that its model's prompts have lately reached.
    usual: u64,
    now: Instant,
}

impl Prospect<'_> {
    fn candidate(&self, purpose: Purpose, depth: Depth) -> Candidate {
        let proof = &self.link.proof;
        let progress = if purpose == Purpose::Needed { proof.longest() } else { 0 };
        let turn = (Reverse(progress), proof.last_checked(matches!(depth, Depth::Long(_))));
        Candidate { id: self.id, purpose, depth, turn }
    }

    /// Its prefill keeps the blocks of every transfer for good, so it gets only needed checks.
    fn leaks(&self) -> bool {
        let prefill = &self.engines[0].instance;
        prefill.registration.mode == Mode::Read && prefill.capabilities.read_never_frees
    }

    /// The check that lets it take longer prompts. A request waits for one of `awaited` tokens.
    fn extension(&self, awaited: u64) -> Option<Candidate> {
        let proof = &self.link.proof;
        let longest = proof.longest();
        let wanted = with_headroom(self.usual).max(1);
        let is_idle = self.engines.iter().all(|engine| engine.budget.is_idle(self.now));
        let looks_ahead = is_idle && !self.leaks() && !proof.has_missed(LONG_PROMPT_TOKENS);
        let ahead = if looks_ahead { LONG_PROMPT_TOKENS } else { 0 };
        let is_needed = longest < awaited || self.standings.iter().any(|x| x.reach < wanted);
        let is_affordable = self.engines.iter().all(|engine| engine.budget.allows_first(self.now));
        let purpose = match is_needed {
            true => Purpose::Needed,
            false if longest < wanted.max(ahead) && is_affordable => Purpose::Extra,
            false => return None,
        };
        let grown = with_room_to_grow(awaited.max(self.usual)).max(ahead);
        let least = if longest < awaited { awaited } else { wanted };
        let tokens = if proof.has_missed(grown) { least } else { grown };
        // A model that is lost in a long prompt shows corruption less clearly, so short goes first.
        Some(self.candidate(purpose, Depth::covering(if longest == 0 { 0 } else { tokens })))
    }
}
