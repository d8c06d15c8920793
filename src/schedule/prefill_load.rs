//! The work outstanding on one prefill rank.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use super::latency::Latency;
use super::ranks::Load;
use super::throughput::ThroughputEstimate;
use crate::cache::RankCache;

/// Whether the time of a prompt's reply says how fast the rank works.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
enum Timing {
    Telling,
    /// The rank serves it alone, so its reply may come only after all its output.
    Single,
    /// It waits behind a single prompt, whose end no reply marks.
    BehindSingle,
    /// It is a sibling's, and word of its start or of its end was held up.
    HeardLate,
}

#[derive(Debug)]
struct UncomputedPrompt {
    tokens: u64,
    priority: i32,
    sent: Instant,
    timing: Timing,
}

#[derive(Debug, Default)]
pub struct PrefillLoad {
    requests: usize,
    /// By the number of their placement, so the oldest is first.
    backlog: BTreeMap<u64, UncomputedPrompt>,
    tokens: u64,
    /// Since the backlog was last empty.
    worst_priority: Option<i32>,
    singles_in_backlog: usize,
    throughput: ThroughputEstimate,
    pub latency: Latency,
    pub cache: RankCache,
}

impl PrefillLoad {
    /// Uncached tokens still to compute. Only the oldest prompt is taken to advance, so that a
    /// rank which has hung does not come to look idle.
    pub fn remaining(&self, now: Instant) -> u64 {
        let Some((_, oldest)) = self.backlog.first_key_value() else { return 0 };
        self.tokens - self.throughput.progress(oldest.sent, now).min(oldest.tokens)
    }

    /// Those of its tokens that an engine which goes by priority would compute after such a request.
    pub fn tokens_behind(&self, priority: i32) -> u64 {
        if self.worst_priority <= Some(priority) {
            return 0;
        }
        self.backlog.values().filter(|x| x.priority > priority).map(|x| x.tokens).sum()
    }

    pub fn seconds_of_backlog(&self, now: Instant) -> f64 {
        self.throughput.seconds_for(self.remaining(now))
    }

    /// Whether its oldest prompt has taken `margin` longer than even a slow rank would need.
    pub fn is_overdue(&self, margin: Duration, now: Instant) -> bool {
        self.backlog.first_key_value().is_some_and(|(_, oldest)| {
            let allowed = self.throughput.ample_time_for(oldest.tokens) + margin;
            self.throughput.working_time(oldest.sent, now) > allowed
        })
    }

    pub fn ample_time_for(&self, tokens: u64) -> Duration {
        self.throughput.ample_time_for(tokens)
    }

    pub fn window(&self) -> u64 {
        self.throughput.window()
    }

    pub fn start_leg(&mut self, number: u64, tokens: u64, priority: i32, now: Instant) {
        let timing =
            if self.singles_in_backlog > 0 { Timing::BehindSingle } else { Timing::Telling };
        self.start(number, UncomputedPrompt { tokens, priority, sent: now, timing });
    }

    /// Returns a time by which its prompt is very likely computed.
    pub fn start_single(
        &mut self,
        number: u64,
        tokens: u64,
        priority: i32,
        now: Instant,
    ) -> Instant {
        let work = self.remaining(now) + tokens;
        self.singles_in_backlog += 1;
        self.start(
            number,
            UncomputedPrompt { tokens, priority, sent: now, timing: Timing::Single },
        );
        now + self.throughput.ample_time_for(work)
    }

    fn start(&mut self, number: u64, prompt: UncomputedPrompt) {
        self.requests += 1;
        self.tokens += prompt.tokens;
        let earlier = self.worst_priority.filter(|_| !self.backlog.is_empty());
        self.worst_priority = earlier.max(Some(prompt.priority));
        self.backlog.insert(number, prompt);
    }

    fn take(&mut self, number: u64) -> Option<UncomputedPrompt> {
        let prompt = self.backlog.remove(&number)?;
        self.tokens -= prompt.tokens;
        self.singles_in_backlog -= usize::from(prompt.timing == Timing::Single);
        Some(prompt)
    }

    pub fn distrust_timing(&mut self, number: u64) {
        if let Some(prompt) = self.backlog.get_mut(&number).filter(|x| x.timing == Timing::Telling)
        {
            prompt.timing = Timing::HeardLate;
        }
    }

    /// Keeps counting the request, but not its tokens.
    pub fn discount(&mut self, number: u64) {
        self.take(number);
    }

    /// As `discount`, for a leg whose reply has come. `held_back` says that others are queued.
    pub fn record_reply(&mut self, number: u64, held_back: bool, now: Instant) {
        let Some(prompt) = self.take(number) else { return };
        match prompt.timing {
            Timing::Telling => {
                self.throughput.record_reply(prompt.tokens, prompt.sent, held_back, now)
            }
            Timing::BehindSingle | Timing::HeardLate => self.throughput.skip_reply(now),
            Timing::Single => {}
        }
    }

    pub fn finish(&mut self, number: u64) {
        self.take(number);
        self.requests = self.requests.saturating_sub(1);
    }
}

impl Load for PrefillLoad {
    fn requests(&self) -> usize {
        self.requests
    }

    fn sequences(&self) -> usize {
        self.requests
    }

    fn tokens(&self) -> u64 {
        self.tokens
    }

    fn idle_at(&self) -> Option<Instant> {
        let (_, oldest) = self.backlog.first_key_value()?;
        self.throughput.finish_time(self.tokens, oldest.sent)
    }

    fn restarted(&mut self) {
        self.cache = RankCache::default();
        self.throughput = ThroughputEstimate::default();
        self.latency = Latency::default();
    }
}
