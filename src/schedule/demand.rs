//! What a request asks of the scheduler, and what it is given.

use std::fmt::Debug;
use std::sync::Arc;
use std::time::{Duration, Instant};

use xxhash_rust::xxh3::xxh3_64;

use super::reason::Reason;
use super::targets::Targets;
use crate::attempt::Ticket;
use crate::cache::Head;
use crate::fleet::{Instance, InstanceId, RankRef};
use crate::health::Need;
use crate::moriio::Role;
use crate::openai::Prompt;

/// `max_tokens` is only a ceiling, and clients that set a high one seldom come near it.
const LONGEST_EXPECTED_OUTPUT: u64 = 4096;
const DEFAULT_EXPECTED_OUTPUT: u64 = 256;

/// The same for one name, through reloads and on every replica. The default is no tenant.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct TenantId(pub u64);

impl TenantId {
    pub fn of(name: &str) -> Self {
        Self(xxh3_64(name.as_bytes()))
    }
}

/// Whose a request is, and how it ranks against others.
#[derive(Debug, Clone, Copy, PartialEq)]
pub struct Precedence {
    /// As in vLLM, the lowest goes first.
    pub priority: i32,
    pub tenant: TenantId,
    pub weight: f64,
    /// Names the request, if this is one of several sequences of it.
    pub batch: Option<u64>,
}

impl Default for Precedence {
    fn default() -> Self {
        Self { priority: 0, tenant: TenantId::default(), weight: 1.0, batch: None }
    }
}

/// A way to serve a request.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Shape {
    /// A prefill rank computes the prompt, and hands it to a decode rank.
    Pair,
    /// One rank of this role does everything, with no transfer.
    Single(Role),
}

/// Which of the compatible pairs can serve one request.
///
/// It is asked about one example of each class of instances. So it may go by the mode, TP and DP
/// sizes, capabilities, context length and speculation, but not by an address or an id.
pub trait PairRule: Send + Sync + Debug {
    fn allows(&self, prefill: &Instance, decode: &Instance) -> bool;
}

/// Where a request must run. It is placed at once, whatever the load, and drained or not.
#[derive(Debug, Clone)]
pub enum Pin {
    Pair {
        prefill: RankRef,
        decode: RankRef,
    },
    /// This rank, alone.
    Rank(RankRef),
    /// The best rank of this instance, alone.
    Instance(Arc<Instance>),
}

/// What a request needs.
#[derive(Debug, Clone)]
pub struct Demand {
    pub model: Option<Arc<str>>,
    pub precedence: Precedence,
    pub targets: Targets,
    pub prompt: Prompt,
    /// `None` until the scheduler has asked for it.
    pub head: Option<Head>,
    /// What `consistent_hash` goes by. It may be a user, or the prompt itself.
    pub session: u64,
    /// The client's name for one conversation. Only a hint.
    pub conversation: Option<u64>,
    /// The output that it is expected to hold.
    pub output_tokens: u64,
    /// Its reply shows when its first token is made.
    pub shows_first_token: bool,
    /// In order of preference. The first that some serving ranks can take is used, however busy
    /// they are. `Pair` is passed over only if there are pairs and `pair_rule` allows none.
    pub shapes: &'static [Shape],
    pub pair_rule: Option<Arc<dyn PairRule>>,
    pub pin: Option<Pin>,
    /// One entry for each time that an instance has failed it.
    pub avoid: Vec<InstanceId>,
    /// It has had its turn in the queue.
    pub retry: bool,
}

impl Demand {
    /// Requests that began at different times are on average half done. Those of one burst reach
    /// their ends together, and a full decode then preempts some, as one plain vLLM would.
    pub fn expected_output(max_tokens: Option<u64>) -> u64 {
        max_tokens.map_or(DEFAULT_EXPECTED_OUTPUT, |x| x.div_ceil(2).min(LONGEST_EXPECTED_OUTPUT))
    }

    pub(super) fn need(&self, now: Instant) -> Need<'_> {
        Need {
            tokens: self.prompt.tokens,
            is_retry: self.retry,
            avoid: &self.avoid,
            may_wait: false,
            now,
        }
    }

    /// Only a check names its very ranks.
    pub(super) fn is_check(&self) -> bool {
        matches!(self.pin, Some(Pin::Pair { .. } | Pin::Rank(_)))
    }
}

#[derive(Debug, Clone)]
pub enum Assignment {
    Pair { prefill: RankRef, decode: RankRef },
    Single { rank: RankRef },
}

impl Assignment {
    /// As clients, logs and metrics name it.
    pub fn shape_name(&self) -> &'static str {
        match self {
            Self::Pair { .. } => "pair",
            Self::Single { rank } => rank.instance.registration.role.name(),
        }
    }
}

#[derive(Debug, Clone)]
pub struct Placement {
    pub ticket: Ticket,
    pub assignment: Assignment,
    pub reason: Reason,
    /// If it waited, that was for room on a decode.
    pub awaited_decode: bool,
    pub prompt_tokens: u64,
    pub expected_hit_tokens: u64,
    /// Those that an earlier prompt had too, on any rank.
    pub reusable_tokens: u64,
    /// For an appended turn: with no first token after this long, its decode lacked it or is stuck.
    pub patience: Option<Duration>,
    /// The longest prompt that its pair's checks cover. `prompt_tokens` is only an estimate.
    pub longest_prompt: u64,
    /// Names the prefix cache that its decode must use, if not the usual one.
    pub decode_cache: Option<u64>,
    /// Why it waited, and the scores of its best candidates. Empty unless the log is at debug level.
    pub explanation: String,
}

#[derive(Debug)]
pub enum Submitted {
    Placed(Placement),
    /// Its placement will come from `poll_placements`.
    Queued(Ticket),
    /// The same, and the second ticket has lost its place in a full queue to it.
    QueuedInPlaceOf(Ticket, Ticket),
    QueueFull,
    /// Submit it again with the `head` of this length, which is too slow to hash under a lock.
    NeedsHead(u64),
    /// A pinned rank is no longer in the fleet.
    PinGone,
}
