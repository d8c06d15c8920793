//! Serves each of a request's sequences by itself, and merges their answers.

use std::sync::Arc;

use futures_util::stream::{self, BoxStream};
use futures_util::{StreamExt, TryStreamExt, future};
use http::HeaderMap;

use super::{Answer, EventBatch, Job, StreamState, driver, resume};
use crate::error::ApiError;
use crate::openai::{Sequence, StreamMerger, merge_replies, sse};
use crate::request::{Failure, Reply};

/// Sequences of one request that run at once.
const CONCURRENCY: usize = 64;
/// A stream's status waits for its first sequences to start, unless this much output is ready.
const MOST_HELD_BYTES: usize = 64 << 10;

/// Dropping the future abandons every sequence, and each cleans up after itself.
pub async fn serve(job: Arc<Job>) -> Result<Answer, Failure> {
    match (job.request.sequences(), job.request.stream) {
        (1, _) => serve_sequence(job, Default::default()).await,
        (_, false) => Box::pin(merge_whole(job)).await,
        (_, true) => Box::pin(merge_streams(job)).await,
    }
}

async fn serve_sequence(job: Arc<Job>, sequence: Sequence) -> Result<Answer, Failure> {
    match job.request.terms() {
        None => driver::serve(job, sequence).await,
        Some(_) => Box::pin(resume::serve(job, sequence)).await,
    }
}

fn unmergeable() -> Failure {
    ApiError::bad_gateway("An engine's reply is not a completion, so it cannot be merged.").into()
}

async fn merge_whole(job: Arc<Job>) -> Result<Answer, Failure> {
    let sequences: Vec<_> = job.request.each_sequence().enumerate().collect();
    let serve = |(index, sequence)| {
        let answer = driver::serve(job.clone(), sequence);
        async move { Ok::<_, Failure>((index, answer.await?)) }
    };
    let mut answers = stream::iter(sequences).map(serve).buffer_unordered(CONCURRENCY);
    let mut replies = Vec::new();
    let mut bytes = 0;
    while let Some((index, answer)) = answers.try_next().await? {
        let Answer::Whole(reply) = answer else { return Err(unmergeable()) };
        bytes += reply.body.len();
        if bytes > job.config.settings.max_payload_size.get() {
            return Err(ApiError::bad_request(
                "The reply is over max_payload_size. Send fewer prompts.",
            )
            .into());
        }
        replies.push((index, reply));
    }
    replies.sort_by_key(|(index, _)| *index);
    let bodies = replies.iter().map(|(_, reply)| reply.body.clone()).collect();
    let merged = merge_replies(bodies, job.request.samples).zip(replies.pop());
    let (body, (_, reply)) = merged.ok_or_else(unmergeable)?;
    Ok(Answer::Whole(Reply { body, ..reply }))
}

enum Arrival {
    Started(HeaderMap),
    Events(usize, EventBatch),
}

fn sequence_stream(
    index: usize,
    answer: Result<Answer, Failure>,
) -> BoxStream<'static, Result<Arrival, Failure>> {
    match answer {
        Ok(Answer::Stream(headers, batches)) => {
            let events = batches.map(move |batch| Arrival::Events(index, batch));
            stream::iter([Arrival::Started(headers)]).chain(events).map(Ok).boxed()
        }
        Ok(Answer::Whole(_)) => stream::iter([Err(unmergeable())]).boxed(),
        Err(failure) => stream::iter([Err(failure)]).boxed(),
    }
}

async fn merge_streams(job: Arc<Job>) -> Result<Answer, Failure> {
    let route = job.request.route;
    let mut merger = StreamMerger::new(job.request.samples);
    let sequences: Vec<_> = job.request.each_sequence().enumerate().collect();
    let mut awaited = sequences.len().min(CONCURRENCY);
    // Merging drops the sequences' own keep-alives, so the server is told to send one.
    let keep_alives = job.keep_alives.clone();
    let note_silence = move |next: &Result<Arrival, Failure>| {
        if let (Ok(Arrival::Events(_, batch)), Some(client)) = (next, &keep_alives)
            && batch.outputs == 0
            && batch.state == StreamState::Continues
        {
            client.notify_one();
        }
    };
    let start = move |(index, sequence)| {
        let answer = Box::pin(serve_sequence(job.clone(), sequence));
        stream::once(answer).flat_map(move |answer| sequence_stream(index, answer))
    };
    let mut arrivals =
        stream::iter(sequences).map(start).flatten_unordered(CONCURRENCY).inspect(note_silence);

    // One vLLM checks every prompt before it answers, so a rejection should be a status here too.
    let mut headers = HeaderMap::new();
    let mut held = Vec::new();
    let mut held_bytes = 0;
    while awaited > 0 && held_bytes < MOST_HELD_BYTES {
        match arrivals.try_next().await? {
            Some(Arrival::Started(first)) => {
                headers = first;
                awaited -= 1;
            }
            Some(Arrival::Events(index, batch)) => {
                held_bytes += batch.bytes.len();
                held.push(Ok(Arrival::Events(index, batch)));
            }
            None => break,
        }
    }

    let merge = move |next: Option<Result<Arrival, Failure>>| match next {
        Some(Ok(Arrival::Started(_))) => None,
        Some(Ok(Arrival::Events(index, batch))) => {
            let error = sse::events(&batch.bytes).find(|event| event.kind() == sse::Kind::Error);
            Some(match (merger.push(index, &batch.bytes), error) {
                (Some(bytes), None) => EventBatch { bytes, state: StreamState::Continues, ..batch },
                (Some(bytes), Some(error)) => {
                    EventBatch { bytes: [&bytes, error.0].concat().into(), ..batch }
                }
                (None, _) => EventBatch::broken(route, &unmergeable()),
            })
        }
        Some(Err(failure)) => Some(EventBatch::broken(route, &failure)),
        None => {
            Some(EventBatch { bytes: merger.finish(), outputs: 0, state: StreamState::Complete })
        }
    };
    let all = stream::iter(held).chain(arrivals).map(Some).chain(stream::iter([None]));
    let batches =
        all.map(merge).filter_map(|batch| future::ready(batch.filter(|x| !x.bytes.is_empty())));
    Ok(Answer::Stream(headers, batches.boxed()))
}
