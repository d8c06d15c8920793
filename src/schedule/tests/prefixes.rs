//! Sending a prompt to the rank that has its prefix.

use super::*;
use crate::fleet::Outage;

#[test]
fn the_index_is_bounded_and_a_restart_or_a_reset_clears_it() {
    let mut rig = Rig::new(Policy::CacheAware, 1, 1);
    let hit = |rig: &mut Rig, seed| rig.serve(&demand_for(text(seed, 304))).expected_hit_tokens;
    // The default capacity holds eight of these, and one has been used again.
    let hits = [0, 1, 2, 3, 4, 5, 6, 7, 0, 8, 9, 1].map(|seed| hit(&mut rig, seed) > 60_000);
    assert_eq!(hits[8..], [true, false, false, false]);
    let in_flight = rig.place(&demand_for(text(20, 304))).ticket;
    rig.change(1, |member, now| member.record_outage(Outage::Refused, now));
    rig.change(1, Member::record_healthy);
    rig.report(in_flight, Progress::Cancelled);
    assert_eq!([1, 20].map(|seed| hit(&mut rig, seed)), [0, 0]);
    rig.apply(Event::PrefixesReset);
    assert_eq!(hit(&mut rig, 1), 0);
}

#[test]
fn a_rejected_prompt_evicts_nothing_and_is_not_remembered() {
    let mut rig = Rig::new(Policy::CacheAware, 2, 1);
    let conversations: Vec<_> = (0..40).map(|seed| demand_for(text(seed, 6))).collect();
    conversations.iter().for_each(|demand| drop(rig.serve(demand)));
    for _ in 0..2 {
        for seed in 100..104 {
            let placement = rig.place(&demand_for(text(seed, 2100)));
            assert_eq!(placement.expected_hit_tokens, 0);
            rig.report(placement.ticket, Progress::Rejected);
            rig.report(placement.ticket, Progress::Cancelled);
        }
    }
    assert!(conversations.iter().all(|demand| rig.serve(demand).expected_hit_tokens > 380));
}

#[test]
fn concurrent_requests_with_one_new_prefix_find_each_other() {
    for ranks in [4, 200] {
        let mut rig = Rig::new(Policy::CacheAware, ranks, 1);
        let question = |seed| demand_for([text(0, 100), text(seed, 3)].concat());
        let chosen = [1, 2, 3, 4].map(|seed| prefill_of(&rig.place(&question(seed))));
        assert_eq!(chosen, [chosen[0]; 4]);
    }
}

#[test]
fn a_large_pool_finds_conversations_and_short_shared_prefixes() {
    let mut rig = Rig::new(Policy::CacheAware, 200, 1);
    let prompt = |seed, kept, ending| demand_for([text(seed, kept), text(ending, 200)].concat());
    let homes: Vec<_> =
        (0..400).map(|seed| prefill_of(&rig.serve(&demand_for(text(seed, 300))))).collect();
    for (seed, home) in (0..400).zip(homes) {
        let kept = [300, 40, 3][seed as usize % 3];
        assert_eq!(prefill_of(&rig.serve(&prompt(seed, kept, 1000 + seed))), home, "{kept}");
    }
}

#[test]
fn a_prefix_that_everyone_shares_spreads_over_a_large_pool() {
    let mut rig = Rig::new(Policy::CacheAware, 100, 1);
    let mut counts = [0; 100];
    for seed in 1..=1000 {
        let demand = demand_for([text(0, 50), text(seed, 10)].concat());
        counts[prefill_of(&rig.place(&demand)) as usize] += 1;
    }
    assert!(counts.iter().all(|count| (5..=20).contains(count)), "{counts:?}");
}

#[test]
fn a_prefill_that_holds_less_than_it_says_is_believed_less_until_it_shows_more() {
    let mut rig = Rig::new(Policy::CacheAware, 1, 1);
    let mut seeds = 0..;
    // A prompt comes back after five others, and eight fit the default capacity.
    let mut is_hit_expected = |cached| {
        let prompts: Vec<_> = seeds.by_ref().take(6).map(|x| demand_for(text(x, 304))).collect();
        prompts.iter().for_each(|demand| drop(rig.serve(demand)));
        let placement = rig.place(&prompts[0]);
        let usage = PromptUsage { tokens: Some(65_536), cached: Some(cached) };
        rig.report(placement.ticket, Progress::Prefilled(usage));
        rig.report(placement.ticket, Progress::Cancelled);
        placement.expected_hit_tokens > 65_000
    };
    let [first, .., last] = [0; 16].map(&mut is_hit_expected);
    assert!(first && !last);
    let [first, .., last] = [65_536; 16].map(&mut is_hit_expected);
    assert!(!first && last);
}

#[test]
fn no_hit_is_expected_of_a_prefill_whose_prefix_caching_is_off() {
    let mut rig = Rig::new(Policy::CacheAware, 1, 1);
    let mut prefill = instance(1, Role::Prefill, 1);
    prefill.profile.capacity.is_prefix_caching_off = true;
    rig.add(prefill);
    let hits = [(); 2].map(|()| rig.serve(&demand_for(text(0, 100))).expected_hit_tokens);
    assert_eq!(hits, [0, 0]);
}

#[test]
fn a_long_prefix_is_waited_for_while_its_rank_works_and_not_once_that_hangs() {
    let mut rig = Rig::new(Policy::CacheAware, 2, 1);
    let turn = |ending, blocks| demand_for([text(0, 400), text(ending, blocks)].concat());
    let first = rig.place(&turn(1, 1));
    rig.pass(10_000);
    rig.finish(first.ticket);
    // At 9,000 tokens a second this takes 30 s, and it closes the rank.
    let pin = Some(Pin::Pair { prefill: rig.rank(1, prefill_of(&first)), decode: rig.rank(2, 0) });
    rig.place(&Demand { pin: pin.clone(), ..demand(270_000) });
    rig.place(&Demand { pin, ..demand(200_000) });
    rig.enqueue(&turn(2, 4));
    rig.pass(29_000);
    assert!(rig.poll().is_empty());
    rig.pass(60_000);
    assert_ne!(prefill_of(&rig.poll()[0]), prefill_of(&first));
}
