//! The scheduler's state, the events that change it, and what can be asked of it.

use std::ops::Range;
use std::time::{Duration, Instant};

use super::decode_load::{DecodeLimits, DecodeLoad};
use super::ledger::Ledger;
use super::pair_choice::Penalties;
use super::pairs::{Need, PairBook, SavedPairs};
use super::prefill_load::PrefillLoad;
use super::queue::Queues;
use super::ranks::HUNG_PENALTY;
use super::ranks::Ranks;
use super::route::Route;
use super::route::Router;
use super::siblings::{Hint, Siblings};
use super::sizes::Sizes;
use super::token_scales::TokenScales;
use super::{Demand, Event, Options, Progress, RankLoad, RankRef, Ticket};
use crate::cache::{Conversations, Holders, Homes, HotPrefixes, SeenPrefixes};
use crate::fleet::{EngineReport, Instance, InstanceId};
use crate::moriio::Role;

/// Demands go in by `submit`, and all else by `apply`. Queued demands come out of
/// `poll_placements`. Each ticket must at last be `Cancelled`, or `Ended` for each of its roles.
#[derive(Debug)]
pub struct Scheduler {
    pub(super) options: Options,
    pub(super) rng: fastrand::Rng,
    pub(super) prefills: Ranks<PrefillLoad>,
    pub(super) decodes: Ranks<DecodeLoad>,
    pub(super) pairs: PairBook,
    pub(super) queues: Queues,
    pub(super) ledger: Ledger,
    pub(super) hot: HotPrefixes,
    pub(super) homes: Homes,
    pub(super) conversations: Conversations,
    pub(super) holders: Holders,
    pub(super) seen: SeenPrefixes,
    pub(super) sizes: Sizes,
    pub(super) token_scales: TokenScales,
    /// `None` unless the proxy has peers.
    pub(super) siblings: Option<Box<Siblings>>,
    /// Counts the demands submitted.
    pub(super) tickets: u64,
    /// Counts the demands placed, which is not in the order of their tickets.
    pub(super) placements: u64,
    /// Counts the changes that can move a prefix or take its rank away.
    pub(super) fleet_version: u64,
    /// Tokens sent to the average prefill rank so far. Ageing runs on this, not on time.
    pub(super) work_clock: f64,
    pub(super) last_tick: Option<Instant>,
    /// When the proxy last woke from a pause. No silence before then is an engine's.
    pub(super) watched_since: Option<Instant>,
}

impl Scheduler {
    pub fn new(options: Options, seed: u64) -> Self {
        Self {
            options,
            rng: fastrand::Rng::with_seed(seed),
            prefills: Ranks::new(options.prefill_policy, None),
            decodes: Ranks::new(options.decode_policy, options.decode.max_sequences),
            pairs: PairBook::new(options.checks, !seed),
            queues: Queues::default(),
            ledger: Ledger::default(),
            hot: HotPrefixes::default(),
            homes: Homes::default(),
            conversations: Conversations::default(),
            holders: Holders::default(),
            seen: SeenPrefixes::default(),
            sizes: Sizes::default(),
            token_scales: TokenScales::default(),
            siblings: None,
            tickets: 0,
            placements: 0,
            fleet_version: 0,
            work_clock: 0.0,
            last_tick: None,
            watched_since: None,
        }
    }

    pub fn apply(&mut self, event: Event, now: Instant) {
        self.discount_overdue_singles(now);
        let pools_before = self.pools_version();
        match event {
            Event::Request(ticket, progress) => {
                if progress == Progress::Cancelled {
                    self.queues.remove(ticket);
                }
                self.record_progress(ticket, progress, now);
                self.tell_progress(ticket, progress, now);
            }
            Event::MemberChanged(member) => {
                let has_changed = match member.instance.registration.role {
                    Role::Prefill => self.prefills.sync_member(member),
                    Role::Decode => self.decodes.sync_member(member),
                };
                self.pairs.sync_member(member, now);
                if has_changed {
                    self.follow_defer_timeouts();
                }
                self.siblings.iter_mut().for_each(|siblings| siblings.sync_member(member));
                self.fleet_version += u64::from(has_changed);
            }
            Event::MemberRemoved(id) => {
                self.prefills.remove_member(id);
                self.decodes.remove_member(id);
                self.pairs.remove_member(id);
                self.follow_defer_timeouts();
                self.siblings.iter_mut().for_each(|siblings| siblings.remove_member(id));
                self.fleet_version += 1;
            }
            Event::Report { instance, report, read } => self.observe(instance, report, read),
            Event::RankFailed(rank) => match rank.instance.registration.role {
                Role::Prefill => self.prefills.record_failure(rank, None, now),
                Role::Decode => self.decodes.record_failure(rank, None, now),
            },
            Event::PairFailed { prefill, decode } => {
                if let Some((prefill_key, decode_key)) =
                    self.key_of(prefill).zip(self.key_of(decode))
                {
                    self.pairs.record_failure(prefill, decode, now);
                    self.prefills.record_failure(prefill, Some(decode_key), now);
                    self.decodes.record_failure(decode, Some(prefill_key), now);
                }
            }
            Event::Checked(check, verdict) => self.end_check(check, verdict, now),
            Event::Verified { prefill, decode, verdict } => {
                self.record_verdict([prefill, decode], verdict, now)
            }
            Event::Tick => {
                self.look_for_stalls(now);
                self.age_siblings(now);
                self.tell_of_pairs(now);
            }
            Event::PrefixesReset => {
                self.forget_prefixes();
                self.siblings.iter_mut().for_each(|siblings| siblings.tell(Hint::PrefixesReset));
            }
        }
        // A route names pools and not ranks, so it changes only when a pool comes or goes.
        if self.pools_version() != pools_before {
            let router = Router { prefills: self.prefills.pools(), decodes: self.decodes.pools() };
            self.queues.reroute(|demand| router.route(demand));
        }
    }

    pub(super) fn forget_prefixes(&mut self) {
        self.homes = Homes::default();
        self.holders = Holders::default();
        self.seen = SeenPrefixes::default();
        self.prefills.for_each(|rank| rank.load.cache.clear());
        self.decodes.for_each(|rank| rank.load.cache.clear());
        self.siblings.iter_mut().for_each(|siblings| siblings.forget_prompts(|_| true));
        self.fleet_version += 1;
    }

    /// Any decode may be given a hand-off of the prefill that keeps them least long.
    fn follow_defer_timeouts(&mut self) {
        let Options { defer_timeout: setting, decode, .. } = self.options;
        let each = self.prefills.all().map(|rank| rank.at.instance.defer_timeout(setting));
        self.options.decode =
            DecodeLimits::new(decode.max_sequences, each.fold(setting, Duration::min));
    }

    fn pools_version(&self) -> u64 {
        self.prefills.pools().version() + self.decodes.pools().version()
    }

    fn observe(&mut self, id: InstanceId, report: &EngineReport, read: Range<Instant>) {
        let prefill = self.prefills.of_instance(id).map(|rank| &rank.at);
        if let Some(rank) = prefill.chain(self.decodes.of_instance(id).map(|rank| &rank.at)).next()
        {
            self.pairs.observe(rank.instance.key, report.http_requests);
        }
        let figures = |at: &RankRef| report.ranks.get(&at.rank).copied().unwrap_or_default();
        let keys: Vec<_> = self.decodes.of_instance(id).map(|rank| rank.key).collect();
        for key in keys {
            self.decodes.update(key, |rank| {
                rank.load.observe(figures(&rank.at), read.clone());
                rank.pulse.observe(figures(&rank.at), read.end);
                rank.meter.observe(figures(&rank.at), read.end);
            });
        }
        let keys: Vec<_> = self.prefills.of_instance(id).map(|rank| rank.key).collect();
        for key in keys {
            self.prefills.update(key, |rank| {
                rank.pulse.observe(figures(&rank.at), read.end);
                rank.meter.observe(figures(&rank.at), read.end);
            });
        }
    }

    pub(super) fn router(&self) -> Router<'_> {
        Router { prefills: self.prefills.pools(), decodes: self.decodes.pools() }
    }

    /// That of the soundest way to serve a route. `None` if there is none, or every pair is out.
    pub(super) fn least_penalty(&self, route: &Route, need: Need, now: Instant) -> Option<usize> {
        let Self { prefills, decodes, pairs, .. } = self;
        let penalties = Penalties { prefills, decodes, pairs, avoid: &[], need, now };
        route.groups.iter().filter_map(|group| penalties.least(group)).min()
    }

    /// The same for a demand, with the pairs whose checks it could wait for.
    fn best_prospect(&self, demand: &Demand, now: Instant) -> Option<usize> {
        let need = Need { may_wait: Some(now), ..Need::of(demand) };
        self.least_penalty(&self.router().route(demand), need, now)
    }

    /// Whether ranks exist that could take a demand, however busy they are.
    pub fn can_serve(&self, demand: &Demand, now: Instant) -> bool {
        match &demand.pin {
            Some(pin) => self.has_pinned(pin),
            None => self.best_prospect(demand, now).is_some(),
        }
    }

    /// For a demand that cannot be served, whether a pair would take it with a shorter prompt.
    pub fn lacks_only_length(&self, demand: &Demand, now: Instant) -> bool {
        let route = self.router().route(demand);
        demand.pin.is_none() && self.least_penalty(&route, Need::ANY, now).is_some()
    }

    /// Whether ranks that are not hung could take a demand.
    pub fn has_working_ranks(&self, demand: &Demand, now: Instant) -> bool {
        self.best_prospect(demand, now).is_some_and(|x| x < HUNG_PENALTY)
    }

    /// Whether any two ranks can pair, and have passed a check if they need one.
    pub fn has_working_pair(&self, now: Instant) -> bool {
        self.least_penalty(&self.router().every_pair(), Need::ANY, now).is_some()
    }

    /// It must come before the first member.
    pub fn restore(&mut self, saved: SavedPairs) {
        self.pairs.restore(saved);
    }

    /// What the next run of the proxy should know.
    pub fn saved(&self) -> SavedPairs {
        self.pairs.saved()
    }

    /// It changes when `saved` does in a way that matters at once.
    pub fn saved_revision(&self) -> u64 {
        self.pairs.revision()
    }

    /// Whether every engine has restarted since what was restored was saved.
    pub fn restored_another_fleet(&self, now: Instant) -> bool {
        self.pairs.memory_is_of_another_fleet(now)
    }

    pub fn waiting(&self) -> usize {
        self.queues.len()
    }

    /// When a request last left the queue in which this one waits.
    pub fn queue_moved(&self, ticket: Ticket) -> Option<Instant> {
        self.queues.holding(ticket)?.moved
    }

    /// Whether an instance has had work since its last report, which is therefore out of date.
    pub fn has_unreported_work(&self, id: InstanceId) -> bool {
        self.decodes.of_instance(id).any(|rank| rank.meter.has_unreported_work())
            || self.prefills.of_instance(id).any(|rank| rank.meter.has_unreported_work())
    }

    /// Whether an instance has legs that only its own `/metrics` can show to have started, or to
    /// be advancing.
    pub fn wants_report(&self, id: InstanceId, now: Instant) -> bool {
        self.decodes.of_instance(id).any(|rank| {
            rank.pulse.wants_report() || rank.load.wants_report(self.options.decode, now)
        }) || self.prefills.of_instance(id).any(|rank| rank.pulse.wants_report())
    }

    pub fn loads(&self, instance: &Instance, now: Instant) -> Vec<RankLoad> {
        match instance.registration.role {
            Role::Prefill => self.prefills.loads(instance.id, now),
            Role::Decode => self.decodes.loads(instance.id, now),
        }
    }
}
