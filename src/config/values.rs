//! The types of single settings.

use std::fmt;
use std::net::IpAddr;
use std::path::PathBuf;
use std::str::FromStr;
use std::time::Duration;

use http::HeaderValue;
use ipnet::IpNet;
use subtle::ConstantTimeEq;
use tracing::level_filters::LevelFilter;

use super::error::InvalidSecret;
use super::{ConfigError, text};

/// Long enough to mean never, and short enough to add to any instant.
const LONGEST: Duration = Duration::from_secs(10 * 365 * 24 * 3600);

#[derive(Debug, Clone, Copy)]
pub struct Seconds(pub Duration);

impl FromStr for Seconds {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let seconds = text.parse().ok().and_then(|number| Duration::try_from_secs_f64(number).ok());
        seconds.map(|time| Self(time.min(LONGEST))).ok_or("expected seconds, such as 30 or 0.5")
    }
}

/// A deadline of 0 would fail every request, though some tools take it to mean none.
pub fn timeout(text: &str) -> Result<Seconds, &'static str> {
    let seconds: Seconds = text.parse()?;
    if seconds.0.is_zero() { Err("expected more than 0 seconds") } else { Ok(seconds) }
}

#[derive(Clone)]
pub struct Secret(String);

impl Secret {
    /// The key that `setting` gives, or the one in the file that `{setting}_file` names.
    pub fn from_either(
        setting: &'static str,
        key: &Option<Self>,
        file: &Option<PathBuf>,
    ) -> Result<Option<Self>, ConfigError> {
        let Some(path) = file else { return Ok(key.clone()) };
        if key.is_some() {
            return Err(ConfigError::KeyAndKeyFile { setting });
        }
        let text = text::read(path).map_err(|source| ConfigError::UnreadableKeyFile {
            setting,
            path: path.clone(),
            source,
        })?;
        let key = text.parse().map_err(|source| ConfigError::InvalidKeyFile {
            setting,
            path: path.clone(),
            source,
        })?;
        Ok(Some(key))
    }

    pub fn matches(&self, presented: &[u8]) -> bool {
        self.0.as_bytes().ct_eq(presented).into()
    }

    pub fn bearer(&self) -> Option<HeaderValue> {
        let mut value = HeaderValue::try_from(format!("Bearer {}", self.0)).ok()?;
        value.set_sensitive(true);
        Some(value)
    }
}

impl PartialEq for Secret {
    fn eq(&self, other: &Self) -> bool {
        self.matches(other.0.as_bytes())
    }
}

impl FromStr for Secret {
    type Err = InvalidSecret;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let key = text.trim();
        let usable = !key.is_empty() && key.bytes().all(|byte| (b' '..=b'~').contains(&byte));
        usable.then(|| Self(key.into())).ok_or(InvalidSecret)
    }
}

impl fmt::Debug for Secret {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("Secret(..)")
    }
}

pub fn network(text: &str) -> Result<IpNet, &'static str> {
    let single = || text.parse::<IpAddr>().map(IpNet::from);
    text.parse()
        .or_else(|_| single())
        .map_err(|_| "expected an address or a network, such as 10.0.0.0/8")
}

pub fn log_level(text: &str) -> Result<LevelFilter, &'static str> {
    match text.to_ascii_lowercase().as_str() {
        "error" | "critical" => Ok(LevelFilter::ERROR),
        "warn" | "warning" => Ok(LevelFilter::WARN),
        "info" => Ok(LevelFilter::INFO),
        "debug" | "trace" => Ok(LevelFilter::DEBUG),
        _ => Err("expected error, warn, info or debug"),
    }
}

pub fn origin(text: &str) -> Result<HeaderValue, &'static str> {
    let text = text.trim_end_matches('/');
    let value = HeaderValue::from_str(text).ok().filter(|_| text == "*" || text.contains("://"));
    value.ok_or("expected * or an origin, such as https://app.example")
}
