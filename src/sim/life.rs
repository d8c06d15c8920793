//! One run of a simulated engine, and what it is sent.

use std::collections::VecDeque;
use std::sync::atomic::{AtomicBool, AtomicU64};
use std::time::Duration;

use bytes::Bytes;
use http::HeaderMap;
use parking_lot::Mutex;
use serde_json::Value;
use tokio::sync::watch;

use super::prefix_cache::PrefixCache;
use super::{Fabric, Spec};

const REMEMBERED_LEGS: usize = 512;

/// What goes wrong with one request.
#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Fault {
    Status(u16),
    /// The connection closes with no answer.
    Reset,
    /// A 200 stream whose first event is an error.
    ErrorEvent,
    /// The same, with data that is no JSON object.
    BareErrorEvent,
    NoHandoff,
    EmptyHandoff,
    /// It waits this long to be scheduled.
    Stall(Duration),
    /// It spends this long in the API server, where no gauge counts it.
    Tokenize(Duration),
    /// The stream's connection closes after this many tokens.
    CutAfter(u64),
    /// The stream ends normally after this many tokens, without its end marker.
    EndAfter(u64),
    SilentAfter(u64),
    /// The stream ends with an error event of status 400 after this many tokens.
    RejectAfter(u64),
    /// It ends with status 200 after this many tokens, as it does when the engine shuts down.
    AbortAfter(u64),
    /// Prefill's reply comes this long after its KV is ready.
    LateReply(Duration),
}

/// A POST as the engine received it.
#[derive(Debug, Clone)]
pub struct ReceivedRequest {
    pub path: String,
    /// The DP rank that its header names, counted over the whole instance.
    pub rank: Option<u32>,
    pub headers: HeaderMap,
    pub raw: Bytes,
    pub body: Value,
}

/// The requests on one DP rank.
#[derive(Default)]
pub struct Gauges {
    pub tokenizing: AtomicU64,
    pub waiting: AtomicU64,
    /// Those of the waiting requests that wait for their KV.
    pub deferred: AtomicU64,
    /// All of them, whatever they are doing.
    pub running: AtomicU64,
}

/// One run of an engine, from its start until it is killed. A restart begins another.
pub struct EngineRun {
    pub number: usize,
    pub spec: Spec,
    pub fabric: Fabric,
    pub handshake: u16,
    pub notify: u16,
    /// The spec's models, and then the adapters that are loaded.
    pub models: Mutex<Vec<String>>,
    pub faults: Mutex<VecDeque<Fault>>,
    pub legs: Mutex<VecDeque<ReceivedRequest>>,
    pub stored: Mutex<VecDeque<Value>>,
    pub prefix_cache: Mutex<PrefixCache>,
    /// While false, nothing is scheduled.
    pub open: watch::Sender<bool>,
    /// While true, not even running requests advance, and `/health` still gives 200.
    pub hung: watch::Sender<bool>,
    /// While true, the API server answers nothing either, as after SIGSTOP.
    pub stopped: watch::Sender<bool>,
    pub pings_stalled: AtomicBool,
    /// All its nodes but the head have died.
    pub has_lost_nodes: AtomicBool,
    /// One for each DP rank.
    pub gauges: Vec<Gauges>,
    /// Requests of some other sender that wait for their KV.
    pub deferred_for_others: AtomicU64,

    pub generated: AtomicU64,
    pub prompt_tokens: AtomicU64,
    /// Requests of any kind that had an `Authorization` header.
    pub keys_seen: AtomicU64,
    pub health_probes: AtomicU64,
    /// Those that vLLM counts in `http_requests_total`.
    pub answered: AtomicU64,
}

impl EngineRun {
    pub(super) fn gauges_for(&self, leg: &ReceivedRequest) -> &Gauges {
        &self.gauges[leg.rank.unwrap_or(0) as usize]
    }
}

pub(super) fn remember<T>(log: &Mutex<VecDeque<T>>, entry: T) {
    let mut log = log.lock();
    if log.len() == REMEMBERED_LEGS {
        log.pop_front();
    }
    log.push_back(entry);
}
