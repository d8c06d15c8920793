//! What a machine under test can look up. Tests set it as they go.

use std::cell::Cell;
use std::sync::Arc;
use std::time::Instant;

use crate::attempt::Ticket;
use crate::fleet::Instance;
use crate::health::{Evidence, Loss};
use crate::moriio::{Host, Nonce, Role};
use crate::request::{SentLeg, Surroundings};
use crate::schedule::Demand;

pub struct World {
    pub now: Instant,
    pub began: Instant,
    pub evidence: Evidence,
    pub loss: Option<Loss>,
    pub engines_work: bool,
    pub prefill_died: bool,
    pub retries_left: Cell<u32>,
}

impl Surroundings for World {
    fn next_nonce(&self) -> Nonce {
        Nonce::fresh()
    }
    fn spend_retry(&self) -> bool {
        self.retries_left.replace(self.retries_left.get().saturating_sub(1)) > 0
    }
    fn can_serve(&self, _: &Demand) -> bool {
        true
    }
    fn has_working_ranks(&self, _: &Demand) -> bool {
        true
    }
    fn loss(&self, _: Ticket) -> Option<Loss> {
        self.loss
    }
    fn deaths(&self, _: &[SentLeg]) -> usize {
        0
    }
    fn check_poison(&self) -> Result<(), crate::error::ApiError> {
        Ok(())
    }
    fn serving(&self, _: Role) -> Vec<Arc<Instance>> {
        Vec::new()
    }
    fn evidence(&self, _: Ticket) -> Evidence {
        self.evidence
    }
    fn last_progress(&self, _: &Instance) -> Option<Instant> {
        Some(if self.engines_work { self.now } else { self.began })
    }
    fn has_died_since(&self, _: &Instance, _: Instant) -> bool {
        self.prefill_died
    }
    fn allows(&self, _: &Host) -> bool {
        true
    }
}
