//! Gives the scheduler a lock and a clock, and wakes the requests that it places.

use std::collections::{HashMap, HashSet};
use std::sync::{Arc, OnceLock};
use std::thread::Thread;
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use tokio::sync::{Notify, oneshot};

use super::lease::{ReadWatch, StreamLease};
use super::waiting::Waiting;
use crate::error::ApiError;
use crate::moriio::{Nonce, Role};
use crate::schedule::{Check, Hint, Position, ReplicaId, Sample, SavedPairs};
use crate::schedule::{Demand, Event, Options, Placement, Progress, Scheduler, Submitted, Ticket};

/// A rank opens as its work advances, which no event announces.
const TICK: Duration = Duration::from_millis(4);
/// A client that takes nothing of a stream between two of these has stopped reading it.
const LOOK_FOR_UNREAD_EVERY: Duration = Duration::from_secs(1);
const LOOK_FOR_STALLS_EVERY: Duration = Duration::from_millis(250);

struct Locked {
    scheduler: Scheduler,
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
        if !self.scheduler.has_silent_rank() {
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

pub enum Submission {
    Placed(Placement),
    Waiting(Waiting),
}

pub struct Placer {
    locked: Mutex<Locked>,
    queued: Notify,
    /// The thread that tells siblings, if there are any.
    teller: OnceLock<Thread>,
    /// Wakes every attempt, a few times a second for as long as any may be waiting in vain.
    pub losses: Notify,
}

impl Placer {
    pub fn new(options: Options) -> Arc<Self> {
        let locked = Locked {
            scheduler: Scheduler::new(options, fastrand::u64(..)),
            waiters: HashMap::new(),
            streams: HashMap::new(),
        };
        Arc::new(Self {
            locked: Mutex::new(locked),
            queued: Notify::new(),
            teller: OnceLock::new(),
            losses: Notify::new(),
        })
    }

    pub fn read<R>(&self, query: impl FnOnce(&Scheduler) -> R) -> R {
        query(&self.locked.lock().scheduler)
    }

    fn change<R>(&self, change: impl FnOnce(&mut Locked, Instant) -> R) -> R {
        self.change_and_tell(|locked, now| {
            let result = change(locked, now);
            locked.wake_placed(now);
            result
        })
    }

    fn change_and_tell<R>(&self, change: impl FnOnce(&mut Locked, Instant) -> R) -> R {
        let mut locked = self.locked.lock();
        let result = change(&mut locked, Instant::now());
        let has_news = locked.scheduler.has_news();
        drop(locked);
        if has_news {
            self.wake_teller();
        }
        result
    }

    /// `teller` is woken whenever there is news for siblings.
    pub fn join_replicas(&self, own: ReplicaId, teller: Thread) {
        self.locked.lock().scheduler.join_replicas(own);
        self.teller.get_or_init(|| teller);
    }

    pub(super) fn wake_teller(&self) {
        self.teller.get().into_iter().for_each(Thread::unpark);
    }

    /// The news, unless some was dropped, and if wanted a recap that ends where the news does.
    pub fn take_news(&self, wants_recap: bool) -> (Option<Vec<Hint>>, Vec<Hint>) {
        let scheduler = &mut self.locked.lock().scheduler;
        let recap = if wants_recap { scheduler.recap(Instant::now()) } else { Vec::new() };
        (scheduler.take_news(), recap)
    }

    /// False if this replica needs a recap from the teller.
    ///
    /// All siblings hear at once of a rank that opens, and would all send it a request. So the queue
    /// is left to the next tick, which comes at a different moment on each.
    pub fn hear(&self, position: Position, hints: Vec<Hint>) -> bool {
        self.change_and_tell(|locked, now| locked.scheduler.hear(position, hints, now))
    }

    pub fn restore(&self, saved: SavedPairs) {
        self.locked.lock().scheduler.restore(saved);
    }

    pub fn set_cut_off(&self, is_cut_off: bool) {
        self.locked.lock().scheduler.set_cut_off(is_cut_off);
    }

    pub fn apply(&self, event: Event) {
        use Progress::{DecodeSentEarly, FirstOutput, HandedOff, Rejected};
        match event {
            // These seldom let a request go, and then the next tick finds it.
            Event::Request(_, DecodeSentEarly | HandedOff { .. } | FirstOutput | Rejected) => {
                self.change_and_tell(|locked, now| locked.scheduler.apply(event, now))
            }
            _ => self.change(|locked, now| locked.scheduler.apply(event, now)),
        }
    }

    pub fn submit(self: &Arc<Self>, demand: &Demand) -> Result<Submission, ApiError> {
        self.change(|locked, now| {
            let ticket = match locked.scheduler.submit(demand, now) {
                Submitted::Placed(placement) => return Ok(Submission::Placed(placement)),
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
            Ok(Submission::Waiting(Waiting::new(self.clone(), ticket, receiver)))
        })
    }

    pub(super) fn withdraw(&self, ticket: Ticket) {
        self.change(|locked, now| {
            locked.waiters.remove(&ticket);
            locked.scheduler.apply(Event::Request(ticket, Progress::Cancelled), now);
        });
    }

    /// Hands one rank's share of a ticket to the stream that the rank is sending.
    pub fn lease(self: &Arc<Self>, ticket: Ticket, role: Role, request: Nonce) -> StreamLease {
        let (lease, watch) = StreamLease::new(self.clone(), ticket, role, request);
        self.locked.lock().streams.insert(ticket, watch);
        lease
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
        self.locked.lock().scheduler.sample(seconds, Instant::now())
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
            while self.read(Scheduler::waiting) > 0 {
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
