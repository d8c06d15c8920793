//! Samples the fleet for the report, and serves it.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::{Duration, Instant};

use axum::Json;
use axum::extract::rejection::QueryRejection;
use axum::extract::{Query, State};
use http::StatusCode;
use serde::Deserialize;

use super::Server;
use crate::error::ApiError;
use crate::fleet::EngineKey;
use crate::report::{LONGEST_WINDOW, Report};

pub const DEFAULT_WINDOW_SECS: u64 = 300;
const SAMPLE_EVERY: Duration = Duration::from_millis(250);

fn addresses(server: &Server) -> HashMap<EngineKey, String> {
    server.fleet.read(|fleet| {
        fleet.members().map(|x| (x.instance.key, x.instance.name().to_owned())).collect()
    })
}

pub async fn sample_fleet(server: Arc<Server>) {
    let mut sampled = Instant::now();
    let mut config = server.config.get();
    loop {
        tokio::time::sleep(SAMPLE_EVERY).await;
        let now = Instant::now();
        let seconds = (now - std::mem::replace(&mut sampled, now)).as_secs_f64();
        server.telemetry.record_sample(&server.placer.sample(seconds));
        let members = addresses(&server);
        server.telemetry.metrics.stages.retain(|key| members.contains_key(&key));
        // Scrapes do this too, but there may be none.
        if !Arc::ptr_eq(&std::mem::replace(&mut config, server.config.get()), &config) {
            server.telemetry.metrics.tenants.follow(&config.tenants);
        }
    }
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Scope {
    window_secs: Option<u64>,
    model: Option<String>,
}

pub async fn report(
    State(server): State<Arc<Server>>,
    scope: Result<Query<Scope>, QueryRejection>,
) -> Result<Json<Report>, ApiError> {
    let bad = |message: String| ApiError::new(StatusCode::BAD_REQUEST, message);
    let Query(Scope { window_secs, model }) = scope.map_err(|error| bad(error.body_text()))?;
    let window = Duration::from_secs(window_secs.unwrap_or(DEFAULT_WINDOW_SECS));
    if window.is_zero() || window > LONGEST_WINDOW {
        return Err(bad(format!("window_secs must be from 1 to {}.", LONGEST_WINDOW.as_secs())));
    }
    let members = addresses(&server);
    let history = server.telemetry.history.lock().clone();
    let is_unknown = model.as_ref().is_some_and(|model| !history.knows(model));
    // An hour of a large fleet's pairs would stall this thread's streams.
    let work =
        move || Report::of(&history, window, model.as_deref(), |key| members.get(&key).cloned());
    let report = tokio::task::spawn_blocking(work).await;
    let report = report.map_err(|_| ApiError::unavailable("The proxy is stopping."))?;
    if is_unknown {
        let known = report.other_models.join(", ");
        let message = format!("No instance has had that base model. These have a report: {known}.");
        return Err(ApiError::new(StatusCode::NOT_FOUND, message));
    }
    Ok(Json(report))
}
