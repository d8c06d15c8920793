//! The work outstanding on one prefill rank.

use std::collections::BTreeMap;
use std::time::Instant;

use super::pace::Pace;
use super::prefix_index::PrefixIndex;
use super::workers::Load;

#[derive(Debug)]
struct Job {
    tokens: u64,
    sent: Instant,
}

#[derive(Debug, Default)]
pub struct PrefillLoad {
    /// By ticket, so the oldest is first.
    jobs: BTreeMap<u64, Job>,
    tokens: u64,
    pace: Pace,
    pub cache: PrefixIndex,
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

    pub fn start(&mut self, ticket: u64, tokens: u64, now: Instant) {
        self.tokens += tokens;
        self.jobs.insert(ticket, Job { tokens, sent: now });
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
        (self.cache, self.pace) = Default::default();
    }
}
