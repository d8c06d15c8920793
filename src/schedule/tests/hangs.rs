//! Ranks that stop making progress, and ranks that are only slow.

use super::*;
use crate::fleet::{EngineReport, Outage, RankReport};

impl Rig {
    /// Lets time pass, with the ticks that a running proxy gives.
    pub(super) fn watch(&mut self, seconds: u64) {
        for _ in 0..4 * seconds {
            self.pass(250);
            self.apply(Event::Tick);
        }
    }

    /// Rank 0's figures.
    pub(super) fn observe(&mut self, number: u64, figures: RankReport) {
        let report = EngineReport { ranks: [(0, figures)].into(), ..EngineReport::default() };
        let read = self.now..self.now;
        self.apply(Event::Report { instance: InstanceId(number), report: &report, read });
    }

    fn is_hung(&self, number: u64) -> bool {
        matches!(self.scheduler.health().rank_loss(&self.rank(number, 0)), Some(Loss::Hung(..)))
    }

    /// Has a DP2 prefill show a speed of 10,000 tokens a second.
    fn warmed(policy: Policy) -> Self {
        let mut rig = Self::new(policy, 2, 1);
        for rank in [0, 1] {
            let ticket = rig.place(&rig.pinned(1000, [(1, rank), (2, 0)])).ticket;
            rig.pass(100);
            rig.finish(ticket);
        }
        rig
    }

    /// The instances that are due a check.
    fn checked(&mut self) -> Vec<u64> {
        let checks = std::iter::from_fn(|| self.scheduler.take_check(self.now));
        checks
            .filter_map(|x| if let Check::Rank(x) = x { Some(x.instance.id.0) } else { None })
            .collect()
    }

    pub(super) fn pinned(&self, tokens: u64, ranks: [(u64, u32); 2]) -> Demand {
        let [prefill, decode] = ranks.map(|(number, rank)| self.rank(number, rank));
        Demand { pin: Some(Pin::Pair { prefill, decode }), ..demand(tokens) }
    }
}

pub(super) fn figures(work_done: u64, kv_usage: u64) -> RankReport {
    let counts = RankReport { waiting: Some(0), running: Some(1), ..RankReport::default() };
    RankReport { work_done: Some(work_done), kv_usage: Some(kv_usage), ..counts }
}

#[test]
fn a_silent_prefill_is_left_only_once_another_is_seen_to_work() {
    for policy in POLICIES {
        let mut rig = Rig::warmed(policy);
        let stuck = rig.place(&demand(1000)).ticket;
        rig.add(instance(3, Role::Prefill, 1));
        rig.watch(2);
        assert_eq!(rig.checked(), [0; 0]);
        rig.watch(2);
        assert_eq!(rig.checked(), [1, 3]);
        assert!(!rig.is_hung(1));
        rig.watch(2);
        assert!(rig.is_hung(1) && rig.scheduler.loss(stuck, rig.now).is_none());
        for session in 0..20 {
            let placement = rig.serve(&Demand { session, ..demand(10) });
            assert_eq!(ranks_of(&placement)[0].instance.id.0, 3);
        }
        assert!(matches!(rig.scheduler.loss(stuck, rig.now), Some(Loss::Hung(Role::Prefill, _))));
        rig.finish(stuck);
        rig.watch(1);
        assert!(!rig.is_hung(1));
    }
}

#[test]
fn one_dp_rank_that_works_shows_that_all_do() {
    let mut rig = Rig::warmed(Policy::RoundRobin);
    rig.place(&rig.pinned(1000, [(1, 0), (2, 0)]));
    for _ in 0..20 {
        rig.serve(&rig.pinned(10, [(1, 1), (2, 0)]));
        rig.watch(1);
    }
    assert!(!rig.is_hung(1));
}

#[test]
fn a_report_is_needed_only_for_an_overdue_hand_off_or_a_verdict() {
    let mut rig = Rig::new(Policy::CacheAware, 1, 8);
    let wanted = |rig: &Rig| rig.scheduler.health().wants_report(InstanceId(2), rig.now);
    let ticket = rig.place(&demand(10)).ticket;
    rig.report(ticket, Progress::Prefilled(PromptUsage::default()));
    rig.report(ticket, Progress::HandedOff { streamed: false });
    assert_eq!(wanted(&rig), None);
    rig.watch(2);
    assert_eq!(wanted(&rig), Some(Duration::MAX));
    rig.watch(5);
    assert_eq!(wanted(&rig), Some(Duration::from_secs(10)));
    rig.observe(2, figures(7, 0));
    rig.watch(9);
    assert_eq!(wanted(&rig), Some(Duration::ZERO));
}

#[test]
fn requests_that_keep_coming_do_not_put_off_the_verdict() {
    let mut rig = Rig::warmed(Policy::RoundRobin);
    for _ in 0..11 {
        rig.place(&rig.pinned(10_000, [(1, 0), (2, 0)]));
        rig.watch(1);
    }
    assert!(rig.is_hung(1));
}

#[test]
fn a_long_prompt_is_given_its_time_even_if_it_was_thought_to_be_cached() {
    let mut rig = Rig::warmed(Policy::CacheAware);
    let long =
        Demand { pin: rig.pinned(0, [(1, 0), (2, 0)]).pin, ..demand_with(400_000, text(1, 64)) };
    for _ in 0..2 {
        let ticket = rig.place(&long).ticket;
        // Five times as slow for each token as the short ones were.
        rig.watch(200);
        assert!(!rig.is_hung(1));
        rig.finish(ticket);
    }
}

#[test]
fn a_prefill_whose_figures_move_is_never_hung() {
    let mut rig = Rig::warmed(Policy::CacheAware);
    rig.place(&rig.pinned(1000, [(1, 0), (2, 0)]));
    for chunk in 0..100 {
        rig.observe(1, figures(1000, chunk));
        rig.watch(3);
        assert!(!rig.is_hung(1));
    }
    rig.watch(10);
    assert!(rig.is_hung(1));
}

#[test]
fn a_pause_of_the_proxy_is_no_silence_of_an_engine() {
    let mut rig = Rig::warmed(Policy::CacheAware);
    rig.place(&rig.pinned(1000, [(1, 0), (2, 0)]));
    rig.watch(1);
    rig.pass(70_000);
    rig.watch(2);
    assert!(!rig.is_hung(1));
}

#[test]
fn a_decode_is_hung_only_while_it_says_that_it_has_requests() {
    for (running, work_done, is_hung) in [(1, 7, true), (0, 7, false), (1, 0, false)] {
        let mut rig = Rig::new(Policy::CacheAware, 1, 1);
        let ticket = rig.place(&demand(10)).ticket;
        rig.report(ticket, Progress::Prefilled(PromptUsage::default()));
        rig.report(ticket, Progress::FirstOutput);
        rig.observe(2, RankReport { running: Some(running), ..figures(work_done, 0) });
        rig.watch(7);
        assert_eq!(rig.is_hung(2), is_hung, "{running} running, {work_done} done");
    }
}

#[test]
fn the_last_rank_is_used_while_it_may_be_compiling_and_then_given_up() {
    let mut rig = Rig::new(Policy::RoundRobin, 1, 1);
    let first = rig.place(&demand(10)).ticket;
    rig.watch(200);
    assert!(rig.is_hung(1) && rig.scheduler.has_working_pair(rig.now));
    assert!(!rig.scheduler.has_working_ranks(&demand(10), rig.now));
    rig.finish(first);
    rig.watch(1);
    let second = rig.place(&demand(10)).ticket;
    rig.watch(70);
    assert!(!rig.scheduler.has_working_pair(rig.now));
    let queued = rig.enqueue(&demand(10));
    rig.finish(second);
    rig.watch(1);
    assert_eq!(rig.poll()[0].ticket, queued);
}

#[test]
fn what_waits_on_an_instance_that_is_down_is_lost_even_if_it_was_drained() {
    let mut rig = Rig::new(Policy::CacheAware, 1, 1);
    let ticket = rig.place(&demand(10)).ticket;
    rig.change(2, |member, _| member.draining = true);
    assert!(!rig.scheduler.has_losses(rig.now));
    (0..3).for_each(|_| rig.change(2, |x, now| x.record_outage(Outage::Silent, now)));
    assert!(!rig.scheduler.has_losses(rig.now), "it may only be busy");
    rig.change(2, |x, now| x.record_outage(Outage::Refused, now));
    assert!(rig.scheduler.has_losses(rig.now));
    assert_eq!(rig.scheduler.loss(ticket, rig.now), Some(Loss::Down(Role::Decode)));
}
