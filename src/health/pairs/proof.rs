//! What the checks of one link have shown, in the present lives of its two engines.

use std::time::{Duration, Instant};

use crate::health::check::{Depth, Finding, Verdict};

pub const FIRST_WAIT: Duration = Duration::from_secs(2);
const LONGEST_WAIT: Duration = Duration::from_secs(60);
/// A long check that fails, perhaps by its deadline, must not take most of its engines' time.
pub const COSTS_TO_WAIT: u32 = 10;

/// The wait after a check that did not pass, when this many before it did not either.
pub fn backoff(earlier: u32) -> Duration {
    (FIRST_WAIT * (1 << earlier.min(8))).min(LONGEST_WAIT)
}

/// The checks that could not run, since one as long last did.
#[derive(Debug, Clone, Copy)]
struct Misses {
    count: u32,
    /// The shortest of them. Shorter prompts may well work, so their checks do not wait.
    tokens: u64,
    retry_at: Instant,
}

#[derive(Debug, Default)]
pub struct Proof {
    /// The longest prompt that the link may be given.
    longest: u64,
    /// The verdict by which some of that is allowed with no pass.
    doubt: Option<Verdict>,
    misses: Option<Misses>,
    last_short: Option<Instant>,
    last_long: Option<Instant>,
    /// Its longest check that passed, and when that last did.
    right_text: Option<(u64, Instant)>,
}

impl Proof {
    pub fn longest(&self) -> u64 {
        self.longest
    }

    pub fn doubt(&self) -> Option<Verdict> {
        self.doubt
    }

    pub fn has_missed(&self, tokens: u64) -> bool {
        self.misses.is_some_and(|misses| misses.tokens <= tokens)
    }

    pub fn may_be_checked(&self, depth: Depth, now: Instant) -> bool {
        let tokens = depth.tokens().max(Depth::Short.tokens());
        !self.has_missed(tokens) || self.misses.is_some_and(|misses| misses.retry_at <= now)
    }

    pub fn last_checked(&self, is_long: bool) -> Option<Instant> {
        if is_long { self.last_long } else { self.last_short }
    }

    pub fn has_passed_since(&self, tokens: u64, time: Option<Instant>) -> bool {
        self.right_text.is_some_and(|(passed, at)| passed >= tokens && Some(at) > time)
    }

    pub fn record(&mut self, verdict: Verdict, at: Instant) {
        let last = if verdict.is_long() { &mut self.last_long } else { &mut self.last_short };
        *last = (*last).max(Some(at));
        match verdict.finding {
            Finding::WrongText | Finding::Failed => return,
            Finding::Inconclusive => {
                let for_cost = if verdict.is_long() { COSTS_TO_WAIT } else { 0 };
                let (count, tokens) = self.misses.map_or((0, u64::MAX), |x| (x.count, x.tokens));
                self.misses = Some(Misses {
                    count: count.saturating_add(1),
                    tokens: tokens.min(verdict.tokens),
                    retry_at: at + backoff(count).max(verdict.cost * for_cost),
                });
                return;
            }
            Finding::Sound => self.pass(verdict, at),
            Finding::Unclear | Finding::Refused => {
                if self.doubt.is_none_or(|doubt| doubt.tokens <= verdict.tokens) {
                    self.doubt = Some(verdict).filter(|verdict| verdict.tokens > 0);
                }
            }
        }
        self.longest = self.longest.max(verdict.reach());
        self.misses.take_if(|misses| misses.tokens <= verdict.reach());
    }

    fn pass(&mut self, verdict: Verdict, at: Instant) {
        if self.right_text.is_none_or(|(passed, _)| passed <= verdict.tokens) {
            self.right_text = Some((verdict.tokens, at));
        }
        // Checks that were refused can now run, so what they let through is checked after all.
        let is_unlocked = |doubt: &mut Verdict| {
            doubt.finding == Finding::Refused && !doubt.fills_context && verdict.tokens > 0
        };
        if self.doubt.take_if(is_unlocked).is_some() {
            self.longest = self.right_text.map_or(0, |(passed, _)| passed);
        }
        self.doubt.take_if(|doubt| doubt.tokens <= verdict.reach());
    }
}
