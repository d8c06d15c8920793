//! The registered instances.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Instant;

use super::drains::{DrainOrder, DrainOrders, SavedDrain};
use super::gone::{Gone, GoneInstances};
use super::{EngineKey, Instance, InstanceId, Member, mismatch};
use crate::moriio::{HttpAddress, Registration, Role};

#[derive(Debug, Clone, Default)]
pub struct Fleet {
    members: BTreeMap<HttpAddress, Member>,
    /// One entry for each member.
    addresses: BTreeMap<InstanceId, HttpAddress>,
    pub gone: GoneInstances,
    pub drains: DrainOrders,
    /// Why pings are being dropped, if any are, in words that name no address.
    pub dropped_pings: Option<String>,
}

impl Fleet {
    pub fn members(&self) -> impl Iterator<Item = &Member> {
        self.members.values()
    }

    pub fn of_role(&self, role: Role) -> impl Iterator<Item = &Member> {
        self.members().filter(move |member| member.instance.registration.role == role)
    }

    pub fn serving(&self, role: Role) -> impl Iterator<Item = &Arc<Instance>> {
        self.of_role(role).filter(|member| member.is_serving()).map(|member| &member.instance)
    }

    pub fn at(&mut self, address: &HttpAddress) -> Option<&mut Member> {
        self.members.get_mut(address)
    }

    pub fn named(&self, name: EngineKey) -> Option<&Member> {
        self.members().find(|member| member.instance.key == name)
    }

    /// Notes another replica's order. If it is the latest, gives the member that must follow it.
    pub fn hear_drain(&mut self, order: DrainOrder) -> Option<Arc<Instance>> {
        self.drains.hear(order).then_some(())?;
        if let Some(gone) = self.gone.named(order.engine) {
            gone.drained = order.service.is_drained();
        }
        Some(self.named(order.engine)?.instance.clone())
    }

    /// Those that an operator ordered, of members and of instances that have gone.
    pub fn saved_drains(&self, now: Instant) -> Vec<SavedDrain> {
        let members = self.members.iter().filter(|(_, member)| member.draining);
        let members = members.map(|(address, x)| (address, x.instance.registration.role));
        let gone = self.gone.listed(now).filter(|(_, gone)| gone.drained);
        let all = members.chain(gone.map(|(address, gone)| (address, gone.role)));
        all.filter_map(|(address, role)| self.drains.saved(address, role)).collect()
    }

    /// It must come before the first member.
    pub fn restore_drain(&mut self, drain: SavedDrain, now: Instant) {
        self.drains.restore(&drain);
        self.gone.add(drain.address, Gone { role: drain.role, last_seen: now, drained: true });
    }

    /// The member that `instance` stands for, unless a later ping has replaced it.
    pub fn member(&mut self, instance: &Instance) -> Option<&mut Member> {
        self.at(&instance.registration.http).filter(|member| member.instance.id == instance.id)
    }

    /// Notes a ping that repeats the last one. False if it says something new.
    pub fn refresh(&mut self, ping: &Registration, now: Instant) -> bool {
        let same = self.at(&ping.http).filter(|member| member.instance.registration == *ping);
        same.map(|member| member.last_ping = now).is_some()
    }

    pub fn has_room_for(&self, address: &HttpAddress, max_instances: usize) -> bool {
        self.members.len() < max_instances || self.members.contains_key(address)
    }

    /// Adds an instance, in place of an earlier one at its address.
    pub fn register(&mut self, instance: Arc<Instance>, now: Instant) {
        let address = instance.registration.http.clone();
        let earlier = self.members.get(&address);
        if let Some(earlier) = earlier {
            self.addresses.remove(&earlier.instance.id);
        }
        self.addresses.insert(instance.id, address.clone());
        let was_drained = self.gone.take(&address).is_some_and(|gone| gone.drained)
            || self.drains.is_drained(EngineKey::at(&address));
        let mut member = Member::new(instance, earlier, now);
        member.draining |= was_drained;
        self.members.insert(address, member);
    }

    pub fn forget(&mut self, id: InstanceId) {
        let Some(address) = self.addresses.remove(&id) else { return };
        let Some(member) = self.members.remove(&address) else { return };
        let role = member.instance.registration.role;
        self.gone
            .add(address, Gone { role, last_seen: member.last_seen(), drained: member.draining });
    }

    /// Whether another serving instance could do the work of this one.
    pub fn has_stand_in(&self, instance: &Instance) -> bool {
        let role = instance.registration.role;
        let pairs = |other: &Instance| match role {
            Role::Prefill => {
                self.serving(Role::Decode).any(|decode| mismatch(other, decode).is_none())
            }
            Role::Decode => {
                self.serving(Role::Prefill).any(|prefill| mismatch(prefill, other).is_none())
            }
        };
        let others = || self.serving(role).filter(|other| other.id != instance.id);
        // Finding a partner takes a pass over the other role, so the model is checked first.
        let is_covered = |model| others().any(|other| other.may_serve(model) && pairs(other));
        others().any(|other| pairs(other)) && instance.model_names().all(is_covered)
    }

    /// The models on offer, if `model` is certainly not among them.
    pub fn alternatives_to(&self, model: &str) -> Option<Vec<&str>> {
        let instances = || self.members().map(|member| &member.instance);
        // An instance that has never answered may turn out to serve it.
        let unknown = instances().next().is_none() || instances().any(|x| x.may_serve(model));
        let models = instances().flat_map(|x| x.profile.models.iter().flatten());
        let bases = models.filter(|model| model.parent.is_none()).map(|model| model.id.as_str());
        (!unknown).then(|| bases.collect::<BTreeSet<_>>().into_iter().collect())
    }
}
