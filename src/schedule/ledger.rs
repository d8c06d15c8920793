//! What each placed request holds, so that it is given back exactly once.

use std::time::Instant;

use super::decode_load::{Pending, Stage};
use super::{Progress, RankRef, Scheduler, Ticket};
use crate::moriio::Role;

#[derive(Debug)]
pub struct Holding {
    /// Its place in the order of placements.
    pub number: u64,
    pub single: bool,
    pub prefill: Option<RankRef>,
    pub decode: Option<RankRef>,
    pub tokens: u64,
    pub stage: Stage,
}

impl Scheduler {
    pub(super) fn progress(&mut self, ticket: Ticket, progress: Progress, now: Instant) {
        let held_back = self.waiting() > 0;
        let Some(held) = self.holdings.get_mut(&ticket) else { return };
        if let Some(rank) = &held.prefill {
            let load = self.prefills.load_of(rank);
            match progress {
                Progress::Prefilled { cached_share } => {
                    if let Some(load) = load {
                        cached_share.inspect(|share| load.record_hit(held.number, *share));
                        load.finish(held.number, !held.single, held_back, now);
                    }
                    self.prefills.record_success(rank);
                    held.prefill = None;
                }
                Progress::FirstOutput | Progress::Unread if held.single => {
                    load.into_iter().for_each(|load| load.discount(held.number));
                    self.prefills.record_success(rank);
                }
                Progress::Ended(Role::Prefill) | Progress::Cancelled => {
                    load.into_iter()
                        .for_each(|load| load.finish(held.number, false, held_back, now));
                    held.prefill = None;
                }
                _ => {}
            }
        }
        let ends = matches!(progress, Progress::Ended(Role::Decode) | Progress::Cancelled);
        if let Some(rank) = &held.decode
            && let Some(load) = self.decodes.load_of(rank)
        {
            match (progress, held.stage) {
                _ if ends => load.finish(held.tokens, held.stage),
                (_, Stage::Unread) => {}
                (Progress::Unread, stage) => {
                    held.stage = load.set_unread(std::mem::take(&mut held.tokens), stage)
                }
                (_, Stage::Running) => {}
                (Progress::DecodeSentEarly, Stage::Counted) => held.stage = load.sent_early(),
                (Progress::HandedOff { streamed }, stage) => {
                    held.stage = load.hand_off(stage, Pending { since: now, streamed })
                }
                (Progress::FirstOutput, stage) => {
                    held.stage = load.started(stage);
                    self.decodes.record_success(rank);
                }
                _ => {}
            }
        }
        held.decode.take_if(|_| ends);
        if held.prefill.is_none() && held.decode.is_none() {
            self.holdings.remove(&ticket);
        }
    }
}
