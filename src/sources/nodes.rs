//! Finds the nodes of a DP instance, whose ping names only the head, and notices when one dies.
//!
//! A port is only ever connected to and closed, as a message that it does not expect ends its listener.

use std::collections::{BTreeMap, BTreeSet};
use std::io;
use std::net::SocketAddr;
use std::time::Duration;

use futures_util::future::join_all;
use tokio::net::TcpStream;

use super::Discovery;
use super::probe::Prober;
use crate::fleet::{Instance, Outage};
use crate::moriio::LearntNodes;
use crate::request::is_refusal;

const CONNECT_TIMEOUT: Duration = Duration::from_secs(1);
/// A node that has lost power refuses nothing. It gets about as long as a silent head does.
const MOST_UNANSWERED: u32 = 10;

/// `None` if nothing says, as behind a firewall.
async fn is_open(address: SocketAddr) -> Option<bool> {
    let connected = tokio::time::timeout(CONNECT_TIMEOUT, TcpStream::connect(address)).await;
    match connected.unwrap_or(Err(io::ErrorKind::TimedOut.into())) {
        Ok(_) => Some(true),
        Err(error) => is_refusal(&error).then_some(false),
    }
}

/// Each DP rank on the head has a handshake port there, and the ranks of other nodes have none.
async fn ranks_on_head(discovery: &Discovery, instance: &Instance) -> Option<u32> {
    let (head, ping) = (instance.node_address(0)?, &instance.registration);
    let base = ping.kv.handshake.get();
    // The ports that follow its last may be another listener's.
    let end = discovery.fleet.read(|fleet| {
        let here = fleet.members().map(|x| &x.instance).filter(|x| {
            (0..x.topology.hosts().len()).any(|node| x.node_address(node) == Some(head))
        });
        let ports =
            here.map(|x| &x.registration).flat_map(|x| [x.kv.handshake, x.kv.notify, x.http.port]);
        ports.map(|port| port.get()).filter(|port| *port > base).min().unwrap_or(u16::MAX)
    });
    let mut ranks = 0;
    for port in (base..end).step_by(ping.tp_size as usize).take(ping.dp_size as usize) {
        if port == ping.http.port.get() || !is_open(SocketAddr::new(head, port)).await? {
            break;
        }
        ranks += 1;
    }
    (ranks > 0).then_some(ranks)
}

/// Adds to what is known of an instance's nodes. Its head's `/metrics` have shown `reported` ranks.
pub async fn learn(
    discovery: &Discovery,
    prober: &Prober,
    instance: &Instance,
    reported: u32,
) -> LearntNodes {
    let (layout, mut nodes) = (&instance.topology, instance.profile.nodes.clone());
    if !layout.is_complete() {
        let hosts = prober.rank_hosts(instance).await;
        let head = &instance.registration.kv.host;
        nodes = hosts.and_then(|hosts| LearntNodes::of_ranks(&hosts, head)).unwrap_or(nodes);
    }
    if !layout.is_complete() && nodes.dp_size_local.is_none() {
        // No other machine can reach a head on loopback, and no old connector a second node.
        let is_on_one_node = instance.node_address(0).is_some_and(|head| head.is_loopback())
            || (instance.version_known && !instance.capabilities.multi_pod_dp);
        nodes.dp_size_local = (ranks_on_head(discovery, instance).await)
            .or(is_on_one_node.then_some(layout.dp_size()))
            .or((1..layout.dp_size()).contains(&reported).then_some(reported));
    }
    usable(discovery, instance, nodes)
}

/// Keeps the nodes that its peers can, and may, be told of.
pub fn usable(discovery: &Discovery, instance: &Instance, mut nodes: LearntNodes) -> LearntNodes {
    let is_usable = |host: &_| instance.capabilities.multi_pod_dp && discovery.rules.allows(host);
    nodes.others = nodes.others.into_iter().take_while(is_usable).collect();
    nodes
}

/// How many nodes after the head have an HTTP server of their own, which is well and has their ranks.
pub async fn other_servers(prober: &Prober, instance: &Instance) -> u32 {
    let mut found = instance.profile.other_servers;
    while instance.has_server_a_node()
        && let Some(server) = instance.server_on(found as usize + 1)
        && prober.health(instance, server).await.is_ok()
        && let Ok(report) = prober.report(instance, server).await
        // With no statistics, it has to be taken on the word of the table.
        && report.ranks.keys().all(|rank| instance.topology.pod_of(*rank) == found as usize + 1)
    {
        found += 1;
    }
    found
}

/// The handshake ports of an instance's other nodes that have been open in this run of it, and how many
/// looks in a row each has since left unanswered.
#[derive(Default)]
pub struct NodeWatch(BTreeMap<(usize, SocketAddr), u32>);

impl NodeWatch {
    pub async fn check(&mut self, prober: &Prober, instance: &Instance) -> Result<(), Outage> {
        let kv = &instance.registration.kv;
        let others =
            (1..instance.topology.hosts().len()).filter(|_| instance.topology.is_multi_pod());
        let known = others
            .filter_map(|x| Some((x, (instance.node_address(x)?, kv.handshake.get()).into())));
        let ports: BTreeSet<_> = known.chain(self.0.keys().copied()).collect();
        let are_open = join_all(ports.iter().map(|(_, port)| is_open(*port))).await;
        for ((node, port), was_open) in ports.into_iter().zip(are_open) {
            if was_open == Some(true) {
                self.0.insert((node, port), 0);
            } else if let Some(unanswered) = self.0.get_mut(&(node, port)) {
                *unanswered = unanswered.saturating_add(1);
                let is_shut = was_open == Some(false) || *unanswered >= MOST_UNANSWERED;
                // One listener can end by itself, while the node works on.
                if is_shut && is_open(SocketAddr::new(port.ip(), kv.notify.get())).await == was_open
                {
                    return Err(Outage::Node(node));
                }
            }
        }
        let servers = instance.servers().skip(1).map(|server| prober.health(instance, server));
        let has_died = |x: &Result<(), Outage>| x.is_err_and(|outage| outage != Outage::Silent);
        let dead = join_all(Vec::from_iter(servers)).await.iter().position(has_died);
        dead.map_or(Ok(()), |index| Err(Outage::Node(index + 1)))
    }
}
