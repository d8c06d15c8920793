//! What one scheduler tells another. It has hashes and counts, and no text.

use std::sync::Arc;
use std::time::Duration;

use serde::{Deserialize, Deserializer, Serialize, Serializer};

use crate::cache::Lineage;
use crate::fleet::EngineName;
use crate::openai::{Basis, Prompt};
use crate::schedule::token_scales::BELIEVABLE;
use crate::schedule::{Cause, MOST_CHECKED_TOKENS, RankRef};

/// The first 16 MiB of a prompt, which is about four million tokens.
pub const MOST_BLOCKS: usize = 1 << 14;
/// No prompt takes an engine that works longer than this.
const LONGEST_APPEND_SECONDS: f32 = 600.0;

/// Names one run of one replica.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct ReplicaId(pub u64);

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct RankName {
    pub engine: EngineName,
    pub rank: u32,
}

impl RankName {
    pub fn of(at: &RankRef) -> Self {
        Self { engine: EngineName::of(&at.instance), rank: at.rank }
    }
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub struct PairName {
    pub prefill: EngineName,
    pub decode: EngineName,
    /// `None` is every pair of their ranks.
    pub ranks: Option<(u32, u32)>,
}

/// The seconds that an appended turn takes of its decode, and of that decode's budget for delays.
#[derive(Debug, Clone, Copy, Serialize, Deserialize)]
pub struct AppendCost {
    pub compute: f32,
    pub delay: f32,
}

impl AppendCost {
    pub fn new(compute: f64, delay: f64) -> Self {
        let within = |x: f64, least: f32| (x as f32).max(least).min(LONGEST_APPEND_SECONDS);
        Self { compute: within(compute, 0.0), delay: within(delay, -LONGEST_APPEND_SECONDS) }
    }
}

#[derive(Debug, Clone, Copy, Serialize, Deserialize)]
pub struct DecodeUse {
    pub rank: RankName,
    pub output_tokens: u32,
    /// The blocks of a prefix that the rank holds once for all.
    pub hot: u16,
    pub lineage: Lineage,
    /// A hash of the client's name for the conversation.
    pub conversation: Option<u64>,
    pub append: Option<AppendCost>,
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Placed {
    /// The replica that placed it, and its ticket there.
    pub id: (ReplicaId, u64),
    #[serde(serialize_with = "write_blocks", deserialize_with = "read_blocks")]
    pub blocks: Arc<Vec<u64>>,
    pub whole: u64,
    pub length: u32,
    pub is_exact: bool,
    pub nominal_tokens: u32,
    pub tokens: u32,
    pub priority: i32,
    pub is_check: bool,
    pub prefill: Option<RankName>,
    pub decode: Option<DecodeUse>,
}

fn write_blocks<S: Serializer>(blocks: &[u64], serializer: S) -> Result<S::Ok, S::Error> {
    serializer.collect_seq(blocks.iter().take(MOST_BLOCKS))
}

fn read_blocks<'a, D: Deserializer<'a>>(deserializer: D) -> Result<Arc<Vec<u64>>, D::Error> {
    Vec::deserialize(deserializer).map(Arc::new)
}

impl Placed {
    pub fn ranks(&self) -> impl Iterator<Item = RankName> + use<> {
        self.prefill.into_iter().chain(self.decode.map(|decode| decode.rank))
    }

    pub fn prompt(&self) -> Prompt {
        Prompt {
            blocks: self.blocks.clone(),
            whole: self.whole,
            length: self.length.into(),
            basis: if self.is_exact { Basis::Exact } else { Basis::Text },
            nominal_tokens: self.nominal_tokens.max(1).into(),
            tokens: self.tokens.max(1).into(),
        }
    }

    fn is_valid(&self) -> bool {
        let is_cost = |cost: AppendCost| {
            cost.compute >= 0.0
                && [cost.compute, cost.delay].iter().all(|x| x.abs() <= LONGEST_APPEND_SECONDS)
        };
        let is_use = |x: DecodeUse| x.lineage.is_valid(BELIEVABLE) && x.append.is_none_or(is_cost);
        self.blocks.len() <= MOST_BLOCKS && self.decode.is_none_or(is_use)
    }
}

/// The kinds of `Progress` that change a request's load.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub enum Step {
    Prefilled {
        tokens: Option<u32>,
        cached: Option<u32>,
        /// From its placement.
        took: Duration,
    },
    Rejected,
    SentEarly,
    HandedOff,
    FirstOutput,
    Unread,
    PrefillEnded,
    DecodeEnded,
    /// It holds nothing any more.
    Over,
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub enum Hint {
    Placed(Box<Placed>),
    /// Of the teller's request with this ticket.
    Step(u64, Step),
    /// A request that was answered and is over, for a replica that catches up.
    Past(Box<Placed>),
    /// This decode may hold wrong KV.
    Spoiled(RankName),
    PrefixesReset,
    /// The two have shaken hands.
    Met(PairName),
    Broken {
        pair: PairName,
        cause: Cause,
        /// The length of prompt that it must pass to come back.
        tokens: u64,
        age: Duration,
        /// False if a check could kill an engine, or only an operator's can clear it.
        may_check: bool,
    },
    /// The teller no longer has the pair out, for whatever reason.
    Withdrawn(PairName),
    Passed {
        pair: PairName,
        tokens: u64,
        fills_context: bool,
        age: Duration,
    },
}

impl Hint {
    pub fn is_valid(&self) -> bool {
        match self {
            Self::Placed(placed) | Self::Past(placed) => placed.is_valid(),
            Self::Broken { cause, tokens, .. } => {
                *cause != Cause::Unproven && *tokens <= MOST_CHECKED_TOKENS
            }
            _ => true,
        }
    }
}
