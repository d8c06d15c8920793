//! Asks an engine for the text of some token ids. The proxy has no tokenizer.

use std::sync::Arc;
use std::time::{Duration, Instant};

use http::{Method, Uri};
use serde_json::json;

use crate::fleet::{Health, Instance, Member, RankRef};
use crate::json::Object;
use crate::openai::IdRewrite;
use crate::openai::resume::ResumeRefusal;
use crate::request::Failure;
use crate::upstream::{Answer, Call, Job};

/// An API server answers this without its engine, in milliseconds.
const TIMEOUT: Duration = Duration::from_secs(2);
const ASKED_A_ROUND: usize = 4;
const BETWEEN_ROUNDS: Duration = Duration::from_millis(100);

/// Healthy instances of the request's model, in the order to ask them.
fn instances(job: &Job, first: Option<&RankRef>, last: Option<&RankRef>) -> Vec<Arc<Instance>> {
    let model = job.request.model.as_deref();
    let is_able = |x: &&Member| {
        x.health == Health::Healthy && model.is_none_or(|model| x.instance.may_serve(model))
    };
    let mut instances: Vec<_> = job
        .upstream
        .fleet
        .read(|fleet| fleet.members().filter(is_able).map(|x| x.instance.clone()).collect());
    fastrand::shuffle(&mut instances);
    let is = |rank: Option<&RankRef>, id| rank.is_some_and(|rank| rank.instance.id == id);
    instances.sort_by_key(|instance| (!is(first, instance.id), is(last, instance.id)));
    instances.truncate(ASKED_A_ROUND);
    instances
}

/// Waits for an instance to answer for as long as a request waits for a pair.
pub async fn detokenize(
    job: &Job,
    ids: &[u32],
    ask_first: Option<&RankRef>,
    ask_last: Option<&RankRef>,
) -> Result<String, ResumeRefusal> {
    let settings = &job.config.settings;
    let call = Call {
        method: Method::POST,
        uri: Uri::from_static("/detokenize"),
        headers: job.headers.clone(),
        body: json!({"model": job.request.model, "tokens": ids}).to_string().into(),
        ids: IdRewrite::default(),
        timeout: TIMEOUT,
    };
    let began = Instant::now();
    loop {
        let mut is_refused = false;
        for instance in instances(job, ask_first, ask_last) {
            match job.upstream.call(&instance, &call, settings).await {
                Ok(Answer::Whole(reply)) => {
                    let text = Object::parse(reply.body).ok().and_then(|x| x.decode("prompt"));
                    return text.ok_or(ResumeRefusal::NoEngine);
                }
                Err(Failure::Engine(reply)) => is_refused |= reply.status.is_client_error(),
                _ => {}
            }
        }
        if is_refused || began.elapsed() >= settings.pair_wait_secs.0 {
            return Err(ResumeRefusal::NoEngine);
        }
        tokio::time::sleep(BETWEEN_ROUNDS).await;
    }
}
