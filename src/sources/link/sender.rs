//! Sends this replica's news to its peers, on a thread of its own.

use std::collections::BTreeMap;
use std::net::SocketAddr;
use std::time::{Duration, Instant};

use super::ReplicaLink;
use super::peer::Peer;
use super::wire::{BatchItem, pack};

const GREET_EVERY: Duration = Duration::from_millis(200);

pub struct HintSender {
    link: ReplicaLink,
    zmq: zmq::Context,
    /// Pings have connections of their own, so that they never wait behind hints.
    peers: BTreeMap<SocketAddr, Peer>,
    silent: Vec<SocketAddr>,
}

/// It must come before the first instance registers.
pub fn start(link: ReplicaLink, zmq: &zmq::Context) -> std::io::Result<()> {
    let sender = HintSender::new(link.clone(), zmq.clone());
    let thread = std::thread::Builder::new().name("replicas".into()).spawn(|| sender.run())?;
    link.placer.join_replicas(link.own, thread.thread().clone());
    link.upstream.stored_responses().join_replicas(thread.thread().clone());
    Ok(())
}

impl HintSender {
    pub fn new(link: ReplicaLink, zmq: zmq::Context) -> Self {
        Self { link, zmq, peers: BTreeMap::new(), silent: Vec::new() }
    }

    /// News is sent at once, as another replica may be choosing among the same ranks just now. What comes
    /// meanwhile makes the next batch.
    pub fn run(mut self) {
        let mut next_greeting = Instant::now();
        loop {
            let now = Instant::now();
            if now >= next_greeting {
                next_greeting = now + GREET_EVERY;
                self.greet(now);
            }
            self.send_news(&[], now);
            std::thread::park_timeout(next_greeting.saturating_duration_since(Instant::now()));
        }
    }

    fn greet(&mut self, now: Instant) {
        self.follow_addresses(now);
        self.peers.values_mut().for_each(|peer| peer.read_answers(now));
        let behind = self.due_a_recap(now);
        if !behind.is_empty() {
            self.send_news(&behind, now);
        }
        self.peers.values_mut().for_each(Peer::greet);
        self.report(now);
    }

    fn follow_addresses(&mut self, now: Instant) {
        let addresses = self.link.replicas.addresses();
        self.peers.retain(|address, _| addresses.contains(address));
        for address in addresses {
            if !self.peers.contains_key(&address)
                && let Ok(socket) = self.link.replicas.dial(&self.zmq, address)
            {
                let sent_bytes = self.link.telemetry.metrics.hint_bytes.clone();
                self.peers.insert(address, Peer::new(socket, self.link.own, sent_bytes, now));
            }
        }
    }

    /// A replica with several addresses is told at the first that answers, or it would hear all twice.
    fn due_a_recap(&mut self, now: Instant) -> Vec<SocketAddr> {
        let mut reached = vec![self.link.own];
        let mut due = Vec::new();
        for (address, peer) in self.peers.iter_mut().filter(|(_, peer)| !peer.is_silent(now)) {
            match peer.id.filter(|id| !reached.contains(id)) {
                Some(id) => {
                    reached.push(id);
                    due.extend(peer.is_due_a_recap(now).then_some(*address));
                }
                None => peer.leave_behind(),
            }
        }
        due
    }

    /// Those that are `behind` get a recap, and the others the news.
    fn send_news(&mut self, behind: &[SocketAddr], now: Instant) {
        let ReplicaLink { fleet, placer, upstream, .. } = &self.link;
        let stored = upstream.stored_responses();
        // The recap must end where the news does.
        let (news, recap) = placer.replicate(|x, scheduler, now| {
            (x.take_news(), if behind.is_empty() { Vec::new() } else { x.recap(scheduler, now) })
        });
        if news.is_none() {
            self.peers.values_mut().for_each(Peer::leave_behind);
        }
        let drains = fleet.take_untold_drains().into_iter().map(BatchItem::Drain);
        let responses = stored.take_untold().into_iter().map(BatchItem::Response);
        let news =
            pack(news.into_iter().flatten().map(BatchItem::Hint).chain(drains).chain(responses));
        for (_, peer) in self.peers.iter_mut().filter(|(address, _)| !behind.contains(address)) {
            peer.send_news(&news);
        }
        if behind.is_empty() {
            return;
        }
        let drains: Vec<_> = fleet.read(|fleet| fleet.drains.all().map(BatchItem::Drain).collect());
        let responses = stored.recap().into_iter().map(BatchItem::Response);
        let recap =
            pack(drains.into_iter().chain(recap.into_iter().map(BatchItem::Hint)).chain(responses));
        for (_, peer) in self.peers.iter_mut().filter(|(address, _)| behind.contains(address)) {
            peer.send_recap(&recap, now);
        }
    }

    fn report(&mut self, now: Instant) {
        let silent = self.peers.iter().filter(|(_, peer)| peer.is_silent(now));
        let silent: Vec<_> = silent.map(|(address, _)| *address).collect();
        for address in silent.iter().filter(|address| !self.silent.contains(address)) {
            tracing::warn!(
                "peer {address} takes no hints: it is down, cut off, of another release, or does not \
                 have this host in its own --peer"
            );
        }
        for address in &self.silent {
            if self.peers.contains_key(address) && !silent.contains(address) {
                tracing::info!("peer {address} takes hints again");
            }
        }
        let metrics = &self.link.telemetry.metrics;
        metrics.linked_peers.set(self.peers.values().filter(|peer| peer.follows).count() as i64);
        metrics.silent_peers.set(silent.len() as i64);
        self.link
            .placer
            .replicate(|x, scheduler, now| x.set_cut_off(!silent.is_empty(), scheduler, now));
        self.silent = silent;
    }
}
