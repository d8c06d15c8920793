//! Relays an engine's stream from its first token on. It reads only when the client can take more.

use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, ready};
use std::time::Duration;

use bytes::Bytes;
use futures_util::{Stream, StreamExt};
use http::HeaderMap;
use tokio::sync::oneshot;
use tokio::time::{Instant, Sleep};

use super::exchange::{OpenStream, error_reply};
use super::{Answer, EventBatch, StreamState, Upstream};
use crate::config::Settings;
use crate::fleet::RankRef;
use crate::moriio::{HandoffError, Role};
use crate::openai::sse::{self, Kind, SseEvent};
use crate::openai::{IdRewrite, PrefillUsage, Route};
use crate::placement::StreamLease;
use crate::request::{Blame, Break, LegError, Reply};

/// What prefill's reply says. In WRITE, decode's first token can come before it.
pub enum PrefillResult {
    Known(PrefillUsage),
    Awaited(oneshot::Receiver<Result<PrefillUsage, HandoffError>>),
}

pub struct Source {
    pub upstream: Arc<Upstream>,
    pub route: Route,
    pub rank: RankRef,
    pub ids: IdRewrite,
    pub prefill: PrefillResult,
    /// `None` for a stream that generates nothing.
    pub lease: Option<StreamLease>,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
enum Phase {
    Running,
    /// The end marker has been sent, so nothing that follows is a failure.
    Complete,
    Broken,
}

pub struct Relay {
    source: Source,
    stream: Box<OpenStream>,
    phase: Phase,
    idle_timeout: Duration,
    longest_event: usize,
    silence: Pin<Box<Sleep>>,
    last_output: Instant,
}

/// An answer whose stream can still say where it comes from.
pub enum Served {
    Whole(Reply),
    Stream(HeaderMap, Box<Relay>),
}

impl From<Served> for Answer {
    fn from(served: Served) -> Self {
        match served {
            Served::Whole(reply) => Self::Whole(reply),
            Served::Stream(headers, relay) => Self::Stream(headers, Box::into_pin(relay)),
        }
    }
}

pub fn relay(source: Source, mut stream: Box<OpenStream>, settings: &Settings) -> Served {
    let headers = std::mem::take(&mut stream.headers);
    let idle_timeout = settings.stream_idle_timeout_secs.0;
    let relay = Relay {
        source,
        stream,
        phase: Phase::Running,
        idle_timeout,
        longest_event: settings.max_payload_size.get(),
        silence: Box::pin(tokio::time::sleep(idle_timeout)),
        last_output: Instant::now(),
    };
    Served::Stream(headers, Box::new(relay))
}

impl Relay {
    pub fn rank(&self) -> &RankRef {
        &self.source.rank
    }

    /// Prefill's count of the prompt, once it has replied.
    pub fn prefilled_tokens(&self) -> Option<u64> {
        match &self.source.prefill {
            PrefillResult::Known(usage) => usage.prompt.tokens,
            PrefillResult::Awaited(_) => None,
        }
    }

    /// The next batch, but none before prefill has confirmed the hand-off. Tokens that may have come
    /// from freed blocks must not be continued, nor be given a clean finish by the proxy.
    pub fn poll_confirmed(&mut self, cx: &mut Context) -> Poll<Option<EventBatch>> {
        if self.phase == Phase::Running && matches!(self.source.prefill, PrefillResult::Awaited(_))
        {
            self.source.lease.iter().for_each(StreamLease::awaits_engine);
            if let Err(error) = ready!(self.poll_prefill(cx)) {
                self.phase = Phase::Broken;
                return Poll::Ready(Some(self.break_off(Role::Prefill, error.into())));
            }
        }
        self.poll_next_unpin(cx)
    }

    /// The timer is moved only when it fires, which is far cheaper than for every token.
    fn poll_silence(&mut self, cx: &mut Context) -> Poll<LegError> {
        loop {
            ready!(self.silence.as_mut().poll(cx));
            let deadline = self.last_output + self.idle_timeout;
            if deadline <= self.silence.deadline() {
                return Poll::Ready(LegError::TimedOut("stream_idle_timeout_secs"));
            }
            self.silence.as_mut().reset(deadline);
        }
    }

    /// The next whole events. Even a stream that is complete ends with an error here.
    fn poll_events(&mut self, cx: &mut Context) -> Poll<Result<Bytes, LegError>> {
        let mut run = std::mem::take(&mut self.stream.first);
        while run.is_empty() {
            let Poll::Ready(chunk) = self.stream.body.poll_chunk(cx)? else {
                return self.poll_silence(cx).map(Err);
            };
            let Some(chunk) = chunk else {
                // A last event may lack its blank line.
                let framer = std::mem::take(&mut self.stream.framer);
                return Poll::Ready(match SseEvent(framer.unfinished()).kind() {
                    Kind::End => Ok(Bytes::copy_from_slice(framer.unfinished())),
                    _ => Err(LegError::Broken(Break::NoEndMarker)),
                });
            };
            run = self.stream.framer.push(chunk);
            if self.stream.framer.unfinished().len() > self.longest_event {
                return Poll::Ready(Err(LegError::Oversized));
            }
        }
        Poll::Ready(Ok(run))
    }

    fn poll_prefill(&mut self, cx: &mut Context) -> Poll<Result<PrefillUsage, HandoffError>> {
        let usage = match &mut self.source.prefill {
            PrefillResult::Known(usage) => *usage,
            PrefillResult::Awaited(reply) => {
                ready!(Pin::new(reply).poll(cx)).unwrap_or(Ok(PrefillUsage::default()))?
            }
        };
        self.source.prefill = PrefillResult::Known(usage);
        Poll::Ready(Ok(usage))
    }

    /// The error event for a failure of the engine with this role.
    fn break_off(&mut self, role: Role, error: LegError) -> EventBatch {
        let Source { upstream, route, rank, .. } = &self.source;
        if let Some(blame) = error.blame().filter(|_| role == rank.instance.registration.role) {
            upstream.blame(rank, blame, None);
        }
        self.stream.span.fail(&error);
        EventBatch::broken(*route, &error.into_failure(role))
    }

    /// Reads a run of events, and cuts it at a failure so that no `[DONE]` follows one.
    fn read_events(&mut self, run: Bytes) -> EventBatch {
        let mut outputs = 0;
        let mut state = StreamState::Continues;
        let mut length = 0;
        for event in sse::events(&run) {
            match event.kind() {
                Kind::Output => outputs += 1,
                Kind::Preamble | Kind::KeepAlive => {}
                Kind::End => state = StreamState::Complete,
                Kind::Aborted => {
                    let role = self.source.rank.instance.registration.role;
                    let EventBatch { bytes, state, .. } = self.break_off(role, LegError::Aborted);
                    let bytes = [&run[..length], &bytes].concat().into();
                    return EventBatch { bytes, outputs, state };
                }
                Kind::Error => {
                    // A client's fault counts against nothing.
                    if error_reply(event).status.is_server_error() {
                        self.source.upstream.blame(&self.source.rank, Blame::Fault, None);
                    }
                    let state = StreamState::Broken("The engine sent an error event.".into());
                    return EventBatch {
                        bytes: run.slice(..length + event.0.len()),
                        outputs,
                        state,
                    };
                }
            }
            length += event.0.len();
        }
        EventBatch { bytes: run, outputs, state }
    }

    fn poll_batch(&mut self, cx: &mut Context) -> Poll<Option<EventBatch>> {
        let role = self.source.rank.instance.registration.role;
        let mut batch = match ready!(self.poll_events(cx)) {
            Ok(run) => self.read_events(run),
            Err(_) if self.phase == Phase::Complete => return Poll::Ready(None),
            Err(error) => return Poll::Ready(Some(self.break_off(role, error))),
        };
        if batch.outputs > 0 {
            self.last_output = Instant::now();
        }
        let needs_prefill = || match batch.state {
            StreamState::Continues => PrefillUsage::is_mentioned(&batch.bytes),
            StreamState::Complete => true,
            StreamState::Broken(_) => false,
        };
        match self.poll_prefill(cx) {
            Poll::Ready(Ok(usage)) => batch.bytes = usage.apply_to_events(batch.bytes),
            Poll::Ready(Err(error)) => {
                return Poll::Ready(Some(self.break_off(Role::Prefill, error.into())));
            }
            // Tokens can flow before prefill replies. But usage needs its cache figures, and a
            // clean finish needs its word that the blocks which it pushed were still its own.
            Poll::Pending if needs_prefill() => {
                self.stream.first = batch.bytes;
                return Poll::Pending;
            }
            Poll::Pending => {}
        }
        batch.bytes = self.source.ids.apply(batch.bytes);
        Poll::Ready(Some(batch))
    }
}

impl Stream for Relay {
    type Item = EventBatch;

    fn poll_next(self: Pin<&mut Self>, cx: &mut Context) -> Poll<Option<EventBatch>> {
        let this = self.get_mut();
        if this.phase == Phase::Broken {
            return Poll::Ready(None);
        }
        let mut next = this.poll_batch(cx);
        let Poll::Ready(Some(batch)) = &mut next else {
            this.source.lease.iter().for_each(StreamLease::awaits_engine);
            return next;
        };
        this.source.lease.iter_mut().for_each(StreamLease::awaits_client);
        match &mut batch.state {
            StreamState::Continues => {}
            StreamState::Complete => {
                this.phase = Phase::Complete;
                this.source.lease.iter_mut().for_each(StreamLease::complete);
            }
            StreamState::Broken(reason) => {
                this.phase = Phase::Broken;
                // Only the operator reads this. The client's event names no address.
                let RankRef { instance, rank } = &this.source.rank;
                let (role, name) = (instance.registration.role.name(), instance.name());
                *reason = format!("a stream from {role} {name} rank {rank} broke. {reason}");
            }
        }
        next
    }
}
