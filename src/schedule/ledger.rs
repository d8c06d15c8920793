//! What each placed request holds of its ranks, so that it gives each share back exactly once.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Instant;

use super::affinity::Affinity;
use super::decode_share::DecodeShare;
use super::fleet_view::Chosen;
use super::latency::PromptWork;
use super::pools::LARGEST_SCANNED_POOL;
use super::prefill_share::{PrefillShare, PrefillUse, SentPrompt};
use super::ranks::Load;
use super::ranks::RankKey;
use super::{Assignment, Demand, Evidence, Placement, Progress, Scheduler, Ticket};
use crate::cache::{History, Home};
use crate::moriio::Role;
use crate::openai::Prompt;

/// Every entry belongs to a request in flight, and goes when that ends.
#[derive(Debug, Default)]
pub struct Ledger {
    pub prefills: BTreeMap<Ticket, PrefillShare>,
    pub decodes: BTreeMap<Ticket, DecodeShare>,
    /// How many of the prefills' shares have each priority, with those of siblings.
    priorities: BTreeMap<i32, usize>,
    /// The `computed_by` of single requests, until it has passed.
    singles_due: BTreeSet<(Instant, Ticket)>,
}

impl Ledger {
    /// Whether a prefill has work of a worse priority.
    pub fn has_worse_than(&self, priority: i64) -> bool {
        let worst = self.priorities.last_key_value().map(|(worst, _)| *worst);
        i32::try_from(priority).is_ok_and(|priority| worst > Some(priority))
    }

    pub fn holds(&self, ticket: Ticket) -> bool {
        self.prefills.contains_key(&ticket) || self.decodes.contains_key(&ticket)
    }

    pub fn forget_priority(&mut self, priority: i32) {
        match self.priorities.get_mut(&priority) {
            Some(shares @ 2..) => *shares -= 1,
            _ => drop(self.priorities.remove(&priority)),
        }
    }
}

#[cfg(test)]
impl Ledger {
    pub fn entries(&self) -> usize {
        self.prefills.len() + self.decodes.len() + self.priorities.len() + self.singles_due.len()
    }
}

impl Scheduler {
    /// Counts a demand as load on the ranks that were just chosen for it.
    pub(super) fn place(
        &mut self,
        ticket: Ticket,
        demand: &Demand,
        history: History,
        affinity: Affinity,
        chosen: Chosen,
        now: Instant,
    ) -> Option<Placement> {
        let prefill = chosen.prefill.and_then(|key| self.prefills.get(key)).map(|x| x.at.clone());
        let decode = chosen.decode.and_then(|key| self.decodes.get(key)).map(|x| x.at.clone());
        let decode_cache = decode.as_ref().and_then(|rank| self.pairs.cache_of(&rank.instance));
        let longest_prompt = match (&prefill, &decode, &demand.pin) {
            (Some(prefill), Some(decode), None) => {
                self.pairs.longest_prompt(&prefill.instance, &decode.instance)
            }
            _ => u64::MAX,
        };
        if !demand.is_check() && !demand.retry {
            self.pairs.record_use([prefill.as_ref(), decode.as_ref()], demand.prompt.tokens, now);
        }
        let assignment = match (prefill, decode) {
            (Some(prefill), Some(decode)) => Assignment::Pair { prefill, decode },
            (prefill, decode) => Assignment::Single { rank: prefill.or(decode)? },
        };
        self.placements += 1;
        self.tell_placed(ticket, demand, history, affinity.hot, chosen, now);
        self.start_decode(ticket, demand, history, affinity, chosen, now);
        let uncached = self.start_prefill(ticket, demand, affinity, chosen, now);
        let uncached = uncached.or(chosen.append.map(|append| append.work.uncached));
        let prompt_tokens = demand.prompt.tokens;
        let expected_hit_tokens = uncached.map_or(0, |x| prompt_tokens.saturating_sub(x));
        // A retry would find its own first attempt.
        let seen = if demand.retry { 0 } else { self.seen.record(&demand.prompt.blocks) };
        let shared = seen.max(history.shared).max(affinity.matched());
        Some(Placement {
            ticket,
            assignment,
            reason: chosen.reason,
            prompt_tokens,
            expected_hit_tokens,
            reusable_tokens: demand.prompt.tokens_in(shared).max(expected_hit_tokens),
            patience: chosen.append.filter(|_| demand.shows_first_token).map(|x| x.patience()),
            longest_prompt,
            decode_cache,
        })
    }

    fn start_decode(
        &mut self,
        ticket: Ticket,
        demand: &Demand,
        history: History,
        affinity: Affinity,
        chosen: Chosen,
        now: Instant,
    ) -> Option<()> {
        let key = chosen.decode?;
        let prefill = chosen.prefill.and_then(|key| self.prefills.get(key));
        let share = self.decodes.update(key, |rank| {
            rank.last_used = self.placements;
            if let Some(prefill) = prefill {
                rank.load.appends.decline(chosen.reason, &prefill.load.latency);
            }
            DecodeShare::start(rank, demand, history, affinity, chosen, now)
        })?;
        self.ledger.decodes.insert(ticket, share);
        Some(())
    }

    /// Returns the tokens that the prefill is expected to compute, if one was chosen.
    fn start_prefill(
        &mut self,
        ticket: Ticket,
        demand: &Demand,
        affinity: Affinity,
        chosen: Chosen,
        now: Instant,
    ) -> Option<u64> {
        let key = chosen.prefill?;
        let priority = demand.standing.priority;
        let is_leg = chosen.decode.is_some();
        let (share, uncached) =
            self.open_prefill_share(key, is_leg, &demand.prompt, priority, affinity.home, now)?;
        if let PrefillUse::Single { computed_by } = share.usage {
            self.ledger.singles_due.insert((computed_by, ticket));
        }
        self.ledger.prefills.insert(ticket, share);
        Some(uncached)
    }

    /// Counts the latest placement on its prefill. Also gives the tokens that it should compute.
    pub(super) fn open_prefill_share(
        &mut self,
        key: RankKey,
        is_leg: bool,
        prompt: &Prompt,
        priority: i32,
        home: Option<Home>,
        now: Instant,
    ) -> Option<(PrefillShare, u64)> {
        let number = self.placements;
        let is_tracked = self.options.is_cache_aware() && !prompt.blocks.is_empty();
        let (share, uncached) = self.prefills.update(key, |rank| {
            let cache = &mut rank.load.cache;
            let matched = cache.matched(&prompt.blocks);
            let once_sent = cache.once_sent(home);
            let uncached = prompt.uncached(cache.expected_blocks(matched, once_sent));
            let part = |blocks| prompt.tokens_in(blocks) as f64 / prompt.tokens.max(1) as f64;
            let sent = (is_tracked && rank.at.instance.caches_prefixes()).then(|| SentPrompt {
                prompt: prompt.clone(),
                cache: cache.send(
                    key.slot,
                    number,
                    prompt,
                    prompt.uncached(matched),
                    rank.at.instance.cache_tokens(),
                ),
                forgotten: part(matched)..part(once_sent),
                was_rejected: false,
            });
            let work = PromptWork { tokens: prompt.tokens, uncached };
            let timed = (rank.load.tokens() == 0).then_some((now, work));
            let usage = if is_leg {
                rank.load.start_leg(number, uncached, priority, now);
                PrefillUse::Leg
            } else {
                PrefillUse::Single {
                    computed_by: rank.load.start_single(number, uncached, priority, now),
                }
            };
            rank.last_used = number;
            let share = PrefillShare {
                rank: key,
                number,
                priority,
                placed: now,
                tokens: prompt.tokens,
                has_output: false,
                usage,
                sent,
                timed,
            };
            (share, uncached)
        })?;
        if is_tracked && self.prefills.len() > LARGEST_SCANNED_POOL {
            self.holders.record(&prompt.blocks, key.slot);
        }
        *self.ledger.priorities.entry(priority).or_default() += 1;
        self.work_clock += uncached as f64 / self.prefills.len() as f64;
        Some((share, uncached))
    }

    /// A share whose rank has left the fleet has nothing to give back, but still ends.
    pub(super) fn record_progress(&mut self, ticket: Ticket, progress: Progress, now: Instant) {
        let ends = |role| {
            [Progress::Completed(role), Progress::Ended(role), Progress::Cancelled]
                .contains(&progress)
        };
        if let Some(share) = self.ledger.prefills.get_mut(&ticket) {
            let held_back = self.queues.len() > 0;
            self.prefills.update(share.rank, |rank| {
                share.apply(progress, rank, &mut self.homes, held_back, now)
            });
            if ends(Role::Prefill) || matches!(progress, Progress::Prefilled(_)) {
                if let PrefillUse::Single { computed_by } = share.usage {
                    self.ledger.singles_due.remove(&(computed_by, ticket));
                }
                let priority = share.priority;
                self.ledger.forget_priority(priority);
                self.ledger.prefills.remove(&ticket);
            }
        }
        if let Some(share) = self.ledger.decodes.get_mut(&ticket) {
            // The text of a check says nothing of how clients' prompts are tokenized.
            if let Progress::Prefilled(usage) | Progress::Counted(usage) = progress
                && let Some(counted) = usage.tokens.filter(|_| !share.is_pinned)
            {
                self.token_scales.record(&share.model, &share.prompt, counted);
            }
            let conversations =
                self.options.follows_conversations().then_some(&mut self.conversations);
            self.decodes.update(share.rank, |rank| share.apply(progress, rank, conversations, now));
            if let Some(prefill) = share.prefill {
                let decode = share.rank;
                self.record_transfer(progress, prefill, decode, now);
            }
            if ends(Role::Decode) {
                self.ledger.decodes.remove(&ticket);
            }
        }
    }

    fn record_transfer(
        &mut self,
        progress: Progress,
        prefill: RankKey,
        decode: RankKey,
        now: Instant,
    ) -> Option<()> {
        matches!(progress, Progress::HandedOff { .. } | Progress::FirstOutput).then_some(())?;
        let [prefill_at, decode_at] =
            [&self.prefills.get(prefill)?.at, &self.decodes.get(decode)?.at];
        if progress != Progress::FirstOutput {
            self.pairs.record_meeting(prefill_at, decode_at, now);
            return None;
        }
        self.pairs.record_success(prefill_at, decode_at, now);
        self.prefills.update(prefill, |rank| rank.breaker.transfer_succeeded());
        self.decodes.update(decode, |rank| rank.breaker.transfer_succeeded())
    }

    pub(super) fn discount_overdue_singles(&mut self, now: Instant) {
        while let Some(&(due, ticket)) = self.ledger.singles_due.first()
            && due <= now
        {
            self.ledger.singles_due.pop_first();
            if let Some(share) = self.ledger.prefills.get(&ticket) {
                self.prefills.update(share.rank, |rank| rank.load.discount(share.number));
            }
        }
    }

    /// What a decode's reports say of the leg that it was handed.
    pub fn evidence(&self, ticket: Ticket) -> Evidence {
        let Some(share) = self.ledger.decodes.get(&ticket) else { return Evidence::default() };
        let Some(rank) = self.decodes.get(share.rank) else { return Evidence::default() };
        let mut evidence = rank.load.evidence(share.stage, self.options.decode);
        // The gauges do not say which legs wait for KV, so the record of the link must.
        if let Some([prefill, decode]) =
            self.pair_of(share).filter(|_| evidence.started_by.is_none())
        {
            if self.pairs.was_doubted_since(prefill, decode, share.sent) {
                evidence.may_await_kv = true;
            } else if self.pairs.has_succeeded_since(prefill, decode, share.sent) {
                evidence.may_await_kv &= !rank.load.may_be_generating(share.stage);
            }
        }
        evidence
    }
}
