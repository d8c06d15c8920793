//! Room on a decode, and what its reports prove.

use super::*;
use crate::fleet::{EngineReport, KvCapacity, Model, RankReport};

#[test]
fn a_decode_that_is_behind_is_given_no_more() {
    let mut rig = Rig::new(Policy::CacheAware, 1, 1);
    for _ in 0..4 {
        let ticket = rig.place(&demand(10)).ticket;
        rig.report(ticket, Progress::HandedOff { streamed: false });
    }
    rig.pass(6000);
    assert!(rig.try_place(&demand(10)).is_none());
    for (waiting, deferred, placed) in [(4, 0, 0), (4, 0, 0), (1, 1, 0), (3, 0, 1)] {
        let rank = RankReport { waiting: Some(waiting), deferred, ..RankReport::default() };
        let report = EngineReport { ranks: [(0, rank)].into(), ..EngineReport::default() };
        rig.apply(Event::Report {
            instance: InstanceId(2),
            report: &report,
            read: rig.now..rig.now,
        });
        assert_eq!(rig.poll().len(), placed);
    }
}

#[test]
fn small_requests_for_one_adapter_do_not_starve_a_large_one_for_another() {
    let mut rig = Rig::with_decode_capacity(1, 1000);
    // Each has a prefill of its own, and so a queue.
    for (number, name) in [(1, "small"), (3, "large")] {
        let mut prefill = instance(number, Role::Prefill, 1);
        prefill.profile.models =
            Some(vec![Model { id: name.into(), max_model_len: None, parent: None }]);
        rig.add(prefill);
    }
    let adapter = |name: &str, tokens| Demand { model: Some(name.into()), ..demand(tokens) };
    let mut running: VecDeque<_> = (0..8).map(|_| rig.place(&adapter("small", 99))).collect();
    let large = rig.enqueue(&adapter("large", 899));
    let mut finished = Vec::new();
    for _ in 0..12 {
        let done = running.pop_front().unwrap().ticket;
        rig.report(done, Progress::Cancelled);
        finished.push(done);
        running.extend(rig.poll());
        running.extend(rig.try_place(&adapter("small", 99)));
    }
    assert_eq!(finished[8], large);
}

#[test]
fn room_is_found_on_any_rank_of_a_large_pool() {
    let mut rig = Rig::with_decode_capacity(100, 1000);
    let running: Vec<_> = (0..100).map(|_| rig.place(&demand(599))).collect();
    rig.enqueue(&demand(599));
    assert!(rig.poll().is_empty());
    rig.finish(running[70].ticket);
    assert_eq!(decode_of(&rig.poll()[0]), decode_of(&running[70]));
}

#[test]
fn an_unread_reply_holds_back_nobody_but_is_still_a_request() {
    let mut rig = Rig::with_decode_capacity(1, 1000);
    let unread = rig.place(&demand(899)).ticket;
    rig.report(unread, Progress::FirstOutput);
    rig.enqueue(&demand(899));
    rig.report(unread, Progress::Unread);
    assert_eq!(rig.poll().len(), 1);
    assert_eq!(rig.load(2), (2, 900));
    rig.report(unread, Progress::Cancelled);
    assert_eq!(rig.load(2), (1, 900));
}

#[test]
fn only_a_fresh_empty_queue_proves_that_a_leg_has_started() {
    let mut rig = Rig::new(Policy::CacheAware, 1, 1);
    let since = rig.now;
    let legs = [(); 2].map(|()| rig.place(&demand(10)).ticket);
    legs.into_iter().for_each(|leg| rig.report(leg, Progress::HandedOff { streamed: false }));
    // It runs throughout, and must not pass for one of the legs.
    rig.place(&Demand { pin: Some(Pin::Rank(rig.rank(2, 0))), ..demand(10) });
    for (second, waiting, running, work_done, proven, why) in [
        (2, 0, 2, 1, false, "it is the first report"),
        (5, 0, 2, 2, false, "the step may have come while the legs were being tokenized"),
        (6, 1, 1, 3, false, "either leg may be the one that waits"),
        (7, 0, 2, 3, false, "a rank that does no work repeats old gauges"),
        (8, 0, 1, 4, false, "one leg is in neither gauge"),
        (9, 0, 2, 5, true, "both run"),
        (10, 9, 2, 6, true, "later arrivals change nothing"),
    ] {
        rig.now = since + Duration::from_secs(second);
        let report = RankReport {
            waiting: Some(waiting),
            running: Some(running + 1),
            work_done: Some(work_done),
            ..RankReport::default()
        };
        rig.observe(2, report);
        let started = legs.map(|leg| rig.scheduler.evidence(leg).started_by.is_some());
        assert_eq!(started, [proven; 2], "{why}");
    }
}

#[test]
fn a_reply_corrects_the_count_of_running_and_queued_prompts_of_its_model_alone() {
    let mut rig = Rig::with_decode_capacity(1, 10_000);
    let first = rig.place(&demand(6000)).ticket;
    rig.enqueue(&demand(6000));
    rig.report(first, Progress::Prefilled(PromptUsage { tokens: Some(3000), cached: None }));
    assert_eq!(rig.poll()[0].prompt_tokens, 3000);
    assert_eq!(rig.load(2), (2, 6002));

    let mut ids = demand(1000);
    ids.prompt.basis = Basis::Exact;
    let other_model = Demand { model: Some("other".into()), ..demand(1000) };
    let counts = [demand(1000), ids, other_model].map(|demand| rig.serve(&demand).prompt_tokens);
    assert_eq!(counts, [500, 1000, 1000]);
}

#[test]
fn an_opening_that_running_requests_share_takes_room_once_if_prefixes_are_cached() {
    // Each is 10,240 tokens of the opening, and 2,048 of its own.
    let request = |seed| demand_for([text(0, 88), text(seed, 8)].concat());
    for (is_prefix_caching_off, fitting) in [(false, 5), (true, 3)] {
        let mut rig = Rig::new(Policy::CacheAware, 1, 1);
        let mut decode = instance(2, Role::Decode, 1);
        let rank_tokens = Some(40_000);
        decode.profile.capacity =
            KvCapacity { rank_tokens, block_tokens: None, is_prefix_caching_off, has_mamba: false };
        rig.add(decode);
        let running: Vec<_> = (1..=5).map_while(|seed| rig.try_place(&request(seed))).collect();
        assert_eq!(running.len(), fitting);
        (1..=5).for_each(|ticket| rig.report(Ticket(ticket), Progress::Cancelled));
        let unrelated = |seed| demand_for(text(seed, 96));
        assert_eq!((1..=5).map_while(|seed| rig.try_place(&unrelated(seed))).count(), 3);
    }
}
