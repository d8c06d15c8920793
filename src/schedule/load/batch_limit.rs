//! Guesses a decode's `--max-num-seqs` from its gauges, as no gauge states it.

use std::time::{Duration, Instant};

use crate::fleet::RankReport;

const REPORTS_TO_AGREE: u32 = 3;
/// With less of its KV cache in use, it is not for want of blocks that requests wait.
const ROOMY: f64 = 0.5;

#[derive(Debug, Default)]
pub struct BatchLimit {
    last: RankReport,
    /// The reports in a row with one size of batch, and with requests that waited for their turn.
    agreeing: u32,
    guess: Option<(u64, Instant)>,
}

impl BatchLimit {
    pub fn get(&self, kept_for: Duration, now: Instant) -> Option<u64> {
        self.guess.filter(|(_, made)| now < *made + kept_for).map(|(limit, _)| limit)
    }

    pub fn observe(&mut self, report: RankReport, now: Instant) {
        let last = std::mem::replace(&mut self.last, report);
        self.guess.take_if(|(limit, _)| report.running > Some(*limit));
        let is_held_back = report.waiting > Some(report.deferred)
            && report.kv_share() < Some(ROOMY)
            && report.work_done != last.work_done;
        let earlier = if report.running == last.running { self.agreeing } else { 0 };
        self.agreeing = if is_held_back { earlier.saturating_add(1) } else { 0 };
        if let Some(running @ 1..) = report.running.filter(|_| self.agreeing >= REPORTS_TO_AGREE) {
            self.guess = Some((running, now));
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_steady_batch_with_a_queue_and_free_blocks_is_a_limit() {
        let now = Instant::now();
        for (sizes, waiting, kv_usage, limit) in [
            ([8, 8, 8], 2, 1e8, Some(8)),
            ([7, 8, 8], 2, 1e8, None),
            ([8, 8, 8], 0, 1e8, None),
            ([8, 8, 8], 2, 9e8, None),
        ] {
            let mut batch = BatchLimit::default();
            for (work, running) in (0..).zip(sizes) {
                let report = RankReport {
                    running: Some(running),
                    waiting: Some(waiting),
                    kv_usage: Some(kv_usage as u64),
                    work_done: Some(work),
                    ..RankReport::default()
                };
                batch.observe(report, now);
            }
            let kept_for = Duration::from_secs(60);
            assert_eq!([now, now + kept_for].map(|at| batch.get(kept_for, at)), [limit, None]);
        }
    }
}
