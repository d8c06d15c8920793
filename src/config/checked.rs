//! Settings that have been checked together.

use std::sync::Arc;

use http::HeaderValue;

use super::error::ConfigError;
use super::router::RouterLine;
use super::settings::{Settings, WriteOrder};
use super::stray_variables::StrayVariable;
use super::tenant::Tenant;
use super::values::Secret;
use super::{settings, tenant};
use crate::fleet::{InstanceSettings, KeySource};
use crate::moriio::{Host, HttpAddress, Registration};
use crate::schedule::{self, Targets};

pub const DEFAULT_PORT: u16 = 10001;
const VLLM_ROUTER_PORT: u16 = 30000;
/// Where vllm-router serves HTTP, and metrics, unless it is told otherwise for each.
pub(super) const VLLM_ROUTER_HOST: &str = "127.0.0.1";

/// Settings that have been checked together, with their keys read.
#[derive(Debug)]
pub struct Config {
    pub settings: Settings,
    pub instances: Vec<InstanceSettings>,
    pub tenants: Vec<Arc<Tenant>>,
    pub api_key: Option<Secret>,
    pub admin_key: Option<Secret>,
    /// Replaces the client's `Authorization` on the way to an engine.
    pub engine_authorization: Option<HeaderValue>,
    /// `None` when engines are sent each client's own key.
    pub engine_key_source: Option<KeySource>,
    pub(super) router_line: RouterLine,
    pub(super) stray_variables: Vec<StrayVariable>,
    /// The settings that a reload may have to keep, as they were written.
    pub(super) fixed: settings::Layer,
}

impl Config {
    /// `openai_key` is `OPENAI_API_KEY`, from which the toy proxy takes the engines' key.
    pub(super) fn new(
        settings: Settings,
        instances: Vec<InstanceSettings>,
        tenants: Vec<tenant::TenantSettings>,
        openai_key: Option<String>,
        router_line: RouterLine,
        stray_variables: Vec<StrayVariable>,
        fixed: settings::Layer,
    ) -> Result<Self, ConfigError> {
        if settings.tls_cert.is_some() != settings.tls_key.is_some() {
            return Err(ConfigError::IncompleteTls);
        }
        if settings.max_buffered_bytes < settings.max_payload_size {
            return Err(ConfigError::BufferBelowPayload);
        }
        let api_key = Secret::from_either("api_key", &settings.api_key, &settings.api_key_file)?;
        let admin_key =
            Secret::from_either("admin_key", &settings.admin_key, &settings.admin_key_file)?;
        let engine_key = Secret::from_either(
            "engine_api_key",
            &settings.engine_api_key,
            &settings.engine_api_key_file,
        )?;
        let openai_key = openai_key.filter(|key| !key.trim().is_empty()).map(|key| key.parse());
        let sources = [
            (engine_key.is_some(), KeySource::EngineApiKey),
            (api_key.is_some(), KeySource::ApiKey),
            (openai_key.is_some(), KeySource::OpenAiVariable),
            (!tenants.is_empty(), KeySource::Nowhere),
        ];
        let engine_key_source = sources.into_iter().find_map(|(is_set, x)| is_set.then_some(x));
        let engine_key = match engine_key.or_else(|| api_key.clone()) {
            None => openai_key.transpose().map_err(ConfigError::InvalidOpenAiKey)?,
            key => key,
        };
        let engine_authorization = engine_key.as_ref().and_then(Secret::bearer);
        let tenants = Tenant::read_all(tenants, [&api_key, &admin_key])?;
        let config = Self {
            settings,
            instances,
            tenants,
            api_key,
            admin_key,
            engine_authorization,
            engine_key_source,
            router_line,
            stray_variables,
            fixed,
        };
        config
            .stray_variables
            .iter()
            .try_for_each(|stray| stray.refuse_if_open(&config.settings, config.requires_key()))?;
        Ok(config)
    }

    pub fn requires_key(&self) -> bool {
        self.api_key.is_some() || !self.tenants.is_empty()
    }

    pub fn port(&self) -> u16 {
        let default =
            if self.settings.vllm_pd_disaggregation { VLLM_ROUTER_PORT } else { DEFAULT_PORT };
        self.settings.port.unwrap_or(default)
    }

    pub fn is_from_router_line(&self) -> bool {
        self.router_line.recognized
    }

    pub fn metrics_host(&self) -> Host {
        let as_the_router =
            || VLLM_ROUTER_HOST.parse().ok().filter(|_| self.router_line.recognized);
        let own = self.settings.prometheus_host.clone().or_else(as_the_router);
        own.unwrap_or_else(|| self.settings.host.clone())
    }

    /// Names the lock that `next` would take off. A file can lose a line by accident.
    pub(super) fn lock_lost_in(&self, next: &Self) -> Option<&'static str> {
        let lost = [
            (self.requires_key() && !next.requires_key(), "api_key or tenant"),
            (self.admin_key.is_some() && next.admin_key.is_none(), "admin_key"),
        ];
        lost.into_iter().find_map(|(is_lost, lock)| is_lost.then_some(lock))
    }

    pub fn discovery_address(&self) -> (&Host, u16) {
        match &self.settings.vllm_discovery_address {
            Some(address) => (&address.host, address.port.get()),
            None => (&self.settings.host, self.settings.service_discovery_port),
        }
    }

    pub fn instance(&self, address: &HttpAddress) -> Option<&InstanceSettings> {
        self.instances.iter().find(|instance| instance.address == *address)
    }

    /// Whether a table with a role says just this.
    pub fn lists(&self, registration: &Registration) -> bool {
        self.instance(&registration.http).is_some_and(|table| table.lists(registration))
    }

    /// `None` leaves it to the engines' versions.
    pub fn writes_in_sequence(&self) -> Option<bool> {
        let order = self.settings.write_order;
        (order != WriteOrder::Auto).then_some(order == WriteOrder::InSequence)
    }

    pub fn uses_sessions(&self) -> bool {
        let options = self.scheduling();
        [options.prefill_policy, options.decode_policy].contains(&schedule::Policy::ConsistentHash)
    }

    pub fn targets(&self, tenant: Option<&Tenant>) -> Targets {
        let own = tenant
            .map(|x| Targets::of_millis(x.settings.target_ttft_ms, x.settings.target_tpot_ms));
        own.unwrap_or_default()
            .or(Targets::of_millis(self.settings.target_ttft_ms, self.settings.target_tpot_ms))
    }

    pub fn strictest_targets(&self) -> Targets {
        self.tenants
            .iter()
            .map(|x| self.targets(Some(x)))
            .fold(self.targets(None), Targets::strictest)
    }

    pub fn scheduling(&self) -> schedule::Options {
        let s = &self.settings;
        schedule::Options {
            prefill_policy: s.prefill_policy.unwrap_or(s.policy),
            decode_policy: s.decode_policy.unwrap_or(s.policy),
            append_on_decode: s.append_on_decode,
            max_queued: s.max_queued_requests.get(),
            max_sequences: s.max_decode_sequences.map(Into::into),
            defer_timeout: s.defer_timeout_secs.0,
            checks: s.check_pace(),
            targets: self.strictest_targets(),
            params: Default::default(),
        }
    }
}
