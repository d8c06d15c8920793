//! Carries hints between replicas, over the discovery port. `docs/replicas.md` describes it.
//!
//! A replica greets each peer a few times a second. One that is not up to date answers so, is sent
//! a recap, and from then on gets the news. Nothing ever waits for a peer.

mod hearer;
mod peer;
mod teller;
pub mod wire;

use std::io;
use std::sync::Arc;

pub use hearer::Hearer;

use super::Discovery;
use super::replicas::Replicas;

use crate::placement::{LiveFleet, Placer};
use crate::schedule::ReplicaId;
use crate::telemetry::Telemetry;
use crate::upstream::Upstream;

/// Where hints come from and go to.
#[derive(Clone)]
pub struct Link {
    own: ReplicaId,
    replicas: Arc<Replicas>,
    fleet: Arc<LiveFleet>,
    placer: Arc<Placer>,
    upstream: Arc<Upstream>,
    telemetry: Arc<Telemetry>,
}

impl Link {
    /// `None` for a proxy with no `--peer`, which neither tells nor hears.
    pub fn of(discovery: &Discovery, replicas: &Arc<Replicas>) -> Option<Self> {
        let has_peers = !discovery.config.get().settings.peer.is_empty();
        has_peers.then(|| Self {
            own: ReplicaId(uuid::Uuid::new_v4().as_u64_pair().1),
            replicas: replicas.clone(),
            fleet: discovery.fleet.clone(),
            placer: discovery.placer.clone(),
            upstream: discovery.upstream.clone(),
            telemetry: discovery.telemetry.clone(),
        })
    }

    /// It must come before the first instance registers.
    pub fn start(self, zmq: &zmq::Context) -> io::Result<()> {
        let teller = teller::Teller::new(self.clone(), zmq.clone());
        let thread = std::thread::Builder::new().name("replicas".into()).spawn(|| teller.run())?;
        self.placer.join_replicas(self.own, thread.thread().clone());
        self.upstream.stored_responses().join_replicas(thread.thread().clone());
        Ok(())
    }
}
