//! What one request holds of a prefill rank, and how each step of its life changes that.

use std::ops::Range;
use std::time::Instant;

use super::Progress;
use super::latency::PromptWork;
use super::prefill_load::PrefillLoad;
use super::ranks::{Rank, RankKey};
use crate::cache::{CacheId, Homes};
use crate::moriio::Role;
use crate::openai::Prompt;

/// A prompt that was sent to a cache, and is not in its index yet.
#[derive(Debug)]
pub struct SentPrompt {
    pub prompt: Prompt,
    pub cache: CacheId,
    /// The part of it, from 0 to 1, that the rank once had and the index has forgotten.
    pub forgotten: Range<f64>,
    pub was_rejected: bool,
}

#[derive(Debug, Clone, Copy)]
pub enum PrefillUse {
    Leg,
    /// An unstreamed reply shows nothing until its end, so the prompt counts only until this time.
    Single {
        computed_by: Instant,
    },
}

#[derive(Debug)]
pub struct PrefillShare {
    pub rank: RankKey,
    /// The number of its placement.
    pub number: u64,
    pub priority: i32,
    pub placed: Instant,
    /// Its whole prompt, cached or not.
    pub tokens: u64,
    pub has_output: bool,
    pub usage: PrefillUse,
    pub sent: Option<SentPrompt>,
    /// When it was sent and what it was expected to take, if nothing was ahead of it.
    pub timed: Option<(Instant, PromptWork)>,
}

impl PrefillShare {
    /// Takes the prompt to be in the rank's cache from now on.
    fn index_prompt(&mut self, rank: &mut Rank<PrefillLoad>, homes: &mut Homes) {
        let Some(sent) = self.sent.take() else { return };
        rank.load.cache.withdraw(self.number);
        if rank.load.cache.keep(sent.cache, &sent.prompt, rank.at.instance.cache_tokens()) {
            homes.record(&sent.prompt.blocks, sent.cache);
        }
    }

    pub fn apply(
        &mut self,
        progress: Progress,
        rank: &mut Rank<PrefillLoad>,
        homes: &mut Homes,
        held_back: bool,
        now: Instant,
    ) {
        let is_single = matches!(self.usage, PrefillUse::Single { .. });
        match progress {
            Progress::Prefilled(_) => {
                rank.breaker.succeed();
                rank.pulse.record_answer(now);
            }
            Progress::FirstOutput if is_single => rank.pulse.record_answer(now),
            Progress::Advanced if is_single => rank.pulse.record_progress(now),
            Progress::Completed(Role::Prefill) => rank.breaker.succeed(),
            _ => {}
        }
        self.apply_to_load(progress, rank, homes, held_back, now);
    }

    /// Leaves the rank's health alone, which each replica judges by its own requests.
    pub fn apply_to_load(
        &mut self,
        progress: Progress,
        rank: &mut Rank<PrefillLoad>,
        homes: &mut Homes,
        held_back: bool,
        now: Instant,
    ) {
        let is_single = matches!(self.usage, PrefillUse::Single { .. });
        match progress {
            Progress::Prefilled(usage) => {
                if let Some((sent, cached)) = self.sent.as_ref().zip(usage.cached_share()) {
                    rank.load.cache.record_hit(sent.forgotten.clone(), cached);
                }
                if let Some((sent, expected)) = self.timed {
                    let took = now.saturating_duration_since(sent);
                    rank.load.latency.record(expected.corrected(usage), took);
                }
                self.index_prompt(rank, homes);
                rank.load.record_reply(self.number, held_back, now);
                rank.load.finish(self.number);
            }
            Progress::FirstOutput if is_single => {
                self.index_prompt(rank, homes);
                rank.load.discount(self.number);
                self.has_output = true;
            }
            Progress::Unread if is_single => rank.load.discount(self.number),
            // It may be the decode that refused, and the prefill may yet compute the prompt. So
            // the share keeps it, for `Prefilled` to index.
            Progress::Rejected => {
                rank.load.cache.withdraw(self.number);
                self.sent.iter_mut().for_each(|sent| sent.was_rejected = true);
            }
            // An engine keeps what it has computed of a prompt that is cut short.
            Progress::Completed(Role::Prefill)
            | Progress::Ended(Role::Prefill)
            | Progress::Cancelled => {
                self.sent.take_if(|sent| sent.was_rejected);
                self.index_prompt(rank, homes);
                rank.load.finish(self.number);
            }
            _ => {}
        }
    }
}
