//! One engine's stream, read through a transcript.

use std::pin::Pin;
use std::task::{Context, Poll, ready};
use std::time::{Duration, Instant};

use tokio::time::Sleep;

use crate::fleet::RankRef;
use crate::openai::resume::{Relayed, ResumeCause, ResumeRefusal, Transcript};
use crate::openai::sse::{self, Kind};
use crate::upstream::relay::Relay;
use crate::upstream::{EventBatch, Job, Reservation, StreamState};

/// How often a stream looks up whether it should move. A token costs no lock that way.
const TICK: Duration = Duration::from_millis(500);
/// A move that finds no clean cut may find one a few tokens later.
pub const MOST_MOVES_TRIED: u32 = 4;
/// Whole ticks with no output, after which a stream on a lost rank has stalled.
const SILENT_TICKS: u32 = 2;

pub enum StreamStep {
    /// Some events have been read, which may have given the client nothing.
    Read,
    Tick,
    /// Holds only the error event.
    Broken(EventBatch),
    Ended,
}

pub struct Followed {
    /// `None` once it has broken: its continuation may need the room that it held.
    relay: Option<Box<Relay>>,
    pub rank: RankRef,
    /// Prefill's count of the prompt.
    pub prefilled_tokens: Option<u64>,
    pub transcript: Transcript,
    pub began: Instant,
    pub is_complete: bool,
    /// Kept for the next step, so that the client first gets the events that came before it.
    error: Option<EventBatch>,
    tick: Pin<Box<Sleep>>,
    ticks_since_output: u32,
    stall_moves_tried: u32,
    drain_moves_tried: u32,
    /// The transcript's share of `max_buffered_bytes`.
    buffer: Reservation,
}

impl Followed {
    pub fn new(job: &Job, relay: Box<Relay>, transcript: Transcript) -> Box<Self> {
        Box::new(Self {
            rank: relay.rank().clone(),
            relay: Some(relay),
            prefilled_tokens: None,
            transcript,
            began: Instant::now(),
            is_complete: false,
            error: None,
            tick: Box::pin(tokio::time::sleep(TICK)),
            ticks_since_output: 0,
            stall_moves_tried: 0,
            drain_moves_tried: 0,
            buffer: job.buffer.another(),
        })
    }

    pub fn step(&mut self, out: &mut Relayed) -> impl Future<Output = StreamStep> {
        std::future::poll_fn(move |cx| self.poll_step(out, cx))
    }

    fn poll_step(&mut self, out: &mut Relayed, cx: &mut Context) -> Poll<StreamStep> {
        let Some(relay) = &mut self.relay else {
            return Poll::Ready(self.error.take().map_or(StreamStep::Ended, StreamStep::Broken));
        };
        // The rest of the body is read, so that its connection can be used again.
        if self.is_complete {
            while ready!(relay.poll_confirmed(cx)).is_some() {}
            return Poll::Ready(StreamStep::Ended);
        }
        // First, or a stream that always has more would never be moved.
        if self.tick.as_mut().poll(cx).is_ready() {
            self.tick.as_mut().reset(tokio::time::Instant::now() + TICK);
            self.ticks_since_output = self.ticks_since_output.saturating_add(1);
            return Poll::Ready(StreamStep::Tick);
        }
        let Some(batch) = ready!(relay.poll_confirmed(cx)) else {
            return Poll::Ready(StreamStep::Ended);
        };
        self.prefilled_tokens = relay.prefilled_tokens();
        self.read(batch, out);
        Poll::Ready(StreamStep::Read)
    }

    fn read(&mut self, batch: EventBatch, out: &mut Relayed) {
        if batch.outputs > 0 {
            self.ticks_since_output = 0;
        }
        out.bytes.reserve(batch.bytes.len() + 16);
        let mut length = 0;
        for event in sse::events(&batch.bytes) {
            match event.kind() {
                _ if self.transcript.is_stopped() => return,
                Kind::Output => self.transcript.read(event, out),
                Kind::Error | Kind::Aborted => break,
                Kind::Preamble | Kind::KeepAlive => out.bytes.extend_from_slice(event.0),
                Kind::End => {
                    self.transcript.release(out);
                    out.bytes.extend_from_slice(event.0);
                    self.is_complete = true;
                    return;
                }
            }
            length += event.0.len();
        }
        if matches!(batch.state, StreamState::Broken(_)) {
            let bytes = batch.bytes.slice(length..);
            self.error = Some(EventBatch { bytes, outputs: 0, state: batch.state });
            self.relay = None;
        }
        self.reserve_memory();
    }

    fn reserve_memory(&mut self) {
        let more = self.transcript.kept_bytes().saturating_sub(self.buffer.bytes());
        if more > 0 && self.buffer.grow(more).is_err() {
            self.transcript.refuse(ResumeRefusal::Memory);
            self.buffer = self.buffer.another();
        }
    }

    /// A slow stream is no stalled one, so silence alone is left to `stream_idle_timeout_secs`.
    pub fn has_stalled(&self, job: &Job) -> bool {
        self.ticks_since_output > SILENT_TICKS
            && job.upstream.placer.read(|x| x.health().is_worth_leaving(&self.rank, Instant::now()))
    }

    pub fn reason_to_move(&self, job: &Job) -> Option<ResumeCause> {
        if self.stall_moves_tried < MOST_MOVES_TRIED && self.has_stalled(job) {
            return Some(ResumeCause::Stall);
        }
        let instance = &self.rank.instance;
        let fleet = &job.upstream.fleet;
        let is_wanted = self.drain_moves_tried < MOST_MOVES_TRIED
            && !self.transcript.is_finished()
            && fleet.read_member(instance, |x| x.draining && x.moves_streams) == Some(true)
            && fleet.read(|fleet| fleet.has_stand_in(instance));
        is_wanted.then_some(ResumeCause::Drain)
    }

    pub fn count_moves_tried(&mut self, cause: ResumeCause, tries: u32) {
        // Or the next try would come before any new token, and fail at the same cut.
        self.tick.as_mut().reset(tokio::time::Instant::now() + TICK);
        match cause {
            ResumeCause::Drain => self.drain_moves_tried += tries,
            ResumeCause::Stall | ResumeCause::Failure => self.stall_moves_tried += tries,
        }
    }
}
