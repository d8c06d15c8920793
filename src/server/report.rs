//! Samples the fleet for the report and the timeline, and serves them.

use std::collections::HashMap;
use std::num::NonZeroU32;
use std::sync::Arc;
use std::time::{Duration, Instant};

use axum::Json;
use axum::extract::rejection::QueryRejection;
use axum::extract::{Query, State};
use http::StatusCode;
use serde::Deserialize;

use super::Server;
use super::fleet_events::FleetEvents;
use crate::config::Config;
use crate::error::ApiError;
use crate::fleet::EngineKey;
use crate::report::{FleetEvent, LONGEST_WINDOW, Report, ReportScope, TimelineDocument};
use crate::schedule::{Event, Targets};

pub const DEFAULT_WINDOW_SECS: u64 = 300;
const LOOK_FOR_EVENTS_EVERY: Duration = Duration::from_secs(1);
const SAMPLE_EVERY: Duration = Duration::from_millis(250);

fn addresses(server: &Server) -> HashMap<EngineKey, String> {
    server.fleet.read(|fleet| {
        fleet.members().map(|x| (x.instance.key, x.instance.name().to_owned())).collect()
    })
}

fn follow_reload(server: &Server, config: &Config, now: Instant) {
    server.placer.apply(Event::Targets(config.strictest_targets()));
    // Scrapes do this too, but there may be none.
    server.telemetry.metrics.tenants.follow(&config.tenants);
    server.token_limits.retain(|id| {
        config.tenants.iter().any(|x| x.id == id && x.settings.max_tokens_per_minute.is_some())
    });
    let event =
        FleetEvent { text: "the settings or the keys were reloaded".into(), is_fault: false };
    server.telemetry.timeline.lock().record_event(event, now);
}

pub async fn sample_fleet(server: Arc<Server>) {
    let mut sampled = Instant::now();
    let mut config = server.config.get();
    let (mut events, mut looked) = (FleetEvents::default(), sampled);
    loop {
        tokio::time::sleep(SAMPLE_EVERY).await;
        let now = Instant::now();
        let seconds = (now - std::mem::replace(&mut sampled, now)).as_secs_f64();
        server.telemetry.record_sample(&server.placer.sample(seconds));
        let members = addresses(&server);
        server.telemetry.metrics.stages.retain(|key| members.contains_key(&key));
        if now >= looked + LOOK_FOR_EVENTS_EVERY {
            events.look(&server, now);
            looked = now;
        }
        if !Arc::ptr_eq(&std::mem::replace(&mut config, server.config.get()), &config) {
            follow_reload(&server, &config, now);
        }
    }
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Scope {
    window_secs: Option<u64>,
    model: Option<String>,
    target_ttft_ms: Option<NonZeroU32>,
    target_tpot_ms: Option<NonZeroU32>,
}

type ScopeQuery = Result<Query<Scope>, QueryRejection>;

fn read_scope(server: &Server, query: ScopeQuery) -> Result<ReportScope, ApiError> {
    let Query(scope) = query.map_err(|error| ApiError::bad_request(error.body_text()))?;
    let window = Duration::from_secs(scope.window_secs.unwrap_or(DEFAULT_WINDOW_SECS));
    if window.is_zero() || window > LONGEST_WINDOW {
        return Err(ApiError::bad_request(format!(
            "window_secs must be from 1 to {}.",
            LONGEST_WINDOW.as_secs()
        )));
    }
    let asked = Targets::of_millis(scope.target_ttft_ms, scope.target_tpot_ms);
    let targets = asked.or(server.config.get().strictest_targets());
    Ok(ReportScope { window, model: scope.model, targets, by_own_targets: !asked.are_set() })
}

pub async fn timeline(
    State(server): State<Arc<Server>>,
    query: ScopeQuery,
) -> Result<Json<TimelineDocument>, ApiError> {
    let ReportScope { window, targets, .. } = read_scope(&server, query)?;
    let work = move || {
        let timeline = server.telemetry.timeline.lock().clone();
        timeline.document(window, targets, Instant::now())
    };
    let document = tokio::task::spawn_blocking(work).await;
    document.map(Json).map_err(|_| ApiError::unavailable("The proxy is stopping."))
}

pub async fn report(
    State(server): State<Arc<Server>>,
    query: ScopeQuery,
) -> Result<Json<Report>, ApiError> {
    let scope = read_scope(&server, query)?;
    let members = addresses(&server);
    let history = server.telemetry.history.lock().clone();
    let is_unknown = scope.model.as_ref().is_some_and(|model| !history.knows(model));
    // An hour of a large fleet's pairs would stall this thread's streams.
    let work = move || Report::of(&history, &scope, |key| members.get(&key).cloned());
    let report = tokio::task::spawn_blocking(work).await;
    let report = report.map_err(|_| ApiError::unavailable("The proxy is stopping."))?;
    if is_unknown {
        let known = report.other_models.join(", ");
        let message = format!("No instance has had that base model. These have a report: {known}.");
        return Err(ApiError::new(StatusCode::NOT_FOUND, message));
    }
    Ok(Json(report))
}
