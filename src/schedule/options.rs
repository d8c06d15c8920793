//! The settings that the scheduler goes by.

use std::time::Duration;

use super::targets::Targets;
use crate::fleet::Instance;
use crate::health::Pace;
use crate::moriio::DEFAULT_DEFER_TIMEOUT;
use crate::params::Params;

/// Under vllm-router's names.
#[derive(Debug, Clone, Copy, PartialEq, Eq, clap::ValueEnum)]
#[value(rename_all = "snake_case")]
pub enum Policy {
    /// Prefill by cached prefix and queued tokens, decode by fewest tokens
    CacheAware,
    /// Each rank in turn
    RoundRobin,
    /// Any rank
    Random,
    /// The less loaded of two random ranks
    PowerOfTwo,
    /// The same rank for the same session
    ConsistentHash,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, clap::ValueEnum)]
pub enum AppendOnDecode {
    /// When that is sooner, and delays the decode's other streams little
    Auto,
    /// Every turn gets a pair
    Never,
}

#[derive(Debug, Clone, Copy)]
pub struct Options {
    pub prefill_policy: Policy,
    pub decode_policy: Policy,
    pub append_on_decode: AppendOnDecode,
    pub max_queued: usize,
    pub max_sequences: Option<usize>,
    pub defer_timeout: Duration,
    pub checks: Pace,
    /// The strictest of anybody's.
    pub targets: Targets,
    pub params: Params,
}

impl Default for Options {
    fn default() -> Self {
        Self {
            prefill_policy: Policy::CacheAware,
            decode_policy: Policy::CacheAware,
            append_on_decode: AppendOnDecode::Auto,
            max_queued: usize::MAX,
            max_sequences: None,
            defer_timeout: DEFAULT_DEFER_TIMEOUT,
            checks: Pace::Never,
            targets: Targets::default(),
            params: Params::default(),
        }
    }
}

impl Options {
    /// Only `cache_aware` tracks prefixes, and only it holds requests back for a prefill.
    pub(super) fn is_cache_aware(&self) -> bool {
        self.prefill_policy == Policy::CacheAware
    }

    /// An append is weighed against a pair, which takes the indexes of both roles.
    pub(super) fn appends(&self) -> bool {
        self.append_on_decode == AppendOnDecode::Auto
            && self.is_cache_aware()
            && self.follows_conversations()
    }

    /// Only `cache_aware` tracks what decodes hold, and keeps a conversation on one.
    pub(super) fn follows_conversations(&self) -> bool {
        self.decode_policy == Policy::CacheAware
    }

    /// What a decode is known to take at once.
    pub fn max_sequences_of(&self, decode: &Instance) -> Option<u64> {
        self.max_sequences
            .or(decode.profile.flags.and_then(|flags| flags.max_sequences))
            .map(|x| x as u64)
    }
}
