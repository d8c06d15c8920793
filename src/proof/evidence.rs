//! Whether a pair's answers differ from its prefill's own by more than noise can explain.
//!
//! A *run* is one answer to a riddle. If the pair is sound, its run is no likelier to be the odd one
//! than a run of the prefill alone. So each riddle multiplies the odds against the pair by a factor
//! whose mean is then 1, and the chance that they ever reach N is under 1/N, whatever the noise.

use super::riddle::Riddle;
use super::sample::Completion;

/// Five riddles reach this, if the pair's is each time the only odd run of nine.
const ODDS_TO_CONVICT: f64 = 10_000.0;
/// The share of riddles that a corrupt pair is taken to get wrong.
const CORRUPT_SHARE: f64 = 0.75;
/// A decode's kernels and TP size differ from its prefill's, which no run of the prefill shows.
const TOLERANCES_TO_BE_ODD: f64 = 2.0;
const USUAL_GAPS_TO_BE_ODD: f64 = 3.0;

/// What one riddle says of the pair.
#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Showing {
    Agrees,
    /// It differs by more than the tolerance, and by no more than noise could make it.
    Unclear,
    /// It stands out, as this share of all the runs does.
    Odd(f64),
}

/// The pair's run, and then those of the prefill alone.
pub struct Runs<'a> {
    riddle: &'a Riddle,
    samples: Vec<Completion>,
    tolerance: f64,
}

fn median(gaps: impl Iterator<Item = f64>) -> f64 {
    let mut gaps: Vec<_> = gaps.collect();
    gaps.sort_by(f64::total_cmp);
    gaps.get(gaps.len().saturating_sub(1) / 2).copied().unwrap_or(0.0)
}

impl<'a> Runs<'a> {
    pub fn new(riddle: &'a Riddle, pair: Completion, tolerance: f64) -> Self {
        Self { riddle, samples: vec![pair], tolerance }
    }

    pub fn add(&mut self, reference: Completion) {
        self.samples.push(reference);
    }

    fn solves(&self, run: usize) -> bool {
        self.riddle.is_solved_by(&self.samples[run])
    }

    fn gaps(&self, run: usize) -> impl Iterator<Item = f64> {
        let others = self.samples.iter().enumerate().filter(move |(other, _)| *other != run);
        others.map(move |(_, other)| self.samples[run].gap(other))
    }

    /// A run that has the password got its KV, so it takes more to make it odd.
    fn least_odd_gap(&self, run: usize) -> f64 {
        self.tolerance * TOLERANCES_TO_BE_ODD * if self.solves(run) { 2.0 } else { 1.0 }
    }

    /// The showing, if the pair is so near some reference that no more of them are needed.
    pub fn early_showing(&self) -> Option<Showing> {
        let nearest = self.gaps(0).fold(f64::INFINITY, f64::min);
        let has_forgotten = !self.solves(0) && (1..self.samples.len()).all(|run| self.solves(run));
        if nearest <= self.tolerance {
            Some(Showing::Agrees)
        } else {
            (nearest <= self.least_odd_gap(0) && !has_forgotten).then(|| self.not_odd())
        }
    }

    fn not_odd(&self) -> Showing {
        if self.solves(0) { Showing::Agrees } else { Showing::Unclear }
    }

    /// Every run is judged by the same rule, which the bound on false alarms rests on.
    pub fn showing(&self) -> Showing {
        let runs = 0..self.samples.len();
        let gaps: Vec<_> = runs.clone().map(|run| median(self.gaps(run))).collect();
        let beyond_usual = USUAL_GAPS_TO_BE_ODD * median(gaps.iter().copied());
        let most_solve = 2 * runs.clone().filter(|run| self.solves(*run)).count() > runs.len();
        let is_odd = |run: &usize| {
            (most_solve && !self.solves(*run))
                || gaps[*run] > beyond_usual.max(self.least_odd_gap(*run))
        };
        match is_odd(&0) {
            true => Showing::Odd(runs.clone().filter(is_odd).count() as f64 / runs.len() as f64),
            false => self.not_odd(),
        }
    }

    /// The pair's text and a reference's, with the gap between them.
    pub fn example(&self) -> (String, String, f64) {
        let text = |run: usize| self.samples.get(run).map(|x| x.text.clone()).unwrap_or_default();
        (text(0), text(1), self.gaps(0).next().unwrap_or(0.0))
    }
}

/// That the pair is corrupt, from the riddles so far.
#[derive(Debug, Clone, Copy)]
pub struct Odds(f64);

impl Odds {
    pub const EVEN: Self = Self(1.0);

    pub fn record(&mut self, showing: Showing) {
        self.0 *= match showing {
            Showing::Odd(share) => 1.0 - CORRUPT_SHARE + CORRUPT_SHARE / share,
            Showing::Agrees | Showing::Unclear => 1.0 - CORRUPT_SHARE,
        };
    }

    pub fn convict(self) -> bool {
        self.0 >= ODDS_TO_CONVICT
    }

    pub fn favour_the_pair(self) -> bool {
        self.0 < 1.0
    }
}
