//! What a pair must have passed before it serves, and what its checks cost.

use std::collections::BTreeMap;

use super::*;

/// A check that has ended.
#[derive(Debug)]
struct Done {
    ranks: Ranks,
    depth: Depth,
    cost: Duration,
}

fn checking(engines: u16, ranks: u32) -> Rig {
    let mut rig = Rig::empty(Policy::CacheAware);
    let mut options = *rig.scheduler.options();
    options.checks = Pace::ByCost;
    rig.scheduler = Scheduler::new(options, 1);
    (1..=engines).for_each(|number| rig.add(engine(number, Mode::Read, ranks, Some(1))));
    rig
}

fn sound(_: Ranks, _: u64) -> Finding {
    Finding::Sound
}

impl Rig {
    /// Starts every check that is due, and then ends them all. They take 0.4 s, and 0.1 ms a token.
    fn round(&mut self, finding: impl Fn(Ranks, u64) -> Finding) -> Vec<Done> {
        let checks: Vec<_> = std::iter::from_fn(|| self.scheduler.take_check(self.now)).collect();
        let end = |check: &Check| {
            let Check::Pair { prefill, decode, depth, .. } = check else { panic!("{check:?}") };
            let (ranks, tokens) = (numbers([prefill, decode]), depth.tokens());
            let cost = Duration::from_micros(400_000 + 100 * tokens);
            self.apply(Event::Checked(
                check,
                Verdict { cost, ..Verdict::new(finding(ranks, tokens), tokens) },
            ));
            Done { ranks, depth: *depth, cost }
        };
        checks.iter().map(end).collect()
    }

    fn settle(&mut self, finding: impl Fn(Ranks, u64) -> Finding) -> Vec<Done> {
        let rounds = std::iter::repeat_with(|| self.round(&finding)).take(1000);
        rounds.take_while(|round| !round.is_empty()).flatten().collect()
    }

    fn pairs_for(&mut self, tokens: u64) -> BTreeSet<Ranks> {
        (0..64).map(|_| self.transfer(&demand(tokens))).collect()
    }

    fn kill(&mut self, decode: u64) {
        self.pass(1);
        self.change(decode, |member, now| member.record_outage(Outage::Refused, now));
    }

    fn hand_off(&mut self, ranks: Ranks) {
        let ticket = self.place(&self.pinned(10, ranks)).ticket;
        self.report(ticket, Progress::HandedOff { streamed: true });
        self.report(ticket, Progress::Cancelled);
    }
}

#[test]
fn a_fleet_of_any_size_is_ready_once_one_check_has_passed() {
    for (engines, ranks) in [(2, 1), (32, 1), (24, 8), (128, 8)] {
        let mut rig = checking(engines, ranks);
        let ticket = rig.enqueue(&demand(10));
        assert!(
            !rig.scheduler.has_working_pair(rig.now)
                && rig.scheduler.can_serve(&demand(10), rig.now)
        );
        let check = rig.scheduler.take_check(rig.now).unwrap();
        rig.apply(Event::Checked(&check, Verdict::new(Finding::Sound, SHORT_PROMPT_TOKENS)));
        assert!(rig.scheduler.has_working_pair(rig.now));
        let Check::Pair { prefill, decode, .. } = &check else { panic!() };
        let placement = &rig.poll()[0];
        assert_eq!(
            (placement.ticket, numbers(ranks_of(placement))),
            (ticket, numbers([prefill, decode]))
        );
    }
}

#[test]
fn an_idle_fleet_has_every_link_and_rank_checked_and_one_long_prompt_on_each_link() {
    let mut rig = checking(6, 3);
    let done = rig.settle(sound);
    assert_eq!(done.iter().flat_map(|x| x.ranks).collect::<BTreeSet<_>>().len(), 18);
    assert_eq!(done.iter().filter(|x| x.depth == Depth::Long(LONG_PROMPT_TOKENS)).count(), 9);
    assert!(done.len() <= 9 + 9 + 6 && rig.causes().is_empty(), "{done:?}");
    assert!(!rig.scheduler.health().pairs().tells_apart(&demand(17_000).need(rig.now)));
}

#[test]
fn a_longer_prompt_waits_for_one_check_and_holds_up_no_other() {
    let mut rig = checking(4, 1);
    rig.settle(sound);
    let long = rig.enqueue(&demand(100_000));
    let short = rig.enqueue(&demand(1000));
    assert_eq!(rig.poll().iter().map(|x| x.ticket).collect::<Vec<_>>(), [short]);
    let done = rig.settle(sound);
    assert!(matches!(done[..], [Done { depth: Depth::Long(100_000..), .. }]), "{done:?}");
    rig.finish(short);
    let placement = &rig.poll()[0];
    assert_eq!((placement.ticket, numbers(ranks_of(placement))), (long, done[0].ranks));
}

#[test]
fn prompts_that_stay_long_get_every_engine_a_link() {
    let mut rig = checking(8, 1);
    rig.settle(sound);
    rig.pairs_for(1000);
    let waiting = [(); 2].map(|()| rig.enqueue(&demand(100_000)));
    assert_eq!(rig.round(sound).len(), 4);
    rig.poll();
    waiting.into_iter().for_each(|ticket| rig.finish(ticket));
    assert_eq!(rig.pairs_for(100_000).iter().flatten().collect::<BTreeSet<_>>().len(), 8);
}

#[test]
fn a_turn_waits_a_while_for_its_prefill_when_the_only_checked_decode_of_that_is_full() {
    for has_room_in_time in [true, false] {
        let mut rig = checking(4, 1);
        for number in [2, 4] {
            let mut decode = engine(number, Mode::Read, 1, Some(1));
            decode.profile.capacity.rank_tokens = Some(150_000);
            rig.add(decode);
        }
        rig.settle(sound);
        rig.pairs_for(1000);
        let waiting = [(); 2].map(|()| rig.enqueue(&demand(100_000)));
        assert_eq!(rig.round(sound).len(), 2);
        rig.poll();
        waiting.into_iter().for_each(|ticket| rig.finish(ticket));

        let turn = demand_with(60_000, text(1, 250));
        let home = rig.transfer(&turn);
        let filler = rig.place(&rig.pinned(140_000, home)).ticket;
        rig.report(filler, Progress::Prefilled(PromptUsage::default()));
        rig.enqueue(&turn);
        assert!(rig.poll().is_empty());
        match has_room_in_time {
            true => rig.report(filler, Progress::Ended(Role::Decode)),
            false => rig.pass(10_000),
        }
        assert_eq!(numbers(ranks_of(&rig.poll()[0])) == home, has_room_in_time);
    }
}

#[test]
fn under_load_checks_take_under_a_hundredth_of_each_engine_and_reach_every_link() {
    let mut rig = checking(8, 1);
    rig.settle(sound);
    let mut spent = BTreeMap::<_, Duration>::new();
    let mut checked = BTreeSet::new();
    const SECONDS: u64 = 4 * 3600;
    for _ in 0..SECONDS {
        rig.pass(1000);
        for _ in 0..5 {
            rig.transfer(&demand(8000));
        }
        for Done { ranks, depth, cost } in rig.round(sound) {
            checked.insert((ranks, depth.tokens()));
            ranks.into_iter().for_each(|rank| *spent.entry(rank).or_default() += cost);
        }
    }
    let shares: Vec<_> = spent.values().map(|x| x.as_secs_f64() / SECONDS as f64).collect();
    assert!(shares.iter().all(|share| (0.004..0.01).contains(share)), "{shares:?}");
    assert_eq!(checked.iter().filter(|x| x.1 == SHORT_PROMPT_TOKENS).count(), 16);
    assert!(checked.iter().any(|x| x.1 == 8000) && checked.iter().all(|x| x.1 <= 8000));
}

#[test]
fn an_idle_fleet_is_sent_no_long_prompt_twice_and_one_that_leaks_only_what_is_needed() {
    for (version, most_tokens) in [("0.36.0", SHORT_PROMPT_TOKENS), ("0.22.0", 0)] {
        let mut rig = checking(0, 1);
        rig.add(test_instance(1, Role::Prefill, version, |_| ()));
        rig.add(test_instance(2, Role::Decode, version, |_| ()));
        assert_eq!(rig.settle(sound).len(), if most_tokens == 0 { 1 } else { 2 });
        let mut longest = 0;
        for _ in 0..100 {
            rig.pass(60_000);
            longest = rig.round(sound).iter().map(|x| x.depth.tokens()).fold(longest, u64::max);
        }
        assert_eq!(longest, most_tokens);
    }
}

#[test]
fn only_a_pass_at_the_length_that_failed_brings_a_pair_back() {
    let mut rig = checking(2, 1);
    rig.settle(sound);
    let [prefill, decode] = [1, 2].map(|number| rig.rank(number, 0));
    let verify = |rig: &mut Rig, finding, tokens| {
        let verdict = Verdict::new(finding, tokens);
        rig.apply(Event::Verified { prefill: &prefill, decode: &decode, verdict });
    };
    verify(&mut rig, Finding::WrongText, 70_000);
    verify(&mut rig, Finding::Sound, LONG_PROMPT_TOKENS);
    for finding in
        [Finding::Inconclusive, Finding::Refused, Finding::Unclear, Finding::Failed, Finding::Sound]
    {
        assert_eq!(rig.causes(), [Cause::WrongText]);
        rig.pass(100_000);
        assert_eq!(rig.round(|_, _| finding)[0].depth, Depth::Long(70_000));
    }
    assert_eq!(rig.causes(), []);
}

#[test]
fn a_pair_that_cannot_be_judged_serves_and_is_named_but_a_busy_one_waits() {
    for (finding, serves) in
        [(Finding::Unclear, true), (Finding::Refused, true), (Finding::Inconclusive, false)]
    {
        let mut rig = checking(2, 1);
        rig.settle(|_, _| finding);
        assert_eq!(rig.scheduler.has_working_pair(rig.now), serves);
        assert_eq!(rig.scheduler.can_serve(&demand(10), rig.now), serves);
        assert_eq!(rig.scheduler.health().pairs().doubted().count(), usize::from(serves));
        rig.pass(3_600_000);
        rig.try_place(&demand(10));
        rig.settle(sound);
        assert!(rig.scheduler.has_working_pair(rig.now));
        assert_eq!(rig.scheduler.health().pairs().doubted().count(), 0, "{finding:?}");
    }
}

#[test]
fn a_long_check_that_fails_costs_only_the_long_prompts_and_is_not_repeated_unasked() {
    let mut rig = checking(2, 1);
    let finding = |_, tokens| if tokens > 10_000 { Finding::Failed } else { Finding::Sound };
    rig.settle(finding);
    assert!(!rig.scheduler.can_serve(&demand(20_000), rig.now));
    assert!(rig.scheduler.lacks_only_length(&demand(20_000), rig.now));
    for _ in 0..100 {
        rig.pass(60_000);
        assert!(rig.round(finding).iter().all(|done| done.depth == Depth::Short));
    }
    for tokens in [1000, 9000] {
        let ticket = rig.enqueue(&demand(tokens));
        rig.settle(finding);
        assert_eq!(rig.poll()[0].ticket, ticket);
        rig.finish(ticket);
    }
}

#[test]
fn a_link_that_is_out_does_not_keep_the_turn_of_its_prefills_other_links() {
    let mut rig = checking(2, 1);
    rig.add(engine(4, Mode::Read, 1, Some(1)));
    let finding = |[_, decode]: Ranks, tokens| match decode.0 == 2 && tokens > 1000 {
        true => Finding::WrongText,
        false => Finding::Sound,
    };
    rig.settle(finding);
    for _ in 0..10 {
        rig.pass(60_000);
        assert!(rig.settle(finding).iter().any(|done| done.ranks[1].0 == 4));
    }
}

#[test]
fn two_deaths_of_decodes_with_a_sound_read_between_them_convict_no_prefill() {
    let mut rig = checking(2, 1);
    [4, 6].into_iter().for_each(|number| rig.add(engine(number, Mode::Read, 1, Some(1))));
    let refused = |_, _| Finding::Refused;
    rig.settle(refused);
    for decode in [2, 4] {
        rig.pass(1);
        rig.hand_off([(1, 0), (decode, 0)]);
        rig.kill(decode);
        rig.settle(refused);
        rig.transfer(&demand(10));
    }
    assert!(!rig.causes().contains(&Cause::KillsDecodes));
}

#[test]
fn one_bad_rank_serves_with_no_rank_and_its_decode_gets_a_fresh_cache() {
    let mut rig = checking(2, 4);
    rig.settle(sound);
    assert_eq!(rig.serve(&demand(10)).decode_cache, None);
    rig.verify([(1, 1), (2, 3)], Finding::WrongText);
    rig.settle(|[_, decode], _| if decode.1 == 3 { Finding::WrongText } else { Finding::Sound });
    let decodes: BTreeSet<_> = rig.pairs_for(10).iter().map(|[_, decode]| decode.1).collect();
    assert_eq!(decodes, [0, 1, 2].into());
    assert!(rig.serve(&demand(10)).decode_cache.is_some());
}

#[test]
fn a_prefill_that_kills_decodes_kills_two_and_one_that_did_not_goes_on() {
    for is_guilty in [true, false] {
        let mut rig = checking(8, 1);
        rig.settle(sound);
        rig.hand_off(FIRST);
        rig.kill(2);
        assert!(rig.pairs_for(10).iter().all(|[prefill, _]| prefill.0 != 1));
        let check = rig.scheduler.take_check(rig.now).unwrap();
        let Check::Pair { prefill, decode, .. } = &check else { panic!() };
        assert!(prefill.instance.id.0 == 1 && rig.scheduler.take_check(rig.now).is_none());
        if is_guilty {
            rig.hand_off(numbers([prefill, decode]));
            rig.kill(decode.instance.id.0);
        }
        let finding = if is_guilty { Finding::Failed } else { Finding::Sound };
        rig.apply(Event::Checked(&check, Verdict::new(finding, SHORT_PROMPT_TOKENS)));
        rig.pass(3_600_000);
        let mut used: Vec<_> = rig.settle(sound).iter().map(|done| done.ranks).collect();
        used.extend(rig.pairs_for(10));
        assert_eq!(used.iter().any(|[prefill, _]| prefill.0 == 1), !is_guilty);
        rig.restart(engine(1, Mode::Read, 1, Some(2)));
        assert!(!rig.causes().contains(&Cause::KillsDecodes));
    }
}

#[test]
fn an_interval_has_one_link_checked_short_and_one_long_in_each() {
    let mut rig = Rig::of(Policy::CacheAware, Mode::Read, 4, 3, Some(10));
    rig.settle(sound);
    let mut rotated = BTreeSet::new();
    for _ in 0..36 {
        rig.pass(10_000);
        let done = rig.settle(sound);
        assert_eq!(
            done.iter().map(|x| x.depth.tokens()).sum::<u64>(),
            SHORT_PROMPT_TOKENS + LONG_PROMPT_TOKENS
        );
        rotated.extend(done.iter().filter(|x| x.depth == Depth::Short).map(|x| x.ranks));
    }
    assert_eq!(rotated.len(), 36);
    rig.restart(engine(2, Mode::Read, 3, Some(2)));
    assert_eq!(rig.causes(), [Cause::Unproven; 2]);
}

#[test]
fn repeats_that_outlast_their_interval_keep_no_link_from_its_first_check() {
    let mut rig = Rig::of(Policy::CacheAware, Mode::Read, 4, 1, Some(1));
    let mut running = VecDeque::new();
    for _ in 0..40 {
        running.extend(std::iter::from_fn(|| rig.scheduler.take_check(rig.now)));
        rig.pass(5000);
        let Some(check @ Check::Pair { depth, .. }) = running.pop_front() else { continue };
        rig.apply(Event::Checked(&check, Verdict::new(Finding::Sound, depth.tokens())));
    }
    assert_eq!(rig.causes(), []);
}
