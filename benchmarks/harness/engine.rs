//! A model of one vLLM instance, of either role. Its DP ranks step together. Times are in seconds.

use std::collections::VecDeque;
use std::rc::Rc;

use super::kv_cache::KvCache;
use super::workload::{BLOCK, Turn};
use crate::fleet::{CacheCounts, EngineReport, RankReport};

const STEP: f64 = 0.012;
const STEP_A_SEQUENCE: f64 = 160e-6;
const STEP_A_KV_TOKEN: f64 = 10e-9;
const COMPUTE_A_TOKEN: f64 = 65e-6;
const COMPUTE_A_PAIR_OF_TOKENS: f64 = 0.9e-9;
pub const TOKENIZE_A_TOKEN: f64 = 1.5e-6;
pub const TRANSFER_A_TOKEN: f64 = 1.5e-6;
const LOAD_A_TOKEN_FROM_HOST: f64 = 0.8e-6;
/// A DP rank does attention on one GPU and not eight, so each cost of a step is this much higher.
const DP_SLOWDOWN: f64 = 2.2;
/// A chunk of a prompt on one DP rank takes all the ranks off the full decode graph.
const EAGER_STEP: f64 = 0.07;
/// Steps that only decode are alike, so this many may pass as one event.
const MOST_QUIET_STEPS: u64 = 16;

#[derive(Debug, Clone, Copy)]
pub struct EngineSpec {
    pub ranks: u32,
    pub kv_tokens: u64,
    pub host_tokens: u64,
    pub step_tokens: u64,
    pub max_sequences: usize,
    /// What a step takes longer if any sequence generates in it, as with `--enforce-eager`.
    pub eager_step: f64,
}

impl EngineSpec {
    fn slowdown(&self) -> f64 {
        if self.ranks > 1 { DP_SLOWDOWN } else { 1.0 }
    }

    /// The times to the first token and for each other, on an idle rank that has all it could.
    pub fn best_times(&self, turn: &Turn) -> (f64, f64) {
        let compute = compute_time(turn.reusable, turn.tokens - turn.reusable);
        let first = TOKENIZE_A_TOKEN * turn.tokens as f64 + self.slowdown() * (compute + STEP);
        (first, self.slowdown() * (STEP + STEP_A_KV_TOKEN * turn.tokens as f64))
    }
}

fn compute_time(before: u64, tokens: u64) -> f64 {
    let context = before as f64 + tokens as f64 / 2.0;
    tokens as f64 * (COMPUTE_A_TOKEN + COMPUTE_A_PAIR_OF_TOKENS * context)
}

/// Where a sequence gets the KV of its prompt.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum KvSource {
    Compute,
    Read,
    Write,
}

pub struct EngineSequence {
    id: usize,
    turn: Rc<Turn>,
    source: KvSource,
    limit: u64,
    cached: u64,
    uncomputed: u64,
    generated: u64,
}

impl EngineSequence {
    pub fn new(id: usize, turn: Rc<Turn>, source: KvSource, limit: u64) -> Self {
        Self { id, turn, source, limit, cached: 0, uncomputed: 0, generated: 0 }
    }

    fn tokens(&self) -> u64 {
        self.turn.tokens + self.generated
    }

    fn private_tokens(&self) -> u64 {
        self.turn.tokens % BLOCK + self.generated
    }
}

/// What an engine has done for the sequence with this id.
#[derive(Debug, Clone, Copy)]
pub enum EngineNews {
    /// A WRITE decode has set blocks aside, and lacks this many tokens.
    AwaitsKv(usize, u64),
    FirstToken(usize),
    /// With the tokens that it found cached.
    Finished(usize, u64),
}

#[derive(Debug, Clone, Copy, Default)]
pub struct Counters {
    queries: u64,
    hits: u64,
    host_hits: u64,
    generated: u64,
    pub computed: u64,
    pub preemptions: u64,
}

struct EngineRank {
    cache: KvCache,
    host: KvCache,
    waiting: VecDeque<EngineSequence>,
    receiving: Vec<EngineSequence>,
    computing: Vec<EngineSequence>,
    decoding: Vec<EngineSequence>,
    /// In the step under way, the ids and tokens of the prompts.
    chunks: Vec<(usize, u64)>,
    counters: Counters,
}

impl EngineRank {
    fn release(&mut self, sequence: &EngineSequence) {
        let computed = sequence.tokens() - sequence.uncomputed;
        self.cache.unpin(&sequence.turn, computed);
        self.cache.free(sequence.private_tokens());
        self.host.pin(&sequence.turn);
        self.host.unpin(&sequence.turn, computed);
        self.host.allocate(0);
    }

    /// Returns how long the whole batch stalls for it.
    fn admit(&mut self, mut sequence: EngineSequence, news: &mut Vec<EngineNews>) -> f64 {
        let turn = sequence.turn.clone();
        let on_gpu = self.cache.matched(&turn).min(turn.tokens - 1);
        sequence.cached = on_gpu.max(self.host.matched(&turn)).min(turn.tokens - 1);
        self.cache.pin(&turn);
        self.cache.allocate(sequence.private_tokens());
        let (source, cached) = (sequence.source, sequence.cached);
        sequence.uncomputed =
            if source == KvSource::Compute { sequence.tokens() - cached } else { 1 };
        self.counters.queries += turn.tokens;
        self.counters.hits += on_gpu;
        self.counters.host_hits += cached - on_gpu;
        if source == KvSource::Write {
            news.push(EngineNews::AwaitsKv(sequence.id, turn.tokens - cached));
            self.receiving.push(sequence);
            return 0.0;
        }
        self.computing.push(sequence);
        match source {
            // It reads every block, even those that it holds.
            KvSource::Read => TRANSFER_A_TOKEN * turn.tokens as f64,
            _ => LOAD_A_TOKEN_FROM_HOST * (cached - on_gpu) as f64,
        }
    }

    /// As vLLM does it: the newest gives up its blocks, and is computed again.
    fn preempt(&mut self) {
        while !self.cache.has_room(self.decoding.len() as u64)
            && let Some(mut newest) = self.decoding.pop()
        {
            self.release(&newest);
            newest.source = KvSource::Compute;
            self.waiting.push_front(newest);
            self.counters.preemptions += 1;
        }
    }

    fn can_admit(&self, spec: &EngineSpec) -> bool {
        let running = self.computing.len() + self.decoding.len();
        let fits = |next: &EngineSequence| {
            let tokens = self.cache.unpinned(&next.turn) + next.private_tokens();
            self.cache.has_room(tokens + running as u64 + 1)
        };
        running < spec.max_sequences && self.waiting.front().is_some_and(fits)
    }

    /// Every running sequence decodes, and prompts share the rest. Returns the step's time.
    fn plan_step(&mut self, spec: &EngineSpec, news: &mut Vec<EngineNews>) -> f64 {
        self.preempt();
        let kv_tokens: u64 = self.decoding.iter().map(EngineSequence::tokens).sum();
        let mut time = STEP
            + STEP_A_SEQUENCE * self.decoding.len() as f64
            + STEP_A_KV_TOKEN * kv_tokens as f64;
        let mut stall = 0.0;
        let mut budget = spec.step_tokens.saturating_sub(self.decoding.len() as u64);
        while budget > 0 {
            if let Some(sequence) = self.computing.get(self.chunks.len()) {
                let chunk = budget.min(sequence.uncomputed);
                time += compute_time(sequence.tokens() - sequence.uncomputed, chunk);
                self.chunks.push((sequence.id, chunk));
                budget -= chunk;
            } else if self.can_admit(spec) {
                let next = self.waiting.pop_front().expect("it can be admitted");
                stall += self.admit(next, news);
            } else {
                break;
            }
        }
        stall
            + time * spec.slowdown()
            + if self.decoding.is_empty() { 0.0 } else { spec.eager_step }
    }

    fn quiet_steps(&self) -> u64 {
        let left = self.decoding.iter().map(|x| x.limit - x.generated).min().unwrap_or(u64::MAX);
        let is_roomy = self.cache.has_room(MOST_QUIET_STEPS * self.decoding.len() as u64);
        if self.chunks.is_empty() && is_roomy { left.min(MOST_QUIET_STEPS) } else { 1 }
    }

    fn finish_steps(&mut self, steps: u64, news: &mut Vec<EngineNews>) {
        for (id, chunk) in self.chunks.drain(..) {
            if let Some(sequence) = self.computing.iter_mut().find(|x| x.id == id) {
                sequence.uncomputed -= chunk;
                self.counters.computed += chunk;
            }
        }
        self.decoding.extend(self.computing.extract_if(.., |x| x.uncomputed == 0));
        for sequence in &mut self.decoding {
            news.extend((sequence.generated == 0).then_some(EngineNews::FirstToken(sequence.id)));
            sequence.generated += steps;
        }
        let generated = steps * self.decoding.len() as u64;
        self.counters.generated += generated;
        self.cache.allocate(generated);
        let done: Vec<_> = self.decoding.extract_if(.., |x| x.generated >= x.limit).collect();
        for sequence in done {
            self.release(&sequence);
            news.push(EngineNews::Finished(sequence.id, sequence.cached));
        }
    }

    fn report(&self) -> RankReport {
        let Counters { queries, hits, host_hits, generated, .. } = self.counters;
        RankReport {
            waiting: Some((self.waiting.len() + self.receiving.len()) as u64),
            deferred: self.receiving.len() as u64,
            running: Some((self.computing.len() + self.decoding.len()) as u64),
            work_done: Some(queries + generated + self.counters.computed),
            kv_usage: Some((self.cache.usage() * 1e9) as u64),
            cache: Some(CacheCounts { queries, hits }),
            external_hits: host_hits,
            generation_tokens: Some(generated),
            ..RankReport::default()
        }
    }
}

/// Equal steps that are under way.
#[derive(Clone, Copy)]
struct Steps {
    began: f64,
    each: f64,
    count: u64,
}

pub struct ModelEngine {
    spec: EngineSpec,
    ranks: Vec<EngineRank>,
    steps: Option<Steps>,
}

impl ModelEngine {
    pub fn new(spec: EngineSpec) -> Self {
        let rank = |_| EngineRank {
            cache: KvCache::new(spec.kv_tokens),
            host: KvCache::new(spec.host_tokens),
            waiting: VecDeque::new(),
            receiving: Vec::new(),
            computing: Vec::new(),
            decoding: Vec::new(),
            chunks: Vec::new(),
            counters: Counters::default(),
        };
        Self { spec, ranks: (0..spec.ranks).map(rank).collect(), steps: None }
    }

    pub fn add(&mut self, rank: u32, sequence: EngineSequence, now: f64) {
        self.ranks[rank as usize].waiting.push_back(sequence);
        self.stop_after_this_step(now);
    }

    pub fn receive_kv(&mut self, rank: u32, id: usize, now: f64) {
        let rank = &mut self.ranks[rank as usize];
        rank.computing.extend(rank.receiving.extract_if(.., |x| x.id == id));
        self.stop_after_this_step(now);
    }

    /// For a sequence that has no output yet.
    pub fn abort(&mut self, rank: u32, id: usize) {
        let rank = &mut self.ranks[rank as usize];
        rank.waiting.retain(|x| x.id != id);
        if let Some(place) = rank.computing.iter().position(|x| x.id == id) {
            let sequence = rank.computing.remove(place);
            rank.release(&sequence);
        }
    }

    fn stop_after_this_step(&mut self, now: f64) {
        if let Some(Steps { began, each, count }) = &mut self.steps {
            *count = (((now - *began) / *each).ceil() as u64).clamp(1, *count);
        }
    }

    /// When `advance` must next be called.
    pub fn due(&self) -> Option<f64> {
        self.steps.map(|steps| steps.began + steps.each * steps.count as f64)
    }

    /// Ends the steps that are due, and starts the next.
    pub fn advance(&mut self, now: f64) -> Vec<EngineNews> {
        let mut news = Vec::new();
        if self.due().is_some_and(|due| due > now) {
            return news;
        }
        if let Some(steps) = self.steps.take() {
            self.ranks.iter_mut().for_each(|rank| rank.finish_steps(steps.count, &mut news));
        }
        let times = self.ranks.iter_mut().map(|rank| rank.plan_step(&self.spec, &mut news));
        let slowest = times.fold(0.0, f64::max);
        let has_prompt = self.ranks.iter().flat_map(|x| &x.chunks).any(|(_, chunk)| *chunk > 1);
        let each = slowest + if has_prompt && self.ranks.len() > 1 { EAGER_STEP } else { 0.0 };
        if self.ranks.iter().any(|x| !x.chunks.is_empty() || !x.decoding.is_empty()) {
            let count = self.ranks.iter().map(EngineRank::quiet_steps).min().unwrap_or(1);
            self.steps = Some(Steps { began: now, each, count });
        }
        news
    }

    pub fn report(&self) -> EngineReport {
        let ranks = (0..).zip(self.ranks.iter().map(EngineRank::report)).collect();
        EngineReport { ranks, ..EngineReport::default() }
    }

    pub fn counters(&self) -> impl Iterator<Item = Counters> {
        self.ranks.iter().map(|rank| rank.counters)
    }
}

#[cfg(test)]
mod tests {
    use super::super::workload::Workload;
    use super::*;

    /// When each of two requests ends, and how many preemptions there were.
    fn run(ranks: u32, kv_tokens: u64, outputs: [u64; 2]) -> (Vec<f64>, u64) {
        let spec = EngineSpec {
            eager_step: 0.0,
            ranks,
            kv_tokens,
            host_tokens: 0,
            step_tokens: 8192,
            max_sequences: 8,
        };
        let mut engine = ModelEngine::new(spec);
        for (id, output) in outputs.into_iter().enumerate() {
            let turn = Workload::Random { input: 1000, output }.session(id as u64).remove(0);
            let sequence = EngineSequence::new(id, turn.into(), KvSource::Compute, output);
            engine.add(id as u32 % ranks, sequence, 0.0);
        }
        let (mut now, mut ends) = (Some(0.0), Vec::new());
        while let Some(time) = now {
            let news = engine.advance(time);
            ends.extend(
                news.iter().filter(|x| matches!(x, EngineNews::Finished(..))).map(|_| time),
            );
            now = engine.due();
        }
        (ends, engine.counters().map(|x| x.preemptions).sum())
    }

    #[test]
    fn a_full_cache_preempts_and_all_still_end() {
        let (roomy, none) = run(1, 10_000, [1000; 2]);
        let (tight, some) = run(1, 3000, [1000; 2]);
        assert!(none == 0 && some > 0 && tight.len() == 2 && tight[1] > 1.3 * roomy[1]);
    }

    #[test]
    fn dp_ranks_step_together() {
        let (ends, _) = run(2, 10_000, [100; 2]);
        assert_eq!(ends[0], ends[1]);
    }
}
