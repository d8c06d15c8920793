//! Gives out the proxy's own checks, of ranks and of pairs, and takes in their verdicts.

use std::time::{Duration, Instant};

use super::candidates::Candidates;
use super::pairs::{Awaited, Check, Finding, Need, Verdict};
use super::pulse::Pulse;
use super::ranks::{HUNG_PENALTY, Load, Rank, Ranks};
use super::route::serves_alone;
use super::watchdog::RETRY_UNCHECKED_AFTER;
use super::{RankRef, Scheduler};

const CHECK_HUNG_EVERY: Duration = Duration::from_secs(1);

fn take_rank_check<L: Load>(ranks: &mut Ranks<L>, now: Instant) -> Option<Check> {
    let is_due = |rank: &&Rank<L>| {
        let Pulse { is_being_checked, next_check, .. } = rank.pulse;
        let is_wanted = rank.pulse.wants_check() && !is_being_checked && next_check <= Some(now);
        is_wanted && rank.is_serving && serves_alone(&rank.at.instance)
    };
    let key = ranks.all().find(is_due)?.key;
    ranks.update(key, |rank| {
        rank.pulse.is_being_checked = true;
        Check::Rank(rank.at.clone())
    })
}

impl Scheduler {
    /// The queued requests that no working pair may be given.
    fn awaited(&self, now: Instant) -> Vec<Awaited> {
        let mut awaited = Vec::new();
        for (id, queue) in self.queues.all().filter(|(id, _)| id.route.is_for_pairs()) {
            let needs = queue.waiters.values().map(|waiter| Need::of(&waiter.demand));
            let lacks_pair = |need: &Need| {
                self.least_penalty(&id.route, *need, now).is_none_or(|x| x >= HUNG_PENALTY)
            };
            let mut lengths: Vec<_> = needs.filter(|need| self.pairs.tells_apart(*need)).collect();
            lengths.sort_unstable_by_key(|need| std::cmp::Reverse(need.tokens));
            let lengths: Vec<_> =
                lengths.into_iter().take(2).filter(lacks_pair).map(|x| x.tokens).collect();
            for group in id.route.groups.iter().filter(|_| !lengths.is_empty()) {
                let prefills = Candidates::new(&self.prefills, &group.prefills);
                let decodes = Candidates::new(&self.decodes, group.decodes.as_slice());
                let ranks = prefills.all().map(|x| &x.at).chain(decodes.all().map(|x| &x.at));
                awaited.push(Awaited::new(lengths.iter().copied(), ranks.map(|x| x.instance.key)));
            }
        }
        awaited
    }

    /// The next check that is due. It must be answered by an `Event::Checked`.
    pub fn take_check(&mut self, now: Instant) -> Option<Check> {
        let of_rank = take_rank_check(&mut self.prefills, now);
        of_rank.or_else(|| take_rank_check(&mut self.decodes, now)).or_else(|| {
            let awaited = self.awaited(now);
            let Self { prefills, decodes, pairs, .. } = self;
            let is_hung = |rank: &RankRef| {
                prefills.find(rank).is_some_and(Rank::is_lost)
                    || decodes.find(rank).is_some_and(Rank::is_lost)
            };
            pairs.take_check(&awaited, is_hung, now)
        })
    }

    pub(super) fn end_check(&mut self, check: &Check, mut verdict: Verdict, now: Instant) {
        match check {
            Check::Rank(rank) => {
                let says_nothing =
                    matches!(verdict.finding, Finding::Inconclusive | Finding::Refused);
                let end = |pulse: &mut Pulse| {
                    pulse.is_being_checked = false;
                    pulse.refuses_checks = verdict.finding == Finding::Refused;
                    pulse.next_check = Some(now + CHECK_HUNG_EVERY);
                    // An engine that refuses the proxy's key can be tried only by clients.
                    pulse
                        .hung_since
                        .take_if(|since| says_nothing && now > *since + RETRY_UNCHECKED_AFTER);
                };
                self.prefills.update_at(rank, |rank| end(&mut rank.pulse));
                self.decodes.update_at(rank, |rank| end(&mut rank.pulse));
            }
            Check::Pair { prefill, decode, .. } => {
                let is_void = self.rank_loss(prefill).or(self.rank_loss(decode)).is_some();
                // A check waits for its turn like any request, and can time out doing so.
                let load = self.decodes.find(decode).map(|rank| &rank.load);
                let is_crowded = load.is_some_and(|load| load.is_crowded(self.options.decode, now));
                if verdict.finding == Finding::Failed && is_crowded {
                    verdict.finding = Finding::Inconclusive;
                }
                if let Some(verdict) =
                    self.pairs.end_check([prefill, decode], verdict, is_void, now)
                {
                    self.record_verdict([prefill, decode], verdict, now);
                }
            }
        }
    }

    pub(super) fn record_verdict(&mut self, ranks: [&RankRef; 2], verdict: Verdict, now: Instant) {
        let decode = &ranks[1].instance;
        let cache = self.pairs.cache_of(decode);
        self.pairs.record_verdict(ranks, verdict, now);
        if let Some(siblings) = &mut self.siblings {
            siblings.tell_finding(ranks, verdict, now);
        }
        if cache != self.pairs.cache_of(decode) {
            // Its next legs will find none of what it holds.
            for rank in 0..decode.ranks {
                let rank = RankRef { instance: decode.clone(), rank };
                self.decodes.update_at(&rank, |rank| rank.load.cache.clear());
            }
        }
    }
}
