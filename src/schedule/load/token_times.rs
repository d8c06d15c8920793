//! Learns how long one instance takes for each token that it generates, and how much more it could
//! carry within a time.
//!
//! That time is the seconds that sequences have spent generating, over the tokens that the engine has
//! counted. So it holds under speculation, and whatever a stream puts in one event.

use std::ops::AddAssign;
use std::time::{Duration, Instant};

use crate::attempt::LegStage;

/// With fewer, the timing of a report would outweigh that of the steps.
const FEWEST_TOKENS: f64 = 16.0;
/// The weight that earlier reports keep at each new one.
const MEMORY: f64 = 0.5;
/// What has not been measured for this long is tried again.
const STALE_AFTER: Duration = Duration::from_secs(60);
/// On one rank, so few sequences add next to nothing to a step.
const LIGHT_BATCH: f64 = 8.0;

/// Sums over some time.
#[derive(Debug, Clone, Copy, Default, PartialEq)]
pub struct GenerationSums {
    pub sequence_seconds: f64,
    /// The same, with each second weighted by its batch.
    pub batch_seconds: f64,
    pub tokens: f64,
}

impl GenerationSums {
    /// Seconds a token.
    pub fn tpot(&self) -> Option<f64> {
        (self.tokens > 0.0 && self.sequence_seconds > 0.0)
            .then(|| self.sequence_seconds / self.tokens)
    }

    /// The instance's batch, as the mean sequence found it.
    fn batch(&self) -> f64 {
        self.batch_seconds / self.sequence_seconds
    }

    pub fn times(self, factor: f64) -> Self {
        Self {
            sequence_seconds: factor * self.sequence_seconds,
            batch_seconds: factor * self.batch_seconds,
            tokens: factor * self.tokens,
        }
    }
}

impl AddAssign for GenerationSums {
    fn add_assign(&mut self, other: Self) {
        self.sequence_seconds += other.sequence_seconds;
        self.batch_seconds += other.batch_seconds;
        self.tokens += other.tokens;
    }
}

#[derive(Debug, Default)]
pub struct TokenTimes {
    ranks: f64,
    /// Those that it is to generate for, and the ones of them that it is at.
    sequences: u64,
    batch: u64,
    summed_until: Option<Instant>,
    /// The engine's count at its last report, and when that was.
    counted: Option<(u64, Instant)>,
    /// What is too little yet to tell a time.
    open: GenerationSums,
    total: GenerationSums,
    /// With when it last grew.
    recent: Option<(GenerationSums, Instant)>,
    lightest: Option<GenerationSums>,
    /// The seconds that it has lately been lent for, and those that have passed.
    lent: (f64, f64),
    next_loan: Option<Instant>,
}

impl TokenTimes {
    /// Forgets what was learnt of an earlier run of the engine. Its legs still end one by one.
    pub(super) fn restart(&mut self, ranks: u32) {
        *self = Self {
            sequences: self.sequences,
            batch: self.batch,
            ranks: ranks.into(),
            ..Self::default()
        };
    }

    fn sum_until(&mut self, now: Instant) {
        let since = self.summed_until.replace(now).unwrap_or(now);
        let sequence_seconds =
            self.batch as f64 * now.saturating_duration_since(since).as_secs_f64();
        self.open.sequence_seconds += sequence_seconds;
        self.open.batch_seconds += self.batch as f64 * sequence_seconds;
    }

    /// For a leg that generates here. An unstreamed single shows nothing, so all its time counts.
    pub(super) fn follow(&mut self, stages: [LegStage; 2], is_silent: bool, now: Instant) {
        use LegStage::*;
        self.sum_until(now);
        let [was, is] = stages.map(|x| u64::from(!matches!(x, Unread | Over)));
        self.sequences = (self.sequences + is).saturating_sub(was);
        let generates = |x| {
            matches!(x, Running | HandedOff { streamed: false }) || (is_silent && x == Computing)
        };
        let [was, is] = stages.map(|x| u64::from(generates(x)));
        self.batch = (self.batch + is).saturating_sub(was);
        if is > was && stages[1] == Running {
            self.skip_token();
        }
    }

    /// For a token that ends a prompt, and so took no step of its own.
    pub(super) fn skip_token(&mut self) {
        self.open.tokens -= 1.0;
    }

    /// `generated` is the engine's count since it started.
    pub(super) fn observe(&mut self, generated: u64, now: Instant) {
        self.sum_until(now);
        let earlier = self.counted.replace((generated, now));
        let earlier = earlier.filter(|(count, _)| *count <= generated);
        let Some((count, then)) = earlier.filter(|_| self.open.sequence_seconds > 0.0) else {
            return self.open = GenerationSums::default();
        };
        self.open.tokens += (generated - count) as f64;
        self.lent.1 += now.saturating_duration_since(then).as_secs_f64();
        if self.open.tokens < FEWEST_TOKENS {
            return;
        }
        let latest = std::mem::take(&mut self.open);
        self.total += latest;
        let mut recent = self.recent(now).unwrap_or_default().times(MEMORY);
        recent += latest;
        self.recent = Some((recent, now));
        self.lent = (MEMORY * self.lent.0, MEMORY * self.lent.1);
        if self.lightest.is_none_or(|x| latest.batch() <= x.batch() || latest.tpot() < x.tpot()) {
            self.lightest = Some(latest);
        }
    }

    fn recent(&self, now: Instant) -> Option<GenerationSums> {
        self.recent.filter(|(_, grew)| now < *grew + STALE_AFTER).map(|(recent, _)| recent)
    }

    /// Since the proxy has known this run of the engine.
    pub fn total(&self) -> GenerationSums {
        self.total
    }

    /// Whether a report would show a lighter batch than any has, or else any time at all.
    pub fn wants_report(&self, has_targets: bool) -> bool {
        let is_lighter = self.lightest.is_none_or(|x| 2.0 * (self.batch as f64) < x.batch());
        self.batch > 0 && (has_targets || is_lighter)
    }

    /// Seconds a token with no load, taking that time to grow evenly with the batch. `None` if every
    /// batch has been about as large.
    pub fn floor(&self) -> Option<f64> {
        let (light, (recent, _)) = self.lightest.zip(self.recent)?;
        let (least, batch) = (light.tpot()?, light.batch());
        if recent.batch() <= 2.0 * batch {
            return (batch <= LIGHT_BATCH * self.ranks).then_some(least);
        }
        let slope = (recent.tpot()? - least) / (recent.batch() - batch);
        Some((least - batch * slope).clamp(0.0, least))
    }

    /// The batch at which a token would take `aim` seconds, with the batch and the time of late.
    fn batch_within(&self, aim: f64, now: Instant) -> Option<[f64; 3]> {
        let (recent, floor) = (self.recent(now)?, self.floor().unwrap_or(0.0));
        let headroom = (aim - floor) / (recent.tpot()? - floor).max(f64::EPSILON);
        Some([headroom * recent.batch(), recent.batch(), recent.tpot()?])
    }

    /// For a decode. One that is far within `aim` shows little of what it could carry, and to hold
    /// requests back gains nothing if even a light batch would miss it.
    pub fn is_full(&self, aim: f64, near: f64, share: f64, now: Instant) -> bool {
        self.batch_within(aim, now).is_some_and(|[most, _, tpot]| {
            tpot >= near * aim
                && most >= LIGHT_BATCH * self.ranks
                && self.sequences as f64 >= share * most
        })
    }

    /// For a prefill, which may generate very slowly. It is tried with `trial` sequences, and after
    /// that with at most `trial` times as many as it has been seen to carry.
    pub fn may_generate(&self, aim: f64, trial: f64, now: Instant) -> bool {
        let most =
            self.batch_within(aim, now).map_or(trial, |[most, batch, _]| most.min(trial * batch));
        self.sequences as f64 + 1.0 <= most
    }

    /// For a decode that may be lent now: the share of its time that prompts may take, and by what
    /// share of their present length its streams may be delayed.
    pub fn spare_time(&self, aim: f64, now: Instant) -> Option<(f64, f64)> {
        let tpot = self.recent(now).filter(|_| self.next_loan <= Some(now))?.tpot()?;
        let unlent = tpot * (1.0 - self.lent.0 / self.lent.1.max(f64::EPSILON)).max(0.0);
        (unlent < aim).then(|| (1.0 - unlent / aim, (aim - unlent) / tpot))
    }

    /// For a prompt of `compute` seconds, which must be the last for `rest`.
    pub(super) fn lend(&mut self, compute: f64, rest: Duration, now: Instant) {
        self.lent.0 += compute;
        self.next_loan = Some(now + rest);
    }

    /// True once, when it has not been lent for a while.
    pub(super) fn take_stale_loan(&mut self, now: Instant) -> bool {
        self.next_loan.take_if(|then| now > *then + STALE_AFTER).is_some()
    }
}
