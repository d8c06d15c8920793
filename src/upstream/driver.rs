//! Runs one sequence's machine: does the I/O that it asks for, and tells it what came of that.
//!
//! It is a task of its own, because the machine must go on when its client leaves or stops reading.

use std::collections::VecDeque;
use std::pin::{Pin, pin};
use std::sync::Arc;
use std::task::{Context, Poll};
use std::time::Instant;

use futures_util::FutureExt;
use futures_util::future::BoxFuture;
use tokio::sync::oneshot;
use tokio::time::Sleep;
use tracing::Instrument;

use super::connection::Connection;
use super::exchange::{OpenStream, Received};
use super::relay::{PrefillResult, Served, Source, relay};
use super::{Answer, Job, Notifier, explain_loss, questions};
use crate::attempt::{Progress, Ticket};
use crate::error::ApiError;
use crate::fleet::RankRef;
use crate::moriio::{HandoffError, Role};
use crate::openai::{PrefillUsage, Sequence, hash_head};
use crate::placement::{Patience, StreamLease, Submission, submit};
use crate::request::{
    Accusation, Action, Answered, Failure, Input, LegError, LegId, Machine, Output, Target,
    Unplaced,
};
use crate::schedule::{Demand, Event};

/// Where a leg's connection has got to.
enum LegConnection {
    Connecting(BoxFuture<'static, Result<Box<Connection>, LegError>>),
    Idle(Box<Connection>),
    Running(BoxFuture<'static, Result<Received, LegError>>),
}

struct Driver {
    job: Arc<Job>,
    sequence: Sequence,
    /// `None` once the client has been answered, or has left.
    client: Option<oneshot::Sender<Result<Served, Failure>>>,
    /// Inputs that needed no waiting.
    ready: VecDeque<Input>,
    /// The wait for a placement, or for the reply to a question.
    awaited: Option<BoxFuture<'static, Input>>,
    links: Vec<(LegId, LegConnection)>,
    /// The stream that the latest input spoke of.
    opened: Option<Box<OpenStream>>,
    /// To a stream that began before prefill had replied.
    confirmation: Option<oneshot::Sender<Result<PrefillUsage, HandoffError>>>,
    sent_frame: bool,
    /// Those that it has been given. To cancel one that has ended does nothing.
    tickets: Vec<Ticket>,
}

/// Only the machine gives tickets back. One that a panic has ended would hold its ranks for good.
impl Drop for Driver {
    fn drop(&mut self) {
        for ticket in self.tickets.drain(..) {
            self.job.upstream.placer.apply(Event::Request(ticket, Progress::Cancelled));
        }
    }
}

pub async fn serve(job: Arc<Job>, sequence: Sequence) -> Result<Answer, Failure> {
    open(job, sequence).await.map(Answer::from)
}

/// Dropping the future tells the machine that its client has left.
pub async fn open(job: Arc<Job>, sequence: Sequence) -> Result<Served, Failure> {
    let (client, answer) = oneshot::channel();
    let upstream = job.upstream.clone();
    let span = tracing::debug_span!("sequence", request_id = %job.trace.id);
    let driver = Driver {
        job,
        sequence,
        client: Some(client),
        ready: VecDeque::new(),
        awaited: None,
        links: Vec::new(),
        opened: None,
        confirmation: None,
        sent_frame: false,
        tickets: Vec::new(),
    };
    upstream.drivers.spawn(Box::new(driver).run().instrument(span));
    answer.await.unwrap_or_else(|_| Err(ApiError::unavailable("The proxy is stopping.").into()))
}

impl Driver {
    async fn run(mut self: Box<Self>) {
        let work = self.job.work(self.sequence.clone());
        let mut machine = Machine::new(work, Instant::now(), &*self.job);
        let mut timer = pin!(None::<Sleep>);
        let placer = self.job.upstream.placer.clone();
        let mut losses = pin!(placer.losses.notified());
        loop {
            while let Some(action) = machine.poll_action() {
                self.perform(action);
            }
            self.opened = None;
            if machine.is_done() {
                break;
            }
            // Moving a timer costs more than waking early, so it is only ever brought forward.
            if let Some(timeout) = machine.poll_timeout().map(tokio::time::Instant::from_std)
                && timer.as_ref().as_pin_ref().is_none_or(|timer| timeout < timer.deadline())
            {
                timer.set(Some(tokio::time::sleep_until(timeout)));
            }
            let next = |cx: &mut Context| match self.poll_input(timer.as_mut(), cx) {
                Poll::Pending if !self.links.is_empty() && losses.as_mut().poll(cx).is_ready() => {
                    losses.set(placer.losses.notified());
                    Poll::Ready(Input::MayBeLost)
                }
                input => input,
            };
            let input = std::future::poll_fn(next).await;
            if let Input::Placed(placement) = &input {
                self.tickets.push(placement.ticket);
            }
            machine.handle(input, Instant::now(), &*self.job);
        }
        self.tickets.clear();
        if self.sent_frame {
            tokio::time::sleep(Notifier::FLIGHT_TIME).await;
        }
    }

    /// The timer comes last, so that a reply which is at hand is never taken for a silence.
    fn poll_input(&mut self, mut timer: Pin<&mut Option<Sleep>>, cx: &mut Context) -> Poll<Input> {
        // A placement holds a ticket, which only the machine gives back, so it goes first.
        let holds_ticket = self.ready.iter().any(|input| matches!(input, Input::Placed(_)));
        if !holds_ticket
            && self.client.take_if(|client| client.poll_closed(cx).is_ready()).is_some()
        {
            return Poll::Ready(Input::ClientLeft);
        }
        if let Some(input) = self.ready.pop_front() {
            return Poll::Ready(input);
        }
        if let Some(Poll::Ready(input)) = self.awaited.as_mut().map(|x| x.poll_unpin(cx)) {
            self.awaited = None;
            return Poll::Ready(input);
        }
        if let Some(input) = (0..self.links.len()).find_map(|index| self.poll_link(index, cx)) {
            return Poll::Ready(input);
        }
        if timer.as_mut().as_pin_mut().is_some_and(|timer| timer.poll(cx).is_ready()) {
            timer.set(None);
            return Poll::Ready(Input::Timeout);
        }
        Poll::Pending
    }

    fn poll_link(&mut self, index: usize, cx: &mut Context) -> Option<Input> {
        let (leg, link) = &mut self.links[index];
        let result = match link {
            LegConnection::Idle(_) => return None,
            LegConnection::Connecting(connecting) => match connecting.poll_unpin(cx) {
                Poll::Pending => return None,
                Poll::Ready(Ok(connection)) => {
                    *link = LegConnection::Idle(connection);
                    return Some(Input::Connected(*leg));
                }
                Poll::Ready(Err(error)) => Err(error),
            },
            LegConnection::Running(running) => match running.poll_unpin(cx) {
                Poll::Pending => return None,
                Poll::Ready(result) => result,
            },
        };
        let (leg, _) = self.links.remove(index);
        let output = result.map(|received| match received {
            Received::Whole(reply) => Output::Whole(reply),
            Received::Stream(stream) => {
                self.opened = Some(stream);
                Output::Stream
            }
        });
        Some(Input::LegEnded(leg, output))
    }

    fn take_link(&mut self, leg: LegId) -> Option<LegConnection> {
        let index = self.links.iter().position(|(id, _)| *id == leg)?;
        Some(self.links.remove(index).1)
    }

    fn perform(&mut self, action: Action) {
        let upstream = &self.job.upstream;
        match action {
            Action::Submit(demand) => self.submit(demand),
            Action::Ask(question) => {
                let job = self.job.clone();
                let sequence = self.sequence.clone();
                let told =
                    async move { Input::Told(questions::ask(&job, question, &sequence).await) };
                self.awaited = Some(told.boxed());
            }
            Action::Withdraw => self.awaited = None,
            Action::Connect(leg, to) => self.connect(leg, &to),
            Action::Send { leg, to, id, sequence, body } => {
                if let Some(LegConnection::Idle(connection)) = self.take_link(leg) {
                    let running = self.job.send_leg(connection, &to, &sequence, &id, body);
                    // Prefills are polled first. When both legs have ended, a failed prefill
                    // explains whatever its decode did.
                    let index = if leg.role == Role::Prefill { 0 } else { self.links.len() };
                    self.links.insert(index, (leg, LegConnection::Running(running.boxed())));
                }
            }
            Action::Close(leg) => {
                self.take_link(leg);
                self.ready.retain(|input| !matches!(input, Input::Connected(id) if *id == leg));
            }
            Action::Notify { endpoints, frame } => {
                upstream.notifier.send(endpoints, frame);
                self.sent_frame = true;
            }
            Action::NotifyLater { at, to, frame } => upstream.notify_later(at, to, frame),
            Action::Report(ticket, progress) => {
                upstream.placer.apply(Event::Request(ticket, progress))
            }
            Action::Blame(accusation) => {
                let Accusation { at, blame, partner, suspects } = *accusation;
                blame.into_iter().for_each(|blame| upstream.blame(&at, blame, partner.as_ref()));
                let job = self.job.clone();
                let blamed = async move {
                    job.investigate(&suspects).await;
                    Input::Blamed
                };
                self.awaited = Some(blamed.boxed());
            }
            Action::Warn(rank, warning) => {
                upstream.fleet.change_member(&rank.instance, |x| x.warning = Some(warning));
            }
            Action::Answer(answered) => {
                upstream.retry_budget.lock().record_success();
                if let Some(answer) = self.answer(*answered) {
                    self.tell_client(Ok(answer));
                }
            }
            Action::Fail(failure) if matches!(self.job.target, Target::StoredResponse { .. }) => {
                self.tell_client(Err(explain_loss(failure)))
            }
            Action::Fail(failure) => self.tell_client(Err(failure)),
            Action::Confirm(result) => drop(self.confirmation.take().map(|x| x.send(result))),
            Action::Note(note) => upstream.telemetry.record(&self.job.trace, note),
        }
    }

    fn tell_client(&mut self, result: Result<Served, Failure>) {
        // If it has just left, dropping the answer closes its stream.
        drop(self.client.take().map(|client| client.send(result)));
    }

    fn submit(&mut self, mut demand: Demand) {
        let hash_head = |length| hash_head(&self.job.request, &self.sequence, length);
        let waiting = match submit(&self.job.upstream.placer, &mut demand, hash_head) {
            Ok(Submission::Waiting(waiting)) => waiting,
            Ok(Submission::Placed(placement)) => {
                return self.ready.push_back(Input::Placed(placement));
            }
            Err(error) => return self.ready.push_back(Input::Unplaced(Unplaced::Refused(error))),
        };
        let settings = &self.job.config.settings;
        let patience = Patience {
            for_instances: settings.pair_wait_secs.0,
            for_room: settings.queue_timeout_secs.0,
        };
        let fleet = self.job.upstream.fleet.clone();
        let placed = async move {
            let placement = waiting.placement(&fleet, &demand, patience).await;
            placement.map_or_else(Input::Unplaced, Input::Placed)
        };
        self.awaited = Some(placed.boxed());
    }

    fn connect(&mut self, leg: LegId, to: &RankRef) {
        let (address, _) = to.instance.server_of(to.rank);
        let link = match Connection::reuse(address) {
            Some(connection) => {
                self.ready.push_back(Input::Connected(leg));
                LegConnection::Idle(connection)
            }
            None => {
                let timeout = self.job.config.settings.connect_timeout_secs.0;
                LegConnection::Connecting(Connection::open(address, timeout).boxed())
            }
        };
        self.links.push((leg, link));
    }

    fn answer(&mut self, answered: Answered) -> Option<Served> {
        let Answered { leg, rank, id, output, prefill_usage } = answered;
        let job = &self.job;
        let ids = job.rewrite_of(&id);
        if let Output::Whole(mut reply) = output {
            job.remember_response(&rank, &id, &reply.body);
            reply.body = ids.apply(prefill_usage.unwrap_or_default().apply(reply.body));
            return Some(Served::Whole(reply));
        }
        let lease =
            Some(StreamLease::new(job.upstream.placer.clone(), leg.ticket, leg.role, job.trace.id));
        let stream = self.opened.take()?;
        job.remember_response(&rank, &id, &stream.first);
        let prefill = prefill_usage.map(PrefillResult::Known).unwrap_or_else(|| {
            let (sender, receiver) = oneshot::channel();
            self.confirmation = Some(sender);
            PrefillResult::Awaited(receiver)
        });
        let upstream = job.upstream.clone();
        let source = Source { upstream, route: job.request.route, rank, ids, prefill, lease };
        Some(relay(source, stream, &job.config.settings))
    }
}
