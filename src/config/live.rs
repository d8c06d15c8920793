//! The settings that are in force. A request takes one snapshot of them, and keeps it.

use std::sync::Arc;

use if_addrs::IfAddr;
use ipnet::IpNet;
use parking_lot::RwLock;

use super::Config;
use crate::fleet::{AddressRules, AllowList};

fn allow_list(config: &Config) -> AllowList {
    let listed = &config.settings.allow_instance;
    if !listed.is_empty() {
        return AllowList::Listed(listed.clone());
    }
    let subnet = |interface: if_addrs::Interface| match interface.addr {
        IfAddr::V4(own) => IpNet::new(own.ip.into(), own.prefixlen).ok(),
        IfAddr::V6(own) => IpNet::new(own.ip.into(), own.prefixlen).ok(),
    };
    // An interface with no netmask would let everybody in.
    let subnets = if_addrs::get_if_addrs().into_iter().flatten().filter_map(subnet);
    AllowList::Nearby(subnets.filter(|subnet| subnet.prefix_len() > 0).collect())
}

#[derive(Debug, Clone)]
pub struct LiveConfig {
    config: Arc<RwLock<Arc<Config>>>,
    address_rules: AddressRules,
}

impl LiveConfig {
    pub fn new(config: Arc<Config>) -> Self {
        let address_rules = AddressRules::new(allow_list(&config));
        Self { config: Arc::new(RwLock::new(config)), address_rules }
    }

    pub fn get(&self) -> Arc<Config> {
        self.config.read().clone()
    }

    /// They follow `allow_instance` through every reload.
    pub fn address_rules(&self) -> AddressRules {
        self.address_rules.clone()
    }

    pub fn replace(&self, config: Arc<Config>) {
        // The rules go first, as a monitor that sees a new list checks its instance against them.
        self.address_rules.replace(allow_list(&config));
        *self.config.write() = config;
    }
}
