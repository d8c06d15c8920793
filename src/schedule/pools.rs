//! The serving ranks of one role, sorted into pools. It is made anew when the fleet changes.
//!
//! Ranks that are alike as far as pairing goes form a class, and a fleet has few of those. A pool
//! is the ranks of a class that have some model. Models that are on the same ranks share it.

use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;

use super::load::Rank;
use crate::fleet::Instance;
use crate::moriio::{Mode, Role};

#[derive(Debug)]
pub struct Pool {
    pub example: Arc<Instance>,
    /// READ prefills' DP ranks other than 0, which old decodes cannot collect from.
    pub is_later_rank: bool,
    /// The pool of all the ranks of its class, which may be this one.
    pub class: usize,
    /// Positions among the ranks of the role, in order.
    pub ranks: Vec<usize>,
}

/// `None` when the list is hidden, so that it may serve anything.
pub fn base_models(instance: &Instance) -> Option<Vec<&str>> {
    let models = instance.profile.models.as_ref()?.iter();
    Some(models.filter(|model| model.parent.is_none()).map(|model| model.id.as_str()).collect())
}

/// All that pairing, and a pair rule, may depend on.
fn class_of(instance: &Instance) -> impl PartialEq {
    let Instance { registration, topology, capabilities, profile, .. } = instance;
    let layout = (
        registration.mode,
        topology.tp_size(),
        topology.dp_size(),
        &profile.kv_format,
        profile.block_bytes,
    );
    (
        layout,
        capabilities,
        profile.tokenization,
        profile.speculates,
        instance.context_length(),
        base_models(instance),
    )
}

#[derive(Debug, Default)]
pub struct Pools {
    /// Those of whole classes come first.
    pools: Vec<Pool>,
    classes: usize,
    by_model: HashMap<String, Vec<usize>>,
}

impl Pools {
    pub fn of<L>(ranks: &[Rank<L>]) -> Self {
        let mut pools: Vec<Pool> = Vec::new();
        let mut by_model = BTreeMap::<_, Vec<_>>::new();
        let is_later = |rank: &Rank<L>| {
            let ping = &rank.at.instance.registration;
            (ping.role, ping.mode) == (Role::Prefill, Mode::Read) && rank.id.rank > 0
        };
        let mut end = 0;
        for alike in
            ranks.chunk_by(|a, b| a.id.instance == b.id.instance && is_later(a) == is_later(b))
        {
            end += alike.len();
            let Some(first) = alike.first().filter(|rank| rank.is_serving) else { continue };
            let (example, is_later_rank) = (&first.at.instance, is_later(first));
            let is_its = |x: &Pool| {
                x.is_later_rank == is_later_rank && class_of(&x.example) == class_of(example)
            };
            let class = pools.iter().position(is_its).unwrap_or(pools.len());
            if class == pools.len() {
                pools.push(Pool {
                    example: example.clone(),
                    is_later_rank,
                    class,
                    ranks: Vec::new(),
                });
            }
            pools[class].ranks.extend(end - alike.len()..end);
            for model in example.model_names() {
                by_model.entry((model, class)).or_default().extend(end - alike.len()..end);
            }
        }
        let mut known: HashMap<_, _> = pools.iter().map(|x| (x.ranks.clone(), x.class)).collect();
        let mut this = Self { classes: pools.len(), pools, by_model: HashMap::new() };
        for ((model, class), ranks) in by_model {
            let pool = known.entry(ranks).or_insert_with_key(|ranks| {
                let whole = &this.pools[class];
                this.pools.push(Pool {
                    example: whole.example.clone(),
                    ranks: ranks.clone(),
                    ..*whole
                });
                this.pools.len() - 1
            });
            this.by_model.entry(model.into()).or_default().push(*pool);
        }
        this
    }

    pub fn all(&self) -> &[Pool] {
        &self.pools
    }

    /// The pools that may serve a model. A request that names none can go to any.
    pub fn serving(&self, model: Option<&str>) -> impl Iterator<Item = (usize, &Pool)> + Clone {
        let takes_any =
            move |id: &usize| model.is_none() || self.pools[*id].example.profile.models.is_none();
        let listed = model.and_then(|model| self.by_model.get(model)).into_iter().flatten();
        (0..self.classes).filter(takes_any).chain(listed.copied()).map(|id| (id, &self.pools[id]))
    }
}
