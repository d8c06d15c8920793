//! What tells each policy from the others, in a small pool and in a large one.

use std::collections::BTreeSet;

use super::*;

const SIZES: [u32; 2] = [4, 48];

#[derive(Debug, PartialEq)]
struct Habits {
    /// Any run of as many requests as there are ranks uses every rank.
    takes_turns: bool,
    avoids_a_loaded_rank: bool,
    keeps_a_session: bool,
}

/// `side` is 0 for the prefill and 1 for the decode.
fn habits(policy: Policy, ranks: u32, side: usize) -> Habits {
    let choices = |rig: &mut Rig, session: fn(u64) -> u64| -> Vec<u32> {
        let demands =
            (0..u64::from(20 * ranks)).map(|n| Demand { session: session(n), ..demand(10) });
        demands.map(|demand| ranks_of(&rig.serve(&demand))[side].rank).collect()
    };
    let distinct = |chosen: &[u32]| chosen.iter().collect::<BTreeSet<_>>().len();
    let mut rig = Rig::new(policy, ranks, ranks);
    let idle = choices(&mut rig, |n| n);
    assert_eq!(distinct(&idle), ranks as usize, "{policy:?} should use every rank");
    let one_session = choices(&mut rig, |_| 7);
    let loaded = ranks_of(&rig.place(&demand(50_000)))[side].rank;
    Habits {
        takes_turns: idle.windows(ranks as usize).all(|run| distinct(run) == run.len()),
        avoids_a_loaded_rank: !choices(&mut rig, |n| n).contains(&loaded),
        keeps_a_session: distinct(&one_session) == 1,
    }
}

#[test]
fn each_policy_has_habits_of_its_own() {
    for (policy, takes_turns, avoids_a_loaded_rank, keeps_a_session) in [
        (Policy::CacheAware, true, true, false),
        (Policy::RoundRobin, true, false, false),
        (Policy::Random, false, false, false),
        (Policy::PowerOfTwo, false, true, false),
        (Policy::ConsistentHash, false, false, true),
    ] {
        let expected = Habits { takes_turns, avoids_a_loaded_rank, keeps_a_session };
        for ranks in SIZES {
            for side in 0..2 {
                assert_eq!(habits(policy, ranks, side), expected, "{policy:?} {ranks} {side}");
            }
        }
    }
}

#[test]
fn every_policy_avoids_an_instance_that_failed_and_an_ejected_rank() {
    for policy in POLICIES {
        for ranks in SIZES {
            let mut rig = Rig::new(policy, ranks, 1);
            rig.add(instance(3, Role::Prefill, ranks));
            let ejected = rig.rank(3, 0);
            (0..3).for_each(|_| rig.apply(Event::RankFailed(&ejected)));
            assert!(rig.loads(3)[ejected.rank as usize].ejected);
            for session in 0..100 {
                let placement =
                    rig.serve(&Demand { session, avoid: vec![InstanceId(1)], ..demand(10) });
                let [prefill, _] = ranks_of(&placement);
                assert!(prefill.instance.id == InstanceId(3) && prefill.rank != 0, "{policy:?}");
            }
        }
    }
}
