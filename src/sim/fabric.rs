//! Every engine's KV blocks, and the transfers between them. It stands in for RDMA.

use std::collections::{HashMap, HashSet};
use std::sync::Arc;
use std::time::Instant;

use parking_lot::{Mutex, MutexGuard};
use serde_json::Value;
use tokio::sync::oneshot;

use super::Spec;
use super::connector::{RemoteEngine, dialled_rank};
use super::text::GARBAGE;

#[derive(Clone, Default)]
pub struct Fabric(Arc<Mutex<Nodes>>);

impl Fabric {
    pub(super) fn nodes(&self) -> MutexGuard<'_, Nodes> {
        self.0.lock()
    }

    /// The reason for each crash so far.
    pub fn crashes(&self) -> Vec<String> {
        self.nodes().crashes.clone()
    }
}

/// What becomes of the transfers between one prefill and one decode.
#[derive(Debug, Clone, Copy, Default, PartialEq)]
pub enum LinkCondition {
    #[default]
    Sound,
    /// A read fails, and a push is lost with no word to the decode.
    Dead,
    /// They succeed, with the wrong bytes.
    Corrupt,
    /// The peer has restarted since the handshake.
    Stale,
    /// The same, but only for a prompt of more than this many tokens.
    CorruptPast(u64),
}

pub struct Held {
    pub tokens: u64,
    pub kv: u64,
    pub rank: u32,
    pub since: Instant,
}

impl Held {
    fn through(&self, link: LinkCondition) -> u64 {
        match link {
            LinkCondition::Sound => self.kv,
            LinkCondition::CorruptPast(tokens) if self.tokens <= tokens => self.kv,
            _ => GARBAGE,
        }
    }
}

pub struct Allocation {
    /// `None` is a failed write.
    pub deliver: oneshot::Sender<Option<u64>>,
    /// Before 0.35, an aborted request's blocks can never be freed.
    pub forgotten: bool,
}

/// One life of one engine.
pub struct FabricNode {
    pub spec: Spec,
    pub handshake: u16,
    pub notify: u16,
    pub crashed: bool,
    /// Transfers succeed and copy nothing.
    pub drops_kv: bool,
    /// On prefill, by the decode's life.
    pub links: HashMap<usize, LinkCondition>,
    /// The life that it first found at each host and handshake port. It never asks again.
    handshakes: HashMap<(String, u16), usize>,
    /// On a WRITE prefill: how many DP ranks it was told of, when it first heard each name.
    ranks_met: HashMap<(String, u16), u64>,
    pub computing: HashSet<String>,
    pub held: HashMap<String, Held>,
    /// On prefill: the decode that waits for each write, and the rank that it told.
    pub announced: HashMap<String, (usize, u32)>,
    pub allocations: HashMap<String, Allocation>,
    /// Releases and failures that came before their request.
    pub closed: HashSet<String>,
}

/// Keyed by a number that no later life shares.
#[derive(Default)]
pub struct Nodes {
    pub alive: HashMap<usize, FabricNode>,
    lives: usize,
    crashes: Vec<String>,
}

impl Nodes {
    pub fn add(&mut self, spec: Spec, handshake: u16, notify: u16) -> usize {
        let node = FabricNode {
            spec,
            handshake,
            notify,
            crashed: false,
            drops_kv: false,
            links: HashMap::new(),
            handshakes: HashMap::new(),
            ranks_met: HashMap::new(),
            computing: HashSet::new(),
            held: HashMap::new(),
            announced: HashMap::new(),
            allocations: HashMap::new(),
            closed: HashSet::new(),
        };
        self.lives += 1;
        self.alive.insert(self.lives, node);
        self.lives
    }

    pub fn get(&mut self, life: usize) -> Option<&mut FabricNode> {
        self.alive.get_mut(&life).filter(|node| !node.crashed)
    }

    pub fn crash(&mut self, life: usize, reason: String) {
        if let Some(node) = self.get(life) {
            node.crashed = true;
            self.crashes.push(reason);
        }
    }

    pub fn find(&self, peer: &RemoteEngine) -> Option<usize> {
        let listens = |node: &FabricNode| {
            let on_host =
                node.spec.head() == peer.host || node.spec.host_list().contains(&peer.host);
            on_host && (node.handshake, node.notify) == (peer.handshake, peer.notify)
        };
        self.alive.iter().find(|(_, node)| !node.crashed && listens(node)).map(|(life, _)| *life)
    }

    /// A WRITE prefill dials every DP rank of a decode, once for each name. A real one hangs where
    /// this one crashes.
    pub fn shake_hands(
        &mut self,
        prefill: usize,
        peer: &RemoteEngine,
        params: &Value,
    ) -> Option<()> {
        let theirs = self.alive[&self.find(peer)?].spec.clone();
        let (own, size) = (self.get(prefill)?, params["remote_dp_size"].as_u64().unwrap_or(1));
        let met = *own.ranks_met.entry((peer.host.clone(), peer.handshake)).or_insert(size);
        let is_there =
            |rank| dialled_rank(&own.spec, &theirs, &peer.host, params, rank) == Some(rank);
        if !(0..size as u32).all(is_there) || params["remote_dp_rank"].as_u64() >= Some(met) {
            self.crash(prefill, "a decode rank is not where it was said to be".into());
        }
        Some(())
    }

    /// The side that moves the bytes shakes hands: decode in READ, and prefill in WRITE.
    fn link(&mut self, prefill: usize, decode: usize) -> Option<LinkCondition> {
        let reads = self.get(prefill)?.spec.read;
        let (mover, peer) = if reads { (decode, prefill) } else { (prefill, decode) };
        let address = self.get(peer).map(|node| (node.spec.head(), node.handshake))?;
        let known = *self.get(mover)?.handshakes.entry(address).or_insert(peer);
        let link = self.get(prefill)?.links.get(&decode).copied().unwrap_or_default();
        let format = |spec: &Spec| (spec.cache_dtype == "fp8", spec.block_size, spec.template);
        let [ours, theirs] = [prefill, decode].map(|life| &self.alive[&life].spec);
        let by_head = [ours, theirs].map(|spec| spec.minor >= 36);
        let misreads = by_head[0] != by_head[1] && ours.minor.min(theirs.minor) <= 32;
        let link =
            if format(ours) != format(theirs) || misreads { LinkCondition::Corrupt } else { link };
        if reads && ours.tp != theirs.tp && ours.block_bytes() != theirs.block_bytes() {
            self.crash(decode, "unequal TP requires replicated KV heads".into());
        }
        Some(if known == peer { link } else { LinkCondition::Stale })
    }

    /// What a READ decode gets from `prefill`, whose blocks it then acknowledges.
    pub fn read(
        &mut self,
        prefill: usize,
        decode: usize,
        transfer: &str,
        rank: u32,
    ) -> Option<u64> {
        let link = self.link(prefill, decode)?;
        if matches!(link, LinkCondition::Dead | LinkCondition::Stale) {
            if self.get(decode)?.spec.is_hybrid {
                self.crash(decode, "a failed read on a hybrid model".into());
            }
            // Before 0.31 the scheduler is not told of a failed read.
            return (self.get(decode)?.spec.minor <= 30).then_some(GARBAGE);
        }
        let node = self.get(prefill)?;
        let expired =
            |held: &&Held| node.spec.minor >= 23 && held.since.elapsed() > node.spec.defer_timeout;
        let held = node
            .held
            .get(transfer)
            .filter(|held| !expired(held) && held.rank == rank && !node.drops_kv);
        let kv = held.map_or(GARBAGE, |held| held.through(link));
        if node.spec.minor >= 23 {
            node.held.remove(transfer);
        }
        Some(kv)
    }

    /// Pushes a WRITE transfer, if prefill has finished and decode has told the right rank.
    pub fn try_write(&mut self, prefill: usize, transfer: &str) -> Option<()> {
        let node = self.get(prefill)?;
        let (decode, rank) = *node.announced.get(transfer)?;
        node.held.get(transfer).filter(|held| held.rank == rank)?;
        node.announced.remove(transfer);
        let held = node.held.remove(transfer).filter(|_| !node.drops_kv);
        let link = self.link(prefill, decode).filter(|link| *link != LinkCondition::Dead)?;
        if link == LinkCondition::Stale {
            self.crash(prefill, "TransferError: a push to a decode that has restarted".into());
            return None;
        }
        self.end_write(decode, transfer, Some(held.map_or(GARBAGE, |held| held.through(link))));
        Some(())
    }

    pub fn end_write(&mut self, decode: usize, transfer: &str, kv: Option<u64>) {
        let Some(node) = self.get(decode) else { return };
        match node.allocations.get(transfer).map(|allocation| allocation.forgotten) {
            Some(true) => {}
            Some(false) => drop(
                node.allocations.remove(transfer).map(|allocation| allocation.deliver.send(kv)),
            ),
            None => drop(node.closed.insert(transfer.into())),
        }
    }

    pub fn release(&mut self, prefill: usize, transfer: &str) {
        let Some(node) = self.get(prefill) else { return };
        node.announced.remove(transfer);
        if node.held.remove(transfer).is_some() {
            return;
        }
        node.closed.insert(transfer.into());
        if node.spec.minor <= 27 && node.computing.contains(transfer) {
            self.crash(prefill, "a release landed during its prefill".into());
        }
    }
}
