//! Why a subcommand failed.

use std::error::Error;
use std::io;
use std::path::PathBuf;

use http::StatusCode;

use super::remote::{RemoteError, root_cause};
use crate::config::{ConfigError, RouterError};
use crate::request::is_refusal;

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
    #[error("{0}{cure}", cure = remote_cure(.0))]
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

/// The proxy's own messages speak of headers, and a subcommand has flags.
fn remote_cure(error: &RemoteError) -> &'static str {
    let is_refusal = |error: &reqwest::Error| {
        let mut causes = std::iter::successors(error.source(), |cause| (*cause).source());
        causes.any(|cause| cause.downcast_ref().is_some_and(is_refusal))
    };
    match error {
        RemoteError::Refused { status: StatusCode::UNAUTHORIZED, message } => {
            match message.contains("admin key") {
                true => " Here, that is --admin-key or MORIIO_PROXY_ADMIN_KEY.",
                false => {
                    " Here, that is --api-key or MORIIO_PROXY_API_KEY, and --admin-key will do too."
                }
            }
        }
        // A proxy's own 404 is a sentence, and this is the reason phrase or nothing.
        RemoteError::Refused { status: StatusCode::NOT_FOUND, message }
            if !message.contains('.') =>
        {
            ". --url must be the proxy's address, not an engine's"
        }
        RemoteError::Unreachable { source, .. } if is_refusal(source) => {
            ", or start one there with `moriio-proxy`"
        }
        RemoteError::Unreachable { source, .. } if !source.is_connect() => {
            ", which must have the proxy's scheme and its --port, not its discovery port"
        }
        _ => "",
    }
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

#[derive(Debug, thiserror::Error)]
pub enum DemoError {
    #[error("the demo serves plain HTTP only; leave out tls_cert and tls_key")]
    Tls,
    #[error("cannot start the simulated fleet: {0}")]
    Fleet(#[source] std::io::Error),
    #[error("the simulated fleet did not register; does --allow-instance cover 127.0.0.1?")]
    NotRegistered,
    #[error(transparent)]
    Remote(#[from] RemoteError),
    #[error("{}", root_cause(.0))]
    UnreadableReply(#[source] reqwest::Error),
    #[error("the answer is wrong: one plain instance says {expected:?}")]
    WrongAnswer { expected: String },
}
