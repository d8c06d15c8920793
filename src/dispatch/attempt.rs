//! One try at a sequence on one pair.
//!
//! It runs as a task of its own and keeps its legs in its own fields, because dropping a leg in
//! the middle of a hand-off can leak blocks or crash an engine. When the client leaves or the
//! attempt fails, `settle` takes over the legs as they are.

use std::borrow::Cow;
use std::sync::Arc;
use std::task::Poll;

use futures_util::FutureExt;
use futures_util::future::BoxFuture;
use tokio::sync::oneshot;
use tokio::time::{Instant, timeout_at};

use super::connection::Connection;
use super::direct::frozen_at;
use super::exchange::Output;
use super::failure::{LegError, LegFailure};
use super::lease::{DecodeLease, Lease, PrefillLease};
use super::relay::{Source, Verdict, relay};
use super::sequence::engines;
use super::{Answer, Job, Reply};
use crate::json::{Object, literal};
use crate::moriio::{
    Handoff, HandoffError, Mode, RequestId, Side, TransferId, decode_params, prefill_params,
};
use crate::openai::{Leg, Part, Plan, PrefillUsage};
use crate::schedule::{Pending, Pick};

/// Prefill's timer starts before its reply arrives, and an abort takes time to land.
const USABLE_DEFER_TIME: f64 = 0.9;

pub(super) const WATCH_WRITER_EVERY: std::time::Duration = std::time::Duration::from_secs(2);

type Running = BoxFuture<'static, Result<Output, LegError>>;

pub(super) struct Prefilled {
    pub handoff: Handoff,
    usage: PrefillUsage,
    reply: Reply,
}

pub(super) enum PrefillLeg {
    Unsent,
    Running(Running),
    HandedOver(Box<Prefilled>),
    Failed { may_hold_blocks: bool },
}

pub(super) enum DecodeLeg {
    Unsent,
    Running(Running),
    /// It has produced output, so it has the KV and has told prefill so.
    Collected,
    Failed,
}

pub(super) enum Step {
    Prefill(Result<(), LegError>),
    Decode(Result<Output, LegError>),
}

pub struct Attempt {
    pub(super) job: Arc<Job>,
    pub(super) part: Part,
    pub(super) prefill_at: Pick,
    pub(super) decode_at: Pick,
    pub(super) transfer: TransferId,
    id: RequestId,
    /// Set once the decode leg is sent. It can differ from the prefill leg's.
    decode_id: Option<RequestId>,
    pub(super) prefill: PrefillLeg,
    pub(super) decode: DecodeLeg,
    /// When the prefill leg was sent, and then when it ended.
    pub(super) stage_began: Instant,
    began: std::time::Instant,
    prefill_lease: Option<PrefillLease>,
    decode_lease: Option<DecodeLease>,
    verdict: Option<oneshot::Sender<Result<PrefillUsage, HandoffError>>>,
}

fn side(pick: &Pick) -> Side<'_> {
    let Pick { instance, rank } = pick;
    Side {
        kv: Cow::Borrowed(&instance.registration.kv),
        topology: Cow::Borrowed(&instance.topology),
        rank: *rank,
    }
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

    pub(super) fn mode(&self) -> Mode {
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
        let leg = Leg::Prefill(prefill_params(self.transfer, &side(&self.decode_at)));
        self.prefill = PrefillLeg::Running(
            job.send_leg(to_prefill, &self.prefill_at, &self.part, &self.id, leg).boxed(),
        );
        self.stage_began = Instant::now();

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

    pub(super) fn prefilled(&self) -> Option<&Prefilled> {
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

    /// When to look again, unless the leg that is awaited is already overdue.
    fn deadline(&self) -> Result<Instant, LegFailure> {
        let (settings, now) = (self.job.app.settings(), Instant::now());
        let until =
            |deadline: Instant, error| if now < deadline { Ok(deadline) } else { Err(error) };
        if self.prefilled().is_none() {
            let deadline = self.stage_began + settings.prefill_timeout_secs.0;
            return until(deadline, LegError::TimedOut("prefill_timeout_secs"))
                .map_err(|x| self.at_prefill(x));
        }
        let streamed = self.job.request.shows_first_token();
        let mut deadline = self.stage_began + settings.first_token_timeout_secs.0;
        if !streamed && now >= deadline {
            deadline = frozen_at(&self.job.app, &self.decode_at.instance, self.stage_began);
        }
        if self.mode() == Mode::Write && self.is_pending() {
            if self.writer_has_died() {
                return Err(
                    self.at_prefill(LegError::Broken("it died before decode had its KV".into()))
                );
            }
            deadline = deadline.min(now + WATCH_WRITER_EVERY);
        }
        let freed = self.stage_began + settings.defer_timeout_secs.0.mul_f64(USABLE_DEFER_TIME);
        // A late READ gives wrong text, so a stream must show its token. The others can only go
        // by what the engine says of its queue.
        let unproven = || (streamed && self.mode() == Mode::Read) || self.is_pending();
        if self.prefill_at.instance.capabilities.frees_after_defer_timeout
            && (now < freed || unproven())
        {
            deadline = deadline.min(until(freed, LegError::Late).map_err(|x| self.at_decode(x))?);
        }
        until(deadline, LegError::TimedOut("first_token_timeout_secs"))
            .map_err(|x| self.at_decode(x))
    }

    fn is_pending(&self) -> bool {
        self.decode_lease.as_ref().is_some_and(DecodeLease::is_pending)
    }

    /// WRITE prefill answers before it pushes, and decode would wait for that push for good.
    pub(super) fn writer_has_died(&self) -> bool {
        let died = self.job.app.fleet().member(&self.prefill_at.instance).map(|member| member.died);
        self.mode() == Mode::Write
            && died.is_none_or(|died| died.is_some_and(|when| when >= self.began))
    }

    /// The id and params of a decode leg to `decode`.
    pub(super) fn decode_leg(&self, decode: &Pick) -> (RequestId, bytes::Bytes) {
        let (mode, handoff) = (self.mode(), self.prefilled().map(|prefilled| &prefilled.handoff));
        let mut prefill = side(&self.prefill_at);
        if let Some(handoff) = handoff {
            prefill = prefill.corrected(handoff, mode);
        }
        let confused =
            mode == Mode::Write && decode.instance.capabilities.write_notifies_decode_slot;
        let decode_slot = if confused { &prefill.kv } else { &decode.instance.registration.kv };
        let unchanged = !confused
            && matches!(prefill.kv, Cow::Borrowed(_))
            && decode.instance.id == self.decode_at.instance.id;
        let id = if unchanged {
            self.id.clone()
        } else {
            RequestId::new(&prefill.kv, decode_slot, self.transfer.0)
        };
        (id, decode_params(self.transfer, &prefill, mode, handoff))
    }

    fn send_decode(&mut self, connection: Box<Connection>) {
        let (id, params) = self.decode_leg(&self.decode_at);
        let leg =
            self.job.send_leg(connection, &self.decode_at, &self.part, &id, Leg::Decode(params));
        (self.decode, self.decode_id) = (DecodeLeg::Running(leg.boxed()), Some(id));
    }

    /// Waits for either running leg to end. Dropping this future loses nothing.
    pub(super) async fn step(&mut self) -> Step {
        std::future::poll_fn(|cx| {
            if let PrefillLeg::Running(leg) = &mut self.prefill
                && let Poll::Ready(result) = leg.poll_unpin(cx)
            {
                return Poll::Ready(Step::Prefill(self.end_prefill(result)));
            }
            let DecodeLeg::Running(leg) = &mut self.decode else { return Poll::Pending };
            let result = std::task::ready!(leg.poll_unpin(cx));
            self.decode = if result.is_ok() { DecodeLeg::Collected } else { DecodeLeg::Failed };
            Poll::Ready(Step::Decode(result))
        })
        .await
    }

    fn read_prefill(&self, output: Output) -> Result<Box<Prefilled>, LegError> {
        let Output::Whole(reply) = output else { return Err(LegError::Malformed("a stream")) };
        let body = Object::parse(reply.body.clone())
            .map_err(|_| LegError::Malformed("a reply that is not JSON"))?;
        let Pick { instance, rank } = &self.prefill_at;
        let handoff = Handoff::check(
            body.shared("kv_transfer_params"),
            self.transfer,
            *rank,
            instance.topology.dp_size(),
        )?;
        // Decode will dial these, so they are held to the rules for a ping.
        let (rules, vetted) = (&self.job.app.rules, |host| {
            instance.topology.hosts().contains(host) || *host == instance.registration.kv.host
        });
        if !handoff.named_hosts().all(|host| {
            vetted(host) || host.ip().map_or(rules.is_open(), |ip| rules.check(ip).is_ok())
        }) {
            return Err(LegError::Malformed(
                "a hand-off that names a host outside --allow-instance",
            ));
        }
        let known = instance.topology.dp_size_local();
        if let Some(echoed) =
            handoff.dp_size_local.filter(|size| *size != known && self.mode() == Mode::Write)
        {
            let warning = format!(
                "it has {echoed} DP ranks on a host, not {known}; list its hosts in an [[instance]] table"
            );
            self.job.app.change_member(instance, |member| member.warning = Some(warning));
        }
        Ok(Box::new(Prefilled {
            usage: PrefillUsage::of_reply(&body, handoff.cached_tokens),
            handoff,
            reply,
        }))
    }

    fn end_prefill(&mut self, result: Result<Output, LegError>) -> Result<(), LegError> {
        let result = result.and_then(|output| self.read_prefill(output));
        let (lease, verdict) = (self.prefill_lease.take(), self.verdict.take());
        let took = std::mem::replace(&mut self.stage_began, Instant::now()).elapsed();
        match result {
            Ok(prefilled) => {
                lease.into_iter().for_each(PrefillLease::computed);
                self.job.app.telemetry.record_prefill(&self.job.trail, took);
                verdict.map(|stream| stream.send(Ok(prefilled.usage)));
                self.prefill = PrefillLeg::HandedOver(prefilled);
                Ok(())
            }
            Err(error) => {
                if let (Some(stream), LegError::Handoff(error)) = (verdict, &error) {
                    let _ = stream.send(Err(*error));
                }
                let holds_none = error.is_rejection()
                    || matches!(error, LegError::Handoff(HandoffError::Missing));
                self.prefill = PrefillLeg::Failed { may_hold_blocks: !holds_none };
                Err(error)
            }
        }
    }

    pub(super) fn give_up_on_prefill(&mut self) {
        (self.prefill, self.verdict) = (PrefillLeg::Failed { may_hold_blocks: true }, None);
    }

    fn own_answer(&self, prefilled: &Prefilled) -> Answer {
        let mut reply = prefilled.reply.clone();
        if let Ok(body) = Object::parse(reply.body.clone()) {
            reply.body = body.edited(&[("kv_transfer_params", Some(literal("null")))]);
        }
        reply.body = self.job.rewrite_of(&self.id).apply(reply.body);
        Answer::Whole(reply)
    }

    fn answer(&mut self, output: Output) -> Answer {
        let (job, usage) = (&self.job, self.prefilled().map(|prefilled| prefilled.usage));
        let id = self.decode_id.as_ref().unwrap_or(&self.id);
        let ids = job.rewrite_of(id);
        job.remember_response(&self.decode_at.instance, id, &ids);
        let mut lease = self.decode_lease.take();
        lease.as_mut().map(DecodeLease::started);
        let handoff_time = usage.map(|_| self.stage_began.elapsed()).unwrap_or_default();
        match output {
            Output::Whole(mut reply) => {
                reply.body = ids.apply(usage.unwrap_or_default().apply(reply.body));
                Answer::Whole(reply)
            }
            Output::Stream(stream) => {
                job.app.telemetry.record_handoff(&job.trail, handoff_time);
                let verdict = usage.map_or_else(
                    || {
                        let (sender, receiver) = oneshot::channel();
                        self.verdict = Some(sender);
                        Verdict::Awaited(receiver)
                    },
                    Verdict::Known,
                );
                let (app, route, pick) =
                    (job.app.clone(), job.request.route, self.decode_at.clone());
                relay(Source { app, route, pick, ids, verdict }, stream, lease)
            }
        }
    }
}
