//! Puts an instance in the fleet, from a ping or from a table, and starts its monitor.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use super::Discovery;
use super::monitor::Monitor;
use super::probe::Prober;
use super::rejections::Refusal;
use crate::fleet::{Addresses, Instance, InstanceId, InstanceSettings, Profile};
use crate::moriio::Registration;

#[derive(Clone)]
pub struct Registrar {
    pub discovery: Arc<Discovery>,
    prober: Prober,
    last_id: Arc<AtomicU64>,
}

impl Registrar {
    pub fn new(discovery: Arc<Discovery>, prober: Prober) -> Self {
        Self { discovery, prober, last_id: Arc::default() }
    }

    /// `addresses` must have been resolved with `settings`, whose hosts they follow.
    pub fn register(
        &self,
        registration: Registration,
        settings: Option<&InstanceSettings>,
        addresses: Addresses,
    ) -> Result<Arc<Instance>, Refusal> {
        let discovery = &self.discovery;
        let config = discovery.config.get();
        let most = config.settings.max_instances.get();
        if !discovery.fleet.read(|fleet| fleet.has_room_for(&registration.http, most)) {
            return Err(Refusal::FleetFull(most));
        }
        let id = InstanceId(self.last_id.fetch_add(1, Ordering::Relaxed) + 1);
        let assumed = config.settings.engine_version;
        let profile = Profile::default();
        let instance =
            Arc::new(Instance::new(id, registration, settings, addresses, profile, assumed));
        discovery.fleet.register(&instance);
        tokio::spawn(Monitor::new(discovery.clone(), self.prober.clone(), instance.clone()).run());
        Ok(instance)
    }
}
