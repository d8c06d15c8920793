//! Pairs that fail, engines that restart, and the choice of what to check.

mod ejections;
mod proofs;

use std::collections::BTreeSet;

use super::hangs::figures;
use super::*;
use crate::fleet::{EngineReport, Outage, RankReport};
use crate::moriio::Mode;

type Ranks = [(u64, u32); 2];

/// Odd numbers are prefills. `started` is what its `/metrics` say.
fn engine(number: u16, mode: Mode, ranks: u32, started: Option<u64>) -> Instance {
    let role = if number % 2 == 1 { Role::Prefill } else { Role::Decode };
    let mut instance = test_instance(number, role, "0.35.0", |ping| {
        ping.mode = mode;
        ping.dp_size = ranks;
        ping.kv.handshake = (6000 + 10 * number).try_into().unwrap();
    });
    instance.profile.started = started;
    instance
}

fn numbers(ranks: [&RankRef; 2]) -> Ranks {
    ranks.map(|rank| (rank.instance.id.0, rank.rank))
}

impl Rig {
    fn of(policy: Policy, mode: Mode, engines: u16, ranks: u32, interval: Option<u64>) -> Self {
        let mut rig = Self::empty(policy);
        let mut options = *rig.scheduler.options();
        options.checks = interval.map_or(Pace::Never, |x| Pace::Every(Duration::from_secs(x)));
        rig.scheduler = Scheduler::new(options, 1);
        (1..=engines).for_each(|number| rig.add(engine(number, mode, ranks, Some(1))));
        rig
    }

    fn transfer(&mut self, demand: &Demand) -> Ranks {
        let placement = self.place(demand);
        self.report(placement.ticket, Progress::Prefilled(PromptUsage::default()));
        self.report(placement.ticket, Progress::FirstOutput);
        self.report(placement.ticket, Progress::Completed(Role::Decode));
        numbers(ranks_of(&placement))
    }

    fn pairs_in_use(&mut self) -> BTreeSet<Ranks> {
        (0..200).map(|session| self.transfer(&Demand { session, ..demand(10) })).collect()
    }

    fn fail_pair(&mut self, ranks: Ranks) {
        let [prefill, decode] = ranks.map(|(number, rank)| self.rank(number, rank));
        self.apply(Event::PairFailed { prefill: &prefill, decode: &decode });
    }

    /// Runs every check that is due, and gives their pairs.
    fn check(&mut self, finding: impl Fn(Ranks) -> Finding) -> Vec<Ranks> {
        let mut checked = Vec::new();
        while let Some(check) = self.scheduler.take_check(self.now) {
            let Check::Pair { prefill, decode, depth, .. } = &check else { panic!("{check:?}") };
            checked.push(numbers([prefill, decode]));
            assert!(checked.len() < 1000, "checks never end");
            let verdict = Verdict::new(finding(numbers([prefill, decode])), depth.tokens());
            self.apply(Event::Checked(&check, verdict));
        }
        checked
    }

    fn verify(&mut self, ranks: Ranks, finding: Finding) {
        let [prefill, decode] = ranks.map(|(number, rank)| self.rank(number, rank));
        let verdict = Verdict::new(finding, SHORT_PROMPT_TOKENS);
        self.apply(Event::Verified { prefill: &prefill, decode: &decode, verdict });
    }

    fn causes(&self) -> Vec<Cause> {
        self.scheduler.health().pairs().broken().map(|pair| pair.cause).collect()
    }

    fn ejected(&self) -> Vec<u64> {
        let is_ejected = |x: &Member| self.loads(x.instance.id.0)[0].ejected;
        self.members.iter().filter(|(_, x)| is_ejected(x)).map(|(number, _)| *number).collect()
    }

    fn restart(&mut self, instance: Instance) {
        let number = instance.id.0;
        self.pass(1000);
        self.change(number, |member, now| member.record_outage(Outage::Refused, now));
        self.change(number, |member, now| {
            member.instance = instance.into();
            member.record_healthy(now);
        });
    }
}

const FIRST: Ranks = [(1, 0), (2, 0)];

#[test]
fn a_failing_pair_is_out_and_both_its_ranks_keep_their_other_pairs() {
    for policy in POLICIES {
        let mut rig = Rig::of(policy, Mode::Read, 4, 1, None);
        (0..5).for_each(|_| rig.fail_pair(FIRST));
        assert_eq!(rig.ejected(), [0; 0]);
        assert_eq!(rig.check(|_| Finding::Failed), [FIRST]);
        let used = rig.pairs_in_use();
        assert!(!used.contains(&FIRST));
        assert_eq!(used.iter().flatten().collect::<BTreeSet<_>>().len(), 4, "{policy:?}: {used:?}");
        assert!(rig.check(|_| Finding::Sound).is_empty());
        rig.pass(2000);
        assert_eq!(rig.check(|_| Finding::Sound), [FIRST]);
        assert_eq!(rig.causes(), []);
    }
}

#[test]
fn bad_requests_alone_never_put_the_last_pair_out() {
    let mut rig = Rig::of(Policy::CacheAware, Mode::Read, 2, 1, None);
    (0..100).for_each(|_| rig.fail_pair(FIRST));
    assert!(rig.scheduler.has_working_pair(rig.now));
    rig.check(|_| Finding::Failed);
    assert!(
        !rig.scheduler.has_working_pair(rig.now) && !rig.scheduler.can_serve(&demand(1), rig.now)
    );
    let queued = rig.enqueue(&demand(1));
    assert!(rig.poll().is_empty());
    rig.verify(FIRST, Finding::Sound);
    assert_eq!(rig.poll()[0].ticket, queued);
}

#[test]
fn two_checks_put_out_a_whole_link_but_one_bad_rank_does_not() {
    for (second, has_pair) in [([(1, 1), (2, 1)], false), ([(1, 0), (2, 1)], true)] {
        let mut rig = Rig::of(Policy::CacheAware, Mode::Read, 2, 8, None);
        rig.verify(FIRST, Finding::Failed);
        rig.verify(second, Finding::Failed);
        assert_eq!(rig.scheduler.has_working_pair(rig.now), has_pair);
    }
}

#[test]
fn the_one_sound_pair_of_a_large_fleet_is_found() {
    let mut rig = Rig::of(Policy::CacheAware, Mode::Read, 2, 1, None);
    (3..100).step_by(2).for_each(|number| rig.add(engine(number, Mode::Read, 1, None)));
    (1..100)
        .step_by(2)
        .filter(|x| *x != 51)
        .for_each(|x| rig.verify([(x, 0), (2, 0)], Finding::Failed));
    assert_eq!(rig.pairs_in_use(), [[(51, 0), (2, 0)]].into());
}

#[test]
fn a_restart_breaks_the_pairs_whose_mover_knew_the_engine() {
    for (mode, peer, mover) in [(Mode::Read, 1, 2), (Mode::Write, 2, 1)] {
        let mut rig = Rig::of(Policy::RoundRobin, mode, 4, 1, None);
        rig.transfer(&rig.pinned(10, FIRST));
        // A lost probe is no restart.
        rig.restart(engine(peer, mode, 1, Some(1)));
        assert_eq!(rig.causes(), []);
        rig.restart(engine(peer, mode, 1, Some(2)));
        assert_eq!(rig.causes(), [Cause::Restart]);
        assert!(!rig.pairs_in_use().contains(&FIRST));
        rig.pass(3_600_000);
        assert_eq!(rig.check(|_| Finding::Sound), Vec::<Ranks>::new(), "it could kill a decode");
        rig.restart(engine(mover, mode, 1, Some(2)));
        assert_eq!(rig.causes(), []);
    }
}

#[test]
fn a_new_handshake_port_cures_it_and_the_old_one_stays_spoilt() {
    let mut rig = Rig::of(Policy::CacheAware, Mode::Read, 2, 1, None);
    rig.transfer(&demand(10));
    for (started, port, causes) in [(2, 7000, vec![]), (3, 6010, vec![Cause::Restart])] {
        let mut prefill = engine(1, Mode::Read, 1, Some(started));
        prefill.transfer_address.handshake = u16::try_into(port).unwrap();
        rig.apply(Event::MemberRemoved(InstanceId(1)));
        rig.add(prefill);
        assert_eq!(rig.causes(), causes);
    }
}

#[test]
fn a_restart_that_is_only_guessed_is_checked_once() {
    for (finding, causes) in [(Finding::Sound, vec![]), (Finding::Failed, vec![Cause::Restart])] {
        let mut rig = Rig::of(Policy::CacheAware, Mode::Read, 2, 1, None);
        rig.transfer(&demand(10));
        rig.restart(engine(1, Mode::Read, 1, None));
        assert_eq!(rig.check(|_| finding), [FIRST]);
        rig.pass(3_600_000);
        assert!(rig.check(|_| finding).is_empty());
        assert_eq!(rig.causes(), causes);
    }
}

#[test]
fn a_count_of_requests_that_has_fallen_proves_a_restart() {
    let mut rig = Rig::of(Policy::CacheAware, Mode::Write, 2, 1, None);
    rig.transfer(&demand(10));
    for text in
        ["http_requests_total{a=\"b\"} 2.0\nhttp_requests_total 3.0", "http_requests_total 4.0"]
    {
        let read = rig.now..rig.now;
        rig.apply(Event::Report {
            instance: InstanceId(2),
            report: &EngineReport::parse(text),
            read,
        });
    }
    rig.restart(engine(2, Mode::Write, 1, None));
    assert!(rig.check(|_| Finding::Sound).is_empty());
    assert_eq!(rig.causes(), [Cause::Restart]);
}

#[test]
fn wrong_text_outlasts_a_restart_and_a_check_that_says_nothing() {
    let mut rig = Rig::of(Policy::CacheAware, Mode::Read, 2, 1, None);
    rig.verify(FIRST, Finding::WrongText);
    rig.pass(3_600_000);
    assert!(rig.check(|_| Finding::Sound).is_empty());
    rig.restart(engine(2, Mode::Read, 1, Some(2)));
    assert_eq!(rig.check(|_| Finding::Inconclusive), [FIRST]);
    assert_eq!(rig.causes(), [Cause::WrongText]);
    rig.verify(FIRST, Finding::Sound);
    assert_eq!(rig.causes(), []);
}

#[test]
fn wrong_text_has_the_other_pairs_of_its_ranks_checked_at_once() {
    let mut rig = Rig::of(Policy::CacheAware, Mode::Read, 6, 1, Some(1000));
    rig.check(|_| Finding::Sound);
    rig.verify(FIRST, Finding::WrongText);
    rig.check(|[prefill, _]| if prefill.0 == 1 { Finding::WrongText } else { Finding::Sound });
    assert_eq!(rig.causes(), [Cause::WrongText; 3]);
}

#[test]
fn a_write_that_waits_for_its_turn_is_not_a_lost_push() {
    for (deferred, checks) in [(0, 0), (1, 1)] {
        let mut rig = Rig::of(Policy::CacheAware, Mode::Write, 2, 1, None);
        let ticket = rig.place(&demand(10)).ticket;
        rig.report(ticket, Progress::Prefilled(PromptUsage::default()));
        rig.report(ticket, Progress::HandedOff { streamed: true });
        for second in 1..10 {
            rig.watch(1);
            rig.observe(2, RankReport { waiting: Some(1), deferred, ..figures(second, 0) });
        }
        assert_eq!(rig.scheduler.loss(ticket, rig.now), None);
        assert_eq!(rig.check(|_| Finding::Failed).len(), checks);
        assert_eq!(
            rig.scheduler.loss(ticket, rig.now),
            (checks > 0).then_some(Loss::Pair(Cause::Failing))
        );
    }
}

#[test]
fn a_check_that_moved_no_kv_clears_nothing_and_is_not_repeated_at_once() {
    let mut rig = Rig::of(Policy::RoundRobin, Mode::Write, 4, 1, None);
    rig.transfer(&rig.pinned(10, [(3, 0), (4, 0)]));
    rig.restart(engine(4, Mode::Write, 1, None));
    (0..3).for_each(|_| rig.fail_pair(FIRST));
    assert_eq!(rig.check(|_| Finding::Inconclusive).len(), 2);
    assert_eq!(rig.causes(), [Cause::Restart]);
    assert!(!rig.pairs_in_use().contains(&FIRST));
}

#[test]
fn a_new_link_stays_out_if_its_first_checks_fail() {
    let mut rig = Rig::of(Policy::CacheAware, Mode::Read, 2, 4, Some(10));
    assert_eq!(rig.check(|_| Finding::WrongText).len(), 2);
    assert!(!rig.scheduler.has_working_pair(rig.now));
}

#[test]
fn wrong_text_on_a_rank_that_is_no_more_is_not_checked_for_good() {
    let mut rig = Rig::of(Policy::CacheAware, Mode::Read, 2, 8, None);
    rig.verify([(1, 5), (2, 5)], Finding::WrongText);
    rig.restart(engine(2, Mode::Read, 4, Some(2)));
    assert!(rig.check(|_| Finding::Sound).is_empty() && rig.causes().is_empty());
}

#[test]
fn a_check_that_fails_in_a_full_decodes_queue_puts_no_pair_out() {
    let mut rig = Rig::of(Policy::CacheAware, Mode::Read, 2, 1, None);
    rig.observe(2, RankReport { waiting: Some(40), ..figures(1, 0) });
    rig.pass(54_000);
    (0..3).for_each(|_| rig.fail_pair(FIRST));
    assert_eq!(rig.check(|_| Finding::Failed), [FIRST]);
    assert!(rig.scheduler.has_working_pair(rig.now));
    // The same figures again are those of a decode that has hung.
    rig.observe(2, RankReport { waiting: Some(40), ..figures(1, 0) });
    rig.pass(2000);
    assert_eq!(rig.check(|_| Finding::Failed), [FIRST]);
    assert!(!rig.scheduler.has_working_pair(rig.now));
}

#[test]
fn a_restart_that_a_replica_saw_outlasts_the_next_one() {
    let mut rig = Rig::of(Policy::CacheAware, Mode::Write, 2, 1, None);
    let link = PairId::of(&rig.rank(1, 0), &rig.rank(2, 0)).link();
    let news = PairNews::Broken {
        cause: Cause::Restart,
        tokens: 0,
        age: Duration::ZERO,
        may_check: false,
    };
    rig.apply(Event::Pair(link, news));
    rig.restart(engine(2, Mode::Write, 1, Some(2)));
    assert!(rig.check(|_| Finding::Sound).is_empty());
    assert_eq!(rig.causes(), [Cause::Restart]);
}

#[test]
fn an_engine_that_dies_before_it_answers_takes_its_pairs_with_it() {
    let mut rig = Rig::of(Policy::CacheAware, Mode::Read, 2, 1, None);
    rig.verify(FIRST, Finding::WrongText);
    rig.apply(Event::MemberRemoved(InstanceId(1)));
    let mut fleet = Fleet::default();
    fleet
        .register(Instance { id: InstanceId(9), ..engine(1, Mode::Read, 1, None) }.into(), rig.now);
    rig.apply(Event::MemberChanged(fleet.members().next().unwrap()));
    assert_eq!(rig.causes(), [Cause::WrongText]);
    rig.apply(Event::MemberRemoved(InstanceId(9)));
    assert_eq!(rig.causes(), []);
}
