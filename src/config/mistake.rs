//! What is wrong in a config file, and where.

use std::error::Error;
use std::ops::Range;

use super::instances::InstanceProblem;

pub const FORMAT_VERSION: i64 = 1;

/// Each has its own series in the metrics, and each request's key is compared with all of theirs.
pub const MOST_TENANTS: usize = 1024;

/// What is wrong in a file, and where.
#[derive(Debug, thiserror::Error)]
#[error("line {line}{}: {problem}", key.as_ref().map(|key| format!(", key `{key}`")).unwrap_or_default())]
pub struct FileMistake {
    line: usize,
    key: Option<String>,
    #[source]
    problem: FileProblem,
}

#[derive(Debug, thiserror::Error)]
pub enum FileProblem {
    #[error("{}", .0.message())]
    Toml(#[source] Box<toml::de::Error>),
    #[error("this release reads `config_version = {FORMAT_VERSION}`")]
    OtherVersion,
    #[error("unknown table `{0}`; keys go at the top level")]
    UnknownTable(String),
    #[error("unknown key; did you mean `{nearest}`?")]
    MisspeltKey { nearest: String },
    #[error("unknown key; `moriio-proxy config` lists them all")]
    UnknownKey,
    #[error("expected a string, found {0}")]
    WrongType(&'static str),
    #[error("expected a single value")]
    NotSingle,
    #[error("{}", .0.source().map(ToString::to_string).unwrap_or_default())]
    InvalidValue(#[source] clap::Error),
    #[error("expected one of {}", .0.join(", "))]
    NotAChoice(Vec<String>),
    #[error(transparent)]
    Instance(InstanceProblem),
    #[error("a second [[tenant]] named {0}")]
    RepeatedTenant(String),
    #[error("a [[tenant]] needs either `key` or `key_file`")]
    TenantKeys,
    #[error("more than {MOST_TENANTS} tenants")]
    TooManyTenants,
}

impl FileMistake {
    pub fn at(text: &str, span: Range<usize>, problem: FileProblem) -> Self {
        let before = text.get(..span.start).unwrap_or_default();
        let line_start = before.rfind('\n').map_or(0, |end| end + 1);
        let line = text[line_start..].split(['\r', '\n']).next();
        let key = line.and_then(|line| line.split_once('=')).map(|(key, _)| key.trim().to_owned());
        // A line such as `api_key: c2VjcmV0cw==` has a secret before its first `=`.
        let key =
            key.filter(|key| key.bytes().all(|x| x.is_ascii_lowercase() || b"_-\"".contains(&x)));
        Self { line: before.matches('\n').count() + 1, key, problem }
    }

    pub fn from_toml(text: &str, mut error: toml::de::Error) -> Self {
        // The error carries the whole file, which may hold a key.
        error.set_input(None);
        Self::at(text, error.span().unwrap_or(0..0), FileProblem::Toml(Box::new(error)))
    }
}
