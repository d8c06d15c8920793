//! What one request holds of a decode rank, and how each step of its life changes that.

mod heard;

use std::sync::Arc;
use std::time::Instant;

pub use heard::HeardDecode;

use super::affinity::Affinity;
use super::append::Append;
use super::decode_choice::Decode;
use super::decode_load::{DecodeLoad, Pending, Stage};
use super::fleet_view::{Chosen, decode_tokens};
use super::ranks::RankKey;
use super::token_scales::scale_of;
use super::{Demand, Progress};
use crate::cache::{Conversations, History, Hold};
use crate::moriio::{Mode, Role};
use crate::openai::{Prompt, PromptUsage};

/// Bytes map to tokens too loosely to call a guess wrong for a smaller share of a prompt.
const LEAST_TELLING_MISS: f64 = 0.25;

#[derive(Debug)]
pub struct DecodeShare {
    pub rank: RankKey,
    /// Where its KV comes from.
    pub prefill: Option<RankKey>,
    pub mode: Mode,
    pub is_pinned: bool,
    pub model: Option<Arc<str>>,
    pub prompt: Prompt,
    pub stage: Stage,
    history: History,
    conversation: Option<u64>,
    hold: Option<Hold>,
    /// The blocks of a prefix that the rank holds once for all.
    hot: usize,
    is_in_openings: bool,
    tokens: u64,
    /// Its part of the rank's `arriving_tokens`.
    arriving_tokens: u64,
    /// For an appended turn, until its guess has been found wrong.
    append: Option<Append>,
    /// When the rank was sent its leg.
    pub sent: Instant,
    /// The time to its first token will show the rank's own costs, and no wait behind a prompt.
    is_timed: bool,
}

impl DecodeShare {
    pub fn start(
        rank: &mut Decode,
        demand: &Demand,
        history: History,
        affinity: Affinity,
        chosen: Chosen,
        now: Instant,
    ) -> Self {
        let append = chosen.append;
        let shares_prefixes = rank.at.instance.caches_prefixes();
        let hot = if shares_prefixes { affinity.hot } else { 0 };
        let tokens = decode_tokens(demand, hot);
        let load = &mut rank.load;
        let is_timed =
            append.is_some() && demand.shows_first_token && !load.appends.is_computing(now);
        load.start(tokens);
        if shares_prefixes {
            load.openings.add(&demand.prompt, hot);
        }
        append.iter().for_each(|append| load.appends.start(append, now));
        let mut share = Self {
            rank: rank.key,
            prefill: chosen.prefill,
            mode: rank.at.instance.registration.mode,
            is_pinned: demand.pin.is_some(),
            arriving_tokens: 0,
            model: demand.model.clone(),
            prompt: demand.prompt.clone(),
            stage: Stage::Counted,
            history,
            conversation: demand.conversation,
            hold: None,
            hot,
            is_in_openings: shares_prefixes,
            tokens,
            append,
            sent: now,
            is_timed,
        };
        if chosen.prefill.is_none() {
            share.stage = rank.load.serve_alone();
            share.arrive(&mut rank.load);
        }
        share
    }

    fn output_tokens(&self) -> u64 {
        self.tokens.saturating_sub(self.prompt.uncached(self.hot))
    }

    fn set_arriving(&mut self, tokens: u64, load: &mut DecodeLoad) {
        let before = std::mem::replace(&mut self.arriving_tokens, tokens);
        load.arriving_tokens = load.arriving_tokens.saturating_sub(before) + tokens;
    }

    /// An engine allocates a leg's blocks when it admits it, which can be long before any output.
    fn arrive(&mut self, load: &mut DecodeLoad) {
        let held = load.cache.held(&self.history);
        self.set_arriving(self.prompt.uncached(held), load);
    }

    /// Puts the engine's count of the prompt in place of the estimate.
    fn recount(&mut self, counted: Option<u64>, load: &mut DecodeLoad) {
        let Some(scale) = counted.and_then(|counted| scale_of(&self.prompt, counted)) else {
            return;
        };
        let output_tokens = self.output_tokens();
        self.prompt.rescale(scale);
        self.history.token_scale = Some(scale);
        let tokens = self.prompt.uncached(self.hot) + output_tokens;
        load.recount(std::mem::replace(&mut self.tokens, tokens), tokens);
    }

    /// Only output proves that the rank has the prompt. A leg that fails may have left it nothing.
    fn index_prompt(&mut self, rank: &mut Decode, conversations: &mut Conversations) {
        let load = &mut rank.load;
        self.hold = load.cache.hold(&self.prompt, &self.history);
        // A turn's output is counted with the next turn, which quotes it.
        if self.hold.is_none() {
            load.cache.add_loose(self.tokens);
        } else if self.history.last_turn().is_none() {
            load.cache.add_loose(self.output_tokens());
        }
        let capacity = rank.cache_tokens();
        rank.load.cache.evict_to(capacity);
        conversations.record(&self.prompt, self.history, self.conversation, rank.key.slot);
    }

    fn record_first_token(&self, load: &mut DecodeLoad, now: Instant) {
        let took = now.saturating_duration_since(self.sent);
        match &self.append {
            Some(append) => load.appends.record_append(append, took),
            None => load.appends.record_handoff(self.prompt.tokens, took),
        }
    }

    fn check_guess(&mut self, usage: PromptUsage, load: &mut DecodeLoad) {
        let is_wrong = |append: &mut Append| {
            let expected = append.held_tokens() as f64 / append.work.tokens as f64;
            usage.cached_share().is_some_and(|found| found < expected - LEAST_TELLING_MISS)
        };
        if self.append.take_if(is_wrong).is_some() {
            load.appends.guesses.record_wrong();
        }
    }

    fn leave_openings(&mut self, load: &mut DecodeLoad) {
        if std::mem::take(&mut self.is_in_openings) {
            load.openings.remove(&self.prompt, self.hot);
        }
    }

    fn end(&mut self, load: &mut DecodeLoad, now: Instant) {
        load.finish(self.tokens, self.stage);
        self.leave_openings(load);
        self.set_arriving(0, load);
        self.hold.take().into_iter().for_each(|hold| load.cache.release(hold));
        if matches!(self.stage, Stage::Running) {
            load.appends.budget.record_stream(now.saturating_duration_since(self.sent));
            self.append.iter().for_each(|_| load.appends.guesses.record_right());
        } else if self.append.is_some() {
            // The engine may never have looked it up.
            load.appends.guesses.forget_expected_hits();
        }
    }

    /// `conversations` is `None` under a policy that does not follow them.
    pub fn apply(
        &mut self,
        progress: Progress,
        rank: &mut Decode,
        conversations: Option<&mut Conversations>,
        now: Instant,
    ) {
        let load = &mut rank.load;
        match (progress, self.stage) {
            (Progress::Ended(Role::Decode) | Progress::Cancelled, _) => self.end(load, now),
            (Progress::Completed(Role::Decode), _) => {
                self.end(load, now);
                rank.breaker.succeed();
            }
            (Progress::Advanced, _) => rank.pulse.record_progress(now),
            (Progress::Counted(usage), _) => self.check_guess(usage, load),
            (Progress::NotHeld, _) if self.append.is_some() => {
                self.append = None;
                load.appends.guesses.record_wrong();
            }
            // A pair with anything new reads every block again, so each next turn mends its own.
            (Progress::CacheSpoiled, _) => load.cache.clear(),
            (_, Stage::Unread) => {}
            (Progress::Unread, stage) => {
                self.stage = load.set_unread(self.tokens, stage);
                self.tokens = 0;
                self.leave_openings(load);
            }
            (Progress::Prefilled(usage), _) => self.recount(usage.tokens, load),
            // In WRITE, a decode's output can come before the prefill's reply and its hand-off.
            (_, Stage::Running) => {}
            (Progress::DecodeSentEarly, Stage::Counted) => {
                self.stage = load.sent_early();
                self.arrive(load);
            }
            (Progress::HandedOff { streamed }, stage) => {
                self.stage = load.hand_off(stage, Pending { since: now, streamed });
                self.arrive(load);
                self.sent = now;
                self.is_timed = streamed && !load.appends.is_computing(now);
            }
            (Progress::FirstOutput, stage) => {
                self.stage = load.started(stage);
                self.set_arriving(0, load);
                if self.is_timed {
                    self.record_first_token(load, now);
                }
                rank.pulse.record_answer(now);
                if let Some(conversations) = conversations {
                    self.index_prompt(rank, conversations);
                }
            }
            _ => {}
        }
    }
}
