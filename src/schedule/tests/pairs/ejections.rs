//! Ranks that fail with more than one partner.

use super::*;

#[test]
fn a_rank_is_blamed_only_when_its_other_pairs_agree() {
    for (other, culprit) in [([(1, 0), (4, 0)], 1), ([(3, 0), (2, 0)], 2)] {
        let mut rig = Rig::of(Policy::CacheAware, Mode::Write, 4, 1, None);
        [FIRST, FIRST, other].into_iter().for_each(|pair| rig.fail_pair(pair));
        assert_eq!(rig.ejected(), [culprit]);
    }
}

#[test]
fn a_prefill_whose_links_are_all_dead_is_seldom_tried_and_comes_back() {
    let mut rig = Rig::of(Policy::CacheAware, Mode::Read, 8, 1, None);
    let is_dead = |[(prefill, _), _]: Ranks| prefill == 1;
    let mut failed = 0;
    for _ in 0..240 {
        for _ in 0..20 {
            let placement = rig.place(&demand(10));
            let pair = numbers(ranks_of(&placement));
            if is_dead(pair) {
                failed += 1;
                rig.fail_pair(pair);
            } else {
                rig.report(placement.ticket, Progress::FirstOutput);
            }
            rig.finish(placement.ticket);
        }
        rig.check(|pair| if is_dead(pair) { Finding::Failed } else { Finding::Sound });
        rig.watch(1);
    }
    // Three for each pair, and one for each ejection. Its share would have been 1,200.
    assert!((3..=24).contains(&failed), "{failed}");
    rig.watch(60);
    rig.check(|_| Finding::Sound);
    assert_eq!(rig.causes(), []);
    assert!(rig.pairs_in_use().into_iter().any(is_dead));
}
