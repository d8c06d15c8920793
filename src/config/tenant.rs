//! A `[[tenant]]` table: a team with a key of its own, and its claim on the fleet.

use std::num::{NonZeroU32, NonZeroU64, NonZeroUsize};
use std::path::PathBuf;
use std::sync::Arc;

use serde::{Deserialize, Deserializer, de};

use super::{ConfigError, Secret};
use crate::schedule::TenantId;

const LONGEST_NAME: usize = 64;
const WEIGHTS: std::ops::RangeInclusive<f64> = 0.001..=1_000_000.0;

#[derive(Debug, Clone, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct TenantSettings {
    #[serde(deserialize_with = "name")]
    pub name: Arc<str>,
    #[serde(default, deserialize_with = "key")]
    pub key: Option<Secret>,
    pub key_file: Option<PathBuf>,
    /// For while its clients move from one key to another.
    #[serde(default, deserialize_with = "key")]
    pub second_key: Option<Secret>,
    pub second_key_file: Option<PathBuf>,
    /// As in vLLM, the lowest goes first.
    #[serde(default)]
    pub priority: i32,
    #[serde(default = "default_weight", deserialize_with = "weight")]
    pub weight: f64,
    pub max_concurrent_requests: Option<NonZeroUsize>,
    pub max_tokens_per_minute: Option<NonZeroU64>,
    pub target_ttft_ms: Option<NonZeroU32>,
    pub target_tpot_ms: Option<NonZeroU32>,
}

/// It goes into labels and log lines as it is.
fn name<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Arc<str>, D::Error> {
    let name = String::deserialize(deserializer)?;
    let is_plain = name.chars().all(|x| x.is_alphanumeric() || "-_.@/ ".contains(x));
    match is_plain && (1..=LONGEST_NAME).contains(&name.trim().chars().count()) {
        true => Ok(name.trim().into()),
        false => Err(de::Error::custom(format!(
            "expected 1 to {LONGEST_NAME} letters, digits, spaces or any of -_.@/"
        ))),
    }
}

/// Serde's own message for a wrong type would quote the value.
fn key<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Option<Secret>, D::Error> {
    let value = toml::Value::deserialize(deserializer)?;
    let text = value.as_str().ok_or_else(|| de::Error::custom("expected a string, in quotes"))?;
    text.parse().map(Some).map_err(de::Error::custom)
}

fn default_weight() -> f64 {
    1.0
}

fn weight<'de, D: Deserializer<'de>>(deserializer: D) -> Result<f64, D::Error> {
    let expected = || format!("expected a number from {} to {}", WEIGHTS.start(), WEIGHTS.end());
    let weight = f64::deserialize(deserializer)?;
    WEIGHTS.contains(&weight).then_some(weight).ok_or_else(|| de::Error::custom(expected()))
}

/// A tenant whose keys have been read.
#[derive(Debug)]
pub struct Tenant {
    pub id: TenantId,
    pub keys: Vec<Secret>,
    pub settings: TenantSettings,
}

impl Tenant {
    fn new(settings: TenantSettings) -> Result<Self, ConfigError> {
        let name = &settings.name;
        let read = || {
            let first = Secret::from_either("key", &settings.key, &settings.key_file)?;
            let second =
                Secret::from_either("second_key", &settings.second_key, &settings.second_key_file)?;
            Ok([first.ok_or(ConfigError::NoTenantKey)?].into_iter().chain(second).collect())
        };
        let keys = read().map_err(|error| ConfigError::InvalidTenant {
            name: name.clone(),
            source: Box::new(error),
        })?;
        Ok(Self { id: TenantId::of(name), keys, settings })
    }

    /// `other_keys` are those that belong to no tenant. A key must tell whose a request is.
    pub fn read_all(
        tables: Vec<TenantSettings>,
        other_keys: [&Option<Secret>; 2],
    ) -> Result<Vec<Arc<Self>>, ConfigError> {
        let mut tenants: Vec<Arc<Self>> = Vec::new();
        for settings in tables {
            let tenant = Self::new(settings)?;
            let earlier = tenants.iter().flat_map(|earlier| &earlier.keys);
            if earlier.chain(other_keys.into_iter().flatten()).any(|key| tenant.keys.contains(key))
            {
                return Err(ConfigError::SharedKey(tenant.settings.name));
            }
            tenants.push(Arc::new(tenant));
        }
        Ok(tenants)
    }
}
