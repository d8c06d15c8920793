//! Looks for ranks that have hung and pushes that are lost, and says which requests wait on them.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use super::decode_load::Stage;
use super::decode_share::DecodeShare;
use super::pairs::{BrokenPair, Cause, DoubtedPair};
use super::prefill_share::PrefillUse;
use super::pulse::{LEAST_SILENCE, Pulse};
use super::ranks::{Load, Rank, RankKey, Ranks};
use super::route::serves_alone;
use super::throughput::ThroughputEstimate;
use super::{RankRef, Scheduler, Ticket};
use crate::moriio::{Mode, Role};

/// After a longer gap between two looks, it is the proxy that stood still.
const LONGEST_GAP: Duration = Duration::from_secs(2);
/// A leg that is sent this soon after a silence began may be in the step that is under way.
const JOINS_A_STEP: Duration = Duration::from_secs(1);
/// Two of the largest batches in common use.
const MOST_TOKENS_A_STEP: u64 = 131_072;
/// Attention makes a prompt of this length about twice as slow for each token.
const TOKENS_AT_HALF_SPEED: u64 = 65_536;
/// Moving a token's KV is at least this many times as fast as computing it.
const TRANSFER_SPEEDUP: u64 = 10;

const WAIT_A_LEG: Duration = Duration::from_secs(1);
/// A hung rank that cannot be checked is given a client's request again after this long.
pub const RETRY_UNCHECKED_AFTER: Duration = Duration::from_secs(30);

/// Why an attempt is waiting in vain.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Loss {
    /// Its rank of this role has shown no progress since then.
    Hung(Role, Instant),
    Down(Role),
    /// A check has put its pair out.
    Pair(Cause),
    /// Its WRITE decode is free to start it, and no KV has crossed the link since the hand-off.
    Push,
}

/// A leg whose rank should be making progress.
struct Owed {
    sent: Instant,
    /// All that it may have to compute, should the cache lack what the proxy believes.
    tokens: u64,
    /// This replica waits for a reply that comes only after tokens have been generated.
    generates: bool,
    has_output: bool,
    /// It explains a silence but starts none, as the word of its end may be lost.
    is_siblings: bool,
}

/// When the oldest leg was sent, and the tokens of the step under way. `None` if nothing can be told.
fn work_owed(legs: &[Owed], pulse: &Pulse, can_be_checked: bool) -> Option<(Instant, u64)> {
    let is_watched = pulse.counts_work() || (pulse.keeps_no_counts() && can_be_checked);
    if legs.iter().any(|leg| leg.generates) && !is_watched {
        return None;
    }
    // An engine is done with a stream long before a slow client is.
    let legs = legs.iter().filter(|leg| !leg.has_output || pulse.figures.running > Some(0));
    let oldest = legs.clone().filter(|leg| !leg.is_siblings).map(|leg| leg.sent).min()?;
    let step_began = pulse.silent_since(oldest) + JOINS_A_STEP;
    let tokens = legs.filter(|leg| leg.sent <= step_began).map(|leg| leg.tokens);
    let longest = tokens.clone().max()?;
    let tokens =
        tokens.fold(0, u64::saturating_add).min(longest.saturating_add(MOST_TOKENS_A_STEP));
    Some((oldest, tokens.saturating_mul(1 + longest / TOKENS_AT_HALF_SPEED)))
}

fn judge<L: Load>(
    ranks: &mut Ranks<L>,
    owed: &BTreeMap<RankKey, Vec<Owed>>,
    time_for: impl Fn(&L, u64) -> Duration,
    now: Instant,
) {
    ranks.for_each(|Rank { key, at, load, pulse, is_down, .. }| {
        let was_hung = pulse.hung_since.is_some();
        let legs = owed.get(key).filter(|_| !*is_down);
        let work = legs.and_then(|legs| {
            work_owed(legs, pulse, serves_alone(&at.instance) && !pulse.refuses_checks)
        });
        // A check has to be sent first, and in a full batch waits until one of the answers ends.
        let generating = legs.into_iter().flatten().filter(|leg| leg.generates).count() as u32;
        let for_check = if pulse.keeps_no_counts() && generating > 0 {
            LEAST_SILENCE + WAIT_A_LEG * generating
        } else {
            Duration::ZERO
        };
        if legs.is_none_or(|legs| legs.iter().all(|leg| leg.is_siblings))
            && !serves_alone(&at.instance)
        {
            pulse.hung_since.take_if(|since| now > *since + RETRY_UNCHECKED_AFTER);
        }
        pulse.judge(work.map(|(oldest, tokens)| (oldest, time_for(load, tokens) + for_check)), now);
        let role = at.instance.registration.role.name();
        match (was_hung, pulse.hung_since) {
            (false, Some(since)) => tracing::warn!(
                "{role} {} rank {} has had work and shown no progress for {:.0?}, so it gets no \
                 more. See its log, and restart it if it has hung",
                at.instance.name(),
                at.rank,
                now.saturating_duration_since(since)
            ),
            (true, None) => {
                tracing::info!("{role} {} rank {} is used again", at.instance.name(), at.rank)
            }
            _ => {}
        }
    });
    ranks.follow_pulses(now);
}

fn loss_of<L>(rank: &Rank<L>) -> Option<Loss> {
    let role = rank.at.instance.registration.role;
    let hung = rank.pulse.hung_since.map(|since| Loss::Hung(role, since));
    rank.is_down.then_some(Loss::Down(role)).or(hung)
}

impl Scheduler {
    /// For `Event::Tick`.
    pub(super) fn look_for_stalls(&mut self, now: Instant) {
        if self.last_tick.replace(now).is_some_and(|last| now > last + LONGEST_GAP) {
            self.watched_since = Some(now);
        }
        let watched = |sent: Instant| self.watched_since.map_or(sent, |since| since.max(sent));
        let mut prefills = BTreeMap::<_, Vec<_>>::new();
        let own = self.ledger.prefills.values().map(|share| (share, false));
        let heard = self.siblings.iter().flat_map(|x| x.prefill_shares()).map(|x| (x, true));
        for (share, is_siblings) in own.chain(heard) {
            prefills.entry(share.rank).or_default().push(Owed {
                sent: watched(share.placed),
                tokens: if share.has_output { 0 } else { share.tokens },
                generates: !is_siblings && !matches!(share.usage, PrefillUse::Leg),
                has_output: share.has_output,
                is_siblings,
            });
        }
        let mut decodes = BTreeMap::<_, Vec<_>>::new();
        let mut lost_pushes = Vec::new();
        for share in self.ledger.decodes.values() {
            let tokens = match share.stage {
                Stage::Counted | Stage::Early | Stage::Unread => continue,
                // The prefill may be the one that keeps it waiting.
                Stage::HandedOff(_) if share.mode == Mode::Write => {
                    lost_pushes
                        .extend(self.pair_of(share).filter(|_| self.has_lost_push(share, now)));
                    continue;
                }
                Stage::HandedOff(_) => share.prompt.tokens / TRANSFER_SPEEDUP,
                Stage::Alone => share.prompt.tokens,
                Stage::Running => 0,
            };
            let has_output = matches!(share.stage, Stage::Running);
            let owed = Owed {
                sent: watched(share.sent),
                tokens,
                generates: true,
                has_output,
                is_siblings: false,
            };
            decodes.entry(share.rank).or_default().push(owed);
        }
        let lost_pushes: Vec<_> =
            lost_pushes.into_iter().map(|pair| pair.map(RankRef::clone)).collect();
        for [prefill, decode] in &lost_pushes {
            self.pairs.suspect(prefill, decode, now);
        }
        self.pairs.tick(now);
        judge(&mut self.prefills, &prefills, |load, tokens| load.ample_time_for(tokens), now);
        let assumed = ThroughputEstimate::default();
        judge(&mut self.decodes, &decodes, |_, tokens| assumed.ample_time_for(tokens), now);
    }

    pub(super) fn pair_of(&self, share: &DecodeShare) -> Option<[&RankRef; 2]> {
        Some([&self.prefills.get(share.prefill?)?.at, &self.decodes.get(share.rank)?.at])
    }

    /// Whether a WRITE decode has long been free to start a leg, and no KV has crossed its link.
    fn has_lost_push(&self, share: &DecodeShare, now: Instant) -> bool {
        let Some((decode, pair)) = self.decodes.get(share.rank).zip(self.pair_of(share)) else {
            return false;
        };
        // Pushes wait behind one another.
        let ahead = decode.load.arriving_tokens / TRANSFER_SPEEDUP;
        let patience = LEAST_SILENCE + ThroughputEstimate::default().ample_time_for(ahead);
        share.mode == Mode::Write
            && now > share.sent.max(self.watched_since.unwrap_or(share.sent)) + patience
            && decode.load.is_free_to_start(share.stage, self.options.decode)
            && !self.pairs.has_succeeded_since(pair[0], pair[1], share.sent)
    }

    /// What an attempt that has no output yet is waiting for in vain.
    pub fn loss(&self, ticket: Ticket, now: Instant) -> Option<Loss> {
        let prefill = self.ledger.prefills.get(&ticket).and_then(|x| self.prefills.get(x.rank));
        let at_decode = || {
            let share = self.ledger.decodes.get(&ticket)?;
            let decode = self.decodes.get(share.rank)?;
            let pair = self.pair_of(share).filter(|_| !share.is_pinned);
            let fault = pair.and_then(|[prefill, decode]| self.pairs.fault(prefill, decode));
            // A leg that has its KV is none the worse for transfers that fail now.
            let has_kv = || self.evidence(ticket).started_by.is_some();
            let fault = fault.filter(|cause| *cause == Cause::WrongText || !has_kv());
            // A decode that has never answered may have its KV, and be compiling.
            let is_pinned_in_vain =
                || share.is_pinned && decode.pulse.has_worked && self.has_lost_push(share, now);
            fault
                .map(Loss::Pair)
                .or(loss_of(decode))
                .or_else(|| is_pinned_in_vain().then_some(Loss::Push))
        };
        at_decode().or(prefill.and_then(loss_of))
    }

    /// Whether any attempt has a `loss`.
    pub fn has_losses(&self, now: Instant) -> bool {
        let may_have = self.pairs.has_trouble(false)
            || self.prefills.all().any(|rank| loss_of(rank).is_some())
            || self.decodes.all().any(|rank| loss_of(rank).is_some());
        let prefills = self.ledger.prefills.iter().filter(|(_, share)| !share.has_output);
        let decodes = self.ledger.decodes.iter();
        let decodes = decodes.filter(|(_, x)| !matches!(x.stage, Stage::Running | Stage::Unread));
        let mut waiting =
            prefills.map(|(ticket, _)| ticket).chain(decodes.map(|(ticket, _)| ticket));
        may_have && waiting.any(|ticket| self.loss(*ticket, now).is_some())
    }

    /// Whether the tokens of running streams would tell anything.
    pub fn has_silent_rank(&self) -> bool {
        self.prefills.all().any(|rank| rank.pulse.wants_report())
            || self.decodes.all().any(|rank| rank.pulse.wants_report())
    }

    /// `None` unless the rank is hung or down.
    pub fn rank_loss(&self, rank: &RankRef) -> Option<Loss> {
        match rank.instance.registration.role {
            Role::Prefill => loss_of(self.prefills.find(rank)?),
            Role::Decode => loss_of(self.decodes.find(rank)?),
        }
    }

    pub fn doubted_pairs(&self) -> impl Iterator<Item = DoubtedPair> {
        self.pairs.doubted()
    }

    pub fn broken_pairs(&self) -> impl Iterator<Item = BrokenPair> {
        self.pairs.broken()
    }

    /// What to tell a client when every instance serves and no pair works.
    pub fn worst_fault(&self) -> Option<&'static str> {
        let is_out = self.prefills.has_rank_beyond_hope() || self.decodes.has_rank_beyond_hope();
        let hung = is_out.then_some("an engine has hung; see /workers");
        hung.or(self.broken_pairs().map(|pair| pair.cause).max().map(|cause| cause.summary()))
    }
}
