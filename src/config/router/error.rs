//! Why a vllm-router command line is refused.

/// A flag or a habit from vllm-router or vLLM that is misused, or that cannot be honoured.
#[derive(Debug, thiserror::Error)]
pub enum RouterError {
    #[error("{flag} takes no value")]
    UnexpectedValue { flag: &'static str },
    #[error("{flag} needs a value")]
    MissingValue { flag: &'static str },
    #[error("{flag}: {reason}")]
    InvalidValue { flag: &'static str, reason: &'static str },
    /// vLLM's lists are spaced. clap would refuse one too, but would print its second key.
    #[error("{flag} takes one value; {cure}")]
    SpacedList { flag: String, cure: &'static str },
    #[error("`moriio-proxy` serves with no subcommand and no model, so leave out `serve`")]
    Serve,
    #[error("{flag} is refused: {reason}")]
    RefusedFlag { flag: &'static str, reason: &'static str },
    #[error("{flag} {value} is refused: {reason}")]
    RefusedValue { flag: &'static str, value: &'static str, reason: &'static str },
}
