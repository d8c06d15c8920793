//! Which instances are down or hung, and when a request had better leave one.
//!
//! Large engines stand still for tens of seconds in normal service, often all at once. So a request
//! leaves a silent instance only while another of its role is seen to work.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::{Duration, Instant};

use super::pairs::Cause;
use super::watchdog::{OwedLeg, Watchdog};
use crate::fleet::{Health, Instance, InstanceId, Member, Outage, RankId, RankRef};
use crate::moriio::Role;

/// A silence that a probe finds may have begun this long after the last healthy one.
const TO_NEXT_PROBE: Duration = Duration::from_secs(1);

/// Why an attempt is waiting in vain.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Loss {
    /// Its instance of this role has shown no progress since then.
    Hung(Role, Instant),
    Down(Role),
    /// A check has put its pair out.
    Pair(Cause),
    /// Its WRITE decode is free to start it, and no KV has crossed the link since the hand-off.
    Push,
}

/// What one instance has been sent and has not finished.
#[derive(Default)]
pub struct Owed {
    pub legs: Vec<OwedLeg>,
    /// A client's request could go elsewhere.
    pub may_move: bool,
}

#[derive(Debug)]
struct WatchedInstance {
    instance: Arc<Instance>,
    is_serving: bool,
    /// What its `/health` says.
    outage: Option<Loss>,
    died: Option<Instant>,
    may_move: bool,
    /// At the last look.
    was_hung: bool,
    watchdog: Watchdog,
}

impl WatchedInstance {
    fn role(&self) -> Role {
        self.instance.registration.role
    }

    fn loss(&self) -> Option<Loss> {
        let hung = self.watchdog.hung_since().map(|since| Loss::Hung(self.role(), since));
        self.outage.filter(|x| matches!(x, Loss::Down(_))).or(hung).or(self.outage)
    }

    /// One that cannot be checked has the benefit of the doubt.
    fn is_witness(&self, since: Instant, now: Instant) -> bool {
        let can_be_checked = self.instance.serves_alone() && !self.watchdog.refuses_checks();
        self.is_serving
            && self.loss().is_none()
            && (!can_be_checked || self.watchdog.has_outlasted(since, now))
    }
}

#[derive(Debug, Default)]
pub struct Silences(BTreeMap<InstanceId, WatchedInstance>);

impl Silences {
    pub fn sync_member(&mut self, member: &Member) {
        let instance = member.instance.clone();
        let role = instance.registration.role;
        let outage = match member.health {
            // One huge prompt can block an API server for as long.
            Health::Down(Outage::Silent) => {
                Some(Loss::Hung(role, member.last_healthy() + TO_NEXT_PROBE))
            }
            Health::Down(_) => Some(Loss::Down(role)),
            _ => None,
        };
        let earlier = self.0.remove(&instance.id).filter(|x| x.died == member.died);
        let (may_move, was_hung, watchdog) =
            earlier.map(|x| (x.may_move, x.was_hung, x.watchdog)).unwrap_or_default();
        let (is_serving, died) = (member.is_serving(), member.died);
        self.0.insert(
            instance.id,
            WatchedInstance { instance, is_serving, outage, died, may_move, was_hung, watchdog },
        );
    }

    pub fn remove_member(&mut self, id: InstanceId) {
        self.0.remove(&id);
    }

    pub fn watchdog(&self, id: InstanceId) -> Option<&Watchdog> {
        Some(&self.0.get(&id)?.watchdog)
    }

    pub fn watchdog_mut(&mut self, id: InstanceId) -> Option<&mut Watchdog> {
        Some(&mut self.0.get_mut(&id)?.watchdog)
    }

    /// `None` unless it is hung or down.
    pub fn loss(&self, id: InstanceId) -> Option<Loss> {
        self.0.get(&id)?.loss()
    }

    /// The same, but for a silence that may be the whole fleet's.
    pub fn own_loss(&self, id: InstanceId, now: Instant) -> Option<Loss> {
        self.loss(id).filter(|loss| match *loss {
            Loss::Hung(role, since) => {
                self.0.values().any(|x| x.role() == role && x.is_witness(since, now))
            }
            _ => true,
        })
    }

    pub fn has_losses(&self) -> bool {
        self.0.values().any(|x| x.loss().is_some())
    }

    pub fn has_silent_instance(&self) -> bool {
        self.0.values().any(|x| x.watchdog.wants_report())
    }

    pub fn has_hopeless_instance(&self, now: Instant) -> bool {
        self.0.values().any(|x| x.is_serving && x.watchdog.is_beyond_hope(now))
    }

    /// `time_for` is how long a rank may take over some tokens. True if any instance is hung.
    pub fn look(
        &mut self,
        mut owed: BTreeMap<InstanceId, Owed>,
        time_for: impl Fn(RankId, u64) -> Duration,
        now: Instant,
    ) -> bool {
        for (&id, watched) in &mut self.0 {
            let Owed { legs, may_move } = owed.remove(&id).unwrap_or_default();
            let (role, name) = (watched.role().name(), watched.instance.name());
            let legs = if watched.outage.is_some() { &[][..] } else { &legs };
            let (watchdog, serves_alone) = (&mut watched.watchdog, watched.instance.serves_alone());
            watchdog.look(
                legs,
                serves_alone,
                |rank, x| time_for(RankId { instance: id, rank }, x),
                now,
            );
            watched.may_move = may_move;
            match (
                std::mem::replace(&mut watched.was_hung, watchdog.hung_since().is_some()),
                watchdog.hung_since(),
            ) {
                (false, Some(since)) => tracing::warn!(
                    "{role} {name} has had work and shown no progress for {:.0?}, so it gets no \
                     more. See its log, and restart it if it has hung",
                    now.saturating_duration_since(since)
                ),
                (true, None) => tracing::info!("{role} {name} is used again"),
                _ => {}
            }
        }
        self.0.values().any(|x| x.was_hung)
    }

    /// A rank to check: of an instance that is silent, or of another that could take its requests.
    pub fn take_check(&mut self, now: Instant) -> Option<RankRef> {
        let needs_witness = |role| {
            let is_silent = |x: &WatchedInstance| {
                x.watchdog.is_suspect() || matches!(x.outage, Some(Loss::Hung(..)))
            };
            self.0.values().any(|x| x.role() == role && x.may_move && is_silent(x))
        };
        let [of_prefills, of_decodes] = [Role::Prefill, Role::Decode].map(needs_witness);
        let mut able = self.0.values_mut().filter(|x| x.is_serving && x.instance.serves_alone());
        able.find_map(|x| {
            let as_witness = if x.role() == Role::Prefill { of_prefills } else { of_decodes };
            let is_due = x.watchdog.take_check(as_witness, now);
            is_due.then(|| RankRef { instance: x.instance.clone(), rank: 0 })
        })
    }
}
