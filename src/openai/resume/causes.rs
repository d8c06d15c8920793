//! Why a stream is continued, or is not.

/// Why a stream is continued.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum ResumeCause {
    Failure,
    /// It is silent, and its rank is hung or down.
    Stall,
    Drain,
}

impl ResumeCause {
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
pub enum ResumeRefusal {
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

impl ResumeRefusal {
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
