//! Finds a stream's cut, starts its continuation, and checks that before the client gets any of it.

use std::sync::Arc;
use std::time::Instant;

use super::detokenize::detokenize;
use super::followed::{Followed, StreamStep};
use super::{Resumer, Unmoved};
use crate::fleet::{Member, RankRef};
use crate::openai::continuation;
use crate::openai::resume::{Cut, Relayed, ResumeCause, ResumeRefusal, Transcript};
use crate::openai::{Request, Sequence};
use crate::upstream::relay::Served;
use crate::upstream::{Job, driver};

/// A stream that has failed more often than this is likely to be the cause.
const MOST_FAILURES: u32 = 8;
/// Of chunks with no text, before a continuation's first that has some.
const MOST_UNCHECKED_BYTES: usize = 1 << 20;

impl Resumer {
    fn current(&self) -> Result<&Followed, ResumeRefusal> {
        self.current.as_deref().ok_or(ResumeRefusal::NoEngine)
    }

    /// Changes the stream only if it succeeds, so the future may be dropped.
    pub(super) async fn resume(
        &mut self,
        cause: ResumeCause,
        out: &mut Relayed,
    ) -> Result<(), Unmoved> {
        match self.current.as_mut() {
            Some(current) if current.transcript.is_finished() => current.transcript.stop()?,
            _ => self.continue_elsewhere(cause, out).await?,
        }
        self.job.upstream.telemetry.metrics.record_resumed(cause);
        tracing::debug!(request_id = %self.job.trace.id, cause = cause.name(), "resumed a stream");
        Ok(())
    }

    async fn continue_elsewhere(
        &mut self,
        cause: ResumeCause,
        out: &mut Relayed,
    ) -> Result<(), Unmoved> {
        let current = self.current()?;
        let source = current.rank.clone();
        let places = current.transcript.places_to_cut(&source.instance.capabilities)?;
        if cause != ResumeCause::Drain {
            self.note_failure(&source, current.began).await?;
        }
        let cut = self.find_cut(places, &source).await?;
        loop {
            let mut first = Relayed::default();
            let transcript = self.current()?.transcript.after(&cut, &mut first);
            if transcript.is_stopped() {
                self.current.as_mut().ok_or(ResumeRefusal::NoEngine)?.transcript = transcript;
            } else {
                let mut next = self.start(transcript, &source).await?;
                if !read_first_text(&self.job, &mut next, &mut first).await {
                    let rank = next.rank.clone();
                    let began = next.began;
                    drop(next);
                    self.note_failure(&rank, began).await?;
                    continue;
                }
                check_first_text(&self.job, &mut next).await?;
                self.current = Some(next);
            }
            *out = first;
            return Ok(());
        }
    }

    async fn note_failure(&mut self, rank: &RankRef, began: Instant) -> Result<(), Unmoved> {
        self.job.after_broken_stream(rank, began).await.map_err(Unmoved::Poison)?;
        if self.failures == MOST_FAILURES {
            return Err(ResumeRefusal::TooOften.into());
        }
        self.failures += 1;
        self.avoid.push(rank.instance.id);
        Ok(())
    }

    async fn find_cut(
        &mut self,
        places: Vec<usize>,
        source: &RankRef,
    ) -> Result<Cut, ResumeRefusal> {
        let mut cut = Ok(Cut::default());
        for tokens in places {
            let ids = self.current()?.transcript.ids_around(tokens);
            let decoded = detokenize(&self.job, &ids, None, Some(source)).await?;
            cut = self.current()?.transcript.cut_at(tokens, &decoded);
            if !matches!(cut, Err(ResumeRefusal::UncleanCut)) {
                break;
            }
        }
        cut
    }

    async fn start(
        &mut self,
        transcript: Transcript,
        source: &RankRef,
    ) -> Result<Box<Followed>, Unmoved> {
        let limits = Job::limits(&self.job.config.settings);
        let request = continuation(&self.job.request, &self.sequence, &transcript, limits)?;
        let job = self.job_for(request, source)?;
        match driver::open(job, Sequence::default()).await {
            Ok(Served::Stream(_, relay)) => Ok(Followed::new(&self.job, relay, transcript)),
            _ => {
                self.job.refuse_if_poison().map_err(Unmoved::Poison)?;
                Err(ResumeRefusal::NoEngine.into())
            }
        }
    }

    fn job_for(&self, request: Request, source: &RankRef) -> Result<Arc<Job>, ResumeRefusal> {
        let job = &self.job;
        let mut buffer = job.buffer.another();
        buffer.grow(request.body_bytes()).map_err(|_| ResumeRefusal::Memory)?;
        // A demand that avoids something is a retry, and so is never appended on a decode.
        let mut avoid = vec![source.instance.id];
        avoid.extend(&self.avoid);
        let is_too_old = |member: &&Member| !request.can_continue_on(&member.instance.capabilities);
        job.upstream.fleet.read(|fleet| {
            avoid.extend(fleet.members().filter(is_too_old).map(|member| member.instance.id));
        });
        Ok(Arc::new(Job {
            upstream: job.upstream.clone(),
            config: job.config.clone(),
            request: Arc::new(request),
            headers: job.headers.clone(),
            session: job.session,
            conversation: job.conversation,
            target: job.target.clone(),
            avoid,
            losses: job.losses.clone(),
            earlier_ids: job.earlier_ids.clone(),
            trace: job.trace.clone(),
            keep_alives: job.keep_alives.clone(),
            buffer,
        }))
    }
}

/// False if the continuation fails before it has said anything.
async fn read_first_text(job: &Job, next: &mut Followed, first: &mut Relayed) -> bool {
    while next.transcript.awaits_first_text() && first.bytes.len() <= MOST_UNCHECKED_BYTES {
        match next.step(first).await {
            StreamStep::Broken(_) | StreamStep::Ended => return false,
            StreamStep::Tick if next.has_stalled(job) => return false,
            StreamStep::Tick | StreamStep::Read => {}
        }
    }
    true
}

async fn check_first_text(job: &Job, next: &mut Followed) -> Result<(), ResumeRefusal> {
    let ids = next.transcript.first_ids(next.prefilled_tokens)?.to_vec();
    let rank = next.rank.clone();
    let decoded = match ids.is_empty() {
        true => String::new(),
        false => detokenize(job, &ids, Some(&rank), None).await?,
    };
    next.transcript.check_first_text(&decoded)
}
