//! Chooses a demand's shape, and finds the pools that can serve it so. Load plays no part.

use super::PairRule;
use super::pools::{Pool, PoolKey, Pools};
use super::{Demand, Shape};
use crate::fleet::{Instance, collects_from_any_rank, transfer_mismatch};
use crate::moriio::Role;
use crate::openai::serves_plain;

/// Any rank of these prefill pools can pair with any rank of the decode pool. For a single request
/// one side is empty.
#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord)]
pub struct Group {
    pub prefills: Vec<PoolKey>,
    pub decodes: Option<PoolKey>,
}

/// Where a demand can go. With no groups, it must wait for the fleet to change.
#[derive(Debug, Clone, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct Route {
    pub groups: Vec<Group>,
    /// The prefill pools of all the groups, each once.
    pub prefills: Vec<PoolKey>,
    /// The pools of the whole classes that those lie in.
    pub classes: Vec<PoolKey>,
}

impl Route {
    fn new(groups: Vec<Group>, pools: &Pools) -> Self {
        let mut prefills: Vec<_> = groups.iter().flat_map(|x| &x.prefills).copied().collect();
        prefills.sort_unstable();
        prefills.dedup();
        let classes = prefills.iter().filter_map(|key| Some(pools.get(*key)?.whole)).collect();
        Self { groups, prefills, classes }
    }

    pub fn is_for_pairs(&self) -> bool {
        !self.prefills.is_empty() && self.groups.iter().any(|group| group.decodes.is_some())
    }

    pub fn exists(&self) -> bool {
        !self.groups.is_empty()
    }
}

#[derive(Clone, Copy)]
pub struct Router<'a> {
    pub prefills: &'a Pools,
    pub decodes: &'a Pools,
}

/// Both pools have `model`. A request that names none gets an engine's own, so they must share one.
fn can_pair(prefill: &Pool, decode: &Pool, model: Option<&str>) -> bool {
    transfer_mismatch(&prefill.example, &decode.example).is_none()
        && (!prefill.class.is_later_rank || collects_from_any_rank(&decode.example))
        && (model.is_some() || prefill.class.may_share_base_model(&decode.class))
}

/// Whether it can answer a request that has no transfer.
pub fn serves_alone(instance: &Instance) -> bool {
    serves_plain(instance.registration.role, instance.registration.mode, &instance.capabilities)
}

fn serving_alone(pools: &Pools, model: Option<&str>) -> impl Iterator<Item = PoolKey> {
    pools.serving(model).filter(|(_, pool)| serves_alone(&pool.example)).map(|(key, _)| key)
}

impl Router<'_> {
    pub fn has_pair(self, model: Option<&str>) -> bool {
        let prefills = self.prefills.serving(model);
        let pairs = |decode| prefills.clone().any(|(_, prefill)| can_pair(prefill, decode, model));
        self.decodes.serving(model).any(|(_, decode)| pairs(decode))
    }

    pub fn route(self, demand: &Demand) -> Route {
        for shape in demand.shapes {
            let groups = self.groups(*shape, demand);
            // While one role is away, the other would take on all its work and be swamped. So a
            // demand that prefers a pair waits for one.
            let awaits_pair = || *shape == Shape::Pair && !self.has_pair(demand.model.as_deref());
            if !groups.is_empty() || awaits_pair() {
                return Route::new(groups, self.prefills);
            }
        }
        Route::default()
    }

    fn groups(self, shape: Shape, demand: &Demand) -> Vec<Group> {
        let model = demand.model.as_deref();
        match shape {
            Shape::Pair => self.pairs(model, demand.pair_rule.as_deref()),
            Shape::Single(Role::Prefill) => {
                let prefills: Vec<_> = serving_alone(self.prefills, model).collect();
                if prefills.is_empty() {
                    Vec::new()
                } else {
                    vec![Group { prefills, decodes: None }]
                }
            }
            Shape::Single(Role::Decode) => serving_alone(self.decodes, model)
                .map(|pool| Group { prefills: Vec::new(), decodes: Some(pool) })
                .collect(),
        }
    }

    pub fn every_pair(self) -> Route {
        Route::new(self.pairs(None, None), self.prefills)
    }

    fn pairs(self, model: Option<&str>, rule: Option<&dyn PairRule>) -> Vec<Group> {
        let prefills = self.prefills.serving(model);
        let group = |(key, decode): (PoolKey, &Pool)| {
            let suits = |prefill: &Pool| {
                can_pair(prefill, decode, model)
                    && rule.is_none_or(|rule| rule.allows(&prefill.example, &decode.example))
            };
            let suitable = prefills.clone().filter(|(_, prefill)| suits(prefill));
            Group { prefills: suitable.map(|(key, _)| key).collect(), decodes: Some(key) }
        };
        self.decodes.serving(model).map(group).filter(|x| !x.prefills.is_empty()).collect()
    }
}
