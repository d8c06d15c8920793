//! What a choice of ranks goes by, and what it gives.

use std::fmt::{Debug, Write};
use std::time::{Duration, Instant};

use super::filter::Filter;
use crate::cache::{HotPrefixes, PromptHistory};
use crate::fleet::{RankId, RankRef};
use crate::health::{FleetHealth, Need};
use crate::schedule::demand::Demand;
use crate::schedule::load::{Append, Ledger};
use crate::schedule::options::Options;
use crate::schedule::reason::Reason;
use crate::schedule::route::{PoolSet, Router};

/// Keeps a line of the log short in a large fleet.
const MOST_EXPLAINED: usize = 8;
const OUTWEIGHS_ANY_BACKLOG: u64 = 1 << 16;

/// The fleet at one moment, as the requests of one queue see it.
pub struct View<'a> {
    pub ledger: &'a Ledger,
    pub health: &'a FleetHealth,
    pub router: &'a Router,
    pub route: &'a PoolSet,
    pub hot: &'a HotPrefixes,
    pub options: &'a Options,
    /// These decode pools are kept for a request in another queue, which is waiting for room.
    pub reserved: &'a [usize],
    /// Windows are at least this wide, so that a long queue reaches the engines' batches.
    pub least_window: u64,
    /// Other replicas have kept taking the room that this queue waits for, so their load closes no rank.
    pub is_passed_over: bool,
    /// Another replica may be placing requests unheard. Each would move a conversation to ranks of
    /// its own, so a new one goes where a hash says, and stays.
    pub follows_hash: bool,
    /// Some request in its queue has given way to those that can still be in time.
    pub has_late: bool,
    /// Some wait that a tenant or a priority is meant to pass.
    pub has_bulk: bool,
    /// The prefills that requests further ahead wait for, with their tokens.
    pub claims: Vec<(RankId, u64)>,
    pub now: Instant,
}

impl<'a> View<'a> {
    pub fn recompute_weight(&self) -> u64 {
        if self.follows_hash { OUTWEIGHS_ANY_BACKLOG } else { self.options.params.recompute_weight }
    }

    /// The seconds a token that ranks are kept to.
    pub fn tpot_aim(&self) -> Option<f64> {
        Some(self.options.params.aim * self.options.targets.tpot?.as_secs_f64())
    }

    pub fn filter(&self, need: Need<'a>) -> Filter<'a> {
        Filter::new(self.ledger, self.health, self.router, self.route, need)
    }
}

pub struct Ask<'a> {
    pub demand: &'a Demand,
    pub history: &'a PromptHistory,
    /// When it arrived.
    pub since: Instant,
    /// It has given way to those that can still be in time.
    pub is_late: bool,
    /// For the policies that draw.
    pub seed: u64,
}

/// What the prefills have of a prompt, in blocks.
#[derive(Debug, Clone, Copy, Default)]
pub struct Prefix {
    /// So popular that every rank ought to hold it.
    pub hot: usize,
    /// The most that any is expected to have, and the next most.
    pub longest: usize,
    pub second: usize,
    /// What replicas that are cut off would each hash, to choose the same ranks for it.
    pub agreed_key: Option<u64>,
}

#[derive(Debug, Clone, Copy)]
pub struct Choice {
    /// A pair has both, and a single request has one.
    pub ranks: [Option<RankId>; 2],
    pub reason: Reason,
    pub append: Option<Append>,
    /// With no first token after this long, its decode is taken not to have held an appended turn.
    pub patience: Option<Duration>,
}

impl Choice {
    pub fn of(ranks: [Option<RankId>; 2], reason: Reason) -> Self {
        Self { ranks, reason, append: None, patience: None }
    }
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Wait {
    /// With the closed rank that it expects to get, if it has one in mind.
    Prefill(Option<RankId>),
    Decode,
    /// No pair may be given a prompt of its length.
    Pair,
}

/// Adds the lowest scores to an explanation, term by term.
pub fn explain<'a, S: Debug + Ord>(
    explanation: Option<&mut String>,
    scores: impl Iterator<Item = (S, &'a RankRef)>,
) {
    let Some(text) = explanation else { return };
    let mut scores: Vec<_> = scores.collect();
    scores.sort_by(|a, b| a.0.cmp(&b.0));
    for (score, rank) in scores.iter().take(MOST_EXPLAINED) {
        let _ = write!(text, "; {rank}: {score:?}");
    }
}
