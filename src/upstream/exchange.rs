//! One HTTP exchange with an engine, up to its whole reply or its first token.

use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use http::header::{AUTHORIZATION, CONTENT_TYPE, HOST, HeaderName, RETRY_AFTER, WWW_AUTHENTICATE};
use http::{HeaderMap, HeaderValue, Method, StatusCode, Uri};
use serde_json::Value;
use tokio::sync::Notify;
use tokio::time::{Instant, timeout_at};

use super::connection::{Connection, EngineBody, LegBody};
use crate::fleet::Instance;
use crate::json::Rope;
use crate::openai::sse::{self, Framer, Kind};
use crate::openai::{IdRewrite, Route, is_aborted_reply};
use crate::request::{Break, LegError, Reply};
use crate::telemetry::LegSpan;

const JSON: HeaderValue = HeaderValue::from_static("application/json");
/// Room for a usage figure to grow by a few digits, without the reply being moved.
const ROOM_FOR_EDITS: usize = 256;
/// The others describe the engine's own connection, or show its request id.
static RELAYED_HEADERS: [HeaderName; 4] =
    [CONTENT_TYPE, RETRY_AFTER, WWW_AUTHENTICATE, HeaderName::from_static("endpoint-load-metrics")];

/// vLLM writes an abort straight after the event that opens an answer. But a parser may hold back
/// a healthy answer for long, so an opening that stands alone for this time counts as a token.
const WAIT_AFTER_OPENING: Duration = Duration::from_millis(250);

/// How a reply is to be read.
pub struct Reading {
    /// `None` for a call that generates nothing.
    pub route: Option<Route>,
    /// Applied to the body of an error.
    pub ids: IdRewrite,
    /// The engine, if the proxy has a key for it that the request does not carry.
    pub key_withheld_from: Option<Arc<Instance>>,
    pub max_bytes: usize,
    /// Told of each keep-alive that comes before the first token.
    pub keep_alives: Option<Arc<Notify>>,
}

pub enum Received {
    Whole(Reply),
    Stream(Box<OpenStream>),
}

/// A stream that has shown its first token.
pub struct OpenStream {
    pub headers: HeaderMap,
    pub body: EngineBody,
    pub framer: Framer,
    /// The whole events read so far.
    pub first: Bytes,
    /// The leg lasts as long as its stream.
    pub span: LegSpan,
}

pub fn engine_request(
    instance: &Instance,
    method: Method,
    uri: Uri,
    headers: &HeaderMap,
    body: Rope,
) -> http::Request<LegBody> {
    let mut request = http::Request::new(body.into());
    *request.method_mut() = method;
    *request.uri_mut() = uri;
    let all = request.headers_mut();
    all.reserve(headers.len() + 6);
    all.insert(HOST, instance.authority.clone());
    all.insert(CONTENT_TYPE, JSON);
    // Only the proxy's own key is marked as sensitive.
    for (name, value) in
        headers.iter().filter(|x| !x.1.is_sensitive() || instance.habits.wants_key())
    {
        all.append(name, value.clone());
    }
    request
}

/// For `Reading::key_withheld_from`. It must be asked before the request is made.
pub fn key_withheld_from(instance: &Arc<Instance>, headers: &HeaderMap) -> Option<Arc<Instance>> {
    let has_key = headers.get(AUTHORIZATION).is_some_and(HeaderValue::is_sensitive);
    (has_key && !instance.habits.wants_key()).then(|| instance.clone())
}

/// Any status but 2xx is an error.
pub async fn exchange(
    connection: Box<Connection>,
    request: http::Request<LegBody>,
    reading: &Reading,
) -> Result<Received, LegError> {
    let (http::response::Parts { status, headers: all, .. }, body) =
        connection.send(request).await?.into_parts();
    let relayed =
        RELAYED_HEADERS.iter().filter_map(|name| Some((name.clone(), all.get(name)?.clone())));
    let headers: HeaderMap = relayed.collect();
    drop(all);
    let is_stream =
        headers.get(CONTENT_TYPE).is_some_and(|x| x.as_bytes().starts_with(b"text/event-stream"));
    let mut reply = if is_stream && status.is_success() {
        match first_token(body, headers, reading).await? {
            Ok(stream) => return Ok(Received::Stream(stream)),
            Err(error) => error,
        }
    } else {
        Reply { status, headers, body: read_whole(body, reading.max_bytes).await? }
    };
    if reply.status.is_success() {
        let aborted = reading.route.is_some_and(|route| is_aborted_reply(route, &reply.body));
        return if aborted { Err(LegError::Aborted) } else { Ok(Received::Whole(reply)) };
    }
    if !reply.status.is_client_error() && !reply.status.is_server_error() {
        return Err(LegError::Malformed("a redirect"));
    }
    // A gateway may guard generation, and not the list of models. The request is sent again.
    if let (StatusCode::UNAUTHORIZED, Some(instance)) = (reply.status, &reading.key_withheld_from) {
        instance.habits.record_refusal();
        return Err(LegError::Stale);
    }
    reply.body = reading.ids.apply(reply.body);
    Err(LegError::Status(Box::new(reply)))
}

async fn read_whole(mut body: EngineBody, max_bytes: usize) -> Result<Bytes, LegError> {
    let declared = usize::try_from(body.length().unwrap_or(0)).unwrap_or(usize::MAX);
    if declared > max_bytes {
        return Err(LegError::Oversized);
    }
    let first = body.chunk().await?.unwrap_or_default();
    let mut whole = Vec::new();
    while let Some(chunk) = body.chunk().await? {
        if whole.is_empty() {
            whole.try_reserve_exact(declared + ROOM_FOR_EDITS).map_err(|_| LegError::Oversized)?;
            whole.extend_from_slice(&first);
        }
        if whole.len() + chunk.len() > max_bytes {
            return Err(LegError::Oversized);
        }
        whole.extend_from_slice(&chunk);
    }
    Ok(if whole.is_empty() { first } else { whole.into() })
}

/// vLLM sends its 200 before it schedules a request, so the first event is the real status.
async fn first_token(
    mut body: EngineBody,
    headers: HeaderMap,
    reading: &Reading,
) -> Result<Result<Box<OpenStream>, Reply>, LegError> {
    let mut framer = Framer::default();
    let mut held = Vec::new();
    let mut has_preamble = false;
    let mut opened: Option<Instant> = None;
    'reading: loop {
        let chunk = match opened {
            None => body.chunk().await,
            Some(opened) => match timeout_at(opened + WAIT_AFTER_OPENING, body.chunk()).await {
                Ok(chunk) => chunk,
                Err(_) => break,
            },
        };
        let run = match chunk {
            Ok(Some(chunk)) => framer.push(chunk),
            _ if has_preamble => return Err(LegError::EndedAfterPreamble),
            Ok(None) => {
                return Err(LegError::Broken(Break::NoToken));
            }
            Err(error) => return Err(error),
        };
        let mut events = sse::events(&run);
        while let Some(event) = events.next() {
            match event.kind() {
                Kind::Error => return Ok(Err(error_reply(event))),
                Kind::Aborted => return Err(LegError::Aborted),
                Kind::KeepAlive => {
                    reading.keep_alives.iter().for_each(|client| client.notify_one());
                    continue;
                }
                Kind::Preamble => has_preamble = true,
                Kind::Output if event.only_opens() => opened = opened.or(Some(Instant::now())),
                // Before 0.33, an abort that has no token sends no chunk to say so.
                Kind::End if event.data() == Some(b"[DONE]") => return Err(LegError::Aborted),
                Kind::Output | Kind::End => {
                    [event].into_iter().chain(events).for_each(|x| held.extend_from_slice(x.0));
                    break 'reading;
                }
            }
            held.extend_from_slice(event.0);
        }
        if held.len() + framer.unfinished().len() > reading.max_bytes {
            return Err(LegError::Oversized);
        }
    }
    let first = held.into();
    Ok(Ok(Box::new(OpenStream { headers, body, framer, first, span: LegSpan::default() })))
}

pub fn error_reply(event: sse::SseEvent) -> Reply {
    let data = event.data().unwrap_or_default();
    let body = serde_json::from_slice::<Value>(data).unwrap_or_default();
    let error = &body["error"];
    // Anthropic's errors have a type and no code.
    let code = error["code"].as_u64().or((error["type"] == "invalid_request_error").then_some(400));
    let code = code.filter(|code| (400..600).contains(code)).map(|code| code as u16);
    Reply {
        status: code
            .and_then(|x| StatusCode::from_u16(x).ok())
            .unwrap_or(StatusCode::INTERNAL_SERVER_ERROR),
        headers: HeaderMap::from_iter([(CONTENT_TYPE, JSON)]),
        body: Bytes::copy_from_slice(data),
    }
}
