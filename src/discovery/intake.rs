//! Checks each ping, and registers the instance if it says something new.

use std::collections::HashMap;
use std::net::IpAddr;
use std::sync::Arc;
use std::time::Instant;

use futures_util::future::BoxFuture;
use futures_util::stream::FuturesUnordered;
use futures_util::{FutureExt, StreamExt};
use tokio::sync::mpsc;

use super::monitor::Monitor;
use super::probe::Prober;
use super::relay::{Envelope, Relay};
use super::resolve::resolve;
use super::socket::Message;
use crate::app::App;
use crate::fleet::{Addresses, Instance, InstanceId, Profile};
use crate::moriio::{HttpAddress, Registration, parse_ping};

/// Pings with host names in them. More are dropped, and come again.
const MOST_LOOKUPS: usize = 64;

struct Resolved {
    ping: Registration,
    sender: Option<IpAddr>,
    addresses: Result<Vec<Addresses>, String>,
}

pub struct Intake {
    app: Arc<App>,
    prober: Prober,
    relay: Arc<Relay>,
    lookups: FuturesUnordered<BoxFuture<'static, Resolved>>,
    /// The latest ping from each address that is being looked up. Earlier ones have lost.
    resolving: HashMap<HttpAddress, Registration>,
    registrations: u64,
}

impl Intake {
    pub fn new(app: Arc<App>, prober: Prober, relay: Arc<Relay>) -> Self {
        let (lookups, resolving) = Default::default();
        Self { app, prober, relay, lookups, resolving, registrations: 0 }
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

    fn reject(&self, sender: Option<IpAddr>, reason: &str) {
        let sender = sender.map_or("an unknown sender".into(), |ip| ip.to_canonical().to_string());
        self.app.telemetry.metrics.rejected_pings.inc();
        if self.app.rejections.lock().record(&sender, reason, Instant::now()) {
            tracing::warn!("dropped a ping from {sender}: {reason}");
        }
    }

    fn check_sender(&self, sender: Option<IpAddr>) -> Result<(), String> {
        match sender {
            Some(ip) => self.app.rules.check(ip).map_err(|problem| format!("its sender {problem}")),
            None if self.app.rules.is_open() => Ok(()),
            None => Err("its sender cannot be checked against --allow-instance".into()),
        }
    }

    fn read(
        &self,
        senders: [Option<IpAddr>; 2],
        payload: &[u8],
    ) -> Result<Option<Registration>, String> {
        senders.into_iter().try_for_each(|sender| self.check_sender(sender))?;
        let most = self.app.settings().max_ping_bytes;
        if payload.len() > most as usize {
            return Err(format!("it is over max_ping_bytes, which is {most}"));
        }
        parse_ping(payload).map_err(|error| error.to_string())
    }

    fn hear(&mut self, message: &Message) {
        let (origin, payload, direct) = match self.relay.open(&message.frames) {
            Envelope::Direct(payload) => (message.sender, payload, true),
            Envelope::Relayed { origin, payload } => (origin, payload, false),
            Envelope::OwnEcho => return,
        };
        match self.read([message.sender, origin], payload) {
            Ok(Some(ping)) => {
                if direct {
                    self.relay.forward(origin, payload);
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
        if self.app.fleet().refresh(&ping, Instant::now()) {
            return;
        }
        let (app, latest) = (self.app.clone(), ping.clone());
        let mut lookup = async move {
            let addresses = resolve(&app, &ping).await;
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
        let (app, most) = (&self.app, self.app.settings().max_instances.get());
        let addresses = match addresses.map(|all| all.into_iter().next()) {
            Ok(Some(first)) => first,
            Ok(None) => return,
            Err(reason) => return self.reject(sender, &reason),
        };
        if !app.fleet().has_room_for(&ping.http, most) {
            return self.reject(sender, &format!("max_instances, which is {most}, are registered"));
        }
        self.registrations += 1;
        let (id, settings) = (InstanceId(self.registrations), app.config.instance(&ping.http));
        let assumed = app.settings().engine_version;
        let instance =
            Arc::new(Instance::new(id, ping, settings, addresses, Profile::default(), assumed));
        app.change_fleet(|fleet| fleet.register(instance.clone(), Instant::now()));
        tracing::info!(
            "heard from {} {}; waiting for its /health",
            instance.registration.role.name(),
            instance.name()
        );
        tokio::spawn(Monitor::new(app.clone(), self.prober.clone(), instance).run());
    }
}
