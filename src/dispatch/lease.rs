//! A request's share of the load counters, given back exactly once, when it is dropped.

use std::sync::Arc;

use super::Placer;
use crate::openai::PrefillUsage;
use crate::schedule::{DecodeLoad, Evidence, Pending, Pick, Placement, PrefillEnd, Stage};

pub struct Lease {
    pub prefill: PrefillLease,
    pub decode: DecodeLease,
    pub expected_hit_tokens: u64,
}

impl Lease {
    pub fn new(placer: &Arc<Placer>, placement: Placement) -> Self {
        let Placement { ticket, prefill, decode, decode_tokens: tokens, expected_hit_tokens } =
            placement;
        Self {
            prefill: PrefillLease {
                placer: placer.clone(),
                pick: prefill,
                ticket,
                end: PrefillEnd::Dropped,
            },
            decode: DecodeLease {
                placer: placer.clone(),
                pick: decode,
                tokens,
                stage: Stage::Counted,
            },
            expected_hit_tokens,
        }
    }
}

pub struct PrefillLease {
    placer: Arc<Placer>,
    pub pick: Pick,
    ticket: u64,
    end: PrefillEnd,
}

impl PrefillLease {
    pub fn computed(mut self, usage: PrefillUsage) {
        if let Some((cached, prompt)) = usage.cached.zip(usage.prompt_tokens) {
            let share = cached as f64 / prompt.max(1) as f64;
            self.placer.inspect(|scheduler| {
                scheduler.prefill_load(&self.pick).map(|load| load.record_hit(self.ticket, share))
            });
        }
        self.end = PrefillEnd::Computed;
    }

    /// For a request that goes on to generate here, and so says nothing of prefill's backlog.
    pub fn discount(&self) {
        self.placer
            .update(|x, _| x.prefill_load(&self.pick).map(|load| load.discount(self.ticket)));
    }
}

impl Drop for PrefillLease {
    fn drop(&mut self) {
        self.placer
            .update(|scheduler, now| scheduler.end_prefill(&self.pick, self.ticket, self.end, now));
    }
}

pub struct DecodeLease {
    placer: Arc<Placer>,
    pub pick: Pick,
    tokens: u64,
    stage: Stage,
}

impl DecodeLease {
    fn enter(&mut self, next: impl FnOnce(&mut DecodeLoad, Stage) -> Stage) {
        let (pick, stage) = (&self.pick, self.stage);
        let moved = self.placer.inspect(|x| x.decode_load(pick).map(|load| next(load, stage)));
        self.stage = moved.unwrap_or(stage);
    }

    pub fn sent_early(&mut self) {
        self.enter(|load, _| load.sent_early());
    }

    pub fn hand_off(&mut self, pending: Pending) {
        self.enter(|load, stage| load.hand_off(stage, pending));
    }

    pub fn evidence(&self) -> Evidence {
        self.placer.inspect(|scheduler| scheduler.evidence(&self.pick, self.stage))
    }

    pub fn started(&mut self) {
        self.enter(DecodeLoad::started);
        self.placer.inspect(|scheduler| scheduler.record_success(&self.pick));
    }
}

impl Drop for DecodeLease {
    fn drop(&mut self) {
        self.placer.update(|x, _| {
            x.decode_load(&self.pick).map(|load| load.finish(self.tokens, self.stage))
        });
    }
}
