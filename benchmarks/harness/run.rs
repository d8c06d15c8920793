//! One run of one cell: users send requests, a contender places them, and engines serve them.

use std::collections::BTreeMap;
use std::rc::Rc;

use xxhash_rust::xxh3::xxh3_64_with_seed;

use super::cell::Cell;
use super::engine::{
    EngineNews, EngineSequence, KvSource, ModelEngine, TOKENIZE_A_TOKEN, TRANSFER_A_TOKEN,
};
use super::plain::{PlainRouter, PlainRule};
use super::proxies::{Owner, Proxies};
use super::score::Score;
use super::workload::Turn;
use crate::attempt::Progress;
use crate::fleet::RankRef;
use crate::moriio::{Mode, Role};
use crate::openai::PromptUsage;
use crate::schedule::{Assignment, Options, Placement};

/// The proxy polls five times as often, which would make a run slow and move no figure.
const POLL_EVERY: f64 = 0.02;
const PROBE_EVERY: f64 = 1.0;

#[derive(Debug, Clone, Copy)]
#[expect(clippy::large_enum_variant, reason = "a grid has a few hundred")]
pub enum Contender {
    Ours(Options),
    Plain(PlainRule),
    /// Each request gets an idle engine of its own, which holds all that could be reused.
    Limit,
}

enum Placing {
    Ours(Box<Proxies>),
    Plain([PlainRouter; 2]),
    Limit,
}

/// The numbers are those of attempts, but for the first two.
enum Happening {
    UserIsReady(usize),
    UserSends(usize),
    Tokenized(usize, Role, KvSource),
    KvArrives(usize),
    PatienceEnds(usize),
    Poll(usize),
    Probe,
}

#[derive(Default)]
struct User {
    sessions: u64,
    turns: Vec<Turn>,
    /// The priority, for one of the batch tenant.
    batch: Option<i32>,
}

/// An engine's number, and a rank of it.
type Place = (usize, u32);

#[derive(Clone)]
struct Attempt {
    user: usize,
    turn: Rc<Turn>,
    began: f64,
    replica: usize,
    owner: Option<Owner>,
    prefill: Option<Place>,
    /// Where it generates, which may be a prefill that has been lent.
    decode: Place,
    is_prefilled: bool,
    /// The tokens for which its WRITE decode has set blocks aside.
    lacking: Option<u64>,
    first_token: Option<f64>,
    is_abandoned: bool,
}

struct Run<'a> {
    cell: &'a Cell,
    seed: u64,
    placing: Placing,
    engines: Vec<ModelEngine>,
    users: Vec<User>,
    attempts: Vec<Attempt>,
    /// By the bits of their times, which are in the same order, and then as they came.
    agenda: BTreeMap<(u64, u64), Happening>,
    planned: u64,
    now: f64,
    active_users: usize,
    times: Vec<(f64, f64)>,
    prompt_tokens: u64,
    digest: u64,
}

/// Users join over the first sixth. Every request that is begun in time runs to its end.
pub fn run(cell: &Cell, contender: Contender, seed: u64) -> Score {
    let mut run = Run::new(cell, contender, seed);
    while run.active_users > 0 {
        assert!(run.now < 20.0 * cell.seconds, "{cell}: requests hang");
        run.advance();
    }
    let counters = run.engines.iter().flat_map(ModelEngine::counters);
    let (computed, preemptions) =
        counters.fold((0, 0), |all, x| (all.0 + x.computed, all.1 + x.preemptions));
    Score {
        cache_hits: 1.0 - computed as f64 / run.prompt_tokens as f64,
        preemptions: preemptions as f64,
        digest: run.digest,
        ..Score::of(run.times, cell.seconds * 2.0 / 3.0)
    }
}

impl<'a> Run<'a> {
    fn new(cell: &'a Cell, contender: Contender, seed: u64) -> Self {
        let placing = match contender {
            Contender::Ours(options) => Placing::Ours(Proxies::new(cell, options, seed).into()),
            Contender::Plain(rule) => Placing::Plain([0, 1].map(|side| {
                let (count, spec) = cell.fleet[side];
                PlainRouter::new(rule, count * spec.ranks, 2 * seed + side as u64)
            })),
            Contender::Limit => Placing::Limit,
        };
        let (batch_users, priority) = cell.batch.unwrap_or_default();
        let user = |number| User {
            batch: (batch_users > 0 && number >= cell.users).then_some(priority),
            ..User::default()
        };
        let arrivals = cell.arrivals.map(|rate| (rate * cell.seconds / 60.0) as usize);
        let users: Vec<_> = (0..arrivals.unwrap_or(cell.users + batch_users)).map(user).collect();
        let specs = cell.fleet.iter().flat_map(|(count, spec)| (0..*count).map(|_| *spec));
        let mut run = Self {
            cell,
            seed,
            placing,
            engines: specs.map(ModelEngine::new).collect(),
            active_users: users.len(),
            users,
            attempts: Vec::new(),
            agenda: BTreeMap::new(),
            planned: 0,
            now: 0.0,
            times: Vec::new(),
            prompt_tokens: 0,
            digest: 0,
        };
        let mut rng = fastrand::Rng::with_seed(seed);
        for user in 0..run.active_users {
            let joins = cell.seconds / 6.0 * user as f64 / run.active_users as f64;
            run.plan(
                arrivals.map_or(joins, |_| cell.seconds * rng.f64()),
                Happening::UserIsReady(user),
            );
        }
        if matches!(contender, Contender::Ours(_)) {
            run.plan(0.0, Happening::Probe);
            for replica in 0..cell.replicas {
                run.plan(
                    POLL_EVERY * replica as f64 / cell.replicas as f64,
                    Happening::Poll(replica),
                );
            }
        }
        run
    }

    fn plan(&mut self, after: f64, happening: Happening) {
        self.planned += 1;
        self.agenda.insert(((self.now + after).to_bits(), self.planned), happening);
    }

    fn advance(&mut self) {
        let dues = self.engines.iter().zip(0..).filter_map(|(x, number)| Some((x.due()?, number)));
        let stepping = dues.min_by(|a, b| a.0.total_cmp(&b.0));
        let planned = self.agenda.first_key_value().map(|((time, _), _)| f64::from_bits(*time));
        match stepping.filter(|(due, _)| planned.is_none_or(|planned| *due < planned)) {
            Some((due, engine)) => {
                self.now = due.max(self.now);
                self.step(engine);
            }
            None => {
                let ((time, _), happening) = self.agenda.pop_first().expect("requests hang");
                self.now = f64::from_bits(time);
                self.happen(happening);
            }
        }
        if let Placing::Ours(proxies) = &mut self.placing {
            proxies.pass_news(self.now);
        }
    }

    fn happen(&mut self, happening: Happening) {
        match happening {
            Happening::UserIsReady(user) => self.think(user),
            Happening::UserSends(user) => self.send(user),
            Happening::Tokenized(id, role, source) => self.hand_to_engine(id, role, source),
            Happening::KvArrives(id) => {
                let (engine, rank) = self.attempts[id].decode;
                self.engines[engine].receive_kv(rank, id, self.now);
                self.step(engine);
            }
            Happening::PatienceEnds(id) if self.attempts[id].first_token.is_none() => {
                self.retry(id)
            }
            Happening::PatienceEnds(_) => {}
            Happening::Poll(replica) => {
                self.poll(replica);
                self.plan(POLL_EVERY, happening);
            }
            Happening::Probe => {
                if let Placing::Ours(proxies) = &mut self.placing {
                    proxies.probe(&self.engines, self.now);
                }
                self.plan(PROBE_EVERY, happening);
            }
        }
    }

    fn think(&mut self, number: usize) {
        let user = &mut self.users[number];
        let has_had_its_session =
            self.cell.arrivals.is_some() && user.sessions > 0 && user.turns.is_empty();
        if user.turns.is_empty() {
            user.sessions += 1;
            user.turns =
                self.cell.workload.session(self.seed << 40 | (number as u64) << 20 | user.sessions);
        }
        let pause = user.turns.last().filter(|_| user.batch.is_none()).map_or(0.0, |x| x.pause);
        match self.now + pause < self.cell.seconds && !has_had_its_session {
            true => self.plan(pause, Happening::UserSends(number)),
            false => self.active_users -= 1,
        }
    }

    fn send(&mut self, user: usize) {
        let turn = Rc::new(self.users[user].turns.pop().expect("it has thought"));
        self.prompt_tokens += turn.tokens;
        let attempt = Attempt {
            user,
            turn,
            began: self.now,
            replica: self.attempts.len() % self.cell.replicas,
            owner: None,
            prefill: None,
            decode: (0, 0),
            is_prefilled: false,
            lacking: None,
            first_token: None,
            is_abandoned: false,
        };
        self.submit(attempt, false);
    }

    fn submit(&mut self, attempt: Attempt, is_retry: bool) {
        let Attempt { user, turn, replica, .. } = attempt.clone();
        let id = self.attempts.len();
        self.attempts.push(attempt);
        let [(prefills, prefill), (_, decode)] = self.cell.fleet;
        match &mut self.placing {
            Placing::Ours(proxies) => {
                let batch = self.users[user].batch;
                if let Some(placement) =
                    proxies.submit((replica, id), &turn, batch, is_retry, self.now)
                {
                    self.follow(id, placement);
                }
            }
            Placing::Plain(routers) => {
                let [at_prefill, at_decode] = routers.each_mut().map(|x| x.choose(&turn));
                let at = |first: u32, rank: u32, ranks: u32| {
                    ((first + rank / ranks) as usize, rank % ranks)
                };
                self.start(
                    id,
                    Some(at(0, at_prefill, prefill.ranks)),
                    at(prefills, at_decode, decode.ranks),
                );
            }
            Placing::Limit => {
                let (ttft, tpot) = decode.best_times(&turn);
                self.count(id, ttft, tpot);
                self.plan(ttft + tpot * (turn.output - 1) as f64, Happening::UserIsReady(user));
            }
        }
    }

    fn poll(&mut self, replica: usize) {
        if let Placing::Ours(proxies) = &mut self.placing {
            for (id, placement) in proxies.poll(replica, self.now) {
                self.follow(id, placement);
            }
        }
    }

    fn follow(&mut self, id: usize, placement: Placement) {
        self.attempts[id].owner = Some((self.attempts[id].replica, placement.ticket));
        let at = |rank: &RankRef| (rank.instance.id.0 as usize, rank.rank);
        match &placement.assignment {
            Assignment::Pair { prefill, decode } => self.start(id, Some(at(prefill)), at(decode)),
            Assignment::Single { rank } => self.start(id, None, at(rank)),
        }
        if let Some(patience) = placement.patience {
            self.plan(patience.as_secs_f64(), Happening::PatienceEnds(id));
        }
    }

    fn start(&mut self, id: usize, prefill: Option<Place>, decode: Place) {
        let placed = format!("{id} {prefill:?} {decode:?} {}", self.now);
        self.digest = xxh3_64_with_seed(placed.as_bytes(), self.digest);
        (self.attempts[id].prefill, self.attempts[id].decode) = (prefill, decode);
        let first = if prefill.is_some() { Role::Prefill } else { Role::Decode };
        self.send_leg(id, first, KvSource::Compute);
        if prefill.is_some() && self.cell.mode == Mode::Write {
            self.report(id, Progress::DecodeSentEarly);
            self.send_leg(id, Role::Decode, KvSource::Write);
        }
    }

    fn send_leg(&mut self, id: usize, role: Role, source: KvSource) {
        let tokenizing = TOKENIZE_A_TOKEN * self.attempts[id].turn.tokens as f64;
        self.plan(tokenizing, Happening::Tokenized(id, role, source));
    }

    fn hand_to_engine(&mut self, id: usize, role: Role, source: KvSource) {
        let attempt = &self.attempts[id];
        let ((engine, rank), limit) = match attempt.prefill.filter(|_| role == Role::Prefill) {
            Some(prefill) => (prefill, 1),
            None => (attempt.decode, attempt.turn.output),
        };
        if !attempt.is_abandoned {
            let mut turn = attempt.turn.clone();
            if role == Role::Decode && self.cell.decodes_miss {
                Rc::make_mut(&mut turn).session = 1 << 62 | id as u64;
            }
            let sequence = EngineSequence::new(id, turn, source, limit);
            self.engines[engine].add(rank, sequence, self.now);
            self.step(engine);
        }
    }

    /// For an appended turn whose decode has kept it waiting.
    fn retry(&mut self, id: usize) {
        let (engine, rank) = self.attempts[id].decode;
        self.engines[engine].abort(rank, id);
        self.report(id, Progress::NotHeld);
        self.report(id, Progress::Cancelled);
        self.submit(self.attempts[id].clone(), true);
        self.attempts[id].is_abandoned = true;
    }

    fn report(&mut self, id: usize, progress: Progress) {
        if let (Placing::Ours(proxies), Some(owner)) = (&mut self.placing, self.attempts[id].owner)
        {
            proxies.report(owner, progress, self.now);
        }
    }

    fn step(&mut self, engine: usize) {
        let is_prefill = |run: &Self, id: usize| run.attempts[id].decode.0 != engine;
        for news in self.engines[engine].advance(self.now) {
            match news {
                EngineNews::AwaitsKv(id, tokens) => {
                    self.attempts[id].lacking = Some(tokens);
                    self.push_kv(id);
                }
                EngineNews::FirstToken(id) if is_prefill(self, id) => {}
                EngineNews::FirstToken(id) => {
                    self.attempts[id].first_token = Some(self.now);
                    self.report(id, Progress::FirstOutput);
                }
                EngineNews::Finished(id, cached) if is_prefill(self, id) => {
                    self.hand_off(id, cached)
                }
                EngineNews::Finished(id, _) => self.finish(id),
            }
        }
    }

    fn push_kv(&mut self, id: usize) {
        let attempt = &self.attempts[id];
        if let Some(tokens) = attempt.lacking.filter(|_| attempt.is_prefilled) {
            self.plan(TRANSFER_A_TOKEN * tokens as f64, Happening::KvArrives(id));
        }
    }

    fn release(&mut self, id: usize, side: usize, (engine, rank): Place) {
        let first = if side == 0 { 0 } else { self.cell.fleet[0].0 };
        if let Placing::Plain(routers) = &mut self.placing {
            let rank = (engine as u32 - first) * self.cell.fleet[side].1.ranks + rank;
            routers[side].release(rank, &self.attempts[id].turn);
        }
        self.poll(self.attempts[id].replica);
    }

    fn hand_off(&mut self, id: usize, cached: u64) {
        self.attempts[id].is_prefilled = true;
        let usage =
            PromptUsage { tokens: Some(self.attempts[id].turn.tokens), cached: Some(cached) };
        self.report(id, Progress::Prefilled(usage));
        self.report(id, Progress::HandedOff { streamed: true });
        match self.cell.mode {
            Mode::Read => self.send_leg(id, Role::Decode, KvSource::Read),
            Mode::Write => self.push_kv(id),
        }
        self.release(id, 0, self.attempts[id].prefill.expect("it has a pair"));
    }

    fn finish(&mut self, id: usize) {
        let Attempt { user, turn, began, first_token, decode, .. } = self.attempts[id].clone();
        let first_token = first_token.expect("it has had output");
        self.count(id, first_token - began, (self.now - first_token) / (turn.output - 1) as f64);
        let is_lent = decode.0 < self.cell.fleet[0].0 as usize;
        self.report(id, Progress::Completed(if is_lent { Role::Prefill } else { Role::Decode }));
        self.release(id, 1, decode);
        self.plan(0.0, Happening::UserIsReady(user));
    }

    fn count(&mut self, id: usize, ttft: f64, tpot: f64) {
        let Attempt { user, began, .. } = self.attempts[id];
        if began >= self.cell.seconds / 3.0 && self.users[user].batch.is_none() {
            self.times.push((ttft, tpot));
        }
    }
}
