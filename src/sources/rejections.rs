//! The pings that were turned away, for `/workers` and for warnings that do not flood the log.

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::net::IpAddr;
use std::time::{Duration, Instant};

use crate::fleet::{ForbiddenAddress, PING_SILENCE, name_a_few};
use crate::moriio::{Host, PingError};

const REMEMBERED: usize = 32;
/// A mistake that comes again after this long without it gets another warning.
const NEW_AFTER: Duration = Duration::from_secs(60);
/// In that time, over all senders and reasons.
const MOST_WARNINGS: usize = 32;
/// A sender that is refused at the handshake tries again when that times out.
const ZMQ_HANDSHAKE_TIMEOUT: Duration = Duration::from_secs(30);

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
    #[error("it came to the HTTP port")]
    WrongPort,
}

impl Refusal {
    /// The same for all who make one mistake. It names no address, so clients may read it.
    fn mistake(&self) -> String {
        match self {
            Self::ForbiddenSender(ForbiddenAddress::Unlisted(_)) | Self::UnknownSender => {
                "the sender is outside --allow-instance".into()
            }
            Self::ForbiddenHost { field, source: ForbiddenAddress::Unlisted(_), .. } => {
                format!("{field} is outside --allow-instance")
            }
            Self::ForbiddenSender(_) => "the sender's address is never allowed".into(),
            Self::ForbiddenHost { field, .. } => format!("{field} is never allowed"),
            Self::Malformed(error) => format!("{} is not valid", error.field),
            Self::Unresolved { field, .. } => format!("{field} does not resolve"),
            Self::WrongPort => "pings come to the HTTP port".into(),
            Self::TooLarge(_) | Self::Moved | Self::FleetFull(_) => self.to_string(),
        }
    }

    pub fn cure(&self) -> &'static str {
        match self {
            Self::ForbiddenSender(ForbiddenAddress::Unlisted(_))
            | Self::ForbiddenHost { source: ForbiddenAddress::Unlisted(_), .. }
            | Self::UnknownSender
            | Self::Moved => "add the engines' network to --allow-instance",
            Self::ForbiddenSender(_) | Self::ForbiddenHost { .. } => {
                "set the engine's VLLM_HOST_IP to an address that the proxy and other engines reach"
            }
            Self::Unresolved { .. } => "give an IP address, or a name that the proxy can resolve",
            Self::Malformed(error) if error.field == "the payload" => {
                "send only engines' pings to the discovery port, and requests to the HTTP port"
            }
            Self::Malformed(_) => "correct the engine's kv_connector_extra_config",
            Self::TooLarge(_) => "raise --max-ping-bytes",
            Self::FleetFull(_) => "raise --max-instances",
            Self::WrongPort => {
                "set the engines' proxy_ping_port to the proxy's --service-discovery-port, which is \
                 36367 by default"
            }
        }
    }

    /// A sender that is not refused again within this time has stopped, or has been corrected.
    fn repeats_within(&self) -> Duration {
        match self {
            Self::ForbiddenSender(_) | Self::WrongPort => ZMQ_HANDSHAKE_TIMEOUT + PING_SILENCE,
            _ => PING_SILENCE,
        }
    }
}

#[derive(Debug, Clone)]
pub struct Rejection {
    pub sender: String,
    pub reason: String,
    pub count: u64,
    pub last_seen: Instant,
    /// The mistake and its cure.
    advice: String,
    current_until: Instant,
    is_logged: bool,
}

#[derive(Debug, Default)]
pub struct Rejections {
    /// The latest is first.
    recent: VecDeque<Rejection>,
    warnings: VecDeque<Instant>,
}

impl Rejections {
    pub fn drop_ping(&mut self, sender: Option<IpAddr>, refusal: &Refusal) {
        let sender = sender.map_or("an unknown sender".into(), |ip| ip.to_canonical().to_string());
        if self.record(&sender, refusal, Instant::now()) {
            tracing::warn!("dropped a ping from {sender}: {refusal}; {}", refusal.cure());
        }
    }

    /// True if this one is worth a warning: nobody has made its mistake lately.
    pub(super) fn record(&mut self, sender: &str, refusal: &Refusal, now: Instant) -> bool {
        let reason = refusal.to_string();
        let advice = format!("{}; {}", refusal.mistake(), refusal.cure());
        let is_new = |then: Instant| now.saturating_duration_since(then) >= NEW_AFTER;
        let is_logged =
            self.recent.iter().any(|x| x.is_logged && x.advice == advice && !is_new(x.last_seen));
        self.warnings.retain(|then| !is_new(*then));
        let warn = !is_logged && self.warnings.len() < MOST_WARNINGS;
        self.warnings.extend(warn.then_some(now));
        let known = self.recent.iter().position(|x| x.sender == sender && x.reason == reason);
        let earlier = known.and_then(|index| self.recent.remove(index));
        self.recent.push_front(Rejection {
            sender: sender.into(),
            reason,
            count: earlier.map_or(0, |x| x.count) + 1,
            last_seen: now,
            advice,
            current_until: now + refusal.repeats_within(),
            is_logged: is_logged || warn,
        });
        self.recent.truncate(REMEMBERED);
        warn
    }

    pub fn recent(&self) -> impl Iterator<Item = &Rejection> {
        self.recent.iter()
    }

    fn current(&self, now: Instant) -> impl Iterator<Item = &Rejection> {
        self.recent.iter().filter(move |x| now < x.current_until)
    }

    pub(super) fn latest_mistake(&self, now: Instant) -> Option<String> {
        self.current(now).next().map(|x| x.advice.clone())
    }

    /// One line for each mistake that is still being made.
    pub fn problems(&self, now: Instant) -> Vec<String> {
        let mut senders = BTreeMap::<&str, BTreeSet<&str>>::new();
        for rejection in self.current(now) {
            senders.entry(&rejection.advice).or_default().insert(&rejection.sender);
        }
        let line = |(advice, senders)| {
            format!("{} cannot register: {advice}", name_a_few::<&str>(senders))
        };
        senders.into_iter().map(line).collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_mistake_is_one_warning_and_one_problem_for_as_long_as_it_is_made() {
        let (mut log, start) = (Rejections::default(), Instant::now());
        let at = |seconds| start + Duration::from_secs(seconds);
        let warned = (0..600).filter(|n| {
            let sender = IpAddr::from([192, 0, 2, (n % 100) as u8]);
            let refusal = Refusal::ForbiddenSender(ForbiddenAddress::Unlisted(sender));
            log.record(&sender.to_string(), &refusal, at(*n))
        });
        assert_eq!(warned.count(), 1);
        assert_eq!([600, 700].map(|seconds| log.problems(at(seconds)).len()), [1, 0]);
        assert!(log.record("a", &Refusal::UnknownSender, at(700)));
    }

    #[test]
    fn warnings_are_rationed() {
        let (mut log, now) = (Rejections::default(), Instant::now());
        let warned = (0..1000).filter(|n| log.record("a", &Refusal::TooLarge(*n), now)).count();
        assert_eq!((warned, log.recent().count()), (MOST_WARNINGS, REMEMBERED));
    }
}
