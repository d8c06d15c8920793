//! Which workers can serve each model together. It is worked out when the fleet changes.

use std::sync::Arc;

use super::workers::Worker;
use super::{Demand, PairRule, Shape};
use crate::fleet::{Instance, mismatch, usable_prefill_ranks};
use crate::moriio::Role;
use crate::openai::serves_plain;

/// Any of these prefills can pair with any of these decodes. A single has one list empty.
#[derive(Debug, Clone)]
pub struct Group {
    pub prefills: Vec<usize>,
    pub decodes: Vec<usize>,
}

#[derive(Debug, Default)]
pub struct Pools {
    prefills: Vec<Class>,
    decodes: Vec<Class>,
}

/// Workers that are alike as far as pairing goes. A fleet has few such classes.
#[derive(Debug)]
struct Class {
    example: Arc<Instance>,
    workers: Vec<(usize, u32)>,
}

fn classes<L>(workers: &[Worker<L>]) -> Vec<Class> {
    let alike = |a: &Instance, b: &Instance| {
        let traits = |x: &Instance| {
            (
                x.registration.mode,
                x.topology.tp_size(),
                x.capabilities,
                x.ranks,
                x.topology.dp_size(),
                x.profile.speculates,
            )
        };
        a.id == b.id || (traits(a) == traits(b) && a.profile.models == b.profile.models)
    };
    let mut classes: Vec<Class> = Vec::new();
    for (index, worker) in workers.iter().enumerate().filter(|(_, worker)| worker.serving) {
        let (example, entry) = (worker.pick.instance.clone(), (index, worker.pick.rank));
        match classes.iter_mut().find(|class| alike(&class.example, &example)) {
            Some(class) => class.workers.push(entry),
            None => classes.push(Class { example, workers: vec![entry] }),
        }
    }
    classes
}

fn groups(
    prefills: &[Class],
    decodes: &[Class],
    serves: impl Fn(&Instance) -> bool,
    rule: Option<&dyn PairRule>,
) -> Vec<Group> {
    let group = |decode: &Class| {
        let mut group =
            Group { prefills: Vec::new(), decodes: decode.workers.iter().map(|x| x.0).collect() };
        for prefill in prefills.iter().filter(|prefill| serves(&prefill.example)) {
            if mismatch(&prefill.example, &decode.example).is_none()
                && rule.is_none_or(|rule| rule.allows(&prefill.example, &decode.example))
            {
                let ranks = usable_prefill_ranks(&prefill.example, &decode.example);
                let usable = prefill.workers.iter().filter(|(_, rank)| *rank < ranks);
                group.prefills.extend(usable.map(|(index, _)| index));
            }
        }
        (!group.prefills.is_empty()).then_some(group)
    };
    decodes.iter().filter(|decode| serves(&decode.example)).filter_map(group).collect()
}

impl Pools {
    pub fn new<P, D>(prefills: &[Worker<P>], decodes: &[Worker<D>]) -> Self {
        Self { prefills: classes(prefills), decodes: classes(decodes) }
    }

    pub fn pairs(&self, model: Option<&str>, rule: Option<&dyn PairRule>) -> Vec<Group> {
        groups(&self.prefills, &self.decodes, |x| model.is_none_or(|name| x.may_serve(name)), rule)
    }

    pub fn resolve(&self, ask: &Demand) -> Option<(Shape, Vec<Group>)> {
        let model = ask.model.as_deref();
        for &shape in ask.shapes {
            let groups = match shape {
                Shape::Pair => self.pairs(model, ask.pair_rule.as_deref()),
                Shape::Single(role) => {
                    let classes =
                        if role == Role::Prefill { &self.prefills } else { &self.decodes };
                    let able = |x: &Instance| {
                        model.is_none_or(|name| x.may_serve(name))
                            && serves_plain(role, x.registration.mode, &x.capabilities)
                    };
                    let ranks: Vec<_> = classes
                        .iter()
                        .filter(|x| able(&x.example))
                        .flat_map(|x| &x.workers)
                        .map(|x| x.0)
                        .collect();
                    (!ranks.is_empty()).then(|| Group::single(role, ranks)).into_iter().collect()
                }
            };
            if !groups.is_empty() {
                return Some((shape, groups));
            }
            if shape == Shape::Pair && self.pairs(model, None).is_empty() {
                break;
            }
        }
        None
    }
}

impl Group {
    pub fn single(role: Role, ranks: Vec<usize>) -> Self {
        match role {
            Role::Prefill => Self { prefills: ranks, decodes: Vec::new() },
            Role::Decode => Self { prefills: Vec::new(), decodes: ranks },
        }
    }
}
