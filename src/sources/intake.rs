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
use super::gate::Message;
use super::registrar::Registrar;
use super::rejections::Refusal;
use super::replicas::{PingEnvelope, Replicas};
use super::resolve::resolve;
use crate::fleet::{Addresses, InstanceSettings};
use crate::moriio::{HttpAddress, Registration, parse_ping};

/// Pings with host names in them. More are dropped, and come again.
const MOST_LOOKUPS: usize = 64;

struct Resolved {
    ping: Registration,
    sender: Option<IpAddr>,
    settings: Option<InstanceSettings>,
    addresses: Result<Vec<Addresses>, Refusal>,
}

pub struct Intake {
    discovery: Arc<Discovery>,
    registrar: Registrar,
    replicas: Arc<Replicas>,
    lookups: FuturesUnordered<BoxFuture<'static, Resolved>>,
    /// The latest ping from each address that is being looked up. Earlier ones have lost.
    resolving: HashMap<HttpAddress, Registration>,
}

impl Intake {
    pub fn new(registrar: Registrar, replicas: Arc<Replicas>) -> Self {
        Self {
            discovery: registrar.discovery.clone(),
            registrar,
            replicas,
            lookups: FuturesUnordered::new(),
            resolving: HashMap::new(),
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
        self.discovery.telemetry.metrics.rejected_pings.inc();
        self.discovery.rejections.lock().drop_ping(sender, refusal);
    }

    fn check_sender(&self, sender: Option<IpAddr>) -> Result<(), Refusal> {
        match sender {
            Some(ip) => self.discovery.rules.check(ip).map_err(Refusal::ForbiddenSender),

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
            PingEnvelope::Direct(payload) => (message.sender, payload, true),
            PingEnvelope::Relayed { origin, payload } => (origin, payload, false),
            PingEnvelope::OwnEcho => return,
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

    fn note_if_rival(&self, ping: &Registration) -> bool {
        let (fleet, now) = (&self.discovery.fleet, Instant::now());
        let member = fleet.member_at(&ping.http).filter(|x| x.is_rivalled_by(ping, now));
        let Some(member) = member else { return false };
        fleet.change_member(&member.instance, |member| member.record_rival(ping.clone(), now));
        true
    }

    fn consider(&mut self, ping: Registration, sender: Option<IpAddr>) {
        if self.resolving.get(&ping.http) == Some(&ping) {
            return;
        }
        self.resolving.remove(&ping.http);
        if self.discovery.fleet.refresh(&ping) || self.note_if_rival(&ping) {
            return;
        }
        let discovery = self.discovery.clone();
        let latest = ping.clone();
        let settings = discovery.config.get().instance(&ping.http).cloned();
        let mut lookup = async move {
            let addresses = resolve(&discovery, &ping, settings.as_ref()).await;
            Resolved { ping, sender, settings, addresses }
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

    fn register(&mut self, Resolved { ping, sender, settings, addresses }: Resolved) {
        let registered = match addresses.map(|all| all.into_iter().next()) {
            Ok(Some(first)) => self.registrar.register(ping, settings.as_ref(), first),
            Ok(None) => return,
            Err(reason) => Err(reason),
        };
        let instance = match registered {
            Ok(instance) => instance,
            Err(reason) => return self.reject(sender, &reason),
        };
        let role = instance.registration.role.name();
        let name = instance.name();
        tracing::info!(
            "heard from {role} {name}; waiting for its /health, on the http_port that it gave"
        );
        let listing = settings.and_then(|settings| settings.listing);
        if listing.is_some_and(|listing| listing != instance.registration) {
            tracing::warn!(
                "the ping of {name} differs from its [[instance]] table; using the ping"
            );
        }
    }
}
