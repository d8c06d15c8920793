//! The settings that are in force. A request takes one snapshot of them, and keeps it.

use std::sync::Arc;

use parking_lot::RwLock;

use super::Config;

#[derive(Debug, Clone)]
pub struct LiveConfig(Arc<RwLock<Arc<Config>>>);

impl LiveConfig {
    pub fn new(config: Arc<Config>) -> Self {
        Self(Arc::new(RwLock::new(config)))
    }

    pub fn get(&self) -> Arc<Config> {
        self.0.read().clone()
    }

    pub fn replace(&self, config: Arc<Config>) {
        *self.0.write() = config;
    }
}
