//! What one rank has done between its engine's reports, and how full it has been. Only operators
//! are told: no placement depends on it.

use std::ops::AddAssign;
use std::time::{Duration, Instant};

use crate::fleet::RankReport;
use crate::schedule::GenerationSums;

/// `utilization` forgets in about this time.
const SMOOTHING: Duration = Duration::from_secs(10);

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

#[derive(Debug, Default)]
pub struct Meter {
    last_report: Option<(Instant, RankReport)>,

    /// The rank's `last_used` at the last sample.
    last_used: u64,
    has_unreported_work: bool,
    generation: GenerationSums,
    /// From 0 to 1.
    utilization: f64,
}

impl Meter {
    /// What has been done since the report before this one. `None` if it is no news.
    pub fn observe(&mut self, report: RankReport, now: Instant) -> Option<TokenCounts> {
        let earlier = self.last_report.replace((now, report));
        (earlier != self.last_report).then_some(())?;
        self.has_unreported_work = false;
        let (_, before) = earlier?;
        // A counter that has fallen is a restarted engine's.
        let growth = |figure: fn(&RankReport) -> Option<u64>| {
            figure(&report).zip(figure(&before)).map_or(0, |(new, old)| new.saturating_sub(old))
        };
        let generated = growth(|x| x.generation_tokens);
        let queries = growth(|x| Some(x.cache?.queries));
        let hits = growth(|x| Some(x.cache?.hits.saturating_add(x.external_hits)));
        Some(TokenCounts {
            prompt: growth(|x| x.prompt_tokens),
            generated,
            queries,
            hits: hits.min(queries),
        })
    }

    /// What its instance has generated since the last call, given the `total`.
    pub fn take_generation(&mut self, total: GenerationSums) -> GenerationSums {
        let earlier = std::mem::replace(&mut self.generation, total);
        let mut growth = total;
        // A total that has fallen is a restarted engine's.
        growth += earlier.times(if earlier.tokens <= total.tokens { -1.0 } else { 0.0 });
        growth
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
