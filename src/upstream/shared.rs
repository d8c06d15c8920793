//! What the sequences of all requests share.

use std::sync::Arc;
use std::time::Instant;

use parking_lot::Mutex;
use tokio::sync::Semaphore;
use tokio_util::task::TaskTracker;

use super::notifier::Notifier;
use super::quarantine::Quarantine;
use super::stored::StoredResponses;
use crate::error::ApiError;
use crate::fleet::{AddressRules, Outage, RankRef};
use crate::placement::{LiveFleet, Placer};
use crate::request::{Blame, RetryBudget, poison_error};
use crate::schedule::Event;
use crate::telemetry::Telemetry;

const MOST_LATER_FRAMES: usize = 65_536;

/// What the sequences of all requests share.
pub struct Upstream {
    pub(super) fleet: Arc<LiveFleet>,
    pub(super) placer: Arc<Placer>,
    pub(super) telemetry: Arc<Telemetry>,
    pub(super) address_rules: AddressRules,
    pub(super) notifier: Notifier,
    pub(super) retry_budget: Mutex<RetryBudget>,
    pub(super) stored: StoredResponses,
    pub(super) quarantine: Quarantine,
    /// One for each sequence, and for each frame that is due later. They outlive their clients, to free blocks.
    pub(super) drivers: TaskTracker,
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

    pub(super) fn notify_later(self: &Arc<Self>, at: Instant, to: RankRef, frame: Vec<u8>) {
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

    pub(super) fn blame(&self, rank: &RankRef, blame: Blame, partner: Option<&RankRef>) {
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

    pub fn check_quarantine(&self, body: &[u8]) -> Result<(), ApiError> {
        if self.quarantine.holds(body, Instant::now()) { Err(poison_error()) } else { Ok(()) }
    }

    /// Whether a rank is hung, or its instance down.
    pub fn is_lost(&self, rank: &RankRef) -> bool {
        self.placer.read(|scheduler| scheduler.health().rank_loss(rank)).is_some()
    }

    pub fn stored_responses(&self) -> &StoredResponses {
        &self.stored
    }
}
