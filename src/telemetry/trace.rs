//! What is noted about one request as it goes, for its access line and its span.

use std::sync::Arc;
use std::time::Duration;

use parking_lot::{Mutex, MutexGuard};

use super::tenants::TenantSeries;
use crate::config::Tenant;
use crate::fleet::RankRef;
use crate::moriio::{Nonce, RequestId, Role};
use crate::openai::PromptUsage;
use crate::report::StageTimes;
use crate::schedule::{Assignment, Reason, TenantId};

pub struct RequestTrace {
    pub id: Nonce,
    /// The client's `X-Request-Id`.
    pub client_id: Option<Box<str>>,
    pub tenant: Option<Arc<Tenant>>,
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
