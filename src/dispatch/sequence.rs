//! Serves one sequence: places it, and tries again on other instances until it has an answer.

use std::sync::Arc;
use std::time::Instant;

use http::StatusCode;
use tokio::sync::oneshot;

use super::attempt::Attempt;
use super::failure::{Lateness, LegError, LegFailure, Retry};
use super::lease::Lease;
use super::{Answer, Failure, Job, direct, preflight};
use crate::app::App;
use crate::error::ApiError;
use crate::fleet::{Instance, Outage};
use crate::moriio::{Mode, Role};
use crate::openai::{Engines, Part, Plan, needs_one_instance};
use crate::schedule::{Demand, Event, RankRef, Shape};

/// Bounds the retries that cost no try.
const MOST_FREE_RETRIES: u32 = 16;
const MOST_STALE_RETRIES: u32 = 3;
/// A limit is only a ceiling, and a running request is on average half done.
const LONGEST_EXPECTED_OUTPUT: u64 = 4096;
const DEFAULT_EXPECTED_OUTPUT: u64 = 256;

pub fn engines<'a>(prefill: &'a RankRef, decode: &'a RankRef) -> Engines<'a> {
    let (prefill, decode) = (&*prefill.instance, &*decode.instance);
    Engines {
        mode: prefill.registration.mode,
        prefill: &prefill.capabilities,
        decode: &decode.capabilities,
        any_dp: prefill.topology.dp_size() > 1 || decode.topology.dp_size() > 1,
        context: decode.context_length(),
        same_context: decode.context_length().is_some_and(|x| prefill.context_length() == Some(x)),
        decode_speculates: decode.profile.speculates,
    }
}

/// Holds a failure against the instance or rank that caused it.
pub fn blame(app: &App, pick: &RankRef, error: &LegError) {
    if error.is_refusal() {
        app.change_member(&pick.instance, |member| {
            member.record_outage(Outage::Refused, Instant::now())
        });
    } else if error.is_engine_fault()
        && app.placer.update(|x, now| {
            let before = x.is_ejected(pick, now);
            x.apply(Event::RankFailed(pick), now);
            !before && x.is_ejected(pick, now)
        })
    {
        tracing::warn!(
            "ejected {} rank {} for a while: it keeps failing",
            pick.instance.name(),
            pick.rank
        );
    }
}

fn ask(job: &Job, part: &Part) -> Demand {
    let (request, prompt) = (&job.request, job.request.prompt(part));
    let output =
        request.limit.map_or(DEFAULT_EXPECTED_OUTPUT, |x| (x / 2).min(LONGEST_EXPECTED_OUTPUT));
    Demand {
        model: request.model.as_deref().map(Into::into),
        session: job.session.unwrap_or(prompt.whole),
        prompt: Arc::new(prompt),
        output_tokens: if request.wants_decode() { output } else { 0 },
        shapes: &[Shape::Pair],
        pair_rule: None,
        pin: None,
        avoid: Vec::new(),
        retry: false,
    }
}

/// `alone` is the role that should serve the sequence with no transfer, if it can.
fn plan(job: &Job, part: &Part, lease: &Lease, alone: Option<Role>) -> Result<Plan, ApiError> {
    let engines = engines(&lease.prefill.pick, &lease.decode.pick);
    match job.request.plan(part, &engines)? {
        _ if alone == Some(Role::Decode) && engines.decode_serves_plain() => Ok(Plan::DecodeAlone),
        _ if alone.is_some() && engines.prefill_serves_plain() => Ok(Plan::PrefillAlone),
        _ if alone.is_some() && job.pinned.is_some() => {
            Err(ApiError::bad_request("This prefill cannot serve a request alone."))
        }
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
        return Ok(answer);
    }
    if plan == Plan::DecodeAlone {
        let Lease { prefill, decode: lease, .. } = lease;
        drop(prefill);
        return Box::pin(direct::generate(job, part, lease.pick.clone(), None, lease)).await;
    }
    let (sender, receiver) = oneshot::channel();
    job.app.attempts.spawn(Attempt::new(job.clone(), part.clone(), lease).run(plan, sender));
    let stopped =
        || LegFailure { at: prefill, error: LegError::Broken("the proxy is stopping".into()) };
    receiver.await.unwrap_or_else(|_| Err(stopped()))
}

/// The role that should serve a sequence alone after a late hand-off, if no pair should be tried.
fn stand_in(lateness: Lateness, decode: &RankRef, may_pair_again: bool) -> Option<Role> {
    let Instance { registration, capabilities, .. } = &*decode.instance;
    // A READ leg that cannot be closed goes on to read freed blocks into decode's prefix cache.
    let left_no_trace = registration.mode == Mode::Write || capabilities.clean_read_abort;
    match lateness {
        Lateness::Unsent if may_pair_again => None,
        Lateness::Unstarted if may_pair_again && left_no_trace => None,
        // Another pair would be no easier to prove, and generating is a decode's work.
        Lateness::Unproven => Some(Role::Decode),
        _ => Some(Role::Prefill),
    }
}

/// An engine may load an adapter when it is first named, so a prefill judges a name that none lists.
async fn serve_unlisted(
    job: &Arc<Job>,
    part: &Part,
    ask: Demand,
    unlisted: ApiError,
) -> Result<Answer, Failure> {
    if !job.app.placer.inspect(|scheduler| scheduler.has_pair(None)) {
        return Err(unlisted.into());
    }
    // It will nearly always be refused, so it counts as no prompt and waits behind none.
    let ask = Demand { model: None, prompt: Arc::default(), output_tokens: 0, retry: true, ..ask };
    let lease = job.app.placer.acquire(&job.app, &ask).await?;
    match plan(job, part, &lease, Some(Role::Prefill)) {
        Ok(plan @ Plan::PrefillAlone) => {
            let pair = [&lease.prefill.pick, &lease.decode.pick];
            preflight::confirm(job, part, pair, &engines(pair[0], pair[1]), plan).await?;
            Ok(try_once(job, part, lease, plan).await?)
        }
        _ => Err(unlisted.into()),
    }
}

pub async fn serve(job: Arc<Job>, part: Part) -> Result<Answer, Failure> {
    let (app, mut ask) = (&*job.app, ask(&job, &part));
    let mut alone = job.pinned.as_ref().filter(|pinned| pinned.alone).map(|_| Role::Prefill);
    let mut was_late = false;
    let (mut tries, mut free_retries) = (1, 0);
    loop {
        let asked = Instant::now();
        let lease = match &job.pinned {
            Some(pinned) => app.placer.pin(&ask, pinned)?,
            None => match app.placer.acquire(app, &ask).await {
                Err(unlisted) if unlisted.status == StatusCode::NOT_FOUND => {
                    return Box::pin(serve_unlisted(&job, &part, ask, unlisted)).await;
                }
                placed => placed?,
            },
        };
        app.telemetry.record_placement(
            &job.trail,
            asked.elapsed(),
            ask.prompt.tokens,
            lease.expected_hit_tokens,
        );
        let mut plan = plan(&job, &part, &lease, alone)?;
        let engines = engines(&lease.prefill.pick, &lease.decode.pick);
        if preflight::is_needed(&job, &engines) {
            let pair = [&lease.prefill.pick, &lease.decode.pick];
            plan = Box::pin(preflight::confirm(&job, &part, pair, &engines, plan)).await?;
        }
        let can_stand_in = engines.prefill_serves_plain();
        let failure = match try_once(&job, &part, lease, plan).await {
            Ok(answer) => {
                app.retry_budget.lock().record_success();
                return Ok(answer);
            }
            Err(failure) => failure,
        };
        let LegFailure { at, error } = &failure;
        blame(app, at, error);
        if !matches!(error, LegError::WouldReject | LegError::Stale) && !error.is_rejection() {
            app.telemetry.record_leg_failure(&job.trail, at, error);
            let blameless = matches!(error, LegError::Late(_)) && !error.is_engine_fault();
            ask.avoid.extend((!blameless).then_some(at.instance.id));
        }
        let stand_in = match error {
            LegError::WouldReject if !can_stand_in => {
                return Err(needs_one_instance("A prompt of one token").about("prompt").into());
            }
            // Prefill gives the very error, or the very answer, that one vLLM would.
            LegError::WouldReject => Some(Role::Prefill),
            LegError::Late(lateness) if can_stand_in => {
                let first_time = !std::mem::replace(&mut was_late, true);
                stand_in(*lateness, at, first_time && tries < app.settings().max_attempts.get())
            }
            _ => None,
        };
        alone = stand_in.or(alone);
        let retry = match error {
            _ if stand_in.is_some() => Retry::Free,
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
