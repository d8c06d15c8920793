//! Runs the checks that the scheduler asks for, and tells it what they found.

use std::panic::AssertUnwindSafe;
use std::sync::Arc;
use std::time::Duration;

use futures_util::FutureExt;
use serde_json::json;

use super::finding::{CheckCounter, finding_name, verdict};
use super::in_process::{InProcess, Sender};
use super::trial::{Failed, TOLERANCE, Trial, TrialError};
use crate::fleet::{Instance, RankRef};
use crate::health::{Check, Depth, Finding, Verdict};
use crate::placement::Placer;
use crate::request::Target;
use crate::schedule::Event;
use crate::upstream::close_idle_connections;

const POLL_EVERY: Duration = Duration::from_millis(100);

pub struct Prover {
    pub placer: Arc<Placer>,
    pub sender: Sender,
    pub counter: CheckCounter,
}

/// An adapter can be unloaded at any time, so a base model is asked for.
fn base_models(instance: &Instance) -> impl Iterator<Item = &str> {
    instance.model_names().filter(|name| !instance.has_adapter(name))
}

impl Prover {
    /// The scheduler paces the checks, and limits how many run at once.
    pub async fn run(self: Arc<Self>, is_stopping: impl Fn() -> bool) {
        let mut checks = tokio::task::JoinSet::new();
        while !is_stopping() {
            while let Some(check) = self.placer.take_check() {
                checks.spawn(self.clone().answer(check));
            }
            // Checks have this thread's connections to themselves, so nothing else closes them.
            close_idle_connections();
            // A request may be waiting for the check that follows one which has just ended.
            tokio::select! {
                Some(_) = checks.join_next() => {}
                () = tokio::time::sleep(POLL_EVERY) => {}
            }
        }
        checks.shutdown().await;
        self.sender.finish().await;
    }

    async fn answer(self: Arc<Self>, check: Check) {
        let run = async {
            match &check {
                Check::Pair { prefill, decode, depth, is_retrial } => {
                    self.check_pair(prefill, decode, *depth, *is_retrial).await
                }
                Check::Rank(rank) => Verdict::new(self.check_rank(rank).await, 0),
            }
        };
        // A check that never ended would keep its engines from every other.
        let verdict = AssertUnwindSafe(run).catch_unwind().await;
        let verdict = verdict.unwrap_or(Verdict::new(Finding::Inconclusive, 0));
        self.placer.apply(Event::Checked(&check, verdict));
        self.counter.count(verdict.finding);
    }

    async fn check_pair(
        &self,
        prefill: &RankRef,
        decode: &RankRef,
        depth: Depth,
        is_retrial: bool,
    ) -> Verdict {
        let instances = [&prefill.instance, &decode.instance];
        let subject = InProcess::new(&self.sender, prefill, decode);
        let trial = Trial {
            subject: &subject,
            model: base_models(&prefill.instance).find(|name| decode.instance.may_serve(name)),
            context: instances.iter().filter_map(|instance| instance.context_length()).min(),
            tolerance: TOLERANCE,
            is_retrial,
        };
        let result = match depth {
            Depth::Completes => {
                let result = trial.completes().await;
                let result = result.inspect_err(|failed| log_failure(prefill, decode, failed));
                return Verdict::new(result.map_or_else(|x| x.finding(), |()| Finding::Sound), 0);
            }
            Depth::Short => trial.short().await,
            // The prefills that give no reference include those that hang on a prompt of two chunks.
            Depth::Long(tokens) if !prefill.instance.serves_alone() => {
                return Verdict { fills_context: true, ..Verdict::new(Finding::Refused, tokens) };
            }
            Depth::Long(tokens) => trial.long(tokens).await,
        };
        let result = result.inspect_err(|failed| log_failure(prefill, decode, failed));
        Verdict { cost: subject.cost(), ..verdict(&result, depth.tokens()) }
    }

    async fn check_rank(&self, rank: &RankRef) -> Finding {
        let mut request = json!({"prompt": "Are you there?", "max_tokens": 1, "stream": true});
        if let Some(model) = base_models(&rank.instance).next() {
            request["model"] = model.into();
        }
        match self.sender.send(Target::Prefill(rank.clone()), &request).await {
            Ok(_) => Finding::Sound,
            Err(error) => error.finding(),
        }
    }
}

fn log_failure(prefill: &RankRef, decode: &RankRef, failed: &Failed) {
    let place = |rank: &RankRef| format!("{}/{}", rank.instance.name(), rank.rank);
    let reason = match failed.fault {
        // An answer that was made from stale blocks may quote a client's prompt.
        TrialError::WrongText(_) => format!("on {}, it gave a wrong answer", failed.length),
        TrialError::Unclear(_) => format!("on {}, its answers could not be judged", failed.length),
        _ => failed.to_string(),
    };
    let (prefill, decode) = (place(prefill), place(decode));
    let line = format!("prefill {prefill} -> decode {decode} did not pass its check: {reason}");
    match failed.finding() {
        // These recur at every check. The scheduler warns of the first.
        Finding::Unclear | Finding::Refused => tracing::debug!("{line}"),
        finding => tracing::warn!(finding = finding_name(finding), "{line}"),
    }
}
