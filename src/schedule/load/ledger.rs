//! Every request in flight, this replica's and the others', and what each holds of its ranks.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use super::appends::AppendCosts;
use super::booking::{Append, Booking};
use super::decode::{DecodeLoad, DecodeShare};
use super::prefill::{PrefillLoad, PrefillShare};
use super::ranks::Ranks;
use super::throughput::Throughput;
use super::token_scales::TokenScales;
use super::token_times::TokenTimes;
use crate::attempt::{Attempt, LegStage, Origin, Progress, Ticket};
use crate::cache::{Conversations, Homes};
use crate::fleet::{EngineReport, Instance, InstanceId, Member, RankId, RankRef};
use crate::health::Backlogs;
use crate::moriio::Role;
use crate::schedule::options::Options;
use crate::schedule::reason::Reason;

#[derive(Debug)]
struct LedgerEntry {
    attempt: Attempt,
    booking: Booking,
    prefill: PrefillShare,
    decode: DecodeShare,
}

/// Whether it is known to show nothing until its end.
fn is_silent(attempt: &Attempt, booking: &Booking) -> bool {
    attempt.origin != Origin::Replica && !booking.shows_first_token
}

#[derive(Debug, Default)]
pub struct Ledger {
    options: Options,
    prefills: Ranks<PrefillLoad>,
    decodes: Ranks<DecodeLoad>,
    /// One for each decode instance.
    append_costs: BTreeMap<InstanceId, AppendCosts>,
    /// One for each instance.
    token_times: BTreeMap<InstanceId, TokenTimes>,
    entries: BTreeMap<Ticket, LedgerEntry>,
    homes: Homes,
    conversations: Conversations,
    token_scales: TokenScales,
    /// Counts the requests booked, which is not in the order of their tickets.
    placements: u64,
    /// Tokens sent to the average prefill rank so far.
    work_clock: f64,
}

impl Ledger {
    pub fn new(options: Options) -> Self {
        Self { options, ..Self::default() }
    }

    pub fn prefills(&self) -> &Ranks<PrefillLoad> {
        &self.prefills
    }

    pub fn decodes(&self) -> &Ranks<DecodeLoad> {
        &self.decodes
    }

    pub fn append_costs(&self, decode: InstanceId) -> Option<&AppendCosts> {
        self.append_costs.get(&decode)
    }

    pub fn token_times(&self, instance: InstanceId) -> Option<&TokenTimes> {
        self.token_times.get(&instance)
    }

    pub fn homes(&self) -> &Homes {
        &self.homes
    }

    pub fn conversations(&self) -> &Conversations {
        &self.conversations
    }

    pub fn token_scales(&self) -> &TokenScales {
        &self.token_scales
    }

    pub fn work_clock(&self) -> f64 {
        self.work_clock
    }

    pub fn rank(&self, id: RankId) -> Option<&RankRef> {
        self.prefills.get(id).map(|rank| &rank.at).or_else(|| Some(&self.decodes.get(id)?.at))
    }

    pub fn attempt(&self, ticket: Ticket) -> Option<&Attempt> {
        Some(&self.entries.get(&ticket)?.attempt)
    }

    pub fn attempts(&self) -> impl Iterator<Item = &Attempt> {
        self.entries.values().map(|entry| &entry.attempt)
    }

    pub fn sync_member(&mut self, member: &Member) {
        let Instance { id, ranks, registration, .. } = &*member.instance;
        let is_fresh = match registration.role {
            Role::Prefill => self.prefills.sync_member(member, PrefillLoad::restart),
            Role::Decode => self.decodes.sync_member(member, DecodeLoad::restart),
        };
        if is_fresh {
            self.token_times.entry(*id).or_default().restart(*ranks);
            self.append_costs
                .extend((registration.role == Role::Decode).then(|| (*id, AppendCosts::default())));
        }
    }

    pub fn remove_member(&mut self, id: InstanceId) {
        self.prefills.remove_member(id);
        self.decodes.remove_member(id);
        self.append_costs.remove(&id);
        self.token_times.remove(&id);
    }

    pub fn observe(&mut self, id: InstanceId, report: &EngineReport, now: Instant) {
        let figures = |rank: RankId| report.ranks.get(&rank.rank).copied().unwrap_or_default();
        for rank in self.decodes.each_mut(Some(id)) {
            rank.load.observe(figures(rank.id), &self.options.params, now);
        }
        self.prefills
            .each_mut(Some(id))
            .iter_mut()
            .for_each(|x| x.load.observe(figures(x.id), now));
        let generated =
            report.ranks.values().filter_map(|x| x.generation_tokens).reduce(u64::saturating_add);
        if let Some((times, generated)) = self.token_times.get_mut(&id).zip(generated) {
            times.observe(generated, now);
            if times.take_stale_loan(now) {
                self.append_costs.get_mut(&id).into_iter().for_each(AppendCosts::forget_latency);
            }
        }
    }

    /// `None` is every instance.
    pub fn clear_caches(&mut self, instance: Option<InstanceId>) {
        self.prefills.each_mut(instance).iter_mut().for_each(|rank| rank.load.clear_cache());
        self.decodes.each_mut(instance).iter_mut().for_each(|rank| rank.load.clear_cache());
    }

    /// Notes why a request of this replica's got these ranks.
    pub fn record_reason(&mut self, reason: Reason, [prefill, decode]: [Option<RankId>; 2]) {
        let Some(decode) = decode.and_then(|id| self.decodes.get_mut(id)) else { return };
        if reason == Reason::WrongGuess {
            decode.load.skip_turn();
        }
        let prefill =
            prefill.and_then(|id| self.prefills.get(id)).map(|x| x.latency_on(&decode.at));
        if let Some(costs) = self.append_costs.get_mut(&decode.id.instance) {
            costs.record_reason(reason, prefill, &self.options.params);
        }
    }

    /// Returns the tokens that its prefill is expected to compute, if it has one.
    pub fn book(&mut self, attempt: Attempt, mut booking: Booking) -> Option<u64> {
        let params = &self.options.params;
        self.placements += 1;
        let decode = attempt.decode.and_then(|id| self.decodes.get_mut(id)).map(|rank| {
            rank.last_used = self.placements;
            let costs = self.append_costs.entry(rank.id.instance).or_default();
            rank.start(&attempt, &mut booking, costs, params)
        });
        let is_idle =
            |id: RankId| self.prefills.of_instance(id.instance).iter().all(|x| x.all.tokens == 0);
        let is_alone = attempt.prefill.is_some_and(is_idle);
        let prefill = attempt.prefill.and_then(|id| self.prefills.get_mut(id)).map(|rank| {
            rank.last_used = self.placements;
            rank.start(
                &attempt,
                &booking,
                self.options.is_cache_aware().then_some(&self.homes),
                is_alone,
                params,
            )
        });
        if let Some((rank, stage)) = attempt.generator()
            && let Some(times) = self.token_times.get_mut(&rank.instance)
        {
            times.follow([LegStage::Over, stage], is_silent(&attempt, &booking), attempt.placed);
            if let Some(Append { compute, rest: Some(rest), .. }) = booking.append {
                times.lend(compute, rest, attempt.placed);
            }
        }
        let uncached = prefill.as_ref().map(PrefillShare::uncached);
        self.work_clock += uncached.map_or(0.0, |x| x as f64 / self.prefills.all().len() as f64);
        let (prefill, decode) = (prefill.unwrap_or_default(), decode.unwrap_or_default());
        self.entries.insert(attempt.ticket, LedgerEntry { attempt, booking, prefill, decode });
        uncached
    }

    /// Returns the attempt before the step and after it. A rank that has left has nothing to give
    /// back. `held_back` says that the proxy has requests waiting.
    pub fn advance(
        &mut self,
        ticket: Ticket,
        progress: Progress,
        held_back: bool,
        now: Instant,
    ) -> Option<[Attempt; 2]> {
        let params = &self.options.params;
        let LedgerEntry { attempt, booking, prefill, decode } = self.entries.get_mut(&ticket)?;
        let before = std::mem::replace(attempt, attempt.after(progress, now));
        let step = [before, *attempt];
        let held = |id: Option<RankId>, stage| id.filter(|_| stage != LegStage::Over);
        if let Some(rank) =
            held(before.prefill, before.prefill_stage).and_then(|id| self.prefills.get_mut(id))
        {
            rank.learn(prefill, progress, held_back, params, now);
            if attempt.prefill_stage != before.prefill_stage {
                rank.follow(prefill, &step, &booking.prompt, &mut self.homes);
            }
        }
        // The text of a check says nothing of how clients' prompts are tokenized.
        if let (Progress::Prefilled(usage), Origin::Own) = (progress, before.origin)
            && let Some(counted) = usage.tokens
            && booking.prompt.nominal_tokens >= params.fewest_telling_tokens
        {
            self.token_scales.record(&booking.model, &booking.prompt, counted);
        }
        if let Some(rank) =
            held(before.decode, before.decode_stage).and_then(|id| self.decodes.get_mut(id))
        {
            let conversations =
                self.options.follows_conversations().then_some(&mut self.conversations);
            rank.learn(decode, progress, booking, params);
            let costs = self.append_costs.entry(rank.id.instance).or_default();
            rank.follow(decode, &step, booking, (costs, conversations), params, now);
        }
        if let [Some((rank, was)), Some((_, is))] = step.map(|x| x.generator())
            && was != is
            && let Some(times) = self.token_times.get_mut(&rank.instance)
        {
            times.follow([was, is], is_silent(attempt, booking), now);
        }
        if let (Progress::Prefilled(_), Some(rank)) = (progress, before.prefill) {
            self.token_times.get_mut(&rank.instance).into_iter().for_each(TokenTimes::skip_token);
        }
        if attempt.is_over() {
            self.entries.remove(&ticket);
        }
        Some(step)
    }

    pub fn discount_overdue_singles(&mut self, now: Instant) {
        for entry in self.entries.values_mut().filter(|entry| entry.prefill.is_overdue(now)) {
            if let Some(rank) = entry.attempt.prefill.and_then(|id| self.prefills.get_mut(id)) {
                rank.discount(&mut entry.prefill, entry.attempt.origin);
            }
        }
    }
}

impl Backlogs for Ledger {
    fn time_for(&self, rank: RankId, tokens: u64) -> Duration {
        let unknown = Throughput::default();
        let throughput = self.prefills.get(rank).map_or(&unknown, |rank| rank.load.throughput());
        throughput.ample_time_for(tokens, &self.options.params)
    }

    fn arriving_tokens(&self, rank: RankId) -> u64 {
        self.decodes.get(rank).map_or(0, |rank| rank.load.arriving_tokens())
    }
}
