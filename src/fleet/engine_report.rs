//! The few figures that the proxy reads from an engine's `/metrics`.

use std::collections::BTreeMap;

/// More series than this are not DP ranks.
const MAX_RANKS: u64 = 1024;

/// One DP rank's figures. vLLM updates them at each step, so a rank that has hung repeats them.
#[derive(Debug, Clone, Copy, Default, PartialEq)]
pub struct RankReport {
    /// Requests that are not yet scheduled. `None` when the engine keeps no statistics.
    pub waiting: Option<u64>,
    /// Those of them that wait for KV, an adapter or a grammar, and not for their turn.
    pub deferred: u64,
    pub running: Option<u64>,
    /// Tokens processed so far.
    pub work_done: Option<u64>,
    /// Billionths of its KV cache. Of a long prompt, nothing else shows each chunk.
    pub kv_usage: Option<u64>,
    pub cache: Option<CacheCounts>,
    /// The two parts of `work_done`. A decode counts the prompts that it was handed, too.
    pub prompt_tokens: Option<u64>,
    pub generation_tokens: Option<u64>,
    /// Prompt tokens that a connector supplied: a host cache on a prefill, a transfer on a decode.
    pub external_hits: u64,
}

impl RankReport {
    /// How much of its KV cache is in use, from 0 to 1.
    pub fn kv_share(&self) -> Option<f64> {
        self.kv_usage.map(|billionths| (billionths as f64 / 1e9).min(1.0))
    }
}

/// The prompt tokens that a rank has looked up in its own prefix cache so far, and those it found.
#[derive(Debug, Clone, Copy, Default, PartialEq)]
pub struct CacheCounts {
    pub queries: u64,
    pub hits: u64,
}

/// What an instance says of its KV cache.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub struct KvCapacity {
    /// The tokens that one DP rank holds, which vLLM states from 0.24.
    pub rank_tokens: Option<u64>,
    /// Blocks times their size. Only a guide: it is summed over DP ranks, too low with context
    /// parallelism, and wrong either way for hybrid models.
    pub block_tokens: Option<u64>,
    pub is_prefix_caching_off: bool,
    /// Its model has Mamba layers, whose state is cached only at some points of a prompt.
    pub has_mamba: bool,
}

/// How an instance stores KV. No connector converts between two of these.
#[derive(Debug, Clone, Default, PartialEq, Eq, Hash)]
pub struct KvFormat {
    pub dtype: Option<String>,
    pub block_size: Option<u64>,
}

#[derive(Debug, Default, PartialEq)]
pub struct EngineReport {
    pub capacity: Option<KvCapacity>,
    pub kv_format: Option<KvFormat>,
    /// It runs speculative decoding.
    pub speculates: bool,
    /// When its API server started, in seconds. It is absent when there are several.
    pub started: Option<u64>,
    /// The requests that all its API servers have answered, counted even with no statistics.
    pub http_requests: Option<u64>,
    pub ranks: BTreeMap<u32, RankReport>,
}

fn text_label<'a>(labels: &'a str, name: &str) -> Option<&'a str> {
    let mut pairs = labels.split(',').filter_map(|pair| pair.split_once('='));
    Some(pairs.find(|(key, _)| key.trim() == name)?.1.trim_matches('"'))
}

fn label(labels: &str, name: &str) -> Option<u64> {
    text_label(labels, name)?.parse().ok()
}

fn kv_format(labels: &str) -> KvFormat {
    let is_name =
        |x: &&str| x.len() <= 32 && x.bytes().all(|x| x.is_ascii_alphanumeric() || x == b'_');
    let dtype = text_label(labels, "cache_dtype").filter(is_name).filter(|x| *x != "None");
    KvFormat { dtype: dtype.map(Into::into), block_size: label(labels, "block_size") }
}

fn sample(line: &str) -> Option<(&str, &str, f64)> {
    let is_of_server = line.starts_with("process_") || line.starts_with("http_requests_total");
    let line = line.strip_prefix("vllm:").or(is_of_server.then_some(line))?;
    let (series, value) = line.rsplit_once(' ')?;
    let (name, labels) = series.trim_end_matches('}').split_once('{').unwrap_or((series, ""));
    Some((name, labels, value.parse().ok()?))
}

fn capacity(labels: &str) -> KvCapacity {
    let positive = |name| label(labels, name).filter(|number| *number > 0);
    let blocks = positive("num_gpu_blocks").zip(positive("block_size"));
    KvCapacity {
        rank_tokens: positive("kv_cache_size_tokens"),
        block_tokens: blocks.map(|(count, size)| count.saturating_mul(size)),
        has_mamba: positive("mamba_block_size").is_some(),
        is_prefix_caching_off: labels.contains("enable_prefix_caching=\"False\""),
    }
}

impl EngineReport {
    fn rank(&mut self, labels: &str) -> &mut RankReport {
        let rank = label(labels, "engine").unwrap_or(0).min(MAX_RANKS);
        self.ranks.entry(rank as u32).or_default()
    }

    pub fn parse(text: &str) -> Self {
        let mut report = Self::default();
        for (name, labels, exact) in text.lines().filter_map(sample) {
            let value = exact as u64;
            match name {
                "process_start_time_seconds" => report.started = Some(value),
                "http_requests_total" => {
                    report.http_requests =
                        Some(report.http_requests.unwrap_or(0).saturating_add(value))
                }
                "kv_cache_usage_perc" => report.rank(labels).kv_usage = Some((exact * 1e9) as u64),
                "cache_config_info" => {
                    report.capacity = Some(capacity(labels));
                    report.kv_format = Some(kv_format(labels));
                }
                "spec_decode_num_drafts_total" => report.speculates = true,
                "num_requests_waiting" => report.rank(labels).waiting = Some(value),
                "num_requests_running" => report.rank(labels).running = Some(value),
                "num_requests_waiting_by_reason" if labels.contains("reason=\"deferred\"") => {
                    report.rank(labels).deferred = value
                }
                "prefix_cache_queries_total" => {
                    report.rank(labels).cache.get_or_insert_default().queries = value
                }
                "prefix_cache_hits_total" => {
                    report.rank(labels).cache.get_or_insert_default().hits = value
                }
                "external_prefix_cache_hits_total" => report.rank(labels).external_hits = value,

                "prompt_tokens_total" => report.rank(labels).prompt_tokens = Some(value),
                "generation_tokens_total" => report.rank(labels).generation_tokens = Some(value),
                _ => {}
            }
        }
        for rank in report.ranks.values_mut() {
            let parts = [rank.prompt_tokens, rank.generation_tokens];
            rank.work_done = parts.into_iter().flatten().reduce(u64::wrapping_add);
        }
        report
    }

    /// Tokens processed so far, on all ranks.
    pub fn work_done(&self) -> Option<u64> {
        self.ranks.values().filter_map(|rank| rank.work_done).reduce(u64::wrapping_add)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn figures_are_read_by_rank() {
        let report = EngineReport::parse(
            "# HELP vllm:num_requests_waiting 9\n\
             vllm:num_requests_waiting{engine=\"1\",model_name=\"a b\"} 3.0\n\
             vllm:num_requests_running{engine=\"1\"} 5.0\n\
             vllm:num_requests_waiting_by_reason{engine=\"1\",reason=\"deferred\"} 2.0\n\
             vllm:prefix_cache_queries_total{engine=\"1\"} 9.0\n\
             vllm:prefix_cache_hits_total{engine=\"1\"} 4.0\n\
             vllm:external_prefix_cache_hits_total{engine=\"1\"} 5.0\n\
             vllm:prompt_tokens_total{engine=\"1\"} 7.0\n\
             vllm:iteration_tokens_total_count{engine=\"1\"} 6.0\n\
             vllm:generation_tokens_total{engine=\"0\"} 1.5e+06\n",
        );
        let second = RankReport {
            kv_usage: None,
            waiting: Some(3),
            deferred: 2,
            running: Some(5),
            work_done: Some(7),
            cache: Some(CacheCounts { queries: 9, hits: 4 }),
            prompt_tokens: Some(7),
            generation_tokens: None,
            external_hits: 5,
        };
        assert_eq!(report.ranks[&1], second);
        assert_eq!(report.ranks[&0].waiting, None);
        assert_eq!(report.work_done(), Some(1_500_007));
    }

    #[test]
    fn only_a_stated_capacity_is_a_ranks() {
        for (stated, rank_tokens) in [("256000", Some(256_000)), ("None", None), ("0", None)] {
            let line = format!(
                "vllm:cache_config_info{{mamba_block_size=\"9\",block_size=\"16\",\
                 kv_cache_size_tokens=\"{stated}\",num_gpu_blocks=\"2000\"}} 1.0"
            );
            let expected = KvCapacity {
                rank_tokens,
                block_tokens: Some(32_000),
                is_prefix_caching_off: false,
                has_mamba: true,
            };
            assert_eq!(EngineReport::parse(&line).capacity, Some(expected));
        }
    }
}
