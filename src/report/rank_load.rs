//! One rank, as `/workers` and the metrics show it.

use serde::{Deserialize, Serialize};

#[derive(Debug, Clone, Copy, Default, Serialize, Deserialize)]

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
