//! `verify`: proves that KV gets from each prefill rank to each decode rank.

mod pairs;
mod pinned;
mod report;

use std::io::Write;
use std::time::Duration;

use self::pairs::NamedPair;
use self::pinned::Pinned;
use self::report::PairOutcome;
use futures_util::{StreamExt, stream};
use http::{Method, StatusCode};
use serde_json::Value;

use super::remote::{ProxyClient, RemoteError};
use super::{CommandResult, Remote};
use crate::health::{Finding, LONG_PROMPT_TOKENS, MOST_CHECKED_TOKENS, Verdict};
use crate::proof::{AskError, Failed, Passed, TOLERANCE, Trial, TrialError, verdict};
use crate::server::Status;

#[derive(Debug, clap::Args)]
pub struct VerifyOptions {
    /// Sample when there are more pairs than this; every rank is still covered
    #[arg(long, default_value = "256", value_name = "N")]
    max_pairs: usize,
    /// Difference in a token's logprob that counts as noise
    #[arg(long, default_value_t = TOLERANCE, value_name = "NATS")]
    tolerance: f64,
    /// Length of the long prompt, which shrinks to fit the model; 0 skips it
    #[arg(long, default_value_t = LONG_PROMPT_TOKENS, value_name = "N", value_parser = clap::value_parser!(u64).range(..=MOST_CHECKED_TOKENS))]
    long_prompt_tokens: u64,
    /// Also try the pairs that a restart has broken, or whose prefill kills decodes
    #[arg(long)]
    try_restarted: bool,
    /// Pairs to check at once
    #[arg(long, default_value = "4", value_name = "N")]
    concurrency: std::num::NonZeroUsize,
    /// Time for one request; an engine's first can be slow
    #[arg(long, default_value = "180")]
    timeout_secs: u32,
    #[command(flatten)]
    remote: Remote,
}

struct Verifier {
    client: ProxyClient,
    options: VerifyOptions,
    /// The reply of `/v1/models`, or null.
    models: Value,
}

impl Verifier {
    /// One instance's, so another's may be smaller. It only saves prompts that would be rejected.
    fn context_length(&self, model: &str) -> Option<u64> {
        let listed = self.models["data"].as_array()?.iter().find(|listed| listed["id"] == model);
        listed?["max_model_len"].as_u64()
    }

    /// An error means that nothing can be checked, for example without the admin key.
    async fn check(
        &self,
        pair: NamedPair<'_>,
        status: &Status,
    ) -> Result<PairOutcome, RemoteError> {
        if let Some(danger) = pair.danger(status).filter(|_| !self.options.try_restarted) {
            return Ok(PairOutcome::Untried(danger));
        }
        let timeout = Duration::from_secs(self.options.timeout_secs.into());
        let model = pair.model().map(String::as_str);
        let pinned = Pinned { client: &self.client, pair, timeout };
        let trial = Trial {
            subject: &pinned,
            model,
            context: model.and_then(|model| self.context_length(model)),
            tolerance: self.options.tolerance,
            is_retrial: false,
        };
        let long_tokens = self.options.long_prompt_tokens;
        let (result, asked) = match trial.short().await {
            // The prefills that give no reference include those that hang on a prompt of two chunks.
            Ok(short) if short.by_reference && long_tokens > short.length.tokens() => {
                let long = trial.long(long_tokens).await;
                (long.map(|long| Passed { length: long.length, ..short }), long_tokens)
            }
            short => (short, 0),
        };
        let verdict = verdict(&result, asked);
        let failed = match result {
            Ok(passed) => {
                tell_proxy(&pinned, verdict).await;
                return Ok(PairOutcome::Sound(passed));
            }
            Err(failed) => failed,
        };
        if let Failed { fault: TrialError::Request(AskError::Status { status, message }), .. } =
            &failed
        {
            match *status {
                StatusCode::CONFLICT => return Ok(PairOutcome::NotAPair),
                StatusCode::UNAUTHORIZED | StatusCode::FORBIDDEN => {
                    return Err(RemoteError::Refused { status: *status, message: message.clone() });
                }
                _ => {}
            }
        }
        let is_fault = matches!(verdict.finding, Finding::WrongText | Finding::Failed);
        let is_taken_out = is_fault && tell_proxy(&pinned, verdict).await;
        Ok(PairOutcome::Broken { failed, is_taken_out })
    }
}

/// What was found is worth printing even if the proxy cannot be told.
async fn tell_proxy(pinned: &Pinned<'_>, verdict: Verdict) -> bool {
    let told = pinned.report(verdict).await.inspect_err(|error| {
        let _ = writeln!(std::io::stderr(), "cannot tell the proxy of {}: {error}", pinned.pair);
    });
    told.is_ok()
}

pub async fn run(options: VerifyOptions) -> CommandResult {
    let client = options.remote.connect()?;
    let status: &Status = &client.json(Method::GET, "/workers").await?;
    let models = client.json(Method::GET, "/v1/models").await.unwrap_or_default();
    let verifier = &Verifier { client, options, models };
    let prefills = pairs::ranks(status, "prefill");
    let decodes = pairs::ranks(status, "decode");
    let chosen = pairs::choose(&prefills, &decodes, verifier.options.max_pairs);
    let total = chosen.len();
    let checks =
        stream::iter(chosen).map(|pair| async move { (pair, verifier.check(pair, status).await) });
    let mut checks = checks.buffer_unordered(verifier.options.concurrency.get());
    let mut outcomes = Vec::new();
    while let Some((pair, outcome)) = checks.next().await {
        let outcome = outcome?;
        let number = outcomes.len() + 1;
        let _ = writeln!(std::io::stderr(), "[{number}/{total}] {pair}: {}", outcome.cell());
        outcomes.push((pair, outcome));
    }
    report::conclude(status, &outcomes)
}
