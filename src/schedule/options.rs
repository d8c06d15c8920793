//! The settings that the scheduler goes by.

use std::time::Duration;

use super::Policy;
use super::decode_load::DecodeLimits;

#[derive(Debug, Clone, Copy)]
pub struct Options {
    pub prefill_policy: Policy,
    pub decode_policy: Policy,
    pub max_queued: usize,
    pub(super) decode: DecodeLimits,
}

impl Options {
    pub fn new(
        (prefill_policy, decode_policy): (Policy, Policy),
        max_queued: usize,
        max_sequences: Option<usize>,
        defer_timeout: Duration,
    ) -> Self {
        let decode = DecodeLimits { max_sequences, patience: defer_timeout / 12 };
        Self { prefill_policy, decode_policy, max_queued, decode }
    }

    /// Only `cache_aware` tracks prefixes, and only it holds requests back for a prefill.
    pub(super) fn is_cache_aware(&self) -> bool {
        self.prefill_policy == Policy::CacheAware
    }

    /// Only `cache_aware` tracks what decodes hold, and keeps a conversation on one.
    pub fn follows_conversations(&self) -> bool {
        self.decode_policy == Policy::CacheAware
    }
}
