//! Who may call, and who may change things.

use std::net::IpAddr;
use std::sync::Arc;

use axum::extract::{Request, State};
use axum::middleware::Next;
use axum::response::Response;
use http::header::{AUTHORIZATION, FORWARDED, ORIGIN};
use http::request::Parts;
use http::{HeaderMap, StatusCode};

use super::{body, respond};
use crate::config::{Config, LiveConfig, Secret, Tenant};
use crate::error::ApiError;

#[derive(Debug, Clone, Copy)]
pub struct Caller(pub IpAddr);

/// Whose a request is, and the settings that it was let in under.
#[derive(Debug, Clone)]
pub struct Client {
    pub config: Arc<Config>,
    pub tenant: Option<Arc<Tenant>>,
}

/// As a bearer token, or in the header that Anthropic's clients use.
pub fn presents(headers: &HeaderMap, key: &Option<Secret>) -> bool {
    key.as_ref().is_some_and(|key| presents_key(headers, key))
}

fn presents_key(headers: &HeaderMap, key: &Secret) -> bool {
    let bearer = headers.get(AUTHORIZATION).and_then(|value| value.as_bytes().split_at_checked(7));
    let bearer = bearer
        .filter(|(scheme, _)| scheme.eq_ignore_ascii_case(b"bearer "))
        .map(|(_, token)| token);
    let mut presented =
        bearer.into_iter().chain(headers.get("x-api-key").map(|value| value.as_bytes()));
    presented.any(|token| key.matches(token.trim_ascii()))
}

pub async fn require_api_key(
    State(config): State<LiveConfig>,
    mut request: Request,
    next: Next,
) -> Response {
    let config = config.get();
    let headers = request.headers();
    let tenant = config.tenants.iter().find(|tenant| presents_key(headers, &tenant.key)).cloned();
    let has_key = presents(headers, &config.api_key) || presents(headers, &config.admin_key);
    if tenant.is_some() || has_key || !config.requires_key() {
        request.extensions_mut().insert(Client { config, tenant });
        return next.run(request).await;
    }
    let dialect = respond::dialect_of(request.uri().path());
    body::discard(request);
    let message = "Missing or wrong API key. Send it as `Authorization: Bearer KEY`.";
    respond::error(&ApiError::new(StatusCode::UNAUTHORIZED, message), dialect)
}

pub fn require_admin(config: &Config, request: &Parts) -> Result<(), ApiError> {
    if config.tenants.iter().any(|tenant| presents_key(&request.headers, &tenant.key)) {
        return Err(ApiError::new(StatusCode::FORBIDDEN, "A tenant's key may not do this."));
    }
    check_admin(&config.admin_key, &request.headers, request.extensions.get().copied())
}

fn check_admin(
    key: &Option<Secret>,
    headers: &HeaderMap,
    caller: Option<Caller>,
) -> Result<(), ApiError> {
    let forbidden = |message| Err(ApiError::new(StatusCode::FORBIDDEN, message));
    if key.is_some() {
        let missing = ApiError::new(
            StatusCode::UNAUTHORIZED,
            "This needs the admin key, as `Authorization: Bearer KEY`.",
        );
        return if presents(headers, key) { Ok(()) } else { Err(missing) };
    }
    // A page in the operator's browser calls from loopback too, and cannot hide these.
    if headers.contains_key(ORIGIN) || headers.contains_key("sec-fetch-site") {
        return forbidden("A web page may not do this.");
    }
    // So does a load balancer on this host.
    let relayed = headers.contains_key(FORWARDED) || headers.contains_key("x-forwarded-for");
    match caller {
        Some(Caller(ip)) if ip.to_canonical().is_loopback() && !relayed => Ok(()),
        _ => forbidden(
            "Only a caller on the proxy's own host may do this. Set --admin-key to allow others.",
        ),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn without_an_admin_key_only_loopback_may_change_things() {
        let allowed = |ip: &str| {
            check_admin(&None, &HeaderMap::new(), Some(Caller(ip.parse().unwrap()))).is_ok()
        };
        assert!(allowed("127.0.0.1") && allowed("::1") && allowed("::ffff:127.0.0.1"));
        assert!(!allowed("192.0.2.1"));
    }
}
