//! Pairs, single requests and pins.

use super::*;

const ON_PREFILL: &[Shape] = &[Shape::Single(Role::Prefill)];
const ON_DECODE: &[Shape] = &[Shape::Single(Role::Decode)];
const PAIR_OR_PREFILL: &[Shape] = &[Shape::Pair, Shape::Single(Role::Prefill)];

fn shaped(shapes: &'static [Shape], tokens: u64) -> Demand {
    Demand { shapes, ..demand(tokens) }
}

fn is_single(placement: &Placement) -> bool {
    matches!(placement.assignment, Assignment::Single { .. })
}

#[derive(Debug)]
struct NoSpeculation;

impl PairRule for NoSpeculation {
    fn allows(&self, _: &Instance, decode: &Instance) -> bool {
        !decode.profile.speculates
    }
}

#[test]
fn a_single_needs_no_other_role_and_a_pair_waits_for_it() {
    let mut rig = Rig::empty(Policy::CacheAware);
    rig.add(instance(1, Role::Prefill, 1));
    let pair = shaped(PAIR_OR_PREFILL, 10);
    assert!(!rig.scheduler.can_serve(&pair, rig.now));
    rig.enqueue(&pair);
    assert!(is_single(&rig.place(&shaped(ON_PREFILL, 10))));
    assert!(rig.poll().is_empty());
    rig.add(instance(2, Role::Decode, 1));
    assert!(!is_single(&rig.poll()[0]));
}

#[test]
fn a_rule_picks_among_pairs_and_passes_to_the_next_shape_if_it_allows_none() {
    let mut rig = Rig::empty(Policy::CacheAware);
    let mut speculating = instance(2, Role::Decode, 1);
    speculating.profile.speculates = true;
    rig.add(instance(1, Role::Prefill, 1));
    rig.add(speculating);
    let fussy = Demand { pair_rule: Some(Arc::new(NoSpeculation)), ..shaped(PAIR_OR_PREFILL, 10) };
    assert!(is_single(&rig.place(&fussy)));
    rig.add(instance(3, Role::Decode, 1));
    for _ in 0..3 {
        assert_eq!(ranks_of(&rig.place(&fussy))[1].instance.id, InstanceId(3));
    }
}

#[test]
fn singles_pass_a_request_that_waits_for_room_on_a_decode() {
    let mut rig = Rig::with_decode_capacity(1, 1000);
    rig.place(&demand(499));
    rig.enqueue(&demand(899));
    assert!(rig.poll().is_empty());
    rig.place(&shaped(ON_PREFILL, 99));
    rig.place(&shaped(ON_DECODE, 99));
    assert_eq!(rig.load(2), (2, 600));
    rig.enqueue(&shaped(ON_DECODE, 499));
}

#[test]
fn a_single_prompt_counts_until_it_must_have_been_computed() {
    for streamed in [true, false] {
        let mut rig = Rig::new(Policy::CacheAware, 2, 1);
        let long = rig.place(&shaped(ON_PREFILL, 100_000));
        rig.pass(5000);
        for _ in 0..8 {
            assert_ne!(prefill_of(&rig.serve(&demand(500))), prefill_of(&long));
        }
        if streamed {
            rig.report(long.ticket, Progress::FirstOutput);
        } else {
            rig.pass(25_000);
            rig.apply(Event::Tick);
        }
        assert_eq!(rig.load(1), (1, 0));
        rig.report(long.ticket, Progress::Ended(Role::Prefill));
        assert_eq!(rig.load(1), (0, 0));
    }
}

#[test]
fn a_pin_is_placed_whatever_the_load_until_its_instance_leaves() {
    let mut rig = Rig::with_decode_capacity(2, 1000);
    rig.change(2, |member, _| member.draining = true);
    let pinned = |pin| Demand { pin: Some(pin), ..demand(899) };
    let pair = pinned(Pin::Pair { prefill: rig.rank(1, 0), decode: rig.rank(2, 0) });
    let rank = pinned(Pin::Rank(rig.rank(2, 0)));
    let instance = pinned(Pin::Instance(rig.rank(2, 0).instance));
    let demands = [&pair, &rank, &instance, &instance];
    assert_eq!(demands.map(|demand| decode_of(&rig.place(demand))), [0, 0, 1, 1]);
    assert_eq!(rig.load(2), (4, 3600));
    rig.apply(Event::MemberRemoved(InstanceId(2)));
    for demand in demands {
        assert!(!rig.scheduler.can_serve(demand, rig.now));
        assert!(matches!(rig.submit(demand), Submitted::PinGone));
    }
}

#[test]
fn any_order_of_events_frees_each_share_once() {
    let steps = [
        Progress::Prefilled(PromptUsage { tokens: Some(90_000), cached: Some(500) }),
        Progress::Rejected,
        Progress::DecodeSentEarly,
        Progress::HandedOff { streamed: true },
        Progress::FirstOutput,
        Progress::NotHeld,
        Progress::CacheSpoiled,
        Progress::Unread,
        Progress::Ended(Role::Prefill),
        Progress::Ended(Role::Decode),
        Progress::Cancelled,
    ];
    for seed in 0..40 {
        let mut rng = fastrand::Rng::with_seed(seed);
        let ranks = [2, 40][seed as usize % 2];
        let mut rig = Rig::new(POLICIES[seed as usize % 5], ranks, ranks);
        // It stays to the end, so that a share freed twice would show.
        rig.place(&demand(7));
        let mut submitted = 1;
        for _ in 0..600 {
            match rng.u32(..20) {
                0 => rig.change(rng.u64(1..=2), |member, _| member.draining = rng.bool()),
                1 => rig.pass(rng.u64(..5000)),
                2..8 => {
                    let shapes = rng.choice([ON_PREFILL, ON_DECODE, PAIR_OR_PREFILL]).unwrap();
                    rig.submit(&Demand {
                        shapes,
                        ..demand_with(rng.u64(1..200_000), text(rng.u64(..9), 20))
                    });
                    submitted += 1;
                }
                _ => rig.report(Ticket(rng.u64(2..=submitted + 1)), rng.choice(steps).unwrap()),
            }
            rig.poll();
        }
        (2..=submitted).for_each(|ticket| rig.report(Ticket(ticket), Progress::Cancelled));
        assert_eq!([rig.load(1), rig.load(2)], [(1, 7), (1, 8)], "{seed}");
        assert_eq!(rig.scheduler.queues().len(), 0);
        assert_eq!(rig.scheduler.ledger().attempts().count(), 1);
    }
}
