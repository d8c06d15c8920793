//! Watches one instance, from its registration until it is replaced or forgotten.

use std::sync::Arc;
use std::time::{Duration, Instant};

use futures_util::future::try_join_all;
use ipnet::IpNet;
use tokio::time::{sleep, timeout_at};

use super::Discovery;
use super::nodes::{self, NodeWatch};
use super::probe::{ModelList, Prober};
use super::rejections::Refusal;
use super::resolve::resolve;
use crate::config::Config;
use crate::fleet::{
    Addresses, EngineReport, Health, Instance, Outage, Profile, Tokenization, depends_on_kv_heads,
};
use crate::schedule::Event;

const PROBE_EVERY: Duration = Duration::from_secs(1);
/// Quicker, so that an instance is used as soon as it is well.
const PROBE_WHEN_DOWN_EVERY: Duration = Duration::from_millis(250);
/// Adapters are loaded and unloaded while an engine runs.
const RELEARN_EVERY: Duration = Duration::from_secs(10);
/// For the report's counts. vLLM renders `/metrics` in the process that streams its tokens.
const REPORT_WHEN_WORKING_EVERY: Duration = Duration::from_secs(5);
/// Any client can make the proxy ask for models, by naming one that does not exist.
const LEAST_TIME_BETWEEN_LISTS: Duration = Duration::from_millis(100);

/// Each API server of a DP instance renders the series of every rank, which takes seconds in a wide
/// one. So reports that no guarantee needs are this many times their cost apart.
const COSTS_BETWEEN_REPORTS: u32 = 64;

pub struct Monitor {
    discovery: Arc<Discovery>,
    prober: Prober,
    instance: Arc<Instance>,
    /// The allow list that its addresses have passed.
    allow_list: Vec<IpNet>,
    /// `None` once its profile is known to be out of date.
    learnt: Option<Instant>,
    /// The settings at that time, which hold the key that was sent.
    learnt_under: Arc<Config>,
    /// When `/metrics` last answered, and the work that it showed.
    last_report: Option<(Instant, Option<u64>)>,
    http_requests: Option<u64>,
    /// How long `/metrics` takes when its server is not busy.
    report_cost: Duration,
    /// How many DP ranks the head's `/metrics` has.
    reported_ranks: u32,
    node_watch: NodeWatch,
}

impl Monitor {
    pub fn new(discovery: Arc<Discovery>, prober: Prober, instance: Arc<Instance>) -> Self {
        Self {
            allow_list: discovery.config.get().settings.allow_instance.clone(),
            learnt_under: discovery.config.get(),
            discovery,
            prober,
            instance,
            learnt: None,
            last_report: None,
            http_requests: None,
            report_cost: Duration::MAX,
            reported_ranks: 0,
            node_watch: NodeWatch::default(),
        }
    }

    pub async fn run(mut self) {
        let mut models_wanted = self.discovery.fleet.models_wanted();
        loop {
            let state = self
                .discovery
                .fleet
                .read_member(&self.instance, |x| (x.health, x.silent_for(Instant::now())));
            let Some((health, silence)) = state else { return };
            if health != Health::Healthy && self.may_forget_after(silence) {
                tracing::warn!(
                    "forgetting {}: no ping or healthy probe for {silence:.0?}",
                    self.instance.name()
                );
                return self.discovery.fleet.forget(&self.instance);
            }
            if let Err(refusal) = self.check_allow_list().await {
                tracing::warn!("forgetting {}: {refusal}", self.instance.name());
                return self.discovery.fleet.forget(&self.instance);
            }
            let checked = match health {
                Health::Healthy => self.check().await,
                Health::Starting | Health::Down(_) => self.revive().await,
            };
            self.discovery.fleet.change_member(&self.instance, |member| match checked {
                // A request found it down while this probe was under way.
                Ok(()) if health == Health::Healthy && member.health != health => {}
                Ok(()) => {
                    member.instance = self.instance.clone();
                    member.record_healthy(Instant::now());
                }
                Err(outage) => member.record_outage(outage, Instant::now()),
            });
            if let Err(outage) = checked {
                // A head that is gone or dead starts anew, perhaps with other nodes.
                if !matches!(outage, Outage::Silent | Outage::Node(_)) {
                    self.node_watch = NodeWatch::default();
                }
                let is_lasting = matches!(outage, Outage::Node(_));
                sleep(if is_lasting { PROBE_EVERY } else { PROBE_WHEN_DOWN_EVERY }).await;
                continue;
            }
            let next_probe = tokio::time::Instant::now() + PROBE_EVERY;
            while tokio::time::Instant::now() < next_probe
                && let Ok(Ok(())) = timeout_at(next_probe, models_wanted.changed()).await
            {
                self.refresh_models().await;
                sleep(LEAST_TIME_BETWEEN_LISTS).await;
            }
        }
    }

    /// Nothing would bring a listed instance back, so it stays for as long as its table does.
    fn may_forget_after(&self, silence: Duration) -> bool {
        let config = self.discovery.config.get();
        silence > config.settings.forget_after_secs.0 && !config.lists(&self.instance.registration)
    }

    /// After a reload has changed the list, it must pass as if it were new.
    async fn check_allow_list(&mut self) -> Result<(), Refusal> {
        let config = self.discovery.config.get();
        if config.settings.allow_instance == self.allow_list {
            return Ok(());
        }
        self.allow_list = config.settings.allow_instance.clone();
        let Instance { registration, settings, .. } = &*self.instance;
        let resolved = resolve(&self.discovery, registration, settings.as_ref()).await?;
        // A name may have moved since it was last looked up, and the old address is still dialled.
        if !resolved.contains(&self.instance.addresses) {
            return Err(Refusal::Moved);
        }
        Ok(())
    }

    async fn refresh_models(&mut self) {
        let asked = Instant::now();
        let addresses = self.instance.addresses.clone();
        let list = self.prober.models(&self.instance, addresses.http).await;
        if let Ok(ModelList { models: models @ Some(_), .. }) = list {
            self.update(addresses, Profile { models, ..self.instance.profile.clone() });
        }
        self.discovery.fleet.change_member(&self.instance, |member| {
            member.instance = self.instance.clone();
            member.models_asked = asked;
        });
    }

    async fn check(&mut self) -> Result<(), Outage> {
        let addresses = self.instance.addresses.clone();
        self.prober.health(&self.instance, addresses.http).await?;
        self.node_watch.check(&self.prober, &self.instance).await?;
        self.follow_handoffs();
        let now = Instant::now();
        // Only `/health` decides. If these fail, what is known stands.
        let key_is_in_doubt = self.instance.profile.refused_key.is_some()
            || !Arc::ptr_eq(&self.learnt_under, &self.discovery.config.get());
        let lacks_layout = self.instance.profile.block_bytes.is_none() && self.needs_layout();
        if self.learnt.is_none_or(|then| now - then >= RELEARN_EVERY)
            || key_is_in_doubt
            || lacks_layout
        {
            let _ = self.learn(addresses, self.instance.profile.clone()).await;
        } else if self.wants_report(now) {
            let _ = self.read_report(&addresses).await;
        }
        Ok(())
    }

    /// `longest` is the most time that may pass between two reports, whatever they cost.
    fn may_report(&self, longest: Duration, now: Instant) -> bool {
        let rest = self.report_cost.saturating_mul(COSTS_BETWEEN_REPORTS).min(longest);
        self.instance.topology.dp_size() == 1
            || self.last_report.is_none_or(|(then, _)| now - then >= rest)
    }

    fn wants_report(&self, now: Instant) -> bool {
        let for_legs = self.discovery.placer.read(|x| x.wants_report(self.instance.id, now));
        let for_counts = || self.counts_are_old(now).then_some(Duration::MAX);
        self.progress_is_old(now)
            || for_legs.or_else(for_counts).is_some_and(|x| self.may_report(x, now))
    }

    fn follow_handoffs(&mut self) {
        let instance = self.instance.clone();
        if let Some(shown) = instance.habits.nodes_beyond(&instance.profile.nodes) {
            let nodes = nodes::usable(&self.discovery, &instance, shown);
            self.change_profile(|profile| profile.nodes = nodes);
        }
    }

    fn change_profile(&mut self, change: impl FnOnce(&mut Profile)) {
        let mut profile = self.instance.profile.clone();
        change(&mut profile);
        self.update(self.instance.addresses.clone(), profile);
    }

    async fn learn_nodes(&mut self) {
        let nodes =
            nodes::learn(&self.discovery, &self.prober, &self.instance, self.reported_ranks).await;
        self.change_profile(|profile| profile.nodes = nodes);
        let layout = &self.instance.topology;
        let has_server_a_node =
            self.reported_ranks == layout.dp_size_local() && self.reported_ranks < layout.dp_size();
        self.change_profile(|profile| profile.has_server_a_node = has_server_a_node);
        let other_servers = nodes::other_servers(&self.prober, &self.instance).await;
        self.change_profile(|profile| profile.other_servers = other_servers);
    }

    /// For an engine that may have restarted on other nodes.
    fn forget_nodes(&mut self) {
        self.instance.habits.forget();
        self.change_profile(|x| (x.nodes, x.other_servers) = Default::default());
    }

    fn needs_layout(&self) -> bool {
        let fleet = &self.discovery.fleet;
        fleet
            .read(|x| x.members().any(|other| depends_on_kv_heads(&self.instance, &other.instance)))
    }

    /// Reports are the only sign of life of an unstreamed request, so they must outpace its deadline.
    fn progress_is_old(&self, now: Instant) -> bool {
        let deadline = self.discovery.config.get().settings.first_token_timeout_secs.0;
        self.last_report.is_none_or(|(then, _)| now - then > deadline / 4)
    }

    fn counts_are_old(&self, now: Instant) -> bool {
        self.last_report.is_some_and(|(then, _)| now - then >= REPORT_WHEN_WORKING_EVERY)
            && self.discovery.placer.has_unreported_work(self.instance.id)
    }

    /// It may have come back at another address, or as another version or model.
    async fn revive(&mut self) -> Result<(), Outage> {
        let settings = self.instance.settings.as_ref();
        let resolved = resolve(&self.discovery, &self.instance.registration, settings).await;
        let mut outage = Outage::Refused;
        for addresses in resolved.unwrap_or_else(|_| vec![self.instance.addresses.clone()]) {
            match self.prober.health(&self.instance, addresses.http).await {
                Ok(()) => {
                    self.forget_nodes();
                    self.learnt = None;
                    self.learn(addresses, Profile::default()).await?;
                    return self.node_watch.check(&self.prober, &self.instance).await;
                }
                Err(found) => outage = found,
            }
        }
        Err(outage)
    }

    async fn learn(&mut self, addresses: Addresses, known: Profile) -> Result<(), Outage> {
        let is_routine = self.learnt.replace(Instant::now()).is_some();
        self.learnt_under = self.discovery.config.get();
        let version = self.prober.version(&self.instance, addresses.http).await?;
        let list = self.prober.models(&self.instance, addresses.http).await?;
        let is_spared = is_routine && !self.may_report(Duration::MAX, Instant::now());
        let report = if is_spared {
            Ok(EngineReport::default())
        } else {
            self.read_report(&addresses).await
        };
        let report = match report {
            // Without it, a restart would be only a guess.
            Err(outage) if self.http_requests.is_some() => return Err(outage),
            report => report.unwrap_or_default(),
        };
        // A restart that no probe has seen may have changed any flag.
        let is_same_run = report.started.is_none() || report.started == known.started;
        let (prober, instance) = (&self.prober, &self.instance);
        let flags = match known.flags.filter(|_| is_same_run) {
            None => prober.flags(instance, addresses.http).await.ok(),
            flags => flags,
        };
        let block_bytes = match known.block_bytes.filter(|_| is_same_run) {
            None if self.needs_layout() => prober.block_bytes(instance, &addresses).await,
            block_bytes => block_bytes,
        };
        let earlier = if is_same_run { known.tokenization } else { Tokenization::Unknown };
        let tokenization = earlier.then(prober.tokenization(instance, addresses.http).await);
        let (version, front_end) = version.unzip();
        let profile = Profile {
            version: version.or(known.version),
            front_end: front_end.unwrap_or(known.front_end),
            kv_format: report.kv_format.unwrap_or(known.kv_format),
            block_bytes,
            tokenization,
            flags,
            models: list.models.or(known.models),
            refused_key: list.refused_key,
            capacity: report.capacity.unwrap_or(known.capacity),
            speculates: report.speculates || known.speculates,
            started: report.started.or(known.started),
            ..self.instance.profile.clone()
        };
        self.update(addresses, profile);
        self.learn_nodes().await;
        Ok(())
    }

    fn update(&mut self, addresses: Addresses, profile: Profile) {
        let old = &self.instance;
        let assumed = self.discovery.config.get().settings.engine_version;
        let ping = old.registration.clone();
        let new = Instance::new(old.id, ping, old.settings.as_ref(), addresses, profile, assumed);
        // A reload can change the assumed version, and with it the capabilities.
        if new.profile != old.profile
            || new.addresses != old.addresses
            || new.capabilities != old.capabilities
        {
            self.instance = Arc::new(Instance { habits: old.habits.clone(), ..new });
        }
    }

    async fn read_report(&mut self, addresses: &Addresses) -> Result<EngineReport, Outage> {
        let asked = Instant::now();
        let mut report = self.prober.report(&self.instance, addresses.http).await?;
        self.reported_ranks = report.ranks.len() as u32;
        self.report_cost = asked.elapsed().min(self.report_cost.saturating_mul(2));
        let others = self.instance.servers().skip(1).map(|x| self.prober.report(&self.instance, x));
        let (work_done, others) = (report.work_done(), try_join_all(Vec::from_iter(others)).await?);
        report.ranks.extend(others.into_iter().flat_map(|other| other.ranks));
        let now = Instant::now();
        let id = self.instance.id;
        self.discovery.placer.apply(Event::Report {
            instance: id,
            report: &report,
            read: asked..now,
        });
        let earlier = self.last_report.replace((now, work_done));
        let started = self.instance.profile.started;
        let has_new_start = started.zip(report.started).is_some_and(|(old, new)| old != new);
        let http_requests = std::mem::replace(&mut self.http_requests, report.http_requests);
        let has_fallen = |before, now: Option<u64>| now.is_some() && now < before;
        let counts_anew = has_fallen(earlier.and_then(|(_, work)| work), work_done)
            || has_fallen(http_requests, report.http_requests);
        // A node that reboots refuses no connection, so no probe has seen it die.
        if has_new_start || counts_anew {
            // It may have other flags now, which are asked for at the next probe.
            let profile = Profile {
                started: report.started,
                flags: None,
                block_bytes: None,
                tokenization: Tokenization::Unknown,
                kv_format: report.kv_format.clone().unwrap_or_default(),
                ..self.instance.profile.clone()
            };
            self.learnt = None;
            self.update(addresses.clone(), profile);
            self.forget_nodes();
            self.node_watch = NodeWatch::default();
            self.discovery.fleet.change_member(&self.instance, |member| {
                if member.died < earlier.map(|(asked, _)| asked) {
                    member.died = Some(now);
                }
            });
        }
        if work_done.is_none() || earlier.is_none_or(|(_, before)| before != work_done) {
            let progress = work_done.map(|_| now);
            self.discovery
                .fleet
                .change_member(&self.instance, |member| member.last_progress = progress);
        }
        Ok(report)
    }
}
