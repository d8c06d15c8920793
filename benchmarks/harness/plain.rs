//! The rules that any proxy could follow. They send every request to a pair, at once.

use xxhash_rust::xxh3::xxh3_64_with_seed;

use super::workload::Turn;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum PlainRule {
    RoundRobin,
    SessionHash,
    LeastLoaded,
}

/// The ranks of one role.
pub struct PlainRouter {
    rule: PlainRule,
    /// The prompt tokens in flight on each.
    tokens: Vec<u64>,
    sent: usize,
    salt: u64,
}

impl PlainRouter {
    pub fn new(rule: PlainRule, ranks: u32, salt: u64) -> Self {
        Self { rule, tokens: vec![0; ranks as usize], sent: 0, salt }
    }

    pub fn choose(&mut self, turn: &Turn) -> u32 {
        let ranks = self.tokens.len();
        self.sent += 1;
        let rank = match self.rule {
            PlainRule::RoundRobin => self.sent % ranks,
            PlainRule::SessionHash => {
                xxh3_64_with_seed(&turn.session.to_le_bytes(), self.salt) as usize % ranks
            }
            PlainRule::LeastLoaded => {
                let in_turn = (0..ranks).map(|step| (self.sent + step) % ranks);
                in_turn.min_by_key(|rank| self.tokens[*rank]).expect("there are ranks")
            }
        };
        self.tokens[rank] += turn.tokens;
        rank as u32
    }

    pub fn release(&mut self, rank: u32, turn: &Turn) {
        self.tokens[rank as usize] -= turn.tokens;
    }
}
