//! Sends an attempt's legs, and takes in how they end.

use std::borrow::Cow;
use std::task::Poll;

use futures_util::FutureExt;
use tokio::time::Instant;

use crate::dispatch::connection::Connection;
use crate::dispatch::exchange::Output;
use crate::dispatch::failure::LegError;
use crate::json::Object;
use crate::moriio::{Handoff, HandoffError, Mode, RequestId, Side, decode_params, prefill_params};
use crate::openai::{Leg, PrefillUsage};
use crate::schedule::RankRef;

use super::{Attempt, DecodeLeg, PrefillLeg, Prefilled, Step};

fn side(pick: &RankRef) -> Side<'_> {
    let RankRef { instance, rank } = pick;
    Side {
        kv: Cow::Borrowed(&instance.registration.kv),
        topology: Cow::Borrowed(&instance.topology),
        rank: *rank,
    }
}

impl Attempt {
    pub(super) fn send_prefill(&mut self, connection: Box<Connection>) {
        let leg = Leg::Prefill(prefill_params(self.transfer, &side(&self.decode_at)));
        self.prefill = PrefillLeg::Running(
            self.job.send_leg(connection, &self.prefill_at, &self.part, &self.id, leg).boxed(),
        );
        self.stage_began = Instant::now();
        self.unanswered_at = self.stage_began;
    }

    /// The id and params of a decode leg to `decode`.
    pub(super) fn decode_leg(&self, decode: &RankRef) -> (RequestId, bytes::Bytes) {
        let (mode, handoff) = (self.mode(), self.prefilled().map(|prefilled| &prefilled.handoff));
        let mut prefill = side(&self.prefill_at);
        if let Some(handoff) = handoff {
            prefill = prefill.corrected(handoff, mode);
        }
        let confused =
            mode == Mode::Write && decode.instance.capabilities.write_notifies_decode_slot;
        let decode_slot = if confused { &prefill.kv } else { &decode.instance.registration.kv };
        let unchanged = !confused
            && matches!(prefill.kv, Cow::Borrowed(_))
            && decode.instance.id == self.decode_at.instance.id;
        let id = if unchanged {
            self.id.clone()
        } else {
            RequestId::new(&prefill.kv, decode_slot, self.transfer.0)
        };
        (id, decode_params(self.transfer, &prefill, mode, handoff))
    }

    pub(super) fn send_decode(&mut self, connection: Box<Connection>) {
        let (id, params) = self.decode_leg(&self.decode_at);
        let leg =
            self.job.send_leg(connection, &self.decode_at, &self.part, &id, Leg::Decode(params));
        (self.decode, self.decode_id) = (DecodeLeg::Running(leg.boxed()), Some(id));
    }

    /// Waits for either running leg to end. Dropping this future loses nothing.
    pub(super) async fn step(&mut self) -> Step {
        std::future::poll_fn(|cx| {
            if let PrefillLeg::Running(leg) = &mut self.prefill
                && let Poll::Ready(result) = leg.poll_unpin(cx)
            {
                return Poll::Ready(Step::Prefill(self.end_prefill(result)));
            }
            let DecodeLeg::Running(leg) = &mut self.decode else { return Poll::Pending };
            let result = std::task::ready!(leg.poll_unpin(cx));
            self.decode = if result.is_ok() { DecodeLeg::Collected } else { DecodeLeg::Failed };
            Poll::Ready(Step::Decode(result))
        })
        .await
    }

    fn read_prefill(&self, output: Output) -> Result<Box<Prefilled>, LegError> {
        let Output::Whole(reply) = output else { return Err(LegError::Malformed("a stream")) };
        let body = Object::parse(reply.body.clone())
            .map_err(|_| LegError::Malformed("a reply that is not JSON"))?;
        let RankRef { instance, rank } = &self.prefill_at;
        let handoff = Handoff::check(
            body.shared("kv_transfer_params"),
            self.transfer,
            *rank,
            instance.topology.dp_size(),
        )?;
        // Decode will dial these, so they are held to the rules for a ping.
        let (rules, vetted) = (&self.job.app.rules, |host| {
            instance.topology.hosts().contains(host) || *host == instance.registration.kv.host
        });
        if !handoff.named_hosts().all(|host| {
            vetted(host) || host.ip().map_or(rules.is_open(), |ip| rules.check(ip).is_ok())
        }) {
            return Err(LegError::Malformed(
                "a hand-off that names a host outside --allow-instance",
            ));
        }
        let known = instance.topology.dp_size_local();
        if let Some(echoed) =
            handoff.dp_size_local.filter(|size| *size != known && self.mode() == Mode::Write)
        {
            let warning = format!(
                "it has {echoed} DP ranks on a host, not {known}; list its hosts in an [[instance]] table"
            );
            self.job.app.change_member(instance, |member| member.warning = Some(warning));
        }
        Ok(Box::new(Prefilled {
            usage: PrefillUsage::of_reply(&body, handoff.cached_tokens),
            handoff,
            reply,
        }))
    }

    fn end_prefill(&mut self, result: Result<Output, LegError>) -> Result<(), LegError> {
        let result = result.and_then(|output| self.read_prefill(output));
        let (lease, verdict) = (self.prefill_lease.take(), self.verdict.take());
        let took = std::mem::replace(&mut self.stage_began, Instant::now()).elapsed();
        match result {
            Ok(prefilled) => {
                lease.into_iter().for_each(|lease| lease.computed(prefilled.usage));
                self.job.app.telemetry.record_prefill(&self.job.trail, took);
                verdict.map(|stream| stream.send(Ok(prefilled.usage)));
                self.prefill = PrefillLeg::HandedOver(prefilled);
                Ok(())
            }
            Err(error) => {
                if let (Some(stream), LegError::Handoff(error)) = (verdict, &error) {
                    let _ = stream.send(Err(*error));
                }
                lease.filter(|_| error.is_rejection()).into_iter().for_each(|x| x.rejected());
                let holds_none = error.is_rejection()
                    || matches!(error, LegError::Handoff(HandoffError::Missing));
                self.prefill = PrefillLeg::Failed { may_hold_blocks: !holds_none };
                Err(error)
            }
        }
    }

    pub(super) fn give_up_on_prefill(&mut self) {
        (self.prefill, self.verdict) = (PrefillLeg::Failed { may_hold_blocks: true }, None);
    }
}
