//! What becomes of each flag of vllm-router 0.1.17 that is not a setting here.
//!
//! It covers the Python launcher and the Rust binary, and `--moriio-dp-size` from a fork.

use Fate::{Idle, Mapped, Refused};
use Takes::{List, Nothing, One};

use crate::config::values;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Takes {
    Nothing,
    One,
    List,
}

pub enum Fate {
    /// Becomes the flag `to`, with the values that `convert` makes of its own.
    Mapped { to: &'static str, convert: fn(&[String]) -> Result<Vec<String>, &'static str> },
    /// Is dropped, for this reason.
    Idle(&'static str),
    /// Stops the start, because to drop it would weaken security or change answers.
    Refused(&'static str),
}

/// Of two flags that map to one setting, the earlier here wins.
pub const FLAGS: &[(&[(&str, Takes)], Fate)] = &[
    (
        &[("--disable-retries", Nothing)],
        Mapped { to: "--max-attempts", convert: |_| Ok(vec!["1".into()]) },
    ),
    (&[("--retry-max-retries", One)], Mapped { to: "--max-attempts", convert: attempts }),
    (&[("--cors-allowed-origins", List)], Mapped { to: "--cors-origin", convert: origins }),
    (
        &[("--api-key-validation-urls", List)],
        Refused("no outside service is asked about keys, so anyone would be let in. Use --api-key"),
    ),
    (
        &[("--wasm-middleware", One)],
        Refused(
            "no middleware runs here, so requests would skip its checks and rewrites. Run it in a gateway in front",
        ),
    ),
    (
        &[("--epd-config", One)],
        Refused(
            "no encoder instance is called, so engines would not get its embeddings. Let prefill encode media",
        ),
    ),
    (
        &[("--wasm-middleware-sha256", One), ("--wasm-middleware-route", One)],
        Idle("no middleware runs here"),
    ),
    (
        &[
            ("--worker-urls", List),
            ("--service-discovery", Nothing),
            ("--service-discovery-namespace", One),
            ("--selector", List),
            ("--prefill-selector", List),
            ("--decode-selector", List),
        ],
        Idle(
            "only prefill and decode instances that ping or have an [[instance]] table are used; --allow-instance limits them",
        ),
    ),
    (&[("--moriio-dp-size", One)], Idle(DP_SIZES)),
    // The startup timeout is many minutes. Mapped to pair_wait_secs, it would hold each request to
    // an empty fleet that long.
    (
        &[("--worker-startup-timeout-secs", One), ("--worker-startup-check-interval", One)],
        Idle("the proxy starts at once, and instances may register at any time"),
    ),
    (
        &[
            ("--mini-lb", Nothing),
            ("--enable-igw", Nothing),
            ("--backend", One),
            ("--runtime", One),
        ],
        Idle("there is one mode, which routes by model to vLLM prefill and decode instances"),
    ),
    (
        &[
            ("--cache-threshold", One),
            ("--balance-abs-threshold", One),
            ("--balance-rel-threshold", One),
            ("--router-temperature", One),
            ("--kv-penalty-host", One),
            ("--kv-penalty-external", One),
            ("--kv-penalty-disk", One),
            ("--kv-aware-session-affinity-ttl-secs", One),
        ],
        Idle("cache_aware weighs cached prefixes against load by itself"),
    ),
    (
        &[
            ("--max-tree-size", One),
            ("--eviction-interval-secs", One),
            ("--eviction-interval", One),
        ],
        Idle("the prefix index sizes itself to the engines' caches"),
    ),
    (
        &[
            ("--kv-event-source", One),
            ("--kv-event-replay-source", One),
            ("--kv-event-block-size", One),
            ("--kv-event-model", One),
            ("--pd-kv-events", One),
        ],
        Idle("the prefix index is built from requests, and needs no KV events"),
    ),
    (
        &[("--enable-program-scheduling", Nothing), ("--program-scheduling-config-json", One)],
        Idle("each request is scheduled by itself"),
    ),
    // The queue size is usually 100. Mapped to max_queued_requests, it would turn away a burst that
    // vllm-router serves.
    (
        &[("--queue-size", One), ("--rate-limit-tokens-per-second", One)],
        Idle("past --max-concurrent-requests, the answer is 429 at once"),
    ),
    (
        &[
            ("--retry-initial-backoff-ms", One),
            ("--retry-max-backoff-ms", One),
            ("--retry-backoff-multiplier", One),
            ("--retry-jitter-factor", One),
        ],
        Idle("retries are limited by a budget, not by a backoff"),
    ),
    (
        &[
            ("--cb-failure-threshold", One),
            ("--cb-success-threshold", One),
            ("--cb-timeout-duration-secs", One),
            ("--cb-window-duration-secs", One),
            ("--disable-circuit-breaker", Nothing),
        ],
        Idle("a rank that keeps failing is always ejected for a while, by fixed rules"),
    ),
    (
        &[
            ("--health-failure-threshold", One),
            ("--health-success-threshold", One),
            ("--health-check-timeout-secs", One),
            ("--health-check-interval-secs", One),
            ("--health-check-endpoint", One),
        ],
        Idle("each instance's /health is probed every second, by fixed rules"),
    ),
    (
        &[("--pool-idle-timeout-secs", One)],
        Idle("idle connections are closed before vLLM would close them"),
    ),
    (&[("--history-backend", One)], Idle("the engines hold stored responses")),
    (&[("--request-id-headers", List)], Idle("a client's id is read from X-Request-Id only")),
    (&[("--log-dir", One)], Idle("the log goes to standard output")),
    (&[("--profile", Nothing)], Idle("POST /start_profile and /stop_profile reach every engine")),
    // vllm-router's collector speaks gRPC and otlp_endpoint speaks HTTP, so mapping one to the other
    // would fail every export.
    (
        &[
            ("--enable-trace", Nothing),
            ("--otlp-traces-endpoint", One),
            ("--otel-sampling-ratio", One),
            ("--otel-excluded-paths", List),
        ],
        Idle("spans go over OTLP/HTTP to --otlp-endpoint, sampled by OTEL_TRACES_SAMPLER"),
    ),
];

pub const DP_SIZES: &str =
    "each instance's DP size and nodes are learnt, or come from an [[instance]] table";

pub const POLICY_FLAGS: [&str; 3] = ["--policy", "--prefill-policy", "--decode-policy"];

/// Each policy that only vllm-router has, and the nearest one here.
pub const POLICIES: [(&str, &str); 3] = [
    ("kv_aware", "cache_aware"),
    ("rendezvous_hash", "consistent_hash"),
    ("sticky_least_loaded", "consistent_hash"),
];

/// A flag, a value with which it is refused, and why.
pub const REFUSED_VALUES: [(&str, &str, &str); 4] = [
    ("--kv-connector", "nixl", OTHER_CONNECTOR),
    ("--kv-connector", "mooncake", OTHER_CONNECTOR),
    ("--backend", "openai", OTHER_BACKEND),
    ("--runtime", "openai", OTHER_BACKEND),
];

const OTHER_CONNECTOR: &str =
    "only MoRIIO's hand-off is spoken here. Start the engines with MoRIIOConnector, and say moriio";
const OTHER_BACKEND: &str =
    "answers come only from vLLM instances that ping. Send those clients to that service itself";

/// Despite its name, vllm-router's count includes the first try, as `max_attempts` does.
fn attempts(counts: &[String]) -> Result<Vec<String>, &'static str> {
    let convert = |count: &String| count.parse().map(|count: u32| count.max(1).to_string());
    counts.iter().map(|count| convert(count).map_err(|_| "expected a whole number")).collect()
}

fn origins(origins: &[String]) -> Result<Vec<String>, &'static str> {
    origins.iter().map(|origin| values::origin(origin).map(|_| origin.clone())).collect()
}
