//! Starts every source of instances.

use std::io;
use std::net::SocketAddr;
use std::sync::Arc;

use super::{Discovery, intake, link, listed, probe, problem_log, registrar, replicas, socket};

/// Binds the discovery port and returns its address. The tasks run on the current runtime.
pub fn start(
    discovery: Discovery,
    zmq: &zmq::Context,
    address: SocketAddr,
) -> io::Result<SocketAddr> {
    let peers = &discovery.config.get().settings.peer;
    let replicas = replicas::Replicas::start(peers, address.ip(), &discovery.rules, zmq);
    let link = link::ReplicaLink::of(&discovery, &replicas);
    let receiver = link.clone().map(link::HintReceiver::new);
    let (bound, messages) = socket::listen(zmq, address, &discovery.rules, receiver)?;
    let prober = probe::Prober::new(discovery.config.clone(), zmq.clone())?;

    link.map(|link| link::start(link, zmq)).transpose()?;
    tokio::spawn(problem_log::run(discovery.fleet.clone(), discovery.rejections.clone()));
    let registrar = registrar::Registrar::new(Arc::new(discovery), prober);
    tokio::spawn(listed::Listed::new(registrar.clone()).run());
    tokio::spawn(intake::Intake::new(registrar, replicas).run(messages));
    Ok(bound)
}
