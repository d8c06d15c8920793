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
use tokio::time::{Instant, timeout_at};

use crate::dispatch::exchange::Output;
use crate::dispatch::failure::{LegError, LegFailure};
use crate::dispatch::lease::{DecodeLease, Lease, PrefillLease};
use crate::dispatch::sequence::engines;
use crate::dispatch::{Answer, Job, Reply};
use crate::moriio::{Handoff, HandoffError, Mode, RequestId, TransferId};
use crate::openai::{Part, Plan, PrefillUsage};
use crate::schedule::{Pending, Pick};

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
    prefill_at: Pick,
    decode_at: Pick,
    transfer: TransferId,
    id: RequestId,
    /// Set once the decode leg is sent. It can differ from the prefill leg's.
    decode_id: Option<RequestId>,
    prefill: PrefillLeg,
    decode: DecodeLeg,
    /// When the prefill leg was sent, and then when it ended.
    stage_began: Instant,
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
            Some(Err(LegFailure { error: LegError::Late | LegError::TimedOut(_), .. }))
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
            let Ok(step) = timeout_at(self.deadline()?, self.step()).await else { continue };
            match step {
                Step::Prefill(Err(error)) => return Err(self.at_prefill(error)),
                Step::Decode(Err(error)) => return Err(self.at_decode(error)),
                // Only prefill's reply shows that what it wrote was still its to write.
                Step::Decode(Ok(output @ Output::Whole(_))) if self.prefilled().is_none() => {
                    early = Some(output)
                }
                Step::Decode(Ok(output)) => return Ok(self.answer(output)),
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
                        self.send_decode(to_decode);
                    }
                    let now = self.stage_began.into_std();
                    if let Some(lease) = &mut self.decode_lease {
                        let overtakable = job.request.has_priority()
                            || job.headers.contains_key("x-vllm-priority");
                        lease.hand_off(Pending {
                            since: now,
                            streamed: job.request.shows_first_token(),
                            overtakable,
                        });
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
        let overflows =
            prompt_tokens.is_some_and(|tokens| engines.overflows(tokens, self.job.request.limit));
        if overflows && engines.must_not_reject() {
            Err(self.at_decode(LegError::WouldReject))
        } else {
            Ok(())
        }
    }
}
