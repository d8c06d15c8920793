//! The registered instances and their health.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::{Duration, Instant};

use super::drains::{DrainOrder, DrainOrders, Service};
use super::gone::{Gone, GoneInstances};
use super::{EngineName, Instance, InstanceId, mismatch, usable_prefill_ranks};
use crate::moriio::{HttpAddress, Registration, Role};

/// A busy API server can miss a probe or two.
const MISSED_PROBES_TO_FAIL: u32 = 3;
const MAX_PROBLEMS: usize = 32;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Outage {
    Refused,
    /// `/health` gave this status.
    Unhealthy(u16),
    Silent,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Health {
    /// Pings begin minutes before HTTP is up.
    Starting,
    Healthy,
    Down(Outage),
}

#[derive(Debug, Clone)]
pub struct Member {
    pub instance: Arc<Instance>,
    pub health: Health,
    pub draining: bool,
    /// While it drains, its streams go to other instances if they can.
    pub moves_streams: bool,
    pub last_ping: Instant,
    /// When the engine last showed that it was working.
    pub last_progress: Instant,
    /// When it was last found to have died, and so to have lost its blocks.
    pub died: Option<Instant>,
    pub warning: Option<String>,
    /// When it was last asked for its models.
    pub models_asked: Instant,
    last_healthy: Instant,
    missed_probes: u32,
}

impl Member {
    pub fn is_serving(&self) -> bool {
        self.health == Health::Healthy && !self.draining && self.instance.defect().is_none()
    }

    /// A state's name, and the reason for it.
    pub fn state(&self) -> (&'static str, Option<String>) {
        let because = |state, reason: &str| (state, Some(reason.to_owned()));
        match (self.health, self.instance.defect()) {
            (Health::Starting, _) => because("starting", "/health has not answered yet"),
            (Health::Down(Outage::Refused), _) => because("down", "it cannot be connected to"),
            (Health::Down(Outage::Silent), _) => because("down", "/health does not answer"),
            (Health::Down(Outage::Unhealthy(code)), _) => {
                because("down", &format!("/health gives {code}"))
            }
            (Health::Healthy, Some(defect)) => because("unusable", defect),
            (Health::Healthy, None) if self.draining => {
                because("draining", "an operator drained it")
            }
            (Health::Healthy, None) => {
                ("serving", self.warning.clone().or(self.instance.hazard().map(Into::into)))
            }
        }
    }

    pub fn set_service(&mut self, service: Service) {
        self.draining = service.is_drained();
        self.moves_streams = service == Service::Emptied;
    }

    pub fn record_healthy(&mut self, now: Instant) {
        self.health = Health::Healthy;
        self.last_healthy = now;
        self.missed_probes = 0;
    }

    pub fn record_outage(&mut self, outage: Outage, now: Instant) {
        self.missed_probes = self.missed_probes.saturating_add(1);
        let tolerated = outage == Outage::Silent && self.missed_probes < MISSED_PROBES_TO_FAIL;
        if tolerated || self.health == Health::Starting {
            return;
        }
        let was_dead = self.is_down() && self.health != Health::Down(Outage::Silent);
        if outage != Outage::Silent && !was_dead {
            self.died = Some(now);
        }
        self.health = Health::Down(outage);
    }

    pub fn is_down(&self) -> bool {
        matches!(self.health, Health::Down(_))
    }

    pub fn last_seen(&self) -> Instant {
        self.last_ping.max(self.last_healthy)
    }

    /// Either a ping or a healthy probe keeps an instance known.
    pub fn silent_for(&self, now: Instant) -> Duration {
        now.saturating_duration_since(self.last_seen())
    }
}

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

    pub fn serving(&self, role: Role) -> impl Iterator<Item = &Arc<Instance>> {
        let serving = self.members().filter(|member| member.is_serving());
        serving.map(|member| &member.instance).filter(move |x| x.registration.role == role)
    }

    pub fn at(&mut self, address: &HttpAddress) -> Option<&mut Member> {
        self.members.get_mut(address)
    }

    pub fn named(&self, name: EngineName) -> Option<&Member> {
        self.members().find(|member| EngineName::of(&member.instance) == name)
    }

    /// Notes a sibling's order. If it is the latest, gives the member that must follow it.
    pub fn hear_drain(&mut self, order: DrainOrder) -> Option<Arc<Instance>> {
        self.drains.hear(order).then_some(())?;
        if let Some(gone) = self.gone.named(order.engine) {
            gone.drained = order.service.is_drained();
        }
        Some(self.named(order.engine)?.instance.clone())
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
            || self.drains.is_drained(EngineName::at(&address));
        let member = Member {
            instance,
            health: Health::Starting,
            draining: was_drained || earlier.is_some_and(|member| member.draining),
            moves_streams: false,
            last_ping: now,
            last_progress: now,
            died: None,
            warning: None,
            models_asked: now,
            last_healthy: now,
            missed_probes: 0,
        };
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

    /// What keeps pairs from forming, or from using every rank.
    pub fn problems(&self) -> Vec<String> {
        let mut problems = BTreeSet::new();
        let decodes: Vec<_> = self.serving(Role::Decode).collect();
        for prefill in self.serving(Role::Prefill) {
            if problems.len() >= MAX_PROBLEMS {
                break;
            }
            for decode in &decodes {
                let rank_0_only = (usable_prefill_ranks(prefill, decode) < prefill.ranks)
                    .then_some(
                        "only prefill's DP rank 0 is used, as READ needs vLLM 0.27 for the others",
                    );
                let reason = mismatch(prefill, decode).or(rank_0_only);
                if let Some(reason) = reason.filter(|_| problems.len() < MAX_PROBLEMS) {
                    problems.insert(format!("{} and {}: {reason}", prefill.name(), decode.name()));
                }
            }
        }
        self.missing_role(None).into_iter().chain(problems).collect()
    }

    fn missing_role(&self, model: Option<&str>) -> Option<String> {
        let missing =
            |role| !self.serving(role).any(|x| model.is_none_or(|name| x.may_serve(name)));
        let roles: Vec<Role> =
            [Role::Prefill, Role::Decode].into_iter().filter(|r| missing(*r)).collect();
        let names: Vec<&str> = roles.iter().map(|role| role.name()).collect();
        let idle = self.members().filter(|member| !member.is_serving());
        let mut idle = idle.filter(|member| roles.contains(&member.instance.registration.role));
        let mut gone = self.gone.roles();
        let cause = match idle.next().map(Member::state) {
            Some((state, reason)) => format!("one is {state}: {}", reason.unwrap_or_default()),
            None if gone.any(|role| roles.contains(&role)) => "one has died or stopped".into(),
            None => "none has registered; check proxy_ip and proxy_ping_port on the engines".into(),
        };
        (!roles.is_empty())
            .then(|| format!("no {} instance is serving ({cause})", names.join(" or ")))
    }

    /// Why a request has no pair, without naming addresses. `fault` is what keeps serving
    /// instances from working together, if anything does.
    pub fn why_no_pair(&self, model: Option<&str>, fault: Option<&str>) -> String {
        let mismatched = || {
            let mut prefills = self.serving(Role::Prefill);
            let reason =
                prefills.find_map(|p| self.serving(Role::Decode).find_map(|d| mismatch(p, d)));
            reason.map(|reason| format!("the prefill and decode instances cannot pair: {reason}"))
        };
        let reason = self.missing_role(model).or(fault.map(Into::into)).or_else(mismatched);
        reason.unwrap_or_else(|| "the instances that were asked for are not serving".into())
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

#[cfg(test)]
mod tests {
    use super::super::test_instance;
    use super::*;

    fn healthy_member(now: Instant) -> Member {
        let mut fleet = Fleet::default();
        fleet.register(test_instance(1, Role::Decode, "0.35.0", |_| ()).into(), now);
        let mut member = fleet.members().next().unwrap().clone();
        member.record_healthy(now);
        member
    }

    #[test]
    fn a_slow_probe_is_tolerated_and_a_refusal_is_not() {
        let mut slow = healthy_member(Instant::now());
        let mut refused = slow.clone();
        refused.record_outage(Outage::Refused, Instant::now());
        assert_eq!((refused.is_serving(), refused.died.is_some()), (false, true));
        let serving = [(); 3].map(|()| {
            slow.record_outage(Outage::Silent, Instant::now());
            slow.is_serving()
        });
        assert_eq!((serving, slow.died), ([true, true, false], None));
    }

    #[test]
    fn probes_keep_an_instance_whose_pings_have_stalled() {
        let start = Instant::now();
        let mut member = healthy_member(start);
        member.record_healthy(start + Duration::from_secs(600));
        assert_eq!(member.silent_for(start + Duration::from_secs(601)), Duration::from_secs(1));
    }
}
