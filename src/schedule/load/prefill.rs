//! The work on one prefill rank, and what one request holds of it.

use std::collections::BTreeMap;
use std::ops::Range;
use std::time::{Duration, Instant};

use super::batch_limit::BatchLimit;
use super::booking::Booking;
use super::latency::{Latency, PromptWork};
use super::ranks::{LegSums, Rank};
use super::throughput::Throughput;
use crate::attempt::{Attempt, LegStage, Origin, Progress};
use crate::cache::{CacheId, Homes, RankCache};
use crate::fleet::{RankRef, RankReport};
use crate::openai::Prompt;
use crate::params::Params;

pub type PrefillRank = Rank<PrefillLoad>;

#[derive(Debug, Default)]
pub struct PrefillLoad {
    /// The uncached tokens of each prompt and when it was sent, by the number of its placement.
    backlog: BTreeMap<u64, (u64, Instant)>,
    /// Those of them that the rank serves alone, whose end no reply marks.
    singles: usize,
    /// The KV that all those which it serves alone are expected to hold.
    held_tokens: u64,
    batch_limit: BatchLimit,
    throughput: Throughput,
    latency: Latency,
    cache: RankCache,
}

#[derive(Debug, Default)]
pub struct PrefillShare {
    number: u64,
    work: PromptWork,
    /// The cache that it was sent to, until it is in that one's index.
    cache: Option<CacheId>,
    /// The part of it, from 0 to 1, that the rank once had and the index has forgotten.
    forgotten: Range<f64>,
    was_rejected: bool,
    held_tokens: u64,
    /// Nothing was ahead of it, so its reply shows the rank's costs.
    shows_costs: bool,
    shows_speed: bool,
    /// An unstreamed single shows nothing until its end, so its prompt counts only until then.
    computed_by: Option<Instant>,
}

impl PrefillShare {
    pub fn uncached(&self) -> u64 {
        self.work.uncached
    }

    pub fn is_overdue(&self, now: Instant) -> bool {
        self.computed_by.is_some_and(|due| due <= now)
    }
}

impl PrefillLoad {
    pub fn cache(&self) -> &RankCache {
        &self.cache
    }

    pub fn held_tokens(&self) -> u64 {
        self.held_tokens
    }

    pub fn batch_limit(&self) -> &BatchLimit {
        &self.batch_limit
    }

    /// Prompts alone come and go, so only a batch that generates shows a limit.
    pub(super) fn observe(&mut self, report: RankReport, now: Instant) {
        if self.held_tokens > 0 {
            self.batch_limit.observe(report, now);
        }
    }

    pub fn latency(&self) -> &Latency {
        &self.latency
    }

    pub fn throughput(&self) -> &Throughput {
        &self.throughput
    }

    /// Whether its oldest prompt has taken `margin` longer than even a slow rank would need.
    pub fn is_overdue(&self, margin: Duration, params: &Params, now: Instant) -> bool {
        self.backlog.values().next().is_some_and(|&(tokens, sent)| {
            self.throughput.working_time(sent, now)
                > self.throughput.ample_time_for(tokens, params) + margin
        })
    }

    pub(super) fn clear_cache(&mut self) {
        self.cache.clear();
    }

    pub(super) fn restart(&mut self) {
        (self.cache, self.throughput, self.latency, self.batch_limit) = Default::default();
    }
}

impl PrefillRank {
    /// Its costs, had it as many GPUs as another rank.
    pub fn latency_on(&self, other: &RankRef) -> Latency {
        let gpus = |rank: &RankRef| f64::from(rank.instance.topology.tp_size());
        self.load.latency.with_compute_times(gpus(&self.at) / gpus(other))
    }

    /// Uncached tokens still to compute. Only the oldest prompt is taken to advance, so that a
    /// rank which has hung does not come to look idle.
    pub fn remaining(&self, params: &Params, now: Instant) -> u64 {
        let Some((_, &(tokens, sent))) = self.load.backlog.first_key_value() else { return 0 };
        self.all.tokens
            - tokens.min((params.progress * self.load.throughput.progress(sent, now)) as u64)
    }

    /// `homes` is `None` under a policy that tracks no prefixes. `is_alone` says that no rank of its
    /// instance has work.
    pub(super) fn start(
        &mut self,
        attempt: &Attempt,
        Booking { prompt, output_tokens, .. }: &Booking,
        homes: Option<&Homes>,
        is_alone: bool,
        params: &Params,
    ) -> PrefillShare {
        let (number, now) = (self.last_used, attempt.placed);
        let remaining = self.remaining(params, now);
        let is_single = attempt.decode.is_none();
        let held_tokens = if is_single { prompt.tokens + output_tokens } else { 0 };
        self.load.held_tokens += held_tokens;
        let PrefillLoad { cache, backlog, singles, throughput, .. } = &mut self.load;
        let matched = cache.matched(&prompt.blocks, 0);
        let once_sent =
            cache.once_sent(homes.and_then(|homes| homes.find(&prompt.blocks, matched)));
        let uncached = prompt.uncached(cache.expected_blocks(matched, once_sent, params));
        let part = |blocks| prompt.tokens_in(blocks) as f64 / prompt.tokens.max(1) as f64;
        let instance = &self.at.instance;
        let is_tracked = homes.is_some() && !prompt.blocks.is_empty() && instance.caches_prefixes();
        let send = || {
            cache.send(number, prompt, prompt.uncached(matched), instance.cache_tokens(), params)
        };
        *singles += usize::from(is_single);
        backlog.insert(number, (uncached, now));
        let share = PrefillShare {
            number,
            work: PromptWork { tokens: prompt.tokens, uncached },
            cache: is_tracked.then(send),
            forgotten: part(matched)..part(once_sent),
            was_rejected: false,
            held_tokens,
            // The link between replicas would add its own delays.
            shows_costs: is_alone && attempt.origin != Origin::Replica,
            shows_speed: *singles == 0,
            computed_by: is_single
                .then(|| now + throughput.ample_time_for(remaining + uncached, params)),
        };
        self.recount(
            attempt.origin,
            LegSums::default(),
            LegSums::of(LegStage::Computing, uncached),
        );
        share
    }

    /// Keeps counting the request, but not its tokens.
    pub(super) fn discount(&mut self, share: &mut PrefillShare, origin: Origin) {
        if let Some((tokens, _)) = self.load.backlog.remove(&share.number) {
            self.load.singles -= usize::from(share.computed_by.take().is_some());
            self.recount(origin, LegSums { tokens, ..LegSums::default() }, LegSums::default());
        }
    }

    /// Learns from a step. `held_back` says that the proxy has requests waiting.
    pub(super) fn learn(
        &mut self,
        share: &mut PrefillShare,
        progress: Progress,
        held_back: bool,
        params: &Params,
        now: Instant,
    ) {
        let load = &mut self.load;
        match progress {
            Progress::Delayed => share.shows_speed = false,
            // It may be the decode that refused, and the prefill may yet compute the prompt.
            Progress::Rejected => {
                load.cache.withdraw(share.number);
                share.was_rejected = true;
            }
            Progress::Prefilled(usage) => {
                share.was_rejected = false;
                if let Some(cached) = usage.cached_share().filter(|_| share.cache.is_some()) {
                    load.cache.record_hit(share.forgotten.clone(), cached, params);
                }
                let Some(&(tokens, sent)) = load.backlog.get(&share.number) else { return };
                if share.shows_costs {
                    load.latency
                        .record(share.work.corrected(usage), now.saturating_duration_since(sent));
                }
                match share.shows_speed {
                    true => load.throughput.record_reply(tokens, sent, held_back, params, now),
                    false => load.throughput.skip_reply(now),
                }
            }
            _ => {}
        }
    }

    /// For a leg that has changed its stage. An engine keeps what it has computed of a prompt, even
    /// of one that is cut short.
    pub(super) fn follow(
        &mut self,
        share: &mut PrefillShare,
        [before, after]: &[Attempt; 2],
        prompt: &Prompt,
        homes: &mut Homes,
    ) {
        self.discount(share, after.origin);
        if matches!(after.prefill_stage, LegStage::Unread | LegStage::Over) {
            self.load.held_tokens =
                self.load.held_tokens.saturating_sub(std::mem::take(&mut share.held_tokens));
        }
        self.recount(
            after.origin,
            LegSums::of(before.prefill_stage, 0),
            LegSums::of(after.prefill_stage, 0),
        );
        let Some(cache) = share.cache.take().filter(|_| !share.was_rejected) else { return };
        self.load.cache.withdraw(share.number);
        if self.load.cache.keep(cache, prompt, self.at.instance.cache_tokens()) {
            homes.record(&prompt.blocks, cache);
        }
    }
}
