//! The scheduler against model engines, in model time.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::{Duration, Instant};

use super::decode_load::DecodeLimits;
use super::*;
use crate::fleet::{EngineReport, Fleet, InstanceId, RankReport, test_instance};
use crate::moriio::Role;
use crate::openai::Prompt;

const MILLISECOND: Duration = Duration::from_millis(1);

fn fleet(prefill_ranks: u32, decode_ranks: u32, now: Instant) -> Fleet {
    fleet_holding(None, prefill_ranks, decode_ranks, now)
}

fn fleet_holding(
    decode_capacity: Option<u64>,
    prefill_ranks: u32,
    decode_ranks: u32,
    now: Instant,
) -> Fleet {
    let mut fleet = Fleet::default();
    for (number, role, ranks) in
        [(1, Role::Prefill, prefill_ranks), (2, Role::Decode, decode_ranks)]
    {
        let mut instance = test_instance(number, role, "0.35.0", |ping| ping.dp_size = ranks);
        instance.profile.capacity.rank_tokens = decode_capacity.filter(|_| role == Role::Decode);
        let instance = Arc::new(instance);
        fleet.register(instance.clone(), now);
        fleet.member(&instance).unwrap().record_healthy(now);
    }
    fleet
}

/// A waiting request's handle is its size in tokens.
fn scheduler(fleet: &Fleet, policy: Policy) -> Scheduler<u64> {
    let mut scheduler =
        Scheduler::new(Options::new((policy, policy), usize::MAX, None, Duration::from_secs(60)));
    scheduler.follow(fleet);
    scheduler
}

fn ask(tokens: u64, blocks: Vec<u64>) -> Demand {
    let prompt = Arc::new(Prompt { blocks, whole: 0, bytes: 4 * tokens, tokens });
    Demand { prompt, output_tokens: Some(1), ..Demand::default() }
}

fn submit(scheduler: &mut Scheduler<u64>, ask: Demand, now: Instant) -> Option<(u64, Placement)> {
    let tokens = ask.prompt.tokens;
    let placed = scheduler
        .place_now(&ask, now)
        .map_err(|affinity| scheduler.enqueue(ask, affinity, tokens, now));
    placed.ok().map(|placement| (tokens, placement))
}

/// A prefill that takes up to `batch` tokens in a step, at 40 a millisecond plus a fixed cost.
#[derive(Default)]
struct Engine {
    /// When each request gets here, the tokens that it has left, and its size.
    queue: VecDeque<(u64, u64, u64, Placement)>,
    finishing: Vec<(u64, Placement)>,
    busy_until: u64,
}

impl Engine {
    fn tick(&mut self, time: u64, batch: u64) -> Vec<(u64, Placement)> {
        if time < self.busy_until {
            return Vec::new();
        }
        let (finished, mut room) = (std::mem::take(&mut self.finishing), batch);
        while let Some((_, left, ..)) =
            self.queue.front_mut().filter(|job| room > 0 && job.0 <= time)
        {
            let taken = room.min(*left);
            (room, *left) = (room - taken, *left - taken);
            if *left == 0 {
                self.finishing.extend(
                    self.queue.pop_front().map(|(_, _, size, placement)| (size, placement)),
                );
            }
        }
        self.busy_until = if room < batch { time + 100 + (batch - room) / 40 } else { time };
        finished
    }
}

/// Runs clients that each ask again when answered. Returns the size of each finished request.
fn saturate(policy: Policy, ranks: u32, batch: u64, clients: &[u64], millis: u64) -> Vec<u64> {
    let start = Instant::now();
    let mut scheduler = scheduler(&fleet(ranks, 1, start), policy);
    let mut engines: Vec<Engine> = (0..ranks).map(|_| Engine::default()).collect();
    let (mut asking, mut finished) = (clients.to_vec(), Vec::new());
    for time in (0..millis).step_by(5) {
        let now = start + MILLISECOND * time as u32;
        let mut placed: Vec<_> = asking
            .drain(..)
            .filter_map(|size| submit(&mut scheduler, ask(size, Vec::new()), now))
            .collect();
        for (size, placement) in engines.iter_mut().flat_map(|engine| engine.tick(time, batch)) {
            scheduler.end_prefill(&placement.prefill, placement.ticket, PrefillEnd::Computed, now);
            placed.extend(scheduler.advance(now));
            asking.push(size);
        }
        placed.extend(scheduler.advance(now));
        for (size, placement) in placed {
            engines[placement.prefill.rank as usize].queue.push_back((
                time + 10,
                size,
                size,
                placement,
            ));
        }
        finished.extend(&asking);
    }
    finished
}

#[test]
fn queueing_leaves_no_batch_short() {
    let mut short = Vec::new();
    for batch in [8192, 16_384, 65_536] {
        for prompt in [1024, 5000, 8192, 12_000, 40_000] {
            for (ranks, batches_asked) in [(1, 2), (1, 4), (2, 3), (2, 16)] {
                let clients = vec![
                    prompt;
                    (u64::from(ranks) * (batches_asked * batch / prompt).max(batches_asked))
                        as usize
                ];
                // Round robin holds nothing back.
                let [ours, unqueued] = [Policy::CacheAware, Policy::RoundRobin]
                    .map(|x| saturate(x, ranks, batch, &clients, 60_000).len());
                if (ours + 1) * 100 < unqueued * 99 {
                    short.push(format!(
                        "{ranks} x {batch}, {} of {prompt}: {ours} of {unqueued}",
                        clients.len()
                    ));
                }
            }
        }
    }
    assert_eq!(short, [""; 0]);
}

#[test]
fn small_requests_go_first_and_large_ones_do_not_starve() {
    let clients = [[300_000; 4], [20_000; 4], [20_000; 4]].concat();
    let count = |policy, size| {
        saturate(policy, 1, 8192, &clients, 600_000).into_iter().filter(|x| *x == size).count()
    };
    assert!(count(Policy::CacheAware, 20_000) > count(Policy::RoundRobin, 20_000));
    assert!(2 * count(Policy::CacheAware, 300_000) > count(Policy::RoundRobin, 300_000));
}

#[test]
fn a_decode_that_is_behind_is_given_no_more() {
    let start = Instant::now();
    let mut scheduler = scheduler(&fleet(1, 1, start), Policy::CacheAware);
    for _ in 0..4 {
        let (_, placement) = submit(&mut scheduler, ask(10, Vec::new()), start).unwrap();
        let pending = Pending { since: start, streamed: false };
        scheduler.decode_load(&placement.decode).unwrap().hand_off(Stage::Counted, pending);
    }
    let later = start + Duration::from_secs(6);
    assert!(submit(&mut scheduler, ask(10, Vec::new()), later).is_none());
    for (waiting, deferred, placed) in [(4, 0, 0), (4, 0, 0), (1, 1, 0), (3, 0, 1)] {
        let rank = RankReport { waiting: Some(waiting), deferred, ..RankReport::default() };
        let report = EngineReport { ranks: [(0, rank)].into(), ..EngineReport::default() };
        scheduler.observe(InstanceId(2), &report, later..later);
        assert_eq!(scheduler.advance(later).len(), placed);
    }
}

#[test]
fn small_requests_for_one_adapter_do_not_starve_a_large_one_for_another() {
    let now = Instant::now();
    let mut scheduler = scheduler(&fleet_holding(Some(1000), 1, 1, now), Policy::CacheAware);
    let adapter =
        |name: &str, tokens| Demand { model: Some(name.into()), ..ask(tokens, Vec::new()) };
    let mut running: VecDeque<_> =
        (0..8).filter_map(|_| submit(&mut scheduler, adapter("small", 99), now)).collect();
    assert!(submit(&mut scheduler, adapter("large", 899), now).is_none());
    let mut finished = Vec::new();
    for _ in 0..12 {
        let (size, done) = running.pop_front().unwrap();
        scheduler.end_prefill(&done.prefill, done.ticket, PrefillEnd::Dropped, now);
        scheduler.decode_load(&done.decode).unwrap().finish(done.decode_tokens, Stage::Counted);
        finished.push(size);
        running.extend(scheduler.advance(now));
        running.extend(submit(&mut scheduler, adapter("small", 99), now));
    }
    assert_eq!(finished[7..], [99, 899, 99, 99, 99]);
}

#[test]
fn only_a_fresh_empty_queue_proves_that_a_leg_has_started() {
    let since = Instant::now();
    let limits = DecodeLimits { max_sequences: None, patience: Duration::from_secs(5) };
    let mut load = DecodeLoad::default();
    let legs = [(); 2].map(|()| load.hand_off(Stage::Counted, Pending { since, streamed: false }));
    for (second, waiting, running, work_done, proven, why) in [
        (2, 0, 2, 1, false, "it is the first report"),
        (5, 0, 2, 2, false, "the step may have come while the legs were being tokenized"),
        (6, 1, 1, 3, false, "either leg may be the one that waits"),
        (7, 0, 2, 3, false, "a rank that does no work repeats old gauges"),
        (8, 0, 1, 4, false, "one leg is in neither gauge"),
        (9, 0, 2, 5, true, "both run"),
        (10, 9, 2, 6, true, "later arrivals change nothing"),
    ] {
        let now = since + Duration::from_secs(second);
        let report = RankReport {
            waiting: Some(waiting),
            deferred: 0,
            running: Some(running),
            work_done: Some(work_done),
        };
        load.observe(report, now..now);
        let started = legs.map(|leg| load.evidence(leg, limits).started_by.is_some());
        assert_eq!(started, [proven; 2], "{why}");
    }
}

#[test]
fn the_index_is_bounded_and_a_restart_clears_it() {
    let now = Instant::now();
    let mut fleet = fleet(1, 1, now);
    let mut scheduler = scheduler(&fleet, Policy::CacheAware);
    let hit = |scheduler: &mut Scheduler<u64>, number: u64| {
        let blocks = (0..1024)
            .map(|block| xxhash_rust::xxh3::xxh3_64(&(number << 32 | block).to_le_bytes()));
        let (_, placement) = submit(scheduler, ask(65_536, blocks.collect()), now).unwrap();
        scheduler.end_prefill(&placement.prefill, placement.ticket, PrefillEnd::Dropped, now);
        placement.expected_hit_tokens > 60_000
    };
    // The default capacity holds eight of these, and one has been used again.
    let hits = [0, 1, 2, 3, 4, 5, 6, 7, 0, 8, 9, 1].map(|number| hit(&mut scheduler, number));
    assert_eq!(hits[8..], [true, false, false, false]);
    let member = fleet.at(&"127.0.0.1:8001".parse().unwrap()).unwrap();
    member.record_outage(crate::fleet::Outage::Refused, now);
    member.record_healthy(now);
    scheduler.follow(&fleet);
    assert!(!hit(&mut scheduler, 1));
}

#[test]
fn replies_teach_how_much_a_rank_keeps_of_what_its_index_forgot() {
    for (cached, expected) in [(1.0, 90..101), (0.0, 1..10)] {
        let mut load = super::prefill_load::PrefillLoad::default();
        for ticket in 0..8 {
            load.start(ticket, 1, 0.0..1.0, Instant::now());
            load.record_hit(ticket, cached);
        }
        assert!(expected.contains(&load.expected_blocks(0, 100)));
    }
}

#[test]
#[ignore = "a benchmark; run it with --release and --nocapture"]
fn placement_cost() {
    println!("| Ranks of each role | Waiting | µs a request |");
    for (ranks, waiting) in [8, 128, 1024]
        .into_iter()
        .flat_map(|ranks| [0, 100, 10_000].map(|waiting| (ranks, waiting)))
    {
        let (start, mut rng) = (Instant::now(), fastrand::Rng::with_seed(1));
        let mut scheduler = scheduler(&fleet(ranks, ranks, start), Policy::CacheAware);
        // Conversations of 32 KiB that share their first KiB. Each counts as so many tokens that
        // one fills a rank.
        let mut request = || {
            let mut own = fastrand::Rng::with_seed(rng.u64(..u64::from(4 * ranks)));
            let mut fresh = rng.fork();
            let blocks = (0..128u64).map(|n| {
                if n < 4 {
                    (n + 1).wrapping_mul(0x9e37_79b9_7f4a_7c15)
                } else if n < 64 {
                    own.u64(..)
                } else {
                    fresh.u64(..)
                }
            });
            ask(300_000, blocks.collect())
        };
        let depth = if waiting == 0 { ranks / 2 } else { ranks + waiting };
        let mut running: VecDeque<_> =
            (0..depth).filter_map(|_| submit(&mut scheduler, request(), start)).collect();
        let began = Instant::now();
        for _ in 0..20_000 {
            let (_, done) = running.pop_front().unwrap();
            scheduler.end_prefill(&done.prefill, done.ticket, PrefillEnd::Dropped, start);
            running.extend(scheduler.advance(start));
            running.extend(submit(&mut scheduler, request(), start));
        }
        println!(
            "| {ranks} | {} | {:.0} |",
            scheduler.waiting(),
            began.elapsed().as_secs_f64() * 50.0
        );
    }
}
