//! What a simulated instance is.

use std::net::{IpAddr, Ipv4Addr};
use std::time::Duration;

use super::Noise;

#[derive(Debug, Clone)]
pub struct Spec {
    pub prefill: bool,
    pub read: bool,
    /// The minor version whose behaviour it has.
    pub minor: u32,
    /// What `/version` says, if not that.
    pub reported_version: Option<String>,
    pub tp: u32,
    pub dp: u32,
    /// Its nodes, head first. Several are DP pods if `dp` is above 1, and otherwise TP nodes.
    pub hosts: Vec<IpAddr>,
    /// The name under which it advertises its head.
    pub host_name: Option<String>,
    pub pings_its_hosts: bool,
    /// `--kv-events-config`, with the endpoint `tcp://*:0`.
    pub publishes_events: bool,
    /// `--data-parallel-hybrid-lb`: each node has an HTTP server for its own ranks.
    pub has_server_a_node: bool,
    pub models: Vec<String>,
    pub api_key: Option<String>,
    pub max_model_len: u64,
    /// The tokens that one rank's KV cache holds.
    pub kv_tokens: u64,
    /// Decode context parallelism: each block holds this many times its size.
    pub context_parallel: u64,
    /// A cap on every answer, as `--override-generation-config` sets.
    pub max_new_tokens: u64,
    /// False is `--no-enable-prefix-caching`.
    pub caches_prefixes: bool,
    /// It has several kinds of KV, and then a read that fails kills a decode.
    pub is_hybrid: bool,
    pub has_mamba: bool,
    pub cache_dtype: &'static str,
    pub block_size: u64,
    /// Its model's KV heads. With one, as with MLA, every TP rank holds all of the KV.
    pub kv_heads: u32,
    /// What its chat template puts before the messages.
    pub template: &'static str,
    /// `enable_kv_checksum`.
    pub checksums: bool,
    /// `VLLM_SERVER_DEV_MODE`, which turns on `/server_info`.
    pub is_in_dev_mode: bool,
    pub max_num_seqs: u64,
    pub speculates: bool,
    pub noise: Noise,
    /// Its answers have characters of three tokens each.
    pub splits_characters: bool,
    pub rust_front_end: bool,
    /// Bytes of logprobs and the like in a reply that is not streamed.
    pub reply_padding: usize,
    /// False is `--disable-log-stats`.
    pub keeps_stats: bool,
    pub defer_timeout: Duration,
    /// The time of a prefill, and of each token.
    pub step: Duration,
    pub ping_every: Duration,
    /// `--sse-keep-alive-interval`.
    pub keep_alive: Option<Duration>,
}

impl Spec {
    pub fn new(prefill: bool, read: bool) -> Self {
        Self {
            prefill,
            read,
            minor: 36,
            reported_version: None,
            tp: 1,
            dp: 1,
            hosts: vec![Ipv4Addr::LOCALHOST.into()],
            host_name: None,
            pings_its_hosts: false,
            publishes_events: false,
            has_server_a_node: false,
            models: vec!["demo".into()],
            api_key: None,
            max_model_len: 1 << 20,
            kv_tokens: 16_000_000,
            context_parallel: 1,
            max_new_tokens: u64::MAX,
            caches_prefixes: true,
            is_hybrid: false,
            has_mamba: false,
            cache_dtype: "auto",
            block_size: 16,
            kv_heads: 1,
            template: "",
            checksums: false,
            is_in_dev_mode: false,
            max_num_seqs: 1024,
            speculates: false,
            noise: Noise::default(),
            splits_characters: false,
            rust_front_end: false,
            reply_padding: 0,
            keeps_stats: true,
            defer_timeout: Duration::from_secs(60),
            step: Duration::ZERO,
            ping_every: Duration::from_secs(3),
            keep_alive: None,
        }
    }

    pub(super) fn block_bytes(&self) -> u64 {
        self.block_size * 512 * u64::from(self.kv_heads.div_ceil(self.tp))
    }

    pub(super) fn head(&self) -> String {
        self.host_name.clone().unwrap_or_else(|| self.hosts[0].to_string())
    }

    pub(super) fn host_list(&self) -> Vec<String> {
        self.hosts.iter().map(ToString::to_string).collect()
    }

    pub(super) fn dp_local(&self) -> u32 {
        if self.dp > 1 { self.dp / self.hosts.len() as u32 } else { 1 }
    }

    /// The ports that one node takes, from each base port up.
    pub(super) fn ports(&self) -> u16 {
        (self.dp_local() * self.tp) as u16
    }

    /// The DP ranks that a node's HTTP server has.
    pub(super) fn ranks_at(&self, node: u32) -> std::ops::Range<u32> {
        let count = if self.has_server_a_node { self.dp_local() } else { self.dp };
        node * count..(node + 1) * count
    }

    pub(super) fn spans_tp(&self) -> bool {
        self.dp == 1 && self.hosts.len() > 1
    }

    pub(super) fn pod_host(&self, rank: u32) -> String {
        match (rank / self.dp_local()) as usize {
            0 => self.head(),
            pod => self.hosts[pod].to_string(),
        }
    }
}
