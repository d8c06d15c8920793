//! A sequence in the scheduler's queue, and when to stop waiting for it.

use std::sync::Arc;
use std::time::{Duration, Instant};

use http::StatusCode;
use tokio::sync::oneshot;
use tokio::sync::oneshot::error::TryRecvError;

use super::placer::{Admission, queue_is_full};
use super::{LiveFleet, Placer};
use crate::attempt::Ticket;
use crate::cache::Head;
use crate::error::ApiError;
use crate::request::Unplaced;
use crate::schedule::{Demand, Placement};

const CHECK_EVERY: Duration = Duration::from_millis(500);

#[derive(Debug, Clone, Copy)]
pub struct Patience {
    /// `pair_wait_secs`.
    pub for_instances: Duration,
    /// `queue_timeout_secs`.
    pub for_room: Duration,
}

pub enum Submission {
    Placed(Placement),
    Waiting(Waiting),
}

/// `hash_head` hashes that many bytes of the prompt. No lock is held while it does.
pub fn submit(
    placer: &Arc<Placer>,
    demand: &mut Demand,
    hash_head: impl Fn(u64) -> Option<u64>,
) -> Result<Submission, ApiError> {
    loop {
        match placer.submit(demand)? {
            Admission::Placed(placement) => return Ok(Submission::Placed(placement)),
            Admission::Queued(ticket, placed) => {
                let (placer, since) = (placer.clone(), Instant::now());
                return Ok(Submission::Waiting(Waiting {
                    placer,
                    ticket,
                    placed,
                    since,
                    servable_at: since,
                    taken: false,
                }));
            }
            Admission::NeedsHead(length) => {
                demand.head =
                    Some(hash_head(length).map(|hash| Head { length, hash }).unwrap_or_default());
            }
        }
    }
}

/// Dropping it gives its ticket back, even if that has just been placed.
pub struct Waiting {
    placer: Arc<Placer>,
    ticket: Ticket,
    placed: oneshot::Receiver<Placement>,
    since: Instant,
    /// When the fleet last had instances that could serve it.
    servable_at: Instant,
    taken: bool,
}

impl Drop for Waiting {
    fn drop(&mut self) {
        if !self.taken {
            self.placer.withdraw(self.ticket);
        }
    }
}

impl Waiting {
    pub async fn placement(
        mut self,
        fleet: &LiveFleet,
        demand: &Demand,
        patience: Patience,
    ) -> Result<Placement, Unplaced> {
        let mut placed = None;
        if self.placer.read(|scheduler| scheduler.can_serve(demand, Instant::now())) {
            placed = self.wait_a_while().await;
        } else if self.placer.read(|scheduler| scheduler.has_working_pair(Instant::now())) {
            // An adapter may have been loaded since the lists of models were read.
            tokio::select! {
                biased;
                placement = &mut self.placed => placed = placement.ok(),
                () = fleet.refresh_models() => {}
            }
        }
        loop {
            match placed.map_or_else(|| self.placed.try_recv(), Ok) {
                Ok(placement) => {
                    self.taken = true;
                    return Ok(placement);
                }
                Err(TryRecvError::Closed) => return Err(Unplaced::Refused(queue_is_full())),
                Err(TryRecvError::Empty) => {}
            }
            self.check_prospects(fleet, demand, patience)?;
            placed = self.wait_a_while().await;
        }
    }

    async fn wait_a_while(&mut self) -> Option<Placement> {
        tokio::time::timeout(CHECK_EVERY, &mut self.placed).await.ok()?.ok()
    }

    fn check_prospects(
        &mut self,
        fleet: &LiveFleet,
        demand: &Demand,
        patience: Patience,
    ) -> Result<(), Unplaced> {
        let unavailable = |message: String| Err(Unplaced::Refused(ApiError::unavailable(message)));
        if self.placer.read(|scheduler| scheduler.can_serve(demand, Instant::now())) {
            self.servable_at = Instant::now();
            let moved = self.placer.read(|scheduler| scheduler.queues().moved(self.ticket));
            if moved.map_or(self.since, |moved| moved.max(self.since)).elapsed() > patience.for_room
            {
                let message = "No engine has had room for a request within queue_timeout_secs.";
                return unavailable(format!("{message} See /workers."));
            }
            return Ok(());
        }
        let model = demand.model.as_deref();
        fleet.read(|fleet| {
            if let Some(model) = model
                && let Some(known) = fleet.alternatives_to(model)
            {
                let model: String = model.chars().take(256).collect();
                let known = known.join(", ");
                let message =
                    format!("The model `{model}` does not exist. Valid aliases: {known}.");
                let not_found = ApiError::new(StatusCode::NOT_FOUND, message).about("model");
                return Err(Unplaced::UnknownModel(not_found));
            }
            Ok(())
        })?;
        if self.servable_at.elapsed() >= patience.for_instances {
            let reason = match self.placer.read(|x| x.lacks_only_length(demand, Instant::now())) {
                true => "checks with a prompt this long fail; see the proxy's log".into(),
                false => fleet.why_no_pair(model),
            };
            return unavailable(format!("No usable pair: {reason}."));
        }
        Ok(())
    }
}
