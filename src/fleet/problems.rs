//! What is wrong with the fleet, for its operator: one line for each mistake, with its cure.

use std::collections::{BTreeMap, BTreeSet};

use super::no_pair::{LOAD_ON_BOTH, NAME_ON_BOTH, ROLES, explain, missing_roles, other};
use super::pairing::Obstacle;
use super::{Fleet, Instance, InstanceId, Member, collects_from_any_rank, mismatch};
use crate::moriio::Role;

const MOST_NAMED: usize = 3;

#[derive(Debug)]
pub struct Problem {
    /// Who has it. This can change while the problem lasts.
    subject: String,
    /// The mistake and its cure.
    pub cause: String,
    /// A fleet that is starting as it should has it too, for a while.
    pub may_pass: bool,
}

impl Problem {
    fn new(subject: String, cause: impl Into<String>) -> Self {
        Self { subject, cause: cause.into(), may_pass: false }
    }

    pub fn line(&self) -> String {
        match self.subject.is_empty() {
            true => self.cause.clone(),
            false => format!("{}: {}", self.subject, self.cause),
        }
    }
}

/// Such as "a, b, c and 13 more".
pub fn name_a_few<T: Into<String>>(names: impl IntoIterator<Item = T>) -> String {
    let mut names = names.into_iter();
    let mut shown: Vec<String> = names.by_ref().take(MOST_NAMED).map(Into::into).collect();
    let last = match names.count() {
        0 => shown.pop().unwrap_or_default(),
        more => format!("{more} more"),
    };
    if shown.is_empty() { last } else { format!("{} and {last}", shown.join(", ")) }
}

fn label(instance: &Instance) -> String {
    format!("{} {}", instance.registration.role.name(), instance.name())
}

fn grouped<K: Ord, V>(entries: impl Iterator<Item = (K, V)>) -> BTreeMap<K, Vec<V>> {
    let mut groups = BTreeMap::<K, Vec<V>>::new();
    entries.for_each(|(key, value)| groups.entry(key).or_default().push(value));
    groups
}

/// It has pinged, and cannot be used. One that is down or drained shows that in its state.
fn is_stuck(member: &Member) -> bool {
    matches!(member.state().0, "starting" | "unusable")
}

/// The serving instances of one role, by model, so that a partner is found with no search.
struct RoleMembers<'a> {
    all: Vec<&'a Instance>,
    /// Under `None` are those whose models are unknown.
    by_model: BTreeMap<Option<&'a str>, Vec<&'a Instance>>,
}

impl<'a> RoleMembers<'a> {
    fn of(fleet: &'a Fleet, role: Role) -> Self {
        let all: Vec<&Instance> = fleet.serving(role).map(|x| &**x).collect();
        let listed = all.iter().flat_map(|x| x.model_names().map(move |name| (Some(name), *x)));
        let unknown = all.iter().filter(|x| x.profile.models.is_none()).map(|x| (None, *x));
        Self { by_model: grouped(listed.chain(unknown)), all }
    }

    /// What keeps `instance` from the nearest that it has to a partner here, if it has none.
    fn obstacle_to(&self, instance: &'a Instance) -> Option<(Obstacle, &'a Instance)> {
        let names = instance.model_names().map(Some).chain([None]);
        let sharing = names.filter_map(|name| self.by_model.get(&name));
        let mut groups: Vec<_> = sharing.collect();
        if groups.is_empty() || instance.profile.models.is_none() {
            groups = vec![&self.all];
        }
        let mut nearest: Option<(Obstacle, &Instance)> = None;
        for partner in groups.into_iter().flatten() {
            let obstacle = match instance.registration.role {
                Role::Prefill => Obstacle::between(instance, partner),
                Role::Decode => Obstacle::between(partner, instance),
            }?;
            nearest = nearest.filter(|(least, _)| *least <= obstacle).or(Some((obstacle, partner)));
        }
        nearest
    }

    fn lacks(&self, model: &'a str) -> bool {
        !self.all.is_empty() && [None, Some(model)].iter().all(|x| !self.by_model.contains_key(x))
    }
}

impl Fleet {
    /// The serving instances that can pair with none of the other role, though that role serves.
    /// Each comes with the nearest that it has to a partner.
    fn obstacles(&self) -> impl Iterator<Item = (Obstacle, (&Instance, &Instance))> {
        ROLES.into_iter().flat_map(|role| {
            let others = RoleMembers::of(self, other(role));
            self.serving(role).filter_map(move |x| {
                others.obstacle_to(x).map(|(obstacle, nearest)| (obstacle, (&**x, nearest)))
            })
        })
    }

    pub fn unpaired(&self) -> BTreeSet<InstanceId> {
        self.obstacles().map(|(_, (instance, _))| instance.id).collect()
    }

    pub fn problems(&self) -> Vec<Problem> {
        let mut problems = Vec::from_iter(self.absent_roles());
        problems.extend(self.stuck_members());
        let mut unpaired = BTreeSet::new();
        for (obstacle, pairs) in grouped(self.obstacles()) {
            unpaired.extend(pairs.iter().map(|(x, _)| x.id));
            problems.push(cannot_pair(obstacle, &pairs));
        }
        problems.extend(ROLES.into_iter().flat_map(|role| self.one_sided_names(role, &unpaired)));
        problems.extend(self.shared_handshake_ports());
        problems.extend(self.unread_ranks());
        problems.extend(self.unused_nodes());
        problems
    }

    /// A role whose instances are stuck, or whose pings are dropped, gets that line instead.
    fn absent_roles(&self) -> Option<Problem> {
        let is_absent = |role: &Role| {
            let mut members = self.members().filter(|x| x.may_be(*role)).peekable();
            let is_dropped = members.peek().is_none() && self.dropped_pings.is_some();
            !is_dropped && !members.any(|x| x.is_serving() || is_stuck(x))
        };
        let roles: Vec<_> = ROLES.into_iter().filter(is_absent).collect();
        let cause = missing_roles(self, &roles, None)?;
        Some(Problem { subject: String::new(), cause, may_pass: true })
    }

    fn stuck_members(&self) -> impl Iterator<Item = Problem> {
        let members = ROLES.into_iter().flat_map(|role| self.of_role(role));
        let stuck = members.filter(|member| is_stuck(member));
        let groups = grouped(stuck.map(|x| ((x.state().0, explain(x)), label(&x.instance))));
        groups.into_iter().map(|((state, cause), names)| {
            let verb = if names.len() == 1 { "is" } else { "are" };
            let subject = format!("{} {verb} {state}", name_a_few(names));
            Problem { subject, cause, may_pass: state == "starting" }
        })
    }

    /// The adapters and aliases that only `role` has, on instances that do pair.
    fn one_sided_names(&self, role: Role, unpaired: &BTreeSet<InstanceId>) -> Vec<Problem> {
        let others = RoleMembers::of(self, other(role));
        let paired = self.serving(role).filter(|x| !unpaired.contains(&x.id));
        let models = paired.flat_map(|x| x.profile.models.iter().flatten());
        let lacking = models.filter(|model| others.lacks(&model.id));
        let names: BTreeSet<_> = lacking.map(|x| (x.parent.is_some(), x.id.as_str())).collect();
        let problem = |(is_adapter, names): (bool, Vec<&str>)| {
            let (kind, cure) =
                if is_adapter { ("LoRA adapter", LOAD_ON_BOTH) } else { ("model", NAME_ON_BOTH) };
            let plural = if names.len() == 1 { "" } else { "s" };
            let names = name_a_few(names.iter().map(|name| format!("`{name}`")));
            let (role, other) = (role.name(), other(role).name());
            let cause = format!("on a {role} instance and on no {other} instance; {cure}");
            Problem::new(format!("{kind}{plural} {names}"), cause)
        };
        grouped(names.into_iter()).into_iter().map(problem).collect()
    }

    /// The second engine to bind a port waits for its listener for ever, and pings meanwhile.
    fn shared_handshake_ports(&self) -> Option<Problem> {
        let running = self.members().filter(|x| !x.is_down()).map(|x| &x.instance);
        let ports = running.filter(|x| x.topology.hosts().len() == 1).flat_map(|instance| {
            let kv = &instance.registration.kv;
            let base = u32::from(kv.handshake.get());
            let offsets = instance.topology.port_offsets(0);
            offsets.map(move |offset| ((kv.host.as_str(), base + offset), instance))
        });
        let shared = grouped(ports).into_values().filter(|owners| owners.len() > 1);
        let names: BTreeSet<_> = shared.flatten().map(|x| label(x)).collect();
        let cause = "their handshake ports overlap on one host; each rank takes a port, counting up \
                     from handshake_port, so set each engine's far enough from the others'";
        (!names.is_empty()).then(|| Problem::new(name_a_few(names), cause))
    }

    fn unused_nodes(&self) -> Vec<Problem> {
        let cause = |x: &Instance| match x.has_server_a_node() {
            _ if x.ranks == x.topology.dp_size() => None,
            true if x.topology.is_complete() => {
                Some("the other nodes' HTTP servers do not answer; start each on the head's --port")
            }
            true => Some(
                "each node has its own HTTP server, and only the head pings; list the hosts in an \
                 [[instance]] table",
            ),
            false if x.ranks < x.topology.located_ranks() || x.topology.is_complete() => None,
            false if x.capabilities.multi_pod_dp => Some(
                "the nodes of the others are unknown; start each node with --kv-events-config \
                 '{\"enable_kv_cache_events\":true,\"endpoint\":\"tcp://*:0\"}', or list the hosts \
                 in an [[instance]] table",
            ),
            false => Some(
                "the nodes of the others are unknown; list the hosts in an [[instance]] table. Several \
                 need vLLM 0.28",
            ),
        };
        let serving = ROLES.into_iter().flat_map(|role| self.serving(role));
        let short =
            serving.filter_map(|x| Some(((x.ranks, x.topology.dp_size(), cause(x)?), label(x))));
        let problem = |((used, all, cause), names)| {
            Problem::new(
                name_a_few::<String>(names),
                format!("only {used} of {all} DP ranks are used, as {cause}"),
            )
        };
        grouped(short).into_iter().map(problem).collect()
    }

    fn unread_ranks(&self) -> Option<Problem> {
        let wide: Vec<_> = self.serving(Role::Prefill).filter(|x| x.ranks > 1).collect();
        let old = self.serving(Role::Decode).filter(|decode| {
            !collects_from_any_rank(decode) && wide.iter().any(|x| mismatch(x, decode).is_none())
        });
        let names: Vec<_> = old.map(|x| label(x)).collect();
        let cause = "only prefill's DP rank 0 is used, as READ needs vLLM 0.27 for the others; \
                     upgrade, or use WRITE";
        (!names.is_empty()).then(|| Problem::new(name_a_few(names), cause))
    }
}

fn cannot_pair(obstacle: Obstacle, pairs: &[(&Instance, &Instance)]) -> Problem {
    let names = |role| {
        let of_role = pairs.iter().map(|(x, _)| x).filter(|x| x.registration.role == role);
        let names = name_a_few(of_role.map(|x| format!("{} ({})", label(x), obstacle.side_of(x))));
        match pairs.first().filter(|_| names.is_empty()) {
            Some((_, nearest)) => format!("any {} ({})", role.name(), obstacle.side_of(nearest)),
            None => names,
        }
    };
    let first = pairs.first().map_or(Role::Prefill, |(x, _)| x.registration.role);
    let subject = format!("{} cannot pair with {}", names(first), names(other(first)));
    Problem {
        may_pass: obstacle == Obstacle::UnreadLayouts,
        ..Problem::new(subject, obstacle.and_cure())
    }
}

#[cfg(test)]
mod tests {
    use std::time::Instant;

    use super::super::test_instance;
    use super::*;
    use crate::moriio::Mode;

    /// Each is a role, a mode, a TP size and a handshake port.
    fn lines(engines: impl IntoIterator<Item = (Role, Mode, u32, u16)>) -> Vec<String> {
        let (mut fleet, now) = (Fleet::default(), Instant::now());
        for (number, (role, mode, tp, handshake)) in (0..).zip(engines) {
            let instance = test_instance(number, role, "0.35.0", |ping| {
                (ping.mode, ping.tp_size) = (mode, tp);
                ping.kv.handshake = handshake.try_into().unwrap();
            });
            let address = instance.registration.http.clone();
            fleet.register(instance.into(), now);
            fleet.at(&address).unwrap().record_healthy(now);
        }
        fleet.problems().iter().map(Problem::line).collect()
    }

    #[test]
    fn a_mistake_is_one_line_that_names_only_those_with_no_partner() {
        let sound = (0..16).map(|n| (ROLES[n % 2], Mode::Read, 1, 100 + n as u16));
        let odd = (0..5).map(|n| (Role::Decode, Mode::Write, 1, 200 + n));
        let found = lines(sound.clone().chain(odd.clone()));
        let subject = "decode 127.0.0.1:8016 (WRITE), decode 127.0.0.1:8017 (WRITE), \
                       decode 127.0.0.1:8018 (WRITE) and 2 more cannot pair with any prefill (READ): ";
        assert!(found.len() == 1 && found[0].starts_with(subject), "{found:?}");
        let their_partner = (Role::Prefill, Mode::Write, 1, 300);
        assert_eq!(lines(sound.chain(odd).chain([their_partner])), [""; 0]);
    }

    #[test]
    fn each_tp_rank_needs_a_handshake_port() {
        for (second, overlaps) in [(6301, 1), (6304, 1), (6305, 0)] {
            let engines = [(Role::Prefill, 6301), (Role::Decode, second)];
            let found = lines(engines.map(|(role, port)| (role, Mode::Read, 4, port)));
            assert_eq!(found.iter().filter(|x| x.contains("overlap")).count(), overlaps);
        }
    }
}
