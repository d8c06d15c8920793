//! What the HTTP handlers work with.

use std::sync::{Arc, OnceLock};
use std::time::Instant;

use axum::extract::Request;
use parking_lot::Mutex;
use tokio_util::task::TaskTracker;

use super::client::{Caller, Client};
use super::token_limits::TokenLimits;
use crate::config::{Config, LiveConfig};
use crate::placement::{LiveFleet, Placer};
use crate::sources::Rejections;
use crate::state::Keeper;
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
    pub token_limits: TokenLimits,
    /// `None` with no state file.
    pub keeper: Option<Arc<Keeper>>,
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

    /// So that an order which has been acknowledged outlasts `kill -9`.
    pub async fn save_state(&self) {
        if let Some(keeper) = &self.keeper {
            keeper.flush().await;
        }
    }

    /// Counts a request as in flight, until the observation is dropped. Gives its settings too.
    pub(super) fn observe(
        &self,
        route: &'static str,
        request: &mut Request,
    ) -> (Observation, Arc<Config>) {
        let anyone = || Client { config: self.config.get(), tenant: None };
        let Client { config, tenant } = request.extensions_mut().remove().unwrap_or_else(anyone);
        let caller = request.extensions().get::<Caller>().map(|caller| caller.0);
        let token = self.requests.token();
        (
            Observation::begin(
                &self.telemetry,
                route,
                (request.headers(), caller),
                &config,
                tenant,
                token,
            ),
            config,
        )
    }
}
