//! The handler of the routes that generate.

use std::sync::Arc;

use axum::extract::Request as HttpRequest;
use axum::response::Response;
use bytes::Bytes;
use futures_util::{StreamExt, stream};
use http::{HeaderValue, StatusCode};
use tokio::time::{Instant, sleep_until, timeout_at};
use xxhash_rust::xxh3::xxh3_64;

use super::keep_alive::KeepAlive;
use super::{
    HANDOFF_HEADER, PIN_HEADER, SERVED_BY_HEADER, Server, admin, body, headers, priority, respond,
    shutdown,
};
use crate::config::{Config, Settings};
use crate::error::ApiError;
use crate::json::Object;
use crate::openai::{HiddenUsage, IdRewrite, Request, Route, hash_prompt};
use crate::request::{Failure, Target};
use crate::telemetry::Observation;
use crate::upstream::{self, Answer, EventBatch, Job, Losses};

pub async fn generate(server: Arc<Server>, route: Route, mut request: HttpRequest) -> Response {
    let (mut observation, config) = server.observe(route.path(), &mut request);
    let trace = observation.trace.clone();
    let pinned = request.headers().contains_key(PIN_HEADER);
    trace.notes().is_pinned = pinned;
    let deadline = config.settings.request_timeout_secs.map(|limit| Instant::now() + limit.0);
    let prepared = match admit(&server, &config, &observation) {
        Ok(()) => prepare(server, config, route, request, &mut observation).await,
        Err(error) => {
            body::discard(request);
            Err(error)
        }
    };
    let mut hidden_usage = None;
    let result = match prepared.map(|(job, hidden)| {
        hidden_usage = hidden;
        job
    }) {
        Ok(job) => match KeepAlive::of(&job) {
            Some(keep_alive) => Box::pin(keep_alive.around(Box::pin(serve(job, deadline)))).await,
            None => serve(job, deadline).await,
        },
        Err(error) => Err(error.into()),
    };
    if let Ok(Answer::Whole(reply)) = &result {
        observation.count_reply(&reply.body);
    }
    let mut response = respond::finish(observation, result, route.dialect(), hidden_usage);
    if let Some(shape) = trace.notes().served_by().filter(|_| response.status().is_success()) {
        response.headers_mut().insert(SERVED_BY_HEADER, HeaderValue::from_static(shape));
    }
    if let Some(took) = pinned.then(|| trace.notes().handoff_time).flatten() {
        response.headers_mut().insert(HANDOFF_HEADER, (took.as_millis() as u64).into());
    }
    response
}

pub fn admit(server: &Server, config: &Config, observation: &Observation) -> Result<(), ApiError> {
    if !shutdown::takes_new_requests(server) {
        return Err(ApiError::unavailable("The proxy is stopping. Retry on another replica."));
    }
    if let Some(tenant) = observation.trace.tenant.as_ref().map(|tenant| &tenant.settings)
        && let Some(most) = tenant.max_concurrent_requests
        && observation.tenants_earlier_requests >= most.get()
    {
        observation.trace.notes().is_limited = true;
        return Err(ApiError::overloaded(format!(
            "Tenant {} has its max_concurrent_requests of {most} in flight. Retry later.",
            tenant.name
        )));
    }
    match server.requests.len() <= config.settings.max_concurrent_requests.get() {
        true => Ok(()),
        false => Err(ApiError::overloaded(
            "Too many requests are in flight. Retry later, or raise max_concurrent_requests.",
        )),
    }
}

async fn parse(settings: &Settings, route: Route, body: Bytes) -> Result<Request, ApiError> {
    let limits = Job::limits(settings);
    let size = body.len();
    let parse_and_hash = move || {
        let request = Request::parse(route, body, limits)?;
        request
            .each_sequence()
            .step_by(request.samples)
            .for_each(|x| drop(hash_prompt(&request, &x)));
        Ok(request)
    };
    body::process(size, parse_and_hash).await
}

async fn ask_for_usage(
    route: Route,
    body: Bytes,
) -> Result<(Bytes, Option<HiddenUsage>), ApiError> {
    body::process(body.len(), move || {
        let asking = Object::parse(body.clone()).ok().and_then(|x| HiddenUsage::ask(route, &x));
        Ok(asking.map_or((body, None), |(body, hidden)| (body, Some(hidden))))
    })
    .await
}

fn limit_tokens(
    server: &Server,
    request: &Request,
    observation: &mut Observation,
) -> Result<(), ApiError> {
    let Some(tenant) = observation.trace.tenant.clone() else { return Ok(()) };
    let Some(most) = tenant.settings.max_tokens_per_minute else { return Ok(()) };
    let series = server.telemetry.metrics.tenants.of(&tenant);
    let counted = series.prompt_tokens.get() + series.output_tokens.get();
    let tokens = [counted, series.promised_tokens.get().unsigned_abs()];
    if !server.token_limits.allows(tenant.id, most.get(), tokens, Instant::now().into_std()) {
        observation.trace.notes().is_limited = true;
        let name = &tenant.settings.name;
        return Err(ApiError::overloaded(format!(
            "Tenant {name} has used its max_tokens_per_minute of {most}. Retry later."
        )));
    }
    let prompts = request.each_sequence().step_by(request.samples);
    observation.promise(prompts.map(|x| hash_prompt(request, &x).tokens).sum());
    Ok(())
}

async fn prepare(
    server: Arc<Server>,
    config: Arc<Config>,
    route: Route,
    request: HttpRequest,
    observation: &mut Observation,
) -> Result<(Arc<Job>, Option<HiddenUsage>), ApiError> {
    let trace = observation.trace.clone();
    let (head, body) = request.into_parts();
    let body = body::read(&config.settings, &server.buffers, body).await?;
    let (body, mut buffer) =
        body::for_tenant(&config.settings, trace.tenant.as_ref(), route.path(), body).await?;
    let mut target = admin::target(&server, &head)?;
    server.upstream.check_quarantine(&body)?;
    let losses = Arc::new(Losses::new(body.clone()));
    let size = body.len();
    // A tenant's counts and a target's verdict must not depend on how many tokens an event holds.
    let is_counted = trace.tenant.is_some() || trace.targets.are_set();
    let (body, hidden_usage) =
        if is_counted { ask_for_usage(route, body).await? } else { (body, None) };
    buffer.grow(if hidden_usage.is_some() { body.len() } else { 0 })?;
    let mut request = parse(&config.settings, route, body.clone()).await?;
    observation.describe(&request, size);
    limit_tokens(&server, &request, observation)?;
    let mut headers = headers::for_engines(&config, &head, trace.tenant.is_some());
    if let Some(tenant) = &trace.tenant
        && let Some(body) =
            priority::hold_to(tenant.settings.priority, &request, &mut headers, &body)
    {
        buffer.grow(body.len())?;
        request = parse(&config.settings, route, body).await?;
    }
    // A pinned request is there to test its pair, so its failure must show.
    if config.settings.resume_streams && matches!(target, Target::Fleet) {
        request.prepare_to_resume();
    }
    let mut earlier_ids = IdRewrite::default();
    if let Some(public_id) = request.previous_response() {
        let stored = server
            .upstream
            .stored_responses()
            .locate(&server.fleet, &public_id, trace.tenant_id())
            .await?;
        earlier_ids = earlier_ids.with(&stored.id, public_id.into());
        target = Target::StoredResponse { name: stored.name(), instance: stored.instance };
    }
    let in_body = || request.session().map(|key| xxh3_64(key.as_bytes()));
    let session = || headers::session(&head.headers).or_else(in_body);
    let job = Job {
        upstream: server.upstream.clone(),
        headers,
        session: config.uses_sessions().then(session).flatten(),
        conversation: headers::conversation(&head.headers),
        keep_alives: request.stream.then(Arc::default),
        request: Arc::new(request),
        config,
        target,
        avoid: Vec::new(),
        losses,
        earlier_ids,
        trace,
        buffer,
    };
    Ok((Arc::new(job), hidden_usage))
}

async fn serve(job: Arc<Job>, deadline: Option<Instant>) -> Result<Answer, Failure> {
    match deadline {
        None => upstream::serve(job).await,
        Some(deadline) => Box::pin(serve_until(deadline, job)).await,
    }
}

async fn serve_until(deadline: Instant, job: Arc<Job>) -> Result<Answer, Failure> {
    let route = job.request.route;
    let expired = ApiError::new(
        StatusCode::GATEWAY_TIMEOUT,
        "The request took longer than request_timeout_secs.",
    );
    match timeout_at(deadline, upstream::serve(job)).await.map_err(|_| expired.clone())?? {
        Answer::Stream(headers, batches) => {
            let timer = Box::pin(sleep_until(deadline));
            let mut last = Some(EventBatch::broken(route, &expired.into()));
            let mut batches = batches.take_until(timer);
            let limited = stream::poll_fn(move |cx| {
                batches
                    .poll_next_unpin(cx)
                    .map(|batch| batch.or_else(|| batches.take_result().and(last.take())))
            });
            Ok(Answer::Stream(headers, limited.boxed()))
        }
        whole => Ok(whole),
    }
}
