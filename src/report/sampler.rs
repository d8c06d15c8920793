//! Reads the scheduler a few times a second, and keeps each rank's meter.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Instant;

use super::meter::Meter;
use super::rank_load::{EngineFigures, RankLoad};
use super::sample::{ModelSample, RoleLoad, RoleSize, Sample};
use crate::fleet::{InstanceId, RankId, RankReport};
use crate::health::{Need, Subject};
use crate::schedule::{DecodeRank, Rank, Scheduler};

/// Any step reads the weights, and current GPUs compute about this many tokens in that time: it is
/// their ratio of FLOPs to memory bandwidth. So a rank that is always busy with fewer has room.
const STEP_OVERHEAD_TOKENS: f64 = 256.0;

/// One rank at one moment.
struct Occupancy {
    full: f64,
    served: u64,
    waiting: u64,
}

fn figures(scheduler: &Scheduler, rank: RankId) -> RankReport {
    scheduler.health().report(rank).map(|(figures, _)| figures).unwrap_or_default()
}

/// `is_awaited` says that the proxy holds requests back for want of a decode.
fn decode_occupancy(scheduler: &Scheduler, rank: &DecodeRank, is_awaited: bool) -> Occupancy {
    let (figures, batch) = (figures(scheduler, rank.id), rank.all.batch);
    // Old versions do not tell legs that await KV from those that await room.
    let awaiting_kv = figures.deferred.max(rank.own.early);
    let waiting = figures.waiting.unwrap_or(0).saturating_sub(awaiting_kv).min(batch);
    // Room is kept from a request's placement on. A slow prefill must not make decode look full.
    let arrived = batch as f64 / rank.all.sequences.max(1) as f64;
    let share = |part: u64, whole: Option<u64>| whole.map_or(0.0, |x| part as f64 / x as f64);
    let shares = [
        if is_awaited { arrived } else { 0.0 },
        f64::from(waiting > 0),
        arrived * share(rank.held_tokens(), rank.at.instance.profile.capacity.rank_tokens),
        arrived * figures.kv_share().unwrap_or(0.0),
        share(batch, scheduler.options().max_sequences_of(&rank.at.instance)),
    ];
    Occupancy {
        full: shares.into_iter().fold(0.0, f64::max).min(1.0),
        served: batch - waiting,
        waiting,
    }
}

/// An idle rank that can take no work is no spare room.
fn is_usable<L>(scheduler: &Scheduler, rank: &Rank<L>, now: Instant) -> bool {
    let subject = Subject::Rank { at: &rank.at, is_busy: rank.own.requests > 0 };
    scheduler.health().judge(subject, &Need::any(now)) == Ok(0)
}

#[derive(Debug, Default)]
pub struct Sampler {
    meters: BTreeMap<RankId, Meter>,
}

impl Sampler {
    /// Takes the fleet to have been as it is now for the `seconds` since the last sample.
    pub fn sample(&mut self, scheduler: &Scheduler, seconds: f64, now: Instant) -> Sample {
        let (ledger, router, queues) = (scheduler.ledger(), scheduler.router(), scheduler.queues());
        let pairs = router.pairs(None, None);
        let [prefills, decodes] = [router.prefills.all(), router.decodes.all()];
        let mut sample = Sample { seconds, ..Sample::default() };
        for (prefill, decode) in
            pairs.prefills.iter().flat_map(|x| pairs.decodes.iter().map(move |y| (*x, *y)))
        {
            let name = prefills[prefill].example.base_model();
            let is_a_decodes =
                ledger.decodes().all().iter().any(|x| x.at.instance.base_model() == name);
            if !is_a_decodes && !pairs.unfit.contains(&(prefill, decode)) {
                sample.aliases.insert(name.into(), decodes[decode].example.base_model().into());
            }
        }
        let lacks_decode = queues.next_for_decode().and_then(|route| route.decodes.first());
        for (route, waiters) in queues.all() {
            let waiting = seconds * waiters.len() as f64;
            let pool = route
                .decodes
                .first()
                .map(|x| &decodes[*x])
                .or(route.prefills.first().map(|x| &prefills[*x]));
            let Some(pool) =
                pool.filter(|_| scheduler.least_penalty(route, Need::any(now)).is_some())
            else {
                sample.waiting_for_pair += waiting;
                continue;
            };
            let model = pool.example.base_model();
            let is_short = !route.decodes.is_empty()
                && lacks_decode.is_some_and(|x| decodes[*x].example.base_model() == model);
            let ModelSample { prefill, decode, .. } = sample.model(model);
            if is_short || route.prefills.is_empty() { decode } else { prefill }
                .waiting_in_proxy += waiting;
        }

        self.meters.retain(|id, _| ledger.rank(*id).is_some());
        // Old decodes collect only from a READ prefill's first rank.
        let paired: BTreeSet<_> = pairs.prefills.iter().flat_map(|x| &prefills[*x].ranks).collect();
        for (position, rank) in ledger.prefills().all().iter().enumerate() {
            let ModelSample { prefills, prefill, .. } = sample.model(rank.at.instance.base_model());
            // An idle DP rank steps with the busiest.
            let ranks = ledger.prefills().of_instance(rank.id.instance).iter();
            let tokens = ranks.map(|rank| rank.all.tokens).max().unwrap_or(0) as f64;
            let is_full = prefill.waiting_in_proxy > 0.0 && tokens > 0.0;
            let full = if is_full { 1.0 } else { tokens / (tokens + STEP_OVERHEAD_TOKENS) };
            let is_usable = (rank.id.rank == 0 || paired.contains(&position))
                && is_usable(scheduler, rank, now);
            let occupancy = Occupancy { full, served: rank.all.requests, waiting: 0 };
            *prefill += self.measure(scheduler, rank, occupancy, is_usable, seconds, prefills);
        }
        for rank in ledger.decodes().all() {
            let ModelSample { decodes, decode, .. } = sample.model(rank.at.instance.base_model());
            let occupancy = decode_occupancy(scheduler, rank, decode.waiting_in_proxy > 0.0);
            *decode += self.measure(
                scheduler,
                rank,
                occupancy,
                is_usable(scheduler, rank, now),
                seconds,
                decodes,
            );
        }
        // An instance that is starting has no model yet.
        sample.models.retain(|_, model| model.prefills.instances + model.decodes.instances > 0);
        sample
    }

    /// It also counts the rank's instance in `size`.
    fn measure<L>(
        &mut self,
        scheduler: &Scheduler,
        rank: &Rank<L>,
        occupancy: Occupancy,
        is_usable: bool,
        seconds: f64,
        size: &mut RoleSize,
    ) -> RoleLoad {
        let meter = self.meters.entry(rank.id).or_default();
        let done =
            scheduler.health().report(rank.id).and_then(|(figures, at)| meter.observe(figures, at));
        let times = scheduler.ledger().token_times(rank.id.instance).filter(|_| rank.id.rank == 0);
        meter.record(occupancy.full, rank.last_used, seconds);
        if rank.is_serving && rank.id.rank == 0 {
            let ping = &rank.at.instance.registration;
            size.instances += 1;
            size.nodes += u64::from(rank.at.instance.topology.nodes().unwrap_or(1));
            size.gpus += u64::from(ping.tp_size) * u64::from(ping.dp_size);
        }
        let serving = if rank.is_serving { seconds } else { 0.0 };
        let ranks = if is_usable { serving } else { 0.0 };
        RoleLoad {
            ranks,
            full_ranks: ranks * occupancy.full,
            served: serving * occupancy.served as f64,
            waiting_in_proxy: 0.0,
            waiting_in_engines: serving * occupancy.waiting as f64,
            tokens: done.unwrap_or_default(),
            generation: times.map(|x| meter.take_generation(x.total())).unwrap_or_default(),
            floor: times.and_then(|x| x.floor()),
        }
    }

    /// Whether an instance has had work since its last report, which is therefore out of date.
    pub fn has_unreported_work(&self, instance: InstanceId) -> bool {
        let ranks = self.meters.range(RankId { instance, rank: 0 }..);
        ranks
            .take_while(|(id, _)| id.instance == instance)
            .any(|(_, meter)| meter.has_unreported_work())
    }

    pub fn loads(
        &self,
        scheduler: &Scheduler,
        instance: InstanceId,
        now: Instant,
    ) -> Vec<RankLoad> {
        let ledger = scheduler.ledger();
        let prefills =
            ledger.prefills().of_instance(instance).iter().map(|x| (&x.at, x.own, x.all));
        let decodes = ledger.decodes().of_instance(instance).iter().map(|x| (&x.at, x.own, x.all));
        let loads = prefills.chain(decodes).map(|(at, own, all)| {
            let figures = figures(scheduler, at.id());
            RankLoad {
                rank: at.rank,
                requests: own.requests as usize,
                tokens: own.tokens,
                sibling_requests: (all.requests - own.requests) as usize,
                ejected: scheduler.health().is_ejected(at.id(), now),
                hung: scheduler.health().is_hung(instance),
                utilization: self
                    .meters
                    .get(&at.id())
                    .map_or(0.0, |x| (x.utilization() * 1e3).round() / 1e3),
                engine: EngineFigures {
                    kv_capacity_tokens: at.instance.profile.capacity.rank_tokens,
                    kv_cache_usage: figures.kv_share(),
                    running: figures.running,
                    waiting: figures.waiting,
                    prompt_tokens: figures.prompt_tokens,
                    generation_tokens: figures.generation_tokens,
                    prefix_cache_queries: figures.cache.map(|cache| cache.queries),
                    prefix_cache_hits: figures.cache.map(|cache| cache.hits),
                },
            }
        });
        loads.collect()
    }
}
