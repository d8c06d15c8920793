//! Gives the scheduler a lock and a clock, and wakes the requests that it places.

use std::collections::{HashMap, HashSet};
use std::sync::{Arc, OnceLock};
use std::thread::Thread;
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use tokio::sync::{Notify, oneshot};

use super::read_watch::ReadWatch;
use crate::attempt::{Progress, Ticket};
use crate::error::ApiError;
use crate::fleet::InstanceId;
use crate::health::Check;
use crate::replica::{ReplicaId, Replication};
use crate::report::{RankLoad, Sample, Sampler};
use crate::schedule::{Demand, Event, Options, Placement, Scheduler, Submitted};

/// A rank opens as its work advances, which no event announces.
const TICK: Duration = Duration::from_millis(4);
/// A client that takes nothing of a stream between two of these has stopped reading it.
const LOOK_FOR_UNREAD_EVERY: Duration = Duration::from_secs(1);
const LOOK_FOR_STALLS_EVERY: Duration = Duration::from_millis(250);

struct Locked {
    scheduler: Scheduler,
    /// `None` unless the proxy has peers.
    replication: Option<Replication>,
    sampler: Sampler,
    /// Dropping one tells its request that it has lost its place.
    waiters: HashMap<Ticket, oneshot::Sender<Placement>>,
    streams: HashMap<Ticket, ReadWatch>,
}

impl Locked {
    fn wake_placed(&mut self, now: Instant) {
        if self.waiters.is_empty() {
            return;
        }
        for placement in self.scheduler.poll_placements(now) {
            // If its request has just left, `Waiting` gives the ticket back.
            if let Some(waiter) = self.waiters.remove(&placement.ticket) {
                let _ = waiter.send(placement);
            }
        }
    }

    /// Tokens show that a rank works even while its `/metrics` are slow to answer.
    fn report_advances(&mut self, now: Instant) {
        if !self.scheduler.health().has_silent_rank() {
            return;
        }
        for (ticket, watch) in &mut self.streams {
            if watch.has_advanced() {
                self.scheduler.apply(Event::Request(*ticket, Progress::Advanced), now);
            }
        }
    }

    /// vLLM generates on whether or not it is read, so an unread stream soon holds no blocks.
    fn discount_unread(&mut self, now: Instant) {
        let still = self
            .streams
            .iter_mut()
            .filter_map(|(ticket, watch)| Some((*ticket, watch.request, watch.has_stalled()?)));
        let still: Vec<_> = still.collect();
        // A merged sequence that was waiting for its engine when the client stopped still says so.
        let unread = still.iter().filter(|(_, _, awaits_client)| *awaits_client);
        let unread: HashSet<_> = unread.map(|(_, request, _)| request.as_str()).collect();
        for &(ticket, ..) in
            still.iter().filter(|(_, request, _)| unread.contains(request.as_str()))
        {
            self.streams.remove(&ticket);
            self.scheduler.apply(Event::Request(ticket, Progress::Unread), now);
        }
    }
}

pub(super) fn queue_is_full() -> ApiError {
    ApiError::overloaded("The queue is full. Retry later, or raise max_queued_requests.")
}

pub(super) enum Admission {
    Placed(Placement),
    Queued(Ticket, oneshot::Receiver<Placement>),
    NeedsHead(u64),
}

pub struct Placer {
    locked: Mutex<Locked>,
    queued: Notify,
    /// The thread that sends news to other replicas, if there are any.
    sender: OnceLock<Thread>,
    /// Wakes every attempt, a few times a second for as long as any may be waiting in vain.
    pub losses: Notify,
}

impl Placer {
    pub fn new(options: Options) -> Arc<Self> {
        let locked = Locked {
            scheduler: Scheduler::new(options, fastrand::u64(..)),
            replication: None,
            sampler: Sampler::default(),
            waiters: HashMap::new(),
            streams: HashMap::new(),
        };
        Arc::new(Self {
            locked: Mutex::new(locked),
            queued: Notify::new(),
            sender: OnceLock::new(),
            losses: Notify::new(),
        })
    }

    pub fn read<R>(&self, query: impl FnOnce(&Scheduler) -> R) -> R {
        query(&self.locked.lock().scheduler)
    }

    fn change<R>(&self, change: impl FnOnce(&mut Locked, Instant) -> R) -> R {
        self.change_only(|locked, now| {
            let result = change(locked, now);
            locked.wake_placed(now);
            result
        })
    }

    fn change_only<R>(&self, change: impl FnOnce(&mut Locked, Instant) -> R) -> R {
        let mut locked = self.locked.lock();
        let now = Instant::now();
        let result = change(&mut locked, now);
        let Locked { scheduler, replication, .. } = &mut *locked;
        replication.iter_mut().for_each(|replication| replication.follow(scheduler, now));
        let has_news = replication.as_ref().is_some_and(Replication::has_news);
        drop(locked);
        if has_news {
            self.wake_sender();
        }
        result
    }

    /// `sender` is woken whenever there is news for other replicas.
    pub fn join_replicas(&self, own: ReplicaId, sender: Thread) {
        let Locked { scheduler, replication, .. } = &mut *self.locked.lock();
        *replication = Some(Replication::new(own, scheduler));
        self.sender.get_or_init(|| sender);
    }

    pub(super) fn wake_sender(&self) {
        self.sender.get().into_iter().for_each(Thread::unpark);
    }

    /// All replicas hear at once of a rank that opens, and would all send it a request. So this
    /// leaves the queue to the next tick, which comes at a different moment on each.
    pub fn replicate<R: Default>(
        &self,
        work: impl FnOnce(&mut Replication, &mut Scheduler, Instant) -> R,
    ) -> R {
        let Locked { scheduler, replication, .. } = &mut *self.locked.lock();
        replication
            .as_mut()
            .map(|replication| work(replication, scheduler, Instant::now()))
            .unwrap_or_default()
    }

    pub fn apply(&self, event: Event) {
        use Progress::{DecodeSentEarly, FirstOutput, HandedOff, Rejected};
        match event {
            // These seldom let a request go, and then the next tick finds it.
            Event::Request(_, DecodeSentEarly | HandedOff { .. } | FirstOutput | Rejected) => {
                self.change_only(|locked, now| locked.scheduler.apply(event, now))
            }
            _ => self.change(|locked, now| locked.scheduler.apply(event, now)),
        }
    }

    pub(super) fn submit(&self, demand: &Demand) -> Result<Admission, ApiError> {
        self.change(|locked, now| {
            let ticket = match locked.scheduler.submit(demand, now) {
                Submitted::Placed(placement) => return Ok(Admission::Placed(placement)),
                Submitted::NeedsHead(length) => return Ok(Admission::NeedsHead(length)),
                Submitted::Queued(ticket) => ticket,
                Submitted::QueuedInPlaceOf(ticket, refused) => {
                    locked.waiters.remove(&refused);
                    ticket
                }
                Submitted::QueueFull => return Err(queue_is_full()),
                Submitted::PinGone => {
                    return Err(ApiError::unavailable("A pinned instance has left the fleet."));
                }
            };
            let (sender, receiver) = oneshot::channel();
            locked.waiters.insert(ticket, sender);
            self.queued.notify_one();
            Ok(Admission::Queued(ticket, receiver))
        })
    }

    pub(super) fn withdraw(&self, ticket: Ticket) {
        self.change(|locked, now| {
            locked.waiters.remove(&ticket);
            locked.scheduler.apply(Event::Request(ticket, Progress::Cancelled), now);
        });
    }

    pub(super) fn watch_stream(&self, ticket: Ticket, watch: ReadWatch) {
        self.locked.lock().streams.insert(ticket, watch);
    }

    pub(super) fn end_stream(&self, ticket: Ticket, ending: Progress) {
        self.change(|locked, now| {
            locked.streams.remove(&ticket);
            locked.scheduler.apply(Event::Request(ticket, ending), now);
        });
    }

    /// The next check that is due. It must be answered by an `Event::Checked`.
    pub fn take_check(&self) -> Option<Check> {
        self.locked.lock().scheduler.take_check(Instant::now())
    }

    pub fn sample(&self, seconds: f64) -> Sample {
        let Locked { scheduler, sampler, .. } = &mut *self.locked.lock();
        sampler.sample(scheduler, seconds, Instant::now())
    }

    pub fn loads(&self, instance: InstanceId) -> Vec<RankLoad> {
        let locked = self.locked.lock();
        locked.sampler.loads(&locked.scheduler, instance, Instant::now())
    }

    pub fn has_unreported_work(&self, instance: InstanceId) -> bool {
        self.locked.lock().sampler.has_unreported_work(instance)
    }

    pub async fn watch_for_stalls(self: Arc<Self>) {
        loop {
            tokio::time::sleep(LOOK_FOR_STALLS_EVERY).await;
            let has_losses = self.change(|locked, now| {
                locked.report_advances(now);
                locked.scheduler.apply(Event::Tick, now);
                locked.scheduler.has_losses(now)
            });
            if has_losses {
                self.losses.notify_waiters();
            }
        }
    }

    pub async fn tick_while_requests_wait(self: Arc<Self>) {
        let mut looked = Instant::now();
        loop {
            self.queued.notified().await;
            while self.read(|scheduler| scheduler.queues().len()) > 0 {
                tokio::time::sleep(TICK).await;
                self.change(|locked, now| {
                    if now >= looked + LOOK_FOR_UNREAD_EVERY {
                        locked.discount_unread(now);
                        looked = now;
                    }
                });
            }
        }
    }
}
