//! One guard for each request. However the request ends, it is counted and logged once.

use std::net::IpAddr;
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::{Duration, Instant};

use bytes::Bytes;
use http::{HeaderMap, StatusCode};
use tokio_util::task::task_tracker::TaskTrackerToken;

use super::request_log::Symptom;
use super::stages::Stage;
use super::trace::Notes;
use super::{Outcome, RequestRecord, RequestTrace, Telemetry, spans};
use crate::config::{Config, Tenant};
use crate::moriio::{Nonce, Role};
use crate::openai::{PromptUsage, Request, generated_tokens, mentions_tokens};
use crate::report::{Timeliness, Timing};

const LONGEST_CLIENT_ID: usize = 1024;
/// Of a model's or a user's name, in characters.
const LONGEST_NAME: usize = 256;
/// A stream that stood still for this long is logged, with no access log too.
const NOTABLE_GAP: Duration = Duration::from_secs(5);

pub struct Observation {
    telemetry: Arc<Telemetry>,
    pub trace: Arc<RequestTrace>,
    /// Those that its tenant had in flight when it came.
    pub tenants_earlier_requests: usize,
    /// What the latest usage in the answer says. One event of a stream can hold several tokens.
    reported_outputs: Option<u64>,
    /// Its part of its tenant's `promised_tokens`.
    promised_tokens: i64,
    has_access_log: bool,
    pub status: Option<StatusCode>,
    /// Until it is set, the client has left.
    pub outcome: Outcome,
    _in_flight: TaskTrackerToken,
}

impl Observation {
    pub fn begin(
        telemetry: &Arc<Telemetry>,
        route: &'static str,
        (headers, caller): (&HeaderMap, Option<IpAddr>),
        config: &Config,
        tenant: Option<Arc<Tenant>>,
        in_flight: TaskTrackerToken,
    ) -> Self {
        let client_id = headers.get("x-request-id").and_then(|id| id.to_str().ok());
        let tenant_series = tenant.as_ref().map(|x| Box::new(telemetry.metrics.tenants.of(x)));
        let earlier = tenant_series.as_ref().map_or(0, |series| series.in_flight.inc());
        let trace = RequestTrace {
            targets: config.targets(tenant.as_deref()),
            tenant,
            tenant_series,
            caller,
            route,
            began: Instant::now(),
            id: Nonce::fresh(),
            client_id: client_id.filter(|id| id.len() <= LONGEST_CLIENT_ID).map(Into::into),
            span: telemetry.spans.as_ref().map(|spans| spans.start_request(route, headers)),
            notes: Default::default(),
        };
        Self {
            telemetry: telemetry.clone(),
            trace: Arc::new(trace),
            tenants_earlier_requests: earlier.unsigned_abs() as usize,
            reported_outputs: None,
            promised_tokens: 0,
            has_access_log: config.settings.access_log,
            status: None,
            outcome: Outcome::Cancelled,
            _in_flight: in_flight,
        }
    }

    /// For a request that generates.
    pub fn describe(&self, request: &Request, request_bytes: usize) {
        let short = |name: &str| name.chars().take(LONGEST_NAME).collect();
        let mut notes = self.trace.notes();
        notes.model = request.model.as_deref().map(short);
        notes.user = request.user().as_deref().map(short);
        (notes.request_bytes, notes.sequences) = (Some(request_bytes), Some(request.sequences()));
        drop(notes);
        self.telemetry.requests.start(&self.trace);
    }

    /// Counts an estimate against its tenant, until the engine's count is known.
    pub fn promise(&mut self, tokens: u64) {
        self.promised_tokens = tokens.min(u32::MAX.into()) as i64;
        self.trace
            .tenant_series
            .iter()
            .for_each(|x| _ = x.promised_tokens.inc_by(self.promised_tokens));
    }

    /// For a stream, whose keep-alives may come before its first token.
    pub fn count_events(&mut self, events: &Bytes, outputs: u64) {
        if outputs > 0 {
            let (took, mut notes) = (self.trace.began.elapsed(), self.trace.notes());
            let last = std::mem::replace(&mut notes.last_token, took);
            if notes.first_token.is_some() {
                notes.longest_gap = notes.longest_gap.max(took - last);
            } else {
                notes.first_token = Some(took);
                self.telemetry.metrics.record_first_token(took);
                self.trace
                    .tenant_series
                    .iter()
                    .for_each(|x| x.first_token.observe(took.as_secs_f64()));
                self.record_stages(&notes, took);
            }
            notes.outputs += outputs;
            self.telemetry.metrics.output_tokens.inc_by(outputs);
        }
        if mentions_tokens(events) {
            self.read_usage(events, PromptUsage::in_events);
        }
    }

    pub fn count_reply(&mut self, reply: &Bytes) {
        self.record_stages(&self.trace.notes(), self.trace.began.elapsed());
        self.read_usage(reply, PromptUsage::in_reply);
    }

    fn read_usage(&mut self, text: &Bytes, read: fn(&Bytes) -> Option<PromptUsage>) {
        let Some(generated) = generated_tokens(text) else { return };
        self.reported_outputs = Some(generated);
        // It takes a parse of the whole reply, and a prefill's count usually does as well.
        let is_wanted = self.has_access_log || self.trace.tenant.is_some();
        if let Some(usage) = is_wanted.then(|| read(text)).flatten() {
            self.trace.notes().usage = usage;
        }
    }

    fn record_stages(&self, notes: &Notes, took: Duration) {
        let from = notes.rank(Role::Decode).or(notes.rank(Role::Prefill));
        let Some(from) = from.filter(|_| !notes.is_pinned) else { return };
        let is_streamed = notes.first_token.is_some();
        let times = notes.stages(took, is_streamed);
        self.telemetry.history.lock().record_answer(&from.instance, is_streamed, times);
        if is_streamed && !times.single.is_zero() {
            self.telemetry.metrics.stages.observe(&from.instance, Stage::Single, times.single);
        }
    }

    pub fn fail(&mut self, reason: String) {
        self.outcome = Outcome::Error;
        self.trace.notes().error = Some(reason.clone());
        self.telemetry.failures.record(&self.trace, reason);
    }

    fn settle_tenant(&self, notes: &Notes) {
        let Some((tenant, series)) =
            self.trace.tenant.as_ref().zip(self.trace.tenant_series.as_ref())
        else {
            return;
        };
        let placed = if self.outcome == Outcome::ClientError { 0 } else { notes.placed_tokens };
        series.prompt_tokens.inc_by(notes.usage.tokens.unwrap_or(placed));
        series.output_tokens.inc_by(notes.outputs);
        series.promised_tokens.dec_by(self.promised_tokens);
        self.telemetry.metrics.tenants.record_outcome(tenant, self.outcome);
        series.in_flight.dec();
    }

    /// Passes on how a request that generates has fared. Its client may leave for reasons of its own,
    /// so then only a first token that was late already counts.
    fn judge(&self, notes: &Notes, timing: Timing, now: Instant) {
        let targets = self.trace.targets;
        let timing = match self.outcome {
            _ if notes.is_pinned || notes.sequences.is_none() => return,
            Outcome::Ok => Some(timing),
            Outcome::Cancelled if timing.against(targets) == Timeliness::MissedTtft => Some(timing),
            Outcome::Error | Outcome::Overloaded => None,
            _ => return,
        };
        if targets.are_set() {
            let result = timing.map_or(Timeliness::Failed, |timing| timing.against(targets));
            self.telemetry.metrics.judged.get_or_create(&[("result", result.name())]).inc();
        }
        let from = notes.rank(Role::Decode).or(notes.rank(Role::Prefill));
        self.telemetry.history.lock().record_end(from.map(|x| &*x.instance), timing, targets);
        self.telemetry.timeline.lock().record(timing, targets, notes.outputs, now);
    }

    /// What it may be kept for.
    fn symptoms(
        &self,
        notes: &Notes,
        timing: Timing,
        took: Duration,
    ) -> [Option<(Symptom, Duration)>; 3] {
        let time = |seconds| Duration::try_from_secs_f64(seconds).unwrap_or_default();
        match self.outcome {
            Outcome::Error | Outcome::Overloaded => [Some((Symptom::Failure, took)), None, None],
            Outcome::ClientError | Outcome::Limited => [Some((Symptom::Refusal, took)), None, None],
            // The long prompts of `verify` would hide the clients'.
            _ if notes.is_pinned || notes.sequences.is_none() => [None; 3],
            _ => [
                Some((Symptom::FirstToken, time(timing.ttft))),
                timing.tpot.map(|tpot| (Symptom::TokenTime, time(tpot))),
                notes.first_token.map(|_| {
                    (Symptom::Gap, notes.longest_gap.max(took.saturating_sub(notes.last_token)))
                }),
            ],
        }
    }
}

impl Drop for Observation {
    fn drop(&mut self) {
        let (now, metrics, mut notes) =
            (Instant::now(), &self.telemetry.metrics, self.trace.notes());
        let took = now - self.trace.began;
        // The true usage is the last. Before it, /v1/responses echoes what the client wrote.
        if let Some(reported) = self.reported_outputs.filter(|_| self.outcome == Outcome::Ok) {
            metrics.output_tokens.inc_by(reported.saturating_sub(notes.outputs));
            notes.outputs = reported;
        }
        metrics
            .requests
            .get_or_create(&[("route", self.trace.route), ("outcome", self.outcome.name())])
            .inc();
        metrics.totals.requests.fetch_add(1, Ordering::Relaxed);
        self.settle_tenant(&notes);
        let timing = notes.timing(took);
        if self.outcome == Outcome::Ok && notes.outputs > 0 {
            metrics.duration.observe(took.as_secs_f64());
            notes
                .first_token
                .and(timing.tpot)
                .into_iter()
                .for_each(|x| metrics.per_token.observe(x));
        }
        self.judge(&notes, timing, now);
        let (symptoms, has_stalled) =
            (self.symptoms(&notes, timing, took), notes.longest_gap >= NOTABLE_GAP);
        drop(notes);
        if let Some(span) = &self.trace.span {
            spans::end_request(span, self.trace.id, self.status, self.outcome);
        }
        let record = || RequestRecord::of(&self.trace, Some(self.outcome), self.status);
        let kept =
            self.telemetry.requests.end(&self.trace, symptoms.into_iter().flatten(), record, now);
        if self.has_access_log || (has_stalled && kept.is_some()) {
            record().log();
        } else if let Some(client_request_id) = self.trace.client_id.as_deref() {
            // It has an id of its client's to match with ours.
            tracing::info!(request_id = %self.trace.id, client_request_id, outcome = self.outcome.name(), "request");
        }
    }
}
