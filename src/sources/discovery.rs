//! What all sources of instances share.

use std::sync::Arc;

use parking_lot::Mutex;

use super::rejections::Rejections;
use crate::config::LiveConfig;
use crate::fleet::AddressRules;
use crate::placement::{LiveFleet, Placer};
use crate::telemetry::Telemetry;
use crate::upstream::Upstream;

/// What discovery goes by, and where it puts what it learns.
pub struct Discovery {
    pub config: LiveConfig,
    pub rules: AddressRules,
    pub fleet: Arc<LiveFleet>,
    pub placer: Arc<Placer>,
    pub upstream: Arc<Upstream>,
    pub rejections: Arc<Mutex<Rejections>>,
    pub telemetry: Arc<Telemetry>,
}
