//! What one request holds of a decode rank, and how each step of its life changes that.

use std::sync::Arc;
use std::time::Instant;

use super::Progress;
use super::breaker::Breaker;
use super::decode_load::{DecodeLoad, Pending, Stage};
use super::ranks::{Rank, RankKey};
use super::token_scales::scale_of;
use crate::moriio::Role;
use crate::openai::Prompt;

#[derive(Debug)]
pub struct DecodeShare {
    pub rank: RankKey,
    pub model: Option<Arc<str>>,
    pub prompt: Prompt,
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
        let tokens = self.prompt.uncached(self.hot) + output_tokens;
        load.recount(std::mem::replace(&mut self.tokens, tokens), tokens);
    }

    pub fn apply(&mut self, progress: Progress, rank: &mut Rank<DecodeLoad>, now: Instant) {
        let load = &mut rank.load;
        match (progress, self.stage) {
            (Progress::Ended(Role::Decode) | Progress::Cancelled, stage) => {
                load.finish(self.tokens, stage)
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
            }
            _ => {}
        }
    }
}
