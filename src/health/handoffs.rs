//! What a decode rank's reports show of the hand-offs that it has yet to answer.

use std::collections::BTreeMap;
use std::ops::Range;
use std::time::{Duration, Instant};

use crate::attempt::{Attempt, LegStage, Ticket};
use crate::fleet::RankReport;

/// By this time a leg has usually got from the API server into the engine's own counts.
const ARRIVAL_TIME: Duration = Duration::from_secs(1);
/// No step of a decode takes this long.
const IDLE_AFTER: Duration = Duration::from_secs(3);
/// Several, so that one stuck request does not close a rank.
pub const OVERDUE_TO_CLOSE: usize = 4;

/// For how long prefills keep a hand-off.
#[derive(Debug, Clone, Copy)]
pub struct DeferTimeout(pub Duration);

impl DeferTimeout {
    /// A hand-off that has not started after this long is overdue.
    pub fn patience(self) -> Duration {
        self.0 / 12
    }

    /// Hand-offs that wait this long behind one prompt are still collected in time.
    pub fn longest_stop(self) -> Duration {
        self.0 / 2
    }

    /// How long a leg is given to be tokenized, before an empty queue says anything of it.
    fn arrival_time(self) -> Duration {
        self.patience().max(ARRIVAL_TIME)
    }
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

/// When it was sent, which puts hand-offs in order.
type HandoffKey = (Instant, Ticket);

/// Only this replica's legs are in it.
#[derive(Debug, Default)]
pub struct Handoffs {
    /// Those that have given no output, and whether a first token will show that they started.
    pending: BTreeMap<HandoffKey, bool>,
    early: u64,
    /// The legs that the engine has for certain.
    running: u64,
    /// The hand-offs up to this one have probably started.
    latest_started: Option<HandoffKey>,
    /// The latest that has given output, which is no guess.
    latest_with_output: Option<HandoffKey>,
    /// When the last report was asked for, and what it showed.
    last_report: Option<(Instant, RankReport)>,
    /// In that report, more legs awaited KV than have a prefill still running.
    awaits_pushes: bool,
    /// In that report, fewer requests ran than it has been handed.
    runs_too_few: bool,
    /// In every report since then, a leg waited for its turn.
    queueing_since: Option<Instant>,
    /// At some time in this span, nothing waited on the rank.
    queue_empty: Option<Range<Instant>>,
    /// The span of the latest reports, while they all show the same work.
    idle: Option<Range<Instant>>,
}

impl Handoffs {
    /// For an attempt whose leg has left the stage `before`.
    pub fn follow(&mut self, before: LegStage, attempt: &Attempt) {
        let key = (attempt.sent, attempt.ticket);
        for (stage, step) in [(before, -1), (attempt.decode_stage, 1)] {
            match stage {
                LegStage::Early => self.early = self.early.saturating_add_signed(step),
                LegStage::Computing | LegStage::Running => {
                    self.running = self.running.saturating_add_signed(step)
                }
                _ => {}
            }
        }
        if let LegStage::HandedOff { streamed } = attempt.decode_stage {
            self.pending.insert(key, streamed);
        } else if self.pending.remove(&key).is_some() && attempt.decode_stage == LegStage::Running {
            self.latest_with_output = self.latest_with_output.max(Some(key));
            self.latest_started = self.latest_started.max(Some(key));
        }
    }

    /// Whether a prefill that starts now would not be collected in time.
    pub fn is_behind(&self, timeout: DeferTimeout, now: Instant) -> bool {
        let unstarted = self.pending.keys().skip_while(|key| Some(**key) <= self.latest_started);
        let overdue =
            |(sent, _): &&HandoffKey| now.saturating_duration_since(*sent) > timeout.patience();
        unstarted.take_while(overdue).nth(OVERDUE_TO_CLOSE - 1).is_some()
    }

    pub fn evidence(&self, attempt: &Attempt, timeout: DeferTimeout) -> Evidence {
        let LegStage::HandedOff { .. } = attempt.decode_stage else { return Evidence::default() };
        let report = self.last_report.filter(|(asked, _)| attempt.sent + ARRIVAL_TIME <= *asked);
        let started_by = self.started_by(attempt.sent, timeout);
        Evidence {
            started_by,
            push_is_overdue: started_by.is_none() && report.is_some() && self.awaits_pushes,
            may_await_kv: started_by.is_none() && report.is_none_or(|(_, x)| x.deferred > 0),
            likely_started: Some((attempt.sent, attempt.ticket)) <= self.latest_started,
            rank_idle: self.has_idled(attempt.sent, timeout.arrival_time()),
        }
    }

    fn has_idled(&self, since: Instant, time: Duration) -> bool {
        self.idle.as_ref().is_some_and(|idle| idle.start.max(since) + time <= idle.end)
    }

    /// Whether it is unstreamed, and the rank's waits for KV are all explained by running prefills.
    pub fn may_be_generating(&self, attempt: &Attempt) -> bool {
        !self.awaits_pushes && attempt.decode_stage == LegStage::HandedOff { streamed: false }
    }

    /// Whether its queue has lasted long enough to explain a leg that timed out in it. A rank that
    /// has hung repeats its last queue for good, so it must also be working.
    pub fn is_crowded(&self, timeout: DeferTimeout, now: Instant) -> bool {
        let queued = self.queueing_since.map(|since| now.saturating_duration_since(since));
        self.idle.is_none() && queued > Some(timeout.longest_stop())
    }

    /// Whether a hand-off seems not to have started, and not for want of room or of its turn.
    pub fn is_free_to_start(&self, attempt: &Attempt, timeout: DeferTimeout) -> bool {
        let LegStage::HandedOff { streamed } = attempt.decode_stage else { return false };
        let is_overtaken =
            streamed && Some((attempt.sent, attempt.ticket)) < self.latest_with_output;
        let only_kv_is_awaited =
            self.awaits_pushes && self.queueing_since.is_none() && (streamed || self.runs_too_few);
        self.started_by(attempt.sent, timeout).is_none()
            && (self.has_idled(attempt.sent, IDLE_AFTER) || is_overtaken || only_kv_is_awaited)
    }

    fn started_by(&self, sent: Instant, timeout: DeferTimeout) -> Option<Instant> {
        let empty = self.queue_empty.as_ref()?;
        (sent + timeout.arrival_time() <= empty.start).then_some(empty.end)
    }

    /// The pending hand-offs that had reached the engine by a time, newest first.
    fn arrived(&self, by: Instant) -> impl Iterator<Item = (&HandoffKey, &bool)> {
        self.pending.iter().rev().skip_while(move |((sent, _), _)| *sent + ARRIVAL_TIME > by)
    }

    /// The latest, with the time at which it was asked for.
    pub fn report(&self) -> Option<(RankReport, Instant)> {
        self.last_report.map(|(asked, report)| (report, asked))
    }

    /// `Some` while a hand-off may not have started: the longest time between two reports at which
    /// one that is overdue can still be shown to have started in time.
    pub fn wants_report(&self, timeout: DeferTimeout, now: Instant) -> Option<Duration> {
        let is_unproved = |by| {
            self.arrived(by)
                .next()
                .is_some_and(|((sent, _), _)| self.started_by(*sent, timeout).is_none())
        };
        let has_overdue = now.checked_sub(timeout.patience()).is_some_and(is_unproved);
        is_unproved(now).then_some(if has_overdue { 2 * timeout.patience() } else { Duration::MAX })
    }

    /// The engine wrote `report` at some time in `read`.
    pub fn observe(&mut self, report: RankReport, read: Range<Instant>) {
        let runs_too_few = |this: &Self, by| {
            report.running.is_some_and(|x| x < this.running + this.arrived(by).count() as u64)
        };
        self.awaits_pushes = report.deferred > self.early;
        self.runs_too_few = runs_too_few(self, read.start);
        let is_queueing = report.waiting > Some(report.deferred);
        self.queueing_since = self.queueing_since.or(Some(read.start)).filter(|_| is_queueing);
        let Some((asked_before, before)) = self.last_report.replace((read.start, report)) else {
            return;
        };
        // Gauges change only at a step. If work was done, they are newer than the earlier report.
        let is_idle = before.work_done.is_some() && before.work_done == report.work_done;
        let idle_since = self.idle.as_ref().map_or(asked_before, |idle| idle.start);
        self.idle = is_idle.then_some(idle_since..read.start);
        if is_idle {
            return;
        }
        // A leg that is still being tokenized is in neither gauge, and leaves `running` short.
        if report.waiting == Some(0) && !runs_too_few(self, asked_before) {
            self.queue_empty = Some(asked_before..read.end);
        }
        // The legs that wait are taken to be the newest ones.
        let newest_started = match report.waiting {
            // With no count, nothing would ever show that an unstreamed leg has started.
            None => self.arrived(asked_before).find(|(_, streamed)| !**streamed),
            // A deferred leg gets passed over, and it could be any of them.
            Some(_) if self.awaits_pushes => None,
            Some(waiting) => {
                self.arrived(asked_before).nth(waiting.saturating_sub(self.early) as usize)
            }
        };
        self.latest_started = self.latest_started.max(newest_started.map(|(key, _)| *key));
    }
}
