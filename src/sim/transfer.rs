//! One leg's side of a KV transfer, and what each version does when it is dropped half way.

use std::sync::Arc;
use std::time::Instant;

use serde_json::{Value, json};
use tokio::sync::oneshot;

use super::connector::{self, ConnectorError, RemoteEngine};
use super::fabric::{Allocation, Held, Nodes};
use super::life::EngineRun;
use super::replies::Api;
use super::text::GARBAGE;
use super::{Fault, ReceivedRequest};

#[derive(Debug, Clone, Copy, PartialEq)]
enum TransferStage {
    Unscheduled,
    /// A WRITE decode has announced its blocks.
    Allocated,
    Done,
}

pub struct SimTransfer {
    life: Arc<EngineRun>,
    params: Value,
    id: String,
    peer: RemoteEngine,
    rank: u32,
    tokens: u64,
    stage: TransferStage,
    /// The id of the cleanup request that vLLM submits if the HTTP handler does not succeed.
    cleanup_id: Option<String>,
}

/// What one transfer cannot serve. vLLM hangs, corrupts or crashes; all are reported as crashes.
fn misuse(life: &EngineRun, api: Api, leg: &ReceivedRequest) -> Option<&'static str> {
    let sampling = api.sampling(&leg.body);
    let prompt_logprobs = !sampling["prompt_logprobs"].is_null()
        || (leg.body["echo"] == true && !leg.body["logprobs"].is_null());
    if api.prompts(&leg.body).len() > 1
        || sampling["n"].as_u64() > Some(1)
        || leg.body["use_beam_search"] == true
    {
        Some("several sequences in one transfer")
    } else {
        (prompt_logprobs && !life.spec.prefill).then_some("prompt logprobs on a decode")
    }
}

impl SimTransfer {
    pub fn of(
        life: &Arc<EngineRun>,
        api: Api,
        leg: &ReceivedRequest,
        request_id: &str,
    ) -> Option<Self> {
        let spec = &life.spec;
        let params = leg.body["kv_transfer_params"].clone();
        if params[if spec.prefill { "do_remote_decode" } else { "do_remote_prefill" }] != true {
            return None;
        }
        let request_id = &format!("{request_id}{}", if api == Api::Responses { "_0" } else { "" });
        let rank = leg.rank.unwrap_or_else(|| fastrand::u32(spec.ranks_at(0)));
        let parsed = match misuse(life, api, leg) {
            Some(reason) => Err(ConnectorError::Misuse(reason)),
            None => connector::find_peer(spec, request_id, &params)
                .and_then(|peer| Ok((peer, connector::transfer_id(spec, &params)?))),
        };
        let mut nodes = life.fabric.nodes();
        let (peer, id) =
            parsed.map_err(|error| nodes.crash(life.number, error.to_string())).ok()?;
        if spec.prefill && !spec.read {
            nodes.shake_hands(life.number, &peer, &params);
        }
        nodes.get(life.number)?.computing.insert(id.clone());
        let cleans_up = !spec.prefill && spec.minor >= 21 && api != Api::Generate;
        let cleanup_id = cleans_up.then(|| api.body_id(leg));
        Some(Self {
            life: life.clone(),
            params,
            id,
            peer,
            rank,
            tokens: api.prompts(&leg.body).iter().map(super::text::count_tokens).sum(),
            stage: TransferStage::Unscheduled,
            cleanup_id,
        })
    }

    pub fn leave_handler(&mut self) {
        self.cleanup_id = None;
    }

    /// vLLM runs no cleanup for a request that fails inside the engine, so dropping this does none.
    pub fn fail_in_engine(&mut self) {
        self.stage = TransferStage::Done;
        self.cleanup_id = None;
    }

    /// The peer's life and DP rank.
    fn dial(&self, nodes: &Nodes) -> Option<(usize, Option<u32>)> {
        let peer = nodes.find(&self.peer)?;
        let spec = &nodes.alive.get(&peer)?.spec;
        Some((
            peer,
            connector::locate(&self.life.spec, spec, &self.peer.host, &self.params)
                .filter(|_| spec.prefill),
        ))
    }

    /// Gets decode its KV.
    pub async fn collect(&mut self) -> Result<u64, &'static str> {
        let (deliver, delivered) = oneshot::channel();
        let immediate = if self.life.spec.read { self.read() } else { self.announce(deliver) };
        let kv = match immediate {
            Some(kv) => kv,
            None if self.life.spec.read => std::future::pending().await,
            None => delivered.await.ok().flatten(),
        };
        self.stage = TransferStage::Done;
        let verifies = self.life.spec.checksums && !self.life.spec.read;
        kv.filter(|_| !verifies || self.params["kv_checksums"] == self.id)
            .ok_or("The KV transfer failed.")
    }

    /// `None` hangs, and `Some(None)` fails.
    fn read(&self) -> Option<Option<u64>> {
        let mut nodes = self.life.fabric.nodes();
        let blocks = &self.params["remote_block_ids"];
        let first = if self.life.spec.minor >= 30 { &blocks[0][0] } else { &blocks[0] };
        let Some(owner) = first.as_u64().filter(|_| !self.params["remote_engine_id"].is_null())
        else {
            return Some(Some(GARBAGE));
        };
        // A block id here is the life of the prefill that holds it.
        match self.dial(&nodes).filter(|(prefill, _)| *prefill as u64 == owner) {
            Some((prefill, rank)) => Some(nodes.read(prefill, self.life.number, &self.id, rank?)),
            None => Some(None),
        }
    }

    /// `Some(None)` if the write has failed already.
    fn announce(&mut self, deliver: oneshot::Sender<Option<u64>>) -> Option<Option<u64>> {
        let mut nodes = self.life.fabric.nodes();
        let own = nodes.get(self.life.number)?;
        if own.closed.remove(&self.id) {
            return Some(None);
        }
        own.allocations.insert(self.id.clone(), Allocation { deliver, forgotten: false });
        self.stage = TransferStage::Allocated;
        let (prefill, rank) = self.dial(&nodes)?;
        nodes.get(prefill)?.announced.insert(self.id.clone(), (self.life.number, rank?));
        nodes.try_write(prefill, &self.id);
        None
    }

    /// Ends the request normally. Returns the reply's `kv_transfer_params`.
    pub fn finish(&mut self, kv: u64, by_length: bool, cached: u64, fault: Option<Fault>) -> Value {
        self.stage = TransferStage::Done;
        self.cleanup_id = None;
        let life = &self.life;
        let mut nodes = self.life.fabric.nodes();
        if !by_length && life.spec.prefill && !life.spec.read && life.spec.minor <= 27 {
            nodes.crash(life.number, "a WRITE prefill ended on EOS".into());
        }
        if !life.spec.prefill || !by_length || fault == Some(Fault::NoHandoff) {
            return Value::Null;
        }
        let mut echo = self.echo(cached);
        if fault == Some(Fault::EmptyHandoff) {
            echo["remote_block_ids"] = json!([[]]);
        } else if let Some(own) = nodes.get(life.number)
            && !own.closed.remove(&self.id)
        {
            own.held.insert(
                self.id.clone(),
                Held { tokens: self.tokens, kv, rank: self.rank, since: Instant::now() },
            );
            nodes.try_write(life.number, &self.id);
        }
        echo
    }

    fn echo(&self, cached_tokens: u64) -> Value {
        let life = &self.life;
        let spec = &self.life.spec;
        let blocks = if spec.minor >= 30 { json!([[life.number]]) } else { json!([life.number]) };
        let host = spec.pod_host(self.rank);
        let all = [
            (0, "do_remote_prefill", json!(true)),
            (0, "do_remote_decode", json!(false)),
            (0, "remote_block_ids", blocks),
            (0, "remote_engine_id", json!(format!("{host}:{}", life.handshake))),
            (24, "remote_host", json!(host)),
            (24, "remote_handshake_port", json!(life.handshake)),
            (24, "remote_notify_port", json!(life.notify)),
            (28, "remote_dp_rank", json!(self.rank)),
            (28, "remote_dp_rank_override", json!(true)),
            (24, "remote_dp_size", json!(spec.dp)),
            (28, "remote_dp_size_local", json!(spec.dp_local())),
            (0, "tp_size", json!(spec.tp)),
            (20, "transfer_id", json!(self.id)),
            (if spec.checksums { 36 } else { u32::MAX }, "kv_checksums", json!(self.id)),
            (31, "remote_prefill_cached_tokens", json!(cached_tokens)),
            (if spec.spans_tp() { 0 } else { u32::MAX }, "remote_hosts", json!(spec.host_list())),
        ];
        all.into_iter()
            .filter(|(since, ..)| spec.minor >= *since)
            .map(|(_, key, value)| (key, value))
            .collect()
    }

    /// A decode request that ends before it is scheduled, which the cleanup request does too.
    fn abort_unscheduled(&self, nodes: &mut Nodes) {
        let spec = &self.life.spec;
        let prefill = nodes.find(&self.peer);
        match (spec.read, spec.minor, prefill) {
            (true, 24 | 25, _) => nodes.crash(self.life.number, "a read into no blocks".into()),
            (true, 31.., Some(prefill)) | (false, 24.., Some(prefill)) => {
                nodes.release(prefill, &self.id)
            }
            _ => {}
        }
    }
}

impl Drop for SimTransfer {
    fn drop(&mut self) {
        let life = &self.life;
        let mut nodes = self.life.fabric.nodes();
        let Some(own) = nodes.get(life.number) else { return };
        own.computing.remove(&self.id);
        if let Some(allocation) = own.allocations.get_mut(&self.id) {
            allocation.forgotten = life.spec.minor <= 34;
        }
        if let Some(Err(error)) =
            self.cleanup_id.as_ref().map(|id| connector::find_peer(&life.spec, id, &self.params))
        {
            return nodes.crash(life.number, error.to_string());
        }
        let cleanup_acts =
            self.cleanup_id.is_some() && (life.spec.read || self.stage != TransferStage::Allocated);
        let aborted = self.stage == TransferStage::Unscheduled && !life.spec.prefill;
        if aborted || cleanup_acts {
            self.abort_unscheduled(&mut nodes);
        }
    }
}
