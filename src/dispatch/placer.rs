//! Gives the scheduler a lock and a clock, and lets requests wait for their placement.

use std::sync::Arc;
use std::time::{Duration, Instant};

use http::StatusCode;
use parking_lot::Mutex;
use tokio::sync::{Notify, oneshot};

use super::Pinned;
use super::lease::Lease;
use crate::app::App;
use crate::discovery::refresh_models;
use crate::error::ApiError;
use crate::schedule::{Demand, Event, Options, Pin, Progress, Scheduler, Submitted, Ticket};

/// A rank opens as its work advances, which no event announces.
const TICK: Duration = Duration::from_millis(4);
const CHECK_EVERY: Duration = Duration::from_millis(500);

type Shared = Scheduler;

pub struct Placer {
    scheduler: Mutex<Shared>,
    waiters: Mutex<std::collections::HashMap<Ticket, oneshot::Sender<Lease>>>,
    queued: Notify,
}

/// Takes a request out of the queue when its client leaves.
struct Queued<'a>(&'a Arc<Placer>, Ticket);

impl Drop for Queued<'_> {
    fn drop(&mut self) {
        self.0.inspect(|scheduler| {
            if self.0.waiters.lock().remove(&self.1).is_some() {
                scheduler.apply(Event::Request(self.1, Progress::Cancelled), Instant::now());
            }
        });
    }
}

impl Placer {
    pub fn new(options: Options) -> Arc<Self> {
        Arc::new(Self {
            scheduler: Mutex::new(Scheduler::new(options, fastrand::u64(..))),
            waiters: Mutex::default(),
            queued: Notify::new(),
        })
    }

    /// For reading, and for changes that cannot let a waiting request go.
    pub fn inspect<R>(&self, read: impl FnOnce(&mut Shared) -> R) -> R {
        read(&mut self.scheduler.lock())
    }

    pub fn update<R>(self: &Arc<Self>, change: impl FnOnce(&mut Shared, Instant) -> R) -> R {
        let (result, placed) = self.inspect(|scheduler| {
            let now = Instant::now();
            let result = change(scheduler, now);
            let placed = scheduler.poll_placements(now).into_iter();
            (
                result,
                placed
                    .filter_map(|x| Some((self.waiters.lock().remove(&x.ticket)?, x)))
                    .collect::<Vec<_>>(),
            )
        });
        // Outside the lock: a lease that nobody takes is dropped, and that locks again.
        for (waiter, placement) in placed {
            let _ = waiter.send(Lease::new(self, placement));
        }
        result
    }

    pub fn apply(self: &Arc<Self>, event: Event) {
        self.update(|scheduler, now| scheduler.apply(event, now));
    }

    pub fn report(self: &Arc<Self>, ticket: Ticket, progress: Progress) {
        self.apply(Event::Request(ticket, progress));
    }

    pub async fn tick_while_requests_wait(self: Arc<Self>) {
        loop {
            self.queued.notified().await;
            while self.inspect(|scheduler| scheduler.waiting()) > 0 {
                tokio::time::sleep(TICK).await;
                self.update(|_, _| ());
            }
        }
    }

    pub fn pin(self: &Arc<Self>, ask: &Demand, pinned: &Pinned) -> Result<Lease, ApiError> {
        let pin =
            Some(Pin::Pair { prefill: pinned.prefill.clone(), decode: pinned.decode.clone() });
        match self.inspect(|x| x.submit(&Demand { pin, ..ask.clone() }, Instant::now())) {
            Submitted::Placed(placement) => Ok(Lease::new(self, placement)),
            _ => Err(ApiError::unavailable("A pinned instance has left the fleet.")),
        }
    }

    pub async fn acquire(self: &Arc<Self>, app: &App, ask: &Demand) -> Result<Lease, ApiError> {
        let now = Instant::now();
        let outcome = self.inspect(|scheduler| match scheduler.submit(ask, now) {
            Submitted::Placed(placement) => Ok(placement),
            Submitted::Queued(ticket) => {
                let (sender, receiver) = oneshot::channel();
                self.waiters.lock().insert(ticket, sender);
                Err(Some((ticket, receiver)))
            }
            _ => Err(None),
        });
        let (place, mut receiver) = match outcome {
            Ok(placement) => return Ok(Lease::new(self, placement)),
            Err(Some(queued)) => queued,
            Err(None) => {
                return Err(ApiError::overloaded(
                    "The queue is full. Retry later, or raise max_queued_requests.",
                ));
            }
        };
        let _queued = Queued(self, place);
        self.update(|_, _| ());
        self.queued.notify_one();
        if self.inspect(|x| !x.has_pair(ask.model.as_deref()) && x.has_pair(None)) {
            tokio::select! {
                Ok(lease) = &mut receiver => return Ok(lease),
                () = refresh_models(app) => {}
            }
        }
        let mut pair_seen = now;
        loop {
            if let Ok(lease) = receiver.try_recv() {
                return Ok(lease);
            }
            self.check_prospects(app, ask, place, now, &mut pair_seen)?;
            if let Ok(Ok(lease)) = tokio::time::timeout(CHECK_EVERY, &mut receiver).await {
                return Ok(lease);
            }
        }
    }

    fn check_prospects(
        &self,
        app: &App,
        ask: &Demand,
        ticket: Ticket,
        queued: Instant,
        pair_seen: &mut Instant,
    ) -> Result<(), ApiError> {
        let (model, settings) = (ask.model.as_deref(), app.settings());
        let (has_pair, moved) = self.inspect(|x| (x.has_pair(model), x.queue_moved(ticket)));
        if has_pair {
            *pair_seen = Instant::now();
            let stuck = moved.map_or(queued, |moved| moved.max(queued)).elapsed()
                > settings.queue_timeout_secs.0;
            let message =
                "No engine has had room for a request within queue_timeout_secs. See /workers.";
            return if stuck { Err(ApiError::unavailable(message)) } else { Ok(()) };
        }
        let fleet = app.fleet();
        if let Some((model, known)) =
            model.and_then(|model| Some((model, fleet.alternatives_to(model)?)))
        {
            let model: String = model.chars().take(256).collect();
            let message =
                format!("The model `{model}` does not exist. Valid aliases: {}.", known.join(", "));
            return Err(ApiError::new(StatusCode::NOT_FOUND, message).about("model"));
        }
        match pair_seen.elapsed() >= settings.pair_wait_secs.0 {
            true => {
                Err(ApiError::unavailable(format!("No usable pair: {}.", fleet.why_no_pair(model))))
            }
            false => Ok(()),
        }
    }
}
