//! Keeps each pair's trouble, and counts what clients' requests show of it.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use super::checks::Depth;
use super::lives::Engine;
use super::memory::Memory;
use super::pace::Pace;
use super::proof::Proof;
use super::trouble::{BrokenPair, Cause, DoubtedPair, PairId, State, Trouble};
use crate::fleet::{EngineKey, Instance, transfer_mismatch};
use crate::schedule::{Demand, RankRef};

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
    /// When its decode was last sent a hand-off, and when a client's request was last placed on it.
    pub last_handoff: Option<Instant>,
    pub last_used: Option<Instant>,
    /// Its short checks so far. They take its ranks in turn.
    pub turns: u32,
    pub proof: Proof,
}

/// A check that is under way.
#[derive(Debug)]
pub(super) struct Running {
    /// Those that its engines had when it began.
    pub lives: [u64; 2],
    pub depth: Depth,
    pub is_repeat: bool,
}

/// What a request needs of a pair.
#[derive(Debug, Clone, Copy)]
pub struct Need {
    /// The length of its prompt. 0 asks only that the link has passed a check.
    pub tokens: u64,
    pub is_retry: bool,
    /// With a time, a pair will do that lacks only a check which can run then.
    pub may_wait: Option<Instant>,
}

impl Need {
    pub const ANY: Self = Self { tokens: 0, is_retry: false, may_wait: None };

    pub fn of(demand: &Demand) -> Self {
        Self { tokens: demand.prompt.tokens, is_retry: demand.retry, may_wait: None }
    }
}

#[derive(Debug)]
pub struct PairBook {
    pub(super) pace: Pace,
    pub(super) engines: BTreeMap<EngineKey, Engine>,
    pub(super) lives: u64,
    pub(super) links: BTreeMap<PairId, Link>,
    /// Empty in a sound fleet, which keeps pairs out of the cost of a placement.
    pub(super) troubles: BTreeMap<PairId, Trouble>,
    /// Every link may be given a prompt of this length, on all its ranks. It is never too high.
    pub(super) open_to: u64,
    pub(super) running: BTreeMap<PairId, Running>,
    /// Sound pairs that share a rank or a link with one that gave wrong text.
    pub(super) urgent: BTreeMap<PairId, Depth>,
    pub(super) next_survey: Option<Instant>,
    /// Under `Pace::Every`, when a short check is next repeated, and a long one.
    pub(super) next_repeat: [Option<Instant>; 2],
    /// The pairs that were out when siblings were last told, with the lengths that they failed.
    pub(super) told: BTreeMap<PairId, (Cause, u64)>,
    /// The check that brought back each pair that had given wrong text. A sibling that missed that
    /// may never check the pair itself.
    pub(super) cured: BTreeMap<PairId, (Instant, u64)>,
    pub(super) memory: Memory,
    /// Counts the changes that should be saved soon.
    pub(super) revision: u64,
    rng: fastrand::Rng,
}

impl PairBook {
    pub fn new(pace: Pace, seed: u64) -> Self {
        Self {
            pace,
            engines: BTreeMap::new(),
            lives: 0,
            links: BTreeMap::new(),
            troubles: BTreeMap::new(),
            open_to: u64::MAX,
            running: BTreeMap::new(),
            urgent: BTreeMap::new(),
            next_survey: None,
            next_repeat: [None; 2],
            told: BTreeMap::new(),
            cured: BTreeMap::new(),
            memory: Memory::default(),
            revision: 0,
            rng: fastrand::Rng::with_seed(seed),
        }
    }

    /// Whether any pair has a penalty.
    pub fn has_trouble(&self, is_retry: bool) -> bool {
        self.troubles.values().any(|trouble| is_retry || !matches!(trouble.state, State::Failed(_)))
    }

    /// Whether some pairs suit a request better than others.
    pub fn tells_apart(&self, need: Need) -> bool {
        need.tokens.max(1) > self.open_to || self.has_trouble(need.is_retry)
    }

    pub(super) fn troubles_of_link(&self, id: PairId) -> impl Iterator<Item = (&PairId, &Trouble)> {
        self.troubles.range(id.link()..).take_while(move |(other, _)| other.link() == id.link())
    }

    /// Either rank of a pair that gave wrong text may be the cause, so that counts for both.
    fn states(&self, prefill: &RankRef, decode: &RankRef) -> impl Iterator<Item = State> {
        let (prefill_rank, decode_rank) = (prefill.rank, decode.rank);
        let applies = move |(id, trouble): &(&PairId, &Trouble)| match id.ranks {
            Some(ranks) if trouble.cause() == Some(Cause::WrongText) => {
                ranks.0 == prefill_rank || ranks.1 == decode_rank
            }
            ranks => ranks.is_none_or(|ranks| ranks == (prefill_rank, decode_rank)),
        };
        self.troubles_of_link(PairId::of(prefill, decode)).filter(applies).map(|(_, x)| x.state)
    }

    pub(super) fn longest_prompt_of(&self, link: &Link) -> u64 {
        if self.pace == Pace::Never { u64::MAX } else { link.proof.longest() }
    }

    /// The longest prompt that the checks of a link cover.
    pub fn longest_prompt(&self, prefill: &Instance, decode: &Instance) -> u64 {
        let link = self.links.get(&PairId::between(prefill, decode));
        self.longest_prompt_of(link.unwrap_or(&Link::default()))
    }

    /// Whether the checks of a link are enough for a request. Its ranks have their own say.
    pub fn covers(&self, prefill: &Instance, decode: &Instance, need: Need) -> bool {
        let longest = self.longest_prompt(prefill, decode);
        // An engine should refuse such a prompt at once. If it does not, the request is retried.
        let overflows = || decode.context_length().is_some_and(|context| need.tokens > context);
        let can_be_checked = |now| {
            let link = self.links.get(&PairId::between(prefill, decode));
            link.is_some_and(|link| link.proof.may_be_checked(Depth::covering(need.tokens), now))
        };
        longest >= need.tokens.max(1)
            || (longest > 0 && !need.is_retry && overflows())
            || need.may_wait.is_some_and(can_be_checked)
    }

    /// It has yet to be in a check that passes.
    pub(super) fn is_new(&self, rank: &RankRef) -> bool {
        self.engines.get(&rank.instance.key).is_some_and(|x| x.new_ranks.contains(&rank.rank))
    }

    /// `None` if the pair may not be used. Pairs with a higher penalty are used only when there are
    /// no others.
    pub fn penalty(&self, prefill: &RankRef, decode: &RankRef, need: Need) -> Option<usize> {
        if need.tokens.max(1) > self.open_to {
            let minds_ranks = need.tokens > 0 && need.may_wait.is_none();
            let has_new_rank = minds_ranks && (self.is_new(prefill) || self.is_new(decode));
            (!has_new_rank && self.covers(&prefill.instance, &decode.instance, need))
                .then_some(())?;
        }
        let penalty = |state| match state {
            State::Failed(_) => Some(usize::from(need.is_retry)),
            State::Suspect => Some(1),
            State::Out(_) => None,
        };
        self.states(prefill, decode).map(penalty).sum()
    }

    /// Why it is known not to work.
    pub fn fault(&self, prefill: &RankRef, decode: &RankRef) -> Option<Cause> {
        self.states(prefill, decode).filter_map(State::cause).max()
    }

    /// A client's request has been placed on these ranks, by any replica.
    pub fn record_use(
        &mut self,
        [prefill, decode]: [Option<&RankRef>; 2],
        tokens: u64,
        now: Instant,
    ) {
        if self.pace == Pace::Never {
            return;
        }
        for (rank, is_decode) in [(prefill, false), (decode, true)] {
            let Some(engine) = rank.and_then(|x| self.engines.get_mut(&x.instance.key)) else {
                continue;
            };
            engine.budget.record_use(now);
            if is_decode && engine.instance.context_length().is_none_or(|most| tokens <= most) {
                engine.lengths.record(tokens, now);
            }
        }
        let id = prefill.zip(decode).map(|(prefill, decode)| PairId::of(prefill, decode).link());
        if let Some(link) = id.and_then(|id| self.links.get_mut(&id)) {
            link.last_used = Some(now);
        }
        // Other links may now need a longer check.
        self.next_survey.take_if(|_| tokens > self.open_to);
    }

    /// Names the prefix cache that a decode's legs must use, if its own may hold wrong KV.
    pub fn cache_of(&self, decode: &Instance) -> Option<u64> {
        self.engines.get(&decode.key)?.fresh_cache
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
    pub fn record_meeting(&mut self, prefill: &RankRef, decode: &RankRef, now: Instant) {
        let id = PairId::of(prefill, decode);
        self.meet(id);
        self.links.entry(id.link()).or_default().last_handoff = Some(now);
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
        self.meet(id);
        self.forget_victim(id.prefill);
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
            if !matches!(trouble.state, State::Failed(_)) {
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
        let is_news = earlier.and_then(|x| x.cause()) != Some(cause);
        if let Some(pair) = self.describe(id, cause).filter(|_| is_news) {
            tracing::warn!("{pair}");
        }
        // Its clients' prompts are cached there with wrong KV, for sound pairs to find.
        let has_served = self.links.get(&id.link()).is_some_and(|x| self.longest_prompt_of(x) > 0);
        if let Some(decode) = self.engines.get_mut(&id.decode)
            && cause == Cause::WrongText
            && is_news
            && has_served
        {
            decode.fresh_cache = Some(self.rng.u64(..));
        }
        self.next_survey = None;
        self.revision += 1;
    }

    pub(super) fn clear(&mut self, id: PairId) {
        let cause = self.troubles.remove(&id).and_then(|trouble| trouble.cause());
        if let Some(pair) = cause.and_then(|cause| self.describe(id, cause)) {
            let names = [pair.prefill.name(), pair.decode.name()];
            tracing::info!("prefill {} and decode {} are a pair again", names[0], names[1]);
            self.links_have_changed();
        }
    }

    /// Until the next survey, each request looks at the proof of each link.
    pub(super) fn links_have_changed(&mut self) {
        let has_new_ranks = || self.engines.values().any(|engine| !engine.new_ranks.is_empty());
        if self.pace != Pace::Never || has_new_ranks() {
            self.open_to = 0;
        }
        self.next_survey = None;
        self.revision += 1;
    }

    pub(super) fn doubted_pair(&self, id: PairId) -> Option<DoubtedPair> {
        let verdict = self.links.get(&id)?.proof.doubt().filter(|_| self.pace != Pace::Never)?;
        let BrokenPair { prefill, decode, .. } = self.describe(id, Cause::Unproven)?;
        self.cause(id).is_none().then_some(DoubtedPair { prefill, decode, verdict })
    }

    /// The links that serve though their checks could not judge them.
    pub fn doubted(&self) -> impl Iterator<Item = DoubtedPair> {
        self.links.keys().filter_map(|id| self.doubted_pair(*id))
    }

    fn describe(&self, id: PairId, cause: Cause) -> Option<BrokenPair> {
        let present = |key| self.engines.get(&key).filter(|engine| engine.is_member);
        let prefill = present(id.prefill)?.instance.clone();
        let decode = present(id.decode)?.instance.clone();
        let is_restored = self.troubles.get(&id).is_some_and(|trouble| trouble.is_restored);
        Some(BrokenPair { prefill, decode, ranks: id.ranks, cause, is_restored })
    }

    /// A link that is out stands for its pairs, unless they are out for a worse cause.
    pub fn broken(&self) -> impl Iterator<Item = BrokenPair> {
        let out = self.troubles.iter().filter_map(|(id, trouble)| {
            let cause = trouble.cause()?;
            let link = id.ranks.and(self.troubles.get(&id.link())).and_then(Trouble::cause);
            self.describe(*id, cause).filter(|_| link < Some(cause))
        });
        let unproven = self.links.iter().filter(|(id, link)| {
            self.longest_prompt_of(link) == 0
                && self.troubles_of_link(**id).all(|(_, trouble)| trouble.cause().is_none())
        });
        let unproven = unproven.filter_map(|(id, _)| self.describe(*id, Cause::Unproven));
        out.chain(unproven.filter(|x| transfer_mismatch(&x.prefill, &x.decode).is_none()))
    }
}
