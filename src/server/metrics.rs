//! Gauges of the fleet. They are built for each scrape, so an instance's series go when it does.

use prometheus_client::encoding::text::{encode_eof, encode_registry};
use prometheus_client::metrics::family::Family;
use prometheus_client::metrics::gauge::Gauge;
use prometheus_client::registry::Registry;

use super::Server;
use super::Status;
use crate::schedule::Cause;
use crate::telemetry::PREFIX;

type Gauges = Family<Vec<(&'static str, String)>, Gauge>;

const STATES: [&str; 5] = ["starting", "serving", "draining", "down", "unusable"];

pub fn render_metrics(server: &Server) -> Result<String, std::fmt::Error> {
    let status = Status::of(server);
    server.telemetry.metrics.tenants.follow(&server.config.get().tenants);
    let mut registry = Registry::with_prefix(PREFIX);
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
    let [states, ping_age, requests, tokens, ejected, hung, broken_pairs] = [
        ("instance_state", "1 for the state that an instance is in"),
        ("instance_last_ping_seconds", "Time since an instance's last ping"),
        ("rank_requests", "Legs in flight on a DP rank"),
        (
            "rank_tokens",
            "Uncached tokens outstanding on a prefill, or tokens in flight on a decode",
        ),
        ("rank_ejected", "1 while a DP rank is set aside for failing"),
        ("rank_hung", "1 while a DP rank has work and shows no progress"),
        ("broken_pairs", "Pairs that get no requests, by cause"),
    ]
    .map(|(name, help)| {
        let family = Gauges::default();
        registry.register(name, help, family.clone());
        family
    });
    for cause in Cause::ALL.map(Cause::name) {
        let pairs = status.broken_pairs.iter().filter(|pair| pair.cause == cause).count();
        broken_pairs.get_or_create(&vec![("cause", cause.into())]).set(pairs as i64);
    }
    for worker in &status.workers {
        // Not `instance`, which Prometheus uses for the proxy itself.
        let labels = vec![("role", worker.role.clone()), ("address", worker.address.clone())];
        let with = |key, value: String| [labels.clone(), vec![(key, value)]].concat();
        for state in STATES {
            states.get_or_create(&with("state", state.into())).set((worker.state == state).into());
        }
        ping_age.get_or_create(&labels).set(worker.last_ping_secs as i64);
        for rank in &worker.ranks {
            let labels = with("rank", rank.rank.to_string());
            requests.get_or_create(&labels).set(rank.requests as i64);
            tokens.get_or_create(&labels).set(rank.tokens as i64);
            ejected.get_or_create(&labels).set(rank.ejected.into());
            hung.get_or_create(&labels).set(rank.hung.into());
        }
    }
    let mut text = String::new();
    encode_registry(&mut text, &server.telemetry.metrics.registry)?;
    encode_registry(&mut text, &registry)?;
    encode_eof(&mut text)?;
    Ok(text)
}
