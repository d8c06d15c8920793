//! The last hour of each model, in slices of a few seconds.

use std::collections::{BTreeMap, VecDeque};
use std::sync::Arc;
use std::time::Duration;

use super::capacity::PromptQueue;
use super::latencies::{LogBucket, Timing};
use super::tally::{PromptSums, StageSums, StageTimes, Tally};
use super::{ModelSample, RoleSize, Sample};
use crate::fleet::{EngineKey, Instance};
use crate::moriio::Role;
use crate::schedule::{Assignment, Placement, Targets};

pub const LONGEST_WINDOW: Duration = Duration::from_secs(3600);
const SLICE_SECONDS: f64 = 5.0;
/// Saturation is a mean over this time, and counts what it takes to empty the queue in as much.
const SATURATION_WINDOW: Duration = Duration::from_secs(60);
const MOST_MODELS: usize = 64;
/// Those of 32 prefills and 32 decodes, which takes 200 requests a second to reach.
const MOST_PAIRS_IN_A_SLICE: usize = 1024;

/// Small, since a large fleet has one for each pair in each slice.
#[derive(Debug, Clone, Copy, Default)]
pub struct HandoffSums {
    pub count: u32,
    pub seconds: f32,
}

impl HandoffSums {
    pub fn add(&mut self, other: Self) {
        self.count = self.count.saturating_add(other.count);
        self.seconds += other.seconds;
    }
}

/// A prefill and a decode.
pub type Pair = (EngineKey, EngineKey);

#[derive(Debug, Clone, Default)]
pub struct Slice {
    /// On the history's clock.
    began: f64,
    pub prefills: RoleSize,
    pub decodes: RoleSize,
    pub tally: Tally,
    pub handoffs: BTreeMap<Pair, HandoffSums>,
}

impl Slice {
    pub fn size(&self) -> (RoleSize, RoleSize) {
        (self.prefills, self.decodes)
    }
}

/// A clone shares its slices, so that a report is worked out with no lock held.
#[derive(Debug, Clone, Default)]
pub struct History {
    /// The seconds that have been sampled.
    clock: f64,
    /// Oldest first. None is empty.
    models: BTreeMap<String, VecDeque<Arc<Slice>>>,
    aliases: BTreeMap<String, String>,
    /// When a request last waited for lack of a working pair.
    lacked_pair: Option<f64>,
}

fn add_sample(slices: &mut VecDeque<Arc<Slice>>, sample: &ModelSample, began: f64, seconds: f64) {
    let ModelSample { prefills, decodes, prefill, decode } = *sample;
    let is_open =
        |x: &Arc<Slice>| began < x.began + SLICE_SECONDS && x.size() == (prefills, decodes);
    if !slices.back().is_some_and(is_open) {
        slices.push_back(Arc::new(Slice { began, prefills, decodes, ..Slice::default() }));
    }
    if let Some(Slice { tally, .. }) = slices.back_mut().map(Arc::make_mut) {
        tally.seconds += seconds;
        tally.prefill += prefill;
        tally.decode += decode;
    }
}

impl History {
    pub fn record_sample(&mut self, sample: &Sample) {
        for (model, load) in &sample.models {
            if self.models.len() < MOST_MODELS || self.models.contains_key(model) {
                let slices = self.models.entry(model.clone()).or_default();
                add_sample(slices, load, self.clock, sample.seconds);
            }
        }
        self.clock += sample.seconds;
        self.aliases.clone_from(&sample.aliases);
        if sample.waiting_for_pair > 0.0 {
            self.lacked_pair = Some(self.clock);
        }
        let oldest = self.clock - LONGEST_WINDOW.as_secs_f64();
        self.models.retain(|_, slices| {
            slices.drain(..slices.partition_point(|slice| slice.began < oldest));
            !slices.is_empty()
        });
    }

    /// Whether its instances have been sampled, so that its requests can be counted.
    pub fn knows(&self, model: &str) -> bool {
        self.models.contains_key(model)
    }

    fn current(&mut self, instance: &Instance) -> Option<&mut Slice> {
        let name = instance.base_model();
        let name = self.aliases.get(name).map_or(name, String::as_str);
        self.models.get_mut(name)?.back_mut().map(Arc::make_mut)
    }

    pub fn record_placement(&mut self, placement: &Placement) {
        let (Assignment::Pair { prefill: first, .. } | Assignment::Single { rank: first }) =
            &placement.assignment;
        let Some(Slice { tally, .. }) = self.current(&first.instance) else { return };
        let uncached = placement.prompt_tokens.saturating_sub(placement.expected_hit_tokens);
        *tally.uncached.entry(LogBucket::of(uncached.max(1) as f64)).or_default() += 1;
        let reusable = placement.reusable_tokens;
        let sums = PromptSums { sequences: 1, reusable, ..PromptSums::default() };
        tally.prompts += match first.instance.registration.role {
            Role::Prefill => PromptSums {
                prefill_alone: matches!(placement.assignment, Assignment::Single { .. }).into(),
                on_prefills: placement.prompt_tokens,
                ..sums
            },
            Role::Decode => PromptSums {
                decode_alone: 1,
                on_decodes: placement.prompt_tokens,
                held_by_decodes: placement.expected_hit_tokens,
                ..sums
            },
        };
    }

    pub fn record_handoff(&mut self, prefill: &Instance, decode: &Instance, took: Duration) {
        let Some(Slice { handoffs, .. }) = self.current(decode) else { return };
        let pair = (prefill.key, decode.key);
        if handoffs.len() < MOST_PAIRS_IN_A_SLICE || handoffs.contains_key(&pair) {
            handoffs
                .entry(pair)
                .or_default()
                .add(HandoffSums { count: 1, seconds: took.as_secs_f32() });
        }
    }

    /// For a stream's first token, or for a whole answer.
    pub fn record_answer(&mut self, from: &Instance, is_streamed: bool, times: StageTimes) {
        let Some(Slice { tally, .. }) = self.current(from) else { return };
        let sums = if is_streamed { &mut tally.streamed } else { &mut tally.unstreamed };
        *sums += StageSums { requests: 1, times };
    }

    /// A `timing` of `None` is a request that failed. One that reached no instance has no known model,
    /// unless there is only one.
    pub fn record_end(
        &mut self,
        from: Option<&Instance>,
        timing: Option<Timing>,
        targets: Targets,
    ) {
        let slice = match from {
            Some(instance) => self.current(instance),
            None if self.models.len() == 1 => {
                self.models.values_mut().find_map(|x| x.back_mut()).map(Arc::make_mut)
            }
            None => None,
        };
        slice.into_iter().for_each(|slice| slice.tally.latencies.record(timing, targets));
    }

    /// Each model's slices that end within the last `window`, oldest first.
    pub(super) fn recent(&self, window: Duration) -> impl Iterator<Item = (&str, Vec<&Slice>)> {
        let start = self.clock - window.as_secs_f64();
        self.models.iter().map(move |(model, slices)| {
            let first = slices.partition_point(|x| x.began + x.tally.seconds <= start);
            (model.as_str(), slices.range(first..).map(Arc::as_ref).collect())
        })
    }

    /// Whether a request has just waited for lack of a working pair.
    pub(super) fn lacks_pair(&self) -> bool {
        self.lacked_pair.is_some_and(|then| self.clock < then + SLICE_SECONDS)
    }

    /// The share of each role that it would take to keep up within `targets`, and to empty its queue in a minute.
    /// The queue at most doubles it, so that a fleet which is stuck does not ask for ever more.
    pub fn saturation(&self, targets: Targets) -> Vec<(String, Role, f64)> {
        let mut figures = Vec::new();
        for (model, slices) in self.recent(SATURATION_WINDOW) {
            let Some(latest) = slices.last() else { continue };
            let tally = Tally::of(slices.iter().map(|slice| &slice.tally));
            let placed =
                tally.prompts.sequences as f64 * tally.mean(SATURATION_WINDOW.as_secs_f64());
            for (role, load, now) in [
                (Role::Prefill, &tally.prefill, &latest.tally.prefill),
                (Role::Decode, &tally.decode, &latest.tally.decode),
            ] {
                let waiting = tally.mean(load.waiting());
                let full = match role {
                    Role::Prefill => {
                        let queue = targets.ttft.and_then(|target| PromptQueue::of(&tally, target));
                        load.full_ranks
                            / queue.map_or(1.0, |queue| queue.most_load(tally.mean(load.ranks)))
                    }
                    Role::Decode => load.full_ranks.max(load.ranks * load.slowness(targets.tpot)),
                };
                let needed = tally.mean(full) * (1.0 + waiting / placed.max(waiting).max(1.0));
                // An autoscaler multiplies it by the instances that there are now.
                let ranks = latest.tally.mean(now.ranks);
                figures.extend((ranks > 0.0).then(|| (model.to_owned(), role, needed / ranks)));
            }
        }
        figures
    }
}
