//! Takes in each sibling's hints in their order, and drops its load when it falls silent.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use serde::{Deserialize, Serialize};

use super::flight::Flight;
use super::{Hint, PairName, Placed, ReplicaId, Step};
use crate::schedule::Scheduler;
use crate::schedule::pairs::PairId;

/// How long a sibling's load counts after its last word.
pub const TIME_TO_LIVE: Duration = Duration::from_secs(5);
const MOST_SIBLINGS: usize = 32;
/// For each sibling. Its further requests are not counted.
const MOST_FLIGHTS: usize = 1 << 15;
/// The same, in the blocks of their prompts. It is 16 MiB, or about 500 million tokens.
const MOST_BLOCKS: usize = 1 << 21;

/// Where a batch of hints stands among those that one replica sends to another.
#[derive(Debug, Clone, Copy, Serialize, Deserialize)]
pub struct Position {
    pub from: ReplicaId,
    /// One more than that of the batch before it, unless something was left out.
    pub number: u64,
    /// It starts a recap, which takes the place of all before it.
    pub starts_recap: bool,
}

#[derive(Debug)]
pub struct Sibling {
    last_number: u64,
    last_heard: Instant,
    /// It told of an engine that this replica has only since come to know.
    pub has_missed_hints: bool,
    /// By its tickets.
    pub flights: BTreeMap<u64, Flight>,
    blocks: usize,
}

impl Scheduler {
    /// Takes in a batch of valid hints. False if this replica needs a recap from their teller.
    pub fn hear(&mut self, position: Position, hints: Vec<Hint>, now: Instant) -> bool {
        let Some(mut sibling) = self.take_teller(position, now) else { return false };
        sibling.last_number = position.number;
        sibling.last_heard = now;
        let is_up_to_date = !sibling.has_missed_hints;
        if let Some(siblings) = &mut self.siblings {
            siblings.heard.insert(position.from, sibling);
        }
        for hint in hints {
            self.take_hint(position.from, hint, now);
        }
        is_up_to_date
    }

    /// `None` if the batch does not follow on from what is known.
    fn take_teller(&mut self, position: Position, now: Instant) -> Option<Sibling> {
        let heard = &mut self.siblings.as_mut()?.heard;
        if !position.starts_recap {
            let follows = heard.get(&position.from)?.last_number.wrapping_add(1) == position.number;
            return follows.then(|| heard.remove(&position.from))?;
        }
        match heard.remove(&position.from) {
            Some(earlier) => self.drop_load(earlier, now),
            None if heard.len() >= MOST_SIBLINGS => return None,
            None => {}
        }
        Some(Sibling {
            last_number: position.number,
            last_heard: now,
            has_missed_hints: false,
            flights: BTreeMap::new(),
            blocks: 0,
        })
    }

    fn drop_load(&mut self, sibling: Sibling, now: Instant) {
        for mut flight in sibling.flights.into_values() {
            self.advance_flight(&mut flight, Step::Over, now);
        }
    }

    /// For `Event::Tick`.
    pub(in crate::schedule) fn age_siblings(&mut self, now: Instant) -> Option<()> {
        let siblings = self.siblings.as_mut()?;
        siblings.spoiled.age(siblings.is_cut_off, now);
        let mut heard = std::mem::take(&mut siblings.heard);
        for (_, silent) in heard.extract_if(.., |_, x| now > x.last_heard + TIME_TO_LIVE) {
            self.drop_load(silent, now);
        }
        for flight in heard.values().flat_map(|sibling| sibling.flights.values()) {
            self.discount_if_overdue(flight, now);
        }
        self.siblings.as_mut()?.heard = heard;
        Some(())
    }

    fn sibling(&mut self, id: ReplicaId) -> Option<&mut Sibling> {
        self.siblings.as_mut()?.heard.get_mut(&id)
    }

    fn pair(&mut self, name: PairName) -> Option<PairId> {
        let siblings = self.siblings.as_mut()?;
        let [prefill, decode] = [name.prefill, name.decode].map(|name| siblings.engine(name));
        PairId::checked(&*prefill?, &*decode?, name.ranks)
    }

    fn take_hint(&mut self, from: ReplicaId, hint: Hint, now: Instant) -> Option<()> {
        match hint {
            Hint::Placed(placed) => self.hear_placed(from, *placed, now)?,
            Hint::Step(ticket, step) => self.hear_step(from, ticket, step, now)?,
            Hint::Past(placed) => self.hear_past(from, *placed, now)?,
            Hint::Spoiled(name) => {
                let siblings = self.siblings.as_mut()?;
                let rank = siblings.rank(name)?;
                siblings.record_spoiled(name, from, now);
                self.decodes.update_at(&rank, |rank| rank.load.cache.clear());
            }
            Hint::PrefixesReset => self.forget_prefixes(),
            Hint::Met(pair) => self.pair(pair).and_then(|id| self.pairs.hear_met(id))?,
            Hint::Broken { pair, cause, tokens, age, may_check } => {
                let id = self.pair(pair)?;
                self.pairs.hear_broken(id, (cause, tokens), age, may_check, now)?;
            }
            Hint::Withdrawn(pair) => self.pair(pair).map(|id| self.pairs.hear_withdrawn(id))?,
            Hint::Passed { pair, tokens, fills_context, age } => {
                let id = self.pair(pair)?;
                self.pairs.hear_passed(id, (tokens, fills_context), age, now)?;
            }
        }
        Some(())
    }

    fn hear_placed(&mut self, from: ReplicaId, placed: Placed, now: Instant) -> Option<()> {
        let (_, ticket) = placed.id;
        let sibling = self.sibling(from)?;
        let has_room = sibling.flights.len() < MOST_FLIGHTS
            && sibling.blocks + placed.blocks.len() <= MOST_BLOCKS;
        if !has_room || sibling.flights.contains_key(&ticket) {
            return None;
        }
        sibling.blocks += placed.blocks.len();
        let siblings = self.siblings.as_mut()?;
        siblings.overtaken = match self.queues.len() {
            0 => 0,
            _ => siblings.overtaken + usize::from(placed.prefill.is_some()),
        };
        if !placed.is_check {
            let ranks = [placed.prefill, placed.decode.map(|decode| decode.rank)];
            let [prefill, decode] = ranks.map(|name| siblings.rank(name?));
            self.pairs.record_use([prefill.as_ref(), decode.as_ref()], placed.tokens.into(), now);
        }
        let flight = self.start_flight(placed, now);
        self.sibling(from)?.flights.insert(ticket, flight);
        Some(())
    }

    fn hear_step(&mut self, from: ReplicaId, ticket: u64, step: Step, now: Instant) -> Option<()> {
        let mut flight = self.sibling(from)?.flights.remove(&ticket)?;
        self.advance_flight(&mut flight, step, now);
        if let (Step::HandedOff, Some(prefill), Some(decode)) =
            (step, flight.placed.prefill, flight.placed.decode)
        {
            let pair =
                PairName { prefill: prefill.engine, decode: decode.rank.engine, ranks: None };
            self.take_hint(from, Hint::Met(pair), now);
        }
        let sibling = self.sibling(from)?;
        if step != Step::Over {
            sibling.flights.insert(ticket, flight);
            return Some(());
        }
        sibling.blocks -= flight.blocks;
        if flight.has_output {
            self.siblings.as_mut()?.journal.record(flight.placed);
        }
        Some(())
    }

    /// Every sibling tells of every replica's past, so most of it is known already.
    fn hear_past(&mut self, from: ReplicaId, placed: Placed, now: Instant) -> Option<()> {
        let siblings = self.siblings.as_mut()?;
        let (origin, _) = placed.id;
        let unknown = placed.ranks().filter(|rank| siblings.engine(rank.engine).is_none()).count();
        let is_known = origin == siblings.own || siblings.journal.has(&placed);
        if unknown > 0 || is_known || siblings.spoiled.may_hold(&placed, from) {
            return None;
        }
        let mut flight = self.start_flight(placed, now);
        self.advance_flight(&mut flight, Step::FirstOutput, now);
        self.advance_flight(&mut flight, Step::Over, now);
        self.siblings.as_mut()?.journal.record(flight.placed);
        Some(())
    }
}
