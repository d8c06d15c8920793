//! Routes that generate nothing, and go to one instance or to all.

use std::collections::HashSet;
use std::sync::Arc;
use std::time::Duration;

use axum::extract::{Path, Request, State};
use axum::response::Response;
use futures_util::future::join_all;
use http::Uri;
use http::request::Parts;
use serde_json::{Value, json};
use tokio::time::{Instant, sleep};

use super::{Server, adapters, auth, body, generate, headers, respond};
use crate::error::ApiError;
use crate::fleet::{Health, Instance, Member, why_no_pair};
use crate::json::Object;
use crate::request::{Failure, Reply};
use crate::schedule::{Event, TenantId};
use crate::upstream::{Answer, Call, Reservation, explain_loss};

const QUICK_CALL: Duration = Duration::from_secs(60);
const MODEL_LIST: Duration = Duration::from_secs(10);
/// Writing a profile to disk takes minutes.
const SLOW_CALL: Duration = Duration::from_secs(1800);
const MOST_TRIES: usize = 3;

type CallResult = Result<Answer, Failure>;

struct ClientCall {
    head: Parts,
    call: Call,
    tenant: TenantId,
    _buffer: Reservation,
}

async fn observed(
    server: &Arc<Server>,
    route: &'static str,
    mut request: Request,
    serve: impl AsyncFnOnce(ClientCall) -> CallResult,
) -> Response {
    let (observation, config) = server.observe(route, &mut request);
    let trace = &observation.trace;
    if let Err(error) = generate::admit(server, &config, &observation) {
        body::discard(request);
        return respond::finish(observation, Err(error.into()), respond::dialect_of(route), None);
    }
    let (head, body) = request.into_parts();
    let body = async {
        let body = body::read(&config.settings, &server.buffers, body).await?;
        body::for_tenant(&config.settings, trace.tenant.as_ref(), route, body).await
    };
    let result = match body.await {
        Ok((body, _buffer)) => {
            // Only the path of a request that came with a whole URL.
            let uri = head.uri.path_and_query().cloned().map(Uri::from).unwrap_or_default();
            let method = head.method.clone();
            let headers = headers::for_engines(&config, &head, trace.tenant.is_some());
            let call =
                Call { method, uri, headers, body, ids: Default::default(), timeout: QUICK_CALL };
            serve(ClientCall { head, call, tenant: trace.tenant_id(), _buffer }).await
        }
        Err(error) => Err(error.into()),
    };
    respond::finish(observation, result, respond::dialect_of(route), None)
}

/// The serving instances that have `model`, in random order, after a short wait for one.
async fn candidates(server: &Server, model: Option<&str>) -> Result<Vec<Arc<Instance>>, ApiError> {
    let deadline = Instant::now() + server.config.get().settings.pair_wait_secs.0;
    let is_unknown =
        |model: &str| server.fleet.read(|fleet| fleet.alternatives_to(model).is_some());
    if model.is_some_and(is_unknown) {
        server.fleet.refresh_models().await;
    }
    loop {
        // Any engine can say that a model does not exist.
        let model = model.filter(|model| !is_unknown(model));
        let fits =
            |x: &Member| x.is_serving() && model.is_none_or(|model| x.instance.may_serve(model));
        let mut found = instances(server, fits);
        fastrand::shuffle(&mut found);
        if !found.is_empty() {
            return Ok(found);
        }
        if Instant::now() >= deadline {
            let reason = server.fleet.read(|fleet| why_no_pair(fleet, model, None));
            return Err(ApiError::unavailable(format!("No instance can answer: {reason}.")));
        }
        sleep(Duration::from_millis(50)).await;
    }
}

fn instances(server: &Server, wanted: impl Fn(&Member) -> bool) -> Vec<Arc<Instance>> {
    server
        .fleet
        .read(|fleet| fleet.members().filter(|x| wanted(x)).map(|x| x.instance.clone()).collect())
}

async fn first_answer(
    server: &Arc<Server>,
    instances: &[Arc<Instance>],
    request: &Call,
) -> CallResult {
    let mut result = Err(ApiError::unavailable("No instance is serving.").into());
    for instance in instances.iter().take(MOST_TRIES) {
        result = server.upstream.call(instance, request, &server.config.get().settings).await;
        match &result {
            Err(Failure::Engine(reply)) if reply.status.is_client_error() => break,
            Err(_) => {}
            Ok(_) => break,
        }
    }
    result
}

pub async fn to_one(server: Arc<Server>, route: &'static str, request: Request) -> Response {
    observed(&server, route, request, async |ClientCall { call, _buffer, .. }| {
        let model: Option<String> =
            Object::parse(call.body.clone()).ok().and_then(|body| body.decode("model"));
        first_answer(&server, &candidates(&server, model.as_deref()).await?, &call).await
    })
    .await
}

fn healthy_instances(server: &Server) -> Vec<Arc<Instance>> {
    instances(server, |member| member.health == Health::Healthy)
}

async fn worst_answer(
    server: &Arc<Server>,
    instances: &[Arc<Instance>],
    request: Call,
) -> CallResult {
    let request = Call { timeout: SLOW_CALL, ..request };
    let config = server.config.get();
    let servers = instances.iter().flat_map(|x| x.servers().map(move |address| (x, address)));
    let calls =
        servers.map(|(x, address)| server.upstream.call_at(x, address, &request, &config.settings));
    let results = join_all(Vec::from_iter(calls)).await;
    // One failure is the answer. So is one engine that says it could not do it.
    let declined = |result: &CallResult| match result {
        Ok(Answer::Whole(reply)) => {
            Object::parse(reply.body.clone()).is_ok_and(|x| x.decode("success") == Some(false))
        }
        _ => false,
    };
    let worst = results.into_iter().max_by_key(|result| (result.is_err(), declined(result)));
    worst.unwrap_or_else(|| Err(ApiError::unavailable("No instance is healthy.").into()))
}

pub async fn to_all(server: Arc<Server>, route: &'static str, request: Request) -> Response {
    observed(&server, route, request, async |ClientCall { head, call, _buffer, .. }| {
        auth::require_admin(&server.config.get(), &head)?;
        let answer = worst_answer(&server, &healthy_instances(&server), call).await;
        if route == "/reset_prefix_cache" {
            server.placer.apply(Event::PrefixesReset);
        }
        answer
    })
    .await
}

/// Loads or unloads an adapter, and answers once requests for it will be routed accordingly.
pub async fn change_adapter(
    server: Arc<Server>,
    route: &'static str,
    request: Request,
) -> Response {
    observed(&server, route, request, async |ClientCall { head, call, _buffer, .. }| {
        auth::require_admin(&server.config.get(), &head)?;
        server.fleet.refresh_models().await;
        let instances = adapters::targets(healthy_instances(&server), route, &call.body)?;
        let answer = worst_answer(&server, &instances, call).await;
        server.fleet.refresh_models().await;
        answer
    })
    .await
}

/// Asks the engines each time, so that their keys and their latest adapters apply.
pub async fn models(State(server): State<Arc<Server>>, request: Request) -> Response {
    observed(&server, "/v1/models", request, async |ClientCall { call, .. }| {
        let mut instances = candidates(&server, None).await?;
        instances.sort_by_cached_key(|x| x.model_names().map(str::to_owned).collect::<Vec<_>>());
        let alike = instances
            .chunk_by(|a, b| a.profile.models.is_some() && a.profile.models == b.profile.models);
        let call = Call { timeout: MODEL_LIST, ..call };
        union(join_all(alike.map(|instances| first_answer(&server, instances, &call))).await)
    })
    .await
}

fn union(lists: Vec<CallResult>) -> CallResult {
    let mut models = Vec::new();
    let mut seen = HashSet::new();
    let mut template = None;
    let mut failure = ApiError::bad_gateway("No instance gave a list of models.").into();
    for list in lists {
        match list {
            Ok(Answer::Whole(reply)) => {
                let listed = Object::parse(reply.body.clone())
                    .ok()
                    .and_then(|body| body.decode::<Vec<Value>>("data"));
                template = listed.as_ref().map(|_| reply).or(template);
                models.extend(
                    listed
                        .into_iter()
                        .flatten()
                        .filter(|model| seen.insert(model["id"].to_string())),
                );
            }
            Ok(Answer::Stream(..)) => {}
            Err(error) => failure = error,
        }
    }
    let body = json!({"object": "list", "data": models}).to_string().into();
    Ok(Answer::Whole(Reply { body, ..template.ok_or(failure)? }))
}

pub async fn stored_response(
    State(server): State<Arc<Server>>,
    Path(id): Path<String>,
    request: Request,
) -> Response {
    observed(
        &server,
        "/v1/responses/{id}",
        request,
        async |ClientCall { head, call: request, tenant, .. }| {
            let stored =
                server.upstream.stored_responses().locate(&server.fleet, &id, tenant).await?;
            let action = if head.method == http::Method::POST { "/cancel" } else { "" };
            let query = head.uri.query().map(|query| format!("?{query}")).unwrap_or_default();
            let uri = format!("/v1/responses/{}{action}{query}", stored.name()).parse();
            let uri = uri.map_err(|_| ApiError::bad_request("The query is not valid."))?;
            let call = Call { uri, ids: stored.ids, ..request };
            server
                .upstream
                .call(&stored.instance, &call, &server.config.get().settings)
                .await
                .map_err(explain_loss)
        },
    )
    .await
}
