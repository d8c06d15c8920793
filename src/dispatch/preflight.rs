//! Asks an old engine about a request that could kill it, where only the engine knows the answer.
//!
//! These calls hold no blocks and come before any leg. Few requests need one.

use bytes::Bytes;
use http::{Method, StatusCode, Uri};
use serde_json::json;

use super::{Answer, Call, Failure, Job, call};
use crate::error::ApiError;
use crate::fleet::Model;
use crate::json::Object;
use crate::moriio::{Nonce, RequestId};
use crate::openai::{Engines, IdRewrite, Leg, Part, Plan, Route};
use crate::schedule::RankRef;

async fn ask(
    job: &Job,
    pick: &RankRef,
    path: &'static str,
    body: Option<Bytes>,
) -> Result<Object, Failure> {
    let question = Call {
        method: if body.is_some() { Method::POST } else { Method::GET },
        uri: Uri::from_static(path),
        headers: job.headers.clone(),
        body: body.unwrap_or_default(),
        ids: IdRewrite::default(),
        timeout: job.app.settings().first_token_timeout_secs.0,
    };
    let unreadable = || ApiError::bad_gateway(format!("An engine's {path} is not JSON.")).into();
    match call(&job.app, &pick.instance, &question).await? {
        Answer::Whole(reply) => Object::parse(reply.body).map_err(|_| unreadable()),
        Answer::Stream(..) => Err(unreadable()),
    }
}

fn lacks_route(failure: &Failure) -> bool {
    let absent = [StatusCode::FORBIDDEN, StatusCode::NOT_FOUND, StatusCode::METHOD_NOT_ALLOWED];
    matches!(failure, Failure::Engine(reply) if absent.contains(&reply.status))
}

/// An id beyond the vocabulary has no text, or makes the tokenizer fail.
async fn has_token(job: &Job, pick: &RankRef, id: u32) -> bool {
    let body = json!({"tokens": [id]}).to_string().into();
    match ask(job, pick, "/detokenize", Some(body)).await {
        Ok(reply) => reply.get("prompt").is_some_and(|text| text != b"\"\""),
        Err(failure) => lacks_route(&failure),
    }
}

/// The list in the instance's profile can be seconds old.
async fn still_has_adapter(job: &Job, decode: &RankRef, name: &str) -> bool {
    let listed = ask(job, decode, "/v1/models", None).await.ok();
    let models = listed.and_then(|reply| reply.decode::<Vec<Model>>("data"));
    models.is_some_and(|models| models.iter().any(|model| model.id == name))
}

/// Rendering checks a request against limits that no route shows, such as a cap on `max_tokens`.
async fn renders(job: &Job, part: &Part, decode: &RankRef) -> bool {
    let path = match job.request.route {
        Route::Completions => "/v1/completions/render",
        Route::Chat => "/v1/chat/completions/render",
        _ => return true,
    };
    let kv = &decode.instance.registration.kv;
    let id = RequestId::new(kv, kv, Nonce::fresh());
    let body = job.request.leg_body(part, id.json(), Leg::Plain { previous_response: None });
    match ask(job, decode, path, Some(body.into_bytes())).await {
        Ok(_) => true,
        Err(failure) => lacks_route(&failure),
    }
}

/// Whether `confirm` could change anything.
pub fn is_needed(job: &Job, engines: &Engines) -> bool {
    engines.must_not_reject()
        || (job.request.min_tokens() > 0
            && (engines.prefill.unchecked_stop_ids || engines.decode.unchecked_stop_ids))
}

/// `plan`, or a safer one.
pub async fn confirm(
    job: &Job,
    part: &Part,
    [prefill, decode]: [&RankRef; 2],
    engines: &Engines<'_>,
    plan: Plan,
) -> Result<Plan, ApiError> {
    let request = &job.request;
    let unchecked = engines.prefill.unchecked_stop_ids || engines.decode.unchecked_stop_ids;
    // Older versions die of a bad stop id only with `min_tokens`, and newer ones reject it.
    if let Some(id) = request.highest_stop_id().filter(|_| !unchecked || request.min_tokens() > 0)
        && !has_token(job, decode, id).await
        && !has_token(job, prefill, id).await
    {
        let message =
            format!("`stop_token_ids` has {id}, which no engine finds in its vocabulary.");
        let refusal = ApiError::bad_request(message).about("stop_token_ids");
        return if unchecked { Err(refusal) } else { Ok(Plan::PrefillAlone) };
    }
    if plan != Plan::InSequence || !engines.must_not_reject() {
        return Ok(plan);
    }
    if let Some(adapter) = request.model.as_deref().filter(|x| decode.instance.has_adapter(x))
        && !still_has_adapter(job, decode, adapter).await
    {
        return Ok(Plan::PrefillAlone);
    }
    let in_doubt = request.min_tokens() > 1 || engines.context.is_none();
    Ok(if in_doubt && !renders(job, part, decode).await { Plan::PrefillAlone } else { plan })
}
