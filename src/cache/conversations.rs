//! Finds the earlier prompt that a new one continues, and tells a conversation from requests that
//! only share a prefix.
//!
//! Both start with most of an earlier prompt. But the point at which a conversation leaves its
//! last prompt moves on with each turn, while few-shot requests all leave theirs at the same one.

use std::ops::RangeInclusive;

use serde::{Deserialize, Serialize};

use super::landmarks::{slot_of, tag_of};
use crate::fleet::RankId;
use crate::openai::Prompt;

/// Recomputing a shorter prompt costs next to nothing.
pub const FEWEST_BLOCKS: usize = 8;
/// A prompt is filed under this many of its last blocks, as agents rewrite the end of a turn.
const BLOCKS_FILED: usize = 6;
/// How far from a prompt's end to look for the end of an earlier one.
const BLOCKS_SEARCHED: usize = 256;
const PROMPTS_KEPT: usize = 1 << 15;
/// Two MiB, of which only the touched pages are ever resident.
const SLOTS: usize = 1 << 18;
/// The second few-shot request also gets further than the first, so one step proves nothing.
const STEPS_OF_A_CONVERSATION: u8 = 2;
/// One more, so that a conversation may take one step back.
const MOST_STEPS: u8 = 3;

/// A prompt that a decode has answered.
#[derive(Debug, Clone, Copy)]
pub struct AnsweredPrompt {
    number: u32,
    /// The hash of its last whole block.
    pub end: u64,
    blocks: u32,
    whole: u64,
    length: u64,
    /// The blocks that it shared with the prompt before it.
    branch: u32,
    origin: u32,
    steps: u8,
    /// The engine's tokens to one nominal token of it, if a reply said.
    token_scale: Option<f32>,
    decode: RankId,
}

/// The hash of a prompt's first `length` bytes. The default matches nothing.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub struct Head {
    pub length: u64,
    pub hash: u64,
}

/// What came before a prompt. Replicas are sent the part that they cannot work out with no text.
#[derive(Debug, Clone, Copy, Default, Serialize, Deserialize)]
pub struct PromptHistory {
    #[serde(skip)]
    earlier: Option<AnsweredPrompt>,
    /// The leading blocks that it has in common with `earlier`.
    #[serde(skip)]
    pub shared: usize,
    /// How often the point of leaving has moved on, less how often it has not.
    steps: u8,
    /// The point of leaving before it first moved on. Any other request may share this much.
    origin: u32,
    /// The decode rank that last answered its session.
    #[serde(skip)]
    session_decode: Option<RankId>,
    /// The engine's tokens to one nominal token, of this prompt or of one that is mostly the same.
    pub token_scale: Option<f32>,
}

impl PromptHistory {
    pub fn is_valid(&self, scales: RangeInclusive<f32>) -> bool {
        self.steps <= MOST_STEPS && self.token_scale.is_none_or(|scale| scales.contains(&scale))
    }

    /// With what another replica has `told` of it.
    pub fn as_told(self, told: Self) -> Self {
        Self { steps: told.steps, origin: told.origin, token_scale: told.token_scale, ..self }
    }

    /// To start with every byte of an earlier prompt would prove it a turn. This is that one's head.
    pub fn proof(&self, prompt: &Prompt) -> Option<Head> {
        let earlier = self.earlier.filter(|_| !self.is_returning_turn())?;
        let may_have_all =
            prompt.length > earlier.length && prompt.blocks[self.shared - 1] == earlier.end;
        may_have_all.then_some(Head { length: earlier.length, hash: earlier.whole })
    }

    pub fn is_returning_turn(&self) -> bool {
        self.steps >= STEPS_OF_A_CONVERSATION
    }

    /// The last turn, if this is a conversation or may be becoming one.
    pub fn last_turn(&self) -> Option<AnsweredPrompt> {
        self.earlier.filter(|earlier| self.is_returning_turn() || self.steps > earlier.steps)
    }

    /// The decode rank that its conversation or its session is on.
    pub fn decode(&self) -> Option<RankId> {
        let last_turns = self.last_turn().map(|turn| turn.decode);
        if self.is_returning_turn() { last_turns } else { self.session_decode.or(last_turns) }
    }
}

impl AnsweredPrompt {
    fn steps_to(&self, prompt: &Prompt, shared: usize) -> u8 {
        let is_longer = prompt.length > self.length;
        let further = (self.steps + 1).min(MOST_STEPS);
        match shared.cmp(&(self.branch as usize)) {
            _ if shared <= self.origin as usize => 0,
            std::cmp::Ordering::Greater if is_longer => further,
            // A short turn can end within the block in which the last one did.
            std::cmp::Ordering::Equal if is_longer => self.steps,
            _ => self.steps.saturating_sub(1),
        }
    }
}

#[derive(Debug, Default)]
pub struct Conversations {
    /// A key's tag, and the number of its prompt. Empty until the first prompt.
    slots: Vec<[u32; 2]>,
    /// A ring, in which a prompt's number gives its place.
    prompts: Vec<AnsweredPrompt>,
    next_number: u32,
}

impl Conversations {
    fn get(&self, key: u64) -> Option<AnsweredPrompt> {
        let [tag, number] = *self.slots.get(slot_of(key, SLOTS))?;
        let prompt = (tag == tag_of(key)).then(|| self.prompts.get(number as usize % PROMPTS_KEPT));
        prompt.flatten().filter(|prompt| prompt.number == number).copied()
    }

    pub fn find(&self, prompt: &Prompt, head: Option<Head>, session: Option<u64>) -> PromptHistory {
        let of_session = session.and_then(|session| self.get(session));
        let session_decode = of_session.map(|x| x.decode);
        let mut lengths = (FEWEST_BLOCKS..=prompt.blocks.len()).rev().take(BLOCKS_SEARCHED);
        let found = lengths.find_map(|shared| Some((self.get(prompt.blocks[shared - 1])?, shared)));
        let Some((earlier, shared)) = found else {
            return PromptHistory { session_decode, ..PromptHistory::default() };
        };
        // Short first turns after one system prompt end in the same block, and only the last is filed.
        let ends_there =
            |x: &AnsweredPrompt| x.blocks as usize == shared && x.end == prompt.blocks[shared - 1];
        let earlier = of_session.filter(ends_there).unwrap_or(earlier);
        let mut history = PromptHistory {
            earlier: Some(earlier),
            shared,
            steps: earlier.steps_to(prompt, shared),
            origin: earlier.origin,
            session_decode,
            token_scale: earlier.token_scale.filter(|_| 2 * shared >= prompt.blocks.len()),
        };
        if head.is_some() && head == history.proof(prompt) {
            history.steps = STEPS_OF_A_CONVERSATION;
        }
        if history.steps == 0 || earlier.steps == 0 {
            history.origin = shared as u32;
        }
        history
    }

    pub fn record(
        &mut self,
        prompt: &Prompt,
        history: PromptHistory,
        session: Option<u64>,
        decode: RankId,
    ) {
        let late_blocks = prompt.blocks.get(FEWEST_BLOCKS - 1..).unwrap_or_default();
        if late_blocks.is_empty() && session.is_none() {
            return;
        }
        let number = self.next_number;
        self.next_number = number.wrapping_add(1);
        let answered = AnsweredPrompt {
            number,
            end: prompt.blocks.last().copied().unwrap_or_default(),
            blocks: prompt.blocks.len() as u32,
            whole: prompt.whole,
            length: prompt.length,
            branch: history.shared as u32,
            origin: history.origin,
            steps: history.steps,
            token_scale: history.token_scale,
            decode,
        };
        match self.prompts.get_mut(number as usize % PROMPTS_KEPT) {
            Some(oldest) => *oldest = answered,
            None => self.prompts.push(answered),
        }
        if self.slots.is_empty() {
            self.slots = vec![[0; 2]; SLOTS];
        }
        for key in late_blocks.iter().rev().take(BLOCKS_FILED).copied().chain(session) {
            self.slots[slot_of(key, SLOTS)] = [tag_of(key), number];
        }
    }
}
