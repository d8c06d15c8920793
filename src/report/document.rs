//! The document at `/report`, which `report` and `/ui` read.

use std::collections::BTreeMap;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::advice::Advice;
use super::capacity::Capacity;
use super::forecast::Forecast;
use super::history::{HandoffSums, History, Pair, Slice};
use super::latencies::{Attainment, Percentiles};
use super::tally::{PromptSums, StageSums, Tally};
use super::{RoleLoad, RoleSize};
use crate::fleet::EngineKey;
use crate::schedule::Targets;

/// A slice with less than this share of the usual requests in flight is left out of the means.
const QUIET: f64 = 0.5;
/// A pair's first hand-off includes a handshake, so a few say little.
const FEWEST_TELLING_HANDOFFS: u32 = 4;

/// What a report is to be of.
#[derive(Debug, Default)]
pub struct ReportScope {
    pub window: Duration,
    /// `None` is the one with the most requests.
    pub model: Option<String>,
    pub targets: Targets,
    /// Each request is judged by the targets that it had, of which `targets` are the strictest.
    pub by_own_targets: bool,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct Report {
    pub window_secs: u64,
    pub model: Option<String>,
    pub other_models: Vec<String>,
    pub requests: u64,
    /// The time that the next four figures are means over.
    pub busy_secs: f64,
    pub requests_per_sec: f64,
    pub in_flight: f64,
    pub prefill: Side,
    pub decode: Side,
    /// To a stream's first token.
    pub streamed: Option<Stages>,
    /// To the whole answer.
    pub unstreamed: Option<Stages>,
    pub ttft_secs: Option<Percentiles>,
    pub tpot_secs: Option<Percentiles>,
    pub target_ttft_secs: Option<f64>,
    pub target_tpot_secs: Option<f64>,
    pub attainment: Option<Attainment>,
    pub capacity: Option<Capacity>,
    pub served_by: Option<Shapes>,
    pub tokens: Tokens,
    pub slowest_pair: Option<SlowestPair>,
    pub advice: Advice,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct Side {
    pub instances: u64,
    pub nodes: u64,
    pub gpus: u64,
    /// From 0 to 1.
    pub full: f64,
    pub serving: f64,
    pub waiting: f64,
}

/// Means, of which the last four add up to the first.
#[derive(Debug, Serialize, Deserialize)]
pub struct Stages {
    pub requests: u64,
    pub total_secs: f64,
    pub queue_secs: f64,
    pub prefill_secs: f64,
    pub handoff_secs: f64,
    pub single_secs: f64,
}

/// The share of sequences in each shape. Only a pair's went through a KV transfer.
#[derive(Debug, Serialize, Deserialize)]
pub struct Shapes {
    pub pair: f64,
    pub prefill: f64,
    pub decode: f64,
}

/// A share is `None` when there is nothing to take it of.
#[derive(Debug, Serialize, Deserialize)]
pub struct Tokens {
    /// These three are as the engines count.
    pub sent_to_prefills: u64,
    pub generated_by_decodes: u64,
    pub prefill_hit_share: Option<f64>,
    /// These are of all prompt tokens, with those of turns that skipped prefill.
    pub hit_share: Option<f64>,
    pub reusable_share: Option<f64>,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct SlowestPair {
    pub prefill: String,
    pub decode: String,
    pub handoffs: u32,
    pub handoff_secs: f64,
    /// The mean of all the other pairs.
    pub others_handoff_secs: Option<f64>,
}

fn rounded(figure: f64) -> f64 {
    (figure * 1e4).round() / 1e4
}

fn share(part: f64, whole: f64) -> Option<f64> {
    (whole > 0.0).then(|| rounded(part / whole))
}

impl Side {
    fn of(size: RoleSize, load: &RoleLoad, tally: &Tally) -> Self {
        Self {
            instances: size.instances,
            nodes: size.nodes,
            gpus: size.gpus,
            full: rounded(load.fullness()),
            serving: rounded(tally.mean(load.served)),
            waiting: rounded(tally.mean(load.waiting())),
        }
    }
}

impl Stages {
    fn of(StageSums { requests, times }: StageSums) -> Option<Self> {
        let mean = |time: Duration| share(time.as_secs_f64(), requests as f64);
        Some(Self {
            requests,
            total_secs: mean(times.queue + times.prefill + times.handoff + times.single)?,
            queue_secs: mean(times.queue)?,
            prefill_secs: mean(times.prefill)?,
            handoff_secs: mean(times.handoff)?,
            single_secs: mean(times.single)?,
        })
    }
}

impl Shapes {
    fn of(PromptSums { sequences, prefill_alone, decode_alone, .. }: PromptSums) -> Option<Self> {
        let of_all = |part: u64| share(part as f64, sequences as f64);
        Some(Self {
            pair: of_all(sequences - prefill_alone - decode_alone)?,
            prefill: of_all(prefill_alone)?,
            decode: of_all(decode_alone)?,
        })
    }
}

impl Tokens {
    fn of(Tally { prefill, decode, prompts, .. }: &Tally) -> Self {
        // vLLM looks nothing up for prompt logprobs, or with prefix caching off.
        let counted = prefill.tokens.queries.max(prefill.tokens.prompt);
        let prefill_hit_share = share(prefill.tokens.hits as f64, counted as f64);
        let all = (prompts.on_prefills + prompts.on_decodes) as f64;
        // Engines count every replica's requests, and late. So only their share is used.
        let on_prefills = prefill_hit_share.or((prompts.on_prefills == 0).then_some(0.0));
        let hits =
            on_prefills.map(|x| x * prompts.on_prefills as f64 + prompts.held_by_decodes as f64);
        Self {
            sent_to_prefills: prefill.tokens.prompt,
            generated_by_decodes: decode.tokens.generated,
            prefill_hit_share,
            hit_share: hits.and_then(|hits| share(hits, all)),
            // The proxy's count is a lower bound, and a hit proves that a token could be reused.
            reusable_share: share((prompts.reusable as f64).max(hits.unwrap_or(0.0)), all),
        }
    }
}

impl SlowestPair {
    fn of(slices: &[&Slice], name_of: impl Fn(EngineKey) -> Option<String>) -> Option<Self> {
        let mut handoffs = BTreeMap::<Pair, HandoffSums>::new();
        for (pair, more) in slices.iter().flat_map(|slice| &slice.handoffs) {
            handoffs.entry(*pair).or_default().add(*more);
        }
        let all = handoffs.values();
        let count: f64 = all.clone().map(|x| f64::from(x.count)).sum();
        let seconds: f64 = all.map(|x| f64::from(x.seconds)).sum();
        let mut pairs: Vec<_> = handoffs.iter().collect();
        // No time is negative, so their bits are in the same order.
        pairs.sort_by_key(|(_, x)| {
            (x.count >= FEWEST_TELLING_HANDOFFS, (x.seconds / x.count as f32).to_bits())
        });
        pairs.into_iter().rev().find_map(|((prefill, decode), own)| {
            let (own_count, own_seconds) = (f64::from(own.count), f64::from(own.seconds));
            Some(Self {
                prefill: name_of(*prefill)?,
                decode: name_of(*decode)?,
                handoffs: own.count,
                handoff_secs: share(own_seconds, own_count)?,
                others_handoff_secs: share(seconds - own_seconds, count - own_count),
            })
        })
    }
}

/// The pauses between benchmarks would otherwise make a saturated fleet look half empty.
fn busy_part(tallies: &[&Tally]) -> Tally {
    let sum = |figure: fn(f64) -> f64| -> f64 {
        tallies.iter().map(|tally| tally.seconds * figure(tally.in_flight())).sum()
    };
    // As the average request found it, and not the average second.
    let usual = share(sum(|x| x * x), sum(|x| x)).unwrap_or(0.0);
    let is_busy = |tally: &&Tally| {
        tally.in_flight() >= QUIET * usual && (tally.has_requests() || tally.in_flight() > 0.0)
    };
    Tally::of(tallies.iter().copied().filter(is_busy))
}

impl Report {
    /// `name_of` gives an engine's address, if it is still in the fleet.
    pub fn of(
        history: &History,
        scope: &ReportScope,
        name_of: impl Fn(EngineKey) -> Option<String>,
    ) -> Self {
        let (window, model, targets) = (scope.window, scope.model.as_deref(), scope.targets);
        let mut models: Vec<_> = history.recent(window).filter(|(_, x)| !x.is_empty()).collect();
        let placed =
            |slices: &[&Slice]| slices.iter().map(|x| x.tally.prompts.sequences).sum::<u64>();
        models.sort_by_cached_key(|(_, slices)| std::cmp::Reverse(placed(slices)));
        let chosen = models.iter().position(|(name, _)| model.is_none_or(|model| model == *name));
        let (model, slices) = chosen.map(|index| models.remove(index)).unzip();
        let mut slices = slices.unwrap_or_default();

        // Figures of fleets of different sizes do not add up.
        let latest = slices.iter().rfind(|slice| slice.tally.has_requests()).or(slices.last());
        let (prefills, decodes) = latest.map(|slice| slice.size()).unwrap_or_default();
        slices.retain(|slice| slice.size() == (prefills, decodes));
        // What engines counted before the first client came is from checks.
        slices.drain(..slices.iter().take_while(|slice| !slice.tally.has_requests()).count());
        let tallies: Vec<_> = slices.iter().map(|slice| &slice.tally).collect();
        let (all, busy) = (Tally::of(tallies.iter().copied()), busy_part(&tallies));
        let judged_by = (targets.are_set() && !scope.by_own_targets).then_some(targets);
        let attainment = all.latencies.attainment(judged_by);
        let forecast = Forecast::of(&busy, prefills, decodes, targets.tpot);
        let capacity = forecast
            .zip(attainment.as_ref())
            .filter(|_| targets.are_set())
            .and_then(|(forecast, x)| Capacity::of(&forecast, &busy, targets, x.in_time));
        let advice = match forecast {
            Some(forecast) if all.has_requests() => {
                Advice::of(&forecast, prefills, decodes, attainment.as_ref())
            }
            _ if all.has_requests() || history.lacks_pair() => Advice::no_pair(),
            _ => Advice::no_requests(),
        };
        Self {
            window_secs: window.as_secs(),
            model: model.map(Into::into),
            other_models: models.iter().map(|(name, _)| (*name).into()).collect(),
            requests: all.answers(),
            busy_secs: rounded(busy.seconds),
            requests_per_sec: rounded(busy.mean(busy.answers() as f64)),
            in_flight: rounded(busy.in_flight()),
            prefill: Side::of(prefills, &busy.prefill, &busy),
            decode: Side {
                full: rounded(
                    busy.decode.fullness().max(busy.decode.slowness(targets.tpot)).min(1.0),
                ),
                ..Side::of(decodes, &busy.decode, &busy)
            },
            streamed: Stages::of(all.streamed),
            unstreamed: Stages::of(all.unstreamed),
            ttft_secs: all.latencies.ttft(),
            tpot_secs: all.latencies.tpot(),
            target_ttft_secs: targets.ttft.map(|x| x.as_secs_f64()),
            target_tpot_secs: targets.tpot.map(|x| x.as_secs_f64()),
            attainment,
            capacity,
            served_by: Shapes::of(all.prompts),
            tokens: Tokens::of(&all),
            slowest_pair: SlowestPair::of(&slices, name_of),
            advice,
        }
    }
}
