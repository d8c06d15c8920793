//! Tells a rank that has hung from one that is slow, by how long it has shown no progress.

use std::time::{Duration, Instant};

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

#[derive(Debug, Default)]
pub struct Pulse {
    last_progress: Option<Instant>,
    /// It has answered a leg, so its kernels are compiled.
    pub has_worked: bool,
    pub figures: RankReport,
    has_reported: bool,
    /// How long it had owed an answer and shown nothing, when last looked at.
    silence: Duration,
    usual_step: Duration,
    /// The start of the silence for which it is taken to have hung.
    pub hung_since: Option<Instant>,
    /// A check is waiting for its answer, or the next one is not due until then.
    pub is_being_checked: bool,
    pub next_check: Option<Instant>,
    pub refuses_checks: bool,
}

impl Pulse {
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
        let steps = |x: &RankReport| (x.work_done, x.kv_usage);
        if figures.work_done.is_some() && steps(&self.figures) != steps(&figures) {
            self.record_progress(now);
        }
        self.figures = figures;
        self.has_reported = true;
    }

    /// Without a counter that moves, nothing shows that an answer is being generated.
    pub fn counts_work(&self) -> bool {
        self.figures.work_done > Some(0)
    }

    pub fn wants_check(&self) -> bool {
        self.hung_since.is_some()
            || (self.keeps_no_counts() && !self.refuses_checks && self.silence >= LEAST_SILENCE)
    }

    /// As with `--disable-log-stats`. Then only an answer to a check shows that it generates.
    pub fn keeps_no_counts(&self) -> bool {
        self.has_reported && self.figures.work_done.is_none()
    }

    pub fn wants_report(&self) -> bool {
        self.hung_since.is_some() || self.silence >= REPORT_AFTER
    }

    /// The start of its silence, if the oldest leg that it owes an answer was sent at `oldest`.
    pub fn silent_since(&self, oldest: Instant) -> Instant {
        self.last_progress.map_or(oldest, |progress| progress.max(oldest))
    }

    /// `owed` is when its oldest leg was sent, and the time that the step under way may take.
    pub fn judge(&mut self, owed: Option<(Instant, Duration)>, now: Instant) {
        self.hung_since.take_if(|since| self.last_progress > Some(*since));
        let Some((oldest, for_work)) = owed else {
            self.silence = Duration::ZERO;
            return;
        };
        let since = self.silent_since(oldest);
        self.silence = now.saturating_duration_since(since);
        let least = if self.has_worked { LEAST_SILENCE } else { 2 * LEAST_SILENCE };
        if self.silence > least.max(USUAL_STEPS_OF_SILENCE * self.usual_step) + for_work {
            self.hung_since.get_or_insert(since);
        }
    }

    /// The first request of an engine can compile for minutes.
    pub fn is_beyond_hope(&self, now: Instant) -> bool {
        self.has_worked && self.hung_since.is_some_and(|since| now > since + OUT_OF_SERVICE_AFTER)
    }
}
