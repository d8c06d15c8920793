//! Which addresses a ping may come from or name. A ping decides where prompts and keys go.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};
use std::sync::Arc;

use ipnet::IpNet;
use parking_lot::RwLock;

/// Clones share one list, so that a reload reaches them all.
#[derive(Debug, Clone, Default)]
pub struct AddressRules {
    /// Empty allows every ordinary address.
    allowed: Arc<RwLock<Vec<IpNet>>>,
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
    pub fn new(allowed: &[IpNet]) -> Self {
        Self { allowed: Arc::new(RwLock::new(allowed.to_vec())) }
    }

    pub fn replace(&self, allowed: &[IpNet]) {
        *self.allowed.write() = allowed.to_vec();
    }

    pub fn is_open(&self) -> bool {
        self.allowed.read().is_empty()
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
        let allowed = self.allowed.read();
        if !allowed.is_empty() && !allowed.iter().any(|network| network.contains(&address)) {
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
        AddressRules::new(&networks).check(address.parse().unwrap()).is_ok()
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
    fn a_list_admits_only_its_networks() {
        assert!(allows(&[], "192.0.2.1"));
        assert!(allows(&["192.0.2.0/24"], "::ffff:192.0.2.1"));
        assert!(!allows(&["192.0.2.0/24"], "127.0.0.1"));
    }
}
