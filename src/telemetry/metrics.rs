//! Counters and histograms. Every label value is a constant of this program.

use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;

use prometheus_client::metrics::counter::Counter;
use prometheus_client::metrics::family::Family;
use prometheus_client::metrics::gauge::Gauge;
use prometheus_client::metrics::histogram::Histogram;
use prometheus_client::registry::Registry;

use super::refused_keys::RefusedKeys;
use super::series::{SECONDS, add};
use super::stages::StageMetrics;
use super::tenants::TenantMetrics;
use crate::openai::resume::{ResumeCause, ResumeRefusal};

pub const PREFIX: &str = "moriio_proxy";
const TOKEN_SECONDS: [f64; 14] =
    [0.002, 0.005, 0.01, 0.015, 0.02, 0.025, 0.03, 0.04, 0.05, 0.075, 0.1, 0.2, 0.5, 1.0];

pub type FixedLabels<const N: usize> = [(&'static str, &'static str); N];

pub struct Metrics {
    pub registry: Registry,
    pub(super) requests: Family<FixedLabels<2>, Counter>,
    pub(super) placements: Family<FixedLabels<2>, Counter>,
    pub(super) judged: Family<FixedLabels<1>, Counter>,
    pub refused_keys: RefusedKeys,
    pub(super) retries: Family<FixedLabels<1>, Counter>,
    pub(super) releases: Family<FixedLabels<1>, Counter>,
    resumed: Family<FixedLabels<1>, Counter>,
    unresumed: Family<FixedLabels<1>, Counter>,
    pub rejected_pings: Counter,
    pub rejected_hints: Counter,
    pub hint_bytes: Counter,
    pub linked_peers: Gauge,
    pub silent_peers: Gauge,

    pub(super) prompt_tokens: Counter,
    pub(super) expected_hit_tokens: Counter,
    pub output_tokens: Counter,
    pub(super) duration: Histogram,
    first_token: Histogram,
    pub(super) queue_wait: Histogram,
    pub(super) prefill: Histogram,
    pub(super) handoff: Histogram,
    pub(super) per_token: Histogram,
    pub(super) waited: Family<FixedLabels<1>, Counter<f64, AtomicU64>>,
    pub stages: StageMetrics,
    pub tenants: TenantMetrics,
    pub totals: RequestTotals,
}

/// For `/workers`.
#[derive(Default)]
pub struct RequestTotals {
    pub requests: AtomicU64,
    pub first_tokens: AtomicU64,
    pub first_token_micros: AtomicU64,
}

impl Metrics {
    pub fn new() -> Self {
        let mut registry = Registry::with_prefix(PREFIX);
        let r = &mut registry;
        let seconds = || Histogram::new(SECONDS);
        let metrics = Self {
            requests: add(r, "requests", "Finished requests", Family::default()),
            placements: add(
                r,
                "placements",
                "Attempts that went to a pair, a prefill alone or a decode alone, and why",
                Family::default(),
            ),
            judged: add(
                r,
                "judged_requests",
                "Requests that had a latency target, by whether they met it",
                Family::default(),
            ),
            refused_keys: RefusedKeys::new(r),
            retries: add(r, "retries", "Attempts that were made again", Family::default()),
            releases: add(
                r,
                "releases",
                "Abandoned transfers whose blocks were freed",
                Family::default(),
            ),
            resumed: add(r, "resumed_streams", "Streams that were continued", Family::default()),
            unresumed: add(
                r,
                "unresumed_streams",
                "Broken streams that could not be continued",
                Family::default(),
            ),
            rejected_pings: add(r, "rejected_pings", "Pings that were dropped", Counter::default()),
            rejected_hints: add(
                r,
                "rejected_hints",
                "Messages from other replicas that were dropped",
                Counter::default(),
            ),
            hint_bytes: add(r, "hint_bytes", "Bytes sent to other replicas", Counter::default()),
            linked_peers: add(
                r,
                "linked_peers",
                "Other replicas to which this one is linked",
                Gauge::default(),
            ),
            silent_peers: add(
                r,
                "silent_peers",
                "Other replicas that do not answer",
                Gauge::default(),
            ),
            prompt_tokens: add(
                r,
                "prompt_tokens",
                "Estimated prompt tokens placed",
                Counter::default(),
            ),
            expected_hit_tokens: add(
                r,
                "expected_prefix_hit_tokens",
                "Of the prompt tokens placed, those expected to be cached",
                Counter::default(),
            ),
            output_tokens: add(
                r,
                "output_tokens",
                "Tokens relayed: as usage says, or else one for each event of a stream",
                Counter::default(),
            ),
            duration: add(
                r,
                "request_duration_seconds",
                "Time to a successful request's end",
                seconds(),
            ),
            first_token: add(
                r,
                "time_to_first_token_seconds",
                "Time to a stream's first token",
                seconds(),
            ),
            queue_wait: add(
                r,
                "queue_wait_seconds",
                "Time waiting in the proxy for a pair",
                seconds(),
            ),
            prefill: add(r, "prefill_seconds", "Time from the prefill leg to its reply", seconds()),
            handoff: add(
                r,
                "handoff_seconds",
                "Time from prefill's reply to a stream's first token",
                seconds(),
            ),
            per_token: add(
                r,
                "time_per_output_token_seconds",
                "A stream's mean time for each token after its first",
                Histogram::new(TOKEN_SECONDS),
            ),
            waited: add(
                r,
                "waited_seconds",
                "Time that sequences have queued for a prefill, for a decode, or with no_pair; its rate is the mean number waiting",
                Family::default(),
            ),
            stages: StageMetrics::new(r),
            tenants: TenantMetrics::new(r),
            totals: RequestTotals::default(),
            registry,
        };
        // A series that appears only with its first failure hides that failure from `rate`.
        for route in crate::openai::Route::ALL {
            for outcome in super::Outcome::ALL {
                drop(
                    metrics
                        .requests
                        .get_or_create(&[("route", route.path()), ("outcome", outcome.name())]),
                );
            }
        }
        for result in crate::report::Timeliness::ALL {
            drop(metrics.judged.get_or_create(&[("result", result.name())]));
        }
        for cause in crate::request::RETRY_CAUSES {
            drop(metrics.retries.get_or_create(&[("cause", cause)]));
        }
        for method in crate::request::Release::ALL {
            drop(metrics.releases.get_or_create(&[("method", method.name())]));
        }
        for cause in ResumeCause::ALL {
            drop(metrics.resumed.get_or_create(&[("cause", cause.name())]));
        }
        for refusal in ResumeRefusal::ALL {
            drop(metrics.unresumed.get_or_create(&[("reason", refusal.name())]));
        }
        metrics
    }

    pub fn record_resumed(&self, cause: ResumeCause) {
        self.resumed.get_or_create(&[("cause", cause.name())]).inc();
    }

    pub fn record_unresumed(&self, refusal: ResumeRefusal) {
        self.unresumed.get_or_create(&[("reason", refusal.name())]).inc();
    }

    pub(super) fn record_first_token(&self, took: Duration) {
        self.first_token.observe(took.as_secs_f64());
        self.totals.first_tokens.fetch_add(1, Ordering::Relaxed);
        self.totals.first_token_micros.fetch_add(took.as_micros() as u64, Ordering::Relaxed);
    }
}
