//! A client's request as the proxy holds it, and the legs that are made from it.

use std::sync::Arc;
use std::time::Instant;

use bytes::Bytes;
use http::header::HeaderName;
use http::{HeaderMap, HeaderValue, Method, Uri};
use tokio::sync::Notify;
use xxhash_rust::xxh3::xxh3_64;

use super::connection::Connection;
use super::exchange::{Reading, Received, engine_request, exchange, key_withheld_from};
use super::stored::Stored;
use super::{Losses, Reservation, Upstream};
use crate::attempt::Ticket;
use crate::config::{Config, Settings};
use crate::error::ApiError;
use crate::fleet::{Instance, InstanceId, RankRef};
use crate::health::{Evidence, Loss};
use crate::moriio::{Host, Nonce, RequestId, Role};
use crate::openai::{IdRewrite, Leg, Limits, RESPONSE_PREFIX, Request, Route, Sequence, leg_body};
use crate::request::{LegError, Rules, SentLeg, Surroundings, Target, Work};
use crate::schedule::{Demand, Precedence};
use crate::telemetry::RequestTrace;

const REQUEST_ID: HeaderName = HeaderName::from_static("x-request-id");
const DP_RANK: HeaderName = HeaderName::from_static("x-data-parallel-rank");

pub struct Job {
    pub upstream: Arc<Upstream>,
    /// The settings as they were when the request came.
    pub config: Arc<Config>,
    pub request: Arc<Request>,
    /// Those of the client's headers that an engine may see.
    pub headers: HeaderMap,
    pub session: Option<u64>,
    pub conversation: Option<u64>,
    pub target: Target,
    /// The instances that have already failed the stream which this continues.
    pub avoid: Vec<InstanceId>,
    pub losses: Arc<Losses>,
    /// Hides the engine's id for the stored response that this request continues.
    pub earlier_ids: IdRewrite,
    pub trace: Arc<RequestTrace>,
    /// For a stream: told when an engine sends a keep-alive that no relay passes on.
    pub keep_alives: Option<Arc<Notify>>,
    /// Held for as long as the body is.
    pub buffer: Reservation,
}

impl Job {
    pub fn limits(settings: &Settings) -> Limits {
        Limits {
            max_depth: settings.max_json_depth.into(),
            max_sequences: settings.max_sequences.get(),
            split_remote_media: settings.split_remote_media,
        }
    }

    pub(super) fn work(&self, sequence: Sequence) -> Work {
        let settings = &self.config.settings;
        Work {
            request: self.request.clone(),
            sequence,
            precedence: self.precedence(),
            targets: self.trace.targets,
            session: self.session,
            conversation: self.conversation,
            target: self.target.clone(),
            avoid: self.avoid.clone(),
            rules: Rules {
                prefill_timeout: settings.prefill_timeout_secs.0,
                first_token_timeout: settings.first_token_timeout_secs.0,
                defer_timeout: settings.defer_timeout_secs.0,
                max_attempts: settings.max_attempts.get(),
                max_reply_bytes: settings.max_payload_size.get(),
                writes_in_sequence: self.config.writes_in_sequence(),
            },
        }
    }

    fn precedence(&self) -> Precedence {
        let tenant = self.trace.tenant.as_ref();
        Precedence {
            priority: self.request.priority(&self.headers).unwrap_or(0),
            tenant: self.trace.tenant_id(),
            weight: tenant.map_or(1.0, |tenant| tenant.settings.weight),
            batch: (self.request.sequences() > 1)
                .then(|| xxh3_64(self.trace.id.as_str().as_bytes())),
        }
    }

    /// The id that the client sees in place of the engines' ids.
    fn public_id(&self) -> Bytes {
        let prefix = if self.request.route == Route::Responses { RESPONSE_PREFIX } else { "" };
        [prefix, self.trace.id.as_str()].concat().into()
    }

    pub(super) fn rewrite_of(&self, id: &RequestId) -> IdRewrite {
        self.earlier_ids.clone().with(id, self.public_id())
    }

    /// `first_bytes` of the engine's answer show under what name it stored the response.
    pub(super) fn remember_response(&self, rank: &RankRef, id: &RequestId, first_bytes: &[u8]) {
        if self.request.route != Route::Responses {
            return;
        }
        let prefixed = format!("{RESPONSE_PREFIX}{id}");
        let is_prefixed = memchr::memmem::find(first_bytes, prefixed.as_bytes()).is_some();
        let stored = Stored {
            instance: rank.instance.clone(),
            tenant: self.trace.tenant_id(),
            id: id.clone(),
            prefix: if is_prefixed { RESPONSE_PREFIX } else { "" },
            ids: self.rewrite_of(id),
        };
        self.upstream.stored.remember(&self.public_id(), stored);
    }

    /// Dropping the future aborts the leg.
    pub(super) fn send_leg(
        &self,
        connection: Box<Connection>,
        to: &RankRef,
        sequence: &Sequence,
        id: &RequestId,
        leg: Leg,
    ) -> impl Future<Output = Result<Received, LegError>> + Send + use<> {
        let uri = Uri::from_static(self.request.route.path());
        let body = leg_body(&self.request, sequence, id.json(), leg);
        let key_withheld_from = key_withheld_from(&to.instance, &self.headers);
        let mut request = engine_request(&to.instance, Method::POST, uri, &self.headers, body);
        let headers = request.headers_mut();
        headers.extend(HeaderValue::from_maybe_shared(id.bytes()).ok().map(|id| (REQUEST_ID, id)));
        if to.instance.topology.dp_size() > 1 {
            headers.insert(DP_RANK, to.instance.server_of(to.rank).1.into());
        }
        let span = self.upstream.telemetry.start_leg(&self.trace, to, headers);
        let reading = Reading {
            route: Some(self.request.route),
            ids: self.rewrite_of(id),
            key_withheld_from,
            max_bytes: self.config.settings.max_payload_size.get(),
            keep_alives: self.keep_alives.clone(),
        };
        async move {
            let mut received = exchange(connection, request, &reading).await;
            match &mut received {
                Ok(Received::Stream(stream)) => stream.span = span,
                Ok(Received::Whole(_)) => {}
                Err(error) => span.fail(error),
            }
            received
        }
    }
}

impl Surroundings for Job {
    /// The request's own id for its first attempt, so that one search finds it in every log.
    fn next_nonce(&self) -> Nonce {
        if self.trace.count_attempt() == 1 { self.trace.id } else { Nonce::fresh() }
    }

    fn spend_retry(&self) -> bool {
        self.upstream.retry_budget.lock().spend(Instant::now())
    }

    fn can_serve(&self, demand: &Demand) -> bool {
        self.upstream.placer.read(|scheduler| scheduler.can_serve(demand, Instant::now()))
    }

    fn has_working_ranks(&self, demand: &Demand) -> bool {
        self.upstream.placer.read(|scheduler| scheduler.has_working_ranks(demand, Instant::now()))
    }

    fn loss(&self, ticket: Ticket) -> Option<Loss> {
        self.upstream.placer.read(|scheduler| scheduler.loss(ticket, Instant::now()))
    }

    fn deaths(&self, running: &[SentLeg]) -> usize {
        self.count_deaths(running)
    }

    fn check_poison(&self) -> Result<(), ApiError> {
        self.refuse_if_poison()
    }

    fn serving(&self, role: Role) -> Vec<Arc<Instance>> {
        self.upstream.fleet.read(|fleet| fleet.serving(role).cloned().collect())
    }

    fn evidence(&self, ticket: Ticket) -> Evidence {
        self.upstream.placer.read(|scheduler| scheduler.evidence(ticket))
    }

    fn last_progress(&self, instance: &Instance) -> Option<Instant> {
        self.upstream.fleet.read_member(instance, |member| member.last_progress).flatten()
    }

    fn has_died_since(&self, instance: &Instance, time: Instant) -> bool {
        // One that has been forgotten or replaced is dead too.
        self.upstream
            .fleet
            .read_member(instance, |member| member.died >= Some(time))
            .unwrap_or(true)
    }

    fn allows(&self, host: &Host) -> bool {
        self.upstream.address_rules.allows(host)
    }
}
