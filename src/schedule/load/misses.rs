//! Pauses appends on a decode that turns out not to hold its turns, as when a template rewrites them.

use crate::fleet::CacheCounts;

/// This many right guesses make up for one wrong one.
const RIGHT_TO_FORGIVE: f64 = 16.0;
const MOST_STRIKES: f64 = 4.0;

#[derive(Debug, Default)]
pub struct CacheMisses {
    /// Wrong guesses that right ones have not made up for.
    strikes: f64,
    turns_to_skip: u32,
    /// The counts in the last two reports, oldest first, each with the hits expected after it.
    reports: [Option<(CacheCounts, u64)>; 2],
}

impl CacheMisses {
    pub fn is_paused(&self) -> bool {
        self.turns_to_skip > 0
    }

    /// Whether the engine has found most of all the tokens that it has looked up.
    pub fn mostly_hits(&self) -> bool {
        self.reports[1].is_some_and(|(counts, _)| counts.hits > counts.queries / 2)
    }

    pub fn skip_turn(&mut self) {
        self.turns_to_skip = self.turns_to_skip.saturating_sub(1);
    }

    pub fn expect_hit(&mut self, tokens: u64) {
        self.reports[1].iter_mut().for_each(|(_, expected)| *expected += tokens);
    }

    pub fn forget_expected_hits(&mut self) {
        self.reports.iter_mut().flatten().for_each(|(_, expected)| *expected = 0);
    }

    pub fn record_right(&mut self) {
        self.strikes = (self.strikes - 1.0 / RIGHT_TO_FORGIVE).max(0.0);
    }

    pub fn record_wrong(&mut self, back_off: f64) {
        // The counters would show the same miss again.
        self.forget_expected_hits();
        self.strikes = (self.strikes + 1.0).min(MOST_STRIKES);
        self.turns_to_skip = (back_off.powf(self.strikes) - back_off).max(0.0) as u32;
    }

    /// Only the engine's counters show what became of a guess that no deadline tested. A turn is
    /// given one more report in which to be counted.
    pub fn observe(&mut self, counts: CacheCounts, back_off: f64) {
        let [oldest, latest] = self.reports;
        self.reports = [latest, Some((counts, 0))];
        let Some((before, expected)) = oldest else { return };
        let queries = counts.queries.saturating_sub(before.queries);
        let hits = counts.hits.saturating_sub(before.hits);
        if queries >= expected && hits < expected / 2 {
            // It may stand for many turns, which were all taken to be right.
            self.strikes = self.strikes.max(MOST_STRIKES - 2.0);
            self.record_wrong(back_off);
        }
    }
}
