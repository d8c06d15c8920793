//! Serves a request as one pair for each of its sequences, and merges their answers.

use std::sync::Arc;

use futures_util::stream::{self, BoxStream};
use futures_util::{StreamExt, TryStreamExt, future};
use http::HeaderMap;

use super::{Answer, Failure, Flow, Job, Piece, direct, sequence};
use crate::error::ApiError;
use crate::openai::{StreamMerger, merge_replies, sse};

/// Sequences of one request that run at once.
const CONCURRENCY: usize = 64;
/// A stream's status waits for its first sequences to start, unless this much output is ready.
const MOST_HELD_BYTES: usize = 64 << 10;

/// Dropping the future abandons every sequence, and each cleans up after itself.
pub async fn serve(job: Arc<Job>) -> Result<Answer, Failure> {
    if let Some(previous) = job.request.previous_response() {
        return Box::pin(direct::continue_response(&job, previous)).await;
    }
    match (job.request.sequences(), job.request.stream) {
        (1, _) => sequence::serve(job, Default::default()).await,
        (_, false) => Box::pin(merge_whole(job)).await,
        (_, true) => Box::pin(merge_streams(job)).await,
    }
}

fn unmergeable() -> Failure {
    ApiError::bad_gateway("An engine's reply is not a completion, so it cannot be merged.").into()
}

async fn merge_whole(job: Arc<Job>) -> Result<Answer, Failure> {
    let parts: Vec<_> = job.request.parts().enumerate().collect();
    let serve = |(index, part)| {
        let answer = sequence::serve(job.clone(), part);
        async move { Ok::<_, Failure>((index, answer.await?)) }
    };
    let mut answers = stream::iter(parts).map(serve).buffer_unordered(CONCURRENCY);
    let (mut replies, mut bytes) = (Vec::new(), 0);
    while let Some((index, answer)) = answers.try_next().await? {
        let Answer::Whole(reply) = answer else { return Err(unmergeable()) };
        bytes += reply.body.len();
        if bytes > job.app.settings().max_payload_size.get() {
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
    Ok(Answer::Whole(super::Reply { body, ..reply }))
}

enum Progress {
    Started(HeaderMap),
    Events(usize, Piece),
}

fn part_stream(
    index: usize,
    answer: Result<Answer, Failure>,
) -> BoxStream<'static, Result<Progress, Failure>> {
    match answer {
        Ok(Answer::Stream(headers, pieces)) => {
            let events = pieces.map(move |piece| Progress::Events(index, piece));
            stream::iter([Progress::Started(headers)]).chain(events).map(Ok).boxed()
        }
        Ok(Answer::Whole(_)) => stream::iter([Err(unmergeable())]).boxed(),
        Err(failure) => stream::iter([Err(failure)]).boxed(),
    }
}

async fn merge_streams(job: Arc<Job>) -> Result<Answer, Failure> {
    let (route, mut merger) = (job.request.route, StreamMerger::new(job.request.samples));
    let parts: Vec<_> = job.request.parts().enumerate().collect();
    let mut awaited = parts.len().min(CONCURRENCY);
    // Merging drops the parts' own keep-alives, so the server is told to send one.
    let keep_alives = job.keep_alives.clone();
    let note_silence = move |next: &Result<Progress, Failure>| {
        if let (Ok(Progress::Events(_, piece)), Some(client)) = (next, &keep_alives)
            && piece.outputs == 0
            && piece.flow == Flow::Continues
        {
            client.notify_one();
        }
    };
    let start = move |(index, part)| {
        let answer = Box::pin(sequence::serve(job.clone(), part));
        stream::once(answer).flat_map(move |answer| part_stream(index, answer))
    };
    let mut progress =
        stream::iter(parts).map(start).flatten_unordered(CONCURRENCY).inspect(note_silence);

    // One vLLM checks every prompt before it answers, so a rejection should be a status here too.
    let (mut headers, mut held, mut held_bytes) = (HeaderMap::new(), Vec::new(), 0);
    while awaited > 0 && held_bytes < MOST_HELD_BYTES {
        match progress.try_next().await? {
            Some(Progress::Started(first)) => (headers, awaited) = (first, awaited - 1),
            Some(Progress::Events(index, piece)) => {
                held_bytes += piece.bytes.len();
                held.push(Ok(Progress::Events(index, piece)));
            }
            None => break,
        }
    }

    let merge = move |next: Option<Result<Progress, Failure>>| match next {
        Some(Ok(Progress::Started(_))) => None,
        Some(Ok(Progress::Events(index, piece))) => {
            let error = sse::events(&piece.bytes).find(|event| event.kind() == sse::Kind::Error);
            Some(match (merger.push(index, &piece.bytes), error) {
                (Some(bytes), None) => Piece { bytes, flow: Flow::Continues, ..piece },
                (Some(bytes), Some(error)) => {
                    Piece { bytes: [&bytes, error.0].concat().into(), ..piece }
                }
                (None, _) => Piece::broken(route, &unmergeable()),
            })
        }
        Some(Err(failure)) => Some(Piece::broken(route, &failure)),
        None => Some(Piece { bytes: merger.finish(), outputs: 0, flow: Flow::Complete }),
    };
    let all = stream::iter(held).chain(progress).map(Some).chain(stream::iter([None]));
    let pieces =
        all.map(merge).filter_map(|piece| future::ready(piece.filter(|x| !x.bytes.is_empty())));
    Ok(Answer::Stream(headers, pieces.boxed()))
}
