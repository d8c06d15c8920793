//! A simulated instance, and the handle by which a test breaks it and looks into it.

use std::io;
use std::net::SocketAddr;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU64};

use futures_util::FutureExt;
use futures_util::future::join_all;
use hyper_util::rt::TokioIo;
use parking_lot::Mutex;
use serde_json::Value;
use tokio::net::{TcpListener, TcpSocket};
use tokio::sync::watch;
use tokio::task::{JoinHandle, JoinSet};

use super::fabric::LinkCondition;
use super::life::{EngineRun, Fault, ReceivedRequest};
use super::{Fabric, Spec, api, sockets};

pub struct Engine {
    life: Arc<EngineRun>,
    pub address: SocketAddr,
    server: JoinHandle<()>,
    listener: Option<std::thread::JoinHandle<()>>,
}

async fn serve(listener: TcpListener, node: u32, life: Arc<EngineRun>) {
    let mut connections = JoinSet::new();
    while let Ok((stream, _)) = listener.accept().await {
        let _ = stream.set_nodelay(true);
        let life = life.clone();
        let service =
            hyper::service::service_fn(move |request| api::answer(life.clone(), node, request));
        connections.spawn(
            hyper::server::conn::http1::Builder::new()
                .serve_connection(TokioIo::new(stream), service),
        );
        while connections.try_join_next().is_some() {}
    }
}

fn listen(address: SocketAddr) -> io::Result<TcpListener> {
    let socket = if address.is_ipv4() { TcpSocket::new_v4() } else { TcpSocket::new_v6() }?;
    socket.set_reuseaddr(true)?;
    socket.bind(address)?;
    socket.listen(8192)
}

impl Engine {
    /// Starts on free ports, and pings `proxy`.
    pub fn start(fabric: &Fabric, spec: Spec, proxy: SocketAddr) -> io::Result<Self> {
        let attempt =
            || Self::start_on(fabric, spec.clone(), proxy, 0, None, fastrand::u16(10_000..30_000));
        (0..20).fold(attempt(), |started, _| started.or_else(|_| attempt()))
    }

    fn start_on(
        fabric: &Fabric,
        spec: Spec,
        proxy: SocketAddr,
        http: u16,
        handshake: Option<u16>,
        notify: u16,
    ) -> io::Result<Self> {
        let zmq = zmq::Context::new();
        let head = spec.hosts[0];
        let listeners = sockets::bind(&zmq, &spec, notify)?;
        let mut servers = vec![listen(SocketAddr::new(head, http))?];
        let address = servers[0].local_addr()?;
        for host in spec.hosts.iter().skip(1).filter(|_| spec.has_server_a_node) {
            servers.push(listen(SocketAddr::new(*host, address.port()))?);
        }
        // Peers shake hands through the fabric. Only the proxy dials these ports.
        let handshake = handshake.unwrap_or(notify - spec.ports());
        let layout = sockets::bind(&zmq, &spec, handshake)?;
        let ping = sockets::ping(&spec, address.port(), handshake, notify);
        let number = fabric.nodes().add(spec.clone(), handshake, notify);
        let life = Arc::new(EngineRun {
            number,
            gauges: (0..spec.dp).map(|_| Default::default()).collect(),
            models: Mutex::new(spec.models.clone()),
            spec,
            fabric: fabric.clone(),
            handshake,
            notify,
            faults: Mutex::default(),
            legs: Mutex::default(),
            stored: Mutex::default(),
            prefix_cache: Mutex::default(),
            open: watch::Sender::new(true),
            hung: watch::Sender::new(false),
            stopped: watch::Sender::new(false),
            pings_stalled: AtomicBool::default(),
            has_lost_nodes: AtomicBool::default(),
            deferred_for_others: AtomicU64::default(),
            generated: AtomicU64::default(),
            prompt_tokens: AtomicU64::default(),
            keys_seen: AtomicU64::default(),
            health_probes: AtomicU64::default(),
            answered: AtomicU64::default(),
        });
        let servers = servers.into_iter().zip(0..).map(|(x, node)| serve(x, node, life.clone()));
        let server = tokio::spawn(join_all(Vec::from_iter(servers)).map(drop));
        let listener = Some(sockets::serve(&zmq, &life, listeners, layout, proxy, &ping)?);
        Ok(Self { life, address, server, listener })
    }

    pub fn spec(&self) -> &Spec {
        &self.life.spec
    }

    pub fn handshake_port(&self) -> u16 {
        self.life.handshake
    }

    pub fn ping(&self) -> Value {
        sockets::ping(self.spec(), self.address.port(), self.life.handshake, self.life.notify)
    }

    /// As `kill -9`. Returns once its ports are free.
    pub async fn kill(&mut self) {
        self.life.fabric.nodes().alive.remove(&self.life.number);
        if let Some(listener) = self.listener.take() {
            self.server.abort();
            let _ = (&mut self.server).await;
            let _ = tokio::task::spawn_blocking(|| listener.join()).await;
        }
    }

    /// Kills it and starts `spec` on the same ports, but for a new handshake port.
    pub async fn restart(&mut self, spec: Spec, proxy: SocketAddr) -> io::Result<()> {
        let handshake = self.life.handshake - spec.ports();
        self.restart_on(spec, proxy, handshake).await
    }

    /// The peers that have shaken hands with it can then no longer transfer KV with it.
    pub async fn restart_on_same_ports(&mut self, proxy: SocketAddr) -> io::Result<()> {
        self.restart_on(self.spec().clone(), proxy, self.life.handshake).await
    }

    async fn restart_on(
        &mut self,
        spec: Spec,
        proxy: SocketAddr,
        handshake: u16,
    ) -> io::Result<()> {
        self.kill().await;
        let EngineRun { fabric, notify, .. } = &*self.life;
        *self = Self::start_on(fabric, spec, proxy, self.address.port(), Some(handshake), *notify)?;
        Ok(())
    }

    /// As `kill -9` of its headless nodes. The head's `/health` gives 200 until a request fails.
    pub fn kill_other_nodes(&self) {
        self.life.has_lost_nodes.store(true, Relaxed);
    }

    pub fn set_hung(&self, hung: bool) {
        self.life.hung.send_replace(hung);
    }

    pub fn set_stopped(&self, stopped: bool) {
        self.life.stopped.send_replace(stopped);
        self.set_hung(stopped);
    }

    /// Changes what becomes of transfers between this prefill and a decode.
    pub fn set_link(&self, decode: &Self, link: LinkCondition) {
        if let Some(node) = self.life.fabric.nodes().get(self.life.number) {
            node.links.insert(decode.life.number, link);
        }
    }

    pub fn has_crashed(&self) -> bool {
        self.life.fabric.nodes().get(self.life.number).is_none()
    }

    /// Applies to the next generating request that has no fault yet.
    pub fn inject(&self, fault: Fault) {
        self.life.faults.lock().push_back(fault);
    }

    pub fn clear_faults(&self) {
        self.life.faults.lock().clear();
    }

    pub fn set_scheduling(&self, open: bool) {
        self.life.open.send_replace(open);
    }

    /// As when another proxy's legs wait here.
    pub fn defer_for_others(&self, requests: u64) {
        self.life.deferred_for_others.store(requests, Relaxed);
    }

    pub fn set_adapters(&self, adapters: &[&str]) {
        let adapters = adapters.iter().map(ToString::to_string);
        *self.life.models.lock() = self.spec().models.iter().cloned().chain(adapters).collect();
    }

    /// As when the next request reaches another of its API servers.
    pub fn forget_responses(&self) {
        self.life.stored.lock().clear();
    }

    /// As when other senders' prompts have evicted all of it.
    pub fn evict_prefixes(&self) {
        self.life.prefix_cache.lock().clear();
    }

    pub fn stall_pings(&self) {
        self.life.pings_stalled.store(true, Relaxed);
    }

    pub fn drop_kv(&self) {
        self.life
            .fabric
            .nodes()
            .get(self.life.number)
            .into_iter()
            .for_each(|node| node.drops_kv = true);
    }

    /// The latest POSTs, oldest first.
    pub fn legs(&self) -> Vec<ReceivedRequest> {
        self.life.legs.lock().iter().cloned().collect()
    }

    /// Transfers that hold blocks here.
    pub fn pinned(&self) -> usize {
        self.life
            .fabric
            .nodes()
            .get(self.life.number)
            .map_or(0, |node| node.held.len() + node.allocations.len())
    }

    /// Transfers whose blocks a READ decode can no longer rely on.
    pub fn expired(&self) -> usize {
        let mut nodes = self.life.fabric.nodes();
        let held = nodes.get(self.life.number).into_iter().flat_map(|node| node.held.values());
        held.filter(|held| held.since.elapsed() > self.life.spec.defer_timeout).count()
    }

    pub fn waiting(&self) -> u64 {
        self.life.gauges.iter().map(|x| x.waiting.load(Relaxed)).sum()
    }

    pub fn running(&self) -> u64 {
        self.life.gauges.iter().map(|x| x.running.load(Relaxed)).sum()
    }

    pub fn health_probes(&self) -> u64 {
        self.life.health_probes.load(Relaxed)
    }

    pub fn keys_seen(&self) -> u64 {
        self.life.keys_seen.load(Relaxed)
    }

    pub fn generated(&self) -> u64 {
        self.life.generated.load(Relaxed)
    }
}

impl Drop for Engine {
    fn drop(&mut self) {
        self.life.fabric.nodes().alive.remove(&self.life.number);
        self.server.abort();
    }
}
