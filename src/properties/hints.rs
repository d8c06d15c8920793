//! Whatever another replica sends, a scheduler goes on placing requests and is rid of it in the end.

use std::time::Instant;

use crate::attempt::Progress;
use crate::fleet::{Addresses, Fleet, Instance, InstanceId, Member, Profile, Service};
use crate::health::{Finding, Verdict};
use crate::moriio::{Role, parse_ping};
use crate::openai::{Basis, Prompt, PromptUsage, bytes_in};
use crate::replica::{Position, ReplicaId, Replication, TIME_TO_LIVE};
use crate::report::Sampler;
use crate::schedule::{Assignment, Demand, Event, Options, Scheduler, Shape, Submitted};
use crate::sources::link::wire::{self, BatchItem, Header};
use crate::upstream::StoredResponses;

const PINGS: [&[u8]; 2] = [
    include_bytes!("../../tests/fixtures/read_ping_prefill.msgpack"),
    include_bytes!("../../tests/fixtures/read_ping_decode.msgpack"),
];

fn replica(id: u64, now: Instant) -> (Scheduler, Replication, Fleet) {
    let mut scheduler = Scheduler::new(Options { max_queued: 8, ..Options::default() }, 1);
    let replication = Replication::new(ReplicaId(id), &mut scheduler);
    let mut fleet = Fleet::default();
    for (number, ping) in (0..).zip(PINGS) {
        let ping = parse_ping(ping).unwrap().unwrap();
        let addresses = Addresses { http: ([127, 0, 0, 1], 1).into(), nodes: vec![None] };
        let profile = Profile { version: Some("0.35.0".into()), ..Profile::default() };
        let instance = Instance::new(InstanceId(number), ping, None, addresses, profile, None);
        fleet.register(instance.into(), now);
    }
    for mut member in fleet.members().cloned() {
        Member::record_healthy(&mut member, now);
        scheduler.apply(Event::MemberChanged(&member), now);
    }
    (scheduler, replication, fleet)
}

fn turn(blocks: u64) -> Demand {
    let length = bytes_in(blocks as usize);
    let hashes: Vec<_> = (1..=blocks).map(|x| x.wrapping_mul(0x9e37_79b9_7f4a_7c15)).collect();
    let prompt = Prompt {
        blocks: hashes.into(),
        whole: blocks,
        length,
        basis: Basis::Text,
        nominal_tokens: length / 4,
        tokens: length / 4,
    };
    Demand {
        model: None,
        prompt,
        head: Some(Default::default()),
        precedence: Default::default(),
        targets: Default::default(),
        session: 0,
        conversation: Some(1),
        output_tokens: 300,
        shows_first_token: true,
        shapes: &[Shape::Pair],
        pair_rule: None,
        pin: None,
        avoid: Vec::new(),
        retry: false,
    }
}

/// A body with items of most kinds. Random bytes would hardly ever name an engine of the fleet.
pub fn sound_body() -> Vec<u8> {
    let now = Instant::now();
    let (mut scheduler, mut replication, mut fleet) = replica(1, now);
    let usage = PromptUsage { tokens: Some(1500), cached: Some(700) };
    for blocks in [17, 18, 19] {
        let Submitted::Placed(placement) = scheduler.submit(&turn(blocks), now) else { panic!() };
        let steps = [
            Progress::Prefilled(usage),
            Progress::HandedOff { streamed: true },
            Progress::FirstOutput,
            if blocks == 17 { Progress::Completed(Role::Decode) } else { Progress::Unread },
        ];
        for step in steps {
            scheduler.apply(Event::Request(placement.ticket, step), now);
        }
    }
    let Submitted::Placed(last) = scheduler.submit(&turn(2), now) else { panic!() };
    let Assignment::Pair { prefill, decode } = last.assignment else { panic!() };
    let drain = fleet.drains.give(decode.instance.key, Service::Drained, 1 << 40);
    for verdict in [Finding::Sound, Finding::Failed].map(|finding| Verdict::new(finding, 1000)) {
        scheduler.apply(Event::Verified { prefill: &prefill, decode: &decode, verdict }, now);
    }
    replication.follow(&mut scheduler, now);
    let news = replication.take_news().unwrap();
    let hints = news.into_iter().chain(replication.recap(&scheduler, now)).map(BatchItem::Hint);
    let position = Position { from: ReplicaId(1), number: 1, starts_recap: true };
    let mut body = Vec::new();
    wire::write(&mut body, &Header { position, wants_answer: true });
    body.extend(wire::pack(hints.chain([BatchItem::Drain(drain)])).concat());
    let kv = "host:127.0.0.1,handshake:1,notify:2";
    let id = format!("___prefill_addr_{kv}___decode_addr_{kv}_{:032}", 7);
    wire::write(&mut body, &serde_json::json!({"Response": [1, 2, true, [[id, "resp_7"]]]}));
    body
}

/// False if the body was refused.
pub fn survives(body: &[u8]) -> bool {
    let Ok((header, items)) = wire::unpack(body) else { return false };
    let now = Instant::now();
    let (mut scheduler, mut replication, mut fleet) = replica(2, now);
    let stored = StoredResponses::default();
    let mut hints = Vec::new();
    for item in items {
        match item {
            BatchItem::Hint(hint) => hints.push(hint),
            BatchItem::Drain(order) => drop(fleet.hear_drain(order)),
            BatchItem::Response(note) => stored.hear(&note),
        }
    }
    replication.receive(header.position, hints, &mut scheduler, now);
    scheduler.submit(&turn(20), now);
    scheduler.poll_placements(now);
    replication.follow(&mut scheduler, now);
    // What it passes on to a new replica must be sound too.
    let recap = replication.recap(&scheduler, now).into_iter().map(BatchItem::Hint);
    for batch in wire::pack(recap.chain(stored.recap().into_iter().map(BatchItem::Response))) {
        let mut body = Vec::new();
        wire::write(&mut body, &header);
        body.extend(batch);
        assert!(wire::unpack(&body).is_ok());
    }
    let later = now + 2 * TIME_TO_LIVE;
    scheduler.apply(Event::Tick, later);
    replication.follow(&mut scheduler, later);
    for load in fleet
        .members()
        .flat_map(|member| Sampler::default().loads(&scheduler, member.instance.id, later))
    {
        assert!(load.sibling_requests == 0 && load.requests <= 1);
        assert!(load.requests == 1 || load.tokens == 0);
    }
    true
}
