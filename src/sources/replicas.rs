//! Passes pings on to other replicas, since an engine pings one address only.
//!
//! A relayed ping is `[marker, replica id, the engine's address, ping]`. It is never relayed again,
//! so there are no loops.

use std::collections::HashMap;
use std::net::{IpAddr, SocketAddr};
use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;

use super::resolve::lookup;
use crate::dealer::{Delivery, dealer};
use crate::fleet::AddressRules;
use crate::moriio::{HttpAddress, Nonce};

const MARKER: &[u8] = b"moriio-proxy relay 1";
const RESOLVE_EVERY: Duration = Duration::from_secs(1);
const MOST_PEERS: usize = 256;

pub enum PingEnvelope<'a> {
    Direct(&'a [u8]),
    Relayed {
        origin: Option<IpAddr>,
        payload: &'a [u8],
    },
    /// A peer name may resolve to this replica too.
    OwnEcho,
}

pub struct Replicas {
    replica: Nonce,
    /// That of its discovery port.
    own_address: IpAddr,
    peers: Mutex<HashMap<SocketAddr, zmq::Socket>>,
}

impl Replicas {
    pub fn start(
        peers: &[HttpAddress],
        own_address: IpAddr,
        rules: &AddressRules,
        zmq: &zmq::Context,
    ) -> Arc<Self> {
        let replicas =
            Arc::new(Self { replica: Nonce::fresh(), own_address, peers: Mutex::default() });
        if !peers.is_empty() {
            tokio::spawn(replicas.clone().follow_peers(peers.to_vec(), rules.clone(), zmq.clone()));
        }
        replicas
    }

    async fn follow_peers(
        self: Arc<Self>,
        peers: Vec<HttpAddress>,
        rules: AddressRules,
        zmq: zmq::Context,
    ) {
        let mut known: HashMap<&HttpAddress, Vec<IpAddr>> = HashMap::new();
        loop {
            for peer in &peers {
                // A failed lookup keeps the last answer, so that a DNS outage stops nothing.
                let found = lookup(&peer.host).await;
                if !found.is_empty() && known.get(peer) != Some(&found) {
                    for problem in found.iter().filter_map(|ip| rules.check(*ip).err()) {
                        tracing::warn!("not relaying pings to {peer}: {problem}");
                    }
                    known.insert(peer, found);
                }
            }
            let all = known
                .iter()
                .flat_map(|(peer, ips)| ips.iter().map(|ip| SocketAddr::new(*ip, peer.port.get())));
            let allowed = all.filter(|address| rules.check(address.ip()).is_ok());
            self.connect(&zmq, &allowed.take(MOST_PEERS).collect::<Vec<_>>());
            tokio::time::sleep(RESOLVE_EVERY).await;
        }
    }

    fn connect(&self, zmq: &zmq::Context, wanted: &[SocketAddr]) {
        let mut peers = self.peers.lock();
        peers.retain(|address, _| wanted.contains(address));
        for address in wanted {
            if !peers.contains_key(address) {
                match self.dial(zmq, *address) {
                    Ok(socket) => drop(peers.insert(*address, socket)),
                    Err(error) => tracing::warn!("cannot relay pings to {address}: {error}"),
                }
            }
        }
    }

    pub fn dial(&self, zmq: &zmq::Context, peer: SocketAddr) -> zmq::Result<zmq::Socket> {
        dealer(zmq, peer, Delivery::IfConnected { from: self.own_address })
    }

    pub fn is_peer(&self, host: IpAddr) -> bool {
        self.peers.lock().keys().any(|peer| peer.ip() == host.to_canonical())
    }

    /// Where the peers are now, as far as the allow list lets them be dialled.
    pub fn addresses(&self) -> Vec<SocketAddr> {
        self.peers.lock().keys().copied().collect()
    }

    pub fn forward(&self, origin: Option<IpAddr>, payload: &[u8]) {
        let origin = origin.map_or("unknown".into(), |ip| ip.to_string());
        for socket in self.peers.lock().values() {
            let frames = [MARKER, self.replica.as_str().as_bytes(), origin.as_bytes(), payload];
            // A peer that is away misses this ping and gets the next.
            let _ = socket.send_multipart(frames, zmq::DONTWAIT);
        }
    }

    pub fn open<'a>(&self, frames: &'a [Vec<u8>]) -> PingEnvelope<'a> {
        match frames {
            [marker, replica, ..]
                if marker == MARKER && replica == self.replica.as_str().as_bytes() =>
            {
                PingEnvelope::OwnEcho
            }
            [marker, _, origin, payload] if marker == MARKER => {
                let origin = std::str::from_utf8(origin).ok().and_then(|text| text.parse().ok());
                PingEnvelope::Relayed { origin, payload }
            }
            _ => PingEnvelope::Direct(frames.last().map_or(&[], Vec::as_slice)),
        }
    }
}
