//! Addresses that are safe to put in a request id. An engine dies on one that it cannot parse.

use std::fmt;
use std::net::{IpAddr, Ipv6Addr};
use std::num::NonZeroU16;
use std::str::FromStr;
use std::sync::Arc;

/// What a value should have looked like.
#[derive(Debug, Clone, Copy, PartialEq, Eq, thiserror::Error)]
#[error("expected {0}")]
pub struct Expected(pub &'static str);

/// An IP address without brackets, or a host name. It needs no escaping in JSON or a header.
#[derive(Debug, Clone, PartialEq, Eq, Hash, PartialOrd, Ord, serde::Deserialize)]
#[serde(try_from = "String")]
pub struct Host(Arc<str>);

impl Host {
    pub fn as_str(&self) -> &str {
        &self.0
    }

    pub fn ip(&self) -> Option<IpAddr> {
        self.0.parse().ok()
    }
}

/// The engine cuts an id at `___…_addr_` and at `_` followed by 32 hex digits.
fn holds_id_marker(host: &str) -> bool {
    let hex_run = |part: &str| part.bytes().take_while(u8::is_ascii_hexdigit).count();
    host.contains("___") || host.split('_').skip(1).any(|part| hex_run(part) >= 32)
}

impl FromStr for Host {
    type Err = Expected;

    fn from_str(text: &str) -> Result<Self, Expected> {
        let bare = text.strip_prefix('[').and_then(|rest| rest.strip_suffix(']')).unwrap_or(text);
        if bare.parse::<Ipv6Addr>().is_ok() {
            return Ok(Self(bare.into()));
        }
        let allowed = |byte: u8| byte.is_ascii_alphanumeric() || b".-_".contains(&byte);
        let starts_well = text.starts_with(|first: char| first.is_ascii_alphanumeric());
        if !starts_well || text.len() > 253 || !text.bytes().all(allowed) {
            return Err(Expected("an IP address or a host name"));
        }
        if holds_id_marker(text) {
            return Err(Expected("a host without a request-id marker in it"));
        }
        Ok(Self(text.into()))
    }
}

impl TryFrom<String> for Host {
    type Error = Expected;

    fn try_from(text: String) -> Result<Self, Expected> {
        text.parse()
    }
}

impl serde::Serialize for Host {
    fn serialize<S: serde::Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_str(self)
    }
}

impl fmt::Display for Host {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0)
    }
}

pub fn port(text: &str) -> Result<NonZeroU16, Expected> {
    let digits_only = text.bytes().all(|byte| byte.is_ascii_digit());
    text.parse().ok().filter(|_| digits_only).ok_or(Expected("a port from 1 to 65535"))
}

/// `HOST:PORT`. It names an instance.
#[derive(Debug, Clone, PartialEq, Eq, Hash, PartialOrd, Ord, serde::Deserialize)]
#[serde(try_from = "String")]
pub struct HttpAddress {
    pub host: Host,
    pub port: NonZeroU16,
}

impl FromStr for HttpAddress {
    type Err = Expected;

    fn from_str(text: &str) -> Result<Self, Expected> {
        // vLLM never brackets IPv6, so only the last colon can be trusted.
        let (host, port_text) = text.rsplit_once(':').ok_or(Expected("HOST:PORT"))?;
        Ok(Self { host: host.parse()?, port: port(port_text)? })
    }
}

impl TryFrom<String> for HttpAddress {
    type Error = Expected;

    fn try_from(text: String) -> Result<Self, Expected> {
        text.parse()
    }
}

impl serde::Serialize for HttpAddress {
    fn serialize<S: serde::Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_str(self)
    }
}

impl fmt::Display for HttpAddress {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.host.as_str().contains(':') {
            true => write!(f, "[{}]:{}", self.host, self.port),
            false => write!(f, "{}:{}", self.host, self.port),
        }
    }
}

/// Where a connector listens: a host and the base ports that its ranks count up from.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct KvAddress {
    pub host: Host,
    pub handshake: NonZeroU16,
    pub notify: NonZeroU16,
}

impl FromStr for KvAddress {
    type Err = Expected;

    fn from_str(text: &str) -> Result<Self, Expected> {
        let item = |name: &str| {
            let mut pairs = text.split(',').filter_map(|item| item.split_once(':'));
            let found = pairs.rfind(|(key, _)| key.trim() == name);
            let form = Expected("host:HOST,handshake:PORT,notify:PORT");
            found.map(|(_, value)| value.trim()).ok_or(form)
        };
        let host = item("host")?;
        let handshake = item("handshake")?;
        let notify = item("notify")?;
        Ok(Self { host: host.parse()?, handshake: port(handshake)?, notify: port(notify)? })
    }
}

impl fmt::Display for KvAddress {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "host:{},handshake:{},notify:{}", self.host, self.handshake, self.notify)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn ipv6_is_bracketed_for_urls_and_bare_for_engines() {
        for text in ["::1:8100", "[::1]:8100"] {
            assert_eq!(text.parse::<HttpAddress>().unwrap().to_string(), "[::1]:8100");
        }
        for host in ["::1", "[::1]"] {
            let kv: KvAddress = format!("host:{host},handshake:1,notify:2").parse().unwrap();
            assert_eq!(kv.to_string(), "host:::1,handshake:1,notify:2");
        }
    }

    #[test]
    fn hosts_that_would_break_an_id_are_refused() {
        let hex = "a_0123456789abcdef0123456789abcdef-b";
        for host in ["", "a___decode_addr_b", hex, "a,b", "a b", "a\"", "fe80::1%eth0", "é", "-a"]
        {
            assert!(host.parse::<Host>().is_err(), "{host}");
        }
        assert!("stack_prefill_1.svc".parse::<Host>().is_ok());
    }
}
