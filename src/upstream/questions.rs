//! Puts a machine's yes-or-no question to an engine.

use bytes::Bytes;
use http::{Method, StatusCode, Uri};
use serde_json::json;

use super::{Answer, Call, Job};
use crate::fleet::{Model, RankRef};
use crate::json::Object;
use crate::moriio::{Nonce, RequestId};
use crate::openai::{IdRewrite, Leg, Route, Sequence, leg_body};
use crate::request::{Failure, Question};

/// What came of a call.
enum Said {
    Ok(Bytes),
    /// This build has no such route, so it says nothing against the request.
    NoRoute,
    Failed,
}

async fn call(job: &Job, rank: &RankRef, path: &'static str, body: Option<Bytes>) -> Said {
    let settings = &job.config.settings;
    let call = Call {
        method: if body.is_some() { Method::POST } else { Method::GET },
        uri: Uri::from_static(path),
        headers: job.headers.clone(),
        body: body.unwrap_or_default(),
        ids: IdRewrite::default(),
        timeout: settings.first_token_timeout_secs.0,
    };
    let absent = [StatusCode::FORBIDDEN, StatusCode::NOT_FOUND, StatusCode::METHOD_NOT_ALLOWED];
    match job.upstream.call(&rank.instance, &call, settings).await {
        Ok(Answer::Whole(reply)) => Said::Ok(reply.body),
        Err(Failure::Engine(reply)) if absent.contains(&reply.status) => Said::NoRoute,
        _ => Said::Failed,
    }
}

/// An id beyond the vocabulary has no text, or makes the tokenizer fail.
async fn has_token(job: &Job, ranks: &[RankRef], id: u32) -> bool {
    let has_text = |reply| {
        Object::parse(reply).is_ok_and(|x| x.get("prompt").is_some_and(|text| text != b"\"\""))
    };
    for rank in ranks {
        let body = json!({"tokens": [id]}).to_string().into();
        match call(job, rank, "/detokenize", Some(body)).await {
            Said::Ok(reply) if has_text(reply.clone()) => return true,
            Said::NoRoute => return true,
            Said::Ok(_) | Said::Failed => {}
        }
    }
    false
}

async fn has_model(job: &Job, rank: &RankRef) -> bool {
    let Said::Ok(list) = call(job, rank, "/v1/models", None).await else { return false };
    let models: Vec<Model> =
        Object::parse(list).ok().and_then(|x| x.decode("data")).unwrap_or_default();
    models.iter().any(|model| Some(&model.id) == job.request.model.as_ref())
}

async fn renders(job: &Job, rank: &RankRef, sequence: &Sequence) -> bool {
    let path = match job.request.route {
        Route::Completions => "/v1/completions/render",
        Route::Chat => "/v1/chat/completions/render",
        _ => return true,
    };
    let kv = &rank.instance.registration.kv;
    let id = RequestId::new(kv, kv, Nonce::fresh());
    let body = leg_body(&job.request, sequence, id.json(), Leg::Plain { previous_response: None });
    !matches!(call(job, rank, path, Some(body.into_bytes())).await, Said::Failed)
}

pub async fn ask(job: &Job, question: Question, sequence: &Sequence) -> bool {
    match question {
        Question::HasToken(ranks, id) => has_token(job, &ranks, id).await,
        Question::HasModel(rank) => has_model(job, &rank).await,
        Question::Renders(rank) => renders(job, &rank, sequence).await,
    }
}
