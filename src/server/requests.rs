//! `/requests`: the running requests, and the slowest and the failed ones of the last hour.

use std::sync::Arc;
use std::time::Instant;

use axum::Json;
use axum::extract::rejection::QueryRejection;
use axum::extract::{Query, State};
use http::HeaderMap;
use serde::{Deserialize, Serialize};

use super::Server;
use super::auth::Sight;
use crate::error::ApiError;
use crate::telemetry::{Outcome, RUNNING, RequestRecord};

pub const DEFAULT_LIMIT: usize = 20;
const HIGHEST_LIMIT: usize = 1000;
/// People give a time to the minute, and their clocks differ.
const AROUND_SECS: f64 = 90.0;

#[derive(Debug, Default, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct RequestFilter {
    tenant: Option<String>,
    user: Option<String>,
    /// Part of an id, a name, an address or a reason.
    text: Option<String>,
    /// It was in flight at about this time, in seconds since 1970.
    at: Option<f64>,
    /// For each list.
    limit: Option<usize>,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct RequestList {
    /// Before the limit.
    pub matched: usize,
    pub requests: Vec<Arc<RequestRecord>>,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct RequestLists {
    /// In these two, the one whose client waited longest for a token is first.
    pub running: RequestList,
    pub slowest: RequestList,
    /// The latest is first.
    pub failed: RequestList,
}

impl RequestFilter {
    fn keeps(&self, x: &RequestRecord) -> bool {
        let texts = [
            &x.client_request_id,
            &x.client,
            &x.tenant,
            &x.user,
            &x.model,
            &x.prefill,
            &x.decode,
            &x.reason,
            &x.engine_request_id,
        ];
        let has = |part: &String| {
            // The id in an answer has its route's prefix.
            part.contains(&x.request_id)
                || texts
                    .into_iter()
                    .flatten()
                    .chain([&x.request_id, &x.outcome])
                    .any(|x| x.contains(part))
        };
        let in_flight = x.arrived - AROUND_SECS..=x.arrived + x.total_ms / 1e3 + AROUND_SECS;
        (self.tenant.is_none() || self.tenant == x.tenant)
            && (self.user.is_none() || self.user == x.user)
            && self.text.as_ref().is_none_or(has)
            && self.at.is_none_or(|at| in_flight.contains(&at))
    }
}

fn lists(
    mut records: Vec<Arc<RequestRecord>>,
    sight: &Sight,
    filter: &RequestFilter,
) -> RequestLists {
    let is_seen = |x: &RequestRecord| {
        matches!(sight, Sight::Everyone) || x.tenant.as_deref().is_some_and(|x| sight.includes(x))
    };
    records.retain(|x| is_seen(x) && filter.keeps(x));
    let list = |outcomes: &[&str], badness: fn(&RequestRecord) -> f64| {
        let mut requests: Vec<_> =
            records.iter().filter(|x| outcomes.contains(&&*x.outcome)).cloned().collect();
        requests.sort_by(|a, b| badness(b).total_cmp(&badness(a)));
        let matched = requests.len();
        requests.truncate(filter.limit.unwrap_or(DEFAULT_LIMIT).min(HIGHEST_LIMIT));
        RequestList { matched, requests }
    };
    let failures = [Outcome::Error, Outcome::Overloaded, Outcome::Limited, Outcome::ClientError];
    RequestLists {
        running: list(&[RUNNING], RequestRecord::longest_wait),
        slowest: list(
            &[Outcome::Ok, Outcome::Cancelled].map(Outcome::name),
            RequestRecord::longest_wait,
        ),
        failed: list(&failures.map(Outcome::name), |x| x.arrived),
    }
}

pub async fn requests(
    State(server): State<Arc<Server>>,
    headers: HeaderMap,
    filter: Result<Query<RequestFilter>, QueryRejection>,
) -> Result<Json<RequestLists>, ApiError> {
    let Query(filter) = filter.map_err(|error| ApiError::bad_request(error.body_text()))?;
    let sight = Sight::of(&server.config.get(), &headers);
    // Thousands of records would stall this thread's streams.
    let work = move || lists(server.telemetry.requests.records(Instant::now()), &sight, &filter);
    let lists = tokio::task::spawn_blocking(work).await;
    lists.map(Json).map_err(|_| ApiError::unavailable("The proxy is stopping."))
}
