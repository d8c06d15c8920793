//! A request's share of the load counters, given back exactly once, when it is dropped.

use std::sync::Arc;

use super::Placer;
use crate::moriio::Role;
use crate::openai::PrefillUsage;
use crate::schedule::{Assignment, Evidence, Placement, Progress, RankRef, Ticket};

pub struct Lease {
    pub prefill: PrefillLease,
    pub decode: DecodeLease,
    pub expected_hit_tokens: u64,
}

impl Lease {
    pub fn new(placer: &Arc<Placer>, placement: Placement) -> Self {
        let Placement { ticket, assignment, expected_hit_tokens } = placement;
        let (prefill, decode) = match assignment {
            Assignment::Pair { prefill, decode } => (prefill, decode),
            Assignment::Single { rank } => (rank.clone(), rank),
        };
        Self {
            prefill: PrefillLease { placer: placer.clone(), pick: prefill, ticket },
            decode: DecodeLease { placer: placer.clone(), pick: decode, ticket },
            expected_hit_tokens,
        }
    }
}

pub struct PrefillLease {
    placer: Arc<Placer>,
    pub pick: RankRef,
    ticket: Ticket,
}

impl PrefillLease {
    pub fn computed(self, usage: PrefillUsage) {
        let counts = usage.cached.zip(usage.prompt_tokens);
        let cached_share = counts.map(|(cached, prompt)| cached as f64 / prompt.max(1) as f64);
        self.placer.report(self.ticket, Progress::Prefilled { cached_share });
    }

    pub fn rejected(self) {
        self.placer.report(self.ticket, Progress::Rejected);
    }

    /// For a request that goes on to generate here, and so says nothing of prefill's backlog.
    pub fn discount(&self) {
        self.placer.report(self.ticket, Progress::Ended(Role::Prefill));
    }
}

impl Drop for PrefillLease {
    fn drop(&mut self) {
        self.placer.report(self.ticket, Progress::Ended(Role::Prefill));
    }
}

pub struct DecodeLease {
    placer: Arc<Placer>,
    pub pick: RankRef,
    ticket: Ticket,
}

impl DecodeLease {
    pub fn sent_early(&mut self) {
        self.placer.report(self.ticket, Progress::DecodeSentEarly);
    }

    pub fn hand_off(&mut self, streamed: bool) {
        self.placer.report(self.ticket, Progress::HandedOff { streamed });
    }

    pub fn evidence(&self) -> Evidence {
        self.placer.inspect(|scheduler| scheduler.evidence(self.ticket))
    }

    pub fn started(&mut self) {
        self.placer.report(self.ticket, Progress::FirstOutput);
    }
}

impl Drop for DecodeLease {
    fn drop(&mut self) {
        self.placer.report(self.ticket, Progress::Ended(Role::Decode));
    }
}
