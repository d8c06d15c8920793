//! Members that come, change and go.

use super::*;
use crate::fleet::Model;

/// Instances `2 * pair + 1` and `2 * pair + 2` share 16 adapters that no other has.
fn with_adapters(number: u16) -> Instance {
    let role = if number % 2 == 1 { Role::Prefill } else { Role::Decode };
    let model = |id: String, parent| Model { id, max_model_len: None, parent };
    let adapter = |n| model(format!("{}-{n}", (number - 1) / 2), Some("base".into()));
    let mut instance = instance(number, role, 1);
    instance.profile.models =
        Some((0..16).map(adapter).chain([model("base".into(), None)]).collect());
    instance
}

fn for_model(name: &str) -> Demand {
    Demand { model: Some(name.into()), ..demand(10) }
}

#[test]
fn adapters_that_are_on_the_same_ranks_share_one_queue() {
    let mut rig = Rig::with(Options { max_sequences: Some(1), ..Options::default() });
    (1..=4).for_each(|number| rig.add(with_adapters(number)));
    for (pair, adapter) in [0, 1].into_iter().flat_map(|pair| (0..16).map(move |x| (pair, x))) {
        rig.submit(&for_model(&format!("{pair}-{adapter}")));
    }
    let lengths: Vec<_> = rig.scheduler.queues().all().map(|(_, waiters)| waiters.len()).collect();
    assert_eq!(lengths, [15, 15]);
}

#[test]
#[ignore = "a benchmark; run it with --release and --nocapture"]
fn cost_of_a_new_member() {
    let mut rig = Rig::empty(Policy::CacheAware);
    let times: Vec<_> = (1..=400)
        .map(with_adapters)
        .map(|instance| {
            let began = Instant::now();
            rig.add(instance);
            began.elapsed()
        })
        .collect();
    // Other processes can only add time, so the least of several is the truest.
    let [early, late] = [&times[4..24], &times[380..]].map(|times| times.iter().min().unwrap());
    println!("{early:?} in a fleet of about 20, and {late:?} in one of 400");
}

#[test]
fn an_adapter_goes_only_where_it_is_loaded_and_nothing_outlives_its_members() {
    let mut rig = Rig::empty(Policy::CacheAware);
    (1..=100).for_each(|number| rig.add(with_adapters(number)));
    let instances = |placement: Placement| ranks_of(&placement).map(|x| x.instance.id.0);
    assert_eq!(instances(rig.serve(&for_model("20-3"))), [41, 42]);
    assert!(
        rig.scheduler.router().pairs(Some("base"), None).exists()
            && !rig.scheduler.router().pairs(Some("50-3"), None).exists()
    );

    rig.change(42, |member, _| member.draining = true);
    rig.enqueue(&for_model("20-3"));
    assert!(rig.poll().is_empty());
    let mut reloaded = with_adapters(2);
    reloaded.profile.models = with_adapters(42).profile.models;
    rig.add(reloaded);
    assert_eq!(instances(rig.poll().remove(0)), [41, 2]);
    assert!(!rig.scheduler.router().pairs(Some("0-3"), None).exists());

    (1..=100).for_each(|number| rig.apply(Event::MemberRemoved(InstanceId(number))));
    let (ledger, router) = (rig.scheduler.ledger(), rig.scheduler.router());
    assert!(ledger.prefills().all().is_empty() && router.prefills.all().is_empty());
    assert!(ledger.decodes().all().is_empty() && router.decodes.all().is_empty());
}

#[test]
fn a_request_on_a_replaced_member_frees_nothing_of_the_new_one() {
    let mut rig = Rig::new(Policy::CacheAware, 1, 1);
    let old = rig.place(&demand(10)).ticket;
    rig.apply(Event::MemberRemoved(InstanceId(2)));
    rig.add(instance(3, Role::Decode, 1));
    rig.place(&demand(10));
    rig.report(old, Progress::Cancelled);
    assert_eq!([rig.load(1), rig.load(3)], [(1, 10), (1, 11)]);
}
