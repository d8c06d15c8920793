//! The handler of the routes that generate.

use std::sync::Arc;

use axum::extract::Request as HttpRequest;
use axum::response::Response;
use bytes::Bytes;
use futures_util::{StreamExt, stream};
use http::StatusCode;
use tokio::time::{Instant, sleep_until, timeout_at};
use xxhash_rust::xxh3::xxh3_64;

use super::keep_alive::KeepAlive;
use super::{HANDOFF_HEADER, PIN_HEADER, admin, body, headers, respond, shutdown};
use crate::app::App;
use crate::dispatch::{self, Answer, Failure, Job, Piece};
use crate::error::ApiError;
use crate::openai::{Limits, Request, Route, generated_tokens};
use crate::telemetry::{Observation, Trail};

/// A larger body is parsed off the serving thread, whose streams would stall.
const LARGEST_INLINE_BODY: usize = 4 << 20;

pub async fn generate(app: Arc<App>, route: Route, request: HttpRequest) -> Response {
    let mut observation = Observation::begin(&app, route.path(), request.headers());
    let (trail, pinned) = (observation.trail.clone(), request.headers().contains_key(PIN_HEADER));
    let deadline = app.settings().request_timeout_secs.map(|limit| Instant::now() + limit.0);
    let result = match prepare(app, route, request, trail.clone()).await {
        Ok(job) => match KeepAlive::of(&job) {
            Some(keep_alive) => Box::pin(keep_alive.around(Box::pin(serve(job, deadline)))).await,
            None => serve(job, deadline).await,
        },
        Err(error) => Err(error.into()),
    };
    if let Ok(Answer::Whole(reply)) = &result {
        observation.count_output(generated_tokens(&reply.body));
    }
    let mut response = respond::finish(observation, result, route.dialect());
    if let Some(took) = pinned.then(|| trail.notes().handoff_time).flatten() {
        response.headers_mut().insert(HANDOFF_HEADER, (took.as_millis() as u64).into());
    }
    response
}

pub fn admit(app: &App) -> Result<(), ApiError> {
    if !shutdown::takes_new_requests(app) {
        return Err(ApiError::unavailable("The proxy is stopping. Retry on another replica."));
    }
    match app.requests.len() <= app.settings().max_concurrent_requests.get() {
        true => Ok(()),
        false => Err(ApiError::overloaded(
            "Too many requests are in flight. Retry later, or raise max_concurrent_requests.",
        )),
    }
}

async fn parse(app: &App, route: Route, body: Bytes) -> Result<Request, ApiError> {
    let settings = app.settings();
    let limits = Limits {
        max_depth: settings.max_json_depth.into(),
        max_sequences: settings.max_sequences.get(),
        split_remote_media: settings.split_remote_media,
    };
    if body.len() <= LARGEST_INLINE_BODY {
        return Request::parse(route, body, limits);
    }
    let parsed = tokio::task::spawn_blocking(move || Request::parse(route, body, limits)).await;
    parsed.map_err(|_| ApiError::unavailable("The proxy is stopping."))?
}

async fn prepare(
    app: Arc<App>,
    route: Route,
    request: HttpRequest,
    trail: Arc<Trail>,
) -> Result<Arc<Job>, ApiError> {
    if let Err(error) = admit(&app) {
        body::discard(request);
        return Err(error);
    }
    let (head, body) = request.into_parts();
    let (body, _buffer) = body::read(&app, body).await?;
    let pinned = admin::pinned_pair(&app, &head)?;
    let request = parse(&app, route, body).await?;
    let in_body = || request.session().map(|key| xxh3_64(key.as_bytes()));
    let session = app
        .config
        .uses_sessions()
        .then(|| headers::session(&head.headers).or_else(in_body))
        .flatten();
    let headers = headers::for_engines(&app, &head.headers);
    let keep_alives = request.stream.then(Arc::default);
    Ok(Arc::new(Job { app, request, headers, session, pinned, trail, keep_alives, _buffer }))
}

async fn serve(job: Arc<Job>, deadline: Option<Instant>) -> Result<Answer, Failure> {
    match deadline {
        None => dispatch::serve(job).await,
        Some(deadline) => Box::pin(serve_until(deadline, job)).await,
    }
}

async fn serve_until(deadline: Instant, job: Arc<Job>) -> Result<Answer, Failure> {
    let route = job.request.route;
    let expired = ApiError::new(
        StatusCode::GATEWAY_TIMEOUT,
        "The request took longer than request_timeout_secs.",
    );
    match timeout_at(deadline, dispatch::serve(job)).await.map_err(|_| expired.clone())?? {
        Answer::Stream(headers, pieces) => {
            let timer = Box::pin(sleep_until(deadline));
            let mut last = Some(Piece::broken(route, &expired.into()));
            let mut pieces = pieces.take_until(timer);
            let limited = stream::poll_fn(move |cx| {
                pieces
                    .poll_next_unpin(cx)
                    .map(|piece| piece.or_else(|| pieces.take_result().and(last.take())))
            });
            Ok(Answer::Stream(headers, limited.boxed()))
        }
        whole => Ok(whole),
    }
}
