//! Why settings could not be loaded. No message shows a key.

use std::io;
use std::path::PathBuf;
use std::sync::Arc;

use super::mistake::FileMistake;
use super::text::TextError;

#[derive(Debug, thiserror::Error)]
pub enum ConfigError {
    #[error("{0} is empty; give it a value, or unset it")]
    EmptyVariable(String),
    #[error("{name} is no setting, and without it {danger}; rename it to {meant}, or unset it")]
    MisspeltVariable { name: String, meant: String, danger: &'static str },
    #[error("cannot read {}: {source}", path.display())]
    UnreadableFile { path: PathBuf, source: io::Error },
    #[error("{} is not UTF-8 text; save it as UTF-8", path.display())]
    UndecodableFile { path: PathBuf },
    #[error("{} is empty; for the defaults, put `config_version = 1` in it", .0.display())]
    EmptyFile(PathBuf),
    #[error("there would be no {0} any more; if that is meant, restart the proxy")]
    LockLost(&'static str),
    #[error("{}, {source}", path.display())]
    InvalidFile { path: PathBuf, source: Box<FileMistake> },
    /// A file's value is checked whole, but a list setting then splits it at commas. So one part
    /// can still be refused when the sources are merged.
    #[error(transparent)]
    InvalidMerge(clap::Error),
    #[error("tls_cert and tls_key must be set together")]
    IncompleteTls,
    #[error("max_buffered_bytes must be at least max_payload_size")]
    BufferBelowPayload,
    #[error("set {setting} or {setting}_file, not both")]
    KeyAndKeyFile { setting: &'static str },
    #[error("{setting}_file {}: {source}", path.display())]
    UnreadableKeyFile { setting: &'static str, path: PathBuf, source: TextError },
    #[error("{setting}_file {}: {source}", path.display())]
    InvalidKeyFile { setting: &'static str, path: PathBuf, source: InvalidSecret },
    #[error("tenant {name}: {source}")]
    InvalidTenant { name: Arc<str>, source: Box<ConfigError> },
    #[error("it needs a key or a key_file")]
    NoTenantKey,
    #[error("tenant {0} has the same key as another tenant, api_key or admin_key")]
    SharedKey(Arc<str>),
    #[error("OPENAI_API_KEY: {0}")]
    InvalidOpenAiKey(#[source] InvalidSecret),
}

#[derive(Debug, thiserror::Error)]
#[error("expected one line of printable ASCII")]
pub struct InvalidSecret;
