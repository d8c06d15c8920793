//! Turns an attempt's output into the client's answer.

use tokio::sync::oneshot;

use crate::dispatch::Answer;
use crate::dispatch::exchange::Output;
use crate::dispatch::lease::DecodeLease;
use crate::dispatch::relay::{Source, Verdict, relay};
use crate::json::{Object, literal};

use super::{Attempt, Prefilled};

impl Attempt {
    pub(super) fn own_answer(&self, prefilled: &Prefilled) -> Answer {
        let mut reply = prefilled.reply.clone();
        if let Ok(body) = Object::parse(reply.body.clone()) {
            reply.body = body.edited(&[("kv_transfer_params", Some(literal("null")))]);
        }
        reply.body = self.job.rewrite_of(&self.id).apply(reply.body);
        Answer::Whole(reply)
    }

    pub(super) fn answer(&mut self, output: Output) -> Answer {
        let (job, usage) = (&self.job, self.prefilled().map(|prefilled| prefilled.usage));
        let id = self.decode_id.as_ref().unwrap_or(&self.id);
        let ids = job.rewrite_of(id);
        job.remember_response(&self.decode_at.instance, id, &ids, &output);
        let mut lease = self.decode_lease.take();
        lease.as_mut().map(DecodeLease::started);
        let handoff_time = usage.map(|_| self.stage_began.elapsed()).unwrap_or_default();
        match output {
            Output::Whole(mut reply) => {
                reply.body = ids.apply(usage.unwrap_or_default().apply(reply.body));
                Answer::Whole(reply)
            }
            Output::Stream(stream) => {
                job.app.telemetry.record_handoff(&job.trail, handoff_time);
                let verdict = usage.map_or_else(
                    || {
                        let (sender, receiver) = oneshot::channel();
                        self.verdict = Some(sender);
                        Verdict::Awaited(receiver)
                    },
                    Verdict::Known,
                );
                let (app, route, pick) =
                    (job.app.clone(), job.request.route, self.decode_at.clone());
                relay(Source { app, route, pick, ids, verdict }, stream, lease)
            }
        }
    }
}
