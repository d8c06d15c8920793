//! Counts the engines that die under a request, and refuses one that seems to kill them.

use std::collections::{BTreeMap, BTreeSet};
use std::time::{Duration, Instant};

use bytes::Bytes;
use http::{HeaderMap, Method, StatusCode, Uri};

use super::failed_legs::FailedLeg;
use super::{Call, Job, Upstream};
use crate::error::ApiError;
use crate::fleet::{InstanceId, Outage, RankRef};
use crate::health::Loss;
use crate::openai::IdRewrite;
use crate::request::{LegError, MOST_DEATHS, SentLeg, poison_error};

const PROBE_TIMEOUT: Duration = Duration::from_secs(1);
/// An engine that is found dead later than this after a leg failed did not die of that leg.
const FOUND_DEAD_WITHIN: Duration = Duration::from_secs(5);
/// The scheduler counts a leg from its placement, which is a little before it is sent.
const PLACED_TO_SENT: Duration = Duration::from_millis(250);
const MOST_FAILED_LEGS: usize = 64;

/// An instance that has died, or one rank of it that has hung.
type Victim = (InstanceId, Option<u32>);

fn victim_of(
    upstream: &Upstream,
    SentLeg { rank, sent }: &SentLeg,
    failed: Instant,
) -> Option<Victim> {
    let died = upstream.fleet.read_member(&rank.instance, |member| member.died);
    let is_replaced = died.is_none();
    let id = rank.instance.id;
    match (died.flatten(), upstream.placer.read(|scheduler| scheduler.health().rank_loss(rank))) {
        (Some(died), _) if died >= *sent => {
            (died <= failed + FOUND_DEAD_WITHIN).then_some((id, None))
        }
        // A leg that came to a rank which was already silent did not silence it.
        (_, Some(Loss::Hung(_, since))) => {
            (*sent <= since + PLACED_TO_SENT && since <= failed).then_some((id, Some(rank.rank)))
        }
        (_, loss) => (loss.is_some() || is_replaced).then_some((id, None)),
    }
}

impl Job {
    /// Hangs that have passed count too, or a request that is slow everywhere would visit every rank.
    pub(super) fn count_deaths(&self, running: &[SentLeg]) -> usize {
        let failed = self.losses.legs.lock();
        let victims = failed.iter().filter_map(|FailedLeg { leg, failed, hung_its_rank }| {
            let hung = hung_its_rank.then_some((leg.rank.instance.id, Some(leg.rank.rank)));
            victim_of(&self.upstream, leg, *failed).or(hung)
        });
        let latest =
            running.iter().filter_map(|leg| victim_of(&self.upstream, leg, Instant::now()));
        victims.chain(latest).collect::<BTreeSet<_>>().len()
    }

    pub(super) fn refuse_if_poison(&self) -> Result<(), ApiError> {
        let mut is_convicted = self.losses.is_convicted.lock();
        if !*is_convicted {
            let legs = self.losses.legs.lock();
            let fatal =
                legs.iter().filter_map(|x| Some((victim_of(&self.upstream, &x.leg, x.failed)?, x)));
            let fatal: BTreeMap<_, _> = fatal.collect();
            if fatal.len() < MOST_DEATHS {
                return Ok(());
            }
            *is_convicted = true;
            let first_failure = fatal.values().map(|x| x.failed).min();
            let killed_again = fatal.values().any(|x| Some(x.leg.sent) > first_failure);
            let strikes = 1 + usize::from(killed_again);
            self.upstream.quarantine.add(&self.losses.body, strikes, Instant::now());
        }
        Err(poison_error())
    }

    /// Asks `/health` now, since a retry would reach the next engine before the next probe.
    async fn probe(&self, rank: &RankRef) {
        let instance = &rank.instance;
        if self.upstream.fleet.read_member(instance, |member| member.is_down()) != Some(false) {
            return;
        }
        let call = Call {
            method: Method::GET,
            uri: Uri::from_static("/health"),
            headers: HeaderMap::new(),
            body: Bytes::new(),
            ids: IdRewrite::default(),
            timeout: PROBE_TIMEOUT,
        };
        let (server, _) = instance.server_of(rank.rank);
        let mut result = call.once(instance, server, &self.config.settings).await;
        // A process that is exiting resets the connections that it has not yet accepted.
        if matches!(result, Err(LegError::Broken(_) | LegError::Stale)) {
            result = call.once(instance, server, &self.config.settings).await;
        }
        let outage = match result {
            Err(error) if error.is_refusal() => Outage::Refused,
            Err(LegError::Status(x)) if x.status == StatusCode::SERVICE_UNAVAILABLE => {
                Outage::Unhealthy(x.status.as_u16())
            }
            _ => return,
        };
        self.upstream.fleet.change_member(instance, |x| x.record_outage(outage, Instant::now()));
    }

    /// Notes legs that have failed, and finds out whether their engines live.
    pub(super) async fn investigate(&self, suspects: &[SentLeg]) {
        let failed = Instant::now();
        {
            let mut legs = self.losses.legs.lock();
            if legs.len() + suspects.len() > MOST_FAILED_LEGS {
                // Keeps one leg for each engine that has died, and drops the rest.
                let mut victims = BTreeSet::new();
                legs.retain(|x| {
                    victim_of(&self.upstream, &x.leg, x.failed).is_some_and(|x| victims.insert(x))
                });
            }
            legs.extend(suspects.iter().map(|leg| {
                let hung_its_rank =
                    matches!(victim_of(&self.upstream, leg, failed), Some((_, Some(_))));
                FailedLeg { leg: leg.clone(), failed, hung_its_rank }
            }));
        }
        let probes = suspects.iter().filter(|leg| !self.upstream.is_lost(&leg.rank));
        let probes = futures_util::future::join_all(probes.map(|leg| self.probe(&leg.rank)));
        let _ = tokio::time::timeout(PROBE_TIMEOUT, probes).await;
    }

    /// For a stream from `rank` that began at `sent`. An error says not to continue it.
    pub async fn after_broken_stream(&self, rank: &RankRef, sent: Instant) -> Result<(), ApiError> {
        self.investigate(&[SentLeg { rank: rank.clone(), sent }]).await;
        self.refuse_if_poison()
    }
}
