//! The scheduler through its public interface, in model time.

mod appends;
mod batches;
mod cost;
mod decodes;
mod fleet_changes;
mod hangs;
mod pairs;
mod policies;
mod prefixes;
mod replicas;
mod samples;
mod shapes;
mod shares;
mod targets;

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::{Duration, Instant};

use super::*;
use crate::attempt::{Progress, Ticket};
use crate::cache::Head;
use crate::fleet::{Fleet, Instance, InstanceId, Member, RankRef, test_instance};
use crate::health::*;
use crate::moriio::Role;
use crate::openai::{Basis, Prompt, PromptUsage, bytes_in};
use crate::report::{RankLoad, Sampler};

const POLICIES: [Policy; 5] = [
    Policy::CacheAware,
    Policy::RoundRobin,
    Policy::Random,
    Policy::PowerOfTwo,
    Policy::ConsistentHash,
];

/// A scheduler, its clock, and the members that it was told of.
struct Rig {
    scheduler: Scheduler,
    sampler: Sampler,
    members: std::collections::BTreeMap<u64, Member>,
    now: Instant,
}

fn instance(number: u16, role: Role, ranks: u32) -> Instance {
    test_instance(number, role, "0.35.0", |ping| ping.dp_size = ranks)
}

impl Rig {
    fn with(options: Options) -> Self {
        let (sampler, members) = Default::default();
        Self { scheduler: Scheduler::new(options, 1), sampler, members, now: Instant::now() }
    }

    fn empty(policy: Policy) -> Self {
        Self::with(Options { prefill_policy: policy, decode_policy: policy, ..Options::default() })
    }

    fn loads(&self, number: u64) -> Vec<RankLoad> {
        self.sampler.loads(&self.scheduler, InstanceId(number), self.now)
    }

    /// Instance 1 is a prefill, and instance 2 a decode.
    fn new(policy: Policy, prefill_ranks: u32, decode_ranks: u32) -> Self {
        let mut rig = Self::empty(policy);
        rig.add(instance(1, Role::Prefill, prefill_ranks));
        rig.add(instance(2, Role::Decode, decode_ranks));
        rig
    }

    fn with_decode_capacity(ranks: u32, tokens: u64) -> Self {
        let mut rig = Self::new(Policy::CacheAware, 1, ranks);
        let mut decode = instance(2, Role::Decode, ranks);
        decode.profile.capacity.rank_tokens = Some(tokens);
        rig.add(decode);
        rig
    }

    fn add(&mut self, instance: Instance) {
        let number = instance.id.0;
        let mut fleet = Fleet::default();
        fleet.register(instance.into(), self.now);
        self.members.insert(number, fleet.members().next().unwrap().clone());
        self.change(number, Member::record_healthy);
    }

    fn change(&mut self, number: u64, change: impl FnOnce(&mut Member, Instant)) {
        let member = self.members.get_mut(&number).unwrap();
        change(member, self.now);
        self.scheduler.apply(Event::MemberChanged(member), self.now);
    }

    fn pass(&mut self, millis: u64) {
        self.now += Duration::from_millis(millis);
    }

    fn apply(&mut self, event: Event) {
        self.scheduler.apply(event, self.now);
    }

    fn report(&mut self, ticket: Ticket, progress: Progress) {
        self.apply(Event::Request(ticket, progress));
    }

    /// Ends a pair's request well.
    fn finish(&mut self, ticket: Ticket) {
        self.report(ticket, Progress::Prefilled(PromptUsage::default()));
        self.report(ticket, Progress::Ended(Role::Decode));
    }

    fn submit(&mut self, demand: &Demand) -> Submitted {
        self.scheduler.submit(demand, self.now)
    }

    fn try_place(&mut self, demand: &Demand) -> Option<Placement> {
        match self.submit(demand) {
            Submitted::Placed(placement) => Some(placement),
            _ => None,
        }
    }

    #[track_caller]
    fn place(&mut self, demand: &Demand) -> Placement {
        self.try_place(demand).expect("it should be placed at once")
    }

    #[track_caller]
    fn enqueue(&mut self, demand: &Demand) -> Ticket {
        match self.submit(demand) {
            Submitted::Queued(ticket) => ticket,
            other => panic!("it should be queued: {other:?}"),
        }
    }

    /// Places a request and ends it.
    #[track_caller]
    fn serve(&mut self, demand: &Demand) -> Placement {
        let placement = self.place(demand);
        self.finish(placement.ticket);
        placement
    }

    fn poll(&mut self) -> Vec<Placement> {
        self.scheduler.poll_placements(self.now)
    }

    fn rank(&self, number: u64, rank: u32) -> RankRef {
        RankRef { instance: self.members[&number].instance.clone(), rank }
    }

    /// The requests and the tokens on an instance.
    fn load(&self, number: u64) -> (usize, u64) {
        let loads = self.loads(number);
        (loads.iter().map(|x| x.requests).sum(), loads.iter().map(|x| x.tokens).sum())
    }
}

fn demand_with(tokens: u64, blocks: Vec<u64>) -> Demand {
    let prompt = Prompt {
        whole: blocks.last().copied().unwrap_or(0),
        length: bytes_in(blocks.len()),
        blocks: blocks.into(),
        basis: Basis::Text,
        nominal_tokens: tokens,
        tokens,
    };
    Demand {
        model: None,
        precedence: Precedence::default(),
        targets: Default::default(),
        prompt,
        head: Some(Head::default()),
        session: 0,
        conversation: None,
        output_tokens: 1,
        shows_first_token: true,
        shapes: &[Shape::Pair],
        pair_rule: None,
        pin: None,
        avoid: Vec::new(),
        retry: false,
    }
}

/// With a prompt that no cache can hold.
fn demand(tokens: u64) -> Demand {
    demand_with(tokens, Vec::new())
}

/// The first blocks of the text that `seed` stands for.
fn text(seed: u64, blocks: usize) -> Vec<u64> {
    let mut rng = fastrand::Rng::with_seed(xxhash_rust::xxh3::xxh3_64(&seed.to_le_bytes()));
    (0..blocks).map(|_| rng.u64(..)).collect()
}

fn demand_for(blocks: Vec<u64>) -> Demand {
    demand_with(bytes_in(blocks.len()) / 4, blocks)
}

/// The rank that computes the prompt, and the one that generates.
fn ranks_of(placement: &Placement) -> [&RankRef; 2] {
    match &placement.assignment {
        Assignment::Pair { prefill, decode } => [prefill, decode],
        Assignment::Single { rank } => [rank, rank],
    }
}

fn prefill_of(placement: &Placement) -> u32 {
    ranks_of(placement)[0].rank
}

fn decode_of(placement: &Placement) -> u32 {
    ranks_of(placement)[1].rank
}
