//! Corrects what a decode is believed to hold, when it turns out not to have held it.

use crate::fleet::CacheCounts;

/// A wrong guess takes this share off the capacity that the index goes by.
const SHRINKING: f64 = 0.1;
const LEAST_TRUSTED_SHARE: f64 = 0.25;
/// This many right guesses make up for one wrong one.
const RIGHT_TO_FORGIVE: f64 = 16.0;
/// Each further wrong guess makes this many times more turns go to pairs before the next guess.
const BACK_OFF: f64 = 4.0;
const MOST_STRIKES: f64 = 4.0;

#[derive(Debug, Default)]
pub struct Guesses {
    /// The share of the stated capacity that is not counted on.
    doubted_share: f64,
    /// Wrong guesses that right ones have not made up for.
    strikes: f64,
    turns_to_skip: u32,
    /// The counts in the last two reports, oldest first, each with the hits expected after it.
    reports: [Option<(CacheCounts, u64)>; 2],
}

impl Guesses {
    pub fn trusted_capacity(&self, stated: u64) -> u64 {
        (stated as f64 * (1.0 - self.doubted_share)) as u64
    }

    pub fn is_paused(&self) -> bool {
        self.turns_to_skip > 0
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
        self.doubted_share = (self.doubted_share - SHRINKING / RIGHT_TO_FORGIVE).max(0.0);
    }

    /// A smaller capacity cures a cache that is smaller than it says. The pause bounds the cost of
    /// all else, such as a template that rewrites the start of each turn.
    pub fn record_wrong(&mut self) {
        // The counters would show the same miss again.
        self.forget_expected_hits();
        self.doubted_share = (self.doubted_share + SHRINKING).min(1.0 - LEAST_TRUSTED_SHARE);
        self.strikes = (self.strikes + 1.0).min(MOST_STRIKES);
        self.turns_to_skip = (BACK_OFF.powf(self.strikes) - BACK_OFF).max(0.0) as u32;
    }

    /// An unstreamed reply from an engine that reports no cached tokens shows nothing of a guess,
    /// but the engine's counters do. A turn is given one more report in which to be counted.
    pub fn observe(&mut self, counts: CacheCounts) {
        let [oldest, latest] = self.reports;
        self.reports = [latest, Some((counts, 0))];
        let Some((before, expected)) = oldest else { return };
        let queries = counts.queries.saturating_sub(before.queries);
        let hits = counts.hits.saturating_sub(before.hits);
        if queries >= expected && hits < expected / 2 {
            // It may stand for many turns, which were all taken to be right.
            self.strikes = self.strikes.max(MOST_STRIKES - 2.0);
            self.record_wrong();
        }
    }
}
