//! Talks to the engines: connections, legs, release frames, and the relay of answers.
//!
//! `fan_out` starts a `driver` for each of a request's sequences, and the driver does what that
//! sequence's machine in `request` says. This module says what happened to a leg, and the machine
//! what follows from that.

mod answer;
mod buffers;
mod call;
mod connection;
mod driver;
mod exchange;
mod fan_out;
mod job;
mod notifier;
mod poison;
mod questions;
mod relay;
mod resume;
mod stored;

use std::sync::Arc;
use std::time::Instant;

use parking_lot::Mutex;
use tokio::sync::Semaphore;
use tokio_util::task::TaskTracker;

pub use answer::{Answer, EventBatch, StreamState};
pub use buffers::{BufferBudget, Reservation};
pub use call::Call;
pub use connection::close_idle_connections;
pub use fan_out::serve;
pub use job::Job;
pub use notifier::Notifier;
pub use poison::Losses;
pub use stored::{ResponseNote, StoredResponses, explain_loss};

use crate::fleet::{AddressRules, Outage};
use crate::placement::{LiveFleet, Placer};
use crate::request::{Blame, RetryBudget};
use crate::schedule::{Event, RankRef};
use crate::telemetry::Telemetry;

const MOST_LATER_FRAMES: usize = 65_536;

/// What the sequences of all requests share.
pub struct Upstream {
    fleet: Arc<LiveFleet>,
    placer: Arc<Placer>,
    telemetry: Arc<Telemetry>,
    address_rules: AddressRules,
    notifier: Notifier,
    retry_budget: Mutex<RetryBudget>,
    stored: StoredResponses,
    quarantine: poison::Quarantine,
    /// One for each sequence, and for each frame that is due later. They outlive their clients, to free blocks.
    drivers: TaskTracker,
    later_frames: Arc<Semaphore>,
}

impl Upstream {
    pub fn new(
        fleet: Arc<LiveFleet>,
        placer: Arc<Placer>,
        telemetry: Arc<Telemetry>,
        address_rules: AddressRules,
        notifier: Notifier,
    ) -> Arc<Self> {
        Arc::new(Self {
            fleet,
            placer,
            telemetry,
            address_rules,
            notifier,
            retry_budget: Mutex::new(RetryBudget::new(Instant::now())),
            stored: StoredResponses::default(),
            quarantine: Default::default(),
            drivers: TaskTracker::new(),
            later_frames: Semaphore::new(MOST_LATER_FRAMES).into(),
        })
    }

    /// Returns when no sequence has blocks left to free.
    pub async fn finish(&self) {
        self.drivers.close();
        self.drivers.wait().await;
    }

    fn notify_later(self: &Arc<Self>, at: Instant, to: RankRef, frame: Vec<u8>) {
        let Ok(permit) = self.later_frames.clone().try_acquire_owned() else {
            return tracing::warn!(
                "dropped a frame that frees blocks: {MOST_LATER_FRAMES} are waiting"
            );
        };
        let upstream = self.clone();
        let died = move |upstream: &Self, to: &RankRef| {
            upstream.fleet.read_member(&to.instance, |member| member.died)
        };
        let before = died(self, &to);
        self.drivers.spawn(async move {
            tokio::time::sleep_until(at.into()).await;
            // Its next life may be of a version that dies of this frame.
            let is_same_life = before.is_some() && died(&upstream, &to) == before;
            if let Some(endpoints) = to.instance.notify_endpoints(to.rank).filter(|_| is_same_life)
            {
                upstream.notifier.send(endpoints, frame);
                tokio::time::sleep(Notifier::FLIGHT_TIME).await;
            }
            drop(permit);
        });
    }

    fn blame(&self, rank: &RankRef, blame: Blame, partner: Option<&RankRef>) {
        match (blame, partner) {
            (Blame::Down, _) => self.fleet.change_member(&rank.instance, |x| {
                x.record_outage(Outage::Refused, Instant::now())
            }),
            (Blame::Shared, Some(prefill)) => {
                self.placer.apply(Event::PairFailed { prefill, decode: rank })
            }
            _ => self.placer.apply(Event::RankFailed(rank)),
        }
    }
}
