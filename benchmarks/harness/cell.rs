//! The cells of the grid: each a fleet and a load.

use std::fmt;

use super::engine::EngineSpec;
use super::workload::Workload;
use crate::moriio::{Mode, Role};

#[derive(Debug, Clone)]
pub struct Cell {
    pub workload: Workload,
    pub mode: Mode,
    pub users: usize,
    /// Requests a minute that come at random, whatever the replies do, in place of users.
    pub arrivals: Option<f64>,
    /// Its first third is not counted.
    pub seconds: f64,
    /// The instances of each role, prefill first.
    pub fleet: [(u32, EngineSpec); 2],
    /// How many times its real KV cache an engine says that it has.
    pub overstated: u64,
    /// The engines' tokens to four bytes of text.
    pub token_scale: f64,
    /// Decodes find nothing of earlier turns, as with a hybrid model.
    pub decodes_miss: bool,
    pub replicas: usize,
    /// Replicas hear nothing of each other.
    pub is_cut: bool,
    /// More users, of another tenant with this priority. Their requests are not counted.
    pub batch: Option<(usize, i32)>,
    notes: String,
}

impl fmt::Display for Cell {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.workload {
            Workload::Agents => write!(f, "agents")?,
            Workload::Chat => write!(f, "chat")?,
            Workload::Random { input, output } => write!(f, "random {input}/{output}")?,
            Workload::FewShot { tasks } => write!(f, "few-shot of {tasks} tasks")?,
        }
        let Self { fleet: [(prefills, _), (decodes, _)], users, notes, .. } = self;
        write!(f, ", {prefills}P{decodes}D, {users} users{notes}, {}", self.mode.name())
    }
}

impl Cell {
    fn new(workload: Workload, prefills: u32, decodes: u32, users: usize) -> Self {
        let engine = |step_tokens| EngineSpec {
            ranks: 1,
            kv_tokens: 3_000_000,
            host_tokens: 0,
            step_tokens,
            max_sequences: 256,
            eager_step: 0.0,
        };
        let seconds = match workload {
            Workload::Agents => 900.0,
            Workload::Chat | Workload::Random { output: 1000.., .. } => 360.0,
            _ => 90.0,
        };
        Self {
            workload,
            mode: Mode::Read,
            users,
            seconds,
            fleet: [(prefills, engine(8192)), (decodes, engine(512))],
            arrivals: None,
            overstated: 1,
            token_scale: 1.0,
            decodes_miss: false,
            replicas: 1,
            is_cut: false,
            batch: None,
            notes: String::new(),
        }
    }

    fn with(mut self, note: &str, change: impl FnOnce(&mut Self)) -> Self {
        change(&mut self);
        self.notes += &format!(", {note}");
        self
    }

    fn with_kv(self, tokens: u64) -> Self {
        let note = format!("{}K of KV", tokens / 1000);
        self.with(&note, |x| x.fleet.iter_mut().for_each(|x| x.1.kv_tokens = tokens))
    }

    fn with_host_cache(self) -> Self {
        self.with("host cache", |x| x.fleet[0].1.host_tokens = 20_000_000)
    }

    fn with_dp(self, ranks: u32) -> Self {
        self.with(&format!("DP{ranks}"), |x| x.fleet.iter_mut().for_each(|x| x.1.ranks = ranks))
    }

    fn with_dp_on(self, role: Role, ranks: u32) -> Self {
        let note = format!("DP{ranks} on {}", role.name());
        self.with(&note, |x| x.fleet[usize::from(role == Role::Decode)].1.ranks = ranks)
    }

    fn with_replicas(self, replicas: usize) -> Self {
        self.with(&format!("{replicas} replicas"), |x| x.replicas = replicas)
    }
}

/// Each in READ and in WRITE.
pub fn cells() -> Vec<Cell> {
    let agents = |prefills, decodes, users| Cell::new(Workload::Agents, prefills, decodes, users);
    let chat = |prefills, decodes, users| Cell::new(Workload::Chat, prefills, decodes, users);
    let random = |input, output, users| Cell::new(Workload::Random { input, output }, 2, 2, users);
    let few_shot = |tasks, users| Cell::new(Workload::FewShot { tasks }, 3, 3, users);
    let cells = [
        agents(1, 1, 36),
        agents(2, 3, 100),
        agents(4, 4, 48),
        agents(4, 4, 144),
        agents(4, 4, 220),
        agents(8, 8, 288),
        agents(4, 4, 64).with_kv(1_000_000),
        agents(3, 3, 108).with_kv(1_500_000).with_host_cache(),
        agents(2, 2, 48).with_kv(1_000_000).with("KV overstated", |x| x.overstated = 2),
        agents(2, 2, 72).with_kv(1_500_000).with("dense text", |x| x.token_scale = 2.0),
        agents(2, 2, 48).with("decodes miss", |x| x.decodes_miss = true),
        agents(4, 4, 144).with_replicas(2),
        agents(4, 4, 144).with_replicas(2).with("link cut", |x| x.is_cut = true),
        agents(2, 2, 48).with_dp(2).with_kv(2_000_000),
        agents(2, 2, 96).with_dp(8).with_kv(1_000_000),
        agents(1, 1, 72).with_dp(8).with_kv(1_000_000),
        agents(1, 1, 64).with_dp(16).with_kv(1_000_000),
        agents(1, 1, 96).with_dp(32).with_kv(1_000_000),
        agents(2, 1, 56).with_dp_on(Role::Decode, 8),
        agents(1, 2, 72).with_dp_on(Role::Prefill, 8),
        chat(1, 1, 40),
        chat(3, 2, 60),
        chat(3, 2, 150),
        chat(3, 2, 260),
        chat(8, 8, 400).with_kv(500_000),
        chat(3, 2, 200).with_replicas(4),
        chat(2, 2, 30).with("an equal batch tenant", |x| x.batch = Some((200, 0))),
        chat(2, 2, 30).with("a lesser batch tenant", |x| x.batch = Some((200, 1))),
        chat(1, 1, 100).with_dp(8),
        chat(2, 1, 80).with_dp_on(Role::Decode, 16),
        random(1024, 1024, 256).with_dp(4),
        random(8192, 128, 8),
        random(8192, 128, 24),
        random(8192, 128, 24).with("large decode steps", |x| x.fleet[1].1.step_tokens = 8192),
        random(1024, 128, 64),
        random(1024, 2048, 200),
        random(1024, 2048, 500).with_kv(500_000),
        random(1024, 2048, 500).with("eager prefills", |x| x.fleet[0].1.eager_step = 0.1),
        random(1024, 2048, 500).with("8 prefill slots", |x| x.fleet[0].1.max_sequences = 8),
        random(1024, 1024, 160).with("64 sequences", |x| x.fleet[1].1.max_sequences = 64),
        few_shot(2, 96),
        few_shot(2, 300).with_kv(300_000),
        few_shot(12, 200).with_kv(300_000),
    ];
    let in_both = |cell: Cell| [Mode::Read, Mode::Write].map(|mode| Cell { mode, ..cell.clone() });
    cells.into_iter().flat_map(in_both).collect()
}
