//! Findings that a replica did not hear of when they were made.

use super::*;

impl Replica {
    fn is_appended(&mut self, demand: &Demand) -> bool {
        self.rig.place(demand).reason == Reason::ReturningTurn
    }

    fn spoil_cache(&mut self) {
        let late = self.rig.place(&demand(10)).ticket;
        self.rig.report(late, Progress::CacheSpoiled);
        self.rig.report(late, Progress::Cancelled);
    }
}

/// The second has answered three turns of conversation 0, and the first knows of them.
fn with_a_conversation() -> [Replica; 2] {
    let [mut a, mut b] = linked(1);
    (0..3).for_each(|number| drop(b.answer(&turn(0, number))));
    assert!(b.tell(&mut a));
    [a, b]
}

#[test]
fn a_cache_that_was_spoiled_during_a_partition_is_forgotten_by_all_when_it_heals() {
    for is_spoiled in [false, true] {
        let [mut a, mut b] = with_a_conversation();
        a.set_cut_off(true);
        if is_spoiled {
            a.spoil_cache();
        }
        a.watch(600);
        a.set_cut_off(false);
        a.watch(1);
        // The second tells of its turns before it has heard.
        let [_, _, mut new] = replicas(1);
        a.recap(&mut new);
        b.recap(&mut new);
        b.recap(&mut a);
        a.recap(&mut b);
        let appended = [a, b, new].map(|mut replica| replica.is_appended(&turn(0, 3)));
        assert_eq!(appended, [!is_spoiled; 3]);
    }
}

#[test]
fn a_cache_that_was_spoiled_long_ago_costs_no_conversation_at_a_recap() {
    let [mut a, mut b] = linked(1);
    a.spoil_cache();
    a.tell(&mut b);
    a.watch(120);
    (0..3).for_each(|number| drop(b.answer(&turn(0, number))));
    a.recap(&mut b);
    b.recap(&mut a);
    assert!(a.is_appended(&turn(0, 3)) && b.is_appended(&turn(0, 3)));
}

/// Both have a pair out for wrong text, until the first checks it with the second out of hearing.
fn with_a_missed_cure() -> [Replica; 2] {
    let [mut a, mut b] = linked(1);
    a.check(Finding::WrongText);
    a.tell(&mut b);
    a.rig.pass(1000);
    a.check(Finding::Sound);
    a.watch(1);
    b.rig.now = a.rig.now;
    [a, b]
}

#[test]
fn a_pair_that_passed_its_check_during_a_partition_comes_back_when_it_heals() {
    let [mut a, mut b] = with_a_missed_cure();
    b.recap(&mut a);
    assert_eq!((a.faults(), b.faults()), (vec![], vec![Cause::WrongText]));
    a.recap(&mut b);
    assert_eq!(b.faults(), []);
}

#[test]
fn a_check_that_passed_does_not_undo_what_came_after_it() {
    let [mut a, mut b] = with_a_missed_cure();
    b.check(Finding::WrongText);
    a.recap(&mut b);
    assert_eq!(b.faults(), [Cause::WrongText]);

    let [mut a, mut b] = with_a_missed_cure();
    a.recap(&mut b);
    b.restart(1, Role::Prefill);
    a.rig.now = b.rig.now;
    a.recap(&mut b);
    assert_eq!(b.faults(), [Cause::Restart]);
}
