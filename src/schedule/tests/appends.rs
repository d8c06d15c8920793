//! Conversations: which decode they stay on, and when it serves a turn alone.

use super::*;
use crate::fleet::{CacheCounts, EngineReport, Outage, RankReport};

/// It starts at about 50,000 tokens. A block that is added is 256 more.
struct Conversation {
    blocks: Vec<u64>,
    seed: u64,
    shows_first_token: bool,
}

impl Conversation {
    fn new(seed: u64) -> Self {
        Self { blocks: text(seed << 32, 244), seed: seed << 32, shows_first_token: true }
    }

    /// It has taken enough turns to be known for a conversation.
    fn begun(rig: &mut Rig, seed: u64) -> Self {
        let mut conversation = Self::new(seed);
        conversation.take_turn(rig, 0);
        conversation.take_turn(rig, 2);
        conversation
    }

    /// Each turn rewrites the last block, as agents do, and adds `blocks`.
    fn next(&mut self, blocks: usize) -> Demand {
        self.seed += 1;
        self.blocks.pop();
        self.blocks.extend(text(self.seed, blocks + 1));
        Demand { shows_first_token: self.shows_first_token, ..demand_for(self.blocks.clone()) }
    }

    fn take_turn(&mut self, rig: &mut Rig, blocks: usize) -> Placement {
        let placement = rig.start(&self.next(blocks));
        rig.pass(10_000);
        rig.report(placement.ticket, Progress::Ended(Role::Decode));
        placement
    }
}

impl Rig {
    /// Takes a request to its first token. Both roles compute 10 tokens a millisecond and tokenize
    /// 500, and a hand-off takes as long again as tokenizing.
    fn start(&mut self, demand: &Demand) -> Placement {
        let placement = self.place(demand);
        let Placement { ticket, prompt_tokens, expected_hit_tokens, .. } = placement;
        self.pass(20 + prompt_tokens / 500 + (prompt_tokens - expected_hit_tokens) / 10);
        if matches!(placement.assignment, Assignment::Pair { .. }) {
            self.report(ticket, Progress::Prefilled(PromptUsage::default()));
            self.report(ticket, Progress::HandedOff { streamed: true });
            self.pass(20 + prompt_tokens / 250);
        }
        self.report(ticket, Progress::FirstOutput);
        placement
    }

    /// Puts a running request on a rank of the decode.
    fn occupy(&mut self, rank: u32, tokens: u64) -> Ticket {
        self.place(&Demand { pin: Some(Pin::Rank(self.rank(2, rank))), ..demand(tokens) }).ticket
    }

    fn add_streams(&mut self, count: usize) -> Vec<Ticket> {
        (0..count).map(|_| self.occupy(0, 1000)).collect()
    }

    fn with_room(decode_ranks: u32) -> Self {
        Self::with_decode_capacity(decode_ranks, 4_000_000)
    }
}

#[test]
fn turns_that_rewrite_their_end_are_appended_from_the_third_on_in_any_size_of_pool() {
    for ranks in [2, 100] {
        let mut rig = Rig::with_room(ranks);
        let mut conversation = Conversation::new(1);
        let turns = [0, 2, 2, 1, 3].map(|blocks| conversation.take_turn(&mut rig, blocks));
        let reasons = turns.each_ref().map(|turn| turn.reason);
        assert_eq!(reasons[..2], [Reason::NewPrompt; 2]);
        assert_eq!(reasons[2..], [Reason::ReturningTurn; 3]);
        assert!(turns.iter().all(|turn| decode_of(turn) == decode_of(&turns[0])));
        assert_eq!([rig.load(1), rig.load(2)], [(0, 0); 2]);
    }
}

#[test]
fn a_conversation_keeps_its_own_count_of_tokens() {
    let mut rig = Rig::with_room(1);
    let mut conversations = [1, 2].map(Conversation::new);
    for (conversation, scale) in conversations.iter_mut().zip([0.5, 2.0]) {
        let demand = conversation.next(0);
        let ticket = rig.place(&demand).ticket;
        let tokens = Some((demand.prompt.tokens as f64 * scale) as u64);
        rig.report(ticket, Progress::Prefilled(PromptUsage { tokens, cached: None }));
        rig.report(ticket, Progress::FirstOutput);
    }
    let counts = conversations.map(|mut x| rig.place(&x.next(0)).prompt_tokens);
    assert_eq!(counts, [25_088, 100_352]);
}

#[test]
fn a_conversation_leaves_a_decode_that_is_far_the_busiest_or_full_or_drained() {
    for (others_tokens, home_tokens, stays) in [
        (1, 300_000, true),
        (1, 600_000, false),
        (1_000_000, 2_000_000, true),
        (3_000_000, 3_949_000, false),
    ] {
        let mut rig = Rig::with_room(2);
        let mut conversation = Conversation::begun(&mut rig, 1);
        let home = decode_of(&conversation.take_turn(&mut rig, 1));
        rig.occupy(home, home_tokens);
        rig.occupy(1 - home, others_tokens);
        let turn = conversation.take_turn(&mut rig, 1);
        assert_eq!(decode_of(&turn) == home, stays, "{home_tokens}");
        assert_eq!(turn.reason, if stays { Reason::ReturningTurn } else { Reason::DecodeBusy });
    }
    let mut rig = Rig::with_room(1);
    let mut conversation = Conversation::begun(&mut rig, 1);
    rig.add(instance(3, Role::Decode, 1));
    rig.change(2, |member, _| member.draining = true);
    assert_eq!(ranks_of(&conversation.take_turn(&mut rig, 1))[1].instance.id, InstanceId(3));
}

#[test]
fn a_turn_gets_a_pair_once_its_decode_can_no_longer_have_it() {
    let losses: [fn(&mut Rig); 5] = [
        |rig| (2..8).for_each(|seed| drop(Conversation::new(seed).take_turn(rig, 0))),
        // The engine gives these blocks long before they have any output.
        |rig| {
            let ticket = rig.place(&demand_for(text(2, 1080))).ticket;
            rig.report(ticket, Progress::DecodeSentEarly);
            rig.report(ticket, Progress::Prefilled(PromptUsage::default()));
        },
        |rig| rig.apply(Event::PrefixesReset),
        |rig| {
            rig.change(2, |member, now| member.record_outage(Outage::Refused, now));
            rig.change(2, Member::record_healthy);
        },
        |rig| {
            let ticket = rig.place(&demand(10)).ticket;
            rig.report(ticket, Progress::CacheSpoiled);
        },
    ];
    for (number, lose) in losses.into_iter().enumerate() {
        let mut rig = Rig::new(Policy::CacheAware, 1, 1);
        // With no stated capacity there is no gate, so the turn is placed at once.
        let mut decode = instance(2, Role::Decode, 1);
        decode.profile.capacity.block_tokens = Some(300_000);
        rig.add(decode);
        let mut conversation = Conversation::begun(&mut rig, 1);
        lose(&mut rig);
        let turn = rig.place(&conversation.next(1));
        assert_eq!(turn.reason, Reason::NotOnDecode, "{number}");
    }
}

#[test]
fn a_running_conversation_is_not_evicted_and_a_common_opening_counts_once() {
    let mut rig = Rig::with_decode_capacity(1, 300_000);
    let mut first = Conversation::begun(&mut rig, 1);
    let running = rig.start(&first.next(1)).ticket;
    (2..12).for_each(|seed| drop(Conversation::new(seed).take_turn(&mut rig, 0)));
    rig.report(running, Progress::Ended(Role::Decode));
    // Apart, these ten would be 600,000 tokens.
    for seed in 20..30 {
        let blocks = [text(19, 224), text(seed, 60)].concat();
        Conversation { blocks, ..Conversation::new(seed) }.take_turn(&mut rig, 0);
    }
    assert_eq!(first.take_turn(&mut rig, 1).reason, Reason::ReturningTurn);
}

#[test]
fn other_streams_are_delayed_within_a_budget_that_time_refills() {
    let mut rig = Rig::with_room(1);
    let mut conversations: Vec<_> = (1..=9).map(|x| Conversation::begun(&mut rig, x)).collect();
    // The prefill is busy, so that an append is always sooner.
    rig.place(&Demand { pin: Some(Pin::Rank(rig.rank(1, 0))), ..demand(120_000) });
    rig.add_streams(8);
    // Streams last 10 s, so they may lose 1.25 s. Each of these takes about 0.3 s.
    let burst = conversations[..8].iter_mut().map(|x| rig.try_place(&x.next(10)));
    let appended = burst.flatten().filter(|x| x.reason == Reason::ReturningTurn).count();
    assert!((2..=4).contains(&appended), "{appended}");
    rig.pass(10_000);
    assert_eq!(rig.place(&conversations[8].next(10)).reason, Reason::ReturningTurn);
}

#[test]
fn a_long_turn_is_appended_only_where_it_delays_few() {
    for (streams, reason) in
        [(0, Reason::ReturningTurn), (1, Reason::ReturningTurn), (8, Reason::DelayBound)]
    {
        let mut rig = Rig::with_room(1);
        let mut conversation = Conversation::begun(&mut rig, 1);
        rig.add_streams(streams);
        assert_eq!(conversation.take_turn(&mut rig, 20).reason, reason);
    }
}

#[test]
fn a_decode_that_proves_slow_is_passed_over_and_later_tried_again() {
    let mut rig = Rig::with_room(1);
    let mut conversation = Conversation::begun(&mut rig, 1);
    let mut reasons = Vec::new();
    for _ in 0..60 {
        let placement = rig.place(&conversation.next(1));
        if placement.reason == Reason::ReturningTurn {
            rig.pass(1500);
        } else {
            rig.pass(200);
            rig.report(placement.ticket, Progress::Prefilled(PromptUsage::default()));
        }
        rig.report(placement.ticket, Progress::FirstOutput);
        rig.report(placement.ticket, Progress::Ended(Role::Decode));
        reasons.push(placement.reason);
    }
    let appended = reasons[30..].iter().filter(|x| **x == Reason::ReturningTurn).count();
    assert!((1..10).contains(&appended), "{reasons:?}");
    assert!(reasons.contains(&Reason::PairIsSooner));
}

#[test]
fn an_append_does_not_wait_behind_requests_that_wait_for_a_prefill() {
    let mut rig = Rig::with_room(1);
    let mut conversation = Conversation::begun(&mut rig, 1);
    while rig.try_place(&demand(200_000)).is_some() {}
    assert_eq!(rig.place(&conversation.next(1)).reason, Reason::ReturningTurn);
}

#[test]
fn a_turn_that_cannot_be_given_up_is_appended_only_if_a_wrong_guess_would_be_bearable() {
    for (blocks, shows_first_token, reason, has_patience) in [
        (244, false, Reason::ReturningTurn, false),
        (2000, false, Reason::DelayBound, false),
        (2000, true, Reason::ReturningTurn, true),
    ] {
        let mut rig = Rig::with_room(1);
        let mut conversation = Conversation { blocks: text(1, blocks), seed: 1, shows_first_token };
        let [.., turn] = [0, 2, 2].map(|blocks| conversation.take_turn(&mut rig, blocks));
        assert_eq!((turn.reason, turn.patience.is_some()), (reason, has_patience));
    }
}

#[test]
fn counters_that_show_no_hits_pause_appending_for_a_while() {
    for (hits, was_seen, reason) in [
        (50_000, false, Reason::ReturningTurn),
        (0, false, Reason::WrongGuess),
        // One miss that its deadline has shown is not counted again.
        (0, true, Reason::ReturningTurn),
    ] {
        let mut rig = Rig::with_room(1);
        let observe = |rig: &mut Rig, queries, hits| {
            let cache = Some(CacheCounts { queries, hits });
            let ranks = [(0, RankReport { cache, ..RankReport::default() })].into();
            let report = &EngineReport { ranks, ..EngineReport::default() };
            rig.apply(Event::Report { instance: InstanceId(2), report, read: rig.now..rig.now });
        };
        let mut conversation = Conversation::begun(&mut rig, 1);
        observe(&mut rig, 0, 0);
        let ticket = rig.start(&conversation.next(1)).ticket;
        if was_seen {
            rig.report(ticket, Progress::NotHeld);
        }
        rig.report(ticket, Progress::Ended(Role::Decode));
        (0..2).for_each(|_| observe(&mut rig, 51_000, hits));
        assert_eq!(conversation.take_turn(&mut rig, 1).reason, reason);
        assert!(
            (0..100).any(|_| conversation.take_turn(&mut rig, 1).reason == Reason::ReturningTurn)
        );
    }
}

#[test]
fn a_request_that_shares_only_the_opening_of_a_conversation_is_not_a_turn_of_it() {
    let mut rig = Rig::with_room(1);
    let mut conversation = Conversation::new(1);
    let opening = conversation.blocks[..243].to_vec();
    let [.., last] = [0, 1, 1, 1, 1].map(|blocks| conversation.take_turn(&mut rig, blocks));
    assert_eq!(last.reason, Reason::ReturningTurn);
    for blocks in 1..5 {
        let question = demand_for([opening.clone(), text(blocks as u64, blocks)].concat());
        assert_eq!(rig.start(&question).reason, Reason::NewPrompt);
    }
}

#[test]
fn a_second_turn_is_known_by_a_hash_that_the_caller_makes() {
    for (has_all_of_it, reason) in [(true, Reason::ReturningTurn), (false, Reason::NewPrompt)] {
        let mut rig = Rig::with_room(1);
        let first = Demand { head: None, ..demand_for(text(1, 244)) };
        rig.start(&first);
        let second = Demand { head: None, ..demand_for(text(1, 245)) };
        let Submitted::NeedsHead(length) = rig.submit(&second) else { panic!() };
        let head = Head { length, hash: first.prompt.whole + u64::from(!has_all_of_it) };
        assert_eq!(rig.place(&Demand { head: Some(head), ..second }).reason, reason);
    }
}

#[test]
fn a_decode_rank_with_fewer_gpus_is_first_taken_to_be_as_much_slower() {
    let patience = |prefill_tp| {
        let mut rig = Rig::new(Policy::CacheAware, 1, 1);
        rig.add(test_instance(1, Role::Prefill, "0.35.0", |ping| ping.tp_size = prefill_tp));
        let mut conversation = Conversation::begun(&mut rig, 1);
        conversation.take_turn(&mut rig, 1).patience
    };
    let [alike, slower] = [1, 2].map(|tp| patience(tp).unwrap());
    assert!(slower > alike, "{slower:?} {alike:?}");
}
