//! `kv_transfer_params` for each leg. Each describes the *other* side.

use std::borrow::Cow;

use bytes::Bytes;

use super::{Handoff, KvAddress, Mode, Topology, TransferId};

/// Keys that the proxy writes itself, or must withhold, whatever prefill echoed.
const OWN_KEYS: [&str; 15] = [
    "do_remote_decode",
    "do_remote_prefill",
    "transfer_id",
    "remote_host",
    "remote_hosts",
    "remote_port",
    "remote_handshake_port",
    "remote_notify_port",
    "tp_size",
    "remote_tp_size",
    "remote_dp_size",
    "remote_dp_size_local",
    "remote_dp_rank",
    "remote_dp_rank_override",
    "is_request_leader",
];

/// One DP rank of an instance, as its peer must be told of it.
#[derive(Debug, Clone)]
pub struct TransferSide<'a> {
    pub kv: Cow<'a, KvAddress>,
    pub topology: Cow<'a, Topology>,
    pub rank: u32,
}

impl TransferSide<'_> {
    /// A prefill, corrected by its own reply.
    pub fn corrected(mut self, handoff: &Handoff, mode: Mode) -> Self {
        self.rank = handoff.rank;
        if let Some(topology) = self.topology.with_echoed(&handoff.hosts) {
            self.topology = Cow::Owned(topology);
        }
        let (layout, known_local) = (&self.topology, self.topology.dp_size_local());
        let most_local = if layout.is_declared() { known_local } else { layout.dp_size() };
        let local = handoff.dp_size_local.map_or(known_local, |echoed| echoed.min(most_local));
        let is_located = local == known_local && self.rank < layout.located_ranks();
        // A READ decode dials every rank on one host, so it is told of the owning pod alone. So is
        // any decode, if only the reply says where that pod is.
        if !is_located || (mode == Mode::Read && local < layout.dp_size()) {
            let listed = layout.hosts().get((self.rank / local) as usize);
            let host = handoff.host.as_ref().or(listed).unwrap_or(&self.kv.host).clone();
            self.kv.to_mut().host = host.clone();
            self.topology = Cow::Owned(self.topology.single_pod(host, local));
            self.rank %= local;
        }
        self
    }

    /// Appends the keys that describe this side, and closes the object.
    ///
    /// It runs twice a request, where `write!` would cost several times as much.
    fn finish(&self, transfer: TransferId, mut out: Vec<u8>) -> Bytes {
        let KvAddress { host, handshake, notify } = &*self.kv;
        let layout = &*self.topology;
        let mut text =
            |pieces: &[&str]| pieces.iter().for_each(|x| out.extend_from_slice(x.as_bytes()));
        text(&[r#""transfer_id":""#, TransferId::PREFIX, transfer.0.as_str()]);
        text(&[r#"","remote_host":""#, host.as_str(), r#"","remote_hosts":"#]);
        for (index, node) in layout.hosts().iter().enumerate() {
            text(&[if index == 0 { "[\"" } else { ",\"" }, node.as_str(), "\""]);
        }
        text(&["]"]);
        for (key, number) in [
            ("remote_port", handshake.get().into()),
            ("remote_handshake_port", handshake.get().into()),
            ("remote_notify_port", notify.get().into()),
            ("tp_size", layout.tp_size()),
            ("remote_tp_size", layout.tp_size()),
            // A WRITE prefill dials every one of these, and hangs if any is not there.
            ("remote_dp_size", layout.located_ranks()),
            ("remote_dp_size_local", layout.dp_size_local()),
            ("remote_dp_rank", self.rank),
        ] {
            text(&[",\"", key, "\":", itoa::Buffer::new().format(number)]);
        }
        text(&["}"]);
        out.into()
    }
}

/// Prefill's connector looks up `remote_engine_id` and `remote_block_ids` without a default, and
/// dies if one is missing. So both are sent, as null.
const NO_BLOCKS: &[u8] = br#""remote_engine_id":null,"remote_block_ids":null,"#;

pub fn prefill_params(transfer: TransferId, decode: &TransferSide) -> Bytes {
    let mut out = Vec::with_capacity(512);
    out.extend_from_slice(br#"{"do_remote_decode":true,"do_remote_prefill":false,"#);
    out.extend_from_slice(NO_BLOCKS);
    decode.finish(transfer, out)
}

/// `handoff` is absent only in WRITE, when the legs run at once.
pub fn decode_params(
    transfer: TransferId,
    prefill: &TransferSide,
    mode: Mode,
    handoff: Option<&Handoff>,
) -> Bytes {
    let blocks = handoff.and_then(|handoff| handoff.echo.get("remote_block_ids"));
    let prompt_ids = handoff.and_then(|handoff| handoff.prompt_ids.as_deref());
    let lists = blocks.into_iter().chain(prompt_ids).map(<[u8]>::len).sum::<usize>();
    let mut out = Vec::with_capacity(640 + lists);
    out.extend_from_slice(br#"{"do_remote_decode":false,"do_remote_prefill":true,"#);
    out.extend_from_slice(br#""is_request_leader":true,"#);
    let mut withheld: &[&str] = &[];
    if mode == Mode::Write {
        out.extend_from_slice(NO_BLOCKS);
        withheld = &["remote_engine_id", "remote_block_ids"];
    }
    // A later vLLM may hand off keys that the proxy does not know, so the rest are passed on.
    for (key, member) in handoff.iter().flat_map(|handoff| handoff.echo.members()) {
        if !OWN_KEYS.iter().chain(withheld).any(|own| own.as_bytes() == key) {
            out.extend_from_slice(member);
            out.push(b',');
        }
    }
    if let Some(ids) = prompt_ids {
        [br#""prompt_token_ids":"#, ids, b","].iter().for_each(|x| out.extend_from_slice(x));
    }
    prefill.finish(transfer, out)
}
