//! Tells a rank that has hung from one that is slow, by how long it has shown no progress.

use std::time::{Duration, Instant};

use super::check::Finding;
use crate::fleet::RankReport;

/// Less than this can be a garbage collection, or a kernel being compiled.
pub const LEAST_SILENCE: Duration = Duration::from_secs(5);
const USUAL_STEPS_OF_SILENCE: u32 = 3;
const LONGEST_USUAL_STEP: Duration = Duration::from_secs(20);
/// The weight that the longest step keeps at each sign of progress.
const MEMORY: f64 = 0.9;
/// Reports are asked for after this much silence, and show progress about as much later.
const REPORT_AFTER: Duration = Duration::from_secs(1);
/// Until then, a hung rank still gets the requests that no other can take.
const OUT_OF_SERVICE_AFTER: Duration = Duration::from_secs(60);
/// A leg that is sent this soon after a silence began may be in the step that is under way.
const JOINS_A_STEP: Duration = Duration::from_secs(1);
/// Two of the largest batches in common use.
const MOST_TOKENS_A_STEP: u64 = 131_072;
/// Attention makes a prompt of this length about twice as slow for each token.
const TOKENS_AT_HALF_SPEED: u64 = 65_536;
const WAIT_A_LEG: Duration = Duration::from_secs(1);
/// A hung rank that cannot be checked is given a client's request again after this long.
const RETRY_UNCHECKED_AFTER: Duration = Duration::from_secs(30);
const CHECK_HUNG_EVERY: Duration = Duration::from_secs(1);

/// A leg whose rank should be making progress.
pub struct OwedLeg {
    pub sent: Instant,
    /// All that it may have to compute, should the cache lack what the proxy believes.
    pub tokens: u64,
    /// This replica waits for a reply that comes only after tokens have been generated.
    pub generates: bool,
    pub has_output: bool,
    /// Another replica's explains a silence but starts none.
    pub is_own: bool,
}

#[derive(Debug, Default)]
pub struct Watchdog {
    last_progress: Option<Instant>,
    /// It has answered a leg, so its kernels are compiled.
    has_worked: bool,
    report: Option<(RankReport, Instant)>,
    /// How long it had owed an answer and shown nothing, when last looked at.
    silence: Duration,
    usual_step: Duration,
    /// The start of the silence for which it is taken to have hung.
    hung_since: Option<Instant>,
    is_being_checked: bool,
    next_check: Option<Instant>,
    refuses_checks: bool,
}

impl Watchdog {
    pub fn record_progress(&mut self, now: Instant) {
        let step = std::mem::take(&mut self.silence).saturating_sub(2 * REPORT_AFTER);
        if !self.usual_step.is_zero() || !step.is_zero() {
            self.usual_step = self.usual_step.mul_f64(MEMORY).max(step.min(LONGEST_USUAL_STEP));
        }
        self.last_progress = Some(now);
    }

    pub fn record_answer(&mut self, now: Instant) {
        self.has_worked = true;
        self.record_progress(now);
    }

    /// vLLM's figures change only at a step.
    pub fn observe(&mut self, figures: RankReport, now: Instant) {
        let steps = |x: RankReport| (x.work_done, x.kv_usage);
        if figures.work_done.is_some() && self.report.map(|x| steps(x.0)) != Some(steps(figures)) {
            self.record_progress(now);
        }
        self.report = Some((figures, now));
    }

    pub fn report(&self) -> Option<(RankReport, Instant)> {
        self.report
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

    pub fn wants_report(&self) -> bool {
        self.hung_since.is_some() || self.silence >= REPORT_AFTER
    }

    /// As with `--disable-log-stats`. Then only an answer to a check shows that it generates.
    fn keeps_no_counts(&self) -> bool {
        self.report.is_some_and(|(figures, _)| figures.work_done.is_none())
    }

    /// When its silence began, and the tokens of the step under way. `None` if nothing can be told.
    fn work_owed(&self, legs: &[OwedLeg], serves_alone: bool) -> Option<(Instant, u64)> {
        let figures = self.report.map(|x| x.0).unwrap_or_default();
        let is_checked = self.keeps_no_counts() && serves_alone && !self.refuses_checks;
        if legs.iter().any(|leg| leg.generates) && !(figures.work_done > Some(0) || is_checked) {
            return None;
        }
        // An engine is done with a stream long before a slow client is.
        let legs = legs.iter().filter(|leg| !leg.has_output || figures.running > Some(0));
        let oldest = legs.clone().filter(|leg| leg.is_own).map(|leg| leg.sent).min()?;
        let since = self.last_progress.map_or(oldest, |progress| progress.max(oldest));
        let tokens = legs.filter(|leg| leg.sent <= since + JOINS_A_STEP).map(|leg| leg.tokens);
        let longest = tokens.clone().max()?;
        let tokens = tokens.sum::<u64>().min(longest + MOST_TOKENS_A_STEP);
        Some((since, tokens.saturating_mul(1 + longest / TOKENS_AT_HALF_SPEED)))
    }

    /// `time_for` is how long the rank may take over some tokens.
    pub fn look(
        &mut self,
        legs: &[OwedLeg],
        serves_alone: bool,
        time_for: impl Fn(u64) -> Duration,
        now: Instant,
    ) {
        self.hung_since.take_if(|since| self.last_progress > Some(*since));
        if !serves_alone && !legs.iter().any(|leg| leg.is_own) {
            self.hung_since.take_if(|since| now > *since + RETRY_UNCHECKED_AFTER);
        }
        self.silence = Duration::ZERO;
        let Some((since, tokens)) = self.work_owed(legs, serves_alone) else { return };
        self.silence = now.saturating_duration_since(since);
        let least = if self.has_worked { LEAST_SILENCE } else { 2 * LEAST_SILENCE };
        let mut allowed = least.max(USUAL_STEPS_OF_SILENCE * self.usual_step) + time_for(tokens);
        // A check has to be sent first, and in a full batch waits until one of the answers ends.
        let generating = legs.iter().filter(|leg| leg.generates).count() as u32;
        if self.keeps_no_counts() && generating > 0 {
            allowed += LEAST_SILENCE + WAIT_A_LEG * generating;
        }
        if self.silence > allowed {
            self.hung_since.get_or_insert(since);
        }
    }

    /// True if a check is due, which must then be ended.
    pub fn take_check(&mut self, now: Instant) -> bool {
        let is_blind = self.keeps_no_counts() && !self.refuses_checks;
        let is_wanted = self.hung_since.is_some() || (is_blind && self.silence >= LEAST_SILENCE);
        is_wanted
            && self.next_check <= Some(now)
            && !std::mem::replace(&mut self.is_being_checked, true)
    }

    pub fn end_check(&mut self, finding: Finding, now: Instant) {
        self.is_being_checked = false;
        self.refuses_checks = finding == Finding::Refused;
        self.next_check = Some(now + CHECK_HUNG_EVERY);
        // An engine that refuses the proxy's key can be tried only by clients.
        if matches!(finding, Finding::Inconclusive | Finding::Refused) {
            self.hung_since.take_if(|since| now > *since + RETRY_UNCHECKED_AFTER);
        }
    }
}
