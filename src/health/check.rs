//! A request that the proxy sends of its own, and what comes of it.

use std::time::Duration;

use crate::fleet::RankRef;

/// The short prompt has at least this many tokens.
pub const SHORT_PROMPT_TOKENS: u64 = 192;
/// Three prefill chunks of 8,192 tokens, or two of 16,384.
pub const LONG_PROMPT_TOKENS: u64 = 17_000;
/// Bounds the memory that a prompt takes.
pub const MOST_CHECKED_TOKENS: u64 = 10_000_000;

/// A request of the proxy's own.
#[derive(Debug, Clone)]
pub enum Check {
    Pair {
        prefill: RankRef,
        decode: RankRef,
        depth: Depth,
        /// The pair is out for wrong text, so it is for the pair to show that it is mended.
        is_retrial: bool,
    },
    /// Any answer at all shows that its instance works.
    Rank(RankRef),
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Depth {
    /// One short request, whose text is not judged.
    Completes,
    Short,
    /// A prompt of this many tokens, or the longest that fits.
    Long(u64),
}

impl Depth {
    /// The least that judges the text of a prompt of `tokens`.
    pub fn covering(tokens: u64) -> Self {
        match tokens {
            ..=SHORT_PROMPT_TOKENS => Self::Short,
            _ => Self::Long(tokens.min(MOST_CHECKED_TOKENS)),
        }
    }

    pub fn tokens(self) -> u64 {
        match self {
            Self::Completes => 0,
            Self::Short => SHORT_PROMPT_TOKENS,
            Self::Long(tokens) => tokens,
        }
    }
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Finding {
    Sound,
    WrongText,
    Failed,
    /// It could not run this time, as when an engine is busy.
    Inconclusive,
    /// The KV got across, and the answers are too noisy to judge.
    Unclear,
    /// It cannot run on these engines, as when they refuse the proxy's key.
    Refused,
}

#[derive(Debug, Clone, Copy)]
pub struct Verdict {
    pub finding: Finding,
    /// The length of prompt that was asked for. It is 0 if no text was judged.
    pub tokens: u64,
    /// The engines take none so long, so it had the longest that they do.
    pub fills_context: bool,
    /// The most that it took of either engine's time.
    pub cost: Duration,
}

impl Verdict {
    pub fn new(finding: Finding, tokens: u64) -> Self {
        Self { finding, tokens, fills_context: false, cost: Duration::ZERO }
    }

    pub fn is_long(&self) -> bool {
        self.tokens > SHORT_PROMPT_TOKENS
    }

    /// The longest prompt that it speaks for.
    pub fn reach(&self) -> u64 {
        if self.fills_context || self.tokens >= MOST_CHECKED_TOKENS {
            u64::MAX
        } else {
            self.tokens
        }
    }
}
