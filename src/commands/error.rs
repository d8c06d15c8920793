//! Why a subcommand failed.

use std::error::Error;
use std::io;
use std::path::PathBuf;

use super::demo::DemoError;
use super::remote::RemoteError;
use crate::config::{ConfigError, RouterError};

#[derive(Debug, thiserror::Error)]
pub enum CommandError {
    /// A mistake in a flag. clap also reports `--help` and `--version` this way.
    #[error(transparent)]
    Usage(#[from] clap::Error),
    #[error(transparent)]
    Config(ConfigError),
    /// The proxy or its telemetry could not start.
    #[error(transparent)]
    Start(Box<dyn Error + Send + Sync>),
    /// The system refused a thread or a runtime.
    #[error("cannot start: {0}")]
    Runtime(#[source] io::Error),
    #[error(transparent)]
    Remote(#[from] RemoteError),
    #[error(transparent)]
    Demo(#[from] DemoError),
    #[error("cannot write the man pages to {}: {source}", folder.display())]
    ManPages { folder: PathBuf, source: io::Error },
    #[error("the proxy's answer is not one that this version reads: {0}")]
    UnexpectedStatus(#[source] serde_json::Error),
    #[error("{address} is still draining, with {requests} requests left")]
    StillDraining { address: String, requests: usize },
    #[error("there is no pair to verify: {}", problems.join("; "))]
    NoPair { problems: Vec<String> },
}

impl From<ConfigError> for CommandError {
    fn from(error: ConfigError) -> Self {
        match error {
            ConfigError::InvalidMerge(error) => Self::Usage(error),
            error => Self::Config(error),
        }
    }
}

/// To the user, vllm-router's flags are flags like any other, so a mistake in one exits alike.
impl From<RouterError> for CommandError {
    fn from(error: RouterError) -> Self {
        Self::Usage(clap::Error::raw(clap::error::ErrorKind::InvalidValue, format!("{error}\n")))
    }
}
