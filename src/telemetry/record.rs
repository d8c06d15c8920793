//! One request as an operator is shown it, in the access log and at `/requests`. It holds no prompt.

use std::time::{Duration, SystemTime};

use http::StatusCode;
use serde::{Deserialize, Serialize};

use super::{ANNOUNCE, Outcome, RequestTrace};
use crate::fleet::RankRef;
use crate::moriio::Role;
use crate::openai::PromptUsage;
use crate::report::Timeliness;

pub const RUNNING: &str = "running";

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct RequestRecord {
    /// In seconds since 1970.
    pub arrived: f64,
    pub route: String,
    pub status: Option<u16>,
    /// An [`Outcome`], or [`RUNNING`].
    pub outcome: String,
    pub error: Option<String>,
    /// The target that it missed.
    pub missed: Option<String>,
    pub request_id: String,
    pub client_request_id: Option<String>,
    pub client: Option<String>,
    pub tenant: Option<String>,
    pub user: Option<String>,
    pub model: Option<String>,
    pub engine_request_id: Option<String>,
    pub served_by: Option<String>,
    pub reason: Option<String>,
    pub prefill: Option<String>,
    pub decode: Option<String>,
    pub attempts: u32,
    pub queue_ms: f64,
    pub prefill_ms: Option<f64>,
    pub handoff_ms: Option<f64>,
    pub first_token_ms: Option<f64>,
    pub per_token_ms: Option<f64>,
    pub longest_gap_ms: Option<f64>,
    pub total_ms: f64,
    pub request_bytes: Option<usize>,
    pub sequences: Option<usize>,
    pub prompt_tokens: Option<u64>,
    pub cached_tokens: Option<u64>,
    pub output_tokens: u64,
}

fn millis(time: Duration) -> f64 {
    (time.as_secs_f64() * 1e4).round() / 10.0
}

impl RequestRecord {
    /// With no `outcome`, it is still running.
    pub(super) fn of(
        trace: &RequestTrace,
        outcome: Option<Outcome>,
        status: Option<StatusCode>,
    ) -> Self {
        let (notes, took) = (trace.notes(), trace.began.elapsed());
        let place = |rank: &RankRef| format!("{}/{}", rank.instance.name(), rank.rank);
        // Each sequence has a prefill of its own, and the notes have only the latest.
        let prefilled =
            if notes.sequences == Some(1) { notes.prefill_usage } else { PromptUsage::default() };
        let timing = notes.timing(took);
        let is_timed = notes.first_token.is_some() || outcome == Some(Outcome::Ok);
        let missed = match timing.against(trace.targets) {
            Timeliness::MissedTtft if notes.sequences.is_some() => Some("ttft"),
            Timeliness::MissedTpot => Some("tpot"),
            _ => None,
        };
        let silence = if outcome == Some(Outcome::Ok) {
            Duration::ZERO
        } else {
            took.saturating_sub(notes.last_token)
        };
        Self {
            arrived: SystemTime::UNIX_EPOCH
                .elapsed()
                .unwrap_or_default()
                .saturating_sub(took)
                .as_millis() as f64
                / 1e3,
            route: trace.route.into(),
            status: status.map(|status| status.as_u16()),
            outcome: outcome.map_or(RUNNING, Outcome::name).into(),
            error: notes.error.clone(),
            missed: missed.filter(|_| is_timed).map(Into::into),
            request_id: trace.id.to_string(),
            client_request_id: trace.client_id.as_deref().map(Into::into),
            client: trace.caller.map(|address| address.to_canonical().to_string()),
            tenant: trace.tenant.as_ref().map(|tenant| tenant.settings.name.to_string()),
            user: notes.user.clone(),
            model: notes.model.clone(),
            engine_request_id: notes.engine_id.as_ref().map(ToString::to_string),
            served_by: notes.served_by().map(Into::into),
            reason: notes.reason.map(|reason| reason.name().into()),
            prefill: notes.rank(Role::Prefill).map(place),
            decode: notes.rank(Role::Decode).map(place),
            attempts: notes.attempts,
            queue_ms: millis(if notes.attempts == 0 && outcome != Some(Outcome::Ok) {
                took
            } else {
                notes.queue_wait
            }),
            prefill_ms: notes.prefill_time.map(millis),
            handoff_ms: notes.handoff_time.map(millis),
            first_token_ms: notes.first_token.map(millis),
            per_token_ms: timing.tpot.map(|seconds| (seconds * 1e4).round() / 10.0),
            longest_gap_ms: notes.first_token.map(|_| millis(notes.longest_gap.max(silence))),
            total_ms: millis(took),
            request_bytes: notes.request_bytes,
            sequences: notes.sequences,
            prompt_tokens: notes.usage.tokens.or(prefilled.tokens),
            cached_tokens: notes.usage.cached.or(prefilled.cached),
            output_tokens: notes.outputs,
        }
    }

    /// The longest that its client saw nothing new, in milliseconds.
    pub fn longest_wait(&self) -> f64 {
        self.first_token_ms.unwrap_or(self.total_ms).max(self.longest_gap_ms.unwrap_or(0.0))
    }

    pub(super) fn log(&self) {
        tracing::info!(
            target: ANNOUNCE,
            route = self.route,
            status = self.status,
            outcome = self.outcome,
            missed = self.missed,
            request_id = %self.request_id,
            client_request_id = self.client_request_id,
            client = self.client,
            tenant = self.tenant,
            user = self.user,
            model = self.model,
            engine_request_id = self.engine_request_id,
            served_by = self.served_by,
            reason = self.reason,
            prefill = self.prefill,
            decode = self.decode,
            attempts = self.attempts,
            queue_ms = self.queue_ms,
            prefill_ms = self.prefill_ms,
            handoff_ms = self.handoff_ms,
            first_token_ms = self.first_token_ms,
            per_token_ms = self.per_token_ms,
            longest_gap_ms = self.longest_gap_ms,
            total_ms = self.total_ms,
            request_bytes = self.request_bytes,
            sequences = self.sequences,
            prompt_tokens = self.prompt_tokens,
            cached_tokens = self.cached_tokens,
            output_tokens = self.output_tokens,
            "request"
        );
    }
}
