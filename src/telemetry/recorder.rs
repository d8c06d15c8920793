//! Passes what happens to the metrics, the report and the spans.

use http::HeaderMap;
use parking_lot::Mutex;
use tracing_appender::non_blocking::ErrorCounter;

use super::failures::FailureLog;
use super::request_log::RequestLog;
use super::spans::{ExportError, LegSpan};
use super::stages::Stage;
use super::trace::RequestTrace;
use super::{metrics, spans};
use crate::config::Settings;
use crate::fleet::RankRef;
use crate::report::{History, ModelSample, Sample, Timeline};
use crate::request::Note;
use crate::schedule::{Assignment, Placement};

pub struct Telemetry {
    pub metrics: metrics::Metrics,
    pub dropped_log_lines: Option<ErrorCounter>,
    pub failures: FailureLog,
    pub requests: RequestLog,
    pub history: Mutex<History>,
    pub timeline: Mutex<Timeline>,
    pub(super) spans: Option<spans::Spans>,
}

impl Telemetry {
    /// Must be called outside a runtime: the span exporter starts its own.
    pub fn new(
        settings: &Settings,
        dropped_log_lines: Option<ErrorCounter>,
    ) -> Result<Self, ExportError> {
        let spans = settings.otlp_endpoint.as_ref().map(spans::Spans::new).transpose()?;
        Ok(Self {
            metrics: metrics::Metrics::new(),
            dropped_log_lines,
            failures: FailureLog::default(),
            requests: RequestLog::new(),
            history: Mutex::default(),
            timeline: Mutex::default(),
            spans,
        })
    }

    pub fn flush(&self) {
        self.spans.iter().for_each(spans::Spans::flush);
    }

    /// Also makes the leg's span the parent of the engine's, through `headers`.
    pub fn start_leg(
        &self,
        trace: &RequestTrace,
        rank: &RankRef,
        headers: &mut HeaderMap,
    ) -> LegSpan {
        let parent = self.spans.as_ref().zip(trace.span.as_ref());
        parent
            .map_or_else(LegSpan::default, |(spans, parent)| spans.start_leg(parent, rank, headers))
    }

    pub fn record_sample(&self, sample: &Sample) {
        self.history.lock().record_sample(sample);
        let sum = |of: fn(&ModelSample) -> f64| sample.models.values().map(of).sum();
        for (reason, seconds) in [
            ("prefill", sum(|model| model.prefill.waiting_in_proxy)),
            ("decode", sum(|model| model.decode.waiting_in_proxy)),
            ("no_pair", sample.waiting_for_pair),
        ] {
            self.metrics.waited.get_or_create(&[("reason", reason)]).inc_by(seconds);
        }
    }

    /// Counts what a sequence's machine tells of itself, and keeps it for the access log.
    pub fn record(&self, trace: &RequestTrace, note: Note) {
        let metrics = &self.metrics;
        match note {
            Note::Placed { placement, waited } => {
                if !trace.notes().is_pinned {
                    self.history.lock().record_placement(&placement);
                }
                let Placement { reason, prompt_tokens, expected_hit_tokens, .. } = placement;
                let shape = placement.assignment.shape_name();
                metrics
                    .placements
                    .get_or_create(&[("shape", shape), ("reason", reason.name())])
                    .inc();
                metrics.queue_wait.observe(waited.as_secs_f64());
                metrics.prompt_tokens.inc_by(prompt_tokens);

                metrics.expected_hit_tokens.inc_by(expected_hit_tokens);
                let mut notes = trace.notes();
                notes.queue_wait += waited;
                notes.latest_wait = waited;
                notes.reason = Some(reason);
                notes.awaited_decode = placement.awaited_decode;
                if matches!(placement.assignment, Assignment::Single { .. }) {
                    notes.placed_tokens += prompt_tokens;
                }
            }
            Note::Attempt { id, assignment } => {
                let mut notes = trace.notes();
                notes.engine_id = Some(id);
                notes.assignment = Some(assignment);
            }
            Note::Prefilled { at, usage, took } => {
                metrics.prefill.observe(took.as_secs_f64());
                metrics.stages.observe(&at.instance, Stage::Prefill, took);
                let mut notes = trace.notes();
                notes.prefill_time = Some(took);
                notes.prefill_usage = usage;
                notes.placed_tokens += usage.tokens.unwrap_or(0);
            }
            Note::FirstToken { prefill, decode, took } => {
                metrics.stages.observe(&decode.instance, Stage::Handoff, took);
                if !trace.notes().is_pinned {
                    self.history.lock().record_handoff(&prefill.instance, &decode.instance, took);
                }
                metrics.handoff.observe(took.as_secs_f64());
                trace.notes().handoff_time = Some(took);
            }
            Note::LegFailed { at: RankRef { instance, rank }, reason } => {
                let role = instance.registration.role.name();
                self.failures
                    .record(trace, format!("{role} {} rank {rank} {reason}", instance.name()));
            }
            Note::Retry { cause } => {
                metrics.retries.get_or_create(&[("cause", cause)]).inc();
            }
            Note::Released(method) => {
                metrics.releases.get_or_create(&[("method", method.name())]).inc();
            }
        }
    }
}
