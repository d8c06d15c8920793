//! The pings that were turned away, for `/workers` and for warnings that do not flood the log.

use std::collections::VecDeque;
use std::time::{Duration, Instant};

use crate::fleet::ForbiddenAddress;
use crate::moriio::{Host, PingError};

const REMEMBERED: usize = 32;
const REPEAT_WARNING_AFTER: Duration = Duration::from_secs(60);
/// In that time, over all senders and reasons.
const MOST_WARNINGS: usize = 32;

/// Why a ping is turned away.
#[derive(Debug, thiserror::Error)]
pub enum Refusal {
    #[error("its sender {0}")]
    ForbiddenSender(#[source] ForbiddenAddress),
    #[error("its sender cannot be checked against --allow-instance")]
    UnknownSender,
    #[error("it is over max_ping_bytes, which is {0}")]
    TooLarge(u32),
    #[error(transparent)]
    Malformed(#[from] PingError),
    #[error("{field} names {host}, which does not resolve")]
    Unresolved { field: &'static str, host: Host },
    #[error("{field} names {host}, and {source}")]
    ForbiddenHost { field: &'static str, host: Host, source: ForbiddenAddress },
    #[error("its names no longer resolve to the addresses that passed --allow-instance")]
    Moved,
    #[error("max_instances, which is {0}, are registered")]
    FleetFull(usize),
}

#[derive(Debug, Clone)]
pub struct Rejection {
    pub sender: String,
    pub reason: String,
    pub count: u64,
    pub last_seen: Instant,
    warned: Option<Instant>,
}

#[derive(Debug, Default)]
pub struct Rejections {
    /// The latest is first.
    recent: VecDeque<Rejection>,
    warnings: VecDeque<Instant>,
}

impl Rejections {
    /// True if this one is worth a warning.
    pub fn record(&mut self, sender: &str, reason: &str, now: Instant) -> bool {
        let known = self.recent.iter().position(|x| x.sender == sender && x.reason == reason);
        let earlier = known.and_then(|index| self.recent.remove(index));
        let (count, warned) = earlier.map_or((0, None), |x| (x.count, x.warned));
        let long_ago =
            |then: &Instant| now.saturating_duration_since(*then) >= REPEAT_WARNING_AFTER;
        self.warnings.retain(|then| !long_ago(then));
        let warn = warned.as_ref().is_none_or(long_ago) && self.warnings.len() < MOST_WARNINGS;
        self.warnings.extend(warn.then_some(now));
        self.recent.push_front(Rejection {
            sender: sender.into(),
            reason: reason.into(),
            count: count + 1,
            last_seen: now,
            warned: warn.then_some(now).or(warned),
        });
        self.recent.truncate(REMEMBERED);
        warn
    }

    pub fn recent(&self) -> impl Iterator<Item = &Rejection> {
        self.recent.iter()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn warnings_are_rationed() {
        let mut log = Rejections::default();
        let now = Instant::now();
        assert!(log.record("a", "bad", now));
        assert!(!log.record("a", "bad", now + Duration::from_secs(59)));
        let later = now + Duration::from_secs(60);
        assert!(log.record("a", "bad", later));
        let warned = (0..1000).filter(|n| log.record("a", &n.to_string(), later)).count();
        assert_eq!((warned, log.recent().count()), (MOST_WARNINGS - 1, REMEMBERED));
    }
}
