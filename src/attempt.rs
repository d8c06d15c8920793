//! Where one placed request is in its life. Load and health both go by these stages.

use std::time::Instant;

use serde::{Deserialize, Serialize};

use crate::fleet::RankId;
use crate::moriio::Role;
use crate::openai::PromptUsage;

/// Names one submitted demand, from the queue until it has given back all that it holds.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct Ticket(pub u64);

/// A step in the life of one request.
#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize)]
pub enum Progress {
    /// The prefill leg has handed over, which frees the prefill's share and counts as a success.
    Prefilled(PromptUsage),
    /// An engine refused the prompt with a 4xx, so it cached nothing. This frees nothing.
    Rejected,
    /// In WRITE, the decode leg was sent while prefill still runs.
    DecodeSentEarly,
    /// The decode has its leg, and the prefill is done.
    HandedOff { streamed: bool },
    /// The first output of the decode, or of the single rank. It shows that a transfer worked.
    FirstOutput,
    /// A stream has given more tokens lately.
    Advanced,
    /// Word of its prefill was held up between replicas, so its time shows nothing of the rank.
    Delayed,
    /// An appended turn has outlasted its placement's `patience`. This frees nothing.
    NotHeld,
    /// A READ decode may have read blocks that prefill had freed, over those in its own cache.
    CacheSpoiled,
    /// Its client has stopped reading, so the engine has probably finished. It no longer holds
    /// back others or counts as running, but drain still waits for it.
    Unread,
    /// Frees that role's share, if it is still held. A single request has the role of its rank.
    Ended(Role),
    /// The same, for an answer that ran to its end. It counts as a success.
    Completed(Role),
    /// Takes it out of the queue, or frees all that it still holds.
    Cancelled,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Origin {
    Own,
    /// The same, on ranks that it named itself.
    Pinned,
    /// It counts as load, but proves no hand-off and no hang, as word of it may be lost.
    Replica,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum LegStage {
    /// Its decode keeps room for it while prefill runs.
    Reserved,
    /// In WRITE, it waits in the decode meanwhile.
    Early,
    HandedOff {
        streamed: bool,
    },
    /// Its rank has a prompt to compute.
    Computing,
    /// It has given output.
    Running,
    /// Its client has stopped reading, so the engine has probably finished it.
    Unread,
    /// Also where there is no such leg.
    Over,
}

#[derive(Debug, Clone, Copy)]
pub struct Attempt {
    pub ticket: Ticket,
    pub origin: Origin,
    pub prefill: Option<RankId>,
    pub decode: Option<RankId>,
    /// Its whole prompt, cached or not.
    pub tokens: u64,
    pub placed: Instant,
    /// When its decode was handed the KV, or else when it was placed.
    pub sent: Instant,
    pub prefill_stage: LegStage,
    pub decode_stage: LegStage,
}

impl Attempt {
    pub fn new(
        ticket: Ticket,
        origin: Origin,
        [prefill, decode]: [Option<RankId>; 2],
        tokens: u64,
        now: Instant,
    ) -> Self {
        let prefill_stage = prefill.map_or(LegStage::Over, |_| LegStage::Computing);
        let decode_stage = match (prefill, decode) {
            (_, None) => LegStage::Over,
            (None, _) => LegStage::Computing,
            _ => LegStage::Reserved,
        };
        Self {
            ticket,
            origin,
            prefill,
            decode,
            tokens,
            placed: now,
            sent: now,
            prefill_stage,
            decode_stage,
        }
    }

    pub fn after(self, progress: Progress, now: Instant) -> Self {
        use LegStage::*;
        let next = |role, stage| match (progress, stage) {
            (Progress::Cancelled, _) | (_, Over) => Over,
            (Progress::Ended(ended) | Progress::Completed(ended), _) if ended == role => Over,
            (Progress::Prefilled(_), _) if role == Role::Prefill => Over,
            // The rest is of the rank that generates.
            _ if role == Role::Prefill && self.decode.is_some() => stage,
            (Progress::Unread, _) | (_, Unread) => Unread,
            // In WRITE, a decode's output can come before the prefill's reply and its hand-off.
            (Progress::FirstOutput, _) | (_, Running) => Running,
            (Progress::DecodeSentEarly, Reserved) => Early,
            (Progress::HandedOff { streamed }, Reserved | Early) => HandedOff { streamed },
            _ => stage,
        };
        let prefill_stage = next(Role::Prefill, self.prefill_stage);
        let decode_stage = next(Role::Decode, self.decode_stage);
        let is_sent = decode_stage != self.decode_stage && matches!(decode_stage, HandedOff { .. });
        Self { prefill_stage, decode_stage, sent: if is_sent { now } else { self.sent }, ..self }
    }

    /// The rank that is to generate its answer, and the stage of that leg.
    pub fn generator(&self) -> Option<(RankId, LegStage)> {
        self.decode
            .map(|x| (x, self.decode_stage))
            .or(self.prefill.map(|x| (x, self.prefill_stage)))
    }

    pub fn is_over(&self) -> bool {
        [self.prefill_stage, self.decode_stage] == [LegStage::Over; 2]
    }
}
