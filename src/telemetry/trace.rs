//! What is noted about one request as it goes, for its record and its span.

use std::net::IpAddr;
use std::sync::Arc;
use std::time::{Duration, Instant};

use parking_lot::{Mutex, MutexGuard};

use super::tenants::TenantSeries;
use crate::config::Tenant;
use crate::fleet::RankRef;
use crate::moriio::{Nonce, RequestId, Role};
use crate::openai::PromptUsage;
use crate::report::{StageTimes, Timing};
use crate::schedule::{Assignment, Reason, Targets, TenantId};

pub struct RequestTrace {
    pub id: Nonce,
    /// The client's `X-Request-Id`.
    pub client_id: Option<Box<str>>,
    pub tenant: Option<Arc<Tenant>>,
    pub targets: Targets,
    pub(super) caller: Option<IpAddr>,
    pub(super) route: &'static str,
    pub(super) began: Instant,
    pub(super) tenant_series: Option<Box<TenantSeries>>,
    pub(super) span: Option<opentelemetry::Context>,
    pub(super) notes: Mutex<Notes>,
}

/// With several attempts or sequences, these describe the latest.
#[derive(Debug, Default, Clone)]
pub struct Notes {
    /// It is one of `verify`'s, which usually come just before a benchmark. The report leaves them out.
    pub is_pinned: bool,
    pub attempts: u32,
    pub engine_id: Option<RequestId>,
    pub assignment: Option<Assignment>,
    pub reason: Option<Reason>,
    /// Of all attempts together, though those of a batch wait at the same time.
    pub queue_wait: Duration,
    pub latest_wait: Duration,
    pub prefill_time: Option<Duration>,
    pub handoff_time: Option<Duration>,
    pub prefill_usage: PromptUsage,
    pub awaited_decode: bool,
    /// Of all sequences, by their prefills' counts, or by the estimate where there was none.
    pub placed_tokens: u64,
    /// Its tenant has met a limit of its own.
    pub is_limited: bool,
    pub model: Option<String>,
    pub user: Option<String>,
    /// These two are set for a request that generates.
    pub request_bytes: Option<usize>,
    pub sequences: Option<usize>,
    /// As the answer says.
    pub usage: PromptUsage,
    /// Of a stream, since the request's arrival.
    pub first_token: Option<Duration>,
    pub last_token: Duration,
    pub longest_gap: Duration,
    pub outputs: u64,
    pub error: Option<String>,
}

impl RequestTrace {
    pub fn tenant_id(&self) -> TenantId {
        self.tenant.as_ref().map(|tenant| tenant.id).unwrap_or_default()
    }

    pub fn notes(&self) -> MutexGuard<'_, Notes> {
        self.notes.lock()
    }

    /// Returns the new attempt's number, from 1.
    pub fn count_attempt(&self) -> u32 {
        let mut notes = self.notes();
        notes.attempts += 1;
        notes.attempts
    }
}

impl Notes {
    pub fn served_by(&self) -> Option<&'static str> {
        self.assignment.as_ref().map(Assignment::shape_name)
    }

    /// Splits the time to the first output. What is no engine's counts as the queue's: reading the
    /// body, and attempts that failed.
    pub fn stages(&self, total: Duration, is_streamed: bool) -> StageTimes {
        let queue = self.latest_wait.min(total);
        let rest = total - queue;
        if !matches!(self.assignment, Some(Assignment::Pair { .. })) {
            return StageTimes { queue, single: rest, ..StageTimes::default() };
        }
        // In WRITE, a first token can come before prefill's reply.
        let prefill = self.prefill_time.unwrap_or(rest).min(rest);
        let rest = rest - prefill;
        let handoff = self.handoff_time.filter(|_| is_streamed).unwrap_or(rest).min(rest);
        StageTimes { queue: total - prefill - handoff, prefill, handoff, single: Duration::ZERO }
    }

    /// Of a request that has taken `total` so far. An unstreamed one is taken to have had its first
    /// token when its prefill replied, or when it was placed if it had none.
    pub fn timing(&self, total: Duration) -> Timing {
        let stages = self.stages(self.first_token.unwrap_or(total), self.first_token.is_some());
        let (first, last) = match self.first_token {
            Some(first) => (first, self.last_token),
            None if self.outputs > self.sequences.unwrap_or(1) as u64 => {
                (stages.queue + stages.prefill, total)
            }
            None => (total, total),
        };
        // The sequences of one request generate side by side.
        let later_tokens = self.outputs as f64 / self.sequences.unwrap_or(1).max(1) as f64 - 1.0;
        let generator = if self.served_by() == Some(Role::Prefill.name()) {
            Role::Prefill
        } else {
            Role::Decode
        };
        let handoff = if self.first_token.is_some() { stages.handoff } else { Duration::ZERO };
        let parts = [
            (stages.queue, if self.awaited_decode { Role::Decode } else { Role::Prefill }),
            (stages.prefill, Role::Prefill),
            (handoff, Role::Decode),
            (stages.single, generator),
        ];
        let longest = parts.into_iter().max_by_key(|(time, _)| *time);
        Timing {
            ttft: first.as_secs_f64(),
            tpot: (later_tokens > 0.0)
                .then(|| last.saturating_sub(first).as_secs_f64() / later_tokens),
            sides: [longest.map_or(generator, |(_, side)| side), generator],
        }
    }

    /// The rank of this role that the latest attempt used, if it used one.
    pub fn rank(&self, role: Role) -> Option<&RankRef> {
        match (self.assignment.as_ref()?, role) {
            (Assignment::Pair { prefill, .. }, Role::Prefill) => Some(prefill),
            (Assignment::Pair { decode, .. }, Role::Decode) => Some(decode),
            (Assignment::Single { rank }, _) => {
                (rank.instance.registration.role == role).then_some(rank)
            }
        }
    }
}
