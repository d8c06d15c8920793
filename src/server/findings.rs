//! Takes what `verify` has found of a pair.

use std::sync::Arc;

use axum::extract::{Path, Query, State};
use http::StatusCode;
use http::request::Parts;

use super::{PIN_HEADER, Server, admin, auth};
use crate::error::ApiError;
use crate::health::{LONG_PROMPT_TOKENS, MOST_CHECKED_TOKENS, Verdict};
use crate::proof::{FINDINGS, finding_name};
use crate::request::Target;
use crate::schedule::Event;

#[derive(serde::Deserialize)]
#[serde(deny_unknown_fields)]
struct Strength {
    /// The length of the prompt that the finding is about.
    tokens: Option<u64>,
}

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
    let Query(Strength { tokens }) = Query::try_from_uri(&request.uri)
        .map_err(|error| ApiError::bad_request(error.body_text()))?;
    let tokens = tokens.unwrap_or(LONG_PROMPT_TOKENS).clamp(1, MOST_CHECKED_TOKENS);
    let verdict = Verdict::new(finding, tokens);
    server.placer.apply(Event::Verified { prefill: &prefill, decode: &decode, verdict });
    server.save_state().await;
    Ok(StatusCode::NO_CONTENT)
}
