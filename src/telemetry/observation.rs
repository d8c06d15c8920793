//! One guard for each request. However the request ends, it is counted and logged once.

use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::{Duration, Instant};

use bytes::Bytes;
use http::{HeaderMap, StatusCode};
use tokio_util::task::task_tracker::TaskTrackerToken;

use super::stages::Stage;
use super::{ANNOUNCE, Outcome, RequestTrace, Telemetry, spans};
use crate::config::Tenant;
use crate::fleet::RankRef;
use crate::moriio::{Nonce, Role};
use crate::openai::{PromptUsage, Request, generated_tokens, mentions_tokens};
use crate::schedule::Reason;

const LONGEST_CLIENT_ID: usize = 1024;
const LONGEST_LOGGED_MODEL: usize = 256;

/// What only the access log needs.
#[derive(Default)]
struct Details {
    model: Option<String>,
    request_bytes: Option<usize>,
    sequences: Option<usize>,
    usage: PromptUsage,
}

pub struct Observation {
    telemetry: Arc<Telemetry>,
    pub trace: Arc<RequestTrace>,
    /// Those that its tenant had in flight when it came.
    pub tenants_earlier_requests: usize,
    route: &'static str,
    began: Instant,
    first_token: Option<Duration>,
    outputs: u64,
    /// What the latest usage in the answer says. One event of a stream can hold several tokens.
    reported_outputs: Option<u64>,
    /// `None` without an access log.
    details: Option<Box<Details>>,
    pub status: Option<StatusCode>,
    /// Until it is set, the client has left.
    pub outcome: Outcome,
    _in_flight: TaskTrackerToken,
}

impl Observation {
    pub fn begin(
        telemetry: &Arc<Telemetry>,
        route: &'static str,
        headers: &HeaderMap,
        access_log: bool,
        tenant: Option<Arc<Tenant>>,
        in_flight: TaskTrackerToken,
    ) -> Self {
        let client_id = headers.get("x-request-id").and_then(|id| id.to_str().ok());
        let tenant_series = tenant.as_ref().map(|x| Box::new(telemetry.metrics.tenants.of(x)));
        let earlier = tenant_series.as_ref().map_or(0, |series| series.in_flight.inc());
        let trace = RequestTrace {
            tenant,
            tenant_series,
            id: Nonce::fresh(),
            client_id: client_id.filter(|id| id.len() <= LONGEST_CLIENT_ID).map(Into::into),
            span: telemetry.spans.as_ref().map(|spans| spans.start_request(route, headers)),
            notes: Default::default(),
        };
        Self {
            telemetry: telemetry.clone(),
            trace: Arc::new(trace),
            tenants_earlier_requests: earlier.unsigned_abs() as usize,
            route,
            began: Instant::now(),
            first_token: None,
            outputs: 0,
            reported_outputs: None,
            details: access_log.then(Box::default),
            status: None,
            outcome: Outcome::Cancelled,
            _in_flight: in_flight,
        }
    }

    pub fn describe(&mut self, request: &Request, request_bytes: usize) {
        if let Some(details) = &mut self.details {
            let model = request.model.as_ref();
            details.model = model.map(|model| model.chars().take(LONGEST_LOGGED_MODEL).collect());
            details.request_bytes = Some(request_bytes);
            details.sequences = Some(request.sequences());
        }
    }

    /// For a stream, whose keep-alives may come before its first token.
    pub fn count_events(&mut self, events: &Bytes, outputs: u64) {
        if outputs > 0 && self.first_token.is_none() {
            let took = *self.first_token.insert(self.began.elapsed());
            self.telemetry.metrics.record_first_token(took);
            self.trace.tenant_series.iter().for_each(|x| x.first_token.observe(took.as_secs_f64()));
            self.record_stages(took, true);
        }
        self.count_output(outputs);
        if mentions_tokens(events) {
            self.read_usage(events, PromptUsage::in_events);
        }
    }

    pub fn count_reply(&mut self, reply: &Bytes) {
        self.record_stages(self.began.elapsed(), false);
        self.read_usage(reply, PromptUsage::in_reply);
    }

    fn read_usage(&mut self, text: &Bytes, read: fn(&Bytes) -> Option<PromptUsage>) {
        let Some(generated) = generated_tokens(text) else { return };
        self.reported_outputs = Some(generated);
        if let Some(details) = &mut self.details {
            details.usage = read(text).unwrap_or(details.usage);
        }
    }

    fn record_stages(&self, took: Duration, is_streamed: bool) {
        let notes = self.trace.notes();
        let from = notes.rank(Role::Decode).or(notes.rank(Role::Prefill));
        let Some(from) = from.filter(|_| !notes.is_pinned) else { return };
        let times = notes.stages(took, is_streamed);
        self.telemetry.history.lock().record_answer(&from.instance, is_streamed, times);
        if is_streamed && !times.single.is_zero() {
            self.telemetry.metrics.stages.observe(&from.instance, Stage::Single, times.single);
        }
    }

    fn count_output(&mut self, tokens: u64) {
        self.outputs += tokens;
        self.telemetry.metrics.output_tokens.inc_by(tokens);
        self.trace.tenant_series.iter().for_each(|x| _ = x.output_tokens.inc_by(tokens));
    }

    pub fn fail(&mut self, reason: String) {
        self.outcome = Outcome::Error;
        self.telemetry.failures.record(&self.trace, reason);
    }

    fn log_access(&self, details: &Details, took: Duration) {
        let notes = self.trace.notes().clone();
        let millis = |time: Duration| (time.as_secs_f64() * 1e4).round() / 10.0;
        let place = |rank: &RankRef| format!("{}/{}", rank.instance.name(), rank.rank);
        // Each sequence has a prefill of its own, and the notes have only the latest.
        let prefilled =
            if details.sequences == Some(1) { notes.prefill_usage } else { PromptUsage::default() };
        tracing::info!(
            target: ANNOUNCE,
            route = self.route,
            status = self.status.map(|status| status.as_u16()),
            outcome = self.outcome.name(),
            request_id = %self.trace.id,
            client_request_id = self.trace.client_id.as_deref(),
            tenant = self.trace.tenant.as_ref().map(|tenant| &*tenant.settings.name),
            model = details.model.as_deref(),
            engine_request_id = notes.engine_id.as_ref().map(|id| id.to_string()),
            served_by = notes.served_by(),
            reason = notes.reason.map(Reason::name),
            prefill = notes.rank(Role::Prefill).map(place),
            decode = notes.rank(Role::Decode).map(place),
            attempts = notes.attempts,
            queue_ms = millis(notes.queue_wait),
            prefill_ms = notes.prefill_time.map(millis),
            handoff_ms = notes.handoff_time.map(millis),
            first_token_ms = self.first_token.map(millis),
            total_ms = millis(took),
            request_bytes = details.request_bytes,
            sequences = details.sequences,
            prompt_tokens = details.usage.tokens.or(prefilled.tokens),
            cached_tokens = details.usage.cached.or(prefilled.cached),
            output_tokens = self.outputs,
            "request"
        );
    }
}

impl Drop for Observation {
    fn drop(&mut self) {
        // The true usage is the last. Before it, /v1/responses echoes what the client wrote.
        if let Some(reported) = self.reported_outputs.filter(|_| self.outcome == Outcome::Ok) {
            self.count_output(reported.saturating_sub(self.outputs));
            self.outputs = reported;
        }
        let metrics = &self.telemetry.metrics;
        let took = self.began.elapsed();
        metrics
            .requests
            .get_or_create(&[("route", self.route), ("outcome", self.outcome.name())])
            .inc();
        metrics.totals.requests.fetch_add(1, Ordering::Relaxed);
        if let Some((tenant, series)) =
            self.trace.tenant.as_ref().zip(self.trace.tenant_series.as_ref())
        {
            metrics.tenants.record_outcome(tenant, self.outcome);
            series.in_flight.dec();
        }
        if self.outcome == Outcome::Ok && self.outputs > 0 {
            metrics.duration.observe(took.as_secs_f64());
            if let Some(first) = self.first_token.filter(|_| self.outputs > 1) {
                metrics
                    .per_token
                    .observe(took.saturating_sub(first).as_secs_f64() / (self.outputs - 1) as f64);
            }
        }
        if let Some(span) = &self.trace.span {
            spans::end_request(span, self.trace.id, self.status, self.outcome);
        }
        // Otherwise a request is logged only when it has an id of its client's to match with ours.
        if let Some(details) = &self.details {
            self.log_access(details, took);
        } else if let Some(client_request_id) = self.trace.client_id.as_deref() {
            tracing::info!(request_id = %self.trace.id, client_request_id, outcome = self.outcome.name(), "request");
        }
    }
}
