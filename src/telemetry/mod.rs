//! Logs, metrics and spans. None of them ever holds a prompt or a key.

mod failures;
mod fleet_metrics;
mod log_writer;
mod logging;
mod metrics;
mod observation;
mod spans;
mod trail;

use std::fmt::Display;
use std::time::Duration;

use http::HeaderMap;

pub use failures::FailureLog;
pub use fleet_metrics::render_metrics;
pub use log_writer::LogWriter;
pub use logging::{ANNOUNCE, log_state_change, start_logging};
pub use observation::{Observation, Outcome};
pub use spans::LegSpan;
pub use trail::Trail;

use crate::config::Settings;
use crate::schedule::RankRef;

pub struct Telemetry {
    pub metrics: metrics::Metrics,
    pub failures: FailureLog,
    spans: Option<spans::Spans>,
}

impl Telemetry {
    /// Must be called outside a runtime: the span exporter starts its own.
    pub fn new(settings: &Settings) -> Result<Self, String> {
        let spans = settings.otlp_endpoint.as_ref().map(spans::Spans::new).transpose()?;
        Ok(Self { metrics: metrics::Metrics::new(), failures: FailureLog::default(), spans })
    }

    pub fn flush(&self) {
        self.spans.iter().for_each(spans::Spans::flush);
    }

    /// Also makes the leg's span the parent of the engine's, through `headers`.
    pub fn start_leg(&self, trail: &Trail, pick: &RankRef, headers: &mut HeaderMap) -> LegSpan {
        let parent = self.spans.as_ref().zip(trail.span.as_ref());
        parent
            .map_or_else(LegSpan::default, |(spans, parent)| spans.start_leg(parent, pick, headers))
    }

    pub fn record_placement(
        &self,
        trail: &Trail,
        waited: Duration,
        tokens: u64,
        expected_hits: u64,
    ) {
        self.metrics.queue_wait.observe(waited.as_secs_f64());
        self.metrics.prompt_tokens.inc_by(tokens);
        self.metrics.expected_hit_tokens.inc_by(expected_hits);
        trail.notes().queue_wait += waited;
    }

    pub fn record_prefill(&self, trail: &Trail, took: Duration) {
        self.metrics.prefill.observe(took.as_secs_f64());
        trail.notes().prefill_time = Some(took);
    }

    pub fn record_handoff(&self, trail: &Trail, took: Duration) {
        self.metrics.handoff.observe(took.as_secs_f64());
        trail.notes().handoff_time = Some(took);
    }

    pub fn record_leg_failure(&self, trail: &Trail, at: &RankRef, error: &dyn Display) {
        let (role, name) = (at.instance.registration.role.name(), at.instance.name());
        self.failures.record(trail, format!("{role} {name} rank {} {error}", at.rank));
    }

    pub fn count_retry(&self, cause: &'static str) {
        self.metrics.retries.get_or_create(&[("cause", cause)]).inc();
    }

    pub fn count_release(&self, method: &'static str) {
        self.metrics.releases.get_or_create(&[("method", method)]).inc();
    }
}
