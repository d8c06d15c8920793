//! Keeps what is wrong with each pair, and what each link has passed.

mod sharing;

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use super::fault::{BrokenPair, Cause, DoubtedPair, FaultState, PairFault, PairId};
use super::lives::{LifeChange, Lives};
use super::memory::{FailedPair, SavedPairs};
use super::pace::Pace;
use super::proof::{COSTS_TO_WAIT, Proof, backoff};
use crate::fleet::{EngineKey, Instance, InstanceId, Member, RankRef, transfer_mismatch};
use crate::health::check::{Depth, Finding, SHORT_PROMPT_TOKENS, Verdict};
use crate::moriio::Mode;

const FAILURES_TO_SUSPECT: u32 = 3;
const FAILURES_COUNT_FOR: Duration = Duration::from_secs(60);
/// Past this many faults, replicas add none. It also bounds a recap's handshakes and cures.
const MOST_PAIRS: usize = 4096;
/// A read that is stuck kills its decode after 30 s, and the death is found soon after.
const READ_TO_DEATH: Duration = Duration::from_secs(45);
const MOST_URGENT: usize = 256;
/// A WRITE decode that cannot be told of a lost push keeps the blocks of each failed check.
const LONGER_IF_IT_LEAKS: u32 = 10;

#[derive(Debug, Default)]
pub struct Link {
    /// The failures since the last success, on any of its ranks.
    failures: u32,
    has_met: bool,
    /// The last tick at which one of its pairs was suspect or out.
    pub last_doubt: Option<Instant>,
    /// When KV last got across, in the present lives of both engines.
    pub last_success: Option<Instant>,
    /// When its decode was last sent a hand-off, and when a client's request was last placed on it.
    last_handoff: Option<Instant>,
    pub last_used: Option<Instant>,
    /// Its short checks so far. They take its ranks in turn.
    pub turns: u32,
    pub proof: Proof,
}

/// What a request needs of its ranks.
#[derive(Debug, Clone, Copy)]
pub struct Need<'a> {
    /// The length of its prompt. 0 asks only that the link has passed a check.
    pub tokens: u64,
    pub is_retry: bool,
    /// One entry for each time that an instance has failed it.
    pub avoid: &'a [InstanceId],
    /// A pair will do that lacks only a check which can run now.
    pub may_wait: bool,
    pub now: Instant,
}

impl Need<'_> {
    pub fn any(now: Instant) -> Self {
        Self { tokens: 0, is_retry: false, avoid: &[], may_wait: false, now }
    }
}

#[derive(Debug)]
pub struct PairBook {
    pace: Pace,
    lives: Lives,
    links: BTreeMap<PairId, Link>,
    /// Empty in a sound fleet, which keeps pairs out of the cost of a placement.
    faults: BTreeMap<PairId, PairFault>,
    /// Every link may be given a prompt of this length, on all its ranks. It is never too high.
    open_to: u64,
    /// Nothing has happened since the last survey that could call for another check.
    is_surveyed: bool,
    /// Sound pairs that share a rank or a link with one that gave wrong text.
    urgent: BTreeMap<PairId, Depth>,
    /// The pairs that were out when replicas were last told, with the lengths that they failed.
    told: BTreeMap<PairId, (Cause, u64)>,
    /// The check that brought back each pair that had given wrong text. A replica that missed that
    /// may never check the pair itself.
    cured: BTreeMap<PairId, (Instant, u64)>,
    revision: u64,
    rng: fastrand::Rng,
}

impl PairBook {
    pub fn new(pace: Pace, seed: u64) -> Self {
        Self {
            pace,
            lives: Lives::default(),
            links: BTreeMap::new(),
            faults: BTreeMap::new(),
            open_to: u64::MAX,
            is_surveyed: false,
            urgent: BTreeMap::new(),
            told: BTreeMap::new(),
            cured: BTreeMap::new(),
            revision: 0,
            rng: fastrand::Rng::with_seed(seed),
        }
    }

    pub(super) fn pace(&self) -> Pace {
        self.pace
    }

    pub fn lives(&self) -> &Lives {
        &self.lives
    }

    pub fn link(&self, id: PairId) -> Option<&Link> {
        self.links.get(&id.link())
    }

    pub(super) fn faults(&self) -> &BTreeMap<PairId, PairFault> {
        &self.faults
    }

    pub(super) fn urgent(&self) -> &BTreeMap<PairId, Depth> {
        &self.urgent
    }

    /// Whether any pair has a penalty.
    pub fn has_faults(&self, is_retry: bool) -> bool {
        self.faults.values().any(|x| is_retry || !matches!(x.state, FaultState::Failed(_)))
    }

    fn holds(&self, need: &Need) -> bool {
        need.is_retry && !need.may_wait && self.lives.holds_retries(need.now)
    }

    /// Whether some pairs suit a request better than others. If not, none need be asked about.
    pub fn tells_apart(&self, need: &Need) -> bool {
        need.tokens.max(1) > self.open_to || self.has_faults(need.is_retry) || self.holds(need)
    }

    /// A new rank has yet to be in a check that passes.
    pub(super) fn is_new(&self, rank: &RankRef) -> bool {
        self.lives.get(rank.instance.key).is_some_and(|x| x.new_ranks.contains(&rank.rank))
    }

    pub(in crate::health) fn judge_side(
        &self,
        rank: &RankRef,
        need: &Need,
    ) -> Result<usize, Cause> {
        let minds_ranks = need.tokens > self.open_to && !need.may_wait;
        if minds_ranks && self.is_new(rank) { Err(Cause::Unproven) } else { Ok(0) }
    }

    pub(in crate::health) fn judge_link(
        &self,
        prefill: &RankRef,
        decode: &RankRef,
        need: &Need,
    ) -> Result<usize, Cause> {
        let id = PairId::of(prefill, decode).link();
        self.cause(id).map_or(Ok(()), Err)?;
        let longest = self.longest_prompt(id);
        // An engine should refuse such a prompt at once. If it does not, the request is retried.
        let overflows = || decode.instance.context_length().is_some_and(|most| need.tokens > most);
        let can_be_checked =
            |link: &Link| link.proof.may_be_checked(Depth::covering(need.tokens), need.now);
        let is_covered = need.tokens.max(1) <= longest.max(self.open_to)
            || (longest > 0 && !need.is_retry && overflows())
            || (need.may_wait && self.link(id).is_some_and(can_be_checked));
        if is_covered && !self.holds(need) { Ok(0) } else { Err(Cause::Unproven) }
    }

    pub(in crate::health) fn judge_pair(
        &self,
        prefill: &RankRef,
        decode: &RankRef,
        need: &Need,
    ) -> Result<usize, Cause> {
        let penalty = |fault: &PairFault| match fault.state {
            FaultState::Failed(_) => Ok(usize::from(need.is_retry)),
            FaultState::Suspect => Ok(1),
            FaultState::Out(cause) => Err(cause),
        };
        self.faults_of(PairId::of(prefill, decode)).map(penalty).sum()
    }

    fn faults_of_link(&self, id: PairId) -> impl Iterator<Item = (&PairId, &PairFault)> {
        self.faults.range(id.link()..).take_while(move |(other, _)| other.link() == id.link())
    }

    /// Either rank of a pair that gave wrong text may be the cause, so that counts for both.
    fn faults_of(&self, pair: PairId) -> impl Iterator<Item = &PairFault> {
        let applies = move |(id, fault): &(&PairId, &PairFault)| match id.ranks.zip(pair.ranks) {
            Some((theirs, ours)) if fault.cause() == Some(Cause::WrongText) => {
                theirs.0 == ours.0 || theirs.1 == ours.1
            }
            both => both.is_none_or(|(theirs, ours)| theirs == ours),
        };
        self.faults_of_link(pair).filter(applies).map(|(_, fault)| fault)
    }

    /// Why it is known not to work.
    pub fn fault(&self, pair: PairId) -> Option<Cause> {
        self.faults_of(pair).filter_map(PairFault::cause).max()
    }

    /// The same, for what is held against this very pair or link.
    pub(super) fn cause(&self, id: PairId) -> Option<Cause> {
        self.faults.get(&id)?.cause()
    }

    /// The longest prompt that the checks of its link cover.
    pub fn longest_prompt(&self, id: PairId) -> u64 {
        if self.pace == Pace::Never {
            u64::MAX
        } else {
            self.link(id).map_or(0, |x| x.proof.longest())
        }
    }

    /// Each pair of a link's ranks, from the one whose turn it is.
    pub(super) fn pairs_of(&self, id: PairId) -> impl Iterator<Item = [RankRef; 2]> {
        self.lives.pairs_of(id, self.link(id).map_or(0, |link| link.turns))
    }

    /// A client's request has been placed on these ranks, by any replica.
    pub fn record_use(&mut self, ranks: [Option<&RankRef>; 2], tokens: u64, now: Instant) {
        ranks.iter().flatten().for_each(|rank| self.lives.record_use(&rank.instance, tokens, now));
        if let [Some(prefill), Some(decode)] = ranks
            && let Some(link) = self.links.get_mut(&PairId::of(prefill, decode).link())
        {
            link.last_used = Some(now);
        }
        // Other links may now need a longer check.
        self.is_surveyed &= tokens <= self.open_to;
    }

    /// Both have had a leg of one transfer, and so have shaken hands. `sent` is for this replica's
    /// own: another may already be using the next life of an engine that is still down here.
    pub fn record_meeting(&mut self, id: PairId, sent: Option<Instant>) {
        if sent.is_some() || self.lives.are_up(id) {
            let link = self.meet(id);
            link.last_handoff = link.last_handoff.max(sent);
        }
    }

    fn meet(&mut self, id: PairId) -> &mut Link {
        let link = self.links.entry(id.link()).or_default();
        if !std::mem::replace(&mut link.has_met, true) {
            self.lives.record_handshake(id, false);
        }
        link
    }

    /// A decode has given output from a prefill's KV.
    pub fn record_success(&mut self, id: PairId, now: Instant) {
        let link = self.meet(id);
        link.failures = 0;
        link.last_success = Some(now);
        self.lives.acquit(id.prefill, false);
        if self.faults.get(&id).is_some_and(|fault| fault.cause().is_none()) {
            self.faults.remove(&id);
            self.log(id, "is no longer in doubt: KV got across");
        }
    }

    /// A request failed in a way that either rank could have caused.
    pub fn record_failure(&mut self, id: PairId, now: Instant) {
        let link = self.links.entry(id.link()).or_default();
        link.failures = link.failures.saturating_add(1);
        let failed = |count| PairFault::new(FaultState::Failed(count), None, now);
        let fault = self.faults.entry(id).or_insert(failed(0));
        let FaultState::Failed(earlier) = fault.state else { return };
        *fault = failed(earlier + 1);
        // A dead link of many ranks would take long to fail thrice on any one pair of them.
        if link.failures.max(earlier + 1) >= FAILURES_TO_SUSPECT {
            self.suspect(id, "its transfers keep failing", now);
        }
    }

    pub fn suspect(&mut self, id: PairId, why: &str, now: Instant) {
        if self.faults_of(id).all(|fault| matches!(fault.state, FaultState::Failed(_))) {
            self.faults.insert(id, PairFault::new(FaultState::Suspect, Some(now), now));
            self.log(id, format_args!("is suspect: {why}"));
        }
    }

    fn log(&self, id: PairId, change: impl std::fmt::Display) {
        let Some(both) = self.lives.of_pair(id) else { return };
        let [prefill, decode] = both.map(|engine| engine.instance.name());
        tracing::debug!(ranks = ?id.ranks, "the pair of {prefill} and {decode} {change}");
    }

    pub fn tick(&mut self, now: Instant) {
        for (id, _) in self.faults.iter().filter(|(_, x)| !matches!(x.state, FaultState::Failed(_)))
        {
            self.links.entry(id.link()).or_default().last_doubt = Some(now);
        }
        // Or a suspect that no check can judge would be avoided for good.
        let is_old = |x: &PairFault| x.cause().is_none() && now >= x.since + FAILURES_COUNT_FOR;
        for (id, _) in self.faults.extract_if(.., |_, x| is_old(x)).collect::<Vec<_>>() {
            self.log(id, "is no longer in doubt: it has not failed again");
        }
    }

    fn put_out(
        &mut self,
        id: PairId,
        cause: Cause,
        due: Option<Instant>,
        now: Instant,
    ) -> &mut PairFault {
        let is_news = self.cause(id) != Some(cause);
        if let Some(pair) = self.describe(id, cause).filter(|_| is_news) {
            tracing::warn!("{pair}");
        }
        // Its clients' prompts are cached there with wrong KV, for sound pairs to find.
        if cause == Cause::WrongText
            && is_news
            && self.link(id).is_some()
            && self.longest_prompt(id) > 0
        {
            self.lives.replace_cache(id.decode, self.rng.u64(..));
        }
        self.is_surveyed = false;
        self.revision += 1;
        let fault = PairFault::new(FaultState::Out(cause), due, now);
        self.faults.entry(id).insert_entry(fault).into_mut()
    }

    fn clear(&mut self, id: PairId) {
        let cause = self.faults.remove(&id).and_then(|fault| fault.cause());
        if let Some(pair) = cause.and_then(|cause| self.describe(id, cause)) {
            let names = [pair.prefill.name(), pair.decode.name()];
            tracing::info!("prefill {} and decode {} are a pair again", names[0], names[1]);
            self.links_have_changed();
        }
    }

    /// Until the next survey, each request looks at the proof of each link.
    fn links_have_changed(&mut self) {
        if self.pace != Pace::Never || self.lives.all().any(|x| !x.new_ranks.is_empty()) {
            self.open_to = 0;
        }
        self.is_surveyed = false;
        self.revision += 1;
    }

    pub(super) fn is_surveyed(&self) -> bool {
        self.is_surveyed
    }

    /// The links that serve, or could once they have passed.
    pub(super) fn survey(&mut self) -> Vec<PairId> {
        let sound = self.links.keys().filter(|id| self.cause(**id).is_none());
        let links: Vec<_> = sound.copied().filter(|id| self.lives.serving(*id).is_some()).collect();
        let open_to =
            |id: &PairId| if self.lives.has_new_rank(*id) { 0 } else { self.longest_prompt(*id) };
        self.open_to = links.iter().map(open_to).min().unwrap_or(u64::MAX);
        self.is_surveyed = true;
        links
    }

    pub fn sync_member(&mut self, member: &Member, now: Instant) {
        let key = member.instance.key;
        let Some(change) = self.lives.sync(member, self.pace != Pace::Never, now) else { return };
        self.is_surveyed = false;
        match change {
            LifeChange::WentDown => return,
            LifeChange::Died => return self.suspect_prefills_of(key, now),
            LifeChange::Changed => {}
            LifeChange::Restarted => {
                self.links.retain(|id, _| !id.has(key));
                // Wrong text can come from hardware, which no restart mends. It takes a check.
                self.faults.retain(|id, fault| {
                    fault.due = if id.has(key) { Some(now) } else { fault.due };
                    let stays = fault.cause() == Some(Cause::WrongText)
                        && self.lives.of_pair(*id).is_some();
                    !id.has(key) || stays
                });
            }
        }
        self.review_links_of(&member.instance, now);
    }

    pub fn remove_member(&mut self, key: EngineKey) {
        self.urgent.retain(|id, _| !id.has(key));
        self.is_surveyed = false;
        // The rest is worked out again if it comes back.
        self.faults.retain(|id, x| !id.has(key) || x.cause() == Some(Cause::WrongText));
        if let Some(dropped) = self.lives.remove(key) {
            self.links.retain(|id, _| !id.has(dropped));
            self.faults.retain(|id, _| !id.has(dropped));
        }
    }

    pub fn observe(&mut self, engine: EngineKey, http_requests: Option<u64>) {
        self.lives.observe(engine, http_requests);
    }

    fn suspect_prefills_of(&mut self, decode: EngineKey, now: Instant) {
        let unanswered = self.links.iter().filter_map(|(id, link)| {
            let sent = link.last_handoff.filter(|sent| Some(*sent) > link.last_success)?;
            (id.decode == decode && now < sent + READ_TO_DEATH).then_some((*id, sent))
        });
        for (id, sent) in unanswered.collect::<Vec<_>>() {
            if let Some(prefill) = self.lives.record_victim(id, sent, now) {
                self.log(id, "is suspect: the decode died during a read");
                self.review_links_of(&prefill, now);
            }
        }
    }

    fn review_links_of(&mut self, instance: &Instance, now: Instant) {
        self.links_have_changed();
        for id in self.lives.links_of(instance) {
            self.restore_failures(id, now);
            let cause = self.cause(id);
            if self.lives.get(id.prefill).is_some_and(|prefill| prefill.kills_decodes) {
                if cause != Some(Cause::KillsDecodes) {
                    self.put_out(id, Cause::KillsDecodes, None, now);
                }
            } else if let Some(stale) = self.lives.stale_handshake(id)
                && cause != Some(Cause::Restart)
            {
                // A failed push kills the prefill, and a failed read the decode of a hybrid model.
                // So only a restart that is a mere guess is put to a check.
                let due = (!stale.is_certain).then_some(now);
                self.put_out(id, Cause::Restart, due, now).is_restored = stale.is_restored;
            }
            self.links.entry(id).or_default();
        }
    }

    fn restore_failures(&mut self, link: PairId, now: Instant) {
        for (FailedPair { ranks, cause, tokens, .. }, both_live) in
            self.lives.take_saved_failures(link)
        {
            let id = PairId { ranks, ..link };
            let may_check = match cause {
                Cause::WrongText => self.pace != Pace::Never || !both_live,
                cause => cause < Cause::Restart,
            };
            if self.lives.of_pair(id).is_some() {
                let fault = self.put_out(id, cause, may_check.then_some(now), now);
                (fault.tokens, fault.is_restored) = (tokens, true);
            }
        }
    }

    /// It must come before the first member.
    pub fn restore(&mut self, saved: SavedPairs) {
        self.lives.restore(saved);
    }

    /// What the next run of the proxy should know.
    pub fn saved(&self) -> SavedPairs {
        let mut saved = self.lives.saved();
        saved.failed_pairs.extend(self.faults.iter().filter_map(|(id, fault)| {
            // The rest follow from the engines' handshakes.
            let cause = fault.cause().filter(|x| *x < Cause::Restart || fault.due.is_none())?;
            let [prefill, decode] =
                self.lives.of_pair(*id)?.map(|x| x.instance.registration.http.clone());
            Some(FailedPair { prefill, decode, ranks: id.ranks, cause, tokens: fault.tokens })
        }));
        saved
    }

    /// It changes when `saved` does in a way that matters at once.
    pub fn revision(&self) -> u64 {
        self.revision + self.lives.revision()
    }

    pub(super) fn start_check(&mut self, id: PairId, depth: Depth) {
        let link = self.links.entry(id.link()).or_default();
        link.turns = link.turns.wrapping_add(u32::from(depth.tokens() <= SHORT_PROMPT_TOKENS));
        self.urgent.remove(&id);
    }

    /// For one of the proxy's own checks. `record_verdict` follows.
    pub fn end_check(&mut self, id: PairId, verdict: Verdict, is_repeat: bool, now: Instant) {
        self.lives.charge(id, verdict, is_repeat, now);
        if !matches!(verdict.finding, Finding::WrongText | Finding::Failed) {
            [id, id.link()].into_iter().for_each(|id| self.postpone(id, now));
        }
    }

    /// Of one of the proxy's own checks, or of one of `verify`.
    pub fn record_verdict(&mut self, ranks: [&RankRef; 2], verdict: Verdict, now: Instant) {
        let id = PairId::of(ranks[0], ranks[1]);
        self.log(
            id,
            format_args!("was checked at {} tokens: {:?}", verdict.tokens, verdict.finding),
        );
        match verdict.finding {
            Finding::Failed => self.fail(Cause::Failing, ranks, verdict, now),
            Finding::WrongText => self.fail(Cause::WrongText, ranks, verdict, now),
            _ => drop(self.admit(id, verdict, now)),
        }
    }

    /// For a verdict that holds nothing against a pair.
    fn admit(&mut self, pair: PairId, verdict: Verdict, at: Instant) -> Option<()> {
        self.lives.of_pair(pair)?;
        self.is_surveyed = false;
        let proof = &mut self.links.entry(pair.link()).or_default().proof;
        let (longest, doubt) = (proof.longest(), proof.doubt());
        proof.record(verdict, at);
        self.open_to = if proof.longest() < longest { 0 } else { self.open_to };
        if let Some(doubted) = self.doubted_pair(pair.link()).filter(|_| doubt.is_none()) {
            tracing::warn!("{doubted}");
        }
        (verdict.finding != Finding::Inconclusive).then_some(())?;
        self.lives.admit_ranks(pair)?;
        // No KV has moved, so it mends nothing.
        (verdict.finding != Finding::Refused).then_some(())?;
        if self.lives.acquit(pair.prefill, true) {
            self.faults
                .retain(|id, x| !id.has(pair.prefill) || x.cause() != Some(Cause::KillsDecodes));
            self.links_have_changed();
        }
        for id in [pair, pair.link()] {
            let Some(fault) = self.faults.get(&id) else { continue };
            let is_wrong_text = fault.cause() == Some(Cause::WrongText);
            // Only a check as strong as the one that it failed brings it back.
            if verdict.tokens < fault.tokens || (is_wrong_text && verdict.finding != Finding::Sound)
            {
                continue;
            }
            if is_wrong_text {
                self.record_cure(pair, verdict.tokens, at);
            }
            self.clear(id);
        }
        self.lives.record_handshake(pair, true)
    }

    fn record_cure(&mut self, id: PairId, tokens: u64, at: Instant) {
        self.cured.insert(id, (at, tokens));
        if self.cured.len() > MOST_PAIRS
            && let Some((&oldest, _)) = self.cured.iter().min_by_key(|(_, at)| **at)
        {
            self.cured.remove(&oldest);
        }
    }

    fn postpone(&mut self, id: PairId, now: Instant) {
        let Some(fault) = self.faults.get_mut(&id) else { return };
        let leaks = self.lives.get(id.decode).is_some_and(|x| {
            x.instance.registration.mode == Mode::Write
                && !x.instance.capabilities.write_failed_message
        });
        let wait = backoff(fault.failed_checks);
        fault.failed_checks = fault.failed_checks.saturating_add(1);
        fault.due = match fault.cause() {
            Some(Cause::Restart | Cause::KillsDecodes) if fault.due.is_none() => None,
            Some(Cause::WrongText) if self.pace == Pace::Never => None,
            _ => Some(now + if leaks { wait * LONGER_IF_IT_LEAKS } else { wait }),
        };
    }

    fn fail(&mut self, cause: Cause, ranks: [&RankRef; 2], verdict: Verdict, now: Instant) {
        let id = PairId::of(ranks[0], ranks[1]);
        self.links.entry(id.link()).or_default().proof.record(verdict, now);
        if let Some(link) = self.faults.get_mut(&id.link())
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
            if let Some(fault) = self.faults.get_mut(&id).filter(|x| x.cause() == Some(cause)) {
                fault.tokens = fault.tokens.max(tokens);
            }
            self.postpone(id, now);

            let due = self.faults.get_mut(&id).and_then(|fault| fault.due.as_mut());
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
        self.faults_of_link(id).any(|(other, fault)| {
            *other != id && fault.cause() == self.cause(id) && other.ranks.is_some_and(is_apart)
        })
    }

    /// One bad rank spoils all its pairs, and a bad link all of its own. A rotation would take
    /// long to find them.
    fn hurry_other_pairs(&mut self, ranks: [&RankRef; 2], depth: Depth) {
        let failed = PairId::of(ranks[0], ranks[1]).link();
        for (side, rank) in ranks.into_iter().enumerate() {
            for link in self.lives.links_of(&rank.instance) {
                let has_rank = |pair: &[RankRef; 2]| link == failed || pair[side].rank == rank.rank;
                let is_in_use = self.links.get(&link).is_some_and(|x| x.proof.longest() > 0);
                let other = self
                    .pairs_of(link)
                    .filter(has_rank)
                    .find(|x| self.fault(PairId::of(&x[0], &x[1])).is_none());
                if let Some(other) = other.filter(|_| is_in_use && self.urgent.len() < MOST_URGENT)
                {
                    self.urgent.insert(PairId::of(&other[0], &other[1]), depth);
                }
            }
        }
    }

    fn doubted_pair(&self, id: PairId) -> Option<DoubtedPair> {
        let verdict = self.links.get(&id)?.proof.doubt().filter(|_| self.pace != Pace::Never)?;
        let BrokenPair { prefill, decode, .. } = self.describe(id, Cause::Unproven)?;
        self.cause(id).is_none().then_some(DoubtedPair { prefill, decode, verdict })
    }

    /// The links that serve though their checks could not judge them.
    pub fn doubted(&self) -> impl Iterator<Item = DoubtedPair> {
        self.links.keys().filter_map(|id| self.doubted_pair(*id))
    }

    fn describe(&self, id: PairId, cause: Cause) -> Option<BrokenPair> {
        let present = |key| self.lives.get(key).filter(|engine| engine.is_member);
        let prefill = present(id.prefill)?.instance.clone();
        let decode = present(id.decode)?.instance.clone();
        let is_restored = self.faults.get(&id).is_some_and(|fault| fault.is_restored);
        Some(BrokenPair { prefill, decode, ranks: id.ranks, cause, is_restored })
    }

    /// A link that is out stands for its pairs, unless they are out for a worse cause.
    pub fn broken(&self) -> impl Iterator<Item = BrokenPair> {
        let out = self.faults.iter().filter_map(|(id, fault)| {
            let cause = fault.cause()?;
            let link = id.ranks.and(self.faults.get(&id.link())).and_then(PairFault::cause);
            self.describe(*id, cause).filter(|_| link < Some(cause))
        });
        let unproven = self.links.iter().filter(|(id, _)| {
            self.longest_prompt(**id) == 0
                && self.faults_of_link(**id).all(|(_, fault)| fault.cause().is_none())
        });
        let unproven = unproven.filter_map(|(id, _)| self.describe(*id, Cause::Unproven));
        out.chain(unproven.filter(|x| transfer_mismatch(&x.prefill, &x.decode).is_none()))
    }
}
