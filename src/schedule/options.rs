//! The settings that the scheduler goes by.

use std::time::Duration;

use super::decode_load::DecodeLimits;
use super::{Pace, Policy};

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
    pub checks: Pace,
    /// The operator's setting. `decode` follows the prefills' own.
    pub(super) defer_timeout: Duration,
    pub(super) decode: DecodeLimits,
}

impl Options {
    pub fn new(
        (prefill_policy, decode_policy): (Policy, Policy),
        append_on_decode: AppendOnDecode,
        max_queued: usize,
        max_sequences: Option<usize>,
        defer_timeout: Duration,
    ) -> Self {
        let decode = DecodeLimits::new(max_sequences, defer_timeout);
        Self {
            prefill_policy,
            decode_policy,
            append_on_decode,
            max_queued,
            checks: Pace::Never,
            defer_timeout,
            decode,
        }
    }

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
}
