//! How full each role of each model is at one moment, and what requests wait for.
//!
//! `docs/report.md` defines "full" for operators.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::AddAssign;
use std::time::Instant;

use super::decode_choice::Decode;
use super::meter::{StepSums, TokenCounts};
use super::pairs::Need;
use super::prefill_load::PrefillLoad;
use super::queue::QueueId;
use super::ranks::{Load, Rank};
use super::route::Route;
use super::{Options, Scheduler};

/// Any step reads the weights, and current GPUs compute about this many tokens in that time: it is
/// their ratio of FLOPs to memory bandwidth. So a rank that is always busy with fewer has room.
const STEP_OVERHEAD_TOKENS: f64 = 256.0;

/// The instances of one role that serve.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub struct RoleSize {
    pub instances: u64,
    pub gpus: u64,
}

/// The load of one role over some time. Each `f64` is multiplied by the seconds that it lasted.
#[derive(Debug, Clone, Copy, Default, PartialEq)]
pub struct RoleLoad {
    /// Those that can take work.
    pub ranks: f64,
    /// A rank that is half full counts as half of one.
    pub full_ranks: f64,
    /// Sequences that engines of this role have, less `waiting_in_engines`.
    pub served: f64,
    pub waiting_in_proxy: f64,
    /// Only a decode's: all that a prefill has been sent counts as served.
    pub waiting_in_engines: f64,
    pub tokens: TokenCounts,
    pub steps: StepSums,
}

impl RoleLoad {
    /// From 0 to 1.
    pub fn fullness(&self) -> f64 {
        if self.ranks > 0.0 { self.full_ranks / self.ranks } else { 0.0 }
    }

    pub fn waiting(&self) -> f64 {
        self.waiting_in_proxy + self.waiting_in_engines
    }
}

impl AddAssign for RoleLoad {
    fn add_assign(&mut self, other: Self) {
        self.ranks += other.ranks;
        self.full_ranks += other.full_ranks;
        self.served += other.served;
        self.waiting_in_proxy += other.waiting_in_proxy;
        self.waiting_in_engines += other.waiting_in_engines;
        self.tokens += other.tokens;
        self.steps += other.steps;
    }
}

#[derive(Debug, Clone, Copy, Default)]
pub struct ModelSample {
    pub prefills: RoleSize,
    pub decodes: RoleSize,
    pub prefill: RoleLoad,
    pub decode: RoleLoad,
}

#[derive(Debug, Default)]
pub struct Sample {
    pub seconds: f64,
    /// By the base models that engines list, so no client names one.
    pub models: BTreeMap<String, ModelSample>,
    /// For prefills whose decodes go by another name, that name.
    pub aliases: BTreeMap<String, String>,
    /// Sequences that no working ranks can take, times `seconds`.
    pub waiting_for_pair: f64,
}

impl Sample {
    fn model(&mut self, name: &str) -> &mut ModelSample {
        let name = self.aliases.get(name).map_or(name, String::as_str);
        self.models.entry(name.into()).or_default()
    }
}

/// One rank at one moment.
struct Occupancy {
    /// An idle rank that can take no work is no spare room.
    is_usable: bool,
    full: f64,
    served: u64,
    waiting: u64,
}

/// `is_awaited` says that the proxy holds requests back for want of a prefill.
fn prefill_occupancy(rank: &Rank<PrefillLoad>, is_usable: bool, is_awaited: bool) -> Occupancy {
    let tokens = rank.load.tokens() as f64;
    let is_full = is_awaited && tokens > 0.0;
    let full = if is_full { 1.0 } else { tokens / (tokens + STEP_OVERHEAD_TOKENS) };
    Occupancy { is_usable, full, served: rank.load.sequences() as u64, waiting: 0 }
}

fn decode_occupancy(
    rank: &Decode,
    is_usable: bool,
    is_awaited: bool,
    options: &Options,
) -> Occupancy {
    let (load, figures) = (&rank.load, &rank.pulse.figures);
    let batch = load.batch_size();
    // Old versions do not tell legs that await KV from those that await room.
    let awaiting_kv = figures.deferred.max(load.awaiting_prefill());
    let waiting = figures.waiting.unwrap_or(0).saturating_sub(awaiting_kv).min(batch);
    // Room is kept from a request's placement on. A slow prefill must not make decode look full.
    let arrived = (batch as f64 / load.sequences().max(1) as f64).min(1.0);
    let share = |part: u64, whole: Option<u64>| whole.map_or(0.0, |x| part as f64 / x as f64);
    let stated = rank.at.instance.profile.flags.and_then(|flags| flags.max_sequences);
    let most_sequences = options.decode.max_sequences.or(stated).map(|most| most as u64);
    let shares = [
        if is_awaited { arrived } else { 0.0 },
        if waiting > 0 { 1.0 } else { 0.0 },
        arrived * share(load.held_tokens(), rank.capacity()),
        arrived * figures.kv_share().unwrap_or(0.0),
        share(batch, most_sequences),
    ];
    Occupancy {
        is_usable,
        full: shares.into_iter().fold(0.0, f64::max).min(1.0),
        served: batch - waiting,
        waiting,
    }
}

fn add_rank<L>(
    rank: &mut Rank<L>,
    occupancy: Occupancy,
    seconds: f64,
    size: &mut RoleSize,
    load: &mut RoleLoad,
) {
    let (tokens, steps) = rank.meter.sample(occupancy.full, rank.last_used, seconds);
    *load += RoleLoad { tokens, steps, ..RoleLoad::default() };
    if !rank.is_serving {
        return;
    }
    if occupancy.is_usable {
        load.ranks += seconds;
        load.full_ranks += seconds * occupancy.full;
    }
    load.served += seconds * occupancy.served as f64;
    load.waiting_in_engines += seconds * occupancy.waiting as f64;
    if rank.at.rank == 0 {
        let ping = &rank.at.instance.registration;
        size.instances += 1;
        size.gpus += u64::from(ping.tp_size) * u64::from(ping.dp_size);
    }
}

impl Scheduler {
    /// The base model of the ranks that a queue can go to.
    fn model_of(&self, id: &QueueId) -> Option<&str> {
        let group = id.route.groups.first()?;
        let pool = match group.decodes {
            Some(key) => self.decodes.pools().get(key),
            None => self.prefills.pools().get(*group.prefills.first()?),
        };
        Some(pool?.example.base_model())
    }

    fn aliases(&self, pairs: &Route) -> BTreeMap<String, String> {
        let is_a_decodes =
            |name: &str| self.decodes.all().any(|x| x.at.instance.base_model() == name);
        let mut aliases = BTreeMap::new();
        for group in &pairs.groups {
            let Some(decodes) = group.decodes.and_then(|key| self.decodes.pools().get(key)) else {
                continue;
            };
            let prefills = group.prefills.iter().filter_map(|key| self.prefills.pools().get(*key));
            for name in prefills.map(|x| x.example.base_model()).filter(|x| !is_a_decodes(x)) {
                aliases.insert(name.into(), decodes.example.base_model().into());
            }
        }
        aliases
    }

    /// Takes the fleet to have been as it is now for the `seconds` since the last sample.
    pub fn sample(&mut self, seconds: f64, now: Instant) -> Sample {
        let pairs = self.router().every_pair();
        let mut sample = Sample { seconds, aliases: self.aliases(&pairs), ..Sample::default() };
        // Old decodes collect only from a READ prefill's first rank.
        let pools = pairs.prefills.iter().filter_map(|key| self.prefills.pools().get(*key));
        let paired: BTreeSet<_> = pools.flat_map(|pool| &pool.ranks).copied().collect();
        let lacks_decode = self.queues.next_for_decode().and_then(|id| self.model_of(id));
        for (id, queue) in self.queues.all() {
            let waiting = seconds * queue.waiters.len() as f64;
            match self
                .model_of(id)
                .filter(|_| self.least_penalty(&id.route, Need::ANY, now).is_some())
            {
                None => sample.waiting_for_pair += waiting,
                Some(model) => {
                    let needs_decode = id.route.groups.iter().any(|x| x.decodes.is_some());
                    let awaits_decode = id.route.prefills.is_empty()
                        || (needs_decode && lacks_decode == Some(model));
                    let ModelSample { prefill, decode, .. } = sample.model(model);
                    if awaits_decode { decode } else { prefill }.waiting_in_proxy += waiting;
                }
            }
        }
        self.prefills.for_each(|rank| {
            let ModelSample { prefills, prefill, .. } = sample.model(rank.at.instance.base_model());
            let can_pair = rank.at.rank == 0 || paired.contains(&rank.key);
            let is_usable = can_pair && rank.penalty(&[], now) == 0;
            let occupancy = prefill_occupancy(rank, is_usable, prefill.waiting_in_proxy > 0.0);
            add_rank(rank, occupancy, seconds, prefills, prefill);
        });
        self.decodes.for_each(|rank| {
            let ModelSample { decodes, decode, .. } = sample.model(rank.at.instance.base_model());
            let is_usable = rank.penalty(&[], now) == 0;
            let occupancy =
                decode_occupancy(rank, is_usable, decode.waiting_in_proxy > 0.0, &self.options);
            add_rank(rank, occupancy, seconds, decodes, decode);
        });
        // An instance that is starting has no model yet.
        sample.models.retain(|_, model| model.prefills.instances + model.decodes.instances > 0);
        sample
    }
}
