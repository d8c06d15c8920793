//! What one rank has done between its engine's reports, and how full it has been. Only operators
//! are told: no placement depends on it.

use std::ops::AddAssign;
use std::time::{Duration, Instant};

use crate::fleet::RankReport;

/// `utilization` forgets in about this time.
const SMOOTHING: Duration = Duration::from_secs(10);
/// A rank with a smaller mean batch has probably paused between its steps.
const LEAST_STEADY_BATCH: f64 = 4.0;

/// Tokens, as engines count them.
#[derive(Debug, Clone, Copy, Default, PartialEq)]
pub struct TokenCounts {
    /// Cached or not.
    pub prompt: u64,
    pub generated: u64,
    /// Prompt tokens that were looked up in a prefix cache. With that off, there are none.
    pub queries: u64,
    /// Those that were found, there or by a connector.
    pub hits: u64,
}

impl AddAssign for TokenCounts {
    fn add_assign(&mut self, other: Self) {
        self.prompt = self.prompt.saturating_add(other.prompt);
        self.generated = self.generated.saturating_add(other.generated);
        self.queries = self.queries.saturating_add(other.queries);
        self.hits = self.hits.saturating_add(other.hits);
    }
}

/// The sums for a regression of a step's time on its batch. Each is weighted by seconds observed.
#[derive(Debug, Clone, Copy, Default, PartialEq)]
pub struct StepSums {
    pub seconds: f64,
    pub batch: f64,
    pub step: f64,
    pub batch_squared: f64,
    pub batch_by_step: f64,
}

impl StepSums {
    pub fn of(seconds: f64, batch: f64, step: f64) -> Self {
        Self {
            seconds,
            batch: seconds * batch,
            step: seconds * step,
            batch_squared: seconds * batch * batch,
            batch_by_step: seconds * batch * step,
        }
    }
}

impl AddAssign for StepSums {
    fn add_assign(&mut self, other: Self) {
        self.seconds += other.seconds;
        self.batch += other.batch;
        self.step += other.step;
        self.batch_squared += other.batch_squared;
        self.batch_by_step += other.batch_by_step;
    }
}

#[derive(Debug, Default)]
pub struct Meter {
    last_report: Option<(Instant, RankReport)>,

    /// The rank's `last_used` at the last sample.
    last_used: u64,
    has_unreported_work: bool,
    /// From 0 to 1.
    utilization: f64,
}

impl Meter {
    /// What has been done since the report before this one. `None` if it is no news.
    pub fn observe(&mut self, report: RankReport, now: Instant) -> Option<(TokenCounts, StepSums)> {
        let earlier = self.last_report.replace((now, report));
        (earlier != self.last_report).then_some(())?;
        self.has_unreported_work = false;
        let (then, before) = earlier?;
        // A counter that has fallen is a restarted engine's.
        let growth = |figure: fn(&RankReport) -> Option<u64>| {
            figure(&report).zip(figure(&before)).map_or(0, |(new, old)| new.saturating_sub(old))
        };
        let generated = growth(|x| x.generation_tokens);
        let queries = growth(|x| Some(x.cache?.queries));
        let hits = growth(|x| Some(x.cache?.hits.saturating_add(x.external_hits)));
        let tokens = TokenCounts {
            prompt: growth(|x| x.prompt_tokens),
            generated,
            queries,
            hits: hits.min(queries),
        };

        let steps = growth(|x| x.steps) as f64;
        let was_running = before.running > Some(0) && report.running > Some(0);
        let is_steady =
            was_running && steps > 0.0 && generated as f64 >= LEAST_STEADY_BATCH * steps;
        let seconds = now.saturating_duration_since(then).as_secs_f64();
        let steps =
            is_steady.then(|| StepSums::of(seconds, generated as f64 / steps, seconds / steps));
        Some((tokens, steps.unwrap_or_default()))
    }

    /// Notes how full the rank has been for `seconds`.
    pub fn record(&mut self, full: f64, last_used: u64, seconds: f64) {
        let was_used = std::mem::replace(&mut self.last_used, last_used) != last_used;
        self.has_unreported_work |= was_used || full > 0.0;
        let weight = 1.0 - (-seconds / SMOOTHING.as_secs_f64()).exp();
        self.utilization += weight * (full - self.utilization);
    }

    pub fn utilization(&self) -> f64 {
        self.utilization
    }

    pub fn has_unreported_work(&self) -> bool {
        self.has_unreported_work
    }
}
