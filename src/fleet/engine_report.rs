//! The few figures that the proxy reads from an engine's `/metrics`.

use std::collections::BTreeMap;

/// More series than this are not DP ranks.
const MAX_RANKS: u32 = 1024;

#[derive(Debug, Clone, Copy, Default, PartialEq)]
pub struct EngineQueue {
    /// Requests that are not yet scheduled.
    pub waiting: u64,
    /// Those of them that wait for KV, an adapter or a grammar, and not for their turn.
    pub blocked: u64,
}

#[derive(Debug, Default, PartialEq)]
pub struct EngineReport {
    /// KV capacity of one DP rank.
    pub kv_tokens: Option<u64>,
    /// By DP rank.
    pub queues: BTreeMap<u32, EngineQueue>,
    /// Tokens processed so far, on all ranks. It stands still in an engine that has hung.
    pub work_done: Option<u64>,
}

fn label(labels: &str, name: &str) -> Option<u64> {
    let mut pairs = labels.split(',').filter_map(|pair| pair.split_once('='));
    pairs.find(|(key, _)| key.trim() == name)?.1.trim_matches('"').parse().ok()
}

fn sample(line: &str) -> Option<(&str, &str, u64)> {
    let (series, value) = line.strip_prefix("vllm:")?.rsplit_once(' ')?;
    let (name, labels) = series.trim_end_matches('}').split_once('{').unwrap_or((series, ""));
    Some((name, labels, value.parse::<f64>().ok()? as u64))
}

impl EngineReport {
    fn queue(&mut self, labels: &str) -> &mut EngineQueue {
        let rank = label(labels, "engine").unwrap_or(0).min(MAX_RANKS.into());
        self.queues.entry(rank as u32).or_default()
    }
    pub fn parse(text: &str) -> Self {
        let mut report = Self::default();
        for (name, labels, value) in text.lines().filter_map(sample) {
            match name {
                "cache_config_info" => {
                    let blocks = label(labels, "num_gpu_blocks").zip(label(labels, "block_size"));
                    let tokens = blocks.map(|(count, size)| count.saturating_mul(size));
                    report.kv_tokens = tokens.filter(|tokens| *tokens > 0).or(report.kv_tokens);
                }
                "num_requests_waiting" => report.queue(labels).waiting = value,
                "num_requests_waiting_by_reason" if labels.contains("reason=\"deferred\"") => {
                    report.queue(labels).blocked = value
                }
                "generation_tokens_total" | "prompt_tokens_total" => {
                    report.work_done = Some(report.work_done.unwrap_or(0).wrapping_add(value));
                }
                _ => {}
            }
        }
        report
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn figures_are_read_by_rank() {
        let report = EngineReport::parse(
            "# HELP vllm:num_requests_waiting 9\n\
             vllm:cache_config_info{mamba_block_size=\"9\",block_size=\"16\",num_gpu_blocks=\"100\"} 1.0\n\
             vllm:num_requests_waiting{engine=\"1\",model_name=\"a b\"} 3.0\n\
             vllm:num_requests_waiting_by_reason{engine=\"1\",reason=\"deferred\"} 2.0\n\
             vllm:generation_tokens_total{engine=\"0\"} 1.5e+06\n",
        );
        let queues = BTreeMap::from([(1, EngineQueue { waiting: 3, blocked: 2 })]);
        assert_eq!(
            report,
            EngineReport { kv_tokens: Some(1600), queues, work_done: Some(1_500_000) }
        );
    }
}
