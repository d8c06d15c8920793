//! Continues a stream on another engine, so that its client sees one answer.
//!
//! vLLM cannot resume a request. A *continuation* is a new one, whose prompt is the old prompt's
//! token ids and those of the output so far. The *cut* is where that output ends. In order:
//!
//! 1. `terms` says whether a request can be continued exactly.
//! 2. `transcript` reads each chunk on its way to the client, and keeps its ids.
//! 3. `cut` chooses the cut, and checks the continuation's first output.
//! 4. `continuation` makes the new request, and `splice` edits its chunks to follow on.

mod chunk;
mod continuation;
mod cut;
mod splice;
mod stops;
mod terms;
#[cfg(test)]
mod tests;
mod transcript;

pub(super) use continuation::Continued;
pub use cut::Cut;
pub use terms::Terms;
pub use transcript::{Relayed, Transcript};

/// Why a stream is continued.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Cause {
    Failure,
    /// It is silent, and its rank is hung or down.
    Stall,
    Drain,
}

impl Cause {
    pub const ALL: [Self; 3] = [Self::Failure, Self::Stall, Self::Drain];

    pub fn name(self) -> &'static str {
        match self {
            Self::Failure => "failure",
            Self::Stall => "stall",
            Self::Drain => "drain",
        }
    }
}

/// Why a stream is not continued.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Refusal {
    Route,
    /// Token ids cannot stand for the prompt, or the answer repeats it.
    Prompt,
    /// The sampler keeps state that a prompt does not restore.
    Sampling,
    Grammar,
    ToolCall,
    /// A parser keeps state that a prompt does not restore, or hides the text that stops match.
    Parser,
    NoIds,
    /// The ids do not end where the client's text does.
    UncleanCut,
    Version,
    /// The continuation did not follow on from the cut.
    Mismatch,
    Memory,
    TooOften,
    Poison,
    /// No engine took the continuation, or decoded its ids.
    NoEngine,
}

impl Refusal {
    pub const ALL: [Self; 14] = [
        Self::Route,
        Self::Prompt,
        Self::Sampling,
        Self::Grammar,
        Self::ToolCall,
        Self::Parser,
        Self::NoIds,
        Self::UncleanCut,
        Self::Version,
        Self::Mismatch,
        Self::Memory,
        Self::TooOften,
        Self::Poison,
        Self::NoEngine,
    ];

    pub fn name(self) -> &'static str {
        match self {
            Self::Route => "route",
            Self::Prompt => "prompt",
            Self::Sampling => "sampling",
            Self::Grammar => "grammar",
            Self::ToolCall => "tool_call",
            Self::Parser => "parser",
            Self::NoIds => "no_ids",
            Self::UncleanCut => "unclean_cut",
            Self::Version => "version",
            Self::Mismatch => "mismatch",
            Self::Memory => "memory",
            Self::TooOften => "too_often",
            Self::Poison => "poison",
            Self::NoEngine => "no_engine",
        }
    }
}
