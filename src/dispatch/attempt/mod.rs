//! One try at a sequence on one pair.
//!
//! It runs as a task of its own and keeps its legs in its own fields, because dropping a leg in
//! the middle of a hand-off can leak blocks or crash an engine. When the client leaves or the
//! attempt fails, `settle` takes over the legs as they are.

mod deadlines;
mod legs;
mod outcome;
mod settle;

use std::sync::Arc;

use futures_util::future::BoxFuture;
use tokio::sync::oneshot;
use tokio::time::Instant;

use crate::dispatch::exchange::Output;
use crate::dispatch::failure::{Lateness, LegError, LegFailure};
use crate::dispatch::lease::{DecodeLease, Lease, PrefillLease};
use crate::dispatch::sequence::engines;
use crate::dispatch::{Answer, Job, Reply};
use crate::moriio::{Handoff, HandoffError, Mode, RequestId, TransferId};
use crate::openai::{Part, Plan, PrefillUsage};
use crate::schedule::RankRef;

type Running = BoxFuture<'static, Result<Output, LegError>>;

struct Prefilled {
    pub handoff: Handoff,
    usage: PrefillUsage,
    reply: Reply,
}

enum PrefillLeg {
    Unsent,
    Running(Running),
    HandedOver(Box<Prefilled>),
    Failed { may_hold_blocks: bool },
}

enum DecodeLeg {
    Unsent,
    Running(Running),
    /// It has produced output, so it has the KV and has told prefill so.
    Collected,
    Failed,
}

enum Step {
    Prefill(Result<(), LegError>),
    Decode(Result<Output, LegError>),
}

pub struct Attempt {
    job: Arc<Job>,
    part: Part,
    prefill_at: RankRef,
    decode_at: RankRef,
    transfer: TransferId,
    id: RequestId,
    /// Set once the decode leg is sent. It can differ from the prefill leg's.
    decode_id: Option<RequestId>,
    prefill: PrefillLeg,
    decode: DecodeLeg,
    /// When the prefill leg was sent, and then when it ended.
    stage_began: Instant,
    /// Prefill had not replied by this time, so the hand-off is no older.
    unanswered_at: Instant,
    /// Decode is known to have read the KV before prefill could free it.
    read_in_time: bool,
    began: std::time::Instant,
    prefill_lease: Option<PrefillLease>,
    decode_lease: Option<DecodeLease>,
    verdict: Option<oneshot::Sender<Result<PrefillUsage, HandoffError>>>,
}

impl Attempt {
    pub fn new(job: Arc<Job>, part: Part, lease: Lease) -> Box<Self> {
        let (prefill_at, decode_at) = (lease.prefill.pick.clone(), lease.decode.pick.clone());
        let nonce = job.next_nonce();
        let id = RequestId::new(
            &prefill_at.instance.registration.kv,
            &decode_at.instance.registration.kv,
            nonce,
        );
        job.trail.note_attempt(&id, &prefill_at, Some(&decode_at));
        Box::new(Self {
            job,
            part,
            prefill_at,
            decode_at,
            transfer: TransferId(nonce),
            id,
            decode_id: None,
            prefill: PrefillLeg::Unsent,
            decode: DecodeLeg::Unsent,
            stage_began: Instant::now(),
            unanswered_at: Instant::now(),
            read_in_time: false,
            began: std::time::Instant::now(),
            prefill_lease: Some(lease.prefill),
            decode_lease: Some(lease.decode),
            verdict: None,
        })
    }

    pub async fn run(
        mut self: Box<Self>,
        plan: Plan,
        mut client: oneshot::Sender<Result<Answer, LegFailure>>,
    ) {
        let outcome = tokio::select! {
            biased;
            () = client.closed() => None,
            outcome = self.advance(plan) => Some(outcome),
        };
        let overdue = matches!(
            &outcome,
            Some(Err(LegFailure { error: LegError::Late(_) | LegError::TimedOut(_), .. }))
        ) && self.prefilled().is_some();
        drop(outcome.map(|outcome| client.send(outcome)));
        if !matches!(
            (&self.prefill, &self.decode),
            (PrefillLeg::HandedOver(_), DecodeLeg::Collected)
        ) {
            Box::pin(self.settle(overdue)).await;
        }
    }

    fn mode(&self) -> Mode {
        self.prefill_at.instance.registration.mode
    }

    fn at_prefill(&self, error: LegError) -> LegFailure {
        LegFailure { at: self.prefill_at.clone(), error }
    }

    fn at_decode(&self, error: LegError) -> LegFailure {
        LegFailure { at: self.decode_at.clone(), error }
    }

    async fn advance(&mut self, plan: Plan) -> Result<Answer, LegFailure> {
        let job = self.job.clone();
        let to_prefill = job.connect(&self.prefill_at).await.map_err(|x| self.at_prefill(x))?;
        if plan == Plan::AtOnce {
            // Both are connected before either is sent, so that neither waits for a dead peer.
            let to_decode = job.connect(&self.decode_at).await.map_err(|x| self.at_decode(x))?;
            self.send_decode(to_decode);
            self.decode_lease.iter_mut().for_each(DecodeLease::sent_early);
        }
        self.send_prefill(to_prefill);

        let mut early = None;
        loop {
            let deadline = self.deadline()?;
            let Some(step) = self.step_by(deadline).await else { continue };
            match step {
                Step::Prefill(Err(error)) => return Err(self.at_prefill(error)),
                Step::Decode(Err(error)) => return Err(self.at_decode(error)),
                // Only prefill's reply shows that what it wrote was still its to write.
                Step::Decode(Ok(output @ Output::Whole(_))) if self.prefilled().is_none() => {
                    early = Some(output)
                }
                Step::Decode(Ok(output)) => {
                    // A paused proxy cannot tell how long the output has been waiting.
                    if self.mode() == Mode::Read {
                        self.check_read()?;
                    }
                    return Ok(self.answer(output));
                }
                Step::Prefill(Ok(())) => {
                    if let Some(output) = early.take() {
                        return Ok(self.answer(output));
                    }
                    if let Some(prefilled) =
                        self.prefilled().filter(|_| plan == Plan::PrefillAnswers)
                    {
                        return Ok(self.own_answer(prefilled));
                    }
                    if plan == Plan::InSequence {
                        self.check_fit()?;
                        let to_decode =
                            job.connect(&self.decode_at).await.map_err(|x| self.at_decode(x))?;
                        if self.has_expired() {
                            return Err(self.at_decode(LegError::Late(Lateness::Unsent)));
                        }
                        self.send_decode(to_decode);
                    }
                    if let Some(lease) = &mut self.decode_lease {
                        let streamed = job.request.shows_first_token();
                        lease.hand_off(streamed);
                    }
                }
            }
        }
    }

    fn prefilled(&self) -> Option<&Prefilled> {
        if let PrefillLeg::HandedOver(prefilled) = &self.prefill { Some(prefilled) } else { None }
    }

    fn check_fit(&self) -> Result<(), LegFailure> {
        let engines = engines(&self.prefill_at, &self.decode_at);
        let prompt_tokens = self.prefilled().and_then(|prefilled| prefilled.usage.prompt_tokens);
        if prompt_tokens.is_some_and(|tokens| engines.is_unfit(tokens, self.job.request.limit)) {
            Err(self.at_decode(LegError::WouldReject))
        } else {
            Ok(())
        }
    }
}
