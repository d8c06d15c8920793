//! Which settings a reload can change, and which need a restart.

use Effect::{Live, LiveOnceSet, Restart};

use super::settings::Layer;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Effect {
    /// It is read from the current `Config` at each use.
    Live,
    /// Its value is live, but whether it has one decided at start how a port is guarded.
    LiveOnceSet,
    /// A socket, a thread, the scheduler or an exporter was built from it at start.
    Restart,
}

pub const EFFECTS: &[(&str, Effect)] = &[
    ("host", Restart),
    ("port", Restart),
    ("service_discovery_port", Restart),
    ("listen_backlog", Restart),
    ("threads", Restart),
    ("peer", Restart),
    ("engine_version", Live),
    ("write_order", Live),
    ("split_remote_media", Live),
    ("defer_timeout_secs", Restart),
    ("forget_after_secs", Live),
    ("policy", Restart),
    ("prefill_policy", Restart),
    ("decode_policy", Restart),
    ("append_on_decode", Restart),
    ("max_decode_sequences", Restart),
    ("max_attempts", Live),
    ("target_ttft_ms", Live),
    ("target_tpot_ms", Live),
    ("resume_streams", Live),
    ("verify_interval_secs", Restart),
    ("state_dir", Restart),
    ("pair_wait_secs", Live),
    ("queue_timeout_secs", Live),
    ("connect_timeout_secs", Live),
    ("prefill_timeout_secs", Live),
    ("first_token_timeout_secs", Live),
    ("stream_idle_timeout_secs", Live),
    ("sse_keep_alive_secs", Live),
    ("request_timeout_secs", Live),
    ("client_timeout_secs", Live),
    ("shutdown_delay_secs", Live),
    ("shutdown_timeout_secs", Live),
    ("max_payload_size", Live),
    ("max_buffered_bytes", Restart),
    ("max_json_depth", Live),
    ("max_sequences", Live),
    ("max_queued_requests", Restart),
    ("max_concurrent_requests", Live),
    ("max_instances", Live),
    ("max_ping_bytes", Live),
    ("api_key", Live),
    ("api_key_file", Live),
    ("engine_api_key", Live),
    ("engine_api_key_file", Live),
    ("admin_key", Live),
    ("admin_key_file", Live),
    ("allow_instance", LiveOnceSet),
    ("tls_cert", LiveOnceSet),
    ("tls_key", LiveOnceSet),
    ("cors_origin", Restart),
    ("log_level", Live),
    ("log_format", Restart),
    ("access_log", Live),
    ("prometheus_port", Restart),
    ("prometheus_host", Restart),
    ("otlp_endpoint", Restart),
    ("vllm_pd_disaggregation", Restart),
    ("vllm_discovery_address", Restart),
    ("kv_connector", Live),
    ("prefill", Live),
    ("decode", Live),
    ("intra_node_data_parallel_size", Live),
];

/// The values that a later reload may have to keep. No key is among them.
pub fn fixed_part(values: &Layer) -> Layer {
    let keys = EFFECTS.iter().filter(|(_, effect)| *effect != Live);
    let fixed = keys.filter_map(|(key, _)| values.get_key_value(*key));
    fixed.map(|(key, value)| (key.clone(), value.clone())).collect()
}

/// Undoes each change in `wanted` that needs a restart, and names those settings.
pub fn keep_fixed(wanted: &mut Layer, running: &Layer) -> Vec<&'static str> {
    let mut kept = Vec::new();
    for &(key, effect) in EFFECTS {
        let needs_restart = match effect {
            Live => false,
            LiveOnceSet => wanted.contains_key(key) != running.contains_key(key),
            Restart => wanted.get(key) != running.get(key),
        };
        if needs_restart {
            wanted.remove(key);
            wanted.extend(running.get(key).map(|value| (key.to_owned(), value.clone())));
            kept.push(key);
        }
    }
    kept
}

#[cfg(test)]
mod tests {
    use super::super::Settings;
    use super::*;

    #[test]
    fn every_setting_is_in_the_table_once() {
        let command = Settings::command();
        let settings: Vec<_> = command.get_arguments().map(|x| x.get_id().as_str()).collect();
        assert_eq!(EFFECTS.iter().map(|(key, _)| *key).collect::<Vec<_>>(), settings);
    }
}
