//! Holding requests back, against model engines that batch.

use super::*;

struct Work {
    arrives: u64,
    tokens_left: u64,
    ticket: Ticket,
}

/// A prefill that takes up to `batch` tokens in a step, at 40 a millisecond plus a fixed cost.
#[derive(Default)]
struct Engine {
    queue: VecDeque<Work>,
    finishing: Vec<Ticket>,
    busy_until: u64,
}

impl Engine {
    fn tick(&mut self, time: u64, batch: u64) -> Vec<Ticket> {
        if time < self.busy_until {
            return Vec::new();
        }
        let finished = std::mem::take(&mut self.finishing);
        let mut room = batch;
        while let Some(work) = self.queue.front_mut().filter(|x| room > 0 && x.arrives <= time) {
            let taken = room.min(work.tokens_left);
            room -= taken;
            work.tokens_left -= taken;
            if work.tokens_left == 0 {
                self.finishing.push(work.ticket);
                self.queue.pop_front();
            }
        }
        self.busy_until = if room < batch { time + 100 + (batch - room) / 40 } else { time };
        finished
    }
}

/// Runs clients that each ask again when answered. Returns the size of each finished request.
fn saturate(policy: Policy, ranks: u32, batch: u64, clients: &[u64], millis: u64) -> Vec<u64> {
    let mut rig = Rig::new(policy, ranks, 1);
    let mut engines: Vec<Engine> = (0..ranks).map(|_| Engine::default()).collect();
    let mut sizes = std::collections::HashMap::new();
    let mut asking = clients.to_vec();
    let mut finished = Vec::new();
    for time in (0..millis).step_by(5) {
        let mut placed = Vec::new();
        for size in asking.drain(..) {
            let ticket = match rig.submit(&demand(size)) {
                Submitted::Placed(placement) => placed.push_mut(placement).ticket,
                Submitted::Queued(ticket) => ticket,
                refused => panic!("{refused:?}"),
            };
            sizes.insert(ticket, size);
        }
        for ticket in engines.iter_mut().flat_map(|engine| engine.tick(time, batch)) {
            rig.finish(ticket);
            placed.extend(rig.poll());
            asking.extend(sizes.remove(&ticket));
        }
        placed.extend(rig.poll());
        for placement in placed {
            let ticket = placement.ticket;
            let work = Work { arrives: time + 10, tokens_left: sizes[&ticket], ticket };
            engines[prefill_of(&placement) as usize].queue.push_back(work);
        }
        finished.extend(&asking);
        rig.pass(5);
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
fn a_large_pool_leaves_no_batch_short_either() {
    for clients in [vec![12_000; 160], [[40_000; 80], [2000; 80]].concat()] {
        let tokens = |policy| saturate(policy, 40, 8192, &clients, 30_000).iter().sum::<u64>();
        let ours = tokens(Policy::CacheAware);
        let unqueued = tokens(Policy::RoundRobin);
        assert!(ours * 100 >= unqueued * 98, "{ours} of {unqueued}");
    }
}

#[test]
fn short_prompts_wait_for_a_narrow_window_rather_than_behind_a_long_prompt() {
    let mut rig = Rig::new(Policy::CacheAware, 2, 1);
    assert_eq!(prefill_of(&rig.place(&demand(100_000))), 0);
    // The other rank answers one prompt at a time, and so narrows its window.
    let mut running = VecDeque::new();
    for _ in 0..16 {
        running.extend(rig.try_place(&demand(500)));
    }
    for _ in 0..48 {
        rig.pass(50);
        let done = running.pop_front().unwrap();
        assert_eq!(prefill_of(&done), 1);
        rig.finish(done.ticket);
        running.extend(rig.poll());
        running.extend(rig.try_place(&demand(500)));
    }
    assert!(rig.scheduler.queues().len() > 0);
    // None waits for ever, should the better rank hang.
    rig.pass(10_000);
    rig.poll();
    assert_eq!(rig.scheduler.queues().len(), 0);
}
