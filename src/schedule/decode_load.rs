//! The work on one decode rank, and whether it is keeping up with its hand-offs.

use std::collections::BTreeMap;
use std::ops::Range;
use std::time::{Duration, Instant};

use super::append::Appends;
use super::batch_limit::BatchLimit;
use super::ranks::Load;
use super::siblings::Totals;
use crate::cache::{DecodeCache, SharedOpenings};
use crate::fleet::RankReport;

/// By this time a leg has usually got from the API server into the engine's own counts.
const ARRIVAL_TIME: Duration = Duration::from_secs(1);
/// No step of a decode takes this long.
const IDLE_AFTER: Duration = Duration::from_secs(3);
/// Several, so that one stuck request does not close a rank.
const OVERDUE_TO_CLOSE: usize = 4;

#[derive(Debug, Clone, Copy)]
pub struct DecodeLimits {
    pub max_sequences: Option<usize>,
    /// A hand-off that has not started after this long is overdue.
    pub patience: Duration,
    /// Hand-offs that wait this long behind one prompt are still collected in time.
    pub longest_stop: Duration,
}

#[derive(Debug, Clone, Copy)]
pub struct Pending {
    pub since: Instant,
    /// Its first token will show when it has started.
    pub streamed: bool,
}

/// What a rank's reports say of a leg that has given no output.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub struct Evidence {
    /// The rank's queue was empty after the leg had reached it, and no later than this.
    /// That proves that the leg had started, in any order of admission and whoever else sends legs.
    pub started_by: Option<Instant>,
    /// It has started if the rank admits in order of arrival. This is a guess, and never proof.
    pub likely_started: bool,
    /// The rank has the leg, and has done no work for longer than a slow step would explain.
    pub rank_idle: bool,
    /// Nothing has yet shown that it does not hold blocks for KV that has not come.
    pub may_await_kv: bool,
    /// More legs wait for KV on its rank than have a prefill still running, and it may be one.
    pub push_is_overdue: bool,
}

/// What is tracked of one leg, beyond its tokens.
#[derive(Debug, Clone, Copy)]
pub enum Stage {
    Counted,
    /// In WRITE, it waits in the engine while prefill runs.
    Early,
    HandedOff(u64),
    /// It has no hand-off, so the engine has had it from the start.
    Alone,
    /// It has given output.
    Running,
    /// Its client has stopped reading, so the engine has probably finished it.
    Unread,
}

#[derive(Debug, Default)]
pub struct DecodeLoad {
    requests: usize,
    tokens: u64,
    /// Hand-offs whose prefill is done and which have given no output, oldest first.
    pending: BTreeMap<u64, Pending>,
    early: u64,
    alone: u64,
    running: u64,
    unread: usize,
    handoffs: u64,
    /// The hand-offs up to this one have probably started.
    latest_started: u64,
    /// The latest that has given output, which is no guess.
    latest_with_output: u64,
    /// When the last report was asked for, and the work that it showed.
    last_report: Option<(Instant, Option<u64>)>,
    /// In that report, more legs awaited KV than have a prefill still running.
    awaits_pushes: bool,
    /// In that report, fewer requests ran than it has been handed.
    runs_too_few: bool,
    /// In that report, any leg awaited KV.
    has_deferred: bool,
    /// In every report since then, a leg waited for its turn.
    queueing_since: Option<Instant>,
    /// At some time in this span, nothing waited on the rank.
    queue_empty: Option<Range<Instant>>,
    /// The span of the latest reports, while they all show the same work.
    idle: Option<Range<Instant>>,
    batch_limit: BatchLimit,
    pub openings: SharedOpenings,
    pub cache: DecodeCache,
    /// The tokens that legs with no output yet are adding to the cache.
    pub arriving_tokens: u64,
    pub appends: Appends,
    /// The requests of siblings that the engine has.
    pub siblings_in_batch: u64,
}

impl DecodeLimits {
    pub fn new(max_sequences: Option<usize>, defer_timeout: Duration) -> Self {
        Self { max_sequences, patience: defer_timeout / 12, longest_stop: defer_timeout / 2 }
    }

    /// How long a leg is given to be tokenized, before an empty queue says anything of it.
    fn arrival_time(self) -> Duration {
        self.patience.max(ARRIVAL_TIME)
    }
}

impl DecodeLoad {
    /// Whether a prefill that starts now would be collected in time.
    pub fn has_room(
        &self,
        tokens: u64,
        ignored: Totals,
        capacity: Option<u64>,
        limits: DecodeLimits,
        now: Instant,
    ) -> bool {
        let overdue =
            |(_, leg): (_, &Pending)| now.saturating_duration_since(leg.since) > limits.patience;
        let backed_up = self.pending.len() >= OVERDUE_TO_CLOSE
            && self
                .pending
                .range(self.latest_started + 1..)
                .nth(OVERDUE_TO_CLOSE - 1)
                .is_some_and(overdue);
        let sequences = self.sequences().saturating_sub(ignored.sequences);
        let held = self.held_tokens().saturating_sub(ignored.tokens);
        // What could never fit is let through, for the engine to reject, and holds up nobody.
        let full = capacity.is_some_and(|capacity| tokens <= capacity && held + tokens > capacity)
            || match limits.max_sequences {
                Some(most) => sequences >= most,
                None => self.batch_limit.get(now).is_some_and(|most| self.batch_size() >= most),
            };
        sequences == 0 || !(full || backed_up)
    }

    pub fn awaiting_prefill(&self) -> u64 {
        self.early
    }

    /// An opening that requests share is held once.
    pub fn held_tokens(&self) -> u64 {
        self.tokens.saturating_sub(self.openings.repeated_tokens())
    }

    /// The requests that the engine has, as opposed to those whose prefill still runs.
    pub fn batch_size(&self) -> u64 {
        self.running + self.alone + self.pending.len() as u64 + self.siblings_in_batch
    }

    pub fn start(&mut self, tokens: u64) {
        self.requests += 1;
        self.tokens += tokens;
    }

    pub fn recount(&mut self, before: u64, after: u64) {
        self.tokens = self.tokens.saturating_sub(before) + after;
    }

    fn leave(&mut self, stage: Stage) {
        match stage {
            Stage::Counted => {}
            Stage::Unread => self.unread = self.unread.saturating_sub(1),
            Stage::Early => self.early = self.early.saturating_sub(1),
            Stage::Alone => self.alone = self.alone.saturating_sub(1),
            Stage::Running => self.running = self.running.saturating_sub(1),
            Stage::HandedOff(handoff) => drop(self.pending.remove(&handoff)),
        }
    }

    pub fn finish(&mut self, tokens: u64, stage: Stage) {
        self.requests = self.requests.saturating_sub(1);
        self.tokens = self.tokens.saturating_sub(tokens);
        self.leave(stage);
    }

    pub fn set_unread(&mut self, tokens: u64, stage: Stage) -> Stage {
        self.leave(stage);
        self.tokens = self.tokens.saturating_sub(tokens);
        self.unread += 1;
        Stage::Unread
    }

    pub fn sent_early(&mut self) -> Stage {
        self.early += 1;
        Stage::Early
    }

    pub fn serve_alone(&mut self) -> Stage {
        self.alone += 1;
        Stage::Alone
    }

    pub fn hand_off(&mut self, stage: Stage, pending: Pending) -> Stage {
        self.leave(stage);
        self.handoffs += 1;
        self.pending.insert(self.handoffs, pending);
        Stage::HandedOff(self.handoffs)
    }

    pub fn started(&mut self, stage: Stage) -> Stage {
        self.leave(stage);
        if let Stage::HandedOff(handoff) = stage {
            self.latest_started = self.latest_started.max(handoff);
            self.latest_with_output = self.latest_with_output.max(handoff);
        }
        self.running += 1;
        Stage::Running
    }

    pub fn evidence(&self, stage: Stage, limits: DecodeLimits) -> Evidence {
        let Stage::HandedOff(handoff) = stage else { return Evidence::default() };
        let Some(leg) = self.pending.get(&handoff) else { return Evidence::default() };
        let is_reported =
            self.last_report.is_some_and(|(asked, _)| leg.since + ARRIVAL_TIME <= asked);
        let started_by = self.started_by(leg, limits);
        Evidence {
            started_by,
            push_is_overdue: started_by.is_none() && is_reported && self.awaits_pushes,
            may_await_kv: started_by.is_none() && (self.has_deferred || !is_reported),
            likely_started: handoff <= self.latest_started,
            rank_idle: self
                .idle
                .as_ref()
                .is_some_and(|idle| idle.start.max(leg.since) + limits.arrival_time() <= idle.end),
        }
    }

    /// Whether it is unstreamed, and the rank's waits for KV are all explained by running prefills.
    pub fn may_be_generating(&self, stage: Stage) -> bool {
        let Stage::HandedOff(handoff) = stage else { return false };
        !self.awaits_pushes && self.pending.get(&handoff).is_some_and(|leg| !leg.streamed)
    }

    /// Whether its queue has lasted long enough to explain a leg that timed out in it. A rank that
    /// has hung repeats its last queue for good, so it must also be working.
    pub fn is_crowded(&self, limits: DecodeLimits, now: Instant) -> bool {
        self.idle.is_none()
            && self
                .queueing_since
                .is_some_and(|since| now.saturating_duration_since(since) > limits.longest_stop)
    }

    /// Whether a hand-off seems not to have started, and not for want of room or of its turn.
    pub fn is_free_to_start(&self, stage: Stage, limits: DecodeLimits) -> bool {
        let Stage::HandedOff(handoff) = stage else { return false };
        let evidence = self.evidence(stage, limits);
        let is_streamed = self.pending.get(&handoff).is_some_and(|leg| leg.streamed);
        let is_overtaken = is_streamed && handoff < self.latest_with_output;
        let only_kv_is_awaited = self.awaits_pushes
            && self.queueing_since.is_none()
            && (is_streamed || self.runs_too_few);
        // `rank_idle` waits for a share of `defer_timeout`, which can be an hour.
        let is_idle = |(idle, leg): (&Range<Instant>, &Pending)| {
            idle.start.max(leg.since) + IDLE_AFTER <= idle.end
        };
        let is_idle = self.idle.as_ref().zip(self.pending.get(&handoff)).is_some_and(is_idle);
        evidence.started_by.is_none() && (is_idle || is_overtaken || only_kv_is_awaited)
    }

    fn started_by(&self, leg: &Pending, limits: DecodeLimits) -> Option<Instant> {
        let empty = self.queue_empty.as_ref()?;
        (leg.since + limits.arrival_time() <= empty.start).then_some(empty.end)
    }

    /// The pending hand-offs that had reached the engine by a time, newest first.
    fn arrived(&self, by: Instant) -> impl Iterator<Item = (&u64, &Pending)> {
        self.pending.iter().rev().skip_while(move |(_, leg)| leg.since + ARRIVAL_TIME > by)
    }

    pub fn wants_report(&self, limits: DecodeLimits, now: Instant) -> bool {
        self.arrived(now).next().is_some_and(|(_, leg)| self.started_by(leg, limits).is_none())
    }

    /// The engine wrote `report` at some time in `read`.
    pub fn observe(&mut self, report: RankReport, read: Range<Instant>) {
        report.cache.into_iter().for_each(|counts| self.appends.guesses.observe(counts));
        self.batch_limit.observe(report, read.end);
        self.awaits_pushes = report.deferred > self.early;
        let handed = self.running + self.alone + self.arrived(read.start).count() as u64;
        self.runs_too_few = report.running.is_some_and(|running| running < handed);
        self.has_deferred = report.deferred > 0;
        let is_queueing = report.waiting > Some(report.deferred);
        self.queueing_since = self.queueing_since.or(Some(read.start)).filter(|_| is_queueing);
        let earlier = self.last_report.replace((read.start, report.work_done));
        let Some((asked_before, work_before)) = earlier else { return };
        // Gauges change only at a step. If work was done, they are newer than the earlier report.
        let idle = work_before.is_some() && work_before == report.work_done;
        let idle_since = self.idle.as_ref().map_or(asked_before, |idle| idle.start);
        self.idle = idle.then_some(idle_since..read.start);
        if idle {
            return;
        }
        // A leg that is still being tokenized is in neither gauge, and leaves `running` short.
        let ours = self.running + self.alone + self.arrived(asked_before).count() as u64;
        if report.waiting == Some(0) && report.running.is_none_or(|running| running >= ours) {
            self.queue_empty = Some(asked_before..read.end);
        }
        let likely = self.newest_likely_started(report, asked_before);
        self.latest_started = self.latest_started.max(likely.unwrap_or(0));
    }

    /// Takes the legs that wait to be the newest ones.
    fn newest_likely_started(&self, report: RankReport, by: Instant) -> Option<u64> {
        let mut arrived = self.arrived(by);
        let newest = match report.waiting {
            // With no count, nothing would ever show that an unstreamed leg has started.
            None => arrived.find(|(_, leg)| !leg.streamed),
            // A deferred leg gets passed over, and it could be any of them.
            Some(_) if report.deferred > self.early => None,
            Some(waiting) => arrived.nth(waiting.saturating_sub(self.early) as usize),
        };
        newest.map(|(handoff, _)| *handoff)
    }
}

impl Load for DecodeLoad {
    fn requests(&self) -> usize {
        self.requests
    }

    fn sequences(&self) -> usize {
        self.requests.saturating_sub(self.unread)
    }

    fn idle_at(&self) -> Option<Instant> {
        None
    }

    fn tokens(&self) -> u64 {
        self.tokens
    }

    fn restarted(&mut self) {
        self.cache.clear();
        self.appends = Appends::default();
    }
}
