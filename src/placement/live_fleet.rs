//! The fleet behind a lock. Every change that matters to routing reaches the scheduler as an event.

use std::sync::Arc;
use std::time::{Duration, Instant, SystemTime};

use parking_lot::Mutex;
use tokio::sync::watch;

use super::Placer;
use crate::fleet::{
    DrainOrder, EngineKey, Fleet, Gone, Health, Instance, Member, SavedDrain, Service, why_no_pair,
};
use crate::moriio::{HttpAddress, Registration};
use crate::schedule::Event;
use crate::telemetry::log_state_change;

/// An instance that takes longer to list its models keeps its old list for now.
const WAIT_FOR_MODELS: Duration = Duration::from_secs(2);
const CHECK_MODELS_EVERY: Duration = Duration::from_millis(10);

pub struct LiveFleet {
    /// Locked before the scheduler, when both are.
    fleet: Mutex<Fleet>,
    placer: Arc<Placer>,
    /// Changes whenever the lists of models are wanted afresh.
    models_wanted: watch::Sender<()>,
}

impl LiveFleet {
    pub fn new(placer: Arc<Placer>) -> Arc<Self> {
        Arc::new(Self { fleet: Mutex::default(), placer, models_wanted: watch::Sender::new(()) })
    }

    pub fn read<R>(&self, query: impl FnOnce(&Fleet) -> R) -> R {
        query(&self.fleet.lock())
    }

    /// `None` if the instance is no longer registered.
    pub fn read_member<R>(
        &self,
        instance: &Instance,
        query: impl FnOnce(&Member) -> R,
    ) -> Option<R> {
        self.fleet.lock().member(instance).map(|member| query(member))
    }

    pub fn member_at(&self, address: &HttpAddress) -> Option<Member> {
        self.fleet.lock().at(address).cloned()
    }

    /// Notes a ping that repeats the last one. False if it says something new.
    pub fn refresh(&self, ping: &Registration) -> bool {
        self.fleet.lock().refresh(ping, Instant::now())
    }

    /// Adds an instance, in place of an earlier one at its address.
    pub fn register(&self, instance: &Arc<Instance>) {
        let mut fleet = self.fleet.lock();
        if let Some(earlier) = fleet.at(&instance.registration.http) {
            self.placer.apply(Event::MemberRemoved(earlier.instance.id));
        }
        fleet.register(instance.clone(), Instant::now());
        if let Some(member) = fleet.member(instance) {
            self.placer.apply(Event::MemberChanged(member));
        }
    }

    pub fn forget(&self, instance: &Instance) {
        let mut fleet = self.fleet.lock();
        fleet.forget(instance.id);
        self.placer.apply(Event::MemberRemoved(instance.id));
    }

    /// Drains or resumes an instance that has been forgotten, for when it comes back.
    pub fn set_gone_drained(&self, address: &HttpAddress, drained: bool) -> Option<Gone> {
        let mut fleet = self.fleet.lock();
        let gone = fleet.gone.at(address)?;
        gone.drained = drained;
        let gone = *gone;
        let service = if drained { Service::Drained } else { Service::Resumed };
        self.record_order(&mut fleet, EngineKey::at(address), service);
        Some(gone)
    }

    /// Takes back a drain that was no operator's order. Any that is one stands.
    pub fn undo_own_drain(&self, address: &HttpAddress) {
        let mut fleet = self.fleet.lock();
        let is_ordered = fleet.drains.is_drained(EngineKey::at(address));
        fleet.gone.at(address).into_iter().for_each(|gone| gone.drained = is_ordered);
        if let Some(instance) = fleet.at(address).map(|member| member.instance.clone()) {
            self.change_locked(&mut fleet, &instance, |member| member.draining = is_ordered);
        }
    }

    /// Drains or resumes a member on every replica, in one step with a condition.
    pub fn order_drain_if(
        &self,
        instance: &Instance,
        condition: impl FnOnce(&Fleet) -> bool,
        service: Service,
    ) -> Option<Member> {
        let mut fleet = self.fleet.lock();
        condition(&fleet).then_some(())?;
        let member =
            self.change_locked(&mut fleet, instance, |member| member.set_service(service))?;
        self.record_order(&mut fleet, instance.key, service);
        Some(member)
    }

    fn record_order(&self, fleet: &mut Fleet, engine: EngineKey, service: Service) {
        let since_1970 = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default();
        fleet.drains.give(engine, service, since_1970.as_millis() as u64);
        self.placer.wake_sender();
    }

    pub fn restore_drains(&self, drains: Vec<SavedDrain>) {
        let mut fleet = self.fleet.lock();
        drains.into_iter().for_each(|drain| fleet.restore_drain(drain, Instant::now()));
    }

    /// The drains that stand only because an earlier run saved them.
    pub fn restored_drains(&self) -> Vec<SavedDrain> {
        let fleet = self.fleet.lock();
        let mut drains = fleet.saved_drains(Instant::now());
        drains.retain(|drain| fleet.drains.is_restored(&drain.address));
        drains
    }

    /// Unless an operator has given the order again since.
    pub fn undo_restored_drain(&self, address: &HttpAddress) {
        let mut fleet = self.fleet.lock();
        if !fleet.drains.is_restored(address) {
            return;
        }
        self.record_order(&mut fleet, EngineKey::at(address), Service::Resumed);
        fleet.gone.take(address);
        if let Some(instance) = fleet.at(address).map(|member| member.instance.clone()) {
            self.change_locked(&mut fleet, &instance, |member| {
                member.set_service(Service::Resumed)
            });
        }
    }

    pub fn take_untold_drains(&self) -> Vec<DrainOrder> {
        self.fleet.lock().drains.take_untold()
    }

    pub fn hear_drain(&self, order: DrainOrder) {
        let mut fleet = self.fleet.lock();
        if let Some(instance) = fleet.hear_drain(order) {
            self.change_locked(&mut fleet, &instance, |member| member.set_service(order.service));
        }
    }

    pub fn set_dropped_pings(&self, why: Option<String>) {
        self.fleet.lock().dropped_pings = why;
    }

    /// Why a request has no pair, without naming addresses.
    pub fn why_no_pair(&self, model: Option<&str>) -> String {
        let fault = self.placer.read(|scheduler| scheduler.health().worst_fault(Instant::now()));
        self.read(|fleet| why_no_pair(fleet, model, fault))
    }

    /// Changes a member if it is still registered, and logs its new state.
    pub fn change_member(&self, instance: &Instance, change: impl FnOnce(&mut Member)) {
        self.change_member_if(instance, |_| true, change);
    }

    /// The same, in one step with a condition. Gives the changed member.
    pub fn change_member_if(
        &self,
        instance: &Instance,
        condition: impl FnOnce(&Fleet) -> bool,
        change: impl FnOnce(&mut Member),
    ) -> Option<Member> {
        let mut fleet = self.fleet.lock();
        condition(&fleet).then(|| self.change_locked(&mut fleet, instance, change))?
    }

    fn change_locked(
        &self,
        fleet: &mut Fleet,
        instance: &Instance,
        change: impl FnOnce(&mut Member),
    ) -> Option<Member> {
        let member = fleet.member(instance)?;
        let before = member.clone();
        change(member);
        let routing = |x: &Member| (x.is_serving(), x.health, x.died, Arc::as_ptr(&x.instance));
        if routing(&before) != routing(member) {
            self.placer.apply(Event::MemberChanged(member));
        }
        log_state_change(&before, member);
        Some(member.clone())
    }

    /// For an instance's monitor, which lists its models again at each change.
    pub fn models_wanted(&self) -> watch::Receiver<()> {
        self.models_wanted.subscribe()
    }

    /// Returns when every healthy instance has been asked for its models since this call.
    pub async fn refresh_models(&self) {
        let wanted = Instant::now();
        self.models_wanted.send_replace(());
        let is_stale = |x: &Member| x.health == Health::Healthy && x.models_asked < wanted;
        while self.read(|fleet| fleet.members().any(is_stale)) && wanted.elapsed() < WAIT_FOR_MODELS
        {
            tokio::time::sleep(CHECK_MODELS_EVERY).await;
        }
    }
}
