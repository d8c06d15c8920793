//! Keeps the ranks and pairs that health allows, each with its penalty. Load plays no part.

use crate::health::{FleetHealth, Need, Subject};
use crate::schedule::load::{DecodeLoad, Ledger, PrefillLoad, Rank};
use crate::schedule::pools::Pools;
use crate::schedule::route::{PoolSet, Router};

pub struct Candidate<'a, L> {
    pub rank: &'a Rank<L>,
    pub position: usize,
    pub pool: usize,
    pub penalty: usize,
    /// For a prefill, the prompt's leading blocks that it is expected to have.
    pub cached: usize,
}

impl<L> Copy for Candidate<'_, L> {}

impl<L> Clone for Candidate<'_, L> {
    fn clone(&self) -> Self {
        *self
    }
}

pub type PrefillCandidate<'a> = Candidate<'a, PrefillLoad>;
pub type DecodeCandidate<'a> = Candidate<'a, DecodeLoad>;

pub struct Filter<'a> {
    ledger: &'a Ledger,
    health: &'a FleetHealth,
    router: &'a Router,
    route: &'a PoolSet,
    need: Need<'a>,
    /// The two ranks of a pair cannot be chosen each by itself.
    by_pair: bool,
}

impl<'a> Filter<'a> {
    pub fn new(
        ledger: &'a Ledger,
        health: &'a FleetHealth,
        router: &'a Router,
        route: &'a PoolSet,
        need: Need<'a>,
    ) -> Self {
        let by_pair =
            route.is_for_pairs() && (!route.unfit.is_empty() || health.pairs().tells_apart(&need));
        Self { ledger, health, router, route, need, by_pair }
    }

    fn usable<L>(
        &self,
        ranks: &'a [Rank<L>],
        pools: &Pools,
        chosen: &[usize],
    ) -> Vec<Candidate<'a, L>> {
        let mut usable = Vec::with_capacity(ranks.len());
        for &pool in chosen {
            usable.extend(pools.all()[pool].ranks.iter().filter_map(|&position| {
                let rank = &ranks[position];
                let penalty =
                    self.judge(Subject::Rank { at: &rank.at, is_busy: rank.own.requests > 0 })?;
                Some(Candidate { rank, position, pool, penalty, cached: 0 })
            }));
        }
        usable
    }

    fn judge(&self, subject: Subject) -> Option<usize> {
        self.health.judge(subject, &self.need).ok()
    }

    pub fn prefills(&self) -> Vec<PrefillCandidate<'a>> {
        self.usable(self.ledger.prefills().all(), &self.router.prefills, &self.route.prefills)
    }

    /// The soundest come first.
    pub fn decodes(&self) -> Vec<DecodeCandidate<'a>> {
        let mut decodes =
            self.usable(self.ledger.decodes().all(), &self.router.decodes, &self.route.decodes);
        decodes.sort_by_key(|decode| decode.penalty);
        decodes
    }

    fn is_linked(&self, prefill: &PrefillCandidate, decode: &DecodeCandidate) -> bool {
        !self.route.unfit.contains(&(prefill.pool, decode.pool))
            && self.judge(Subject::Link(&prefill.rank.at, &decode.rank.at)).is_some()
    }

    /// What is held against two ranks of a usable link, beyond their own penalties.
    fn of_pair(&self, prefill: &PrefillCandidate, decode: &DecodeCandidate) -> Option<usize> {
        self.judge(Subject::Side(&decode.rank.at))?;
        self.judge(Subject::Pair(&prefill.rank.at, &decode.rank.at))
    }

    /// Of a decode with a prefill that `with_partners` gave, or alone. `None` if they may not pair.
    pub fn penalty(
        &self,
        prefill: Option<&PrefillCandidate>,
        decode: &DecodeCandidate,
    ) -> Option<usize> {
        let Some(prefill) = prefill else { return Some(decode.penalty) };
        let of_pair = || self.is_linked(prefill, decode).then(|| self.of_pair(prefill, decode))?;
        Some(prefill.penalty + decode.penalty + if self.by_pair { of_pair()? } else { 0 })
    }

    /// The prefills that can serve with one of `decodes`, each with the least penalty of doing so.
    /// A link that is out costs the same however many ranks it has.
    pub fn with_partners(
        &self,
        prefills: &[PrefillCandidate<'a>],
        decodes: &[DecodeCandidate],
    ) -> impl Iterator<Item = (PrefillCandidate<'a>, usize)> {
        let floor = if self.route.decodes.is_empty() {
            Some(0)
        } else {
            decodes.first().map(|x| x.penalty)
        };
        let instances: Vec<_> = decodes.chunk_by(are_alike).take_while(|_| self.by_pair).collect();
        let mut last_link: Option<(PrefillCandidate, usize)> = None;
        prefills.iter().filter_map(move |prefill| {
            if !self.by_pair {
                return Some((*prefill, prefill.penalty + floor?));
            }
            self.judge(Subject::Side(&prefill.rank.at))?;
            let is_linked = |ranks: &&[DecodeCandidate]| self.is_linked(prefill, &ranks[0]);
            let known =
                last_link.filter(|(last, _)| are_alike(last, prefill)).map(|(_, first)| first);
            let first =
                known.or_else(|| instances.iter().position(is_linked)).unwrap_or(instances.len());
            last_link = Some((*prefill, first));
            let mut least = None;
            for decode in instances[first..].iter().copied().filter(is_linked).flatten() {
                let Some(penalty) = self.of_pair(prefill, decode) else { continue };
                least = least.into_iter().chain([decode.penalty + penalty]).min();
                if penalty == 0 {
                    break;
                }
            }
            Some((*prefill, prefill.penalty + least?))
        })
    }

    pub fn least_of(
        &self,
        prefills: &[PrefillCandidate<'a>],
        decodes: &[DecodeCandidate],
    ) -> Option<usize> {
        let alone = decodes.first().filter(|_| self.route.prefills.is_empty()).map(|x| x.penalty);
        self.with_partners(prefills, decodes).map(|(_, penalty)| penalty).min().or(alone)
    }

    /// The penalty of the soundest way to serve the route. `None` if there is none.
    pub fn least(&self) -> Option<usize> {
        self.least_of(&self.prefills(), &self.decodes())
    }
}

fn are_alike<L>(one: &Candidate<L>, other: &Candidate<L>) -> bool {
    (one.rank.id.instance, one.pool) == (other.rank.id.instance, other.pool)
}
