//! What the listener and the check of keys note on a request, for its route.

use std::net::IpAddr;
use std::sync::Arc;

use crate::config::{Config, Tenant};

#[derive(Debug, Clone, Copy)]
pub struct Caller(pub IpAddr);

/// Whose a request is, and the settings that it was let in under.
#[derive(Debug, Clone)]
pub struct Client {
    pub config: Arc<Config>,
    pub tenant: Option<Arc<Tenant>>,
}
