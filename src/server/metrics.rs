//! GaugeFamily of the fleet. They are built for each scrape, so an instance's series go when it does.

use std::sync::atomic::AtomicU64;
use std::time::Instant;

use prometheus_client::encoding::text::{encode_eof, encode_registry};
use prometheus_client::metrics::counter::{ConstCounter, Counter};
use prometheus_client::metrics::family::Family;
use prometheus_client::metrics::gauge::Gauge;
use prometheus_client::registry::Registry;

use super::auth::Sight;
use super::{Server, Status, WorkerStatus};
use crate::health::Cause;
use crate::report::RankLoad;
use crate::telemetry::{PREFIX, add};

type Labels = Vec<(&'static str, String)>;
type GaugeFamily = Family<Labels, Gauge>;
type Shares = Family<Labels, Gauge<f64, AtomicU64>>;
/// A metric's name, its help, and a rank's value if it has one.
type OfRank<T> = (&'static str, &'static str, fn(&RankLoad) -> Option<T>);

const RANK_GAUGES: [OfRank<u64>; 7] = [
    ("rank_requests", "This replica's legs in flight on a DP rank", |x| Some(x.requests as u64)),
    (
        "rank_tokens",
        "Uncached tokens outstanding on a prefill, or tokens in flight on a decode",
        |x| Some(x.tokens),
    ),
    ("rank_ejected", "1 while a DP rank is set aside for failing", |x| Some(x.ejected.into())),
    ("rank_hung", "1 while a DP rank has work and shows no progress", |x| Some(x.hung.into())),
    ("rank_kv_capacity_tokens", "Tokens that a DP rank's KV cache holds", |x| {
        x.engine.kv_capacity_tokens
    }),
    ("rank_engine_running", "The engine's vllm:num_requests_running", |x| x.engine.running),
    ("rank_engine_waiting", "The engine's vllm:num_requests_waiting", |x| x.engine.waiting),
];
const RANK_SHARES: [OfRank<f64>; 2] = [
    ("rank_utilization", "How full a DP rank has lately been", |x| Some(x.utilization)),
    ("rank_kv_cache_usage", "The share of a DP rank's KV cache in use", |x| {
        x.engine.kv_cache_usage
    }),
];
const RANK_COUNTERS: [OfRank<u64>; 4] = [
    ("rank_prompt_tokens", "The engine's count of prompt tokens", |x| x.engine.prompt_tokens),
    ("rank_generation_tokens", "The engine's count of generated tokens", |x| {
        x.engine.generation_tokens
    }),
    ("rank_prefix_cache_queries", "Tokens that the engine looked up in its prefix cache", |x| {
        x.engine.prefix_cache_queries
    }),
    ("rank_prefix_cache_hits", "Tokens that the engine found in its prefix cache", |x| {
        x.engine.prefix_cache_hits
    }),
];

const STATES: [&str; 5] = ["starting", "serving", "draining", "down", "unusable"];

/// Not `instance`, which Prometheus uses for the proxy itself.
fn labels_of(worker: &WorkerStatus, more: Option<(&'static str, String)>) -> Labels {
    [("role", worker.role.clone()), ("address", worker.address.clone())]
        .into_iter()
        .chain(more)
        .collect()
}

fn add_ranks(registry: &mut Registry, workers: &[WorkerStatus]) {
    let ranks = workers.iter().flat_map(|worker| {
        worker.ranks.iter().map(|x| (labels_of(worker, Some(("rank", x.rank.to_string()))), x))
    });
    let ranks: Vec<_> = ranks.collect();
    for (name, help, of) in RANK_GAUGES {
        let family = add(registry, name, help, GaugeFamily::default());
        for (labels, value) in ranks.iter().filter_map(|(labels, x)| Some((labels, of(x)?))) {
            family.get_or_create(labels).set(value as i64);
        }
    }
    for (name, help, of) in RANK_SHARES {
        let family = add(registry, name, help, Shares::default());
        for (labels, value) in ranks.iter().filter_map(|(labels, x)| Some((labels, of(x)?))) {
            family.get_or_create(labels).set(value);
        }
    }
    for (name, help, of) in RANK_COUNTERS {
        let family = add(registry, name, help, Family::<Labels, Counter>::default());
        for (labels, value) in ranks.iter().filter_map(|(labels, x)| Some((labels, of(x)?))) {
            family.get_or_create(labels).inc_by(value);
        }
    }
}

pub fn render_metrics(server: &Server, sight: &Sight) -> Result<String, std::fmt::Error> {
    let status = Status::of(server, sight);
    server.telemetry.metrics.tenants.follow(&server.config.get().tenants);
    let mut registry = Registry::with_prefix(PREFIX);
    let dropped = server.telemetry.dropped_log_lines.as_ref().map_or(0, |x| x.dropped_lines());
    let dropped = ConstCounter::new(dropped as u64);
    registry.register("dropped_log_lines", "Log lines that standard output did not take", dropped);
    for (name, help, value) in [
        ("ready", "1 while a usable pair exists", usize::from(status.ready)),
        ("requests_in_flight", "Requests being served or waiting", status.in_flight),
        ("queued_requests", "Sequences waiting in the proxy", status.queued),
        ("buffered_bytes", "Bytes of request bodies held", server.buffers.held()),
    ] {
        let gauge: Gauge = Gauge::default();
        gauge.set(value as i64);
        registry.register(name, help, gauge);
    }
    let [states, ping_age, broken_pairs] = [
        ("instance_state", "1 for the state that an instance is in"),
        ("instance_last_ping_seconds", "Time since an instance's last ping"),
        ("broken_pairs", "Pairs that get no requests, by cause"),
    ]
    .map(|(name, help)| add(&mut registry, name, help, GaugeFamily::default()));
    for cause in Cause::ALL.map(Cause::name) {
        let pairs = status.broken_pairs.iter().filter(|pair| pair.cause == cause).count();
        broken_pairs.get_or_create(&vec![("cause", cause.into())]).set(pairs as i64);
    }
    for worker in &status.workers {
        for state in STATES {
            let labels = labels_of(worker, Some(("state", state.into())));
            states.get_or_create(&labels).set((worker.state == state).into());
        }
        ping_age.get_or_create(&labels_of(worker, None)).set(worker.last_ping_secs as i64);
    }
    add_ranks(&mut registry, &status.workers);
    let help = "The share of a role that the last minute's load needs; above 1, requests queue";
    let saturation = add(&mut registry, "saturation", help, Shares::default());
    for (model, role, figure) in
        server.telemetry.history.lock().saturation(server.config.get().strictest_targets())
    {
        let labels = vec![("model", model), ("role", role.name().into())];
        saturation.get_or_create(&labels).set(figure);
    }
    let help = "Of the last minute's requests that had a latency target, the share that met it";
    let in_time = add(&mut registry, "in_time_share", help, Shares::default());
    let last_minute = server.telemetry.timeline.lock().last_minute(Instant::now());
    last_minute.in_time.into_iter().for_each(|x| _ = in_time.get_or_create(&Vec::new()).set(x));
    let mut text = String::new();
    encode_registry(&mut text, &server.telemetry.metrics.registry)?;
    if !matches!(sight, Sight::Everyone) {
        // No tenant's name has a quote in it.
        let is_seen = |line: &&str| {
            let tenant = line.split_once("tenant=\"").and_then(|(_, rest)| rest.split('"').next());
            tenant.is_none_or(|tenant| sight.includes(tenant))
        };
        text = text.split_inclusive('\n').filter(is_seen).collect();
    }
    encode_registry(&mut text, &registry)?;
    encode_eof(&mut text)?;
    Ok(text)
}
