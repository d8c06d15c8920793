//! Checks each ping, and registers the instance if it says something new.

use std::collections::HashMap;
use std::net::IpAddr;
use std::sync::Arc;
use std::time::Instant;

use futures_util::future::BoxFuture;
use futures_util::stream::FuturesUnordered;
use futures_util::{FutureExt, StreamExt};
use tokio::sync::mpsc;

use super::Discovery;
use super::monitor::Monitor;
use super::probe::Prober;
use super::rejections::Refusal;
use super::replicas::{Envelope, Replicas};
use super::resolve::resolve;
use super::socket::Message;
use crate::fleet::{Addresses, Instance, InstanceId, Profile};
use crate::moriio::{HttpAddress, Registration, parse_ping};

/// Pings with host names in them. More are dropped, and come again.
const MOST_LOOKUPS: usize = 64;

struct Resolved {
    ping: Registration,
    sender: Option<IpAddr>,
    addresses: Result<Vec<Addresses>, Refusal>,
}

pub struct Intake {
    discovery: Arc<Discovery>,
    prober: Prober,
    replicas: Arc<Replicas>,
    lookups: FuturesUnordered<BoxFuture<'static, Resolved>>,
    /// The latest ping from each address that is being looked up. Earlier ones have lost.
    resolving: HashMap<HttpAddress, Registration>,
    registrations: u64,
}

impl Intake {
    pub fn new(discovery: Arc<Discovery>, prober: Prober, replicas: Arc<Replicas>) -> Self {
        Self {
            discovery,
            prober,
            replicas,
            lookups: FuturesUnordered::new(),
            resolving: HashMap::new(),
            registrations: 0,
        }
    }

    pub async fn run(mut self, mut messages: mpsc::Receiver<Message>) {
        loop {
            tokio::select! {
                Some(resolved) = self.lookups.next() => {
                    if self.resolving.get(&resolved.ping.http) == Some(&resolved.ping) {
                        self.resolving.remove(&resolved.ping.http);
                        self.register(resolved);
                    }
                }
                Some(message) = messages.recv() => self.hear(&message),
                else => return,
            }
        }
    }

    fn reject(&self, sender: Option<IpAddr>, refusal: &Refusal) {
        let reason = refusal.to_string();
        let sender = sender.map_or("an unknown sender".into(), |ip| ip.to_canonical().to_string());
        self.discovery.telemetry.metrics.rejected_pings.inc();
        if self.discovery.rejections.lock().record(&sender, &reason, Instant::now()) {
            tracing::warn!("dropped a ping from {sender}: {reason}");
        }
    }

    fn check_sender(&self, sender: Option<IpAddr>) -> Result<(), Refusal> {
        match sender {
            Some(ip) => self.discovery.rules.check(ip).map_err(Refusal::ForbiddenSender),
            None if self.discovery.rules.is_open() => Ok(()),
            None => Err(Refusal::UnknownSender),
        }
    }

    fn read(
        &self,
        senders: [Option<IpAddr>; 2],
        payload: &[u8],
    ) -> Result<Option<Registration>, Refusal> {
        senders.into_iter().try_for_each(|sender| self.check_sender(sender))?;
        let most = self.discovery.config.get().settings.max_ping_bytes;
        if payload.len() > most as usize {
            return Err(Refusal::TooLarge(most));
        }
        Ok(parse_ping(payload)?)
    }

    fn hear(&mut self, message: &Message) {
        let (origin, payload, direct) = match self.replicas.open(&message.frames) {
            Envelope::Direct(payload) => (message.sender, payload, true),
            Envelope::Relayed { origin, payload } => (origin, payload, false),
            Envelope::OwnEcho => return,
        };
        match self.read([message.sender, origin], payload) {
            Ok(Some(ping)) => {
                if direct {
                    self.replicas.forward(origin, payload);
                }
                self.consider(ping, origin);
            }
            Ok(None) => {}
            Err(reason) => self.reject(origin, &reason),
        }
    }

    fn consider(&mut self, ping: Registration, sender: Option<IpAddr>) {
        if self.resolving.get(&ping.http) == Some(&ping) {
            return;
        }
        self.resolving.remove(&ping.http);
        if self.discovery.fleet.refresh(&ping) {
            return;
        }
        let discovery = self.discovery.clone();
        let latest = ping.clone();
        let mut lookup = async move {
            let addresses = resolve(&discovery, &ping).await;
            Resolved { ping, sender, addresses }
        }
        .boxed();
        // Plain IP addresses never wait behind a slow name server.
        let hosts = [&latest.http.host, &latest.kv.host].into_iter().chain(&latest.node_hosts);
        let literal = hosts.into_iter().all(|host| host.ip().is_some());
        if let Some(resolved) = literal.then(|| (&mut lookup).now_or_never()).flatten() {
            self.register(resolved);
        } else if self.lookups.len() < MOST_LOOKUPS {
            self.resolving.insert(latest.http.clone(), latest);
            self.lookups.push(lookup);
        }
    }

    fn register(&mut self, Resolved { ping, sender, addresses }: Resolved) {
        let discovery = &self.discovery;
        let most = discovery.config.get().settings.max_instances.get();
        let addresses = match addresses.map(|all| all.into_iter().next()) {
            Ok(Some(first)) => first,
            Ok(None) => return,
            Err(reason) => return self.reject(sender, &reason),
        };
        if !discovery.fleet.read(|fleet| fleet.has_room_for(&ping.http, most)) {
            return self.reject(sender, &Refusal::FleetFull(most));
        }
        self.registrations += 1;
        let id = InstanceId(self.registrations);
        let config = discovery.config.get();
        let settings = config.instance(&ping.http);
        let assumed = config.settings.engine_version;
        let instance =
            Arc::new(Instance::new(id, ping, settings, addresses, Profile::default(), assumed));
        discovery.fleet.register(&instance);
        tracing::info!(
            "heard from {} {}; waiting for its /health",
            instance.registration.role.name(),
            instance.name()
        );
        tokio::spawn(Monitor::new(discovery.clone(), self.prober.clone(), instance).run());
    }
}
