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

use super::{Reservation, adapters, auth, body, generate, headers, respond};
use crate::app::App;
use crate::discovery::refresh_models;
use crate::dispatch::{Answer, Call, Failure, Reply, call};
use crate::error::ApiError;
use crate::fleet::{Health, Instance, Member};
use crate::json::Object;
use crate::telemetry::Observation;

const QUICK_CALL: Duration = Duration::from_secs(60);
const MODEL_LIST: Duration = Duration::from_secs(10);
/// Writing a profile to disk takes minutes.
const SLOW_CALL: Duration = Duration::from_secs(1800);
const MOST_TRIES: usize = 3;

type Served = Result<Answer, Failure>;

struct Received {
    head: Parts,
    call: Call,
    _buffer: Reservation,
}

async fn observed(
    app: &Arc<App>,
    route: &'static str,
    request: Request,
    serve: impl AsyncFnOnce(Received) -> Served,
) -> Response {
    let observation = Observation::begin(app, route, request.headers());
    let (head, body) = request.into_parts();
    let result = match body::read(app, body)
        .await
        .and_then(|read| generate::admit(app).map(|()| read))
    {
        Ok((body, _buffer)) => {
            // Only the path of a request that came with a whole URL.
            let uri = head.uri.path_and_query().cloned().map(Uri::from).unwrap_or_default();
            let (method, headers) = (head.method.clone(), headers::for_engines(app, &head.headers));
            let call =
                Call { method, uri, headers, body, ids: Default::default(), timeout: QUICK_CALL };
            serve(Received { head, call, _buffer }).await
        }
        Err(error) => Err(error.into()),
    };
    respond::finish(observation, result, respond::dialect_of(route))
}

/// The serving instances that have `model`, in random order, after a short wait for one.
async fn candidates(app: &App, model: Option<&str>) -> Result<Vec<Arc<Instance>>, ApiError> {
    let deadline = Instant::now() + app.settings().pair_wait_secs.0;
    if model.is_some_and(|model| app.fleet().alternatives_to(model).is_some()) {
        refresh_models(app).await;
    }
    loop {
        {
            let fleet = app.fleet();
            let serving = fleet
                .members()
                .filter(|member| member.is_serving())
                .map(|member| member.instance.clone());
            // Any engine can say that a model does not exist.
            let model = model.filter(|model| fleet.alternatives_to(model).is_none());
            let mut found: Vec<_> =
                serving.filter(|x| model.is_none_or(|model| x.may_serve(model))).collect();
            fastrand::shuffle(&mut found);
            if !found.is_empty() {
                return Ok(found);
            } else if Instant::now() >= deadline {
                return Err(ApiError::unavailable(format!(
                    "No instance can answer: {}.",
                    fleet.why_no_pair(model)
                )));
            }
        }
        sleep(Duration::from_millis(50)).await;
    }
}

async fn first_answer(app: &Arc<App>, instances: &[Arc<Instance>], request: &Call) -> Served {
    let mut result = Err(ApiError::unavailable("No instance is serving.").into());
    for instance in instances.iter().take(MOST_TRIES) {
        result = call(app, instance, request).await;
        match &result {
            Err(Failure::Engine(reply)) if reply.status.is_client_error() => break,
            Err(_) => {}
            Ok(_) => break,
        }
    }
    result
}

pub async fn to_one(app: Arc<App>, route: &'static str, request: Request) -> Response {
    observed(&app, route, request, async |Received { call, _buffer, .. }| {
        let model: Option<String> =
            Object::parse(call.body.clone()).ok().and_then(|body| body.decode("model"));
        first_answer(&app, &candidates(&app, model.as_deref()).await?, &call).await
    })
    .await
}

fn healthy_instances(app: &App) -> Vec<Arc<Instance>> {
    let is_healthy = |member: &&Member| member.health == Health::Healthy;
    app.fleet().members().filter(is_healthy).map(|member| member.instance.clone()).collect()
}

async fn worst_answer(app: &Arc<App>, instances: &[Arc<Instance>], request: Call) -> Served {
    let request = Call { timeout: SLOW_CALL, ..request };
    let results = join_all(instances.iter().map(|instance| call(app, instance, &request))).await;
    // One failure is the answer. So is one engine that says it could not do it.
    let declined = |result: &Served| match result {
        Ok(Answer::Whole(reply)) => {
            Object::parse(reply.body.clone()).is_ok_and(|x| x.decode("success") == Some(false))
        }
        _ => false,
    };
    let worst = results.into_iter().max_by_key(|result| (result.is_err(), declined(result)));
    worst.unwrap_or_else(|| Err(ApiError::unavailable("No instance is healthy.").into()))
}

pub async fn to_all(app: Arc<App>, route: &'static str, request: Request) -> Response {
    observed(&app, route, request, async |Received { head, call, _buffer }| {
        auth::require_admin(&app, &head)?;
        let answer = worst_answer(&app, &healthy_instances(&app), call).await;
        if route == "/reset_prefix_cache" {
            app.placer.apply(crate::schedule::Event::PrefixesReset);
        }
        answer
    })
    .await
}

/// Loads or unloads an adapter, and answers once requests for it will be routed accordingly.
pub async fn change_adapter(app: Arc<App>, route: &'static str, request: Request) -> Response {
    observed(&app, route, request, async |Received { head, call, _buffer }| {
        auth::require_admin(&app, &head)?;
        refresh_models(&app).await;
        let instances = adapters::targets(healthy_instances(&app), route, &call.body)?;
        let answer = worst_answer(&app, &instances, call).await;
        refresh_models(&app).await;
        answer
    })
    .await
}

/// Asks the engines each time, so that their keys and their latest adapters apply.
pub async fn models(State(app): State<Arc<App>>, request: Request) -> Response {
    observed(&app, "/v1/models", request, async |Received { call, .. }| {
        let mut instances = candidates(&app, None).await?;
        instances.sort_by_cached_key(|x| x.model_names().map(str::to_owned).collect::<Vec<_>>());
        let alike = instances
            .chunk_by(|a, b| a.profile.models.is_some() && a.profile.models == b.profile.models);
        let call = Call { timeout: MODEL_LIST, ..call };
        union(join_all(alike.map(|instances| first_answer(&app, instances, &call))).await)
    })
    .await
}

fn union(lists: Vec<Served>) -> Served {
    let (mut models, mut seen, mut template) = (Vec::new(), HashSet::new(), None);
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
    State(app): State<Arc<App>>,
    Path(id): Path<String>,
    request: Request,
) -> Response {
    observed(
        &app,
        "/v1/responses/{id}",
        request,
        async |Received { head, call: request, .. }| {
            let stored = app.stored.find(&id)?;
            let action = if head.method == http::Method::POST { "/cancel" } else { "" };
            let query = head.uri.query().map(|query| format!("?{query}")).unwrap_or_default();
            let uri = format!("/v1/responses/{}{action}{query}", stored.name()).parse();
            let uri = uri.map_err(|_| ApiError::bad_request("The query is not valid."))?;
            call(&app, &stored.holder(&app)?, &Call { uri, ids: stored.ids.clone(), ..request })
                .await
        },
    )
    .await
}
