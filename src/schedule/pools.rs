//! The serving ranks of one role, sorted into pools. A change touches only the pools of its instance.
//!
//! Ranks that are alike as far as pairing goes form a class, and a fleet has few of those. Each
//! class has a pool of all its ranks, and a smaller one for each adapter that some of them have.

use std::collections::{BTreeSet, HashMap};
use std::sync::Arc;

use super::RankRef;
use super::orders::Orders;
use super::ranks::RankKey;
use super::slab::{Key, Slab};
use crate::fleet::{Instance, KvFormat, Tokenization};
use crate::moriio::{Capabilities, Mode, Role};

/// Up to this size, every rank of a pool is considered for every request.
pub const LARGEST_SCANNED_POOL: usize = 32;

pub type PoolKey = Key;

/// All that pairing, and a pair rule, may depend on.
#[derive(Debug, PartialEq, Eq, Hash)]
pub struct Class {
    mode: Mode,
    tp_size: u32,
    dp_size: u32,
    capabilities: Capabilities,
    kv_format: KvFormat,
    block_bytes: Option<u64>,
    tokenization: Tokenization,
    speculates: bool,
    context_length: Option<u64>,
    /// `None` when the list is hidden, so that it may serve anything.
    base_models: Option<BTreeSet<String>>,
    /// A READ prefill's DP rank other than 0, which old decodes cannot collect from.
    pub is_later_rank: bool,
}

impl Class {
    fn of(instance: &Instance, is_later_rank: bool) -> Self {
        let base_models = instance.profile.models.as_ref().map(|models| {
            models.iter().filter(|x| x.parent.is_none()).map(|x| x.id.clone()).collect()
        });
        Self {
            mode: instance.registration.mode,
            tp_size: instance.topology.tp_size(),
            dp_size: instance.topology.dp_size(),
            capabilities: instance.capabilities,
            kv_format: instance.profile.kv_format.clone(),
            block_bytes: instance.profile.block_bytes,
            tokenization: instance.profile.tokenization,
            speculates: instance.profile.speculates,
            context_length: instance.context_length(),
            base_models,
            is_later_rank,
        }
    }

    pub fn may_share_base_model(&self, other: &Self) -> bool {
        let both = self.base_models.as_ref().zip(other.base_models.as_ref());
        both.is_none_or(|(ours, theirs)| !ours.is_disjoint(theirs))
    }

    fn base_names(&self) -> impl Iterator<Item = &String> {
        self.base_models.iter().flatten()
    }

    fn adapters_of<'a>(&self, instance: &'a Instance) -> impl Iterator<Item = &'a str> {
        let is_base = |name: &str| self.base_models.as_ref().is_some_and(|x| x.contains(name));
        instance.model_names().filter(move |name| !is_base(name))
    }
}

#[derive(Debug)]
pub struct Pool {
    pub class: Arc<Class>,
    /// An instance that is or was in the class.
    pub example: Arc<Instance>,
    /// The pool of all the ranks of the class, which may be this one.
    pub whole: PoolKey,
    /// Sorted, and never empty.
    pub ranks: Vec<RankKey>,
    /// Only the pool of a whole class has these, and only once it has been too large to scan.
    pub orders: Option<Orders>,
    adapters: HashMap<String, PoolKey>,
}

impl Pool {
    pub fn contains(&self, rank: RankKey) -> bool {
        self.ranks.binary_search(&rank).is_ok()
    }
}

#[derive(Debug, Default)]
pub struct Pools {
    pools: Slab<Pool>,
    by_class: HashMap<Arc<Class>, PoolKey>,
    by_model: HashMap<String, BTreeSet<PoolKey>>,
    whole_classes: BTreeSet<PoolKey>,
    /// The classes whose lists of models are hidden.
    hidden: BTreeSet<PoolKey>,
    /// Counts the pools made and removed. A route is valid while this stays the same.
    version: u64,
}

impl Pools {
    pub fn get(&self, key: PoolKey) -> Option<&Pool> {
        self.pools.get(key)
    }

    pub fn get_mut(&mut self, key: PoolKey) -> Option<&mut Pool> {
        self.pools.get_mut(key)
    }

    pub fn version(&self) -> u64 {
        self.version
    }

    /// The pools that may serve a model. A request that names none can go to any.
    pub fn serving(&self, model: Option<&str>) -> impl Iterator<Item = (PoolKey, &Pool)> + Clone {
        let sets = match model {
            Some(model) => [self.by_model.get(model), Some(&self.hidden)],
            None => [Some(&self.whole_classes), None],
        };
        sets.into_iter().flatten().flatten().filter_map(|key| Some((*key, self.get(*key)?)))
    }

    /// The pool of a rank's whole class. The caller must `join` it, as it may be new and empty.
    pub fn class_of(&mut self, rank: &RankRef) -> PoolKey {
        let registration = &rank.instance.registration;
        let is_read_from = registration.role == Role::Prefill && registration.mode == Mode::Read;
        let class = Class::of(&rank.instance, is_read_from && rank.rank > 0);
        if let Some(whole) = self.by_class.get(&class) {
            return *whole;
        }
        let class = Arc::new(class);
        let whole = self.make_pool(&class, &rank.instance, None);
        class.base_names().for_each(|name| self.list(name, whole));
        if class.base_models.is_none() {
            self.hidden.insert(whole);
        }
        self.whole_classes.insert(whole);
        self.by_class.insert(class, whole);
        whole
    }

    fn make_pool(
        &mut self,
        class: &Arc<Class>,
        example: &Arc<Instance>,
        whole: Option<PoolKey>,
    ) -> PoolKey {
        self.version += 1;
        self.pools.insert_with(|key| Pool {
            class: class.clone(),
            example: example.clone(),
            whole: whole.unwrap_or(key),
            ranks: Vec::new(),
            orders: None,
            adapters: HashMap::new(),
        })
    }

    fn list(&mut self, model: &str, pool: PoolKey) {
        self.by_model.entry(model.to_owned()).or_default().insert(pool);
    }

    fn unlist(&mut self, model: &str, pool: PoolKey) {
        let Some(pools) = self.by_model.get_mut(model) else { return };
        pools.remove(&pool);
        if pools.is_empty() {
            self.by_model.remove(model);
        }
    }

    fn adapter_pool(&self, whole: PoolKey, name: &str) -> Option<PoolKey> {
        self.get(whole)?.adapters.get(name).copied()
    }

    /// Adds a rank of `instance` to its class, and to the pool of each adapter that it has.
    pub fn join(&mut self, whole: PoolKey, rank: RankKey, instance: &Arc<Instance>) {
        let Some(class) = self.get(whole).map(|pool| pool.class.clone()) else { return };
        self.add(whole, rank);
        for name in class.adapters_of(instance) {
            let pool = self.adapter_pool(whole, name).unwrap_or_else(|| {
                let pool = self.make_pool(&class, instance, Some(whole));
                self.list(name, pool);
                if let Some(whole) = self.get_mut(whole) {
                    whole.adapters.insert(name.to_owned(), pool);
                }
                pool
            });
            self.add(pool, rank);
        }
    }

    /// Undoes `join`, given the same arguments.
    pub fn leave(&mut self, whole: PoolKey, rank: RankKey, instance: &Instance) {
        let Some(class) = self.get(whole).map(|pool| pool.class.clone()) else { return };
        for name in class.adapters_of(instance) {
            if let Some(pool) = self.adapter_pool(whole, name)
                && self.remove(pool, rank)
            {
                self.unlist(name, pool);
                if let Some(whole) = self.get_mut(whole) {
                    whole.adapters.remove(name);
                }
            }
        }
        if self.remove(whole, rank) {
            class.base_names().for_each(|name| self.unlist(name, whole));
            self.hidden.remove(&whole);
            self.whole_classes.remove(&whole);
            self.by_class.remove(&class);
        }
    }

    fn add(&mut self, key: PoolKey, rank: RankKey) {
        if let Some(pool) = self.get_mut(key)
            && let Err(position) = pool.ranks.binary_search(&rank)
        {
            pool.ranks.insert(position, rank);
        }
    }

    /// True if the rank was the pool's last, which removes the pool too.
    fn remove(&mut self, key: PoolKey, rank: RankKey) -> bool {
        let Some(pool) = self.get_mut(key) else { return false };
        if let Ok(position) = pool.ranks.binary_search(&rank) {
            pool.ranks.remove(position);
        }
        let was_last = pool.ranks.is_empty();
        if was_last {
            self.pools.remove(key);
            self.version += 1;
        }
        was_last
    }

    #[cfg(test)]
    pub fn entries(&self) -> usize {
        self.pools.len()
            + self.by_class.len()
            + self.by_model.len()
            + self.whole_classes.len()
            + self.hidden.len()
    }
}
