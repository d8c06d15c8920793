//! How full the sides look, and what requests are said to wait for.

use super::*;
use crate::fleet::{CacheCounts, EngineReport, Model, RankReport};
use crate::moriio::Mode;
use crate::report::ModelSample;

impl Rig {
    fn sample(&mut self) -> ModelSample {
        *self.sampler.sample(&self.scheduler, 1.0, self.now).models.values().next().unwrap()
    }

    fn hear(&mut self, number: u64, figures: RankReport) {
        let report = EngineReport { ranks: [(0, figures)].into(), ..EngineReport::default() };
        let read = self.now..self.now;
        self.apply(Event::Report { instance: InstanceId(number), report: &report, read });
    }

    fn start_decoding(&mut self, ticket: Ticket) {
        self.report(ticket, Progress::Prefilled(PromptUsage::default()));
        self.report(ticket, Progress::HandedOff { streamed: true });
        self.report(ticket, Progress::FirstOutput);
    }
}

#[test]
fn a_prefill_that_is_busy_with_small_steps_is_not_full() {
    for (tokens, expected) in [(30, 0.0..0.2), (8000, 0.95..1.0)] {
        let mut rig = Rig::new(Policy::CacheAware, 1, 1);
        rig.place(&demand(tokens));
        assert!(expected.contains(&rig.sample().prefill.fullness()), "{tokens}");
    }
}

#[test]
fn room_that_is_kept_for_prompts_still_on_a_prefill_does_not_fill_a_decode() {
    let mut rig = Rig::with_decode_capacity(1, 1000);
    let tickets = [(); 2].map(|()| rig.place(&demand(399)).ticket);
    assert_eq!(rig.sample().decode.fullness(), 0.0);
    tickets.into_iter().for_each(|ticket| rig.start_decoding(ticket));
    assert_eq!(rig.sample().decode.fullness(), 0.8);

    rig.enqueue(&demand(399));
    assert!(rig.poll().is_empty());
    let ModelSample { prefill, decode, .. } = rig.sample();
    assert_eq!((decode.fullness(), decode.served, decode.waiting()), (1.0, 2.0, 1.0));
    assert_eq!((prefill.fullness(), prefill.waiting()), (0.0, 0.0));
}

#[test]
fn a_decode_at_its_max_num_seqs_is_full_but_one_that_awaits_kv_is_not() {
    for (deferred, full) in [(0, 1.0), (1, 0.0)] {
        let mut rig = Rig::new(Policy::CacheAware, 1, 1);
        for _ in 0..3 {
            let ticket = rig.place(&demand(10)).ticket;
            rig.start_decoding(ticket);
        }
        rig.hear(2, RankReport { waiting: Some(1), deferred, ..RankReport::default() });
        let decode = rig.sample().decode;
        assert_eq!((decode.fullness(), decode.waiting(), decode.served), (full, full, 3.0 - full));
    }
}

#[test]
fn a_request_with_no_decode_waits_for_a_pair() {
    let mut rig = Rig::empty(Policy::CacheAware);
    rig.add(instance(1, Role::Prefill, 1));
    rig.enqueue(&demand(10));
    assert_eq!(rig.sampler.sample(&rig.scheduler, 0.5, rig.now).waiting_for_pair, 0.5);
}

#[test]
fn an_engines_tokens_count_once_and_not_from_before_the_proxy_or_a_restart() {
    let mut rig = Rig::new(Policy::CacheAware, 1, 1);
    for (queries, hits, external_hits, expected) in
        [(900, 500, 0, (0, 0)), (1000, 530, 20, (100, 50)), (10, 0, 0, (0, 0)), (30, 5, 0, (20, 5))]
    {
        let cache = Some(CacheCounts { queries, hits });
        rig.hear(1, RankReport { cache, external_hits, ..RankReport::default() });
        let tokens = rig.sample().prefill.tokens;
        assert_eq!((tokens.queries, tokens.hits), expected);
    }
}

#[test]
fn what_could_be_reused_is_known_under_a_policy_that_scatters_it() {
    let mut rig = Rig::new(Policy::RoundRobin, 2, 1);
    assert_eq!(rig.serve(&demand_for(text(1, 32))).reusable_tokens, 0);
    let second = rig.serve(&demand_for([text(1, 32), text(2, 32)].concat()));
    assert_eq!((second.expected_hit_tokens, second.reusable_tokens), (0, second.prompt_tokens / 2));
}

#[test]
fn ranks_that_no_decode_can_collect_from_are_no_spare_room() {
    for (version, ranks) in [("0.24.0", 1.0), ("0.35.0", 8.0)] {
        let mut rig = Rig::empty(Policy::CacheAware);
        for (number, role) in [(1, Role::Prefill), (2, Role::Decode)] {
            rig.add(test_instance(number, role, version, |ping| {
                (ping.dp_size, ping.mode) = (8, Mode::Read);
            }));
        }
        assert_eq!(rig.sample().prefill.ranks, ranks, "{version}");
    }
}

#[test]
fn sides_that_pair_under_different_first_names_are_one_model() {
    let mut rig = Rig::empty(Policy::CacheAware);
    for (number, role, names) in [(1, Role::Prefill, &["a", "b"][..]), (2, Role::Decode, &["b"])] {
        let mut instance = instance(number, role, 1);
        let model = |id: &&str| Model { id: (*id).into(), max_model_len: None, parent: None };
        instance.profile.models = Some(names.iter().map(model).collect());
        rig.add(instance);
    }
    let ModelSample { prefills, decodes, .. } = rig.sample();
    assert_eq!((prefills.instances, decodes.instances), (1, 1));
}

#[test]
fn a_dp_prefill_is_as_full_as_its_busiest_rank() {
    let mut rig = Rig::new(Policy::CacheAware, 4, 1);
    rig.place(&demand(8000));
    assert!(rig.sample().prefill.fullness() > 0.95);
}
