//! Learns of instances: hears pings, reads tables, and probes what they name.

mod gate;
mod intake;
pub mod link;
mod listed;
mod monitor;
mod probe;
mod problem_log;
mod registrar;
mod rejections;
mod replicas;
mod resolve;
mod socket;

use std::io;
use std::net::SocketAddr;
use std::sync::Arc;

use parking_lot::Mutex;

pub use rejections::{Refusal, Rejections};
pub use resolve::lookup;

use crate::config::LiveConfig;
use crate::fleet::AddressRules;
use crate::placement::{LiveFleet, Placer};
use crate::telemetry::Telemetry;
use crate::upstream::Upstream;

/// What discovery goes by, and where it puts what it learns.
pub struct Discovery {
    pub config: LiveConfig,
    pub rules: AddressRules,
    pub fleet: Arc<LiveFleet>,
    pub placer: Arc<Placer>,
    pub upstream: Arc<Upstream>,
    pub rejections: Arc<Mutex<Rejections>>,
    pub telemetry: Arc<Telemetry>,
}

impl Discovery {
    /// Binds the discovery port and returns its address. The tasks run on the current runtime.
    pub fn start(self, zmq: &zmq::Context, address: SocketAddr) -> io::Result<SocketAddr> {
        let peers = &self.config.get().settings.peer;
        let replicas = replicas::Replicas::start(peers, address.ip(), &self.rules, zmq);
        let link = link::Link::of(&self, &replicas);
        let hearer = link.clone().map(link::Hearer::new);
        let (bound, messages) = socket::listen(zmq, address, &self.rules, hearer)?;
        let prober = probe::Prober::new(self.config.clone(), zmq.clone())?;

        link.map(|link| link.start(zmq)).transpose()?;
        tokio::spawn(problem_log::run(self.fleet.clone(), self.rejections.clone()));
        let registrar = registrar::Registrar::new(Arc::new(self), prober);
        tokio::spawn(listed::Listed::new(registrar.clone()).run());
        tokio::spawn(intake::Intake::new(registrar, replicas).run(messages));
        Ok(bound)
    }
}
