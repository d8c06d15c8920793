//! Legs that wait on a prefill behind those of another replica.

use super::*;

/// Lets time pass on both. True if the second then takes the prefill to have hung.
fn seems_hung_after(seconds: u64, [a, b]: &mut [Replica; 2]) -> bool {
    for _ in 0..seconds {
        a.rig.pass(1000);
        assert!(a.tell(b));
        b.tick();
    }
    b.rig.scheduler.health().rank_loss(&b.rig.rank(1, 0)).is_some()
}

#[test]
fn another_replicas_long_prompt_is_given_its_time_and_no_more() {
    for ends in [false, true] {
        let mut both = linked(1);
        let theirs = both[0].rig.place(&demand(100_000)).ticket;
        assert!(!seems_hung_after(1, &mut both));
        both[1].rig.place(&demand(10));
        assert!(!seems_hung_after(40, &mut both));
        if ends {
            both[0].rig.finish(theirs);
            assert!(!seems_hung_after(5, &mut both));
        }
        assert!(seems_hung_after(120, &mut both));
    }
}
