//! Tells an instance that has hung from one that is slow, by how long it has shown no progress.
//!
//! Its DP ranks step together, so the progress of any is that of all.

use std::collections::BTreeMap;
use std::ops::Range;
use std::time::{Duration, Instant};

use super::check::Finding;
use crate::fleet::{EngineReport, RankReport};

/// Less than this can be a garbage collection, or a kernel being compiled.
pub const LEAST_SILENCE: Duration = Duration::from_secs(5);
const USUAL_STEPS_OF_SILENCE: u32 = 3;
const LONGEST_USUAL_STEP: Duration = Duration::from_secs(20);
/// The weight that the longest step keeps at each sign of progress.
const MEMORY: f64 = 0.9;
/// Reports are asked for after this much silence, and show progress about as much later.
const REPORT_AFTER: Duration = Duration::from_secs(1);
/// Until then, a hung instance still gets the requests that no other can take.
const OUT_OF_SERVICE_AFTER: Duration = Duration::from_secs(60);
/// A leg that is sent this soon after a silence began may be in the step that is under way.
const JOINS_A_STEP: Duration = Duration::from_secs(1);
/// Two of the largest batches in common use.
const MOST_TOKENS_A_STEP: u64 = 131_072;
/// Attention makes a prompt of this length about twice as slow for each token.
const TOKENS_AT_HALF_SPEED: u64 = 65_536;
const WAIT_A_LEG: Duration = Duration::from_secs(1);
/// A hung instance that cannot be checked is given a client's request again after this long.
const RETRY_UNCHECKED_AFTER: Duration = Duration::from_secs(30);
/// A silent instance is checked this long before it would count as hung. It may serve others while
/// one request waits, as for its grammar.
const CHECK_AHEAD: Duration = Duration::from_secs(2);
const CHECK_HUNG_EVERY: Duration = Duration::from_secs(1);

/// A leg whose rank should be making progress.
pub struct OwedLeg {
    pub rank: u32,
    pub sent: Instant,
    /// All that it may have to compute, should the cache lack what the proxy believes.
    pub tokens: u64,
    /// This replica waits for a reply that comes only after tokens have been generated.
    pub generates: bool,
    pub has_output: bool,
    /// In WRITE, the prefill may be the one that keeps it waiting.
    pub awaits_push: bool,
    /// Another replica's explains a silence but starts none.
    pub is_own: bool,
}

#[derive(Debug, Default)]
pub struct Watchdog {
    last_progress: Option<Instant>,
    /// It has surely worked since then. A report shows only that it has since the one before.
    worked_after: Option<Instant>,
    last_read: Option<Instant>,
    /// It has answered a leg, so its kernels are compiled.
    has_worked: bool,
    /// The sums of its ranks' figures, and how long they took to come.
    report: Option<(RankReport, Duration)>,

    /// How long it had owed an answer and shown nothing, when last looked at.
    silence: Duration,
    usual_step: Duration,
    /// The start of the silence for which it is taken to have hung.
    hung_since: Option<Instant>,
    /// Its silence will soon be too long.
    is_suspect: bool,
    /// When it last came back from a long silence.
    woke: Option<Instant>,
    /// When the check that is under way began.
    checked_since: Option<Instant>,
    next_check: Option<Instant>,
    refuses_checks: bool,
}

impl Watchdog {
    pub fn record_progress(&mut self, now: Instant) {
        self.worked_after = Some(now);
        self.end_silence(now);
    }

    fn end_silence(&mut self, now: Instant) {
        let silence = std::mem::take(&mut self.silence);
        if silence >= LEAST_SILENCE || self.hung_since.take().is_some() {
            (self.woke, self.hung_since) = (Some(now), None);
        }
        // A silence that a check ends at once was no step.
        let was_idle = self.checked_since.is_some_and(|since| now < since + REPORT_AFTER);
        let step = if was_idle { Duration::ZERO } else { silence.saturating_sub(2 * REPORT_AFTER) };
        if !self.usual_step.is_zero() || !step.is_zero() {
            self.usual_step = self.usual_step.mul_f64(MEMORY).max(step.min(LONGEST_USUAL_STEP));
        }
        (self.last_progress, self.is_suspect) = (Some(now), false);
    }

    pub fn record_answer(&mut self, now: Instant) {
        self.has_worked = true;
        self.record_progress(now);
    }

    /// vLLM's figures change only at a step.
    pub fn observe(&mut self, report: &EngineReport, read: Range<Instant>) {
        let sum = |figure: fn(&RankReport) -> Option<u64>| {
            report.ranks.values().filter_map(figure).reduce(u64::wrapping_add)
        };
        let figures = RankReport {
            work_done: report.work_done(),
            kv_usage: sum(|x| x.kv_usage),
            running: sum(|x| x.running),
            ..RankReport::default()
        };
        let steps = |x: RankReport| (x.work_done, x.kv_usage);
        if figures.work_done.is_some() && self.report.map(|x| steps(x.0)) != Some(steps(figures)) {
            self.worked_after = self.worked_after.max(self.last_read);
            self.end_silence(read.end);
        }
        self.last_read = Some(read.start);
        self.report = Some((figures, read.end - read.start));
    }

    pub fn has_worked(&self) -> bool {
        self.has_worked
    }

    pub fn hung_since(&self) -> Option<Instant> {
        self.hung_since
    }

    /// The first request of an engine can compile for minutes.
    pub fn is_beyond_hope(&self, now: Instant) -> bool {
        self.has_worked && self.hung_since.is_some_and(|since| now > since + OUT_OF_SERVICE_AFTER)
    }

    pub fn is_suspect(&self) -> bool {
        self.is_suspect || self.hung_since.is_some()
    }

    /// Whether it has gone on working while another, silent `since` then, has not.
    pub fn has_outlasted(&self, since: Instant, now: Instant) -> bool {
        let is_fresh = |time| now < time + LEAST_SILENCE;
        // Engines that were paused together do not all wake at once.
        let is_awake = self.woke.is_none_or(|woke| woke < since || now > woke + LEAST_SILENCE);
        self.worked_after > Some(since + LEAST_SILENCE / 2)
            && self.last_progress.is_some_and(is_fresh)
            && is_awake
    }

    pub fn refuses_checks(&self) -> bool {
        self.refuses_checks
    }

    pub fn wants_report(&self) -> bool {
        self.hung_since.is_some() || self.silence >= REPORT_AFTER
    }

    /// As with `--disable-log-stats`. Then only an answer to a check shows that it generates.
    fn keeps_no_counts(&self) -> bool {
        self.report.is_some_and(|(figures, _)| figures.work_done.is_none())
    }

    /// When its silence began, and the busiest rank of the step under way, with its tokens.
    /// `None` if nothing can be told.
    fn work_owed(&self, legs: &[OwedLeg], serves_alone: bool) -> Option<(Instant, u32, u64)> {
        let figures = self.report.map(|x| x.0).unwrap_or_default();
        let is_checked = self.keeps_no_counts() && serves_alone && !self.refuses_checks;
        // One answer to a check shows that it is not the decode's fault.
        let may_tell = |leg: &&OwedLeg| {
            !leg.awaits_push
                || (serves_alone && !self.refuses_checks && self.last_progress < Some(leg.sent))
        };
        let legs = legs.iter().filter(may_tell);
        if legs.clone().any(|leg| leg.generates) && !(figures.work_done > Some(0) || is_checked) {
            return None;
        }
        // An engine is done with a stream long before a slow client is.
        let legs = legs.filter(|leg| !leg.has_output || figures.running > Some(0));
        let oldest = legs.clone().filter(|leg| leg.is_own).map(|leg| leg.sent).min()?;
        let since = self.last_progress.map_or(oldest, |progress| progress.max(oldest));
        let mut steps = BTreeMap::<u32, (u64, u64)>::new();
        for leg in legs.filter(|leg| leg.sent <= since + JOINS_A_STEP) {
            let (sum, longest) = steps.entry(leg.rank).or_default();
            (*sum, *longest) = (*sum + leg.tokens, leg.tokens.max(*longest));
        }
        let weighted = |(rank, (sum, longest)): (u32, (u64, u64))| {
            let tokens = sum.min(longest + MOST_TOKENS_A_STEP);
            (tokens.saturating_mul(1 + longest / TOKENS_AT_HALF_SPEED), rank)
        };
        let (tokens, rank) = steps.into_iter().map(weighted).max()?;
        Some((since, rank, tokens))
    }

    /// `time_for` is how long a rank may take over some tokens.
    pub fn look(
        &mut self,
        legs: &[OwedLeg],
        serves_alone: bool,
        time_for: impl Fn(u32, u64) -> Duration,
        now: Instant,
    ) {
        if !serves_alone && !legs.iter().any(|leg| leg.is_own) {
            self.hung_since.take_if(|since| now > *since + RETRY_UNCHECKED_AFTER);
        }
        (self.silence, self.is_suspect) = (Duration::ZERO, false);
        let Some((since, rank, tokens)) = self.work_owed(legs, serves_alone) else { return };
        self.silence = now.saturating_duration_since(since);
        let least = if self.has_worked { LEAST_SILENCE } else { 2 * LEAST_SILENCE };
        let mut allowed =
            least.max(USUAL_STEPS_OF_SILENCE * self.usual_step) + time_for(rank, tokens);
        self.is_suspect = self.silence + CHECK_AHEAD >= allowed;
        allowed += self.report.map_or(Duration::ZERO, |(_, took)| took.min(LEAST_SILENCE));
        // A check has to be sent first, and in a full batch waits until one of the answers ends.
        let generating = legs.iter().filter(|leg| leg.generates).count() as u32;
        if self.keeps_no_counts() && generating > 0 {
            allowed += LEAST_SILENCE + WAIT_A_LEG * generating;
        }
        if self.silence > allowed {
            self.hung_since.get_or_insert(since);
        }
    }

    /// True if a check is due, which must then be ended. `as_witness` says that another is silent.
    pub fn take_check(&mut self, as_witness: bool, now: Instant) -> bool {
        let is_quiet = self.worked_after.is_none_or(|time| now > time + LEAST_SILENCE / 2);
        let would_tell = !self.refuses_checks && (self.is_suspect || (as_witness && is_quiet));
        let is_due = (would_tell || self.hung_since.is_some())
            && self.next_check <= Some(now)
            && self.checked_since.is_none();
        self.checked_since = self.checked_since.or(is_due.then_some(now));
        is_due
    }

    pub fn end_check(&mut self, finding: Finding, now: Instant) {
        self.checked_since = None;
        self.refuses_checks = finding == Finding::Refused;
        self.next_check = Some(now + CHECK_HUNG_EVERY);
        // An engine that refuses the proxy's key can be tried only by clients.
        if matches!(finding, Finding::Inconclusive | Finding::Refused) {
            self.hung_since.take_if(|since| now > *since + RETRY_UNCHECKED_AFTER);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn work_from_before_a_pause_makes_no_witness_when_a_report_shows_it_late() {
        let start = Instant::now();
        let (mut watchdog, at) = (Watchdog::default(), |x| start + Duration::from_secs(x));
        let mut outlasts_after = |work_done, read| {
            let rank = RankReport { work_done: Some(work_done), ..RankReport::default() };
            let report = EngineReport { ranks: [(0, rank)].into(), ..EngineReport::default() };
            watchdog.observe(&report, at(read)..at(read));
            watchdog.has_outlasted(at(1), at(read))
        };
        assert_eq!(
            [outlasts_after(1, 0), outlasts_after(2, 5), outlasts_after(3, 6)],
            [false, false, true]
        );
    }
}
