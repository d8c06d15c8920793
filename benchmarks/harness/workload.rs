//! What users send: sessions of turns, made from a seed.

use std::rc::Rc;

use xxhash_rust::xxh3::xxh3_64_with_seed;

use crate::openai::{Basis, Prompt, bytes_in};

/// Engines cache whole blocks of this many tokens.
pub const BLOCK: u64 = 256;
const BLOCK_BYTES: u64 = 4 * BLOCK;
const LONGEST_PROMPT: u64 = 200_000;
const LONGEST_PAUSE: f64 = 60.0;

#[derive(Debug, Clone, Copy)]
pub enum Workload {
    /// Coding agents, with the medians and tails of kv-cache-tester's sessions.
    Agents,
    /// A few turns about a document of any length, behind one of four system prompts.
    Chat,
    /// Unrelated prompts, as `vllm bench serve` sends with a range ratio of 0.8.
    Random { input: u64, output: u64 },
    /// Short questions behind the same long examples, as lm_eval sends for each task.
    FewShot { tasks: u64 },
}

#[derive(Debug, Clone)]
pub struct Turn {
    pub session: u64,
    /// Each names all the text up to its end.
    pub blocks: Rc<[u64]>,
    /// The leading blocks that other sessions have too.
    pub opening: usize,
    pub tokens: u64,
    /// Those that an earlier prompt had.
    pub reusable: u64,
    pub output: u64,
    /// Seconds before it is sent.
    pub pause: f64,
}

fn chain(before: u64, text: u64) -> u64 {
    xxh3_64_with_seed(&text.to_le_bytes(), before)
}

fn extend(blocks: &mut Vec<u64>, text: u64, tokens: u64) {
    while (blocks.len() as u64) < tokens / BLOCK {
        blocks.push(chain(blocks.last().copied().unwrap_or(0), text));
    }
}

/// With this median and this 90th percentile.
fn log_normal(rng: &mut fastrand::Rng, median: f64, p90: f64) -> f64 {
    const P90_OF_A_NORMAL: f64 = 1.2816;
    let normal = (0..12).map(|_| rng.f64()).sum::<f64>() - 6.0;
    median * (p90 / median).powf(normal / P90_OF_A_NORMAL)
}

/// One turn, in tokens and seconds.
struct Draw {
    /// Of the last prompt, which this one leaves out.
    dropped: u64,
    added: f64,
    output: f64,
    pause: f64,
}

impl Workload {
    /// Which opening a session has, its tokens, and the session's turns.
    fn outline(self, rng: &mut fastrand::Rng) -> (u64, u64, usize) {
        match self {
            Self::Agents => (0, 10_240, log_normal(rng, 45.0, 120.0) as usize),
            Self::Chat => (rng.u64(..4), 1024, log_normal(rng, 3.0, 9.0) as usize),
            Self::Random { .. } => (0, 0, 1),
            Self::FewShot { tasks } => (rng.u64(..tasks), 6144, 1),
        }
    }

    fn draw(self, last: Option<&Turn>, rng: &mut fastrand::Rng) -> Draw {
        let (dropped, added, output, pause) = match (self, last) {
            (Self::Agents, None) => (0, log_normal(rng, 11_000.0, 110_000.0), 213.0, 0.0),
            (Self::Agents, Some(last)) => {
                // Now and then an agent rewrites most of its context.
                let dropped = if rng.f64() < 0.016 { rng.u64(..last.tokens) } else { 0 };
                let added = dropped as f64 / 2.0 + log_normal(rng, 823.0, 4765.0);
                (dropped, added, log_normal(rng, 213.0, 887.0), log_normal(rng, 9.0, 60.0))
            }
            (Self::Chat, None) => {
                (0, log_normal(rng, 5000.0, 25_000.0), log_normal(rng, 250.0, 700.0), 5.0)
            }
            (Self::Chat, Some(last)) => {
                let added = last.output as f64 + log_normal(rng, 150.0, 1500.0);
                (0, added, log_normal(rng, 250.0, 700.0), log_normal(rng, 8.0, 30.0))
            }
            (Self::Random { input, output }, _) => {
                let mut ranged = |tokens| tokens as f64 * (0.8 + 0.2 * rng.f64());
                (0, ranged(input), ranged(output), 0.0)
            }
            (Self::FewShot { .. }, _) => {
                (0, log_normal(rng, 300.0, 600.0), log_normal(rng, 200.0, 400.0), 0.0)
            }
        };
        Draw { dropped, added, output, pause }
    }

    /// The last turn is first.
    pub fn session(self, session: u64) -> Vec<Turn> {
        let mut rng = fastrand::Rng::with_seed(chain(0, session));
        let (which, opening_tokens, length) = self.outline(&mut rng);
        let mut blocks = Vec::new();
        extend(&mut blocks, which, opening_tokens);
        let opening = blocks.len();
        let mut turns: Vec<Turn> = Vec::new();
        while turns.len() < length.max(1) {
            let Draw { dropped, added, output, pause } = self.draw(turns.last(), &mut rng);
            let kept = turns.last().map_or(0, |last| last.tokens - dropped).max(opening_tokens);
            if kept == LONGEST_PROMPT {
                break;
            }
            let tokens = (kept + 1 + added as u64).min(LONGEST_PROMPT);
            blocks.truncate((kept / BLOCK) as usize);
            let reusable = blocks.len() as u64 * BLOCK;
            extend(&mut blocks, rng.u64(..), tokens);
            let (output, pause) = ((output as u64).clamp(2, 8192), pause.min(LONGEST_PAUSE));
            let blocks = blocks.as_slice().into();
            turns.push(Turn { session, blocks, opening, tokens, reusable, output, pause });
        }
        turns.reverse();
        turns
    }
}

impl Turn {
    /// The `whole` of an earlier turn of `length` bytes, unless this one has dropped some of it.
    pub fn hash_of_first(&self, length: u64) -> u64 {
        if self.reusable + BLOCK > length / 4 { chain(self.session, length / 4) } else { 0 }
    }

    /// What the proxy would make of its text, if an engine makes `token_scale` tokens of four bytes.
    pub fn prompt(&self, token_scale: f64) -> Prompt {
        let length = 4 * self.tokens;
        let whole = chain(self.session, self.tokens);
        let ends = (1..).map(bytes_in).take_while(|end| *end <= length);
        let hash = |end: u64| {
            chain(self.blocks.get(((end - 1) / BLOCK_BYTES) as usize).map_or(whole, |x| *x), end)
        };
        let tokens = ((self.tokens as f64 / token_scale) as u64).max(1);
        let blocks = ends.map(hash).collect::<Vec<_>>().into();
        Prompt { blocks, whole, length, basis: Basis::Text, nominal_tokens: tokens, tokens }
    }
}
