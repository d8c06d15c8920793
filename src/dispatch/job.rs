//! A client's request, and the HTTP requests that are made from it.

use std::sync::Arc;

use bytes::Bytes;
use http::header::{CONTENT_TYPE, HOST, HeaderName};
use http::{HeaderMap, HeaderValue, Method, Uri};
use tokio::sync::Notify;

use super::connection::{Connection, LegBody};
use super::exchange::{JSON, Output, Reading, exchange};
use super::failure::LegError;
use super::stored::Stored;
use crate::app::App;
use crate::fleet::Instance;
use crate::json::Rope;
use crate::moriio::{Nonce, RequestId};
use crate::openai::{IdRewrite, Leg, Part, RESPONSE_PREFIX, Request, Route};
use crate::schedule::RankRef;
use crate::server::Reservation;
use crate::telemetry::Trail;

const REQUEST_ID: HeaderName = HeaderName::from_static("x-request-id");
const DP_RANK: HeaderName = HeaderName::from_static("x-data-parallel-rank");

/// The pair that `verify` asks for.
#[derive(Debug, Clone)]
pub struct Pinned {
    pub prefill: RankRef,
    pub decode: RankRef,
    /// Serve it on the prefill, with no transfer.
    pub alone: bool,
}

pub struct Job {
    pub app: Arc<App>,
    pub request: Request,
    /// Those of the client's headers that an engine may see.
    pub headers: HeaderMap,
    pub session: Option<u64>,
    pub pinned: Option<Pinned>,
    pub trail: Arc<Trail>,
    /// For a stream: told when an engine sends a keep-alive that no relay passes on.
    pub keep_alives: Option<Arc<Notify>>,
    /// Held for as long as the body is.
    pub _buffer: Reservation,
}

pub fn engine_request(
    instance: &Instance,
    method: Method,
    uri: Uri,
    headers: &HeaderMap,
    body: Rope,
) -> http::Request<LegBody> {
    let mut request = http::Request::new(body.into());
    (*request.method_mut(), *request.uri_mut()) = (method, uri);
    let all = request.headers_mut();
    all.reserve(headers.len() + 6);
    all.insert(HOST, instance.authority.clone());
    all.insert(CONTENT_TYPE, JSON);
    for (name, value) in headers {
        all.append(name, value.clone());
    }
    request
}

impl Job {
    /// The id that the client sees in place of the engines' ids.
    pub fn public_id(&self) -> Bytes {
        let prefix = if self.request.route == Route::Responses { RESPONSE_PREFIX } else { "" };
        [prefix, self.trail.id.as_str()].concat().into()
    }

    /// The request's own id for its first attempt, so that one search finds it in every log.
    pub fn next_nonce(&self) -> Nonce {
        if self.trail.count_attempt() == 1 { self.trail.id } else { Nonce::fresh() }
    }

    pub fn rewrite_of(&self, id: &RequestId) -> IdRewrite {
        IdRewrite::default().with(id, self.public_id())
    }

    pub fn remember_response(
        &self,
        instance: &Arc<Instance>,
        id: &RequestId,
        ids: &IdRewrite,
        output: &Output,
    ) {
        if self.request.route != Route::Responses {
            return;
        }
        let first_bytes = match output {
            Output::Whole(reply) => &reply.body,
            Output::Stream(stream) => &stream.first,
        };
        let prefixed = format!("{RESPONSE_PREFIX}{id}");
        let is_prefixed = memchr::memmem::find(first_bytes, prefixed.as_bytes()).is_some();
        let stored = Stored {
            instance: instance.clone(),
            id: id.clone(),
            prefix: if is_prefixed { RESPONSE_PREFIX } else { "" },
            ids: ids.clone(),
        };
        self.app.stored.remember(&self.public_id(), stored);
    }

    pub async fn connect(&self, pick: &RankRef) -> Result<Box<Connection>, LegError> {
        Connection::open(pick.instance.addresses.http, self.app.settings().connect_timeout_secs.0)
            .await
    }

    /// Dropping the future aborts the leg.
    pub fn send_leg(
        &self,
        connection: Box<Connection>,
        pick: &RankRef,
        part: &Part,
        id: &RequestId,
        leg: Leg,
    ) -> impl Future<Output = Result<Output, LegError>> + Send + use<> {
        let (instance, uri) = (&pick.instance, Uri::from_static(self.request.route.path()));
        let body = self.request.leg_body(part, id.json(), leg);
        let mut request = engine_request(instance, Method::POST, uri, &self.headers, body);
        let headers = request.headers_mut();
        headers.extend(HeaderValue::from_maybe_shared(id.bytes()).ok().map(|id| (REQUEST_ID, id)));
        if instance.topology.dp_size() > 1 {
            headers.insert(DP_RANK, pick.rank.into());
        }
        let span = self.app.telemetry.start_leg(&self.trail, pick, headers);
        let reading = Reading {
            route: Some(self.request.route),
            ids: self.rewrite_of(id),
            max_bytes: self.app.settings().max_payload_size.get(),
            keep_alives: self.keep_alives.clone(),
        };
        async move {
            let mut output = exchange(connection, request, &reading).await;
            match &mut output {
                Ok(Output::Stream(stream)) => stream.span = span,
                Ok(Output::Whole(_)) => {}
                Err(error) => span.fail(error),
            }
            output
        }
    }
}
