//! What callers tell the scheduler. Nothing else changes its state.

use std::ops::Range;
use std::time::Instant;

use super::pairs::{Check, Verdict};
use super::{RankRef, Ticket};
use crate::fleet::{EngineReport, InstanceId, Member};
use crate::moriio::Role;
use crate::openai::PromptUsage;

/// A step in the life of one request.
#[derive(Debug, Clone, Copy, PartialEq)]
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
    /// What the reply to an appended turn says of its prompt. It follows `FirstOutput`.
    Counted(PromptUsage),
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

#[derive(Debug)]
pub enum Event<'a> {
    Request(Ticket, Progress),
    /// A member is new, or has changed. One that replaces another follows that one's removal.
    MemberChanged(&'a Member),
    MemberRemoved(InstanceId),
    /// The engine wrote `report` at some time in `read`.
    Report {
        instance: InstanceId,
        report: &'a EngineReport,
        read: Range<Instant>,
    },
    /// A leg failed through the fault of this rank.
    RankFailed(&'a RankRef),
    /// A transfer failed in a way that either rank could have caused.
    PairFailed {
        prefill: &'a RankRef,
        decode: &'a RankRef,
    },
    Checked(&'a Check, Verdict),
    /// An operator's own check has ended.
    Verified {
        prefill: &'a RankRef,
        decode: &'a RankRef,
        verdict: Verdict,
    },
    /// Time to look for ranks that have hung. It should come a few times a second.
    Tick,
    /// The engines were told to empty their prefix caches.
    PrefixesReset,
}
