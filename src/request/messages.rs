//! What goes into a sequence's machine, and what comes out.

use std::net::SocketAddr;
use std::time::{Duration, Instant};

use super::{Blame, Failure, LegError, Reply};
use crate::attempt::{Progress, Ticket};
use crate::error::ApiError;
use crate::fleet::RankRef;
use crate::moriio::{HandoffError, RequestId, Role};
use crate::openai::{Leg, PrefillUsage, PromptUsage, Sequence};
use crate::schedule::{Assignment, Demand, Placement};

/// An attempt is known by its ticket from the scheduler, and has at most one leg for each role.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct LegId {
    pub ticket: Ticket,
    pub role: Role,
}

#[derive(Debug)]
pub enum Output {
    Whole(Reply),
    /// A stream has shown its first token. The driver holds it, and closes it unless the same
    /// input leads to an [`Action::Answer`].
    Stream,
}

#[derive(Debug)]
pub enum Unplaced {
    /// No instance lists the model. The error is the proxy's own 404.
    UnknownModel(ApiError),
    Refused(ApiError),
}

#[derive(Debug)]
pub enum Input {
    Placed(Placement),
    Unplaced(Unplaced),
    /// The reply to an [`Action::Ask`].
    Told(bool),
    /// An [`Action::Blame`] has taken effect.
    Blamed,
    Connected(LegId),
    /// A leg gave its output or failed, or its connection could not be made.
    LegEnded(LegId, Result<Output, LegError>),
    /// The time that `poll_timeout` gave has come. One that is early does no harm.
    Timeout,
    /// Some attempt may be waiting on a rank that is lost. One that is not for this does no harm.
    MayBeLost,
    ClientLeft,
}

/// A call to an engine that holds no blocks, and whose reply is yes or no.
#[derive(Debug, Clone)]
pub enum Question {
    /// Does the vocabulary of any of these have this id?
    HasToken(Vec<RankRef>, u32),
    /// Does it still list the request's model?
    HasModel(RankRef),
    /// Does the request pass its validation?
    Renders(RankRef),
}

/// A way of freeing the blocks of a transfer that no client waits for.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Release {
    /// A frame that tells prefill that nobody will collect them.
    Frame,
    /// A frame that tells a WRITE decode that nobody will fill them.
    WriteFailed,
    /// A one-token decode leg that collects them, and whose answer is dropped.
    DiscardedDecode,
}

impl Release {
    pub const ALL: [Self; 3] = [Self::Frame, Self::WriteFailed, Self::DiscardedDecode];

    /// A metric label.
    pub fn name(self) -> &'static str {
        match self {
            Self::Frame => "release",
            Self::WriteFailed => "write_failed",
            Self::DiscardedDecode => "discarded_decode",
        }
    }
}

#[derive(Debug)]
pub struct Answered {
    /// A stream keeps this leg's share of the load until it ends, and the driver must free it.
    pub leg: LegId,
    pub rank: RankRef,
    /// The id that the engine wrote into the answer.
    pub id: RequestId,
    pub output: Output,
    /// `None` until an [`Action::Confirm`], since a WRITE stream can begin before prefill replies.
    pub prefill_usage: Option<PrefillUsage>,
}

/// A leg that an engine had been sent, and had not answered.
#[derive(Debug, Clone)]
pub struct SentLeg {
    pub rank: RankRef,
    pub sent: Instant,
}

/// What a failed attempt says of its ranks.
#[derive(Debug)]
pub struct Accusation {
    pub at: RankRef,
    pub blame: Option<Blame>,
    /// The prefill, where the blame is shared.
    pub partner: Option<RankRef>,
    /// These may have killed their engines, which are asked whether they live.
    pub suspects: Vec<SentLeg>,
}

/// For logs and metrics only.
#[derive(Debug)]
pub enum Note {
    Placed {
        placement: Placement,
        waited: Duration,
    },
    Attempt {
        id: RequestId,
        assignment: Assignment,
    },
    Prefilled {
        at: RankRef,
        usage: PromptUsage,
        took: Duration,
    },
    /// From prefill's reply to a stream's first token.
    FirstToken {
        prefill: RankRef,
        decode: RankRef,
        took: Duration,
    },
    LegFailed {
        at: RankRef,
        reason: String,
    },
    Retry {
        cause: &'static str,
    },
    Released(Release),
}

#[derive(Debug)]
pub enum Action {
    /// Leads to `Placed` or `Unplaced`.
    Submit(Demand),
    /// Leads to `Told`.
    Ask(Question),
    /// Takes back a `Submit` or an `Ask`.
    Withdraw,
    /// Leads to `Connected` or `LegEnded`.
    Connect(LegId, RankRef),
    /// On the leg's connection. Leads to `LegEnded`.
    Send {
        leg: LegId,
        to: RankRef,
        id: RequestId,
        sequence: Sequence,
        body: Leg,
    },
    /// Drops the leg's connection, if it has one, which aborts it. No input for it follows.
    Close(LegId),
    /// Sends a ZMQ frame to each of a rank's notify ports.
    Notify {
        endpoints: Vec<SocketAddr>,
        frame: Vec<u8>,
    },
    /// The same at a later time, which the machine does not wait for, unless that engine has died.
    NotifyLater {
        at: Instant,
        to: RankRef,
        frame: Vec<u8>,
    },
    /// Tells the scheduler.
    Report(Ticket, Progress),
    /// Leads to `Blamed`.
    Blame(Box<Accusation>),
    /// Shown in the instance's status.
    Warn(RankRef, String),
    /// A client that stays gets exactly one `Answer` or `Fail`.
    Answer(Box<Answered>),
    Fail(Failure),
    /// What prefill replied, to a stream that is already running.
    Confirm(Result<PrefillUsage, HandoffError>),
    Note(Note),
}
