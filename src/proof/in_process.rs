//! Sends the proxy's own requests down the path that a client's take.

use std::io;
use std::sync::Arc;
use std::time::{Duration, Instant};

use bytes::Bytes;
use futures_util::StreamExt;
use http::header::AUTHORIZATION;
use http::{HeaderMap, StatusCode};
use parking_lot::Mutex;
use serde_json::Value;
use tokio_util::task::TaskTracker;

use super::trial::{AskError, TrialPair, TrialReply, Way};
use crate::config::{LiveConfig, Settings};
use crate::error::ApiError;
use crate::fleet::RankRef;
use crate::openai::{Limits, Request, Route};
use crate::placement::{LiveFleet, Placer};
use crate::request::{Failure, Target};
use crate::telemetry::{Observation, Telemetry};
use crate::upstream::{self, Answer, BufferBudget, Job, Losses, Notifier, StreamState, Upstream};

/// An engine's first request can take minutes, and the request's own deadlines end a hung one.
const TIMEOUT: Duration = Duration::from_secs(900);
/// Far more than a few tokens with their logprobs take.
const MOST_ANSWER_BYTES: usize = 1 << 20;
const ROUTE: Route = Route::Completions;
const LIMITS: Limits = Limits { max_depth: 8, max_sequences: 1, split_remote_media: false };

pub struct Sender {
    pub(super) config: LiveConfig,
    upstream: Arc<Upstream>,
    /// Nothing reads it, which keeps checks out of the clients' metrics, spans and failures.
    telemetry: Arc<Telemetry>,
}

impl From<ApiError> for AskError {
    fn from(ApiError { status, message, .. }: ApiError) -> Self {
        Self::Status { status, message }
    }
}

impl From<Failure> for AskError {
    fn from(failure: Failure) -> Self {
        match failure {
            Failure::Proxy(error) => error.into(),
            Failure::Engine(reply) => {
                Self::Status { status: reply.status, message: "see the engine's log".into() }
            }
        }
    }
}

impl Sender {
    pub fn start(
        config: LiveConfig,
        fleet: Arc<LiveFleet>,
        placer: Arc<Placer>,
        notifier: Notifier,
    ) -> io::Result<Self> {
        let settings = &config.get().settings;
        let unexported = Settings { otlp_endpoint: None, ..settings.clone() };
        let telemetry = Arc::new(Telemetry::new(&unexported, None).map_err(io::Error::other)?);
        let rules = config.address_rules();
        let upstream = Upstream::new(fleet, placer, telemetry.clone(), rules, notifier);
        Ok(Self { config, upstream, telemetry })
    }

    /// Returns when no abandoned check has blocks left to free.
    pub(super) async fn finish(&self) {
        self.upstream.finish().await;
    }

    fn job(&self, target: Target, body: &Value) -> Result<Job, ApiError> {
        let body = Bytes::from(body.to_string());
        let request = Request::parse(ROUTE, body.clone(), LIMITS)?;
        let config = self.config.get();
        let key = config.engine_authorization.clone();
        let uncounted = TaskTracker::new().token();
        let observation = Observation::begin(
            &self.telemetry,
            ROUTE.path(),
            (&HeaderMap::new(), None),
            &config,
            None,
            uncounted,
        );
        Ok(Job {
            upstream: self.upstream.clone(),
            config,
            request: Arc::new(request),
            headers: key.map(|key| (AUTHORIZATION, key)).into_iter().collect(),
            session: None,
            conversation: None,
            target,
            avoid: Vec::new(),
            losses: Arc::new(Losses::new(body)),
            earlier_ids: Default::default(),
            trace: observation.trace.clone(),
            keep_alives: None,
            buffer: BufferBudget::new(0).reserve(),
        })
    }

    /// `body` must ask for a stream. Also gives the time of its first token.
    pub(super) async fn send(
        &self,
        target: Target,
        body: &Value,
    ) -> Result<(TrialReply, Instant), AskError> {
        let job = Arc::new(self.job(target, body)?);
        let answered = tokio::time::timeout(TIMEOUT, collect(job)).await;
        answered.map_err(|_| AskError::Unanswered("no answer in time".into()))?
    }
}

async fn collect(job: Arc<Job>) -> Result<(TrialReply, Instant), AskError> {
    let Answer::Stream(_, mut batches) = upstream::serve(job).await? else {
        return Err(ApiError::new(StatusCode::BAD_GATEWAY, "The answer is not a stream.").into());
    };
    let first_token = Instant::now();
    let mut events = Vec::new();
    while let Some(batch) = batches.next().await {
        if let StreamState::Broken(reason) = batch.state {
            return Err(AskError::Broken(reason));
        }
        events.extend_from_slice(&batch.bytes);
        if events.len() > MOST_ANSWER_BYTES {
            return Err(AskError::Broken("it ran far past its limit".into()));
        }
    }
    Ok((TrialReply { events: events.into(), handoff_ms: None }, first_token))
}

pub struct InProcess<'a> {
    sender: &'a Sender,
    prefill: &'a RankRef,
    decode: &'a RankRef,
    /// For how long the prefill, and the decode, may have been working on its requests.
    busy: Mutex<[Duration; 2]>,
    began: Instant,
}

impl<'a> InProcess<'a> {
    pub fn new(sender: &'a Sender, prefill: &'a RankRef, decode: &'a RankRef) -> Self {
        Self { sender, prefill, decode, busy: Mutex::default(), began: Instant::now() }
    }

    /// The most that its requests have taken of either engine's time.
    pub fn cost(&self) -> Duration {
        let [prefill, decode] = *self.busy.lock();
        // Requests that ran at once have each counted the same time.
        prefill.max(decode).min(self.began.elapsed())
    }
}

impl TrialPair for InProcess<'_> {
    async fn ask(&self, way: Way, request: &Value) -> Result<TrialReply, AskError> {
        let prefill = self.prefill.clone();
        let target = match way {
            Way::Pair => Target::Pair { prefill, decode: self.decode.clone() },
            Way::PrefillAlone => Target::Prefill(prefill),
        };
        let began = Instant::now();
        let sent = self.sender.send(target, request).await;
        let took = began.elapsed();
        let [prefill, decode] = &mut *self.busy.lock();
        match (way, &sent) {
            (Way::Pair, Ok((_, first_token))) => {
                *prefill += *first_token - began;
                *decode += took;
            }
            _ => *prefill += took,
        }
        sent.map(|(reply, _)| reply)
    }
}
