//! Serves one sequence of a stream, and moves it to another engine when its own fails or is drained.
//!
//! `openai::resume` decides what can be continued, and from where. A stream is given up only once
//! its continuation has been checked, so a move that fails leaves it as it was.

mod continuation;
mod detokenize;
mod followed;

use std::sync::Arc;
use std::time::Duration;

use futures_util::{StreamExt, stream};

use super::exchange::error_reply;
use super::relay::Served;
use super::{Answer, EventBatch, Job, StreamState, driver};
use crate::error::ApiError;
use crate::fleet::InstanceId;
use crate::openai::Sequence;
use crate::openai::resume::{Relayed, ResumeCause, ResumeRefusal, Transcript};
use crate::openai::sse::SseEvent;
use crate::request::Failure;
use followed::{Followed, MOST_MOVES_TRIED, StreamStep};

/// A working stream is paused while it is moved, so it waits only this long for another engine.
const LONGEST_PAUSE: Duration = Duration::from_secs(30);

/// For a request that was prepared to be resumed.
pub async fn serve(job: Arc<Job>, sequence: Sequence) -> Result<Answer, Failure> {
    let (headers, relay) = match driver::open(job.clone(), sequence.clone()).await? {
        Served::Stream(headers, relay) => (headers, relay),
        Served::Whole(reply) => return Ok(Answer::Whole(reply)),
    };
    let transcript = match job.request.terms().unwrap_or(Err(ResumeRefusal::Route)) {
        Ok(terms) => Transcript::new(terms.clone()),
        Err(refusal) => {
            let telemetry = job.upstream.telemetry.clone();
            let count = move |batch: &EventBatch| {
                if matches!(batch.state, StreamState::Broken(_)) {
                    telemetry.metrics.record_unresumed(refusal);
                }
            };
            return Ok(Answer::Stream(headers, relay.inspect(count).boxed()));
        }
    };
    let current = Some(Followed::new(&job, relay, transcript));
    let resumer = Box::new(Resumer { job, sequence, current, avoid: Vec::new(), failures: 0 });
    let batches = stream::unfold(resumer, async |mut resumer| {
        let batch = resumer.next().await?;
        Some((batch, resumer))
    });
    // Whoever merges or limits a stream may poll it again after its end.
    Ok(Answer::Stream(headers, batches.fuse().boxed()))
}

struct Resumer {
    job: Arc<Job>,
    sequence: Sequence,
    /// `None` once the proxy has ended the stream itself.
    current: Option<Box<Followed>>,
    /// One entry for each time that the stream has failed on an instance.
    avoid: Vec<InstanceId>,
    failures: u32,
}

/// Why a stream stays where it is.
enum Unmoved {
    Refused(ResumeRefusal),
    Poison(ApiError),
}

impl From<ResumeRefusal> for Unmoved {
    fn from(refusal: ResumeRefusal) -> Self {
        Self::Refused(refusal)
    }
}

fn batch(out: Relayed, state: StreamState) -> EventBatch {
    EventBatch { bytes: out.bytes.into(), outputs: out.outputs, state }
}

impl Resumer {
    async fn next(&mut self) -> Option<EventBatch> {
        let mut out = Relayed::default();
        loop {
            let current = self.current.as_mut()?;
            // The rare steps are boxed, to keep small the future that each token moves.
            let failure = match current.step(&mut out).await {
                StreamStep::Read => None,
                StreamStep::Ended => return None,
                StreamStep::Tick => match current.reason_to_move(&self.job) {
                    Some(cause) => Box::pin(self.try_move(cause, &mut out)).await,
                    None => None,
                },
                StreamStep::Broken(error) => Box::pin(self.recover(error, &mut out)).await,
            };
            if let Some(error) = failure {
                return Some(self.fail(error, out));
            }
            let current = self.current.as_mut()?;
            if current.is_complete {
                return Some(batch(out, StreamState::Complete));
            }
            if current.transcript.is_stopped() {
                return Some(self.close(out));
            }
            if !out.bytes.is_empty() {
                return Some(batch(out, StreamState::Continues));
            }
        }
    }

    /// Ends an answer that the client has all of, and closes its leg.
    fn close(&mut self, mut out: Relayed) -> EventBatch {
        if self.current.take().is_some_and(|mut current| current.transcript.close(&mut out)) {
            return batch(out, StreamState::Complete);
        }
        let error = ApiError::bad_gateway("The stream ended before its usage was known.");
        self.fail(EventBatch::broken(self.job.request.route, &error.into()), out)
    }

    fn fail(&mut self, error: EventBatch, mut out: Relayed) -> EventBatch {
        if let Some(mut current) = self.current.take() {
            current.transcript.release(&mut out);
        }
        out.bytes.extend_from_slice(&error.bytes);
        batch(out, error.state)
    }

    fn poison_event(&self, error: ApiError) -> EventBatch {
        self.job.upstream.telemetry.metrics.record_unresumed(ResumeRefusal::Poison);
        EventBatch::broken(self.job.request.route, &error.into())
    }

    /// Gives the error for the client, unless the stream goes on.
    async fn recover(&mut self, error: EventBatch, out: &mut Relayed) -> Option<EventBatch> {
        if !error_reply(SseEvent(&error.bytes)).status.is_server_error() {
            return Some(error);
        }
        match self.resume(ResumeCause::Failure, out).await.err()? {
            Unmoved::Poison(error) => Some(self.poison_event(error)),
            Unmoved::Refused(refusal) => {
                self.job.upstream.telemetry.metrics.record_unresumed(refusal);
                Some(error)
            }
        }
    }

    /// The same for a stream that has not broken, and that stays if it cannot be moved.
    async fn try_move(&mut self, cause: ResumeCause, out: &mut Relayed) -> Option<EventBatch> {
        let patience = if cause == ResumeCause::Drain { LONGEST_PAUSE } else { Duration::MAX };
        let moved = tokio::time::timeout(patience, self.resume(cause, out)).await;
        let tries = match moved.unwrap_or(Err(ResumeRefusal::NoEngine.into())).err()? {
            Unmoved::Poison(error) if cause == ResumeCause::Stall => {
                return Some(self.poison_event(error));
            }
            Unmoved::Refused(ResumeRefusal::UncleanCut | ResumeRefusal::Parser) => 1,
            Unmoved::Refused(_) | Unmoved::Poison(_) => MOST_MOVES_TRIED,
        };
        self.current.as_mut()?.count_moves_tried(cause, tries);
        None
    }
}
