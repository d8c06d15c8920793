//! Takes what `verify` has found of a pair.

use std::sync::Arc;

use axum::extract::{Path, State};
use http::StatusCode;
use http::request::Parts;

use super::{PIN_HEADER, Server, admin, auth};
use crate::error::ApiError;
use crate::proof::{FINDINGS, finding_name};
use crate::request::Target;
use crate::schedule::{Check, Event, Why};

/// The pair is named as a pinned request names it.
pub async fn report(
    State(server): State<Arc<Server>>,
    Path(name): Path<String>,
    request: Parts,
) -> Result<StatusCode, ApiError> {
    auth::require_admin(&server.config.get(), &request)?;
    let finding = FINDINGS.into_iter().find(|finding| finding_name(*finding) == name);
    let finding = finding.ok_or_else(|| {
        let names = FINDINGS.map(finding_name).join(", ");
        ApiError::bad_request(format!("A finding is one of: {names}."))
    })?;
    let Target::Pair { prefill, decode } = admin::target(&server, &request)? else {
        let message = format!("{PIN_HEADER} must name the pair, as `PREFILL/RANK DECODE/RANK`.");
        return Err(ApiError::bad_request(message));
    };
    // It is the whole check, as that of a pair whose turn has come is.
    let check = Check::Pair { prefill, decode, why: Why::Rotation };
    server.placer.apply(Event::Checked(&check, finding));
    Ok(StatusCode::NO_CONTENT)
}
