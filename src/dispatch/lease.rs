//! A request's share of the load counters, given back exactly once, when it is dropped.

use std::sync::Arc;

use super::Placer;
use crate::schedule::{Pick, Placement, PrefillEnd};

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
            decode: DecodeLease { placer: placer.clone(), pick: decode, tokens, handoff: None },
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
    pub fn computed(mut self) {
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
    handoff: Option<u64>,
}

impl DecodeLease {
    pub fn hand_off(&mut self, streamed: bool, now: std::time::Instant) {
        self.handoff = self
            .placer
            .inspect(|x| x.decode_load(&self.pick).map(|load| load.hand_off(streamed, now)));
    }

    /// Whether the engine may not have scheduled the leg yet.
    pub fn is_pending(&self) -> bool {
        let pending = |handoff| {
            self.placer.inspect(|x| x.decode_load(&self.pick).map(|load| load.is_pending(handoff)))
        };
        self.handoff.and_then(pending).unwrap_or(true)
    }

    pub fn started(&mut self) {
        self.placer.update(|scheduler, _| {
            scheduler.record_success(&self.pick);
            self.handoff
                .take()
                .zip(scheduler.decode_load(&self.pick))
                .map(|(handoff, load)| load.started(handoff))
        });
    }
}

impl Drop for DecodeLease {
    fn drop(&mut self) {
        self.placer.update(|x, _| {
            x.decode_load(&self.pick).map(|load| load.finish(self.tokens, self.handoff))
        });
    }
}
