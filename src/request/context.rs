//! What a sequence is given, and what it may look up as it goes.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::{Duration, Instant};

use super::messages::SentLeg;
use super::{Action, Note};
use crate::attempt::{Progress, Ticket};
use crate::error::ApiError;
use crate::fleet::{Instance, InstanceId, RankRef};
use crate::health::{Evidence, Loss};
use crate::moriio::{Host, Nonce, Role};
use crate::openai::{Request, Sequence};
use crate::schedule::Targets;
use crate::schedule::{Demand, Precedence};

/// No healthy decode is slower than this over a whole answer.
const SLOWEST_TOKEN: Duration = Duration::from_millis(250);

/// The settings that a sequence lives by. They are copied, so they cannot change midway.
#[derive(Debug, Clone, Copy)]
pub struct Rules {
    pub prefill_timeout: Duration,
    pub first_token_timeout: Duration,
    pub defer_timeout: Duration,
    pub max_attempts: u32,
    pub max_reply_bytes: usize,
    /// `None` leaves it to the engines' versions.
    pub writes_in_sequence: Option<bool>,
}

/// Where a request may run.
#[derive(Debug, Clone, Default)]
pub enum Target {
    #[default]
    Fleet,
    /// `verify` names the pair that it wants to prove.
    Pair { prefill: RankRef, decode: RankRef },
    /// `verify` compares that pair's answer with its prefill's own.
    Prefill(RankRef),
    /// A stored response's history exists only in the instance that wrote it, under its own name.
    StoredResponse { instance: Arc<Instance>, name: String },
}

pub struct Work {
    pub request: Arc<Request>,
    pub sequence: Sequence,
    pub precedence: Precedence,
    pub targets: Targets,
    pub session: Option<u64>,
    pub conversation: Option<u64>,
    pub target: Target,
    /// The instances that have already failed the stream which this continues.
    pub avoid: Vec<InstanceId>,
    pub rules: Rules,
}

/// What is shared with other requests. Every method answers at once, from memory.
pub trait Surroundings {
    /// For an attempt's ids.
    fn next_nonce(&self) -> Nonce;
    /// Takes one retry from the budget that all requests share. False if none is left.
    fn spend_retry(&self) -> bool;
    fn can_serve(&self, demand: &Demand) -> bool;
    /// The same, without the ranks that are hung.
    fn has_working_ranks(&self, demand: &Demand) -> bool;
    fn loss(&self, ticket: Ticket) -> Option<Loss>;
    /// The engines that have died or hung under a leg of this request, these and its failed ones.
    fn deaths(&self, running: &[SentLeg]) -> usize;
    /// The error for a request that has coincided with too many deaths.
    fn check_poison(&self) -> Result<(), ApiError>;
    fn serving(&self, role: Role) -> Vec<Arc<Instance>>;
    /// What its rank's `/metrics` have shown of a decode leg that has given no output.
    fn evidence(&self, ticket: Ticket) -> Evidence;
    /// When an instance last showed that it was working. `None` if it counts no work.
    fn last_progress(&self, instance: &Instance) -> Option<Instant>;
    fn has_died_since(&self, instance: &Instance, time: Instant) -> bool;
    /// Whether an engine may be told to dial a host.
    fn allows(&self, host: &Host) -> bool;
}

/// All that is at hand while one input is handled.
pub(super) struct Context<'a> {
    pub now: Instant,
    pub work: &'a Work,
    pub surroundings: &'a dyn Surroundings,
    pub actions: &'a mut VecDeque<Action>,
}

impl Context<'_> {
    pub fn act(&mut self, action: Action) {
        self.actions.push_back(action);
    }

    pub fn report(&mut self, ticket: Ticket, progress: Progress) {
        self.act(Action::Report(ticket, progress));
    }

    pub fn note(&mut self, note: Note) {
        self.act(Action::Note(note));
    }

    pub fn shows_first_token(&self) -> bool {
        self.work.request.shows_first_token()
    }

    /// When a leg that has given no output since `began` counts as hung.
    ///
    /// An unstreamed leg is silent until its end, so it is given as long as its engine works.
    pub fn output_deadline(&self, instance: &Instance, began: Instant) -> Instant {
        let patience = self.work.rules.first_token_timeout;
        if self.shows_first_token() {
            return began + patience;
        }
        match self.surroundings.last_progress(instance) {
            Some(progress) => progress.max(began) + patience,
            None => self.longest_generation(instance, began),
        }
    }

    /// When even a slow engine would have written the longest answer that the request allows.
    pub fn longest_generation(&self, instance: &Instance, began: Instant) -> Instant {
        let tokens = self.work.request.known_limit().or(instance.context_length());
        let tokens = tokens.and_then(|tokens| u32::try_from(tokens).ok()).unwrap_or(u32::MAX);
        began + self.work.rules.first_token_timeout + SLOWEST_TOKEN * tokens
    }
}
