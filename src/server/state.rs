//! What the HTTP handlers work with.

use std::sync::{Arc, OnceLock};
use std::time::Instant;

use http::HeaderMap;
use parking_lot::Mutex;
use tokio_util::task::TaskTracker;

use crate::config::LiveConfig;
use crate::placement::{LiveFleet, Placer};
use crate::sources::Rejections;
use crate::telemetry::{Observation, Telemetry};
use crate::upstream::{BufferBudget, Upstream};

pub struct Server {
    pub config: LiveConfig,
    pub upstream: Arc<Upstream>,
    pub fleet: Arc<LiveFleet>,
    pub placer: Arc<Placer>,
    pub rejections: Arc<Mutex<Rejections>>,
    pub telemetry: Arc<Telemetry>,
    pub buffers: Arc<BufferBudget>,
    /// Requests that a client is waiting for.
    pub requests: TaskTracker,
    /// When the first signal came.
    pub stopping: OnceLock<Instant>,
}

impl Server {
    pub(super) fn is_ready(&self) -> bool {
        self.stopping.get().is_none()
            && self.placer.read(|scheduler| scheduler.has_working_pair(Instant::now()))
    }

    /// Counts a request as in flight, until the observation is dropped.
    pub(super) fn observe(&self, route: &'static str, headers: &HeaderMap) -> Observation {
        let access_log = self.config.get().settings.access_log;
        Observation::begin(&self.telemetry, route, headers, access_log, self.requests.token())
    }
}
