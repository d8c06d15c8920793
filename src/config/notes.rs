//! What an operator is told about the settings at start.
//!
//! Launch scripts count lines with `Add Prefill`, `Registered Decode` and the like, so no note may
//! have those words.

use super::Config;
use super::router::DP_SIZES;
use crate::schedule::Policy;

const NO_KV_PORTS: &str = "a URL lacks the KV ports. For an engine that does not ping, write an [[instance]] table with a role";
const IDLE_METRICS_HOST: &str =
    "--prometheus-host has no effect without --prometheus-port: /metrics is on the main port";
impl Config {
    /// Those of the warnings that `/workers` shows too, as they cannot have been meant.
    pub fn mistakes(&self) -> impl Iterator<Item = String> {
        let strays = self.stray_variables.iter().filter(|stray| stray.is_surely_a_mistake());
        strays
            .filter_map(|stray| {
                stray.warning(self.requires_key(), self.engine_authorization.is_some())
            })
            .chain(self.router_line.dropped_keys.clone())
    }

    /// One for each flag or variable that has no effect, or a different one than in vllm-router.
    pub fn warnings(&self) -> Vec<String> {
        let settings = &self.settings;
        let line = &self.router_line;
        let idle = [
            (!settings.prefill.is_empty(), "--prefill", NO_KV_PORTS),
            (!settings.decode.is_empty(), "--decode", NO_KV_PORTS),
            (
                settings.intra_node_data_parallel_size.is_some(),
                "--intra-node-data-parallel-size",
                DP_SIZES,
            ),
        ];
        let used = idle.into_iter().filter(|(used, ..)| *used);
        let mut warnings: Vec<_> =
            used.map(|(_, flag, reason)| format!("{flag} has no effect: {reason}")).collect();
        if settings.prometheus_host.is_some() && settings.prometheus_port.is_none() {
            warnings.push(IDLE_METRICS_HOST.into());
        }
        warnings.extend(line.warnings.iter().cloned());
        warnings.extend(line.dropped_keys.iter().cloned());
        warnings.extend(self.stray_variables.iter().filter_map(|stray| {
            stray.warning(self.requires_key(), self.engine_authorization.is_some())
        }));
        warnings
    }

    /// What the default policy would do for each role that is pinned to another.
    pub fn policy_advice(&self) -> Option<String> {
        let options = self.scheduling();
        let roles = [
            (
                options.prefill_policy,
                "choose prefill by cached prefix and queued tokens, with short prompts first",
            ),
            (options.decode_policy, "choose decode by its load in tokens"),
        ];
        let pinned = roles.into_iter().filter(|(policy, _)| *policy != Policy::CacheAware);
        let gains: Vec<_> = pinned.map(|(_, gain)| gain).collect();
        (!gains.is_empty()).then(|| {
            format!("a policy is pinned; left out, cache_aware would {}", gains.join(", and "))
        })
    }
}
