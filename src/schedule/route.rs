//! Chooses a demand's shape, and finds the pools that can serve it so. Load plays no part.

use super::demand::{Demand, PairRule, Shape};
use super::pools::{Pool, Pools, base_models};
use crate::fleet::{collects_from_any_rank, transfer_mismatch};
use crate::moriio::Role;

/// The pools that a demand can go to. For a single request one side is empty. If both are, it must wait for the
/// fleet to change.
#[derive(Debug, Clone, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct PoolSet {
    pub prefills: Vec<usize>,
    pub decodes: Vec<usize>,
    /// The prefill and decode pools among those that cannot serve it together.
    pub unfit: Vec<(usize, usize)>,
    /// The classes that the prefill pools lie in.
    pub classes: Vec<usize>,
}

impl PoolSet {
    pub fn is_for_pairs(&self) -> bool {
        !self.prefills.is_empty() && !self.decodes.is_empty()
    }

    pub fn exists(&self) -> bool {
        !self.prefills.is_empty() || !self.decodes.is_empty()
    }

    pub fn shares_prefills_with(&self, other: &Self) -> bool {
        self.classes.iter().any(|class| other.classes.contains(class))
    }
}

#[derive(Debug, Default)]
pub struct Router {
    pub prefills: Pools,
    pub decodes: Pools,
}

/// Both pools have `model`. A request that names none gets an engine's own, so they must share one.
fn can_pair(prefill: &Pool, decode: &Pool, model: Option<&str>) -> bool {
    let may_share_model = || {
        let both = base_models(&prefill.example).zip(base_models(&decode.example));
        both.is_none_or(|(ours, theirs)| ours.iter().any(|name| theirs.contains(name)))
    };
    transfer_mismatch(&prefill.example, &decode.example).is_none()
        && (!prefill.is_later_rank || collects_from_any_rank(&decode.example))
        && (model.is_some() || may_share_model())
}

impl Router {
    pub fn route(&self, demand: &Demand) -> PoolSet {
        let model = demand.model.as_deref();
        let alone = |pools: &Pools| {
            pools.serving(model).filter(|x| x.1.example.serves_alone()).map(|x| x.0).collect()
        };
        for shape in demand.shapes {
            let route = match shape {
                Shape::Pair => self.pairs(model, demand.pair_rule.as_deref()),
                Shape::Single(Role::Prefill) => self.between(alone(&self.prefills), Vec::new()),
                Shape::Single(Role::Decode) => self.between(Vec::new(), alone(&self.decodes)),
            };
            // While one role is away, the other would take on all its work and be swamped. So a
            // demand that prefers a pair waits for one.
            if route.exists() || (*shape == Shape::Pair && !self.pairs(model, None).exists()) {
                return route;
            }
        }
        PoolSet::default()
    }

    fn between(&self, prefills: Vec<usize>, decodes: Vec<usize>) -> PoolSet {
        let classes = prefills.iter().map(|id| self.prefills.all()[*id].class).collect();
        PoolSet { prefills, decodes, unfit: Vec::new(), classes }
    }

    pub fn pairs(&self, model: Option<&str>, rule: Option<&dyn PairRule>) -> PoolSet {
        let (mut prefills, mut decodes, mut unfit) = (Vec::new(), Vec::new(), Vec::new());
        for (prefill_id, prefill) in self.prefills.serving(model) {
            for (decode_id, decode) in self.decodes.serving(model) {
                if can_pair(prefill, decode, model)
                    && rule.is_none_or(|x| x.allows(&prefill.example, &decode.example))
                {
                    prefills.extend((!prefills.contains(&prefill_id)).then_some(prefill_id));
                    decodes.extend((!decodes.contains(&decode_id)).then_some(decode_id));
                } else {
                    unfit.push((prefill_id, decode_id));
                }
            }
        }
        unfit.retain(|(prefill, decode)| prefills.contains(prefill) && decodes.contains(decode));
        PoolSet { unfit, ..self.between(prefills, decodes) }
    }
}
