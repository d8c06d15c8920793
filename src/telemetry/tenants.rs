//! Each tenant's series. Their labels are names from the config file, and never a client's text.

use std::collections::BTreeSet;
use std::sync::Arc;

use parking_lot::Mutex;
use prometheus_client::metrics::counter::Counter;
use prometheus_client::metrics::family::Family;
use prometheus_client::metrics::gauge::Gauge;
use prometheus_client::metrics::histogram::Histogram;
use prometheus_client::registry::Registry;
use serde::{Deserialize, Serialize};

use super::Outcome;
use super::series::{SECONDS, add};
use crate::config::Tenant;

type TenantLabels<const N: usize> = [(&'static str, String); N];

/// One tenant's. They last through a reload, so its requests in flight still count after one.
pub struct TenantSeries {
    pub in_flight: Gauge,
    /// An estimate of the prompts in flight, kept only under `max_tokens_per_minute`.
    pub promised_tokens: Gauge,
    pub prompt_tokens: Counter,
    pub output_tokens: Counter,
    pub first_token: Histogram,
}

/// A tenant, as `/workers` shows it. The last five are totals since the proxy started.
#[derive(Debug, Serialize, Deserialize)]
pub struct TenantStatus {
    name: String,
    priority: i32,
    weight: f64,
    max_concurrent_requests: Option<usize>,
    in_flight: i64,
    requests: u64,
    refused: u64,
    failed: u64,
    prompt_tokens: u64,
    output_tokens: u64,
}

pub struct TenantMetrics {
    names: Mutex<BTreeSet<Arc<str>>>,
    requests: Family<TenantLabels<2>, Counter>,
    in_flight: Family<TenantLabels<1>, Gauge>,
    promised_tokens: Family<TenantLabels<1>, Gauge>,
    prompt_tokens: Family<TenantLabels<1>, Counter>,
    output_tokens: Family<TenantLabels<1>, Counter>,
    first_token: Family<TenantLabels<1>, Histogram>,
}

fn outcome_labels(name: &str, outcome: Outcome) -> TenantLabels<2> {
    [("tenant", name.into()), ("outcome", outcome.name().into())]
}

impl TenantMetrics {
    pub fn new(r: &mut Registry) -> Self {
        let histograms: Family<_, _> = Family::new_with_constructor(|| Histogram::new(SECONDS));
        Self {
            names: Mutex::default(),
            promised_tokens: Family::default(),
            requests: add(r, "tenant_requests", "A tenant's finished requests", Family::default()),
            in_flight: add(
                r,
                "tenant_requests_in_flight",
                "A tenant's requests being served or waiting",
                Family::default(),
            ),
            prompt_tokens: add(
                r,
                "tenant_prompt_tokens",
                "Prompt tokens of a tenant's finished requests, as engines count them",
                Family::default(),
            ),
            output_tokens: add(
                r,
                "tenant_output_tokens",
                "Output tokens of a tenant's finished requests, as engines count them",
                Family::default(),
            ),
            first_token: add(
                r,
                "tenant_time_to_first_token_seconds",
                "Time to the first token of a tenant's streams",
                histograms,
            ),
        }
    }

    pub fn of(&self, tenant: &Tenant) -> TenantSeries {
        let name = &tenant.settings.name;
        // A series that appears only with its first failure hides that failure from `rate`.
        if self.names.lock().insert(name.clone()) {
            for outcome in Outcome::ALL {
                drop(self.requests.get_or_create(&outcome_labels(name, outcome)));
            }
        }
        let labels = [("tenant", name.to_string())];
        TenantSeries {
            in_flight: self.in_flight.get_or_create_owned(&labels),
            promised_tokens: self.promised_tokens.get_or_create_owned(&labels),
            prompt_tokens: self.prompt_tokens.get_or_create_owned(&labels),
            output_tokens: self.output_tokens.get_or_create_owned(&labels),
            first_token: self.first_token.get_or_create_owned(&labels),
        }
    }

    pub fn status_of(&self, tenant: &Tenant) -> TenantStatus {
        let (series, settings) = (self.of(tenant), &tenant.settings);
        let count =
            |outcome| self.requests.get_or_create(&outcome_labels(&settings.name, outcome)).get();
        TenantStatus {
            name: settings.name.to_string(),
            priority: settings.priority,
            weight: settings.weight,
            max_concurrent_requests: settings.max_concurrent_requests.map(Into::into),
            in_flight: series.in_flight.get(),
            requests: Outcome::ALL.into_iter().map(count).sum(),
            refused: count(Outcome::Overloaded) + count(Outcome::Limited),
            failed: count(Outcome::Error),
            prompt_tokens: series.prompt_tokens.get(),
            output_tokens: series.output_tokens.get(),
        }
    }

    pub fn record_outcome(&self, tenant: &Tenant, outcome: Outcome) {
        self.requests.get_or_create(&outcome_labels(&tenant.settings.name, outcome)).inc();
    }

    /// Gives each of these its series. Those of a tenant that has been removed go once it is idle.
    pub fn follow(&self, tenants: &[Arc<Tenant>]) {
        tenants.iter().for_each(|tenant| drop(self.of(tenant)));
        let listed: BTreeSet<_> = tenants.iter().map(|tenant| &tenant.settings.name).collect();
        self.names.lock().retain(|name| {
            let labels = [("tenant", name.to_string())];
            if listed.contains(name) || self.in_flight.get_or_create(&labels).get() > 0 {
                return true;
            }
            for outcome in Outcome::ALL {
                self.requests.remove(&outcome_labels(name, outcome));
            }
            self.in_flight.remove(&labels);
            self.promised_tokens.remove(&labels);
            self.prompt_tokens.remove(&labels);
            self.output_tokens.remove(&labels);
            self.first_token.remove(&labels);
            false
        });
    }
}
