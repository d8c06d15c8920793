//! The document at `/workers`, which `status`, `verify`, `/ui` and the fleet's gauges all read.

use std::cmp::Reverse;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Instant;

use serde::{Deserialize, Serialize};

use super::Server;
use super::auth::Sight;
use crate::config::Config;
use crate::fleet::{Fleet, Gone, Member, Problem, name_a_few};
use crate::health::{BrokenPair, Cause};
use crate::moriio::{HttpAddress, Role};
use crate::report::RankLoad;
use crate::telemetry::TenantStatus;

const MOST_LISTED_PAIRS: usize = 4096;
const MOST_DESCRIBED_PAIRS: usize = 32;

#[derive(Debug, Serialize, Deserialize)]
pub struct Status {
    pub ready: bool,
    #[serde(default)]
    pub stopping: bool,
    pub in_flight: usize,
    pub queued: usize,
    pub workers: Vec<WorkerStatus>,
    /// What keeps pairs from forming or from working, and settings that were surely not meant.
    pub problems: Vec<String>,
    #[serde(default)]
    pub broken_pairs: Vec<BrokenPairStatus>,
    /// The instances that have been forgotten.
    #[serde(default)]
    pub gone: Vec<GoneStatus>,
    #[serde(default)]
    pub state_file: Option<String>,
    /// What is in force because that file said so.
    #[serde(default)]
    pub restored: Vec<String>,
    pub rejected_pings: Vec<RejectedPing>,
    pub recent_failures: Vec<FailureStatus>,
    pub totals: Totals,
    #[serde(default)]
    pub tenants: Vec<TenantStatus>,
}

#[derive(Debug, Default, Serialize, Deserialize)]
pub struct WorkerStatus {
    pub role: String,
    pub address: String,
    pub zmq_address: String,
    /// Those of its nodes that are known.
    pub hosts: Vec<String>,
    /// How many it has, if that is known.
    #[serde(default)]
    pub nodes: Option<u32>,
    pub models: Vec<String>,
    pub mode: String,
    pub version: Option<String>,
    pub tp_size: u32,
    pub dp_size: u32,
    pub state: String,
    pub reason: Option<String>,
    /// It stays so through restarts, whatever its state.
    #[serde(default)]
    pub drained: bool,
    /// It is serving, but no instance of the other role can pair with it.
    #[serde(default)]
    pub unpaired: bool,
    /// An `[[instance]]` table with a role describes it.
    #[serde(default)]
    pub listed: bool,
    /// For a listed instance, a healthy probe counts as a ping.
    pub last_ping_secs: f64,
    pub ranks: Vec<RankLoad>,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct BrokenPairStatus {
    pub prefill: String,
    pub decode: String,
    /// With no ranks, it is every pair of the two instances' ranks.
    pub prefill_rank: Option<u32>,
    pub decode_rank: Option<u32>,
    pub cause: String,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct GoneStatus {
    pub role: String,
    pub address: String,
    pub drained: bool,
    pub last_seen_secs: f64,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct RejectedPing {
    pub sender: String,
    pub reason: String,
    pub count: u64,
    pub last_seen_secs: f64,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct FailureStatus {
    pub request_id: String,
    pub reason: String,
    pub age_secs: f64,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct Totals {
    pub requests: u64,
    pub output_tokens: u64,
    pub first_tokens: u64,
    pub first_token_secs: f64,
    #[serde(default)]
    pub refused_keys: u64,
}

fn age(then: Instant) -> f64 {
    then.elapsed().as_millis() as f64 / 1000.0
}

impl GoneStatus {
    pub fn of(address: &HttpAddress, gone: &Gone) -> Self {
        Self {
            role: gone.role.name().into(),
            address: address.to_string(),
            drained: gone.drained,
            last_seen_secs: age(gone.last_seen),
        }
    }
}

impl BrokenPairStatus {
    fn of(pair: &BrokenPair) -> Self {
        Self {
            prefill: pair.prefill.name().into(),
            decode: pair.decode.name().into(),
            prefill_rank: pair.ranks.map(|(rank, _)| rank),
            decode_rank: pair.ranks.map(|(_, rank)| rank),
            cause: pair.cause.name().into(),
        }
    }
}

/// The worst causes first. Pairs that only wait for their first check share one line.
fn describe(broken: &[BrokenPair]) -> Vec<String> {
    let faulty = broken.iter().filter(|pair| pair.cause != Cause::Unproven);
    let mut lines: Vec<_> =
        faulty.clone().take(MOST_DESCRIBED_PAIRS).map(ToString::to_string).collect();
    let faulty = faulty.count();
    if faulty > lines.len() {
        lines.push(format!("{} more pairs are out; see broken_pairs", faulty - lines.len()));
    }
    if broken.len() > faulty {
        lines.push(format!("pairs that wait for their first check: {}", broken.len() - faulty));
    }
    lines
}

fn describe_hung(worker: &WorkerStatus) -> Option<String> {
    (worker.ranks.iter().any(|rank| rank.hung) && worker.state != "down").then(|| {
        format!(
            "{} {} makes no progress, though /health answers. See its log, and restart it if it has hung",
            worker.role, worker.address
        )
    })
}

/// An engine's address changes when its pod restarts, and its table is then left behind.
fn unmatched_tables(config: &Config, fleet: &Fleet) -> Option<String> {
    let is_matched =
        |address: &HttpAddress| fleet.members().any(|x| x.instance.registration.http == *address);
    let unmatched =
        config.instances.iter().filter(|x| x.listing.is_none() && !is_matched(&x.address));
    let names = name_a_few(unmatched.map(|table| table.address.to_string()));
    (!names.is_empty() && fleet.members().next().is_some()).then(|| {
        format!("{names}: no engine pings with the address of this [[instance]] table; correct or remove it")
    })
}

impl WorkerStatus {
    /// All that is still known of an instance that has been forgotten.
    pub fn of_gone(address: &HttpAddress, gone: &Gone) -> Self {
        let GoneStatus { role, address, drained, last_seen_secs } = GoneStatus::of(address, gone);
        let state = "gone".into();
        Self { role, address, state, drained, last_ping_secs: last_seen_secs, ..Self::default() }
    }

    pub fn of(server: &Server, member: &Member) -> Self {
        let instance = &member.instance;
        let (state, reason) = member.state();
        let ping = &instance.registration;
        let listed = server.config.get().lists(ping);
        let ranks = server.placer.loads(instance.id);
        let ejected = ranks.iter().filter(|rank| rank.ejected).count();
        let ejected = (ejected > 0)
            .then(|| format!("{ejected} of {} ranks ejected for failing", ranks.len()));
        let hung = ranks.iter().any(|rank| rank.hung).then(|| "it makes no progress".to_owned());
        Self {
            role: ping.role.name().into(),
            address: instance.name().into(),
            zmq_address: ping.kv.to_string(),
            hosts: instance.topology.hosts().iter().map(ToString::to_string).collect(),
            nodes: instance.topology.nodes(),
            models: instance.model_names().map(Into::into).collect(),
            mode: ping.mode.name().into(),
            version: instance.profile.version.clone(),
            tp_size: ping.tp_size,
            dp_size: ping.dp_size,
            state: state.into(),
            reason: hung.or(ejected).filter(|_| member.is_serving()).or(reason),
            drained: member.draining,
            unpaired: false,
            listed,
            last_ping_secs: age(if listed { member.last_seen() } else { member.last_ping }),
            ranks,
        }
    }

    fn without_partner(self) -> Self {
        let reason = format!("no serving {} can pair with it", self.other_role());
        Self { unpaired: true, reason: self.reason.or(Some(reason)), ..self }
    }

    fn other_role(&self) -> &'static str {
        if self.role == Role::Prefill.name() { Role::Decode.name() } else { Role::Prefill.name() }
    }

    pub fn requests(&self) -> usize {
        self.ranks.iter().map(|rank| rank.requests + rank.sibling_requests).sum()
    }
}

impl Status {
    pub(super) fn of(server: &Server, sight: &Sight) -> Self {
        // A copy, so that comparing every pair holds up nothing else.
        let fleet = server.fleet.read(Fleet::clone);
        let mut members: Vec<&Member> = fleet.members().collect();
        members.sort_by_key(|member| member.instance.registration.role);
        let rejected_pings = (server.rejections.lock().recent())
            .map(|x| RejectedPing {
                sender: x.sender.clone(),
                reason: x.reason.clone(),
                count: x.count,
                last_seen_secs: age(x.last_seen),
            })
            .collect();
        // They are of everybody's requests.
        let failures = server
            .telemetry
            .failures
            .recent()
            .into_iter()
            .filter(|_| matches!(sight, Sight::Everyone));
        let metrics = &server.telemetry.metrics;
        let mut broken: Vec<_> = server.placer.read(|x| x.health().pairs().broken().collect());
        broken.sort_by_key(|pair| Reverse(pair.cause));
        let unpaired = fleet.unpaired();
        let worker = |member: &Member| match WorkerStatus::of(server, member) {
            worker if unpaired.contains(&member.instance.id) => worker.without_partner(),
            worker => worker,
        };
        let workers: Vec<_> = members.into_iter().map(worker).collect();
        let hung = workers.iter().flat_map(describe_hung).take(MOST_DESCRIBED_PAIRS);
        let mut problems: Vec<_> = fleet.problems().iter().map(Problem::line).collect();
        problems.extend(hung.chain(describe(&broken)));
        let doubted: Vec<_> = server
            .placer
            .read(|x| x.health().pairs().doubted().take(MOST_DESCRIBED_PAIRS).collect());
        problems.extend(doubted.iter().map(ToString::to_string));
        problems.extend(server.rejections.lock().problems(Instant::now()));
        problems.extend(server.config.get().mistakes());
        problems.extend(unmatched_tables(&server.config.get(), &fleet));
        problems.extend(server.keeper.iter().flat_map(|keeper| keeper.problems()));
        let drains = server.fleet.restored_drains().into_iter();
        let drains = drains.map(|x| format!("{} {} is drained", x.role.name(), x.address));
        let pairs =
            broken.iter().filter(|pair| pair.is_restored).take(MOST_DESCRIBED_PAIRS).map(|x| {
                let (prefill, decode, cause) = (x.prefill.name(), x.decode.name(), x.cause.name());
                format!("prefill {prefill} and decode {decode} are out: {cause}")
            });
        let gone = fleet.gone.listed(Instant::now());
        Self {
            ready: server.is_ready(),
            stopping: server.stopping.get().is_some(),
            in_flight: server.requests.len(),
            queued: server.placer.read(|scheduler| scheduler.queues().len()),
            workers,
            problems,
            broken_pairs: broken.iter().take(MOST_LISTED_PAIRS).map(BrokenPairStatus::of).collect(),
            gone: gone.map(|(address, gone)| GoneStatus::of(address, gone)).collect(),
            state_file: server.keeper.as_ref().map(|keeper| keeper.path().display().to_string()),
            restored: drains.chain(pairs).collect(),
            rejected_pings,
            recent_failures: failures
                .map(|x| FailureStatus {
                    request_id: x.request_id,
                    reason: x.reason,
                    age_secs: age(x.at),
                })
                .collect(),
            tenants: server
                .config
                .get()
                .tenants
                .iter()
                .filter(|x| sight.includes(&x.settings.name))
                .map(|x| metrics.tenants.status_of(x))
                .collect(),
            totals: Totals {
                requests: metrics.totals.requests.load(Relaxed),
                output_tokens: metrics.output_tokens.get(),
                refused_keys: metrics.refused_keys.count(),
                first_tokens: metrics.totals.first_tokens.load(Relaxed),
                first_token_secs: metrics.totals.first_token_micros.load(Relaxed) as f64 / 1e6,
            },
        }
    }
}
