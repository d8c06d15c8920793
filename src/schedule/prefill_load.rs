//! The work outstanding on one prefill rank.

use std::collections::BTreeMap;
use std::ops::Range;
use std::time::Instant;

use super::pace::Pace;
use super::workers::Load;
use crate::cache::CacheId;
use crate::cache::PrefixIndex;

/// Until a rank's replies say otherwise, and for good if they never tell of cache hits.
const FIRST_RETENTION: f64 = 0.5;
/// Some conversations always go back, so that a rank whose cache has grown can show it.
const LEAST_RETENTION: f64 = 1.0 / 32.0;
/// The weight of the latest reply.
const RETENTION_WEIGHT: f64 = 0.25;

#[derive(Debug)]
struct Job {
    tokens: u64,
    sent: Instant,
    /// The part of its prompt, from 0 to 1, that this rank once had and the index has forgotten.
    forgotten: Range<f64>,
}

#[derive(Debug, Default)]
pub struct PrefillLoad {
    /// By ticket, so the oldest is first.
    jobs: BTreeMap<u64, Job>,
    tokens: u64,
    pace: Pace,
    pub cache: PrefixIndex,
    /// `None` until its first prompt.
    pub cache_id: Option<CacheId>,
    /// How much the engine has turned out to hold of what the index has forgotten.
    retention: Option<f64>,
}

impl PrefillLoad {
    /// Uncached tokens still to compute. Only the oldest job is taken to advance, so that a rank
    /// which has hung does not come to look idle.
    pub fn remaining(&self, now: Instant) -> u64 {
        let oldest = self.jobs.values().find(|job| job.tokens > 0);
        self.tokens - oldest.map_or(0, |job| self.pace.progress(job.sent, now).min(job.tokens))
    }

    pub fn window(&self) -> u64 {
        self.pace.window()
    }

    /// The blocks to count as cached, when the index has `indexed` and the rank once got `sent`.
    pub fn expected_blocks(&self, indexed: usize, sent: usize) -> usize {
        let retention = self.retention.unwrap_or(FIRST_RETENTION).max(LEAST_RETENTION);
        indexed + (sent.saturating_sub(indexed) as f64 * retention).ceil() as usize
    }

    /// `cached` is the share of a job's prompt that the engine did not have to compute.
    pub fn record_hit(&mut self, ticket: u64, cached: f64) {
        let Some(Job { forgotten, .. }) = self.jobs.get(&ticket) else { return };
        // Bytes map to tokens too loosely to say anything of a small part.
        if forgotten.end - forgotten.start >= 0.25 {
            let held =
                ((cached - forgotten.start) / (forgotten.end - forgotten.start)).clamp(0.0, 1.0);
            let retention = self.retention.get_or_insert(FIRST_RETENTION);
            *retention += RETENTION_WEIGHT * (held - *retention);
        }
    }

    pub fn start(&mut self, ticket: u64, tokens: u64, forgotten: Range<f64>, now: Instant) {
        self.tokens += tokens;
        self.jobs.insert(ticket, Job { tokens, sent: now, forgotten });
    }

    /// Keeps counting the request, but not its tokens.
    pub fn discount(&mut self, ticket: u64) {
        if let Some(job) = self.jobs.get_mut(&ticket) {
            self.tokens -= std::mem::take(&mut job.tokens);
        }
    }

    pub fn finish(&mut self, ticket: u64, computed: bool, held_back: bool, now: Instant) {
        let Some(job) = self.jobs.remove(&ticket) else { return };
        self.tokens -= job.tokens;
        if computed && job.tokens > 0 {
            self.pace.record_reply(job.tokens, job.sent, held_back, now);
        }
    }
}

impl Load for PrefillLoad {
    fn requests(&self) -> usize {
        self.jobs.len()
    }

    fn tokens(&self) -> u64 {
        self.tokens
    }

    fn restarted(&mut self) {
        self.cache = PrefixIndex::default();
        self.cache_id = None;
        self.retention = None;
        self.pace = Pace::default();
    }
}
