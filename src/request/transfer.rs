//! The two legs of one KV transfer: what each has been sent, and how each has ended.
//!
//! A `PairAttempt` owns it while a client waits, and a `Cleanup` after that.

use std::borrow::Cow;
use std::time::{Duration, Instant};

use bytes::Bytes;
use xxhash_rust::xxh3::xxh3_64;

use super::context::Context;
use super::failure::Lateness;
use super::timer::{Timer, Timers};
use super::{Action, LegError, LegId, Note, Output, Reply};
use crate::attempt::{Progress, Ticket};
use crate::fleet::RankRef;
use crate::json::Object;
use crate::moriio::{
    Handoff, HandoffError, Host, Mode, RequestId, Role, TransferId, TransferSide, decode_params,
    prefill_params,
};
use crate::openai::{Leg, PrefillUsage};
use crate::schedule::{Assignment, Placement};

/// The share of `defer_timeout` in which a hand-off may be used. Prefill's timer starts before its
/// reply arrives, and closing a leg takes time to reach the engine.
const USABLE_DEFER_TIME: f64 = 0.9;
/// How often, as a share of `defer_timeout`, a running prefill is noted to have no reply yet.
const WATCH_PREFILL_EVERY: f64 = 0.02;
pub(super) const WATCH_WRITE_EVERY: Duration = Duration::from_secs(2);

#[derive(Debug)]
pub(super) struct Prefilled {
    pub handoff: Handoff,
    pub usage: PrefillUsage,
    pub reply: Reply,
}

#[derive(Debug)]
pub(super) enum PrefillLeg {
    Unsent,
    Running,
    /// It holds the KV for decode.
    HandedOver(Box<Prefilled>),
    Failed {
        may_hold_blocks: bool,
    },
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) enum DecodeLeg {
    Unsent,
    Running,
    /// It has produced output, so it has the KV and has told prefill to free it.
    Collected,
    Failed,
}

pub(super) struct Transfer {
    pub ticket: Ticket,
    pub prefill_rank: RankRef,
    pub decode_rank: RankRef,
    pub id: TransferId,
    pub prefill_id: RequestId,
    pub prefill: PrefillLeg,
    pub decode: DecodeLeg,
    pub timers: Timers,
    decode_cache: Option<u64>,
    /// For how long this prefill keeps a hand-off.
    pub defer_timeout: Duration,
    passes_ids: bool,
    began: Instant,
    pub prefill_sent: Instant,
    pub decode_sent: Option<Instant>,
    /// When the proxy read prefill's reply or failure. Before that, it has no meaning.
    pub prefill_ended: Instant,
    /// Prefill had not replied by this time, so the hand-off is no older.
    pub unanswered_at: Instant,
    /// When `Timer::WatchPrefill` was set.
    watch_began: Instant,
}

fn side(RankRef { instance, rank }: &RankRef) -> TransferSide<'_> {
    TransferSide {
        kv: Cow::Borrowed(&instance.transfer_address),
        topology: Cow::Borrowed(&instance.topology),
        rank: *rank,
    }
}

impl Transfer {
    pub fn new(
        placement: &Placement,
        prefill: RankRef,
        decode: RankRef,
        context: &mut Context,
    ) -> Self {
        let nonce = context.surroundings.next_nonce();
        let prefill_kv = &prefill.instance.registration.kv;
        let prefill_id = RequestId::new(prefill_kv, &decode.instance.transfer_address, nonce);
        let assignment = Assignment::Pair { prefill: prefill.clone(), decode: decode.clone() };
        context.note(Note::Attempt { id: prefill_id.clone(), assignment });
        Self {
            defer_timeout: prefill.instance.defer_timeout(context.work.rules.defer_timeout),
            ticket: placement.ticket,
            decode_cache: placement.decode_cache,
            prefill_rank: prefill,
            decode_rank: decode,
            id: TransferId(nonce),
            prefill_id,
            prefill: PrefillLeg::Unsent,
            decode: DecodeLeg::Unsent,
            timers: Timers::default(),
            passes_ids: false,
            began: context.now,
            prefill_sent: context.now,
            decode_sent: None,
            prefill_ended: context.now,
            unanswered_at: context.now,
            watch_began: context.now,
        }
    }

    pub fn mode(&self) -> Mode {
        self.prefill_rank.instance.registration.mode
    }

    pub fn leg(&self, role: Role) -> LegId {
        LegId { ticket: self.ticket, role }
    }

    pub fn prefilled(&self) -> Option<&Prefilled> {
        if let PrefillLeg::HandedOver(prefilled) = &self.prefill { Some(prefilled) } else { None }
    }

    pub fn send_prefill(&mut self, passes_ids: bool, context: &mut Context) {
        let params = prefill_params(self.id, &side(&self.decode_rank));
        self.passes_ids = passes_ids;
        context.act(Action::Send {
            leg: self.leg(Role::Prefill),
            to: self.prefill_rank.clone(),
            id: self.prefill_id.clone(),
            sequence: context.work.sequence.clone(),
            body: if passes_ids { Leg::PrefillForIds(params) } else { Leg::Prefill(params) },
        });
        self.prefill = PrefillLeg::Running;
        self.prefill_sent = context.now;
        self.unanswered_at = context.now;
        self.timers.set(Timer::PrefillReply, context.now + context.work.rules.prefill_timeout);
        self.start_watch(context);
    }

    fn start_watch(&mut self, context: &Context) {
        let period = self.defer_timeout.mul_f64(WATCH_PREFILL_EVERY);
        self.watch_began = context.now;
        self.timers.set(Timer::WatchPrefill, context.now + period.max(Duration::from_millis(1)));
    }

    /// For `Timer::WatchPrefill`.
    pub fn note_no_reply(&mut self, context: &Context) {
        // A paused process wakes to its timers before it reads its sockets. So only a wait of the
        // usual length shows that the reply had not come when that wait began.
        let longest_wait = self.defer_timeout.mul_f64(2.0 * WATCH_PREFILL_EVERY);
        if context.now < self.watch_began + longest_wait {
            self.unanswered_at = self.watch_began;
        }
        self.start_watch(context);
    }

    /// When the hand-off may no longer be used. `None` if this prefill never frees it unasked.
    pub fn expiry(&self) -> Option<Instant> {
        let usable = self.defer_timeout.mul_f64(USABLE_DEFER_TIME);
        let expires = self.prefill_rank.instance.capabilities.frees_after_defer_timeout;
        expires.then(|| self.unanswered_at + usable)
    }

    pub fn has_expired(&self, context: &Context) -> bool {
        self.expiry().is_some_and(|expiry| expiry <= context.now)
    }

    /// After this, prefill no longer waits for a WRITE decode to announce its blocks.
    pub fn write_expiry(&self) -> Instant {
        self.prefill_ended + self.defer_timeout.mul_f64(USABLE_DEFER_TIME)
    }

    /// Whether decode may be waiting for its KV, and could be told to stop.
    pub fn may_await_push(&self, context: &Context) -> bool {
        self.mode() == Mode::Write
            && self.decode_rank.instance.capabilities.write_failed_message
            && context.surroundings.evidence(self.ticket).may_await_kv
    }

    /// A WRITE prefill replies before it pushes, and decode would wait for a dead one for good.
    pub fn writer_has_died(&self, context: &Context) -> bool {
        self.mode() == Mode::Write
            && context.surroundings.has_died_since(&self.prefill_rank.instance, self.began)
    }

    /// A READ decode caches a prompt's blocks before it reads them. So a read that came too late
    /// or broke down can leave wrong KV there, which a turn with no hand-off would use.
    pub fn check_for_misread(&self, decodes_error: &LegError, context: &mut Context) {
        let may_have_misread = match decodes_error {
            LegError::Late(lateness) => *lateness == Lateness::Unwatched,
            // It may wake after prefill has freed the blocks, and read before it sees the abort.
            LegError::Hung | LegError::WentDown => self.decode == DecodeLeg::Running,
            LegError::Status(_) => decodes_error.blame().is_some(),
            _ => false,
        };
        if self.mode() == Mode::Read && may_have_misread {
            context.report(self.ticket, Progress::CacheSpoiled);
        }
    }

    /// Names the prefix cache that a decode leg to `decode` is to use, if not the usual one.
    pub fn cache_on(&self, decode: &RankRef) -> Option<u64> {
        let own = || xxh3_64(self.id.0.as_str().as_bytes());
        decode.instance.may_cache_wrong_kv().then(own).or(self.decode_cache)
    }

    /// The id and `kv_transfer_params` of a decode leg to `decode`.
    pub fn decode_leg(&self, decode: &RankRef) -> (RequestId, Bytes) {
        let mode = self.mode();
        let handoff = self.prefilled().map(|prefilled| &prefilled.handoff);
        let mut prefill = side(&self.prefill_rank);
        if let Some(handoff) = handoff {
            prefill = prefill.corrected(handoff, mode);
        }
        let needs_prefill_in_decode_slot =
            mode == Mode::Write && decode.instance.capabilities.write_notifies_decode_slot;
        let same_addresses = matches!(prefill.kv, Cow::Borrowed(_))
            && decode.instance.id == self.decode_rank.instance.id;
        let id = if needs_prefill_in_decode_slot {
            RequestId::new(&prefill.kv, &prefill.kv, self.id.0)
        } else if same_addresses {
            self.prefill_id.clone()
        } else {
            RequestId::new(&prefill.kv, &decode.instance.transfer_address, self.id.0)
        };
        (id, decode_params(self.id, &prefill, mode, handoff))
    }

    fn read_prefill(&self, output: Output, context: &mut Context) -> Result<Prefilled, LegError> {
        let Output::Whole(reply) = output else { return Err(LegError::Malformed("a stream")) };
        let body = Object::parse(reply.body.clone()).map_err(LegError::NotJson)?;
        let RankRef { instance, rank } = &self.prefill_rank;
        let params = body.shared("kv_transfer_params");
        let mut handoff = Handoff::check(params, self.id, *rank, instance.topology.dp_size())?;
        instance.habits.record_handoff(handoff.has_checksums());
        if self.passes_ids {
            handoff.add_prompt_ids(body.shared("prompt_token_ids"));
        }
        // Decode will dial these hosts, so they are held to the rules for a ping.
        let may_dial = |host: &Host| {
            *host == instance.registration.kv.host
                || instance.topology.hosts().contains(host)
                || context.surroundings.allows(host)
        };
        if !handoff.named_hosts().all(may_dial) {
            return Err(LegError::Malformed(
                "a hand-off that names a host outside --allow-instance",
            ));
        }
        let layout = &instance.topology;
        if !handoff.is_located(layout) {
            return Err(HandoffError::Unusable("remote_host").into());
        }
        let known = layout.dp_size_local();
        if !layout.is_declared() && (!layout.is_complete() || handoff.contradicts(layout)) {
            handoff
                .node()
                .into_iter()
                .for_each(|(host, local)| instance.habits.record_node(handoff.rank, host, local));
        } else if let Some(echoed) = handoff.dp_size_local
            && echoed != known
            && self.mode() == Mode::Write
        {
            let warning = format!(
                "it has {echoed} DP ranks on a host, not {known}; correct the hosts in its [[instance]] table"
            );
            context.act(Action::Warn(self.prefill_rank.clone(), warning));
        }
        let usage = PrefillUsage::of_reply(&body, handoff.cached_tokens);
        Ok(Prefilled { handoff, usage, reply })
    }

    pub fn end_prefill(
        &mut self,
        result: Result<Output, LegError>,
        context: &mut Context,
    ) -> Result<PrefillUsage, LegError> {
        let took = context.now.saturating_duration_since(self.prefill_sent);
        self.prefill_ended = context.now;
        self.timers.stop(Timer::PrefillReply);
        self.timers.stop(Timer::WatchPrefill);
        match result.and_then(|output| self.read_prefill(output, context)) {
            Ok(prefilled) => {
                let usage = prefilled.usage;
                context.report(self.ticket, Progress::Prefilled(usage.prompt));
                let at = self.prefill_rank.clone();
                context.note(Note::Prefilled { at, usage: usage.prompt, took });
                self.prefill = PrefillLeg::HandedOver(Box::new(prefilled));
                Ok(usage)
            }
            Err(error) => {
                if error.is_rejection() {
                    context.report(self.ticket, Progress::Rejected);
                }
                context.report(self.ticket, Progress::Ended(Role::Prefill));
                let holds_none = error.is_rejection()
                    || matches!(error, LegError::Handoff(HandoffError::Missing));
                self.prefill = PrefillLeg::Failed { may_hold_blocks: !holds_none };
                Err(error)
            }
        }
    }

    pub fn end_decode(&mut self, result: &Result<Output, LegError>) {
        self.decode = if result.is_ok() { DecodeLeg::Collected } else { DecodeLeg::Failed };
    }
}
