//! Who may call, and who may change things.

use std::sync::Arc;

use axum::extract::{Request, State};
use axum::middleware::Next;
use axum::response::Response;
use http::header::{AUTHORIZATION, ORIGIN};
use http::request::Parts;
use http::{HeaderMap, StatusCode};

use super::client::{Caller, Client};
use super::{Server, body, respond};
use crate::config::{Config, Secret, Tenant};
use crate::error::ApiError;

/// A page in the operator's browser calls from loopback too, and cannot hide the first two. Load
/// balancers on this host add the rest.
const ON_BEHALF_OF_OTHERS: [&str; 7] = [
    "origin",
    "sec-fetch-site",
    "forwarded",
    "x-forwarded-for",
    "x-forwarded-proto",
    "x-real-ip",
    "via",
];

/// As a bearer token, or in the header that Anthropic's clients use.
pub fn presents(headers: &HeaderMap, key: &Option<Secret>) -> bool {
    key.as_ref().is_some_and(|key| presents_key(headers, key))
}

fn is_tenants(headers: &HeaderMap, tenant: &Tenant) -> bool {
    tenant.keys.iter().any(|key| presents_key(headers, key))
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
    State(server): State<Arc<Server>>,
    mut request: Request,
    next: Next,
) -> Response {
    let config = server.config.get();
    let headers = request.headers();
    let tenant = config.tenants.iter().find(|tenant| is_tenants(headers, tenant)).cloned();
    let has_key = presents(headers, &config.api_key) || presents(headers, &config.admin_key);
    if tenant.is_some() || has_key || !config.requires_key() {
        request.extensions_mut().insert(Client { config, tenant });
        return next.run(request).await;
    }
    // `/ui` asks with no key, to learn whether it needs one.
    if !request.method().is_safe()
        || headers.contains_key(AUTHORIZATION)
        || headers.contains_key("x-api-key")
    {
        server
            .telemetry
            .metrics
            .refused_keys
            .record(request.extensions().get::<Caller>().map(|x| x.0));
    }
    let dialect = respond::dialect_of(request.uri().path());
    body::discard(request);
    let message = "Missing or wrong API key. Send it as `Authorization: Bearer KEY`.";
    respond::error(&ApiError::new(StatusCode::UNAUTHORIZED, message), dialect)
}

pub fn require_admin(config: &Config, request: &Parts) -> Result<(), ApiError> {
    if config.tenants.iter().any(|tenant| is_tenants(&request.headers, tenant)) {
        return Err(ApiError::new(StatusCode::FORBIDDEN, "A tenant's key may not do this."));
    }
    if config.admin_key.is_some() {
        let message = "This needs the admin key, as `Authorization: Bearer KEY`.";
        let missing = ApiError::new(StatusCode::UNAUTHORIZED, message);
        return if presents(&request.headers, &config.admin_key) { Ok(()) } else { Err(missing) };
    }
    let message = "Only a caller on the proxy's own host, and no web page, may do this. Set \
                   --admin-key to allow others.";
    if is_local(request) { Ok(()) } else { Err(ApiError::new(StatusCode::FORBIDDEN, message)) }
}

/// A program on the proxy's own host.
pub fn is_local(request: &Parts) -> bool {
    let caller = request.extensions.get::<Caller>();
    caller.is_some_and(|Caller(ip)| ip.to_canonical().is_loopback())
        && !ON_BEHALF_OF_OTHERS.iter().any(|name| request.headers.contains_key(*name))
}

/// A browser lets any page send a simple POST without asking, and only hides the reply from it.
pub fn is_from_foreign_page<B>(config: &Config, request: &http::Request<B>) -> bool {
    let is_allowed = |origin| config.settings.cors_origin.iter().any(|x| x == "*" || x == origin);
    !request.method().is_safe() && request.headers().get(ORIGIN).is_some_and(|x| !is_allowed(x))
}

/// Whose traffic a caller may see.
pub enum Sight {
    Everyone,
    /// With no tenant, that of none.
    Own(Option<Arc<Tenant>>),
}

impl Sight {
    pub fn of(config: &Config, headers: &HeaderMap) -> Self {
        let is_operator =
            presents(headers, &config.api_key) || presents(headers, &config.admin_key);
        if is_operator || !config.requires_key() {
            return Self::Everyone;
        }
        Self::Own(config.tenants.iter().find(|tenant| is_tenants(headers, tenant)).cloned())
    }

    pub fn includes(&self, tenant: &str) -> bool {
        match self {
            Self::Everyone => true,
            Self::Own(own) => own.as_ref().is_some_and(|own| *own.settings.name == *tenant),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_loopback_is_local() {
        let from = |ip: &str| {
            let request = http::Request::builder().extension(Caller(ip.parse().unwrap()));
            is_local(&request.body(()).unwrap().into_parts().0)
        };
        assert!(from("127.0.0.1") && from("::1") && from("::ffff:127.0.0.1"));
        assert!(!from("192.0.2.1"));
    }
}
