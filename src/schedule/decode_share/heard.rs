//! A sibling's request on a decode.
//!
//! It takes room and leaves its prompt in the cache, but never leaves `Stage::Counted` for one of
//! the stages by which the rank's reports are read. So it proves nothing about a hand-off.

use std::time::Instant;

use super::DecodeShare;
use crate::cache::{Conversations, History};
use crate::moriio::Role;
use crate::openai::Prompt;
use crate::schedule::Progress;
use crate::schedule::decode_choice::Decode;
use crate::schedule::decode_load::{DecodeLoad, Stage};
use crate::schedule::ranks::RankKey;
use crate::schedule::siblings::DecodeUse;

#[derive(Debug)]
pub struct HeardDecode {
    share: DecodeShare,
    is_in_batch: bool,
    has_output: bool,
}

impl HeardDecode {
    pub fn start(
        rank: &mut Decode,
        prompt: Prompt,
        history: History,
        usage: DecodeUse,
        is_alone: bool,
        now: Instant,
    ) -> Self {
        let shares_prefixes = rank.at.instance.caches_prefixes();
        let hot = if shares_prefixes { usage.hot.into() } else { 0 };
        let tokens = prompt.uncached(hot) + u64::from(usage.output_tokens);
        let load = &mut rank.load;
        load.start(tokens);
        if shares_prefixes {
            load.openings.add(&prompt, hot);
        }
        usage.append.into_iter().for_each(|cost| load.appends.start_heard(cost, now));
        let share = DecodeShare {
            rank: rank.key,
            prefill: None,
            mode: rank.at.instance.registration.mode,
            is_pinned: false,
            model: None,
            prompt,
            stage: Stage::Counted,
            history,
            conversation: usage.conversation,
            hold: None,
            hot,
            is_in_openings: shares_prefixes,
            tokens,
            arriving_tokens: 0,
            append: None,
            sent: now,
            is_timed: false,
        };
        let mut heard = Self { share, is_in_batch: false, has_output: false };
        if is_alone {
            heard.share.arrive(load);
            heard.set_in_batch(true, load);
        }
        heard
    }

    pub fn rank(&self) -> RankKey {
        self.share.rank
    }

    fn set_in_batch(&mut self, is_in_batch: bool, load: &mut DecodeLoad) {
        let was_in_batch = std::mem::replace(&mut self.is_in_batch, is_in_batch);
        load.siblings_in_batch += u64::from(is_in_batch);
        load.siblings_in_batch -= u64::from(was_in_batch);
    }

    pub fn apply(
        &mut self,
        progress: Progress,
        rank: &mut Decode,
        conversations: Option<&mut Conversations>,
        now: Instant,
    ) {
        let load = &mut rank.load;
        match progress {
            Progress::Ended(Role::Decode) | Progress::Cancelled | Progress::Unread => {
                self.set_in_batch(false, load);
                self.share.apply(progress, rank, None, now);
            }
            Progress::Prefilled(_) => self.share.apply(progress, rank, None, now),
            _ if self.has_output || matches!(self.share.stage, Stage::Unread) => {}
            Progress::DecodeSentEarly => self.share.arrive(load),
            Progress::HandedOff { .. } => {
                self.share.arrive(load);
                self.set_in_batch(true, load);
            }
            Progress::FirstOutput => {
                self.has_output = true;
                self.share.set_arriving(0, load);
                self.set_in_batch(true, load);
                if let Some(conversations) = conversations {
                    self.share.index_prompt(rank, conversations);
                }
            }
            _ => {}
        }
    }
}
