//! The three generations of discovery ping.

use std::num::NonZeroU16;

use serde::Deserialize;
use serde_json::Value;

use super::address::{self, Expected, Host, HttpAddress, KvAddress};

const MAX_PARALLEL_SIZE: u64 = 1024;
pub const MAX_NODES: usize = 256;
const MAX_NESTING: usize = 16;

#[derive(
    Debug, Clone, Copy, PartialEq, Eq, Hash, PartialOrd, Ord, serde::Serialize, Deserialize,
)]
pub enum Role {
    Prefill,
    Decode,
}

impl Role {
    pub fn name(self) -> &'static str {
        match self {
            Self::Prefill => "prefill",
            Self::Decode => "decode",
        }
    }
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub enum Mode {
    /// Decode pulls the KV after prefill has answered.
    Read,
    /// Prefill pushes the KV into blocks that decode has announced.
    Write,
}

impl Mode {
    pub fn name(self) -> &'static str {
        match self {
            Self::Read => "READ",
            Self::Write => "WRITE",
        }
    }
}

/// What a valid ping says, or a table in its place.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Registration {
    pub role: Role,
    pub mode: Mode,
    pub http: HttpAddress,
    pub kv: KvAddress,
    pub tp_size: u32,
    pub dp_size: u32,
    /// Empty unless the build lists its nodes.
    pub node_hosts: Vec<Host>,
    /// Sent in the form of vLLM 0.19 and earlier.
    pub legacy: bool,
}

impl Registration {
    /// Every TP rank adds its number to the base ports.
    pub fn check_ports(&self) -> Result<(), Expected> {
        let highest: NonZeroU16 = self.kv.handshake.max(self.kv.notify);
        let fits = u32::from(highest.get()) + self.tp_size - 1 <= u32::from(u16::MAX);
        fits.then_some(()).ok_or(Expected("base ports that leave a port for each rank"))
    }
}

#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
#[error("{field} is {found}; {expected}")]
pub struct PingError {
    pub field: &'static str,
    found: String,
    expected: Expected,
}

impl PingError {
    fn new(field: &'static str, value: &Value, expected: Expected) -> Self {
        // Shown as JSON, so that a ping cannot forge a log line.
        let shown = value.to_string().chars().take(120).collect();
        Self { field, found: if value.is_null() { "missing".into() } else { shown }, expected }
    }
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Ping {
    r#type: Value,
    role: Value,
    http_address: Value,
    zmq_address: Value,
    request_address: Value,
    handshake_port: Value,
    notify_port: Value,
    dp_size: Value,
    tp_size: Value,
    transfer_mode: Value,
    node_hosts: Value,
}

/// Applies `parse` to a field's text. Ports and sizes come as numbers or strings.
fn field<T>(
    name: &'static str,
    value: &Value,
    parse: impl FnOnce(&str) -> Result<T, Expected>,
) -> Result<T, PingError> {
    let parsed = match value {
        Value::String(text) => parse(text),
        Value::Number(number) => parse(&number.to_string()),
        _ => parse(""),
    };
    parsed.map_err(|expected| PingError::new(name, value, expected))
}

pub fn parallel_size(text: &str) -> Result<u32, Expected> {
    let size = text.parse::<u64>().ok().filter(|size| (1..=MAX_PARALLEL_SIZE).contains(size));
    size.map(|size| size as u32).ok_or(Expected("an integer from 1 to 1024"))
}

fn role(text: &str) -> Result<Role, Expected> {
    match text {
        "P" => Ok(Role::Prefill),
        "D" => Ok(Role::Decode),
        _ => Err(Expected("\"P\" or \"D\"")),
    }
}

fn mode(text: &str) -> Result<Mode, Expected> {
    match text {
        "READ" => Ok(Mode::Read),
        "WRITE" => Ok(Mode::Write),
        _ => Err(Expected("\"READ\" or \"WRITE\"")),
    }
}

fn url_authority(text: &str) -> Result<HttpAddress, Expected> {
    let rest = text.strip_prefix("http://").ok_or(Expected("http://HOST:PORT/PATH"))?;
    rest.split('/').next().unwrap_or_default().parse()
}

fn node_hosts(value: &Value) -> Result<Vec<Host>, PingError> {
    let host = |value| field("node_hosts", value, str::parse);
    match value {
        Value::Null => Ok(Vec::new()),
        Value::String(_) => Ok(vec![host(value)?]),
        Value::Array(hosts) if hosts.len() <= MAX_NODES => hosts.iter().map(host).collect(),
        _ => Err(PingError::new("node_hosts", value, Expected("a list of at most 256 hosts"))),
    }
}

fn decode(payload: &[u8]) -> Option<Ping> {
    // serde would also fill the struct from an array.
    let is_map = matches!(payload.first()?, 0x80..=0x8f | 0xde | 0xdf);
    let mut deserializer = rmp_serde::Deserializer::from_read_ref(payload);
    deserializer.set_max_depth(MAX_NESTING);
    is_map.then(|| Ping::deserialize(&mut deserializer).ok())?
}

/// `Ok(None)` is a message of another type, such as `HELLO`.
pub fn parse_ping(payload: &[u8]) -> Result<Option<Registration>, PingError> {
    let ping = decode(payload).ok_or_else(|| PingError {
        field: "the payload",
        found: format!("{} bytes of something else", payload.len()),
        expected: Expected("a msgpack map with string keys"),
    })?;
    let legacy = match ping.r#type.as_str() {
        Some("register") => true,
        Some("P" | "D") => false,
        Some(_) => return Ok(None),
        None => return Err(PingError::new("type", &ping.r#type, Expected("\"P\" or \"D\""))),
    };
    let (role, http, kv) = if legacy {
        let http = field("request_address", &ping.request_address, url_authority)?;
        let kv = KvAddress {
            host: http.host.clone(),
            handshake: field("handshake_port", &ping.handshake_port, address::port)?,
            notify: field("notify_port", &ping.notify_port, address::port)?,
        };
        (field("role", &ping.role, role)?, http, kv)
    } else {
        let http = field("http_address", &ping.http_address, str::parse)?;
        let kv = field("zmq_address", &ping.zmq_address, str::parse)?;
        (field("type", &ping.r#type, role)?, http, kv)
    };
    let registration = Registration {
        role,
        http,
        kv,
        legacy,
        mode: field("transfer_mode", &ping.transfer_mode, mode)?,
        tp_size: field("tp_size", &ping.tp_size, parallel_size)?,
        dp_size: field("dp_size", &ping.dp_size, parallel_size)?,
        node_hosts: node_hosts(&ping.node_hosts)?,
    };
    registration
        .check_ports()
        .map_err(|expected| PingError::new("tp_size", &ping.tp_size, expected))?;
    Ok(Some(registration))
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    fn parse(ping: &Value) -> Result<Option<Registration>, PingError> {
        parse_ping(&rmp_serde::to_vec(ping).unwrap())
    }

    fn current() -> Value {
        json!({"type": "P", "http_address": "127.0.0.1:8100", "dp_size": 1, "tp_size": 8,
            "zmq_address": "host:127.0.0.1,handshake:6301,notify:61005", "transfer_mode": "READ"})
    }

    #[test]
    fn a_captured_ping_is_read() {
        let payload = include_bytes!("../../tests/fixtures/read_dp2_ping_decode.msgpack");
        let ping = parse_ping(payload).unwrap().unwrap();
        assert_eq!((ping.role, ping.mode, ping.dp_size), (Role::Decode, Mode::Read, 2));
    }

    #[test]
    fn a_legacy_ping_takes_its_kv_host_from_the_url() {
        let ping = json!({"type": "register", "role": "D", "index": "7", "handshake_port": "6301",
            "request_address": "http://::1:8100/v1/completions", "notify_port": 61005,
            "dp_size": 1, "tp_size": 8, "transfer_mode": "WRITE"});
        let ping = parse(&ping).unwrap().unwrap();
        assert_eq!(ping.kv.to_string(), "host:::1,handshake:6301,notify:61005");
        assert!(ping.legacy);
    }

    #[test]
    fn node_hosts_keep_their_order() {
        let mut ping = current();
        ping["node_hosts"] = json!(["127.0.0.9", "127.0.0.1"]);
        let hosts = parse(&ping).unwrap().unwrap().node_hosts;
        assert_eq!(hosts.iter().map(Host::as_str).collect::<Vec<_>>(), ["127.0.0.9", "127.0.0.1"]);
    }

    #[test]
    fn other_message_types_are_ignored() {
        assert_eq!(parse(&json!({"type": "HELLO"})), Ok(None));
    }

    #[test]
    fn a_bad_field_is_named() {
        for (field, value) in [
            ("zmq_address", json!("tcp://127.0.0.1:5555")),
            ("zmq_address", json!("host:,handshake:1,notify:2")),
            ("zmq_address", json!("host:127.0.0.1,handshake:,notify:7000")),
            ("zmq_address", json!("host:127.0.0.1,handshake:70000,notify:2")),
            ("zmq_address", json!("host:a___decode_addr_b,handshake:1,notify:2")),
            ("http_address", json!("127.0.0.1:0")),
            ("dp_size", json!(0)),
            ("tp_size", json!(-1)),
            ("transfer_mode", json!(null)),
            ("node_hosts", json!(["127.0.0.1", ""])),
        ] {
            let mut ping = current();
            ping[field] = value;
            assert_eq!(parse(&ping).unwrap_err().field, field, "{ping}");
        }
        assert_eq!(parse_ping(b"hello").unwrap_err().field, "the payload");
    }
}
