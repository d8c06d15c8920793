//! The last hour of each model, in slices of a few seconds.

use std::collections::{BTreeMap, VecDeque};
use std::time::Duration;

use super::tally::{PromptSums, StageSums, StageTimes, Tally};
use crate::fleet::Instance;
use crate::moriio::Role;
use crate::schedule::{Assignment, ModelSample, Placement, RoleLoad, RoleSize, Sample};

pub const LONGEST_WINDOW: Duration = Duration::from_secs(3600);
const SLICE_SECONDS: f64 = 5.0;
/// Saturation is a mean over this time, and counts what it takes to empty the queue in as much.
const SATURATION_WINDOW: Duration = Duration::from_secs(60);
const MOST_MODELS: usize = 64;
/// Those of 32 prefills and 32 decodes, which takes 200 requests a second to reach.
const MOST_PAIRS_IN_A_SLICE: usize = 1024;

#[derive(Debug, Default)]
pub struct Slice {
    /// On the history's clock.
    began: f64,
    pub prefills: RoleSize,
    pub decodes: RoleSize,
    pub tally: Tally,
}

impl Slice {
    pub fn size(&self) -> (RoleSize, RoleSize) {
        (self.prefills, self.decodes)
    }
}

#[derive(Debug, Default)]
pub struct History {
    /// The seconds that have been sampled.
    clock: f64,
    /// Oldest first. None is empty.
    models: BTreeMap<String, VecDeque<Slice>>,
    /// When a request last waited for lack of a working pair.
    lacked_pair: Option<f64>,
}

fn add_sample(slices: &mut VecDeque<Slice>, sample: &ModelSample, began: f64, seconds: f64) {
    let ModelSample { prefills, decodes, prefill, decode } = *sample;
    let is_open = |x: &Slice| began < x.began + SLICE_SECONDS && x.size() == (prefills, decodes);
    if !slices.back().is_some_and(is_open) {
        slices.push_back(Slice { began, prefills, decodes, tally: Tally::default() });
    }
    if let Some(Slice { tally, .. }) = slices.back_mut() {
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

    fn current(&mut self, instance: &Instance) -> Option<&mut Tally> {
        Some(&mut self.models.get_mut(instance.base_model())?.back_mut()?.tally)
    }

    pub fn record_placement(&mut self, placement: &Placement) {
        let (Assignment::Pair { prefill: first, .. } | Assignment::Single { rank: first }) =
            &placement.assignment;
        let Some(tally) = self.current(&first.instance) else { return };
        let reusable = placement.reusable_tokens;
        let sums = PromptSums { sequences: 1, reusable, ..PromptSums::default() };
        tally.prompts += match first.instance.registration.role {
            Role::Prefill => PromptSums { on_prefills: placement.prompt_tokens, ..sums },
            Role::Decode => PromptSums {
                on_decodes: placement.prompt_tokens,
                held_by_decodes: placement.expected_hit_tokens,
                ..sums
            },
        };
    }

    pub fn record_handoff(&mut self, prefill: &Instance, decode: &Instance, took: Duration) {
        let Some(Tally { handoffs, .. }) = self.current(decode) else { return };
        let pair = (prefill.key, decode.key);
        if handoffs.len() < MOST_PAIRS_IN_A_SLICE || handoffs.contains_key(&pair) {
            let sums = handoffs.entry(pair).or_default();
            sums.count = sums.count.saturating_add(1);
            sums.seconds += took.as_secs_f32();
        }
    }

    /// For a stream's first token, or for a whole answer.
    pub fn record_answer(&mut self, from: &Instance, is_streamed: bool, times: StageTimes) {
        let Some(tally) = self.current(from) else { return };
        let sums = if is_streamed { &mut tally.streamed } else { &mut tally.unstreamed };
        *sums += StageSums { requests: 1, times };
    }

    /// Each model's slices that end within the last `window`, oldest first.
    pub(super) fn recent(&self, window: Duration) -> impl Iterator<Item = (&str, Vec<&Slice>)> {
        let start = self.clock - window.as_secs_f64();
        self.models.iter().map(move |(model, slices)| {
            let first = slices.partition_point(|x| x.began + x.tally.seconds <= start);
            (model.as_str(), slices.range(first..).collect())
        })
    }

    /// Whether a request has just waited for lack of a working pair.
    pub(super) fn lacks_pair(&self) -> bool {
        self.lacked_pair.is_some_and(|then| self.clock < then + SLICE_SECONDS)
    }

    /// The share of each role that it would take to keep up, and to empty its queue in a minute.
    /// It is at most 2, so that a fleet which has hung does not ask for ever more instances.
    pub fn saturation(&self) -> Vec<(String, Role, f64)> {
        let mut figures = Vec::new();
        for (model, slices) in self.recent(SATURATION_WINDOW) {
            let Some(latest) = slices.last() else { continue };
            let tally = Tally::of(slices.iter().map(|slice| &slice.tally));
            let placed =
                tally.prompts.sequences as f64 * tally.mean(SATURATION_WINDOW.as_secs_f64());
            let of = |load: &RoleLoad| {
                let waiting = tally.mean(load.waiting());
                load.fullness() * (1.0 + waiting / placed.max(waiting).max(1.0))
            };
            for (role, size, load) in [
                (Role::Prefill, latest.prefills, &tally.prefill),
                (Role::Decode, latest.decodes, &tally.decode),
            ] {
                figures.extend((size.instances > 0).then(|| (model.to_owned(), role, of(load))));
            }
        }
        figures
    }
}
