//! The settings that are in force. A request takes one snapshot of them, and keeps it.

use std::sync::Arc;

use parking_lot::RwLock;

use super::Config;
use crate::fleet::AddressRules;

#[derive(Debug, Clone)]
pub struct LiveConfig {
    config: Arc<RwLock<Arc<Config>>>,
    address_rules: AddressRules,
}

impl LiveConfig {
    pub fn new(config: Arc<Config>) -> Self {
        let address_rules = AddressRules::new(&config.settings.allow_instance);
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
        self.address_rules.replace(&config.settings.allow_instance);
        *self.config.write() = config;
    }
}
