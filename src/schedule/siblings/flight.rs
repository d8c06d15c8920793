//! What a sibling's request holds of this replica's ranks.

use std::time::{Duration, Instant};

use super::{DecodeUse, Placed, Siblings, Step};
use crate::moriio::Role::{Decode, Prefill};
use crate::openai::PromptUsage;
use crate::schedule::decode_share::HeardDecode;
use crate::schedule::prefill_share::{PrefillShare, PrefillUse};
use crate::schedule::{Progress, Scheduler};

/// A reply's time counts towards a rank's speed only if the link moved it by less than one of this
/// many parts. Hints that were held up come together, and would make the rank look very fast.
const PARTS_OF_A_REPLY: u32 = 4;

#[derive(Debug)]
pub struct Flight {
    pub placed: Placed,
    /// Its part of the bound on what siblings can make this replica hold.
    pub blocks: usize,
    pub has_output: bool,
    prefill: Option<PrefillShare>,
    decode: Option<HeardDecode>,
}

fn was_heard_on_time(told: Duration, seen: Duration) -> bool {
    told.abs_diff(seen) < told / PARTS_OF_A_REPLY
}

impl Step {
    fn progress(self) -> Progress {
        match self {
            Self::Prefilled { tokens, cached, .. } => Progress::Prefilled(PromptUsage {
                tokens: tokens.map(Into::into),
                cached: cached.map(Into::into),
            }),
            Self::Rejected => Progress::Rejected,
            Self::SentEarly => Progress::DecodeSentEarly,
            Self::HandedOff => Progress::HandedOff { streamed: false },
            Self::FirstOutput => Progress::FirstOutput,
            Self::Unread => Progress::Unread,
            Self::PrefillEnded => Progress::Ended(Prefill),
            Self::DecodeEnded => Progress::Ended(Decode),
            Self::Over => Progress::Cancelled,
        }
    }
}

impl Siblings {
    pub(in crate::schedule) fn prefill_shares(&self) -> impl Iterator<Item = &PrefillShare> {
        let flights = self.heard.values().flat_map(|sibling| sibling.flights.values());
        flights.filter_map(|flight| flight.prefill.as_ref())
    }
}

impl Scheduler {
    /// Counts a request on those of its ranks that this replica knows.
    pub(super) fn start_flight(&mut self, placed: Placed, now: Instant) -> Flight {
        self.placements += 1;
        Flight {
            blocks: placed.blocks.len(),
            has_output: false,
            prefill: self.start_heard_prefill(&placed, now),
            decode: placed.decode.and_then(|usage| self.start_heard_decode(&placed, usage, now)),
            placed,
        }
    }

    fn start_heard_prefill(&mut self, placed: &Placed, now: Instant) -> Option<PrefillShare> {
        let rank = self.prefills.find(&self.siblings.as_mut()?.rank(placed.prefill?)?)?;
        let key = rank.key;
        let before = rank.totals();
        let home = self.homes.find(&placed.blocks, 0);
        let is_leg = placed.decode.is_some();
        let prompt = placed.prompt();
        let (mut share, _) =
            self.open_prefill_share(key, is_leg, &prompt, placed.priority, home, now)?;
        self.prefills.update(key, |rank| rank.ascribe_to_siblings(before));
        // The link would add its own delays to the rank's costs.
        share.timed = None;
        Some(share)
    }

    fn start_heard_decode(
        &mut self,
        placed: &Placed,
        usage: DecodeUse,
        now: Instant,
    ) -> Option<HeardDecode> {
        let key = self.decodes.find(&self.siblings.as_mut()?.rank(usage.rank)?)?.key;
        let prompt = placed.prompt();
        let history = self.conversations.find(&prompt, None, usage.conversation);
        let history = history.with_lineage(usage.lineage);
        self.decodes.update_for_sibling(key, |rank| {
            rank.last_used = self.placements;
            HeardDecode::start(rank, prompt, history, usage, placed.prefill.is_none(), now)
        })
    }

    pub(super) fn advance_flight(&mut self, flight: &mut Flight, step: Step, now: Instant) {
        let progress = step.progress();
        flight.has_output |= step == Step::FirstOutput;
        if let Some(share) = &mut flight.prefill {
            let held_back = self.queues.len() > 0;
            self.prefills.update_for_sibling(share.rank, |rank| {
                if let Step::Prefilled { took, .. } = step
                    && !was_heard_on_time(took, now.saturating_duration_since(share.placed))
                {
                    rank.load.distrust_timing(share.number);
                }
                // This replica's legs may have been waiting behind it.
                if matches!(step, Step::Prefilled { .. })
                    || (step == Step::FirstOutput && flight.placed.decode.is_none())
                {
                    rank.pulse.record_progress(now);
                }
                share.apply_to_load(progress, rank, &mut self.homes, held_back, now);
            });
        }
        if let Some(share) = &mut flight.decode {
            let conversations =
                self.options.follows_conversations().then_some(&mut self.conversations);
            self.decodes.update_for_sibling(share.rank(), |rank| {
                share.apply(progress, rank, conversations, now)
            });
        }
        if matches!(step, Step::Prefilled { .. } | Step::PrefillEnded | Step::Over)
            && let Some(share) = flight.prefill.take()
        {
            self.ledger.forget_priority(share.priority);
        }
        if matches!(step, Step::DecodeEnded | Step::Over) {
            flight.decode = None;
        }
    }

    /// As the ledger does for this replica's own single requests.
    pub(super) fn discount_if_overdue(&mut self, flight: &Flight, now: Instant) {
        if let Some(share) = &flight.prefill
            && matches!(share.usage, PrefillUse::Single { computed_by } if computed_by <= now)
        {
            self.prefills.update_for_sibling(share.rank, |rank| rank.load.discount(share.number));
        }
    }
}
