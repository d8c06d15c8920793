//! Which workers can serve each model together. It is worked out when the fleet changes.

use std::collections::{HashMap, HashSet};

use super::workers::Worker;
use crate::fleet::{Instance, mismatch, usable_prefill_ranks};

/// Any of these prefills can pair with any of these decodes. Neither list is empty.
#[derive(Debug, Clone)]
pub struct Group {
    pub prefills: Vec<usize>,
    pub decodes: Vec<usize>,
}

#[derive(Debug, Default)]
pub struct Pools {
    by_model: HashMap<String, Vec<Group>>,
    /// For a request that names no model.
    any_model: Vec<Group>,
    /// For a model that nobody lists: the instances whose lists are hidden.
    unlisted: Vec<Group>,
}

/// Workers that are alike as far as pairing goes. A fleet has few such classes.
struct Class<'a> {
    example: &'a Instance,
    workers: Vec<(usize, u32)>,
}

fn classes<L>(workers: &[Worker<L>]) -> Vec<Class<'_>> {
    let alike = |a: &Instance, b: &Instance| {
        let traits =
            |x: &Instance| (x.registration.mode, x.topology.tp_size(), x.capabilities, x.ranks);
        a.id == b.id || (traits(a) == traits(b) && a.profile.models == b.profile.models)
    };
    let mut classes: Vec<Class> = Vec::new();
    for (index, worker) in workers.iter().enumerate().filter(|(_, worker)| worker.serving) {
        let (example, entry) = (&*worker.pick.instance, (index, worker.pick.rank));
        match classes.iter_mut().find(|class| alike(class.example, example)) {
            Some(class) => class.workers.push(entry),
            None => classes.push(Class { example, workers: vec![entry] }),
        }
    }
    classes
}

fn groups(prefills: &[Class], decodes: &[Class], serves: impl Fn(&Instance) -> bool) -> Vec<Group> {
    let group = |decode: &Class| {
        let mut group =
            Group { prefills: Vec::new(), decodes: decode.workers.iter().map(|x| x.0).collect() };
        for prefill in prefills.iter().filter(|prefill| serves(prefill.example)) {
            if mismatch(prefill.example, decode.example).is_none() {
                let ranks = usable_prefill_ranks(prefill.example, decode.example);
                let usable = prefill.workers.iter().filter(|(_, rank)| *rank < ranks);
                group.prefills.extend(usable.map(|(index, _)| index));
            }
        }
        (!group.prefills.is_empty()).then_some(group)
    };
    decodes.iter().filter(|decode| serves(decode.example)).filter_map(group).collect()
}

impl Pools {
    pub fn new<P, D>(prefills: &[Worker<P>], decodes: &[Worker<D>]) -> Self {
        let (prefills, decodes) = (classes(prefills), classes(decodes));
        let all = prefills.iter().chain(&decodes);
        let models: HashSet<&str> = all.flat_map(|class| class.example.model_names()).collect();
        let pool = |model: &str| groups(&prefills, &decodes, |x| x.may_serve(model));
        Self {
            by_model: models.into_iter().map(|model| (model.to_owned(), pool(model))).collect(),
            any_model: groups(&prefills, &decodes, |_| true),
            unlisted: groups(&prefills, &decodes, |x| x.profile.models.is_none()),
        }
    }

    pub fn groups(&self, model: Option<&str>) -> &[Group] {
        model.map_or(&self.any_model, |model| self.by_model.get(model).unwrap_or(&self.unlisted))
    }
}
