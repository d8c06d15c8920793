//! The state that every part of a running proxy shares.

use std::sync::{Arc, OnceLock};
use std::time::Instant;

use parking_lot::{Mutex, MutexGuard};
use tokio::sync::watch;
use tokio_util::task::TaskTracker;

use crate::config::{Config, Settings};
use crate::discovery::Rejections;
use crate::dispatch::{Notifier, Placer, RetryBudget, StoredResponses};
use crate::fleet::{AddressRules, Fleet, Instance, Member};
use crate::schedule::Event;
use crate::server::BufferBudget;
use crate::telemetry::Telemetry;

pub struct App {
    pub config: Arc<Config>,
    pub rules: AddressRules,
    /// Locked before the scheduler, when both are.
    fleet: Mutex<Fleet>,
    pub placer: Arc<Placer>,
    pub rejections: Mutex<Rejections>,
    /// When lists of models were last wanted afresh. Each instance's monitor watches it.
    pub models_wanted: watch::Sender<Instant>,
    pub telemetry: Telemetry,
    pub notifier: Notifier,
    pub retry_budget: Mutex<RetryBudget>,
    pub stored: StoredResponses,
    pub buffers: Arc<BufferBudget>,
    /// Requests that a client is waiting for.
    pub requests: TaskTracker,
    /// Attempts, which outlive their clients to free blocks.
    pub attempts: TaskTracker,
    /// When the first signal came.
    pub stopping: OnceLock<Instant>,
}

impl App {
    pub fn new(config: Arc<Config>, telemetry: Telemetry, notifier: Notifier) -> Arc<Self> {
        Arc::new(Self {
            rules: AddressRules::new(&config.settings.allow_instance),
            fleet: Mutex::default(),
            placer: Placer::new(config.scheduling()),
            rejections: Mutex::default(),
            models_wanted: watch::Sender::new(Instant::now()),
            telemetry,
            notifier,
            retry_budget: Mutex::new(RetryBudget::new(Instant::now())),
            stored: StoredResponses::default(),
            buffers: BufferBudget::new(config.settings.max_buffered_bytes.get()),
            requests: TaskTracker::new(),
            attempts: TaskTracker::new(),
            stopping: OnceLock::new(),
            config,
        })
    }

    pub fn settings(&self) -> &Settings {
        &self.config.settings
    }

    /// For reading, and for changes that routing does not depend on.
    pub fn fleet(&self) -> MutexGuard<'_, Fleet> {
        self.fleet.lock()
    }

    pub fn change_fleet<R>(&self, change: impl FnOnce(&mut Fleet) -> R) -> R {
        let mut fleet = self.fleet();
        let mut before: std::collections::HashMap<_, _> =
            fleet.members().map(|x| (x.instance.id, x.is_serving())).collect();
        let result = change(&mut fleet);
        let changed: Vec<_> = fleet
            .members()
            .filter(|x| before.remove(&x.instance.id) != Some(x.is_serving()))
            .collect();
        before.into_keys().for_each(|id| self.placer.apply(Event::MemberRemoved(id)));
        changed.into_iter().for_each(|member| self.placer.apply(Event::MemberChanged(member)));
        result
    }

    /// Changes one member, and logs its new state. False if it is no longer registered.
    pub fn change_member(&self, instance: &Instance, change: impl FnOnce(&mut Member)) -> bool {
        let mut fleet = self.fleet();
        let Some(member) = fleet.member(instance) else { return false };
        let before = member.clone();
        change(member);
        let after = member.clone();
        let routing = |x: &Member| (x.is_serving(), x.died, Arc::as_ptr(&x.instance));
        if routing(&before) != routing(&after) {
            self.placer.apply(Event::MemberChanged(&after));
        }
        drop(fleet);
        crate::telemetry::log_state_change(&before, &after);
        true
    }

    pub fn is_ready(&self) -> bool {
        self.stopping.get().is_none() && self.placer.inspect(|scheduler| scheduler.has_pair(None))
    }
}
