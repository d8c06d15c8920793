//! Schedulers of one fleet that tell each other of their requests.

mod hangs;
mod missed;

use super::*;
use crate::fleet::{EngineReport, Outage, RankReport};
use crate::replica::{Hint, Position, ReplicaId, Replication, TIME_TO_LIVE};

const DECODE: u64 = 2;

struct Replica {
    rig: Rig,
    replication: Replication,
    id: ReplicaId,
    batches: u64,
}

/// Each has a prefill, numbered 1, and a decode, both of `ranks` ranks.
fn replicas<const N: usize>(ranks: u32) -> [Replica; N] {
    let now = Instant::now();
    std::array::from_fn(|number| {
        let mut replica = Replica::alone(number as u64, now);
        replica.meet_fleet(ranks);
        replica
    })
}

fn linked(ranks: u32) -> [Replica; 2] {
    let [mut a, mut b] = replicas(ranks);
    a.recap(&mut b);
    b.recap(&mut a);
    [a, b]
}

impl Replica {
    fn alone(number: u64, now: Instant) -> Self {
        let mut rig = Rig { now, ..Rig::empty(Policy::CacheAware) };
        let replication = Replication::new(ReplicaId(number), &mut rig.scheduler);
        Self { rig, replication, id: ReplicaId(number), batches: 0 }
    }

    fn meet_fleet(&mut self, ranks: u32) {
        for (number, role) in [(1, Role::Prefill), (2, Role::Decode)] {
            let mut instance = instance(number, role, ranks);
            instance.profile.started = Some(1);
            instance.profile.capacity.rank_tokens = Some(1_000_000);
            self.rig.add(instance);
        }
    }

    fn send(&mut self, to: &mut Self, starts_recap: bool, hints: Vec<Hint>) -> bool {
        self.batches += 1;
        to.rig.now = to.rig.now.max(self.rig.now);
        let position = Position { from: self.id, number: self.batches, starts_recap };
        to.replication.receive(position, hints, &mut to.rig.scheduler, to.rig.now)
    }

    fn tick(&mut self) {
        self.rig.apply(Event::Tick);
        self.replication.follow(&mut self.rig.scheduler, self.rig.now);
    }

    fn watch(&mut self, seconds: u64) {
        for _ in 0..seconds {
            self.rig.pass(1000);
            self.tick();
        }
    }

    fn set_cut_off(&mut self, is_cut_off: bool) {
        self.replication.set_cut_off(is_cut_off, &mut self.rig.scheduler, self.rig.now);
    }

    /// False if `to` asks for a recap.
    fn tell(&mut self, to: &mut Self) -> bool {
        self.tick();
        let news = self.replication.take_news().unwrap();
        self.send(to, false, news)
    }

    fn recap(&mut self, to: &mut Self) {
        self.replication.follow(&mut self.rig.scheduler, self.rig.now);
        self.replication.take_news();
        assert!(self.send(to, true, self.replication.recap(&self.rig.scheduler, self.rig.now)));
    }

    /// Takes a request to its first token, at 10 tokens a millisecond.
    fn begin(&mut self, demand: &Demand) -> Placement {
        let placement = self.rig.place(demand);
        self.rig.pass(20 + (placement.prompt_tokens - placement.expected_hit_tokens) / 10);
        if matches!(placement.assignment, Assignment::Pair { .. }) {
            self.rig.report(placement.ticket, Progress::Prefilled(PromptUsage::default()));
            self.rig.report(placement.ticket, Progress::HandedOff { streamed: true });
            self.rig.pass(200);
        }
        self.rig.report(placement.ticket, Progress::FirstOutput);
        placement
    }

    fn answer(&mut self, demand: &Demand) -> Placement {
        let placement = self.begin(demand);
        self.rig.report(placement.ticket, Progress::Completed(Role::Decode));
        placement
    }

    fn sibling_requests(&self, number: u64) -> usize {
        let loads = self.rig.loads(number);
        loads.iter().map(|load| load.sibling_requests).sum()
    }

    fn check(&mut self, finding: Finding) {
        let [prefill, decode] = [1, DECODE].map(|number| self.rig.rank(number, 0));
        let verdict = Verdict::new(finding, SHORT_PROMPT_TOKENS);
        self.rig.apply(Event::Verified { prefill: &prefill, decode: &decode, verdict });
    }

    fn faults(&self) -> Vec<Cause> {
        self.rig.scheduler.health().pairs().broken().map(|pair| pair.cause).collect()
    }

    fn restart(&mut self, number: u16, role: Role) {
        self.rig.change(number.into(), |member, now| member.record_outage(Outage::Refused, now));
        let mut next = instance(number, role, 1);
        next.profile.started = Some(2);
        self.rig.add(next);
    }
}

/// All conversations share an opening. Each turn adds two blocks.
fn turn(conversation: u64, number: usize) -> Demand {
    demand_for([text(0, 80), text(1 + conversation, 160 + 2 * number)].concat())
}

#[test]
fn another_replicas_load_is_avoided_but_not_reported_as_this_replicas() {
    let [mut a, mut b] = linked(2);
    let theirs = a.rig.place(&demand(5000));
    a.tell(&mut b);
    assert_eq!((b.rig.load(1), b.sibling_requests(1)), ((0, 0), 1));
    for _ in 0..3 {
        let ours = b.rig.serve(&demand(10));
        assert!(prefill_of(&ours) != prefill_of(&theirs) && decode_of(&ours) != decode_of(&theirs));
    }
    a.rig.finish(theirs.ticket);
    a.tell(&mut b);
    assert_eq!([1, DECODE].map(|number| b.sibling_requests(number)), [0, 0]);
}

#[test]
fn turns_that_alternate_between_replicas_are_appended_on_one_decode() {
    let [mut a, mut b] = linked(4);
    let first = a.answer(&turn(0, 0));
    // That took longer than another replica may be silent.
    a.tell(&mut b);
    b.recap(&mut a);
    for number in 1..8 {
        assert!(a.tell(&mut b));
        std::mem::swap(&mut a, &mut b);
        let next = a.answer(&turn(0, number));
        assert_eq!(decode_of(&next), decode_of(&first));
        assert_eq!(next.reason == Reason::ReturningTurn, number >= 2, "turn {number}");
        assert!(next.expected_hit_tokens > next.prompt_tokens * 9 / 10);
    }
}

#[test]
fn a_silent_replicas_load_ages_out_and_comes_back_with_a_recap() {
    let [mut a, mut b] = linked(1);
    a.rig.place(&demand(1_000_000));
    a.tell(&mut b);
    let waiting = b.rig.enqueue(&demand(10));
    b.rig.pass(TIME_TO_LIVE.as_millis() as u64 + 1);
    b.tick();
    assert_eq!(b.rig.poll()[0].ticket, waiting);
    assert!(!a.tell(&mut b));
    for _ in 0..2 {
        a.recap(&mut b);
        assert_eq!([1, DECODE].map(|number| b.sibling_requests(number)), [1, 1]);
    }
}

#[test]
fn a_lost_batch_is_noticed() {
    let [mut a, mut b] = linked(1);
    a.batches += 1;
    assert!(!a.tell(&mut b));
}

#[test]
fn a_new_replica_learns_of_conversations_even_from_before_it_knew_the_fleet() {
    let [mut a, mut b] = linked(4);
    let homes: Vec<_> = (0..4).map(|x| decode_of(&a.answer(&turn(x, 0)))).collect();
    for (conversation, number) in (0..4).flat_map(|x| [(x, 1), (x, 2)]) {
        a.answer(&turn(conversation, number));
    }
    a.tell(&mut b);
    let mut new = Replica::alone(2, b.rig.now);
    b.recap(&mut new);
    new.meet_fleet(4);
    assert!(!b.tell(&mut new));
    b.recap(&mut new);
    for conversation in (0..4).rev() {
        let next = new.answer(&turn(conversation, 3));
        assert_eq!(
            (next.reason, decode_of(&next)),
            (Reason::ReturningTurn, homes[conversation as usize])
        );
    }
}

#[test]
fn a_spoiled_cache_is_forgotten_by_replicas_and_left_out_of_recaps() {
    let [mut a, mut b] = linked(1);
    (0..3).for_each(|number| drop(a.answer(&turn(0, number))));
    let late = a.rig.place(&demand(10));
    a.rig.report(late.ticket, Progress::CacheSpoiled);
    a.tell(&mut b);
    let [_, _, mut new] = replicas(1);
    b.recap(&mut new);
    for replica in [&mut b, &mut new] {
        assert_ne!(replica.rig.place(&turn(0, 3)).reason, Reason::ReturningTurn);
    }
}

#[test]
fn another_replicas_requests_prove_no_hand_off_and_no_hang() {
    let [mut a, mut b] = linked(1);
    let ours = b.rig.place(&demand(10)).ticket;
    b.rig.report(ours, Progress::Prefilled(PromptUsage::default()));
    b.rig.report(ours, Progress::HandedOff { streamed: false });
    let before = b.rig.scheduler.evidence(ours);
    a.begin(&demand(10));
    a.tell(&mut b);
    assert_eq!(b.rig.scheduler.evidence(ours), before);

    b.rig.report(ours, Progress::Cancelled);
    a.rig.place(&demand(10));
    let idle = RankReport { work_done: Some(1), running: Some(1), ..RankReport::default() };
    let report = EngineReport { ranks: [(0, idle)].into(), ..EngineReport::default() };
    for _ in 0..30 {
        a.rig.pass(1000);
        a.tell(&mut b);
        let read = b.rig.now..b.rig.now;
        b.rig.apply(Event::Report { instance: InstanceId(DECODE), report: &report, read });
        b.tick();
    }
    let is_lost =
        |x: &Replica, number| x.rig.scheduler.health().rank_loss(&x.rig.rank(number, 0)).is_some();
    assert_eq!([is_lost(&a, 1), is_lost(&b, 1), is_lost(&b, DECODE)], [true, false, false]);
}

#[test]
fn a_replica_that_always_sees_room_first_does_not_keep_it_all() {
    let [mut a, mut b] = linked(1);
    let large = demand(600_000);
    let mut running = a.rig.place(&large).ticket;
    a.tell(&mut b);
    b.rig.enqueue(&large);
    let turn = (0..10).position(|_| {
        a.rig.finish(running);
        running = a.rig.place(&large).ticket;
        a.tell(&mut b);
        !b.rig.poll().is_empty()
    });
    assert!(turn.is_some_and(|turn| turn > 0));
}

#[test]
fn a_broken_pair_is_out_everywhere_until_a_check_passes_anywhere() {
    for (finding, cause) in
        [(Finding::Failed, Cause::Failing), (Finding::WrongText, Cause::WrongText)]
    {
        let [mut a, mut b] = linked(1);
        a.check(finding);
        a.tell(&mut b);
        assert_eq!(b.faults(), [cause]);
        b.check(Finding::Sound);
        b.tell(&mut a);
        assert_eq!(a.faults(), []);
    }
}

#[test]
fn a_finding_from_before_a_passed_check_is_not_brought_back() {
    let [mut a, mut b] = linked(1);
    a.check(Finding::WrongText);
    b.rig.pass(1000);
    b.check(Finding::Sound);
    a.rig.pass(2000);
    a.recap(&mut b);
    assert_eq!(b.faults(), []);
}

#[test]
fn a_replica_knows_a_stale_handshake_that_only_its_replica_arranged() {
    let [mut a, mut b] = linked(1);
    a.answer(&demand(10));
    a.tell(&mut b);
    let [_, _, mut new] = replicas(1);
    b.recap(&mut new);
    for replica in [&mut b, &mut new] {
        replica.restart(1, Role::Prefill);
        assert_eq!(replica.faults(), [Cause::Restart]);
    }
}

#[test]
fn a_pair_that_is_out_on_anothers_word_comes_back_when_its_finder_withdraws() {
    let [mut a, mut b] = linked(1);
    a.answer(&demand(10));
    a.tell(&mut b);
    b.restart(2, Role::Decode);
    b.restart(1, Role::Prefill);
    a.rig.pass(1000);
    a.restart(1, Role::Prefill);
    a.tell(&mut b);
    assert_eq!(b.faults(), [Cause::Restart]);
    a.restart(2, Role::Decode);
    a.tell(&mut b);
    assert_eq!(b.faults(), []);
}

#[test]
fn replicas_that_are_cut_off_choose_the_same_homes() {
    let agreed = |is_cut_off| {
        let mut both: [Replica; 2] = replicas(4);
        for (number, replica) in both.iter_mut().enumerate() {
            replica.set_cut_off(is_cut_off);
            // The opening has to be seen often before it counts as everyone's.
            for other in 0..21 + number as u64 {
                replica.answer(&turn(1000 + other, 0));
            }
        }
        let ranks = |x: &Placement| (prefill_of(x), decode_of(x));
        let [a, b] = &mut both;
        // A turn that adds very much is not known for one, even by the replica that saw the last.
        let agree = |x: &u64| {
            let first = ranks(&a.answer(&turn(*x, 0)));
            [1, 200].iter().all(|number| ranks(&b.answer(&turn(*x, *number))) == first)
        };
        (0..32).filter(agree).count()
    };
    assert!(agreed(true) >= 28 && agreed(false) < 16, "{} and {}", agreed(true), agreed(false));
}
