//! Every route. What is not listed here never reaches an engine.

use std::sync::Arc;

use axum::extract::{Request, State};
use axum::response::{Html, IntoResponse, Response};
use axum::routing::{get, post};
use axum::{Json, Router, middleware};
use http::header::{
    CONTENT_SECURITY_POLICY, CONTENT_TYPE, HeaderName, RETRY_AFTER, SERVER, UPGRADE,
};
use http::{HeaderMap, Method, StatusCode};
use serde_json::json;
use tower_http::cors::{AllowHeaders, AllowOrigin, CorsLayer};

use super::Server;
use super::auth::Sight;
use super::metrics::render_metrics;
use super::{
    Status, adapters, admin, auth, body, findings, generate, passthrough, report, requests,
    respond, unknown_route,
};
use crate::config::Config;
use crate::error::ApiError;
use crate::openai::Route;

const UI_POLICY: &str = "default-src 'none'; script-src 'unsafe-inline'; style-src 'unsafe-inline'; \
                         connect-src 'self'; img-src data:; frame-ancestors 'none'";

/// These need only a tokenizer, so any instance of the model can answer.
const POSTS_TO_ONE: [&str; 9] = [
    "/tokenize",
    "/detokenize",
    "/v1/messages/count_tokens",
    "/v1/completions/render",
    "/v1/completions/derender",
    "/v1/chat/completions/render",
    "/v1/chat/completions/derender",
    "/v1/messages/render",
    "/v1/responses/render",
];

/// Checking keys costs each request a layer, so a proxy that has none does without it.
pub struct Routers {
    open: Router,
    keyed: Router,
    /// For web pages that may not call.
    forbidden: Router,
}

impl Routers {
    fn new(open: Router, keyed: Router) -> Self {
        Self { open, keyed, forbidden: Router::new().fallback(foreign_page) }
    }

    pub fn for_request<B>(&self, config: &Config, request: &http::Request<B>) -> Router {
        if auth::is_from_foreign_page(config, request) {
            self.forbidden.clone()
        } else if config.requires_key() {
            self.keyed.clone()
        } else {
            self.open.clone()
        }
    }
}

pub fn all(server: &Arc<Server>) -> Routers {
    Routers::new(router(server, false), router(server, true))
}

fn router(server: &Arc<Server>, requires_key: bool) -> Router {
    let mut guarded = Router::new()
        .route("/v1/models", get(passthrough::models))
        .route("/v1/responses/{id}", get(passthrough::stored_response))
        .route("/v1/responses/{id}/cancel", post(passthrough::stored_response))
        .route("/findings/{finding}", post(findings::report))
        .route("/report", get(report::report))
        .route("/requests", get(requests::requests))
        .route("/timeline", get(report::timeline))
        .route("/workers", get(workers))
        .route("/workers/{address}/drain", post(admin::drain))
        .route("/workers/{address}/resume", post(admin::resume));
    for route in Route::ALL {
        let handler = move |State(server), request| generate::generate(server, route, request);
        guarded = guarded.route(route.path(), post(handler));
    }
    for path in POSTS_TO_ONE {
        guarded = guarded.route(
            path,
            post(move |State(server), request| passthrough::to_one(server, path, request)),
        );
    }
    for path in ["/tokenizer_info", "/version"] {
        guarded = guarded.route(
            path,
            get(move |State(server), request| passthrough::to_one(server, path, request)),
        );
    }
    for path in ["/start_profile", "/stop_profile", "/reset_prefix_cache"] {
        guarded = guarded.route(
            path,
            post(move |State(server), request| passthrough::to_all(server, path, request)),
        );
    }
    for path in [adapters::LOAD, adapters::UNLOAD] {
        let handler =
            move |State(server), request| passthrough::change_adapter(server, path, request);
        guarded = guarded.route(path, post(handler));
    }
    let mut guarded = guarded.fallback(not_found).method_not_allowed_fallback(wrong_method);
    if requires_key {
        guarded =
            guarded.layer(middleware::from_fn_with_state(server.clone(), auth::require_api_key));
    }
    let router = guarded
        .route("/health", get(health))
        .route("/ready", get(ready))
        // vllm-router's names for them.
        .route("/liveness", get(alive))
        .route("/readiness", get(ready))
        // SageMaker's name, which vLLM answers with 200 only while it can serve.
        .route("/ping", get(ready).post(ready))
        .route("/metrics", get(metrics))
        .route("/ui", get(([(CONTENT_SECURITY_POLICY, UI_POLICY)], Html(include_str!("ui.html")))))
        .method_not_allowed_fallback(wrong_method);
    let router = match cors(server) {
        Some(cors) => router.layer(cors),
        None => router,
    };
    router.with_state(server.clone())
}

pub fn metrics_only(server: &Arc<Server>) -> Routers {
    let router = Router::new().route("/metrics", get(all_metrics)).fallback(not_metrics);
    let open = router.with_state(server.clone());
    Routers::new(open.clone(), open)
}

fn cors(server: &Server) -> Option<CorsLayer> {
    let config = server.config.get();
    let origins = Some(&config.settings.cors_origin).filter(|origins| !origins.is_empty())?;
    let any = origins.iter().any(|origin| origin == "*");
    let layer = CorsLayer::new()
        .allow_origin(if any { AllowOrigin::any() } else { AllowOrigin::list(origins.clone()) })
        .allow_methods([Method::GET, Method::POST])
        .allow_headers(AllowHeaders::mirror_request())
        .expose_headers([
            HeaderName::from_static("x-request-id"),
            HeaderName::from_static("request-id"),
            HeaderName::from_static(super::SERVED_BY_HEADER),
            RETRY_AFTER,
        ]);
    Some(layer)
}

/// It lets a probe tell a proxy from an engine.
const OWN_NAME: [(HeaderName, &str); 1] = [(SERVER, env!("CARGO_PKG_NAME"))];

async fn alive() -> Response {
    (OWN_NAME, Json(json!({"status": "ok"}))).into_response()
}

/// Scripts that were written for vllm-router poll this until there is a pair.
async fn health(State(server): State<Arc<Server>>) -> Response {
    let awaits_pair = server.config.get().is_from_router_line() && server.stopping.get().is_none();
    match awaits_pair && !server.is_ready() {
        true => (OWN_NAME, ready(State(server)).await).into_response(),
        false => alive().await,
    }
}

async fn ready(State(server): State<Arc<Server>>) -> Result<Response, ApiError> {
    match (server.is_ready(), server.stopping.get()) {
        (true, _) => Ok(Json(json!({"status": "ready"})).into_response()),
        (false, Some(_)) => Err(ApiError::unavailable("The proxy is stopping.")),
        (false, None) => Err(ApiError::unavailable(format!(
            "No usable pair: {}.",
            server.fleet.why_no_pair(None)
        ))),
    }
}

async fn metrics(
    State(server): State<Arc<Server>>,
    headers: HeaderMap,
) -> Result<Response, ApiError> {
    metrics_within(&server, &Sight::of(&server.config.get(), &headers))
}

/// The operator opened this port for Prometheus, and clients are not sent to it.
async fn all_metrics(State(server): State<Arc<Server>>) -> Result<Response, ApiError> {
    metrics_within(&server, &Sight::Everyone)
}

fn metrics_within(server: &Server, sight: &Sight) -> Result<Response, ApiError> {
    let text = render_metrics(server, sight)
        .map_err(|error| ApiError::new(StatusCode::INTERNAL_SERVER_ERROR, error.to_string()))?;
    Ok(([(CONTENT_TYPE, "application/openmetrics-text; version=1.0.0; charset=utf-8")], text)
        .into_response())
}

async fn workers(State(server): State<Arc<Server>>, headers: HeaderMap) -> Json<Status> {
    Json(Status::of(&server, &Sight::of(&server.config.get(), &headers)))
}

async fn foreign_page(request: Request) -> Response {
    let dialect = respond::dialect_of(request.uri().path());
    body::discard(request);
    let message = "A web page may call the proxy only if --cors-origin names its origin.";
    respond::error(&ApiError::new(StatusCode::FORBIDDEN, message), dialect)
}

async fn not_found(request: Request) -> ApiError {
    let others = ["/v1/models", "/health", "/ready", "/metrics", "/version", "/workers", "/ui"];
    let routes = Route::ALL.map(Route::path).into_iter().chain(POSTS_TO_ONE).chain(others);
    let error = unknown_route::error(request.uri().path(), routes);
    body::discard(request);
    error
}

async fn not_metrics(request: Request) -> ApiError {
    body::discard(request);
    let message = "This is --prometheus-port, which serves only /metrics. Send the rest to --port.";
    ApiError::new(StatusCode::NOT_FOUND, message)
}

async fn wrong_method(method: Method, headers: HeaderMap) -> ApiError {
    // Codex falls back to HTTP at once on this status, and on any other only after retries.
    if headers.get(UPGRADE).is_some_and(|to| to.as_bytes().eq_ignore_ascii_case(b"websocket")) {
        return ApiError::new(
            StatusCode::UPGRADE_REQUIRED,
            "There is no WebSocket here. Use POST.",
        );
    }
    ApiError::new(StatusCode::METHOD_NOT_ALLOWED, format!("This route does not take {method}."))
}
