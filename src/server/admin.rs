//! Draining instances, and pinning a request to a pair.

use std::sync::Arc;

use axum::Json;
use axum::extract::{Path, State};
use http::StatusCode;
use http::request::Parts;

use super::{WorkerStatus, auth};
use crate::app::App;
use crate::dispatch::Pinned;
use crate::error::ApiError;
use crate::fleet::{Fleet, Health, Member, mismatch, usable_prefill_ranks};
use crate::moriio::Role;
use crate::schedule::RankRef;

/// `PREFILL/RANK DECODE/RANK`, then optionally `alone`.
pub const PIN_HEADER: &str = "x-moriio-proxy-pin";
pub const HANDOFF_HEADER: &str = "x-moriio-proxy-handoff-ms";

fn find<'a>(fleet: &'a mut Fleet, address: &str) -> Result<&'a mut Member, ApiError> {
    let member = address.parse().ok().and_then(|address| fleet.at(&address));
    member.ok_or_else(|| {
        ApiError::new(StatusCode::NOT_FOUND, "No instance has that HOST:PORT. See /workers.")
    })
}

fn set_draining(
    app: &App,
    address: &str,
    draining: bool,
    force: bool,
) -> Result<Json<WorkerStatus>, ApiError> {
    let member = app.change_fleet(|fleet| {
        let before = find(fleet, address)?.clone();
        if draining && !force && before.is_serving() && !fleet.has_stand_in(&before.instance) {
            let message = "No other instance can take its place, so requests would fail. To drain it anyway, use --force or ?force=true.";
            return Err(ApiError::new(StatusCode::CONFLICT, message));
        }
        let member = find(fleet, address)?;
        member.draining = draining;
        crate::telemetry::log_state_change(&before, member);
        Ok(member.clone())
    })?;
    Ok(Json(WorkerStatus::of(app, &member)))
}

pub async fn drain(
    State(app): State<Arc<App>>,
    Path(address): Path<String>,
    request: Parts,
) -> Result<Json<WorkerStatus>, ApiError> {
    auth::require_admin(&app, &request)?;
    set_draining(&app, &address, true, request.uri.query() == Some("force=true"))
}

pub async fn resume(
    State(app): State<Arc<App>>,
    Path(address): Path<String>,
    request: Parts,
) -> Result<Json<WorkerStatus>, ApiError> {
    auth::require_admin(&app, &request)?;
    set_draining(&app, &address, false, false)
}

/// A drained instance can be pinned, so that it can be verified before it is resumed.
fn pick(fleet: &mut Fleet, place: Option<&str>, role: Role) -> Result<RankRef, ApiError> {
    let form = || {
        ApiError::bad_request(format!(
            "{PIN_HEADER} must be `PREFILL/RANK DECODE/RANK`, with ranks that exist."
        ))
    };
    let (address, rank) = place.and_then(|place| place.split_once('/')).ok_or_else(form)?;
    let Member { instance, health, .. } = find(fleet, address)?;
    if *health != Health::Healthy || instance.defect().is_some() {
        return Err(ApiError::unavailable(format!(
            "The pinned {} is not usable. See /workers.",
            role.name()
        )));
    }
    let rank = rank
        .parse()
        .ok()
        .filter(|rank| *rank < instance.ranks && instance.registration.role == role);
    Ok(RankRef { instance: instance.clone(), rank: rank.ok_or_else(form)? })
}

pub fn pinned_pair(app: &App, request: &Parts) -> Result<Option<Pinned>, ApiError> {
    let Some(pin) = request.headers.get(PIN_HEADER) else { return Ok(None) };
    auth::require_admin(app, request)?;
    let (mut words, mut fleet) = (pin.to_str().unwrap_or_default().split(' '), app.fleet());
    let prefill = pick(&mut fleet, words.next(), Role::Prefill)?;
    let decode = pick(&mut fleet, words.next(), Role::Decode)?;
    let out_of_reach = prefill.rank >= usable_prefill_ranks(&prefill.instance, &decode.instance);
    let reason = mismatch(&prefill.instance, &decode.instance)
        .or(out_of_reach.then_some("this decode reads only rank 0"));
    match reason {
        Some(reason) => {
            Err(ApiError::new(StatusCode::CONFLICT, format!("They cannot pair: {reason}.")))
        }
        None => Ok(Some(Pinned { prefill, decode, alone: words.next() == Some("alone") })),
    }
}
