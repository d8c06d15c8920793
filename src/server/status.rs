//! The document at `/workers`, which `status`, `verify`, `/ui` and the fleet's gauges all read.

use std::sync::atomic::Ordering::Relaxed;
use std::time::Instant;

use serde::{Deserialize, Serialize};

use super::Server;
use crate::fleet::{Fleet, Member};
use crate::schedule::RankLoad;

#[derive(Debug, Serialize, Deserialize)]
pub struct Status {
    pub ready: bool,
    pub in_flight: usize,
    pub queued: usize,
    pub workers: Vec<WorkerStatus>,
    /// What keeps pairs from forming.
    pub problems: Vec<String>,
    pub rejected_pings: Vec<RejectedPing>,
    pub recent_failures: Vec<FailureStatus>,
    pub totals: Totals,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct WorkerStatus {
    pub role: String,
    pub address: String,
    pub zmq_address: String,
    pub hosts: Vec<String>,
    pub models: Vec<String>,
    pub mode: String,
    pub version: Option<String>,
    pub tp_size: u32,
    pub dp_size: u32,
    pub state: String,
    pub reason: Option<String>,
    pub last_ping_secs: f64,
    pub ranks: Vec<RankLoad>,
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
}

fn age(then: Instant) -> f64 {
    then.elapsed().as_millis() as f64 / 1000.0
}

impl WorkerStatus {
    pub fn of(server: &Server, member: &Member) -> Self {
        let instance = &member.instance;
        let (state, reason) = member.state();
        let ping = &instance.registration;
        let ranks = server.placer.read(|scheduler| scheduler.loads(instance, Instant::now()));
        let ejected = ranks.iter().filter(|rank| rank.ejected).count();
        let ejected = (ejected > 0)
            .then(|| format!("{ejected} of {} ranks ejected for failing", ranks.len()));
        Self {
            role: ping.role.name().into(),
            address: instance.name().into(),
            zmq_address: ping.kv.to_string(),
            hosts: instance.topology.hosts().iter().map(ToString::to_string).collect(),
            models: instance.model_names().map(Into::into).collect(),
            mode: ping.mode.name().into(),
            version: instance.profile.version.clone(),
            tp_size: ping.tp_size,
            dp_size: ping.dp_size,
            state: state.into(),
            reason: ejected.filter(|_| member.is_serving()).or(reason),
            last_ping_secs: age(member.last_ping),
            ranks,
        }
    }

    pub fn requests(&self) -> usize {
        self.ranks.iter().map(|rank| rank.requests).sum()
    }
}

impl Status {
    pub fn of(server: &Server) -> Self {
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
        let failures = server.telemetry.failures.recent().into_iter();
        let metrics = &server.telemetry.metrics;
        Self {
            ready: server.is_ready(),
            in_flight: server.requests.len(),
            queued: server.placer.read(|scheduler| scheduler.waiting()),
            workers: members.into_iter().map(|member| WorkerStatus::of(server, member)).collect(),
            problems: fleet.problems(),
            rejected_pings,
            recent_failures: failures
                .map(|x| FailureStatus {
                    request_id: x.request_id,
                    reason: x.reason,
                    age_secs: age(x.at),
                })
                .collect(),
            totals: Totals {
                requests: metrics.totals.requests.load(Relaxed),
                output_tokens: metrics.output_tokens.get(),
                first_tokens: metrics.totals.first_tokens.load(Relaxed),
                first_token_secs: metrics.totals.first_token_micros.load(Relaxed) as f64 / 1e6,
            },
        }
    }
}
