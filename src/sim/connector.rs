//! How each version of the connector finds its peer. An error is an engine crash.

use serde_json::Value;

use super::Spec;

#[derive(Debug, Clone, PartialEq)]
pub struct RemoteEngine {
    pub host: String,
    pub handshake: u16,
    pub notify: u16,
}

/// Why the connector brings its engine down.
#[derive(Debug, PartialEq, thiserror::Error)]
pub enum ConnectorError {
    #[error("Malformed zmq_address {0:?}")]
    MalformedAddress(String),
    #[error("Cannot parse peer zmq_address from request_id: {0:?}")]
    NoPeerInId(String),
    #[error("KeyError: {0}")]
    MissingKey(&'static str),
    #[error("TypeError: {0}")]
    WrongType(&'static str),
    #[error("0.{minor} does not know the frame {frame:?}")]
    UnknownFrame { minor: u32, frame: Vec<u8> },
    /// A request that one transfer cannot serve.
    #[error("{0}")]
    Misuse(&'static str),
}

fn parse_address(text: &str) -> Result<RemoteEngine, ConnectorError> {
    let value =
        |name: &str| text.split(',').find_map(|item| item.strip_prefix(name)?.strip_prefix(':'));
    let peer = || {
        let handshake = value("handshake")?.parse().ok()?;
        let notify = value("notify")?.parse().ok()?;
        Some(RemoteEngine { host: value("host")?.into(), handshake, notify })
    };
    peer().ok_or_else(|| ConnectorError::MalformedAddress(text.into()))
}

fn slot(id: &str, decode_slot: bool) -> Option<&str> {
    let (prefill, rest) = id.split_once("___prefill_addr_")?.1.split_once("___decode_addr_")?;
    if !decode_slot {
        return Some(prefill);
    }
    let (decode, suffix) = rest.rsplit_once('_')?;
    let nonce = suffix.split('-').next()?;
    (nonce.len() == 32 && nonce.bytes().all(|x| matches!(x, b'0'..=b'9' | b'a'..=b'f')))
        .then_some(decode)
}

fn explicit(params: &Value) -> Option<RemoteEngine> {
    let port = |key: &str| params[key].as_u64()?.try_into().ok();
    let host = params["remote_host"].as_str()?.into();
    Some(RemoteEngine {
        host,
        handshake: port("remote_handshake_port")?,
        notify: port("remote_notify_port")?,
    })
}

pub fn find_peer(spec: &Spec, id: &str, params: &Value) -> Result<RemoteEngine, ConnectorError> {
    let notifies_itself = !spec.read && (20..=22).contains(&spec.minor);
    let embedded = || slot(id, spec.prefill || notifies_itself).map(parse_address);
    let found = match spec.minor {
        ..=19 => explicit(params).map(Ok),
        20..=23 => embedded(),
        24..=27 => explicit(params).map(Ok).or_else(embedded),
        _ => embedded().or_else(|| explicit(params).map(Ok)),
    };
    found.unwrap_or_else(|| Err(ConnectorError::NoPeerInId(id.into())))
}

pub fn transfer_id(spec: &Spec, params: &Value) -> Result<String, ConnectorError> {
    let mut required = vec!["remote_engine_id", "remote_block_ids"];
    required.extend((spec.minor <= 19).then_some("remote_port"));
    let always_read = spec.minor <= 30 || !spec.read;
    if let Some(key) =
        required.into_iter().find(|key| spec.prefill && always_read && params.get(key).is_none())
    {
        return Err(ConnectorError::MissingKey(key));
    }
    for key in
        ["tp_size", "remote_tp_size", "remote_dp_size", "remote_dp_size_local", "remote_dp_rank"]
    {
        if params.get(key).is_some_and(|number| !number.is_u64()) {
            return Err(ConnectorError::WrongType(key));
        }
    }
    let id = params["transfer_id"].as_str().filter(|id| id.starts_with("tx"));
    id.map(Into::into).ok_or(ConnectorError::MissingKey("transfer_id"))
}

/// The peer's global DP rank that `params` lead to. `None` dials a port where nothing listens.
pub fn locate(own: &Spec, peer: &Spec, host: &str, params: &Value) -> Option<u32> {
    let number = |key: &str| params[key].as_u64().map(|number| number as u32);
    let hosts: Vec<String> =
        serde_json::from_value(params["remote_hosts"].clone()).unwrap_or_default();
    let tp = number("remote_tp_size").filter(|_| own.minor >= 27).or(number("tp_size"));
    if tp.unwrap_or(own.tp) != peer.tp || (peer.spans_tp() && hosts != peer.host_list()) {
        return None;
    }
    let size = number("remote_dp_size").unwrap_or(1);
    let rank = number("remote_dp_rank").unwrap_or(0);
    if own.read {
        // Every rank is dialled on the one host.
        let pod = (0..peer.dp).find(|rank| peer.pod_host(*rank) == host)?;
        return (size == peer.dp_local() && rank < size)
            .then_some(pod + if own.minor >= 27 { rank } else { 0 });
    }
    let overridden =
        params["remote_dp_rank_override"] == true && params["is_request_leader"] != true;
    dialled_rank(own, peer, host, params, rank).filter(|_| rank < size && !overridden)
}

/// The peer's DP rank that listens where a WRITE connector looks for `rank`, if any does.
pub fn dialled_rank(own: &Spec, peer: &Spec, host: &str, params: &Value, rank: u32) -> Option<u32> {
    let size = params["remote_dp_size_local"].as_u64().filter(|_| own.minor >= 28);
    let local = size.map_or(u32::MAX, |size| size.max(1) as u32);
    let listed = params["remote_hosts"][(rank / local) as usize].as_str();
    let host = listed.filter(|_| own.minor >= 28).unwrap_or(host);
    (0..peer.dp).find(|x| peer.pod_host(*x) == host && x % peer.dp_local() == rank % local)
}
