//! One registered instance, and its health.

use std::sync::Arc;
use std::time::{Duration, Instant};

use super::rivals::{self, Rivals};
use super::{Instance, Service};
use crate::moriio::{Registration, Role};

/// A busy API server can miss a probe or two.
const MISSED_PROBES_TO_FAIL: u32 = 3;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Outage {
    Refused,
    /// `/health` gave this status.
    Unhealthy(u16),
    Silent,
    /// What answers is a moriio-proxy.
    Proxy,
    /// Its node with this index has died. The head does not notice until it is next given work.
    Node(usize),
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Health {
    /// Pings begin minutes before HTTP is up.
    Starting,
    Healthy,
    Down(Outage),
}

fn why_starting(unanswered: Option<Outage>) -> String {
    match unanswered {
        None => "/health has not answered yet".into(),
        Some(Outage::Refused) => "nothing listens on its http_port yet".into(),
        Some(Outage::Silent) => "/health does not answer on its http_port".into(),
        Some(Outage::Unhealthy(code)) => format!("/health gives {code} on its http_port"),
        Some(Outage::Node(_)) => "one of its nodes is gone".into(),
        Some(Outage::Proxy) => "its http_port is the proxy's port".into(),
    }
}

#[derive(Debug, Clone)]
pub struct Member {
    pub instance: Arc<Instance>,
    pub health: Health,
    pub draining: bool,
    /// While it drains, its streams go to other instances if they can.
    pub moves_streams: bool,
    pub last_ping: Instant,
    /// When the engine last showed that it was working. `None` if it counts no work.
    pub last_progress: Option<Instant>,
    /// When it was last found to have died, and so to have lost its blocks.
    pub died: Option<Instant>,
    pub warning: Option<String>,
    /// When it was last asked for its models.
    pub models_asked: Instant,
    /// It has been fit to serve at some time since it registered.
    pub has_served: bool,
    last_healthy: Instant,
    missed_probes: u32,
    /// How the last probe failed, while it is starting.
    unanswered: Option<Outage>,
    rivals: Rivals,
}

impl Member {
    /// `earlier` is the member that it replaces.
    pub(super) fn new(instance: Arc<Instance>, earlier: Option<&Self>, now: Instant) -> Self {
        let mut rivals = Rivals::default();
        if let Some(earlier) = earlier {
            rivals = earlier.rivals.clone();
            rivals.note_replaced(earlier.instance.registration.clone(), earlier.last_ping);
            rivals.remove(&instance.registration);
        }
        Self {
            instance,
            health: Health::Starting,
            draining: earlier.is_some_and(|member| member.draining),
            moves_streams: false,
            last_ping: now,
            last_progress: Some(now),
            died: None,
            warning: None,
            models_asked: now,
            has_served: false,
            last_healthy: now,
            missed_probes: 0,
            unanswered: None,
            rivals,
        }
    }

    pub fn is_serving(&self) -> bool {
        self.health == Health::Healthy && !self.draining && self.instance.defect().is_none()
    }

    /// A state's name, and the reason for it.
    pub fn state(&self) -> (&'static str, Option<String>) {
        let because = |state, reason: &str| (state, Some(reason.to_owned()));
        // A head that has work dies as soon as another of its nodes does.
        let died = |reason: &str| match self.instance.topology.nodes() {
            Some(nodes @ 2..) => because(
                "down",
                &format!("{reason}; any of its {nodes} nodes may have died, so restart them all"),
            ),
            _ => because("down", reason),
        };
        match (self.health, self.instance.defect()) {
            _ if self.rivals.are_back() => {
                because("unusable", "two engines ping with the same http_port")
            }
            (Health::Starting, _) => because("starting", &why_starting(self.unanswered)),
            (Health::Down(Outage::Proxy), _) => because("down", "a proxy answers in its place"),
            (Health::Down(Outage::Node(node)), _) => {
                let host = self.instance.topology.hosts().get(node).map(|x| format!(" {x}"));
                because(
                    "down",
                    &format!("its node{} is gone; restart all its nodes", host.unwrap_or_default()),
                )
            }
            (Health::Down(Outage::Refused), _) => died("it cannot be connected to"),
            (Health::Down(Outage::Silent), _) => because("down", "/health does not answer"),
            (Health::Down(Outage::Unhealthy(code)), _) => died(&format!("/health gives {code}")),
            (Health::Healthy, Some(defect)) => because("unusable", defect),
            (Health::Healthy, None) if self.draining => {
                because("draining", "an operator drained it")
            }
            (Health::Healthy, None) => {
                ("serving", self.warning.clone().or(self.instance.hazard().map(Into::into)))
            }
        }
    }

    /// What to do about the reason that `state` gives, where that does not say.
    pub fn cure(&self) -> Option<&'static str> {
        match (self.health, self.unanswered) {
            _ if self.rivals.are_back() => Some(
                "give each engine its own --port, and the same number as http_port in its \
                 kv_connector_extra_config",
            ),
            (Health::Healthy, _) if self.instance.profile.refused_key.is_some() => {
                Some("set the proxy's --engine-api-key to the engines' --api-key")
            }
            (Health::Healthy | Health::Down(_), _) | (_, None) => None,
            _ if self.instance.is_listed() => Some(
                "unless the engine is still loading, correct the address in its [[instance]] table",
            ),
            (_, Some(Outage::Refused)) => Some(
                "unless the engine is still loading, set http_port in its \
                 kv_connector_extra_config to its --port, and do not limit its --host to loopback",
            ),
            (_, Some(Outage::Silent)) => Some(
                "set http_port in the engine's kv_connector_extra_config to its --port, and check \
                 that the proxy can reach its VLLM_HOST_IP",
            ),
            (_, Some(Outage::Unhealthy(500..) | Outage::Node(_))) => Some("see the engine's log"),
            (_, Some(Outage::Unhealthy(_) | Outage::Proxy)) => {
                Some("set http_port in the engine's kv_connector_extra_config to its own --port")
            }
        }
    }

    /// By its own ping, or by that of a second engine with its address.
    pub(super) fn may_be(&self, role: Role) -> bool {
        self.instance.registration.role == role || self.rivals.claim(role)
    }

    /// Whether a ping that differs from its own is from a second engine, and not from its next run.
    pub fn is_rivalled_by(&self, ping: &Registration, now: Instant) -> bool {
        rivals::is_recent(self.last_ping, now)
            && (self.rivals.are_back() || self.rivals.have(ping, now))
    }

    /// Nothing tells which engine has the port, and a leg that is built from the other's ping can
    /// kill it. So it starts over, once only one of them pings.
    pub fn record_rival(&mut self, ping: Registration, now: Instant) {
        self.rivals.note_back(ping, now);
        self.health = Health::Starting;
    }

    pub fn set_service(&mut self, service: Service) {
        self.draining = service.is_drained();
        self.moves_streams = service == Service::Emptied;
    }

    pub fn record_healthy(&mut self, now: Instant) {
        self.rivals.forget_silent(now);
        if self.rivals.are_back() {
            return;
        }
        self.health = Health::Healthy;
        self.has_served |= self.is_serving();
        self.unanswered = None;
        self.last_healthy = now;
        self.missed_probes = 0;
    }

    pub fn record_outage(&mut self, outage: Outage, now: Instant) {
        self.rivals.forget_silent(now);
        self.unanswered = Some(outage);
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

    pub fn last_healthy(&self) -> Instant {
        self.last_healthy
    }

    pub fn last_seen(&self) -> Instant {
        self.last_ping.max(self.last_healthy)
    }

    /// Either a ping or a healthy probe keeps an instance known.
    pub fn silent_for(&self, now: Instant) -> Duration {
        now.saturating_duration_since(self.last_seen())
    }
}

#[cfg(test)]
mod tests {
    use super::super::{PING_SILENCE, test_instance};
    use super::*;

    fn healthy_member(now: Instant) -> Member {
        let instance = test_instance(1, Role::Decode, "0.35.0", |_| ());
        let mut member = Member::new(instance.into(), None, now);
        member.record_healthy(now);
        member
    }

    #[test]
    fn an_address_is_out_for_as_long_as_two_engines_ping_with_it() {
        let start = Instant::now();
        let decode = healthy_member(start);
        let prefill = test_instance(1, Role::Prefill, "0.35.0", |_| ());
        let mut member = Member::new(prefill.into(), Some(&decode), start);
        member.record_healthy(start);
        assert!(member.is_serving(), "so far, it is a restart");

        let rival = &decode.instance.registration;
        let third_run = Registration { tp_size: 2, ..rival.clone() };
        assert!(member.is_rivalled_by(rival, start) && !member.is_rivalled_by(&third_run, start));
        member.record_rival(rival.clone(), start);
        member.record_healthy(start + PING_SILENCE);
        assert_eq!((member.is_serving(), member.state().0), (false, "unusable"));

        let later = start + 2 * PING_SILENCE;
        assert!(!member.is_rivalled_by(rival, later), "the one that still pings takes over");
        member.record_healthy(later);
        assert!(member.is_serving());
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
