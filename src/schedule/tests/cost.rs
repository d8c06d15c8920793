//! What one request costs the scheduler, by the size of the fleet.

use super::*;

const REQUESTS: u32 = 20_000;

/// Conversations of 32 KiB that share their first KiB. Each counts as so many tokens that one
/// fills a rank.
fn request(ranks: u32, rng: &mut fastrand::Rng) -> Demand {
    let session = rng.u64(1..=u64::from(4 * ranks));
    let blocks = [text(0, 4), text(session, 60), text(rng.u64(..), 16)].concat();
    Demand { session, ..demand_with(300_000, blocks) }
}

/// Returns the microseconds that a request takes, and how many wait at the end.
fn measure(policy: Policy, ranks: u32, queued: u32) -> (f64, usize) {
    let mut rig = Rig::new(policy, ranks, ranks);
    let mut rng = fastrand::Rng::with_seed(1);
    let depth = if queued == 0 { ranks / 2 } else { ranks + queued };
    let mut running: VecDeque<_> =
        (0..depth).filter_map(|_| rig.try_place(&request(ranks, &mut rng))).collect();
    let mut rounds = Vec::new();
    // Other processes can only add time, so the fastest round is the truest.
    for _ in 0..10 {
        let demands: Vec<_> = (0..REQUESTS / 10).map(|_| request(ranks, &mut rng)).collect();
        let began = Instant::now();
        for demand in demands {
            rig.report(running.pop_front().unwrap().ticket, Progress::Cancelled);
            running.extend(rig.poll());
            running.extend(rig.try_place(&demand));
        }
        rounds.push(began.elapsed() / (REQUESTS / 10));
    }
    // The first half fills the caches.
    (rounds[5..].iter().min().unwrap().as_secs_f64() * 1e6, rig.scheduler.queues().len())
}

#[test]
#[ignore = "a benchmark; run it with --release and --nocapture"]
fn placement_cost() {
    println!("| Policy | Waiting at 1,024 | µs a request at 8 ranks | 32 | 128 | 1,024 | Ratio |");
    let unqueued = POLICIES.map(|policy| (policy, 0));
    let queued = [100, 10_000].map(|queued| (Policy::CacheAware, queued));
    for (policy, queued) in queued.into_iter().chain(unqueued) {
        let [(small, _), (scanned, _), (medium, _), (large, waiting)] =
            [8, 32, 128, 1024].map(|ranks| measure(policy, ranks, queued));
        let ratio = large / small;
        println!(
            "| {policy:?} | {waiting} | {small:.1} | {scanned:.1} | {medium:.1} | {large:.1} | {ratio:.1} |"
        );
    }
}
