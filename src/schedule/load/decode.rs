//! The work on one decode rank, and what one request holds of it.

use std::time::Instant;

use super::appends::AppendCosts;
use super::batch_limit::BatchLimit;
use super::booking::Booking;

use super::misses::CacheMisses;
use super::ranks::{LegSums, Rank};
use super::token_scales::scale_of;
use crate::attempt::{Attempt, LegStage, Origin, Progress};
use crate::cache::{Conversations, DecodeCache, Hold, PromptHistory, SharedOpenings, capacity};
use crate::fleet::RankReport;
use crate::params::Params;

pub type DecodeRank = Rank<DecodeLoad>;

#[derive(Debug, Default)]
pub struct DecodeLoad {
    batch_limit: BatchLimit,
    openings: SharedOpenings,
    cache: DecodeCache,
    /// The tokens that legs with no output yet are adding to the cache.
    arriving_tokens: u64,

    misses: CacheMisses,
}

#[derive(Debug, Default)]
pub struct DecodeShare {
    /// Its parts of the rank's sums.
    sums: LegSums,
    arriving_tokens: u64,
    is_in_openings: bool,
    hold: Option<Hold>,
    /// It is an appended turn of this replica's, whose guess has not been found wrong.
    is_guess: bool,
    /// The time to its first token will show the rank's own costs, and no wait behind a prompt.
    is_timed: bool,
}

impl DecodeLoad {
    pub fn arriving_tokens(&self) -> u64 {
        self.arriving_tokens
    }

    pub fn misses(&self) -> &CacheMisses {
        &self.misses
    }

    pub fn batch_limit(&self) -> &BatchLimit {
        &self.batch_limit
    }

    pub(super) fn observe(&mut self, report: RankReport, params: &Params, now: Instant) {
        report
            .cache
            .into_iter()
            .for_each(|counts| self.misses.observe(counts, params.miss_back_off));
        self.batch_limit.observe(report, now);
    }

    pub(super) fn skip_turn(&mut self) {
        self.misses.skip_turn();
    }

    pub(super) fn clear_cache(&mut self) {
        self.cache.clear();
    }

    pub(super) fn restart(&mut self) {
        self.cache.clear();
        self.misses = CacheMisses::default();
    }
}

impl DecodeRank {
    /// An opening that requests share is held once.
    pub fn held_tokens(&self) -> u64 {
        self.all.tokens.saturating_sub(self.load.openings.repeated_tokens())
    }

    /// The leading blocks of a turn that it will still hold when a leg sent now is admitted.
    pub fn held(&self, history: &PromptHistory, params: &Params) -> usize {
        let room =
            capacity(self.at.instance.cache_tokens()).saturating_sub(self.load.arriving_tokens);
        let cache = &self.load.cache;
        if cache.would_keep(history, room, params.evictions_foreseen) {
            cache.held(history)
        } else {
            0
        }
    }

    pub(super) fn start(
        &mut self,
        attempt: &Attempt,
        booking: &mut Booking,
        costs: &mut AppendCosts,
        params: &Params,
    ) -> DecodeShare {
        let (load, now) = (&mut self.load, attempt.placed);
        let is_guess = booking.append.is_some() && attempt.origin != Origin::Replica;
        let is_timed = is_guess && booking.shows_first_token && costs.stall(now) == 0.0;
        let is_in_openings = self.at.instance.caches_prefixes();
        match is_in_openings {
            true => load.openings.add(&booking.prompt, booking.hot, params.fewest_shared_blocks),
            false => booking.hot = 0,
        }
        if let Some(append) = &booking.append {
            costs.start(self.id.rank, append, params, now);
            load.misses.expect_hit(append.work.tokens - append.work.uncached);
        }
        let mut share =
            DecodeShare { is_in_openings, is_guess, is_timed, ..DecodeShare::default() };
        self.count(&mut share, attempt, booking, params);
        share
    }

    /// Brings the rank's sums up to the leg's stage.
    fn count(
        &mut self,
        share: &mut DecodeShare,
        attempt: &Attempt,
        booking: &Booking,
        params: &Params,
    ) {
        let Booking { prompt, hot, history, output_tokens, .. } = booking;
        let sums = LegSums::of(attempt.decode_stage, prompt.uncached(*hot) + output_tokens);
        self.recount(attempt.origin, std::mem::replace(&mut share.sums, sums), sums);
        let load = &mut self.load;
        // An engine allocates a leg's blocks when it admits it, which can be long before any output.
        let is_arriving = sums.sequences > 0
            && !matches!(attempt.decode_stage, LegStage::Reserved | LegStage::Running);
        let arriving = if is_arriving { prompt.uncached(load.cache.held(history)) } else { 0 };
        load.arriving_tokens += arriving;
        load.arriving_tokens -= std::mem::replace(&mut share.arriving_tokens, arriving);
        if sums.sequences == 0 && std::mem::take(&mut share.is_in_openings) {
            load.openings.remove(prompt, *hot, params.fewest_shared_blocks);
        }
    }

    /// Learns from a step.
    pub(super) fn learn(
        &mut self,
        share: &mut DecodeShare,
        progress: Progress,
        booking: &mut Booking,
        params: &Params,
    ) {
        match progress {
            Progress::NotHeld if std::mem::take(&mut share.is_guess) => {
                self.load.misses.record_wrong(params.miss_back_off)
            }
            // A pair with anything new reads every block again, so each next turn mends its own.
            Progress::CacheSpoiled => self.load.cache.clear(),
            // The engine's count of the prompt takes the place of the estimate.
            Progress::Prefilled(usage) => {
                if let Some(scale) =
                    usage.tokens.and_then(|counted| scale_of(&booking.prompt, counted))
                {
                    booking.prompt.rescale(scale);
                    booking.history.token_scale = Some(scale);
                }
            }
            _ => {}
        }
    }

    /// `conversations` is `None` under a policy that does not follow them.
    pub(super) fn follow(
        &mut self,
        share: &mut DecodeShare,
        [before, after]: &[Attempt; 2],
        booking: &Booking,
        (costs, conversations): (&mut AppendCosts, Option<&mut Conversations>),
        params: &Params,
        now: Instant,
    ) {
        self.count(share, after, booking, params);
        let Booking { prompt, history, append, conversation, .. } = booking;
        let (load, took) = (&mut self.load, now.saturating_duration_since(after.sent));
        match after.decode_stage {
            stage if stage == before.decode_stage => {}
            LegStage::HandedOff { streamed } => {
                share.is_timed =
                    streamed && after.origin != Origin::Replica && costs.stall(now) == 0.0;
            }
            LegStage::Running => {
                if share.is_timed {
                    costs.record_first_token(*append, prompt.tokens, took);
                }
                // Only output proves that the rank has the prompt.
                if let Some(conversations) = conversations {
                    share.hold = load.cache.hold(prompt, history);
                    // A turn's output is counted with the next turn, which quotes it.
                    let output = history.last_turn().map_or(booking.output_tokens, |_| 0);
                    load.cache.add_loose(
                        if share.hold.is_some() { output } else { share.sums.tokens },
                        params.loose_span,
                    );
                    load.cache.evict_to(capacity(self.at.instance.cache_tokens()));
                    conversations.record(prompt, *history, *conversation, self.id);
                }
            }
            LegStage::Over => {
                share.hold.take().into_iter().for_each(|hold| load.cache.release(hold));
                if before.decode_stage == LegStage::Running {
                    costs.record_stream(took);
                }
                match (share.is_guess, before.decode_stage) {
                    (true, LegStage::Running) => load.misses.record_right(),
                    // The engine may never have looked it up.
                    (true, _) => load.misses.forget_expected_hits(),
                    (false, _) => {}
                }
            }
            _ => {}
        }
    }
}
