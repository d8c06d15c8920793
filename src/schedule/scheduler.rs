//! Passes each event to the owners that it concerns, and places demands at once or from the queue.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::{Duration, Instant};

use super::demand::{Assignment, Demand, Placement, Submitted};
use super::load::{Booking, Ledger, PromptWork};
use super::options::Options;
use super::pools::Pools;
use super::queue::{Queues, Waiter};
use super::route::{PoolSet, Router};
use super::select::{
    Ask, Choice, Filter, Prefix, View, Wait, is_open, may_lend_decode, select, select_pinned,
};
use super::sizes::Sizes;
use super::targets::Targets;
use crate::attempt::{Attempt, LegStage, Origin, Progress, Ticket};
use crate::cache::{FEWEST_BLOCKS, HotPrefixes, SeenPrefixes};
use crate::fleet::{EngineReport, InstanceId, Member};
use crate::fleet::{RankId, RankRef};
use crate::health::SavedPairs;
use crate::health::{
    Awaited, Check, Evidence, Finding, FleetHealth, HUNG_PENALTY, Loss, Need, PairId, PairNews,
    Verdict,
};
use crate::openai::Prompt;
use std::ops::Range;

/// The weight of the latest prompt in the share that continue an earlier one.
const RETURNS_WEIGHT: f64 = 1.0 / 64.0;

#[derive(Debug)]
pub enum Event<'a> {
    Request(Ticket, Progress),
    /// A member is new, or has changed. One that replaces another follows that one's removal.
    MemberChanged(&'a Member),
    MemberRemoved(InstanceId),
    /// The engine wrote `report` at some time in `read`.
    Report {
        instance: InstanceId,
        report: &'a EngineReport,
        read: Range<Instant>,
    },
    /// A leg failed through the fault of this rank.
    RankFailed(&'a RankRef),
    /// A transfer failed in a way that either rank could have caused.
    PairFailed {
        prefill: &'a RankRef,
        decode: &'a RankRef,
    },
    Checked(&'a Check, Verdict),
    /// An operator's own check has ended.
    Verified {
        prefill: &'a RankRef,
        decode: &'a RankRef,
        verdict: Verdict,
    },
    /// Time to look for ranks that have hung. It should come a few times a second.
    Tick,
    /// The engines were told to empty their prefix caches.
    PrefixesReset,
    /// Another replica has found that this decode may hold wrong KV.
    CacheSpoiled(InstanceId),
    /// What another replica has found of a pair.
    Pair(PairId, PairNews),
    /// How many replicas are heard, and whether some other may be placing requests unheard.
    Replicas {
        heard: usize,
        is_cut_off: bool,
    },
    /// The strictest of anybody's targets have changed.
    Targets(Targets),
    /// What the last run of the proxy saved. It must come before the first member.
    Restored(SavedPairs),
}

/// What has happened here that another replica should know of.
#[derive(Debug)]
pub enum Change {
    Booked(Ticket, [Option<RankRef>; 2], Box<Booking>),
    /// The last of a ticket is `Cancelled`.
    Stepped(Ticket, Progress),
    Member(Box<Member>),
    MemberRemoved(InstanceId),
    CacheSpoiled(RankRef),
    PrefixesReset,
    Pair(PairId, PairNews),
    Tick,
}

/// A choice, with what led to it.
struct Selection {
    prefix: Prefix,
    choice: Result<Choice, Wait>,
    explanation: String,
}

/// Demands go in by `submit`, other replicas' by `book_for_replica`, and all else by `apply`. Queued
/// demands come out of `poll_placements`. Each ticket must at last be `Cancelled`, or `Ended` for
/// each of its roles.
#[derive(Debug)]
pub struct Scheduler {
    options: Options,
    rng: fastrand::Rng,
    health: FleetHealth,
    ledger: Ledger,
    router: Router,
    queues: Queues,
    hot: HotPrefixes,
    seen: SeenPrefixes,
    sizes: Sizes,
    tickets: u64,
    /// `None` unless someone takes them.
    changes: Option<Vec<Change>>,
    replicas_heard: usize,
    is_cut_off: bool,
    /// The prefills that other replicas have started since this one's queue last moved.
    passed_over: usize,
    /// Of recent prompts, the share that continued an earlier one.
    returning_share: f64,
}

impl Scheduler {
    pub fn new(options: Options, seed: u64) -> Self {
        Self {
            options,
            rng: fastrand::Rng::with_seed(seed),
            health: FleetHealth::new(options.checks, options.defer_timeout, !seed),
            ledger: Ledger::new(options),
            router: Router::default(),
            queues: Queues::default(),
            hot: HotPrefixes::default(),
            seen: SeenPrefixes::default(),
            sizes: Sizes::default(),
            tickets: 0,
            changes: None,
            replicas_heard: 0,
            is_cut_off: false,
            passed_over: 0,
            returning_share: 0.5,
        }
    }

    pub fn options(&self) -> &Options {
        &self.options
    }

    pub fn health(&self) -> &FleetHealth {
        &self.health
    }

    pub fn ledger(&self) -> &Ledger {
        &self.ledger
    }

    pub fn router(&self) -> &Router {
        &self.router
    }

    pub fn queues(&self) -> &Queues {
        &self.queues
    }

    /// Changes are kept from the first call on, so it must then follow every other.
    pub fn take_changes(&mut self) -> Vec<Change> {
        self.changes.replace(Vec::new()).unwrap_or_default()
    }

    fn note(&mut self, change: impl FnOnce() -> Change) {
        if let Some(changes) = &mut self.changes {
            changes.push(change());
        }
    }

    pub fn apply(&mut self, event: Event, now: Instant) {
        match event {
            Event::Request(ticket, progress) => self.advance(ticket, progress, now),
            Event::MemberChanged(member) => {
                self.ledger.sync_member(member);
                self.health.sync_member(member, now);
                self.reroute();
                self.note(|| Change::Member(member.clone().into()));
            }
            Event::MemberRemoved(id) => {
                self.ledger.remove_member(id);
                self.health.remove_member(id);
                self.reroute();
                self.note(|| Change::MemberRemoved(id));
            }
            Event::Report { instance, report, read } => {
                self.ledger.observe(instance, report, read.end);
                self.health.observe(instance, report, read);
            }
            Event::RankFailed(rank) => self.health.record_failure(rank, None, now),
            Event::PairFailed { prefill, decode } => {
                self.health.record_pair_failure(prefill, decode, now)
            }
            Event::Checked(check, verdict) => {
                if let Some((ranks, verdict)) = self.health.end_check(check, verdict, now) {
                    self.record_verdict(ranks, verdict, now);
                }
            }
            Event::Verified { prefill, decode, verdict } => {
                self.record_verdict([prefill, decode], verdict, now)
            }
            Event::Tick => {
                self.ledger.discount_overdue_singles(now);
                self.health.tick(self.ledger.attempts(), &self.ledger, now);
                if let Some(changes) = &mut self.changes {
                    let news = self.health.pairs_mut().take_news(now).into_iter();
                    changes.extend(
                        news.map(|(id, news)| Change::Pair(id, news)).chain([Change::Tick]),
                    );
                }
            }
            Event::PrefixesReset => {
                self.ledger.clear_caches(None);
                (self.hot, self.seen) = Default::default();
                self.note(|| Change::PrefixesReset);
            }
            Event::CacheSpoiled(instance) => self.ledger.clear_caches(Some(instance)),
            Event::Pair(id, news) => drop(self.health.pairs_mut().receive(id, news, now)),
            Event::Replicas { heard, is_cut_off } => {
                (self.replicas_heard, self.is_cut_off) = (heard, is_cut_off)
            }
            Event::Targets(targets) => self.options.targets = targets,
            Event::Restored(saved) => self.health.pairs_mut().restore(saved),
        }
    }

    fn reroute(&mut self) {
        let (prefills, decodes) = (self.ledger.prefills().all(), self.ledger.decodes().all());
        self.router = Router { prefills: Pools::of(prefills), decodes: Pools::of(decodes) };
        self.queues.reroute(|demand| self.router.route(demand));
    }

    fn advance(&mut self, ticket: Ticket, progress: Progress, now: Instant) {
        if progress == Progress::Cancelled {
            self.queues.remove(ticket);
        }
        let Some(step) = self.ledger.advance(ticket, progress, self.queues.len() > 0, now) else {
            return;
        };
        self.health.follow(&step, progress, now);
        let spoiled = step[1].decode.filter(|_| progress == Progress::CacheSpoiled);
        match spoiled.and_then(|id| self.ledger.rank(id)).cloned() {
            Some(rank) => self.note(|| Change::CacheSpoiled(rank)),
            None => self.note(|| Change::Stepped(ticket, progress)),
        }
        if step[1].is_over() && progress != Progress::Cancelled {
            self.note(|| Change::Stepped(ticket, Progress::Cancelled));
        }
    }

    fn record_verdict(&mut self, ranks: [&RankRef; 2], verdict: Verdict, now: Instant) {
        let [prefill, decode] = ranks;
        let cache = self.cache_of(decode);
        self.health.pairs_mut().record_verdict(ranks, verdict, now);
        if cache != self.cache_of(decode) {
            // Its next legs will find none of what it holds.
            self.ledger.clear_caches(Some(decode.instance.id));
        }
        let Verdict { finding, tokens, fills_context, .. } = verdict;
        let passed = PairNews::Passed { tokens, fills_context, age: Default::default() };
        match finding {
            Finding::Sound => self.note(|| Change::Pair(PairId::of(prefill, decode), passed)),
            Finding::WrongText => self.note(|| Change::CacheSpoiled(decode.clone())),
            _ => {}
        }
    }

    fn cache_of(&self, decode: &RankRef) -> Option<u64> {
        self.health.pairs().lives().get(decode.instance.key)?.fresh_cache
    }

    fn view<'a>(&'a self, route: &'a PoolSet, now: Instant) -> View<'a> {
        View {
            ledger: &self.ledger,
            health: &self.health,
            router: &self.router,
            route,
            hot: &self.hot,
            options: &self.options,
            reserved: self.queues.reserved_from(route),
            least_window: self.sizes.window(self.options.params.varied),
            is_passed_over: false,
            follows_hash: self.is_cut_off
                && self.returning_share >= self.options.params.returns_to_agree,
            has_late: self.queues.has_late(route),
            has_bulk: self.queues.has_bulk(route),
            claims: Vec::new(),
            now,
        }
    }

    /// A burst is queued before any reply has told how the model counts, so each look counts anew.
    fn recounted(&self, Waiter { demand, history, .. }: &Waiter) -> Prompt {
        let mut prompt = demand.prompt.clone();
        prompt.rescale(
            history.token_scale.unwrap_or_else(|| self.ledger.token_scales().get(&demand.model)),
        );
        prompt
    }

    fn select(&self, view: &View, demand: &Demand, waiter: &Waiter, seed: u64) -> Selection {
        let mut explanation = tracing::enabled!(tracing::Level::DEBUG).then(String::new);
        // Nobody may pass one that is owed a turn, so it must not wait for more room than they would.
        let is_late = waiter.late_at.is_some_and(|then| then <= view.now)
            && !self.queues.is_owed(view.route, waiter.ticket);
        let ask = Ask { is_late, demand, history: &waiter.history, since: waiter.since, seed };
        let (prefix, choice) = select(view, &ask, explanation.as_mut());
        Selection { prefix, choice, explanation: explanation.unwrap_or_default() }
    }

    /// Places a demand if nothing is ahead of it and ranks are free, and otherwise queues it.
    pub fn submit(&mut self, demand: &Demand, now: Instant) -> Submitted {
        let params = self.options.params;
        let history =
            self.ledger.conversations().find(&demand.prompt, demand.head, demand.conversation);
        let may_ask = demand.head.is_none() && demand.prompt.length <= params.most_read_again;
        if let Some(proof) = history.proof(&demand.prompt).filter(|_| may_ask) {
            return Submitted::NeedsHead(proof.length);
        }
        self.tickets += 1;
        let ticket = Ticket(self.tickets);
        let mut waiter = Waiter {
            ticket,
            demand: demand.clone(),
            history,
            since: now,
            tokens: 0,
            late_at: None,
            wait: None,
        };
        waiter.demand.prompt = self.recounted(&waiter);
        if let Some(pin) = &demand.pin {
            let choice =
                select_pinned(&self.ledger, &self.health, pin, &waiter.demand.prompt, &params, now);
            let selection = Selection {
                prefix: Prefix::default(),
                choice: choice.ok_or(Wait::Pair),
                explanation: String::new(),
            };
            return self
                .place(waiter, selection, now)
                .map_or(Submitted::PinGone, Submitted::Placed);
        }
        let (route, seed) = (self.router.route(demand), self.rng.u64(..));
        let selection = self.select(&self.view(&route, now), &waiter.demand, &waiter, seed);
        waiter.tokens = waiter.demand.prompt.uncached(selection.prefix.longest);
        // An appended turn takes nothing from those that wait for a prefill.
        let is_appended = selection.choice.is_ok_and(|x| x.append.is_some());
        let goes = selection.choice.is_ok()
            && (self.queues.is_first(&route, demand)
                || is_appended && self.queues.next_for_decode() != Some(&route));
        if !(goes && is_appended || route.prefills.is_empty()) {
            let matched =
                &demand.prompt.blocks[..selection.prefix.longest.min(demand.prompt.blocks.len())];
            self.hot.record(matched, params.hot_requests, self.ledger.prefills().all().len());
            self.sizes.record(waiter.tokens);
        }
        if goes {
            self.queues.count_overtaking(&route, &waiter, [false; 2], &params);
            return self
                .place(waiter, selection, now)
                .map_or(Submitted::PinGone, Submitted::Placed);
        }
        let is_full = self.queues.len() >= self.options.max_queued && !demand.retry;
        let refused = is_full.then(|| self.queues.make_room(&waiter));
        if refused == Some(None) {
            return Submitted::QueueFull;
        }
        waiter.late_at = self.late_at(&route, &waiter);
        self.queues.push(route.into(), waiter, self.ledger.work_clock(), &params);
        refused
            .flatten()
            .map_or(Submitted::Queued(ticket), |x| Submitted::QueuedInPlaceOf(ticket, x))
    }

    fn late_at(
        &self,
        route: &PoolSet,
        Waiter { demand, tokens, since, .. }: &Waiter,
    ) -> Option<Instant> {
        // A replica that is cut off sees too little of the load to choose whom to give up.
        let target = demand.targets.ttft.filter(|_| !demand.retry && !self.is_cut_off)?;
        let position = self.router.prefills.all()[*route.prefills.first()?].ranks.first()?;
        let work = PromptWork { tokens: demand.prompt.tokens, uncached: *tokens };
        let slack = target.as_secs_f64()
            - self.ledger.prefills().all()[*position].load.latency().seconds(work);
        since.checked_add(
            Duration::try_from_secs_f64(self.options.params.wait_of_slack * slack.max(0.0)).ok()?,
        )
    }

    /// Places every queued demand that can go now. A rank opens as its work advances, which no
    /// event announces. So call this after each event, and every few milliseconds while any waits.
    pub fn poll_placements(&mut self, now: Instant) -> Vec<Placement> {
        self.queues.mark_late(now);
        let mut routes: Vec<_> =
            self.queues.all().map(|x| x.0.clone()).filter(|x| x.exists()).collect();
        // Queues may share ranks, so they take turns, from a random start.
        self.rng.shuffle(&mut routes);
        let mut taken = routes.len();
        let mut turns: BTreeSet<_> =
            routes.into_iter().enumerate().map(|(n, x)| (self.queues.turn_of(&x), n, x)).collect();
        let mut placements = Vec::new();
        while let Some((_, _, route)) = turns.pop_first() {
            if let Some(placement) = self.place_next(&route, now) {
                placements.push(placement);
                taken += 1;
                turns.insert((self.queues.turn_of(&route), taken, route));
            }
        }
        placements
    }

    /// Places the first request of a queue that can go.
    fn place_next(&mut self, route: &Arc<PoolSet>, now: Instant) -> Option<Placement> {
        let (params, seed) = (self.options.params, self.rng.u64(..));
        let prefills = self.ledger.prefills();
        let positions =
            route.prefills.iter().flat_map(|pool| &self.router.prefills.all()[*pool].ranks);
        let mut view = self.view(route, now);
        let surplus = self.queues.surplus_per_rank(route, positions.clone().count(), &params);
        view.least_window = view.least_window.max(surplus);
        view.is_passed_over =
            self.passed_over / self.replicas_heard.max(1) >= params.passed_over_after;
        let is_open_now = |view: &View, rank| is_open(view, rank, rank.remaining(&params, now));
        let is_closed = self.options.is_cache_aware()
            && !route.prefills.is_empty()
            && !positions.map(|x| &prefills.all()[*x]).any(|rank| is_open_now(&view, rank));
        if is_closed && !may_lend_decode(&view) {
            return None;
        }
        // A loan depends on little but the size of a prompt, so a short look will do.
        let look_ahead = if is_closed { params.look_ahead.isqrt() } else { params.look_ahead };
        let lacked_decode = self.queues.next_for_decode().is_some();
        let (mut waits, mut found) = (Vec::new(), None);
        // Prompts of this length have no pair. Shorter ones may.
        let mut unpaired = u64::MAX;
        for waiter in self.queues.in_turn(route).take(look_ahead) {
            if let Some((Wait::Prefill(Some(id)), then, tokens)) = waiter.wait
                && !is_closed
                && now < then + params.rethink_after
                && prefills.get(id).is_some_and(|rank| !is_open_now(&view, rank))
            {
                view.claims.push((id, tokens));
                continue;
            }
            let demand = Demand { prompt: self.recounted(waiter), ..waiter.demand.clone() };
            if demand.prompt.tokens >= unpaired {
                continue;
            }
            let selection = self.select(&view, &demand, waiter, seed);
            let Err(wait) = selection.choice else {
                found = Some((waiter.ticket, demand, selection));
                break;
            };
            let tokens = demand.prompt.uncached(selection.prefix.longest);
            waits.push((waiter.ticket, (wait, now, tokens)));
            match wait {
                Wait::Prefill(rank) => view.claims.extend(rank.map(|id| (id, tokens))),
                Wait::Pair if demand.retry => {}
                Wait::Pair => unpaired = demand.prompt.tokens,
                // Small requests would starve a large one of KV, so nobody passes it.
                Wait::Decode => break,
            }
        }
        self.queues.set_lacks_decode(route, waits.last().is_some_and(|(_, x)| x.0 == Wait::Decode));
        waits.into_iter().for_each(|(ticket, wait)| _ = self.queues.record_wait(ticket, wait));
        let (ticket, demand, selection) = found?;
        self.passed_over = 0;
        let waiter = self.queues.take(route, ticket, &params, now)?;
        let placement = self.place(Waiter { demand, ..waiter }, selection, now)?;
        Some(Placement { awaited_decode: lacked_decode, ..placement })
    }

    fn place(&mut self, waiter: Waiter, selection: Selection, now: Instant) -> Option<Placement> {
        let Waiter { ticket, demand, history, since, wait, .. } = waiter;
        let Selection { prefix, choice, mut explanation } = selection;
        let Choice { ranks, reason, append, patience } = choice.ok()?;
        if !explanation.is_empty() {
            let cause = match wait {
                _ if since == now => "nothing".into(),
                Some((Wait::Prefill(Some(id)), ..)) => {
                    self.ledger.rank(id).map(RankRef::to_string).unwrap_or_default()
                }
                Some((Wait::Decode, ..)) => "room on a decode".into(),
                Some((Wait::Pair, ..)) => "a pair that may take it".into(),
                _ => "its turn, or an open prefill".into(),
            };
            explanation.insert_str(0, &format!("waited {:.0?} for {cause}", now - since));
        }
        let [prefill, decode] = ranks.map(|id| self.ledger.rank(id?).cloned());
        let decode_cache = decode.as_ref().and_then(|decode| self.cache_of(decode));
        let pair = prefill.as_ref().zip(decode.as_ref()).filter(|_| demand.pin.is_none());
        let longest_prompt =
            pair.map_or(u64::MAX, |x| self.health.pairs().longest_prompt(PairId::of(x.0, x.1)));
        let prompt = &demand.prompt;
        let booking = Booking {
            prompt: prompt.clone(),
            output_tokens: demand.output_tokens,
            hot: prefix.hot,
            history,
            conversation: demand.conversation,
            append,
            is_new_work: !demand.is_check() && !demand.retry,
            model: demand.model.clone(),
            shows_first_token: demand.shows_first_token,
        };
        self.note(|| {
            Change::Booked(ticket, [prefill.clone(), decode.clone()], booking.clone().into())
        });
        self.ledger.record_reason(reason, ranks);
        let origin = if demand.pin.is_some() { Origin::Pinned } else { Origin::Own };
        let uncached = self.book(Attempt::new(ticket, origin, ranks, prompt.tokens, now), booking);
        let uncached = uncached.or(append.map(|append| append.work.uncached));
        let expected_hit_tokens = uncached.map_or(0, |x| prompt.tokens.saturating_sub(x));
        if prompt.blocks.len() >= FEWEST_BLOCKS {
            self.returning_share +=
                RETURNS_WEIGHT * (f64::from(history.last_turn().is_some()) - self.returning_share);
        }
        // A retry would find its own first attempt.
        let seen = if demand.retry { 0 } else { self.seen.record(&prompt.blocks) };
        Some(Placement {
            ticket,
            assignment: match (prefill, decode) {
                (Some(prefill), Some(decode)) => Assignment::Pair { prefill, decode },
                (prefill, decode) => Assignment::Single { rank: prefill.or(decode)? },
            },
            reason,
            awaited_decode: false,
            prompt_tokens: prompt.tokens,
            expected_hit_tokens,
            reusable_tokens: prompt
                .tokens_in(seen.max(history.shared).max(prefix.longest))
                .max(expected_hit_tokens),
            patience,
            longest_prompt,
            decode_cache,
            explanation,
        })
    }

    fn book(&mut self, attempt: Attempt, booking: Booking) -> Option<u64> {
        if booking.is_new_work {
            let ranks = [attempt.prefill, attempt.decode].map(|id| self.ledger.rank(id?));
            self.health.pairs_mut().record_use(ranks, attempt.tokens, attempt.placed);
        }
        self.health.start(&attempt);
        self.ledger.book(attempt, booking)
    }

    /// Counts another replica's request as load. Its steps are events of the ticket, like any other's.
    pub fn book_for_replica(
        &mut self,
        ranks: [Option<RankId>; 2],
        mut booking: Booking,
        now: Instant,
    ) -> Ticket {
        let history = self.ledger.conversations().find(&booking.prompt, None, booking.conversation);
        booking.history = history.as_told(booking.history);
        let passes = usize::from(ranks[0].is_some());
        self.passed_over = if self.queues.len() > 0 { self.passed_over + passes } else { 0 };
        self.tickets += 1;
        let ticket = Ticket(self.tickets);
        self.book(
            Attempt::new(ticket, Origin::Replica, ranks, booking.prompt.tokens, now),
            booking,
        );
        ticket
    }

    /// That of the soundest way to serve a route. `None` if there is none.
    pub fn least_penalty(&self, route: &PoolSet, need: Need) -> Option<usize> {
        Filter::new(&self.ledger, &self.health, &self.router, route, need).least()
    }

    /// The same for a demand, with the pairs whose checks it could wait for.
    fn best_prospect(&self, demand: &Demand, now: Instant) -> Option<usize> {
        self.least_penalty(&self.router.route(demand), Need { may_wait: true, ..demand.need(now) })
    }

    /// Whether ranks exist that could take a demand, however busy they are.
    pub fn can_serve(&self, demand: &Demand, now: Instant) -> bool {
        match &demand.pin {
            Some(pin) => select_pinned(
                &self.ledger,
                &self.health,
                pin,
                &demand.prompt,
                &self.options.params,
                now,
            )
            .is_some(),
            None => self.best_prospect(demand, now).is_some(),
        }
    }

    /// For a demand that cannot be served, whether a pair would take it with a shorter prompt.
    pub fn lacks_only_length(&self, demand: &Demand, now: Instant) -> bool {
        demand.pin.is_none()
            && self.least_penalty(&self.router.route(demand), Need::any(now)).is_some()
    }

    /// Whether ranks that are not hung could take a demand.
    pub fn has_working_ranks(&self, demand: &Demand, now: Instant) -> bool {
        self.best_prospect(demand, now).is_some_and(|penalty| penalty < HUNG_PENALTY)
    }

    /// Whether any two ranks can pair, and have passed a check if they need one.
    pub fn has_working_pair(&self, now: Instant) -> bool {
        self.least_penalty(&self.router.pairs(None, None), Need::any(now)).is_some()
    }

    /// `Some` if an instance's `/metrics` are wanted, with the longest time between two reports at
    /// which no guarantee is lost.
    pub fn wants_report(&self, id: InstanceId, now: Instant) -> Option<Duration> {
        let is_timed = self
            .ledger
            .token_times(id)
            .is_some_and(|x| x.wants_report(self.options.targets.are_set()));
        self.health.wants_report(id, now).or(is_timed.then_some(Duration::MAX))
    }

    /// What a decode's reports say of the leg that it was handed.
    pub fn evidence(&self, ticket: Ticket) -> Evidence {
        self.ledger.attempt(ticket).map(|attempt| self.health.evidence(attempt)).unwrap_or_default()
    }

    /// What an attempt that has no output yet is waiting for in vain.
    pub fn loss(&self, ticket: Ticket, now: Instant) -> Option<Loss> {
        self.health.loss(self.ledger.attempt(ticket)?, &self.ledger, now)
    }

    /// Whether any attempt of this replica has a `loss`.
    pub fn has_losses(&self, now: Instant) -> bool {
        let waits = |stage| !matches!(stage, LegStage::Running | LegStage::Unread | LegStage::Over);
        let is_waiting = |x: &&Attempt| {
            x.origin != Origin::Replica && (waits(x.prefill_stage) || waits(x.decode_stage))
        };
        self.health.may_have_losses()
            && self.ledger.attempts().filter(is_waiting).any(|x| self.loss(x.ticket, now).is_some())
    }

    /// The next check that is due. It must be answered by an `Event::Checked`.
    pub fn take_check(&mut self, now: Instant) -> Option<Check> {
        // The two longest prompts of each queue, if no working pair may be given them.
        let awaited = self.queues.all().filter(|(route, _)| route.is_for_pairs()).filter_map(
            |(route, waiters)| {
                let mut needs: Vec<_> = waiters
                    .map(|x| Need { tokens: self.recounted(x).tokens, ..x.demand.need(now) })
                    .collect();
                needs.sort_unstable_by_key(|need| std::cmp::Reverse(need.tokens));
                let lacks_pair = |need: &Need| {
                    self.health.pairs().tells_apart(need)
                        && self.least_penalty(route, *need).is_none_or(|x| x >= HUNG_PENALTY)
                };
                let lengths: Vec<_> =
                    needs.into_iter().take(2).filter(lacks_pair).map(|x| x.tokens).collect();
                let filter =
                    lengths.first().map(|_| self.view(route, now).filter(Need::any(now)))?;
                let prefills = filter.prefills().into_iter().map(|x| x.rank.at.instance.key);
                Some(Awaited {
                    lengths,
                    engines: prefills
                        .chain(filter.decodes().iter().map(|x| x.rank.at.instance.key))
                        .collect(),
                })
            },
        );
        let awaited: Vec<_> = awaited.collect();
        self.health.take_check(&awaited, now)
    }
}
