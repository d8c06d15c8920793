//! Serves one sequence: places it, and tries again on other instances until it has an answer.

use std::sync::Arc;
use std::time::Instant;

use tokio::sync::oneshot;

use super::attempt::Attempt;
use super::failure::{LegError, LegFailure, Retry};
use super::lease::Lease;
use super::{Answer, Failure, Job, direct};
use crate::app::App;
use crate::error::ApiError;
use crate::fleet::Outage;
use crate::openai::{Engines, Part, Plan};
use crate::schedule::{Ask, Pick};

/// Bounds the retries that cost no try.
const MOST_FREE_RETRIES: u32 = 16;
const MOST_STALE_RETRIES: u32 = 3;
/// A limit is only a ceiling, and a running request is on average half done.
const LONGEST_EXPECTED_OUTPUT: u64 = 4096;
const DEFAULT_EXPECTED_OUTPUT: u64 = 256;

pub fn engines<'a>(prefill: &'a Pick, decode: &'a Pick) -> Engines<'a> {
    let (prefill, decode) = (&*prefill.instance, &*decode.instance);
    Engines {
        mode: prefill.registration.mode,
        prefill: &prefill.capabilities,
        decode: &decode.capabilities,
        any_dp: prefill.topology.dp_size() > 1 || decode.topology.dp_size() > 1,
        context: decode.context_length(),
    }
}

/// Holds a failure against the instance or rank that caused it.
pub fn blame(app: &App, pick: &Pick, error: &LegError) {
    if error.is_refusal() {
        app.change_member(&pick.instance, |member| {
            member.record_outage(Outage::Refused, Instant::now())
        });
    } else if error.is_engine_fault() && app.placer.update(|x, now| x.record_failure(pick, now)) {
        tracing::warn!(
            "ejected {} rank {} for a while: it keeps failing",
            pick.instance.name(),
            pick.rank
        );
    }
}

fn ask(job: &Job, part: &Part) -> Ask {
    let (request, prompt) = (&job.request, job.request.prompt(part));
    let output =
        request.limit.map_or(DEFAULT_EXPECTED_OUTPUT, |x| (x / 2).min(LONGEST_EXPECTED_OUTPUT));
    Ask {
        model: request.model.as_deref().map(Into::into),
        session: job.session.unwrap_or(prompt.whole),
        prompt: Arc::new(prompt),
        output_tokens: request.wants_decode().then_some(output),
        avoid: Vec::new(),
        retry: false,
    }
}

fn plan(job: &Job, ask: &Ask, lease: &Lease, alone: bool) -> Result<Plan, ApiError> {
    let engines = engines(&lease.prefill.pick, &lease.decode.pick);
    match job.request.plan(&ask.prompt, &engines)? {
        _ if alone && engines.prefill_serves_plain() => Ok(Plan::PrefillAlone),
        _ if alone => Err(ApiError::bad_request("This prefill cannot serve a request alone.")),
        Plan::AtOnce if job.app.config.writes_in_sequence() => Ok(Plan::InSequence),
        plan => Ok(plan),
    }
}

async fn try_once(
    job: &Arc<Job>,
    part: &Part,
    lease: Lease,
    plan: Plan,
) -> Result<Answer, LegFailure> {
    let prefill = lease.prefill.pick.clone();
    if plan == Plan::PrefillAlone {
        let Lease { prefill: lease, decode, .. } = lease;
        drop(decode);
        if job.request.limit.is_none_or(|limit| limit > 1) {
            lease.discount();
        }
        let answer = Box::pin(direct::generate(job, part, prefill.clone(), None, lease)).await?;
        job.app.placer.inspect(|scheduler| scheduler.record_success(&prefill));
        return Ok(answer);
    }
    let (sender, receiver) = oneshot::channel();
    job.app.attempts.spawn(Attempt::new(job.clone(), part.clone(), lease).run(plan, sender));
    let stopped =
        || LegFailure { at: prefill, error: LegError::Broken("the proxy is stopping".into()) };
    receiver.await.unwrap_or_else(|_| Err(stopped()))
}

pub async fn serve(job: Arc<Job>, part: Part) -> Result<Answer, Failure> {
    let (app, mut ask) = (&*job.app, ask(&job, &part));
    let mut alone = job.pinned.as_ref().is_some_and(|pinned| pinned.alone);
    let (mut tries, mut free_retries) = (1, 0);
    loop {
        let asked = Instant::now();
        let lease = match &job.pinned {
            Some(pinned) => app.placer.pin(&ask, pinned)?,
            None => app.placer.acquire(app, &ask).await?,
        };
        app.telemetry.record_placement(
            &job.trail,
            asked.elapsed(),
            ask.prompt.tokens,
            lease.expected_hit_tokens,
        );
        let plan = plan(&job, &ask, &lease, alone)?;
        let failure = match try_once(&job, &part, lease, plan).await {
            Ok(answer) => {
                app.retry_budget.lock().record_success();
                return Ok(answer);
            }
            Err(failure) => failure,
        };
        let LegFailure { at, error } = &failure;
        blame(app, at, error);
        match error {
            // Prefill gives the very error, or the very answer, that one vLLM would.
            LegError::WouldReject => alone = true,
            LegError::Stale => {}
            _ if error.is_rejection() => {}
            _ => {
                app.telemetry.record_leg_failure(&job.trail, at, error);
                ask.avoid.push(at.instance.id);
            }
        }
        let retry = match error {
            // Again and again, it is more likely this request that closes them.
            LegError::Stale if free_retries >= MOST_STALE_RETRIES => Retry::Counted,
            _ => error.retry(),
        };
        *(if retry == Retry::Free { &mut free_retries } else { &mut tries }) += 1;
        let allowed = retry != Retry::Never
            && tries <= app.settings().max_attempts.get()
            && free_retries <= MOST_FREE_RETRIES
            && (job.pinned.is_none() || matches!(error, LegError::Stale))
            && app.placer.inspect(|scheduler| scheduler.has_pair(ask.model.as_deref()))
            && (retry != Retry::Budgeted || app.retry_budget.lock().spend(Instant::now()));
        if !allowed {
            return Err(failure.into());
        }
        app.telemetry.count_retry(error.cause());
        ask.retry = true;
    }
}
