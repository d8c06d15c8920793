//! What can be wrong with a pair, and how an operator is told of it.

use std::fmt;
use std::sync::Arc;
use std::time::Instant;

use serde::{Deserialize, Serialize};

use crate::fleet::{EngineKey, Instance, RankRef};
use crate::health::check::{Finding, Verdict};
use crate::moriio::Mode;

/// Two ranks, or with no `ranks` a whole link.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct PairId {
    pub prefill: EngineKey,
    pub decode: EngineKey,
    pub ranks: Option<(u32, u32)>,
}

impl PairId {
    pub fn of(prefill: &RankRef, decode: &RankRef) -> Self {
        let ranks = Some((prefill.rank, decode.rank));
        Self { ranks, ..Self::between(&prefill.instance, &decode.instance) }
    }

    pub fn between(prefill: &Instance, decode: &Instance) -> Self {
        Self { prefill: prefill.key, decode: decode.key, ranks: None }
    }

    pub fn link(self) -> Self {
        Self { ranks: None, ..self }
    }

    pub fn has(self, engine: EngineKey) -> bool {
        self.prefill == engine || self.decode == engine
    }
}

/// Why a pair gets no requests. The worst is last.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum Cause {
    Unproven,
    Failing,
    WrongText,
    /// One side has restarted, and the other still has its old handshake.
    Restart,
    /// Two decodes in turn have died as they read from its prefill.
    KillsDecodes,
}

impl Cause {
    pub const ALL: [Self; 5] =
        [Self::Unproven, Self::Failing, Self::WrongText, Self::Restart, Self::KillsDecodes];

    /// As `/workers` and metrics name it.
    pub fn name(self) -> &'static str {
        match self {
            Self::Unproven => "unproven",
            Self::Failing => "failing",
            Self::WrongText => "wrong_text",
            Self::Restart => "restart",
            Self::KillsDecodes => "kills_decodes",
        }
    }

    /// For clients, who are told no address.
    pub fn summary(self) -> &'static str {
        match self {
            Self::Unproven => "none has passed its first check yet",
            Self::Failing => "KV transfers fail; see /workers",
            Self::WrongText => "a check found wrong text; see /workers",
            Self::Restart => "an engine has restarted on the same handshake_port; see /workers",
            Self::KillsDecodes => "decodes die as they read from the prefill; see /workers",
        }
    }
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum FaultState {
    /// This many requests in a row have failed, too few to mean much. Only retries avoid it.
    Failed(u32),
    /// It is used only when there is no other, until a check has judged it.
    Suspect,
    Out(Cause),
}

#[derive(Debug, Clone, Copy)]
pub struct PairFault {
    pub state: FaultState,
    pub since: Instant,
    /// When to check it next.
    pub due: Option<Instant>,
    pub failed_checks: u32,
    /// The length of prompt that it must pass to come back.
    pub tokens: u64,
    /// It is out on the word of another replica.
    pub is_received: bool,
    /// It is out for what an earlier run of the proxy saved.
    pub is_restored: bool,
}

impl PairFault {
    pub fn new(state: FaultState, due: Option<Instant>, now: Instant) -> Self {
        Self {
            state,
            since: now,
            due,
            failed_checks: 0,
            tokens: 0,
            is_received: false,
            is_restored: false,
        }
    }

    pub fn cause(&self) -> Option<Cause> {
        if let FaultState::Out(cause) = self.state { Some(cause) } else { None }
    }
}

#[derive(Debug, Clone)]
pub struct BrokenPair {
    pub prefill: Arc<Instance>,
    pub decode: Arc<Instance>,
    /// `None` is every pair of their ranks.
    pub ranks: Option<(u32, u32)>,
    pub cause: Cause,
    pub is_restored: bool,
}

/// Names both addresses, the cause and the cure.
impl fmt::Display for BrokenPair {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let side = |instance: &Instance, rank: Option<u32>| {
            let rank = rank.filter(|_| instance.ranks > 1).map(|rank| format!(" rank {rank}"));
            let role = instance.registration.role.name();
            format!("{role} {}{}", instance.name(), rank.unwrap_or_default())
        };
        let prefill = side(&self.prefill, self.ranks.map(|(rank, _)| rank));
        let decode = side(&self.decode, self.ranks.map(|(_, rank)| rank));
        let (mover, peer) = match self.prefill.registration.mode {
            Mode::Read => ("decode", "prefill"),
            Mode::Write => ("prefill", "decode"),
        };
        write!(f, "{prefill} and {decode}: ")?;
        match self.cause {
            Cause::Unproven => write!(f, "not used until it has passed its first check"),
            Cause::Failing => write!(
                f,
                "KV transfers between them fail, so the pair is out until a check passes. See both \
                 logs and the network between them; a {peer} that has restarted needs a new \
                 handshake_port"
            ),
            Cause::WrongText => write!(
                f,
                "the pair returned wrong text, and is out until a check passes. Compare their \
                 models and flags, check the link, and run `moriio-proxy verify`"
            ),
            Cause::Restart => write!(
                f,
                "the {peer} has restarted on the same ports, and the {mover} still has its old \
                 handshake. Start the {peer} with a new handshake_port, or restart the {mover}"
            ),
            Cause::KillsDecodes => write!(
                f,
                "two decodes in turn have died as they read from this prefill, so no other is \
                 given its KV. See their logs, and restart the prefill"
            ),
        }
    }
}

/// A link that serves with no pass.
#[derive(Debug, Clone)]
pub struct DoubtedPair {
    pub prefill: Arc<Instance>,
    pub decode: Arc<Instance>,
    pub verdict: Verdict,
}

impl fmt::Display for DoubtedPair {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let why = match self.verdict.finding {
            _ if !self.prefill.serves_alone() => {
                "before vLLM 0.28 a WRITE prefill gives no answer to compare with"
            }
            Finding::Refused => {
                "the engines refuse its checks. If they need a key, set --engine-api-key"
            }
            _ => {
                "its answers differ from the prefill's own, but noise could explain that. `moriio-proxy verify` shows them"
            }
        };
        let (prefill, decode) = (self.prefill.name(), self.decode.name());
        write!(f, "prefill {prefill} and decode {decode} serve unproved: {why}")
    }
}
