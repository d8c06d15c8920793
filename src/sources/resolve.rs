//! Turns the names in a ping or a table into addresses that have passed the address rules.

use std::net::{IpAddr, SocketAddr};
use std::time::Duration;

use super::Discovery;
use super::rejections::Refusal;
use crate::fleet::{Addresses, InstanceSettings};
use crate::moriio::{Host, Registration, Topology};

const LOOKUP_TIMEOUT: Duration = Duration::from_secs(5);
const MOST_ADDRESSES: usize = 256;

/// IPv4 first, since a connector listens on nothing else unless told to. Empty on failure.
pub async fn lookup(host: &Host) -> Vec<IpAddr> {
    if let Some(ip) = host.ip() {
        return vec![ip.to_canonical()];
    }
    let found =
        tokio::time::timeout(LOOKUP_TIMEOUT, tokio::net::lookup_host((host.as_str(), 0))).await;
    let found = found.into_iter().flatten().flatten().take(MOST_ADDRESSES);
    let mut addresses: Vec<IpAddr> = found.map(|address| address.ip().to_canonical()).collect();
    addresses.sort_unstable();
    addresses.dedup();
    addresses
}

/// Every address of a host must pass, because an engine may dial any of them.
async fn vet(
    discovery: &Discovery,
    field: &'static str,
    host: &Host,
    required: bool,
) -> Result<Vec<IpAddr>, Refusal> {
    let addresses = lookup(host).await;
    if addresses.is_empty() && (required || !discovery.rules.allows_unresolved_names()) {
        return Err(Refusal::Unresolved { field, host: host.clone() });
    }
    let checked = addresses.iter().try_for_each(|address| discovery.rules.check(*address));
    checked.map(|()| addresses).map_err(|source| Refusal::ForbiddenHost {
        field,
        host: host.clone(),
        source,
    })
}

/// One entry for each address that the HTTP host has, and never none.
pub async fn resolve(
    discovery: &Discovery,
    ping: &Registration,
    settings: Option<&InstanceSettings>,
) -> Result<Vec<Addresses>, Refusal> {
    let http = vet(discovery, "http_address", &ping.http.host, true).await?;
    vet(discovery, "zmq_address", &ping.kv.host, false).await?;
    for host in &ping.node_hosts {
        vet(discovery, "node_hosts", host, false).await?;
    }
    let configured = settings.map_or(&[][..], |settings| &settings.hosts);
    let mut nodes = Vec::new();
    for host in Topology::new(ping, configured, &Default::default()).hosts() {
        nodes.push(vet(discovery, "its list of hosts", host, false).await?.first().copied());
    }
    let at =
        |ip| Addresses { http: SocketAddr::new(ip, ping.http.port.get()), nodes: nodes.clone() };
    Ok(http.into_iter().map(at).collect())
}
