//! What prefill says about the blocks that it holds. Decode answers garbage if this is empty.

use std::time::Duration;

use bytes::Bytes;

use super::ping::MAX_NODES;
use super::{Host, Topology, TransferId};
use crate::json::Object;

/// For how long prefill keeps the blocks, unless its `defer_timeout` says otherwise.
pub const DEFAULT_DEFER_TIMEOUT: Duration = Duration::from_secs(60);

#[derive(Debug, Clone, Copy, PartialEq, Eq, thiserror::Error)]
pub enum HandoffError {
    #[error("its reply has no kv_transfer_params")]
    Missing,
    #[error("its reply names no KV blocks")]
    NoBlocks,
    #[error("its reply is for another transfer")]
    WrongTransfer,
    #[error("its reply has an unusable {0}")]
    Unusable(&'static str),
}

#[derive(Debug)]
pub struct Handoff {
    pub(super) echo: Object,
    /// The DP rank that really ran the prefill.
    pub rank: u32,
    pub dp_size_local: Option<u32>,
    pub(super) host: Option<Host>,
    pub(super) hosts: Vec<Host>,
    pub cached_tokens: Option<u64>,
    pub(super) prompt_ids: Option<Bytes>,
}

fn is_list_of_ids(ids: &[u8]) -> bool {
    let fits =
        |byte: u8| byte.is_ascii_digit() | (byte <= b' ') | matches!(byte, b',' | b'[' | b']');
    let only_integers = ids.iter().fold(true, |all, byte| all & fits(*byte));
    ids.starts_with(b"[") && only_integers && ids.iter().any(u8::is_ascii_digit)
}

fn echoed_hosts(echo: &Object) -> Option<Vec<Host>> {
    match echo.get("remote_hosts") {
        None | Some(b"\"\"") => Some(Vec::new()),
        Some([b'"', ..]) => echo.decode("remote_hosts").map(|host| vec![host]),
        Some(_) => echo.decode("remote_hosts").filter(|hosts: &Vec<_>| hosts.len() <= MAX_NODES),
    }
}

impl Handoff {
    /// Has decode use the prompt's ids in place of tokenizing it, if they are a list of ids.
    pub fn add_prompt_ids(&mut self, ids: Option<Bytes>) {
        self.prompt_ids = ids.filter(|ids| is_list_of_ids(ids));
    }

    pub fn has_checksums(&self) -> bool {
        self.echo.get("kv_checksums").is_some()
    }

    pub fn named_hosts(&self) -> impl Iterator<Item = &Host> {
        self.host.iter().chain(&self.hosts)
    }

    /// The node of its rank, and the number of DP ranks there.
    pub fn node(&self) -> Option<(&Host, u32)> {
        self.host.as_ref().zip(self.dp_size_local)
    }

    /// Whether a decode can be told where its rank is.
    pub fn is_located(&self, known: &Topology) -> bool {
        self.rank < known.located_ranks() || self.node().is_some() || !self.hosts.is_empty()
    }

    pub fn contradicts(&self, known: &Topology) -> bool {
        self.dp_size_local.is_some_and(|size| size != known.dp_size_local())
            || known.with_echoed(&self.hosts).is_some()
    }

    /// `params` is the reply's `kv_transfer_params`, and `asked_rank` the rank the leg was sent to.
    pub fn check(
        params: Option<Bytes>,
        transfer: TransferId,
        asked_rank: u32,
        dp_size: u32,
    ) -> Result<Self, HandoffError> {
        let echo = params.and_then(|raw| Object::parse(raw).ok()).ok_or(HandoffError::Missing)?;
        if !echo.get("remote_block_ids").is_some_and(is_list_of_ids) {
            return Err(HandoffError::NoBlocks);
        }
        if echo.get("remote_engine_id").is_none() {
            return Err(HandoffError::Unusable("remote_engine_id"));
        }
        let ours = || {
            echo.decode::<String>("transfer_id")
                .is_some_and(|id| id.strip_prefix(TransferId::PREFIX) == Some(transfer.0.as_str()))
        };
        if echo.get("transfer_id").is_some() && !ours() {
            return Err(HandoffError::WrongTransfer);
        }
        let small = |key| echo.count(key).and_then(|number| u32::try_from(number).ok());
        let rank = match echo.get("remote_dp_rank") {
            None => Some(asked_rank),
            Some(_) => small("remote_dp_rank").filter(|rank| *rank < dp_size),
        };
        Ok(Self {
            rank: rank.ok_or(HandoffError::Unusable("remote_dp_rank"))?,
            dp_size_local: small("remote_dp_size_local").filter(|size| *size > 0),
            host: echo.decode("remote_host"),
            hosts: echoed_hosts(&echo).ok_or(HandoffError::Unusable("remote_hosts"))?,
            cached_tokens: echo.count("remote_prefill_cached_tokens"),
            prompt_ids: None,
            echo,
        })
    }
}
