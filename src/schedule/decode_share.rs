//! What one request holds of a decode rank, and how each step of its life changes that.

use std::sync::Arc;
use std::time::Instant;

use super::Progress;
use super::breaker::Breaker;
use super::decode_load::{DecodeLoad, Pending, Stage};
use super::ranks::{Rank, RankKey};
use super::token_scales::scale_of;
use crate::cache::{Conversations, History, Hold, capacity};
use crate::moriio::Role;
use crate::openai::Prompt;

#[derive(Debug)]
pub struct DecodeShare {
    pub rank: RankKey,
    pub model: Option<Arc<str>>,
    pub prompt: Prompt,
    pub history: History,
    pub conversation: Option<u64>,
    pub hold: Option<Hold>,
    /// The blocks of a prefix that the rank holds once for all.
    pub hot: usize,
    pub tokens: u64,
    pub stage: Stage,
}

impl DecodeShare {
    /// Puts the engine's count of the prompt in place of the estimate.
    fn recount(&mut self, counted: Option<u64>, load: &mut DecodeLoad) {
        let Some(scale) = counted.and_then(|counted| scale_of(&self.prompt, counted)) else {
            return;
        };
        let output_tokens = self.tokens.saturating_sub(self.prompt.uncached(self.hot));
        self.prompt.rescale(scale);
        self.history.token_scale = Some(scale);
        let tokens = self.prompt.uncached(self.hot) + output_tokens;
        load.recount(std::mem::replace(&mut self.tokens, tokens), tokens);
    }

    /// Only output proves that the rank has the prompt. A leg that fails may have left it nothing.
    fn index_prompt(&mut self, rank: &mut Rank<DecodeLoad>, conversations: &mut Conversations) {
        let cache = &mut rank.load.cache;
        self.hold = cache.hold(&self.prompt, &self.history);
        if self.hold.is_none() {
            cache.add_loose(self.tokens);
        }
        cache.evict_to(capacity(rank.at.instance.cache_tokens()));
        conversations.record(&self.prompt, self.history, self.conversation, rank.key.slot);
    }

    /// `conversations` is `None` under a policy that does not follow them.
    pub fn apply(
        &mut self,
        progress: Progress,
        rank: &mut Rank<DecodeLoad>,
        conversations: Option<&mut Conversations>,
        now: Instant,
    ) {
        let load = &mut rank.load;
        match (progress, self.stage) {
            (Progress::Ended(Role::Decode) | Progress::Cancelled, stage) => {
                load.finish(self.tokens, stage);
                self.hold.take().into_iter().for_each(|hold| load.cache.release(hold));
            }
            (_, Stage::Unread) => {}
            (Progress::Unread, stage) => {
                self.stage = load.set_unread(self.tokens, stage);
                self.tokens = 0;
            }
            (Progress::Prefilled(usage), _) => self.recount(usage.tokens, load),
            // In WRITE, a decode's output can come before the prefill's reply and its hand-off.
            (_, Stage::Running) => {}
            (Progress::DecodeSentEarly, Stage::Counted) => self.stage = load.sent_early(),
            (Progress::HandedOff { streamed }, stage) => {
                self.stage = load.hand_off(stage, Pending { since: now, streamed });
            }
            (Progress::FirstOutput, stage) => {
                self.stage = load.started(stage);
                rank.breaker = Breaker::default();
                if let Some(conversations) = conversations {
                    self.index_prompt(rank, conversations);
                }
            }
            _ => {}
        }
    }
}
