//! Draining instances, and pinning a request to a pair.

use std::sync::Arc;

use axum::Json;
use axum::extract::{Path, State};
use http::StatusCode;
use http::request::Parts;

use super::{Server, WorkerStatus, auth};
use crate::error::ApiError;
use crate::fleet::{Fleet, Health, Member, RankRef, Service, mismatch, usable_prefill_ranks};
use crate::moriio::Role;
use crate::placement::LiveFleet;
use crate::request::Target;

/// `PREFILL/RANK DECODE/RANK`, then optionally `alone`.
pub const PIN_HEADER: &str = "x-moriio-proxy-pin";
pub const HANDOFF_HEADER: &str = "x-moriio-proxy-handoff-ms";

fn find(fleet: &LiveFleet, address: &str) -> Result<Member, ApiError> {
    let member = address.parse().ok().and_then(|address| fleet.member_at(&address));
    member.ok_or_else(|| {
        ApiError::new(StatusCode::NOT_FOUND, "No instance has that HOST:PORT. See /workers.")
    })
}

/// How an instance is to be drained.
#[derive(Clone, Copy)]
struct Drain {
    force: bool,
    moves_streams: bool,
}

/// `None` puts it back in service.
fn set_draining(
    server: &Server,
    address: &str,
    drain: Option<Drain>,
) -> Result<Json<WorkerStatus>, ApiError> {
    let draining = drain.is_some();
    if let Ok(address) = address.parse()
        && let Some(gone) = server.fleet.set_gone_drained(&address, draining)
    {
        return Ok(Json(WorkerStatus::of_gone(&address, &gone)));
    }
    let before = find(&server.fleet, address)?;
    let harmless = drain.is_none_or(|drain| drain.force) || !before.is_serving();
    let allowed = |fleet: &Fleet| harmless || fleet.has_stand_in(&before.instance);
    let service = match drain {
        None => Service::Resumed,
        Some(Drain { moves_streams: false, .. }) => Service::Drained,
        Some(Drain { moves_streams: true, .. }) => Service::Emptied,
    };
    let member = server.fleet.order_drain_if(&before.instance, allowed, service);
    let message = "No other instance can take its place, so requests would fail. To drain it anyway, use --force or ?force=true.";
    let member = member.ok_or_else(|| ApiError::new(StatusCode::CONFLICT, message))?;
    Ok(Json(WorkerStatus::of(server, &member)))
}

pub async fn drain(
    State(server): State<Arc<Server>>,
    Path(address): Path<String>,
    request: Parts,
) -> Result<Json<WorkerStatus>, ApiError> {
    auth::require_admin(&server.config.get(), &request)?;
    let has = |flag| request.uri.query().unwrap_or_default().split('&').any(|x| x == flag);
    let drain = Drain { force: has("force=true"), moves_streams: has("now=true") };
    if drain.moves_streams && !server.config.get().settings.resume_streams {
        return Err(ApiError::new(
            StatusCode::CONFLICT,
            "Streams can be moved only if the proxy runs with --resume-streams.",
        ));
    }
    let status = set_draining(&server, &address, Some(drain))?;
    server.save_state().await;
    Ok(status)
}

pub async fn resume(
    State(server): State<Arc<Server>>,
    Path(address): Path<String>,
    request: Parts,
) -> Result<Json<WorkerStatus>, ApiError> {
    auth::require_admin(&server.config.get(), &request)?;
    let status = set_draining(&server, &address, None)?;
    server.save_state().await;
    Ok(status)
}

/// A drained instance can be pinned, so that it can be verified before it is resumed.
fn pinned_rank(fleet: &LiveFleet, place: Option<&str>, role: Role) -> Result<RankRef, ApiError> {
    let form = || {
        ApiError::bad_request(format!(
            "{PIN_HEADER} must be `PREFILL/RANK DECODE/RANK`, with ranks that exist."
        ))
    };
    let (address, rank) = place.and_then(|place| place.split_once('/')).ok_or_else(form)?;
    let Member { instance, health, .. } = find(fleet, address)?;
    if health != Health::Healthy || instance.defect().is_some() {
        return Err(ApiError::unavailable(format!(
            "The pinned {} is not usable. See /workers.",
            role.name()
        )));
    }
    let rank = rank
        .parse()
        .ok()
        .filter(|rank| *rank < instance.ranks && instance.registration.role == role);
    Ok(RankRef { instance, rank: rank.ok_or_else(form)? })
}

/// The whole fleet, unless the request is pinned.
pub fn target(server: &Server, request: &Parts) -> Result<Target, ApiError> {
    let Some(pin) = request.headers.get(PIN_HEADER) else { return Ok(Target::Fleet) };
    auth::require_admin(&server.config.get(), request)?;
    let mut words = pin.to_str().unwrap_or_default().split(' ');
    let prefill = pinned_rank(&server.fleet, words.next(), Role::Prefill)?;
    let decode = pinned_rank(&server.fleet, words.next(), Role::Decode)?;
    let out_of_reach = prefill.rank >= usable_prefill_ranks(&prefill.instance, &decode.instance);
    let reason = mismatch(&prefill.instance, &decode.instance)
        .or(out_of_reach.then_some("this decode reads only rank 0"));
    match reason {
        Some(reason) => {
            Err(ApiError::new(StatusCode::CONFLICT, format!("They cannot pair: {reason}.")))
        }
        None if words.next() == Some("alone") => Ok(Target::Prefill(prefill)),
        None => Ok(Target::Pair { prefill, decode }),
    }
}
