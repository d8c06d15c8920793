//! What one replica sends another. It has hashes and counts, and no text.

use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::attempt::Progress;
use crate::fleet::EngineKey;
use crate::health::{PairId, PairNews};
use crate::schedule::Booking;

/// The first 16 MiB of a prompt, which is about four million tokens.
pub const MOST_BLOCKS_SENT: usize = 1 << 14;

/// Names one run of one replica.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct ReplicaId(pub u64);

/// Where a batch of hints stands among those that one replica sends to another.
#[derive(Debug, Clone, Copy, Serialize, Deserialize)]
pub struct Position {
    pub from: ReplicaId,
    /// One more than that of the batch before it, unless something was left out.
    pub number: u64,
    /// It starts a recap, which takes the place of all before it.
    pub starts_recap: bool,
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Placed {
    /// The replica that placed it, and its ticket there.
    pub id: (ReplicaId, u64),
    /// Its prefill and its decode.
    pub ranks: [Option<(EngineKey, u32)>; 2],
    pub booking: Booking,
}

impl Placed {
    pub fn engines(&self) -> impl Iterator<Item = EngineKey> {
        self.ranks.iter().flatten().map(|(engine, _)| *engine)
    }
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub enum Hint {
    Placed(Box<Placed>),
    /// Of the sender's request with this ticket, this long after its placement.
    Step(u64, Progress, Duration),
    /// A request that was answered and is over, for a replica that catches up.
    Past(Box<Placed>),
    /// This decode may hold wrong KV.
    Spoiled(EngineKey),
    PrefixesReset,
    Pair(PairId, PairNews),
}

impl Hint {
    pub fn is_valid(&self) -> bool {
        match self {
            Self::Placed(x) | Self::Past(x) => {
                x.booking.prompt.blocks.len() <= MOST_BLOCKS_SENT && x.booking.is_valid()
            }
            Self::Pair(_, news) => news.is_valid(),
            _ => true,
        }
    }
}
