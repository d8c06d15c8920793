//! The one owner of what is known of ranks' and pairs' health.

use std::collections::BTreeMap;
use std::ops::Range;
use std::time::{Duration, Instant};

use super::breaker::Breaker;
use super::check::{Check, Finding, Verdict};
use super::handoffs::{DeferTimeout, Evidence, Handoffs};
use super::pairs::{Awaited, Cause, Need, Pace, PairBook, PairId, Planner};
use super::silences::{Loss, Owed, Silences};
use super::watchdog::{LEAST_SILENCE, OwedLeg, Watchdog};
use crate::attempt::{Attempt, LegStage, Origin, Progress};
use crate::fleet::{EngineReport, InstanceId, Member, RankId, RankRef, RankReport};
use crate::moriio::{Mode, Role};

/// More than all else together: a hung rank is the last resort.
pub const HUNG_PENALTY: usize = 1 << 16;
/// After a longer gap between two looks, it is the proxy that stood still.
const LONGEST_GAP: Duration = Duration::from_secs(2);
/// Moving a token's KV is at least this many times as fast as computing it.
const TRANSFER_SPEEDUP: u64 = 10;

/// What may be asked about. A pair needs a yes for itself, its link and both its sides.
#[derive(Clone, Copy)]
pub enum Subject<'a> {
    /// `is_busy` with a request of this replica.
    Rank {
        at: &'a RankRef,
        is_busy: bool,
    },
    /// A rank, as one side of a transfer.
    Side(&'a RankRef),
    /// The two instances of these ranks.
    Link(&'a RankRef, &'a RankRef),
    Pair(&'a RankRef, &'a RankRef),
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Unusable {
    Hung,
    Out(Cause),
}

/// What only the load of a rank can tell.
pub trait Backlogs {
    /// A time in which it has very likely computed `tokens`.
    fn time_for(&self, rank: RankId, tokens: u64) -> Duration;
    /// The tokens that a decode's legs with no output yet are adding to its cache.
    fn arriving_tokens(&self, rank: RankId) -> u64;
}

#[derive(Debug)]
struct RankHealth {
    at: RankRef,
    is_serving: bool,
    died: Option<Instant>,
    breaker: Breaker,
    handoffs: Handoffs,
}

fn ranks_of(instance: InstanceId) -> Range<RankId> {
    RankId { instance, rank: 0 }..RankId { instance, rank: u32::MAX }
}

#[derive(Debug)]
pub struct FleetHealth {
    ranks: BTreeMap<RankId, RankHealth>,
    /// No rank is hung, ejected or on probation. That keeps health out of a placement's cost.
    is_calm: bool,
    silences: Silences,

    pairs: PairBook,
    planner: Planner,
    /// The operator's setting, and what the prefills make of it.
    defer_setting: Duration,
    defer_timeout: DeferTimeout,
    last_tick: Option<Instant>,
    /// When the proxy last woke from a pause. No silence before then is an engine's.
    watched_since: Option<Instant>,
}

impl FleetHealth {
    pub fn new(pace: Pace, defer_timeout: Duration, seed: u64) -> Self {
        Self {
            ranks: BTreeMap::new(),
            is_calm: true,
            silences: Silences::default(),
            pairs: PairBook::new(pace, seed),
            planner: Planner::default(),
            defer_setting: defer_timeout,
            defer_timeout: DeferTimeout(defer_timeout),
            last_tick: None,
            watched_since: None,
        }
    }

    /// Gives a penalty. What has a higher one is used only when there is nothing else.
    #[inline]
    pub fn judge(&self, subject: Subject, need: &Need) -> Result<usize, Unusable> {
        match subject {
            Subject::Rank { at, is_busy } => {
                let failed_here = need.avoid.iter().filter(|id| **id == at.instance.id).count();
                let penalty =
                    if self.is_calm { 0 } else { self.judge_rank(at, is_busy, need.now)? };
                Ok(2 * failed_here + penalty)
            }
            Subject::Side(rank) => self.pairs.judge_side(rank, need).map_err(Unusable::Out),
            Subject::Link(prefill, decode) => {
                self.pairs.judge_link(prefill, decode, need).map_err(Unusable::Out)
            }
            Subject::Pair(prefill, decode) => {
                self.pairs.judge_pair(prefill, decode, need).map_err(Unusable::Out)
            }
        }
    }

    fn judge_rank(&self, at: &RankRef, is_busy: bool, now: Instant) -> Result<usize, Unusable> {
        let watchdog = self.silences.watchdog(at.instance.id);
        let Some((RankHealth { breaker, .. }, watchdog)) = self.ranks.get(&at.id()).zip(watchdog)
        else {
            return Ok(0);
        };
        let is_set_aside = breaker.is_ejected(now) || (is_busy && breaker.is_on_probation(now));
        match watchdog.hung_since() {
            _ if watchdog.is_beyond_hope(now) => Err(Unusable::Hung),
            hung => Ok(usize::from(is_set_aside) + hung.map_or(0, |_| HUNG_PENALTY)),
        }
    }

    pub fn pairs(&self) -> &PairBook {
        &self.pairs
    }

    /// For what is told of pairs from outside: by replicas, or by the last run.
    pub fn pairs_mut(&mut self) -> &mut PairBook {
        &mut self.pairs
    }

    pub fn defer_timeout(&self) -> DeferTimeout {
        self.defer_timeout
    }

    pub fn sync_member(&mut self, member: &Member, now: Instant) {
        let instance = &member.instance;
        let mut earlier: BTreeMap<_, _> =
            self.ranks.extract_if(ranks_of(instance.id), |_, _| true).collect();
        for at in (0..instance.ranks).map(|rank| RankRef { instance: instance.clone(), rank }) {
            let (is_serving, died) = (member.is_serving(), member.died);
            let kept = |x: RankHealth| {
                (x.handoffs, if x.died == died { x.breaker } else { Breaker::default() })
            };
            let (handoffs, breaker) = earlier.remove(&at.id()).map(kept).unwrap_or_default();
            let rank = RankHealth { at, is_serving, died, breaker, handoffs };
            self.ranks.insert(rank.at.id(), rank);
        }
        self.silences.sync_member(member);
        self.pairs.sync_member(member, now);
        self.follow_defer_timeouts();
    }

    pub fn remove_member(&mut self, id: InstanceId) {
        self.silences.remove_member(id);
        if let Some((_, rank)) = self.ranks.extract_if(ranks_of(id), |_, _| true).last() {
            self.pairs.remove_member(rank.at.instance.key);
        }
        self.follow_defer_timeouts();
    }

    /// Any decode may be given a hand-off of the prefill that keeps them least long.
    fn follow_defer_timeouts(&mut self) {
        let instances = self.ranks.values().map(|rank| &rank.at.instance);
        let prefills = instances.filter(|x| x.registration.role == Role::Prefill);
        let each = prefills.map(|x| x.defer_timeout(self.defer_setting));
        self.defer_timeout = DeferTimeout(each.fold(self.defer_setting, Duration::min));
    }

    /// The engine wrote `report` at some time in `read`.
    pub fn observe(&mut self, id: InstanceId, report: &EngineReport, read: Range<Instant>) {
        for (_, rank) in self.ranks.range_mut(ranks_of(id)) {
            let figures = report.ranks.get(&rank.at.rank).copied().unwrap_or_default();
            rank.handoffs.observe(figures, read.clone());

            self.pairs.observe(rank.at.instance.key, report.http_requests);
        }
        self.silences.watchdog_mut(id).into_iter().for_each(|x| x.observe(report, read.clone()));
    }

    /// The latest, with its time.
    pub fn report(&self, rank: RankId) -> Option<(RankReport, Instant)> {
        self.ranks.get(&rank)?.handoffs.report()
    }

    /// `Some` if an instance has legs that only its `/metrics` can show to have started or to advance.
    /// It is the longest time between two reports at which no guarantee is lost.
    pub fn wants_report(&self, id: InstanceId, now: Instant) -> Option<Duration> {
        let watchdog = self.silences.watchdog(id)?;
        let is_urgent = watchdog.is_suspect() && watchdog.hung_since().is_none();
        let for_silence = if is_urgent { Duration::ZERO } else { Duration::MAX };
        let ranks = self.ranks.range(ranks_of(id));
        let for_handoffs =
            ranks.filter_map(|(_, x)| x.handoffs.wants_report(self.defer_timeout, now));
        for_handoffs.chain(watchdog.wants_report().then_some(for_silence)).min()
    }

    /// Whether the tokens of running streams would tell anything.
    pub fn has_silent_rank(&self) -> bool {
        self.silences.has_silent_instance()
    }

    pub fn is_behind(&self, decode: RankId, now: Instant) -> bool {
        self.ranks.get(&decode).is_some_and(|x| x.handoffs.is_behind(self.defer_timeout, now))
    }

    pub fn is_ejected(&self, rank: RankId, now: Instant) -> bool {
        self.ranks.get(&rank).is_some_and(|rank| rank.breaker.is_ejected(now))
    }

    fn pair_of(&self, attempt: &Attempt) -> Option<PairId> {
        let at = |rank: Option<RankId>| Some(&self.ranks.get(&rank?)?.at);
        Some(PairId::of(at(attempt.prefill)?, at(attempt.decode)?))
    }

    fn own_decode(&mut self, attempt: &Attempt) -> Option<&mut RankHealth> {
        self.ranks.get_mut(&attempt.decode.filter(|_| attempt.origin != Origin::Replica)?)
    }

    pub fn start(&mut self, attempt: &Attempt) {
        self.own_decode(attempt)
            .into_iter()
            .for_each(|x| x.handoffs.follow(LegStage::Over, attempt));
    }

    fn record_output(&mut self, rank: RankId, progress: Progress, now: Instant) {
        match (self.silences.watchdog_mut(rank.instance), progress) {
            (Some(x), Progress::Prefilled(_) | Progress::FirstOutput) => x.record_answer(now),
            (Some(x), Progress::Advanced) => x.record_progress(now),
            _ => {}
        }
    }

    /// Takes in what one step of an attempt shows of its ranks.
    pub fn follow(&mut self, [before, attempt]: &[Attempt; 2], progress: Progress, now: Instant) {
        let is_own = attempt.origin != Origin::Replica;
        let prefill = attempt.prefill.filter(|_| before.prefill_stage != LegStage::Over);
        let has_replied = matches!(progress, Progress::Prefilled(_));
        if let Some(id) = prefill.filter(|_| has_replied || attempt.decode.is_none()) {
            self.record_output(id, progress, now);
        }
        if let Some(rank) = prefill.and_then(|id| self.ranks.get_mut(&id))
            && is_own
            && (has_replied || progress == Progress::Completed(Role::Prefill))
        {
            rank.breaker.succeed();
        }
        if before.decode_stage == LegStage::Over {
            return;
        }
        if let Some(rank) = self.own_decode(attempt) {
            rank.handoffs.follow(before.decode_stage, attempt);
            if progress == Progress::Completed(Role::Decode) {
                rank.breaker.succeed();
            }
            let id = rank.at.id();
            if !has_replied {
                self.record_output(id, progress, now);
            }
        }
        if matches!(progress, Progress::HandedOff { .. })
            && let Some(pair) = self.pair_of(attempt)
        {
            self.pairs.record_meeting(pair, is_own.then_some(now));
        } else if progress == Progress::FirstOutput
            && is_own
            && let Some(pair) = self.pair_of(attempt)
        {
            self.pairs.record_success(pair, now);
            for id in [attempt.prefill, attempt.decode].iter().flatten() {
                self.ranks.get_mut(id).into_iter().for_each(|x| x.breaker.transfer_succeeded());
            }
        }
    }

    /// With a `partner`, either could have caused it. The last rank in service is never ejected, as
    /// nothing could take its place.
    pub fn record_failure(&mut self, failed: &RankRef, partner: Option<&RankRef>, now: Instant) {
        let may_eject = self.ranks.iter().any(|(id, rank)| {
            let is_other = *id != failed.id()
                && rank.at.instance.registration.role == failed.instance.registration.role;
            let is_out = rank.breaker.is_ejected(now)
                || self.silences.watchdog(id.instance).is_some_and(|x| x.is_beyond_hope(now));
            is_other && rank.is_serving && !is_out
        });
        let Some(rank) = self.ranks.get_mut(&failed.id()) else { return };
        tracing::debug!("{failed} has failed a request");
        if rank.breaker.fail(partner.map(RankRef::id), may_eject, now) {
            self.is_calm = false;
            tracing::warn!(
                "ejected {} rank {} for a while: it keeps failing",
                failed.instance.name(),
                failed.rank
            );
        }
    }

    pub fn record_pair_failure(&mut self, prefill: &RankRef, decode: &RankRef, now: Instant) {
        if [prefill, decode].iter().all(|rank| self.ranks.contains_key(&rank.id())) {
            self.pairs.record_failure(PairId::of(prefill, decode), now);
            self.record_failure(prefill, Some(decode), now);
            self.record_failure(decode, Some(prefill), now);
        }
    }

    fn watched(&self, sent: Instant) -> Instant {
        self.watched_since.map_or(sent, |since| since.max(sent))
    }

    fn owed_legs(&self, attempt: &Attempt) -> impl Iterator<Item = (RankId, OwedLeg)> {
        let is_own = attempt.origin != Origin::Replica;
        let owed = |rank: Option<RankId>, stage, sent, generates: bool| {
            let tokens = match stage {
                LegStage::Computing => attempt.tokens,
                LegStage::Running => 0,
                LegStage::HandedOff { .. } => attempt.tokens / TRANSFER_SPEEDUP,
                _ => return None,
            };
            let awaits_push = matches!(stage, LegStage::HandedOff { .. })
                && self.ranks.get(&rank?)?.at.instance.registration.mode == Mode::Write;
            let (sent, has_output) = (self.watched(sent), stage == LegStage::Running);
            Some((
                rank?,
                OwedLeg {
                    rank: rank?.rank,
                    sent,
                    tokens,
                    generates: generates && is_own,
                    has_output,
                    awaits_push,
                    is_own,
                },
            ))
        };
        let at_prefill =
            owed(attempt.prefill, attempt.prefill_stage, attempt.placed, attempt.decode.is_none());
        at_prefill.into_iter().chain(owed(attempt.decode, attempt.decode_stage, attempt.sent, true))
    }

    /// Looks for ranks that have hung and pushes that are lost.
    pub fn tick<'a>(
        &mut self,
        attempts: impl Iterator<Item = &'a Attempt>,
        backlogs: &impl Backlogs,
        now: Instant,
    ) {
        if self.last_tick.replace(now).is_some_and(|last| now > last + LONGEST_GAP) {
            self.watched_since = Some(now);
        }
        let mut owed = BTreeMap::<_, Owed>::new();
        for attempt in attempts {
            for (rank, leg) in self.owed_legs(attempt) {
                owed.entry(rank.instance).or_default().legs.push(leg);
            }
            let sides =
                [(attempt.prefill, attempt.prefill_stage), (attempt.decode, attempt.decode_stage)];
            for rank in sides
                .into_iter()
                .filter_map(|(rank, stage)| rank.filter(|_| stage != LegStage::Over))
            {
                owed.entry(rank.instance).or_default().may_move |= attempt.origin == Origin::Own;
            }
            if let Some(pair) = self.lost_push(attempt, backlogs, now) {
                self.pairs.suspect(pair, "a push has not arrived", now);
            }
        }
        self.pairs.tick(now);
        let has_hung =
            self.silences.look(owed, |rank, tokens| backlogs.time_for(rank, tokens), now);
        self.is_calm = !has_hung && !self.ranks.values().any(|x| x.breaker.is_on_probation(now));
    }

    /// Its pair, if a WRITE decode has long been free to start it and no KV has crossed the link.
    fn lost_push(
        &self,
        attempt: &Attempt,
        backlogs: &impl Backlogs,
        now: Instant,
    ) -> Option<PairId> {
        let is_awaited = matches!(attempt.decode_stage, LegStage::HandedOff { .. });
        let id = attempt.decode.filter(|_| is_awaited && attempt.origin != Origin::Replica)?;
        let (decode, pair) = (self.ranks.get(&id)?, self.pair_of(attempt)?);
        // Pushes wait behind one another.
        let ahead = backlogs.time_for(id, backlogs.arriving_tokens(id) / TRANSFER_SPEEDUP);
        let is_lost = decode.at.instance.registration.mode == Mode::Write
            && now > self.watched(attempt.sent) + LEAST_SILENCE + ahead
            && decode.handoffs.is_free_to_start(attempt, self.defer_timeout)
            && self.pairs.link(pair)?.last_success <= Some(attempt.sent);
        is_lost.then_some(pair)
    }

    /// What a decode's reports say of the leg that it was handed.
    pub fn evidence(&self, attempt: &Attempt) -> Evidence {
        let Some(rank) = attempt.decode.and_then(|id| self.ranks.get(&id)) else {
            return Evidence::default();
        };
        let mut evidence = rank.handoffs.evidence(attempt, self.defer_timeout);
        // The gauges do not say which legs wait for KV, so the record of the link must.
        let link = self.pair_of(attempt).and_then(|pair| self.pairs.link(pair));
        if let Some(link) = link.filter(|_| evidence.started_by.is_none()) {
            if link.last_doubt > Some(attempt.sent) {
                evidence.may_await_kv = true;
            } else if link.last_success > Some(attempt.sent) {
                evidence.may_await_kv &= !rank.handoffs.may_be_generating(attempt);
            }
        }
        evidence
    }

    /// What an attempt that has no output yet is waiting for in vain.
    pub fn loss(&self, attempt: &Attempt, backlogs: &impl Backlogs, now: Instant) -> Option<Loss> {
        let instance =
            |id: Option<RankId>, stage| Some(id.filter(|_| stage != LegStage::Over)?.instance);
        let at_decode = || {
            let decode = instance(attempt.decode, attempt.decode_stage)?;
            let is_pinned = attempt.origin == Origin::Pinned;
            let fault =
                self.pair_of(attempt).filter(|_| !is_pinned).and_then(|x| self.pairs.fault(x));
            // A leg that has its KV is none the worse for transfers that fail now.
            let has_kv = || self.evidence(attempt).started_by.is_some();
            let fault = fault.filter(|cause| *cause == Cause::WrongText || !has_kv());
            // A decode that has never answered may have its KV, and be compiling.
            let push = self.lost_push(attempt, backlogs, now).filter(|_| {
                is_pinned && self.silences.watchdog(decode).is_some_and(Watchdog::has_worked)
            });
            fault
                .map(Loss::Pair)
                .or(self.silences.own_loss(decode, now))
                .or(push.map(|_| Loss::Push))
        };
        at_decode().or_else(|| {
            self.silences.own_loss(instance(attempt.prefill, attempt.prefill_stage)?, now)
        })
    }

    /// Whether any attempt could have a `loss`.
    pub fn may_have_losses(&self) -> bool {
        self.pairs.has_faults(false) || self.silences.has_losses()
    }

    /// `None` unless the rank is hung or down.
    pub fn rank_loss(&self, rank: &RankRef) -> Option<Loss> {
        self.silences.loss(rank.instance.id)
    }

    pub fn is_hung(&self, instance: InstanceId) -> bool {
        matches!(self.silences.loss(instance), Some(Loss::Hung(..)))
    }

    /// Whether it is down, or hung while another instance works.
    pub fn is_worth_leaving(&self, rank: &RankRef, now: Instant) -> bool {
        self.silences.own_loss(rank.instance.id, now).is_some()
    }

    /// What to tell a client when every instance serves and no pair works.
    pub fn worst_fault(&self, now: Instant) -> Option<&'static str> {
        let has_hung = self.silences.has_hopeless_instance(now);
        let hung = has_hung.then_some("an engine has hung; see /workers");
        hung.or(self.pairs.broken().map(|pair| pair.cause).max().map(Cause::summary))
    }

    /// The next check that is due. It must be answered by `end_check`.
    pub fn take_check(&mut self, awaited: &[Awaited], now: Instant) -> Option<Check> {
        let of_rank = self.silences.take_check(now).map(Check::Rank);
        let is_lost = |rank: &RankRef| self.silences.loss(rank.instance.id).is_some();
        of_rank.or_else(|| self.planner.take_check(&mut self.pairs, awaited, is_lost, now))
    }

    /// Returns a pair's verdict as it is to count, if it does.
    pub fn end_check<'a>(
        &mut self,
        check: &'a Check,
        mut verdict: Verdict,
        now: Instant,
    ) -> Option<([&'a RankRef; 2], Verdict)> {
        let (prefill, decode) = match check {
            Check::Pair { prefill, decode, .. } => (prefill, decode),
            Check::Rank(rank) => {
                self.silences.watchdog_mut(rank.instance.id)?.end_check(verdict.finding, now);
                return None;
            }
        };
        let id = PairId::of(prefill, decode);
        let is_repeat = self.planner.end_check(&self.pairs, id)?;
        // A rank that is hung or down explains a failure.
        let is_void = self.rank_loss(prefill).or(self.rank_loss(decode)).is_some();
        (!is_void || verdict.finding == Finding::Sound).then_some(())?;
        // A check can time out in a decode's queue. And if a long one fails, short prompts may work.
        let queue = self.ranks.get(&decode.id()).map(|rank| &rank.handoffs);
        let is_crowded = queue.is_some_and(|x| x.is_crowded(self.defer_timeout, now));
        if verdict.finding == Finding::Failed && (is_crowded || verdict.is_long()) {
            verdict.finding = Finding::Inconclusive;
        }
        self.pairs.end_check(id, verdict, is_repeat, now);
        Some(([prefill, decode], verdict))
    }
}
