//! Which addresses a ping may come from or name. A ping decides where prompts and keys go.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};
use std::sync::Arc;

use ipnet::IpNet;
use parking_lot::RwLock;

use crate::moriio::Host;

/// Clones share one list, so that a reload reaches them all.
#[derive(Debug, Clone)]
pub struct AddressRules {
    list: Arc<RwLock<AllowList>>,
}

#[derive(Debug)]
pub enum AllowList {
    /// The operator's.
    Listed(Vec<IpNet>),
    /// Loopback, the private ranges, and these subnets of the host's own.
    Nearby(Vec<IpNet>),
}

impl AllowList {
    fn contains(&self, address: IpAddr) -> bool {
        let is_private = match address {
            IpAddr::V4(v4) => v4.is_private(),
            IpAddr::V6(v6) => v6.is_unique_local(),
        };
        let (Self::Listed(networks) | Self::Nearby(networks)) = self;
        networks.iter().any(|network| network.contains(&address))
            || matches!(self, Self::Nearby(_)) && (is_private || address.is_loopback())
    }
}

/// Cloud metadata services that lie outside the link-local ranges.
const METADATA: [IpAddr; 2] = [
    IpAddr::V4(Ipv4Addr::new(100, 100, 100, 200)),
    IpAddr::V6(Ipv6Addr::new(0xfd00, 0xec2, 0, 0, 0, 0, 0, 0x254)),
];

#[derive(Debug, thiserror::Error)]
pub enum ForbiddenAddress {
    #[error("{0} is link-local, multicast, unspecified or for metadata")]
    Special(IpAddr),
    #[error("{0} is outside --allow-instance")]
    Unlisted(IpAddr),
}

impl AddressRules {
    pub fn new(list: AllowList) -> Self {
        Self { list: Arc::new(RwLock::new(list)) }
    }

    pub fn replace(&self, list: AllowList) {
        *self.list.write() = list;
    }

    /// The proxy never dials a name that it cannot resolve, but it would tell engines to.
    /// For a host that an engine has named, and that only other engines may have to resolve.
    pub fn allows(&self, host: &Host) -> bool {
        host.ip().map_or(self.allows_unresolved_names(), |ip| self.check(ip).is_ok())
    }

    pub fn allows_unresolved_names(&self) -> bool {
        matches!(*self.list.read(), AllowList::Nearby(_))
    }

    pub fn check(&self, address: IpAddr) -> Result<(), ForbiddenAddress> {
        let address = address.to_canonical();
        let special = match address {
            IpAddr::V4(v4) => v4.is_link_local() || v4.is_broadcast() || v4.octets()[0] == 0,
            IpAddr::V6(v6) => v6.is_unicast_link_local() || v6.is_unspecified(),
        };
        if special || address.is_multicast() || METADATA.contains(&address) {
            return Err(ForbiddenAddress::Special(address));
        }
        if !self.list.read().contains(address) {
            return Err(ForbiddenAddress::Unlisted(address));
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn allows(networks: &[&str], address: &str) -> bool {
        let networks: Vec<IpNet> = networks.iter().map(|net| net.parse().unwrap()).collect();
        let own = vec!["203.0.113.9/28".parse().unwrap()];
        let list =
            if networks.is_empty() { AllowList::Nearby(own) } else { AllowList::Listed(networks) };
        AddressRules::new(list).check(address.parse().unwrap()).is_ok()
    }

    #[test]
    fn special_addresses_are_refused_even_when_listed() {
        let special = ["169.254.0.9", "::ffff:169.254.0.9", "fe80::1", "224.0.0.1", "ff02::1"];
        for address in special.into_iter().chain(["0.0.0.0", "::", "255.255.255.255"]) {
            assert!(!allows(&[], address), "{address}");
            assert!(!allows(&["0.0.0.0/0", "::/0"], address), "{address}");
        }
    }

    #[test]
    fn with_no_list_only_nearby_hosts_are_admitted() {
        for address in
            ["127.3.2.1", "::1", "10.1.2.3", "172.31.0.1", "192.168.9.9", "fd12::1", "203.0.113.2"]
        {
            assert!(allows(&[], address), "{address}");
        }
        for address in ["192.0.2.1", "172.32.0.1", "203.0.113.16", "2001:db8::1", "fd00:ec2::254"] {
            assert!(!allows(&[], address), "{address}");
        }
    }

    #[test]
    fn a_list_admits_only_its_networks() {
        assert!(allows(&["192.0.2.0/24"], "::ffff:192.0.2.1"));
        assert!(!allows(&["192.0.2.0/24"], "127.0.0.1"));
    }
}
