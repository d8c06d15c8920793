//! Turns what happens to this replica's requests into hints for the others.

use std::mem::discriminant;
use std::time::{Duration, Instant};

use super::{DecodeUse, Hint, PairName, Placed, RankName, Siblings, Step};
use crate::cache::History;
use crate::fleet::EngineName;
use crate::moriio::Role;
use crate::openai::Basis;
use crate::schedule::fleet_view::Chosen;
use crate::schedule::{Demand, Finding, Progress, RankRef, Scheduler, Ticket, Verdict};

/// The link takes them within a millisecond, unless its thread is starved.
const MOST_NEWS: usize = 1 << 16;

/// All that has been said of a request in flight, to be said again to a replica that catches up.
#[derive(Debug)]
pub struct Told {
    pub placed: Placed,
    since: Instant,
    /// At most one of each kind.
    steps: Vec<Step>,
}

fn narrow(count: u64) -> u32 {
    count.try_into().unwrap_or(u32::MAX)
}

/// Only at its start does an append say how long its decode will be busy.
fn in_hindsight(placed: &Placed) -> Box<Placed> {
    let decode = placed.decode.map(|decode| DecodeUse { append: None, ..decode });
    Box::new(Placed { decode, ..placed.clone() })
}

impl Told {
    fn step_for(&self, progress: Progress, now: Instant) -> Option<Step> {
        Some(match progress {
            Progress::Prefilled(usage) => Step::Prefilled {
                tokens: usage.tokens.map(narrow),
                cached: usage.cached.map(narrow),
                took: now.saturating_duration_since(self.since),
            },
            Progress::Rejected => Step::Rejected,
            Progress::DecodeSentEarly => Step::SentEarly,
            Progress::HandedOff { .. } => Step::HandedOff,
            Progress::FirstOutput => Step::FirstOutput,
            Progress::Unread => Step::Unread,
            Progress::Ended(role) | Progress::Completed(role) => match role {
                Role::Prefill => Step::PrefillEnded,
                Role::Decode => Step::DecodeEnded,
            },
            _ => return None,
        })
    }
}

impl Siblings {
    pub(in crate::schedule) fn tell(&mut self, hint: Hint) {
        if self.news.len() < MOST_NEWS {
            self.news.push(hint);
        } else {
            self.has_dropped_news = true;
        }
    }

    fn tell_spoiled(&mut self, rank: RankName, now: Instant) {
        self.record_spoiled(rank, self.own, now);
        self.tell(Hint::Spoiled(rank));
    }

    pub(in crate::schedule) fn tell_finding(
        &mut self,
        [prefill, decode]: [&RankRef; 2],
        verdict: Verdict,
        now: Instant,
    ) {
        let pair = PairName {
            prefill: EngineName::of(&prefill.instance),
            decode: EngineName::of(&decode.instance),
            ranks: Some((prefill.rank, decode.rank)),
        };
        let Verdict { finding, tokens, fills_context, .. } = verdict;
        match finding {
            Finding::Sound => {
                self.tell(Hint::Passed { pair, tokens, fills_context, age: Duration::ZERO })
            }
            Finding::WrongText => self.tell_spoiled(RankName::of(decode), now),
            _ => {}
        }
    }
}

impl Scheduler {
    pub(in crate::schedule) fn tell_placed(
        &mut self,
        ticket: Ticket,
        demand: &Demand,
        history: History,
        hot: usize,
        chosen: Chosen,
        now: Instant,
    ) -> Option<()> {
        let siblings = self.siblings.as_mut()?;
        let prompt = &demand.prompt;
        siblings.returns.record(prompt, &history);
        let prefill = chosen.prefill.and_then(|key| self.prefills.get(key));
        let decode = chosen.decode.and_then(|key| self.decodes.get(key));
        let placed = Placed {
            id: (siblings.own, ticket.0),
            blocks: prompt.blocks.clone(),
            whole: prompt.whole,
            length: narrow(prompt.length),
            is_exact: prompt.basis == Basis::Exact,
            nominal_tokens: narrow(prompt.nominal_tokens),
            tokens: narrow(prompt.tokens),
            priority: demand.standing.priority,
            is_check: demand.is_check(),
            prefill: prefill.map(|rank| RankName::of(&rank.at)),
            decode: decode.map(|rank| DecodeUse {
                rank: RankName::of(&rank.at),
                output_tokens: narrow(demand.output_tokens),
                hot: hot.try_into().unwrap_or(u16::MAX),
                lineage: history.lineage(),
                conversation: demand.conversation,
                append: chosen.append.map(|append| append.cost()),
            }),
        };
        siblings.tell(Hint::Placed(Box::new(placed.clone())));
        siblings.told.insert(ticket, Told { placed, since: now, steps: Vec::new() });
        Some(())
    }

    /// It follows the ledger's taking the same step.
    pub(in crate::schedule) fn tell_progress(
        &mut self,
        ticket: Ticket,
        progress: Progress,
        now: Instant,
    ) -> Option<()> {
        let siblings = self.siblings.as_mut()?;
        let told = siblings.told.get_mut(&ticket)?;
        if progress == Progress::CacheSpoiled {
            let rank = told.placed.decode?.rank;
            siblings.tell_spoiled(rank, now);
            return Some(());
        }
        let is_new = |step: &Step| told.steps.iter().all(|x| discriminant(x) != discriminant(step));
        let step = told.step_for(progress, now).filter(is_new);
        let is_over = !self.ledger.holds(ticket);
        // `Over` says all that the end of its last leg would.
        let is_implied = |x: &Step| is_over && matches!(x, Step::PrefillEnded | Step::DecodeEnded);
        if let Some(step) = step.filter(|step| !is_implied(step)) {
            told.steps.push(step);
            siblings.tell(Hint::Step(ticket.0, step));
        }
        if is_over {
            siblings.tell(Hint::Step(ticket.0, Step::Over));
            let told = siblings.told.remove(&ticket)?;
            if told.steps.contains(&Step::FirstOutput) {
                siblings.journal.record(told.placed);
            }
        }
        Some(())
    }

    /// For `Event::Tick`.
    pub(in crate::schedule) fn tell_of_pairs(&mut self, now: Instant) {
        if let Some(siblings) = &mut self.siblings {
            self.pairs.take_news(now).into_iter().for_each(|hint| siblings.tell(hint));
        }
    }

    pub fn has_news(&self) -> bool {
        self.siblings.as_ref().is_some_and(|siblings| !siblings.news.is_empty())
    }

    /// The hints since the last call. `None` if some were dropped, so that all must catch up.
    pub fn take_news(&mut self) -> Option<Vec<Hint>> {
        let siblings = self.siblings.as_mut()?;
        let news = std::mem::take(&mut siblings.news);
        (!std::mem::take(&mut siblings.has_dropped_news)).then_some(news)
    }

    /// What brings a replica up to date, in place of all the news that has been taken so far.
    pub fn recap(&self, now: Instant) -> Vec<Hint> {
        let Some(siblings) = &self.siblings else { return Vec::new() };
        let mut hints = self.pairs.recap(now);
        hints.extend(siblings.spoiled.found_by(siblings.own).map(Hint::Spoiled));
        // Load goes before the past, as the hearer has just dropped what it knew of it.
        for (ticket, told) in &siblings.told {
            hints.push(Hint::Placed(in_hindsight(&told.placed)));
            hints.extend(told.steps.iter().map(|step| Hint::Step(ticket.0, *step)));
        }
        hints.extend(siblings.journal.all().map(|placed| Hint::Past(in_hindsight(placed))));
        hints
    }
}
