//! What the sender and the receiver of hints share.

use std::sync::Arc;

use crate::placement::{LiveFleet, Placer};
use crate::replica::ReplicaId;
use crate::sources::Discovery;
use crate::sources::replicas::Replicas;
use crate::telemetry::Telemetry;
use crate::upstream::Upstream;

/// Where hints come from and go to.
#[derive(Clone)]
pub struct ReplicaLink {
    pub(super) own: ReplicaId,
    pub(super) replicas: Arc<Replicas>,
    pub(super) fleet: Arc<LiveFleet>,
    pub(super) placer: Arc<Placer>,
    pub(super) upstream: Arc<Upstream>,
    pub(super) telemetry: Arc<Telemetry>,
}

impl ReplicaLink {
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
}
