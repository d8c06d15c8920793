//! One rank, as `/workers` and the metrics show it.

use std::time::Instant;

use serde::{Deserialize, Serialize};

use super::ranks::{Load, Rank};

/// An older proxy's document lacks the later fields.
#[derive(Debug, Clone, Copy, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct RankLoad {
    pub rank: u32,
    pub requests: usize,
    pub tokens: u64,
    pub ejected: bool,
    pub hung: bool,
    /// Those of other replicas, which `requests` and `tokens` leave out.
    pub sibling_requests: usize,
    /// How full it has lately been, from 0 to 1.
    pub utilization: f64,
    pub engine: EngineFigures,
}

/// What the rank's own `/metrics` last said. The counts are from the engine's start.
#[derive(Debug, Clone, Copy, Default, Serialize, Deserialize)]
pub struct EngineFigures {
    pub kv_capacity_tokens: Option<u64>,
    pub kv_cache_usage: Option<f64>,
    pub running: Option<u64>,
    pub waiting: Option<u64>,
    pub prompt_tokens: Option<u64>,
    pub generation_tokens: Option<u64>,
    pub prefix_cache_queries: Option<u64>,
    pub prefix_cache_hits: Option<u64>,
}

impl RankLoad {
    pub(super) fn of<L: Load>(rank: &Rank<L>, now: Instant) -> Self {
        let figures = &rank.pulse.figures;
        Self {
            rank: rank.at.rank,
            requests: rank.own_requests(),
            tokens: rank.load.tokens().saturating_sub(rank.siblings.tokens),
            sibling_requests: rank.siblings.requests,
            ejected: rank.breaker.is_ejected(now),
            hung: rank.pulse.hung_since.is_some(),
            utilization: (rank.meter.utilization * 1e3).round() / 1e3,
            engine: EngineFigures {
                kv_capacity_tokens: rank.capacity(),
                kv_cache_usage: figures.kv_share(),
                running: figures.running,
                waiting: figures.waiting,
                prompt_tokens: figures.prompt_tokens,
                generation_tokens: figures.generation_tokens,
                prefix_cache_queries: figures.cache.map(|cache| cache.queries),
                prefix_cache_hits: figures.cache.map(|cache| cache.hits),
            },
        }
    }
}
