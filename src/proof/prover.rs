//! Runs the checks that the scheduler asks for, and tells it what they found.

use std::sync::Arc;
use std::time::Duration;

use serde_json::json;

use super::finding::{CheckCounter, finding_name};
use super::in_process::{InProcess, Sender};
use super::trial::{Depth, Failed, Fault, LONG_PROMPT_TOKENS, TOLERANCE, Trial};
use crate::fleet::Instance;
use crate::placement::Placer;
use crate::request::Target;
use crate::schedule::{Check, Event, Finding, RankRef, Why};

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
            while checks.try_join_next().is_some() {}
            tokio::time::sleep(POLL_EVERY).await;
        }
        checks.shutdown().await;
        self.sender.finish().await;
    }

    async fn answer(self: Arc<Self>, check: Check) {
        let finding = match &check {
            Check::Pair { prefill, decode, why } => self.check_pair(prefill, decode, *why).await,
            Check::Rank(rank) => self.check_rank(rank).await,
        };
        self.placer.apply(Event::Checked(&check, finding));
        self.counter.count(finding);
    }

    fn depth(&self, why: Why) -> Depth {
        let judges_text = self.sender.config.get().settings.verify_interval().is_some();
        match why {
            Why::Failing if judges_text => Depth::Short,
            Why::Failing => Depth::Completes,
            _ => Depth::Whole { long_tokens: LONG_PROMPT_TOKENS },
        }
    }

    async fn check_pair(&self, prefill: &RankRef, decode: &RankRef, why: Why) -> Finding {
        let instances = [&prefill.instance, &decode.instance];
        let trial = Trial {
            subject: &InProcess { sender: &self.sender, prefill, decode },
            model: base_models(&prefill.instance).find(|name| decode.instance.may_serve(name)),
            context: instances.iter().filter_map(|instance| instance.context_length()).min(),
            tolerance: TOLERANCE,
            depth: self.depth(why),
        };
        let Err(failed) = trial.run().await else { return Finding::Sound };
        log_failure(prefill, decode, &failed);
        failed.finding()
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
        Fault::Answer(_) => format!("on {}, it gave a wrong answer", failed.length),
        _ => failed.to_string(),
    };
    tracing::warn!(
        finding = finding_name(failed.finding()),
        "prefill {} -> decode {} did not pass its check: {reason}",
        place(prefill),
        place(decode),
    );
}
