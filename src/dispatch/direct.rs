//! Requests that one instance serves alone. With no transfer, dropping one is safe.

use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use http::{HeaderMap, Method, Uri};
use tokio::time::{Instant, timeout, timeout_at};

use super::connection::Connection;
use super::exchange::{Output, Reading, exchange};
use super::failure::{LegError, LegFailure};
use super::job::engine_request;
use super::relay::{Source, Verdict, relay};
use super::stored::Stored;
use super::{Answer, Failure, Job};
use crate::app::App;
use crate::error::ApiError;
use crate::fleet::Instance;
use crate::json::Rope;
use crate::moriio::RequestId;
use crate::openai::{IdRewrite, Leg, Part, PrefillUsage, Route, serves_plain};
use crate::schedule::RankRef;

/// When an engine that has shown no work since `began` counts as hung.
pub fn frozen_at(app: &App, instance: &Instance, began: Instant) -> Instant {
    let progress =
        app.fleet().member(instance).map(|member| Instant::from_std(member.last_progress));
    progress.map_or(began, |progress| progress.max(began))
        + app.settings().first_token_timeout_secs.0
}

fn answer<L: Send + Unpin + 'static>(
    app: &Arc<App>,
    route: Route,
    pick: RankRef,
    ids: IdRewrite,
    output: Output,
    lease: L,
) -> Answer {
    match output {
        Output::Whole(mut reply) => {
            reply.body = ids.apply(reply.body);
            Answer::Whole(reply)
        }
        Output::Stream(stream) => {
            let verdict = Verdict::Known(PrefillUsage::default());
            relay(Source { app: app.clone(), route, pick, ids, verdict }, stream, lease)
        }
    }
}

/// `previous` is the stored response that the request continues, with its public id.
pub async fn generate<L: Send + Unpin + 'static>(
    job: &Job,
    part: &Part,
    pick: RankRef,
    previous: Option<(&Stored, String)>,
    lease: L,
) -> Result<Answer, LegFailure> {
    let failed = |error| LegFailure { at: pick.clone(), error };
    // Nothing reads the addresses without transfer params, but no engine is ever sent a short id.
    let kv = &pick.instance.registration.kv;
    let id = RequestId::new(kv, kv, job.next_nonce());
    job.trail.note_attempt(&id, &pick, None);
    let mut ids = job.rewrite_of(&id);
    let quoted = |(stored, _): &(&Stored, _)| format!("\"{}\"", stored.name()).into();
    let leg = Leg::Plain { previous_response: previous.as_ref().map(quoted) };
    if let Some((stored, public_id)) = previous {
        ids = ids.with(&stored.id, public_id.into());
    }
    let connection = job.connect(&pick).await.map_err(failed)?;
    let mut leg = Box::pin(job.send_leg(connection, &pick, part, &id, leg));
    let began = Instant::now();
    let mut deadline = began + job.app.settings().first_token_timeout_secs.0;
    let output = loop {
        if let Ok(output) = timeout_at(deadline, &mut leg).await {
            break output;
        }
        deadline = frozen_at(&job.app, &pick.instance, began);
        if job.request.shows_first_token() || deadline <= Instant::now() {
            break Err(LegError::TimedOut("first_token_timeout_secs"));
        }
    };
    let output = output.map_err(|mut error| {
        if let LegError::Status(reply) = &mut error {
            reply.body = ids.apply(std::mem::take(&mut reply.body));
        }
        failed(error)
    })?;
    job.remember_response(&pick.instance, &id, &ids, &output);
    Ok(answer(&job.app, job.request.route, pick, ids, output, lease))
}

/// The history of a stored response exists only in the instance that wrote it.
pub async fn continue_response(job: &Job, public_id: String) -> Result<Answer, Failure> {
    let stored = job.app.stored.find(&public_id)?;
    let Instance { registration, capabilities, ranks, .. } = &*stored.instance;
    if !serves_plain(registration.role, registration.mode, capabilities) {
        let message = "Continuing a response needs a decode that serves whole requests: vLLM 0.33 \
                       in READ, or 0.32 in WRITE. Upgrade, or send the history in `input`.";
        return Err(ApiError::bad_request(message).about("previous_response_id").into());
    }
    let pick = RankRef { instance: stored.holder(&job.app)?, rank: fastrand::u32(..*ranks) };
    Ok(generate(job, &Part::default(), pick, Some((&stored, public_id)), ()).await?)
}

/// A request that generates nothing.
#[derive(Clone)]
pub struct Call {
    pub method: Method,
    pub uri: Uri,
    pub headers: HeaderMap,
    pub body: Bytes,
    pub ids: IdRewrite,
    pub timeout: Duration,
}

pub async fn call(
    app: &Arc<App>,
    instance: &Arc<Instance>,
    call: &Call,
) -> Result<Answer, Failure> {
    let settings = app.settings();
    let reading = Reading {
        route: None,
        ids: call.ids.clone(),
        max_bytes: settings.max_payload_size.get(),
        keep_alives: None,
    };
    let once = || async {
        let connection =
            Connection::open(instance.addresses.http, settings.connect_timeout_secs.0).await?;
        let mut body = Rope::default();
        body.share(&call.body, &call.body);
        let request =
            engine_request(instance, call.method.clone(), call.uri.clone(), &call.headers, body);
        exchange(connection, request, &reading).await
    };
    // These calls hold no blocks, so one that met a closed connection can simply be repeated.
    let twice = async {
        match once().await {
            Err(LegError::Stale) => once().await,
            result => result,
        }
    };
    let pick = RankRef { instance: instance.clone(), rank: 0 };
    match timeout(call.timeout, twice)
        .await
        .unwrap_or(Err(LegError::TimedOut("the time for this route")))
    {
        Ok(output) => Ok(answer(app, Route::Responses, pick, call.ids.clone(), output, ())),
        Err(error) => Err(LegFailure { at: pick, error }.into()),
    }
}
