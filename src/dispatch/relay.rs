//! Relays an engine's stream. It reads only when the client can take more.

use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, ready};

use bytes::Bytes;
use futures_util::{Stream, StreamExt};
use tokio::sync::oneshot;
use tokio::time::{Instant, Sleep};

use super::exchange::OpenStream;
use super::failure::LegError;
use super::{Answer, Flow, Piece};
use crate::app::App;
use crate::moriio::HandoffError;
use crate::openai::sse::{self, Event, Kind};
use crate::openai::{IdRewrite, PrefillUsage, Route};
use crate::schedule::RankRef;

/// What prefill's reply says. In WRITE, decode's first token can come before it.
pub enum Verdict {
    Known(PrefillUsage),
    Awaited(oneshot::Receiver<Result<PrefillUsage, HandoffError>>),
}

pub struct Source {
    pub app: Arc<App>,
    pub route: Route,
    pub pick: RankRef,
    pub ids: IdRewrite,
    pub verdict: Verdict,
}

/// `L` is the lease that is held while the stream lasts.
struct Relay<L> {
    source: Source,
    stream: Box<OpenStream>,
    silence: Pin<Box<Sleep>>,
    last_output: Instant,
    complete: bool,
    broken: bool,
    _lease: L,
}

pub fn relay<L: Send + Unpin + 'static>(
    source: Source,
    mut stream: Box<OpenStream>,
    lease: L,
) -> Answer {
    let headers = std::mem::take(&mut stream.headers);
    let silence = Box::pin(tokio::time::sleep(source.app.settings().stream_idle_timeout_secs.0));
    let last_output = Instant::now();
    let relay = Relay {
        source,
        stream,
        silence,
        last_output,
        complete: false,
        broken: false,
        _lease: lease,
    };
    Answer::Stream(headers, relay.boxed())
}

impl<L> Relay<L> {
    /// The timer is moved only when it fires, which is far cheaper than for every token.
    fn poll_silence(&mut self, cx: &mut Context) -> Poll<LegError> {
        loop {
            ready!(self.silence.as_mut().poll(cx));
            let deadline = self.last_output + self.source.app.settings().stream_idle_timeout_secs.0;
            if deadline <= self.silence.deadline() {
                return Poll::Ready(LegError::TimedOut("stream_idle_timeout_secs"));
            }
            self.silence.as_mut().reset(deadline);
        }
    }

    /// The next whole events, or `None` at the end of the body.
    fn poll_events(&mut self, cx: &mut Context) -> Poll<Result<Option<Bytes>, LegError>> {
        let mut run = std::mem::take(&mut self.stream.first);
        while run.is_empty() {
            let Poll::Ready(chunk) = self.stream.body.poll_chunk(cx)? else {
                return self.poll_silence(cx).map(Err);
            };
            let Some(chunk) = chunk else {
                // A last event may lack its blank line.
                let rest =
                    Bytes::copy_from_slice(std::mem::take(&mut self.stream.framer).unfinished());
                return Poll::Ready(Ok((Event(&rest).kind() == Kind::End).then_some(rest)));
            };
            run = self.stream.framer.push(chunk);
            if self.stream.framer.unfinished().len()
                > self.source.app.settings().max_payload_size.get()
            {
                return Poll::Ready(Err(LegError::Oversized));
            }
        }
        Poll::Ready(Ok(Some(run)))
    }

    fn poll_verdict(&mut self, cx: &mut Context) -> Poll<Result<PrefillUsage, HandoffError>> {
        let usage = match &mut self.source.verdict {
            Verdict::Known(usage) => *usage,
            // With no reply at all, the tokens still show that the KV arrived.
            Verdict::Awaited(reply) => {
                ready!(Pin::new(reply).poll(cx)).unwrap_or(Ok(PrefillUsage::default()))?
            }
        };
        self.source.verdict = Verdict::Known(usage);
        Poll::Ready(Ok(usage))
    }

    fn break_off(&mut self, side: &str, error: &LegError) -> Piece {
        let Source { app, route, pick, .. } = &self.source;
        if side == pick.instance.registration.role.name() {
            super::sequence::blame(app, pick, error);
        }
        self.broken = true;
        self.stream.span.fail(error);
        let error = error.to_api_error(side);
        Piece {
            bytes: sse::failure_event(*route, &error),
            outputs: 0,
            flow: Flow::Broken(error.message),
        }
    }
}

/// Reads a run of events, and cuts it at a failure so that no `[DONE]` follows one.
/// The flag says that the engine aborted the request.
fn survey(run: Bytes) -> (Piece, bool) {
    let mut piece = Piece { bytes: Bytes::new(), outputs: 0, flow: Flow::Continues };
    let mut length = 0;
    for event in sse::events(&run) {
        match event.kind() {
            Kind::Output => piece.outputs += 1,
            Kind::Preamble | Kind::KeepAlive => {}
            Kind::End => piece.flow = Flow::Complete,
            Kind::Aborted => return (Piece { bytes: run.slice(..length), ..piece }, true),
            Kind::Error => {
                piece.flow = Flow::Broken("The engine sent an error event.".into());
                return (Piece { bytes: run.slice(..length + event.0.len()), ..piece }, false);
            }
        }
        length += event.0.len();
    }
    (Piece { bytes: run, ..piece }, false)
}

impl<L: Unpin> Stream for Relay<L> {
    type Item = Piece;

    fn poll_next(self: Pin<&mut Self>, cx: &mut Context) -> Poll<Option<Piece>> {
        let this = self.get_mut();
        if this.broken {
            return Poll::Ready(None);
        }
        let side = this.source.pick.instance.registration.role.name();
        let run = match ready!(this.poll_events(cx)) {
            Ok(Some(run)) => run,
            _ if this.complete => return Poll::Ready(None),
            Ok(None) => {
                let error = LegError::Broken("the stream ended without its end marker".into());
                return Poll::Ready(Some(this.break_off(side, &error)));
            }
            Err(error) => return Poll::Ready(Some(this.break_off(side, &error))),
        };
        let (mut piece, aborted) = survey(run);
        if piece.outputs > 0 {
            this.last_output = Instant::now();
        }
        if aborted {
            let failure = this.break_off(side, &LegError::Aborted);
            piece.bytes = [piece.bytes, failure.bytes].concat().into();
            piece.flow = failure.flow;
        }
        match this.poll_verdict(cx) {
            Poll::Ready(Ok(usage)) => piece.bytes = usage.apply_to_events(piece.bytes),
            Poll::Ready(Err(error)) => {
                return Poll::Ready(Some(this.break_off("prefill", &error.into())));
            }
            // Tokens flow, but usage and a clean finish need prefill's word.
            Poll::Pending
                if !aborted
                    && (piece.flow == Flow::Complete
                        || PrefillUsage::is_mentioned(&piece.bytes)) =>
            {
                this.stream.first = piece.bytes;
                return Poll::Pending;
            }
            Poll::Pending => {}
        }
        piece.bytes = this.source.ids.apply(piece.bytes);
        this.complete |= piece.flow == Flow::Complete;
        this.broken = matches!(piece.flow, Flow::Broken(_));
        Poll::Ready(Some(piece))
    }
}
