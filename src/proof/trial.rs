//! The check of one pair: which riddles it is asked, and what its answers amount to.

use bytes::Bytes;
use http::StatusCode;
use serde_json::Value;

use super::riddle::{Length, Riddle};
use super::sample::{Mismatch, Sample};
use crate::request::LegError;

/// In nats.
pub const TOLERANCE: f64 = 0.5;
/// Three prefill chunks of 8,192 tokens, or two of 16,384.
pub const LONG_PROMPT_TOKENS: u64 = 17_000;
/// One below this would show little that the short prompt does not.
const FEWEST_LONG_TOKENS: u64 = 512;
/// Fresh prompts for a pair whose first answer was wrong. Both must then be right.
const SECOND_OPINIONS: usize = 2;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Way {
    Pair,
    /// With no transfer, which makes its answer the reference.
    PrefillAlone,
}

pub struct Reply {
    pub events: Bytes,
    pub handoff_ms: Option<u64>,
}

#[derive(Debug, thiserror::Error)]
pub enum AskError {
    #[error("{status}: {message}")]
    Status { status: StatusCode, message: String },
    #[error("the stream broke off: {0}")]
    Broken(String),
    /// The asker gave up, or never reached the proxy.
    #[error("{0}")]
    Unanswered(String),
}

impl AskError {
    pub fn status(&self) -> Option<StatusCode> {
        if let Self::Status { status, .. } = self { Some(*status) } else { None }
    }

    pub(super) fn is_rejection(&self) -> bool {
        self.status().is_some_and(|status| status.is_client_error())
    }

    /// For a request that differs from an accepted one only in its length, so any 400 is about
    /// that. The proxy itself refuses a length whose rejection would kill an old decode.
    fn is_too_long(&self) -> bool {
        let Self::Status { status, message } = self else { return false };
        matches!(*status, StatusCode::BAD_REQUEST | StatusCode::PAYLOAD_TOO_LARGE)
            || message.contains(&LegError::UnfitPrompt.to_string())
    }
}

/// A pair of ranks, and a means of sending it a streamed completion request.
pub trait Subject {
    fn ask(
        &self,
        way: Way,
        request: &Value,
    ) -> impl Future<Output = Result<Reply, AskError>> + Send;
}

#[derive(Debug, thiserror::Error)]
pub enum Fault {
    #[error(transparent)]
    Request(AskError),
    #[error("the prefill alone gave no reference: {0}")]
    Reference(AskError),
    #[error(transparent)]
    Answer(Mismatch),
}

#[derive(Debug, thiserror::Error)]
#[error("on {length}, {fault}")]
pub struct Failed {
    pub length: Length,
    pub fault: Fault,
}

#[derive(Debug)]
pub struct Passed {
    /// Of the short prompt.
    pub handoff_ms: Option<u64>,
    pub by_reference: bool,
    pub longest: Length,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Depth {
    /// One short request, whose text is not judged.
    Completes,
    /// The short prompt, for a pair that is already suspected: one error settles it.
    Short,
    /// The short prompt, and then one of about this many tokens.
    Whole { long_tokens: u64 },
}

pub struct Trial<'a, S> {
    pub subject: &'a S,
    pub model: Option<&'a str>,
    /// The smaller `max_model_len` of the two, if it is known.
    pub context: Option<u64>,
    pub tolerance: f64,
    pub depth: Depth,
}

impl<S: Subject> Trial<'_, S> {
    pub async fn run(&self) -> Result<Passed, Failed> {
        let short = self.ask_until_sure(Length::Short).await?;
        let Depth::Whole { long_tokens } = self.depth else { return Ok(short) };
        // The prefills that give no reference include those that hang on a prompt of two chunks.
        if !short.by_reference {
            return Ok(short);
        }
        let room = self.context.map_or(u64::MAX, |context| context - context / 8);
        let mut tokens = long_tokens.min(room);
        while tokens >= FEWEST_LONG_TOKENS {
            match self.ask_until_sure(Length::Long(tokens)).await {
                // Only the engine knows how many tokens its tokenizer makes of it.
                Err(Failed { fault: Fault::Request(error), .. }) if error.is_too_long() => {
                    tokens -= tokens / 3;
                }
                Err(failed) => return Err(failed),
                Ok(long) => return Ok(Passed { longest: long.longest, ..short }),
            }
        }
        Ok(short)
    }

    fn deserves_second_opinion(&self, fault: &Fault) -> bool {
        match fault {
            Fault::Answer(_) => true,
            Fault::Request(error) | Fault::Reference(error) => {
                let is_whole = matches!(self.depth, Depth::Whole { .. });
                is_whole && !error.is_rejection() && !error.is_too_long()
            }
        }
    }

    async fn ask_until_sure(&self, length: Length) -> Result<Passed, Failed> {
        let first = match self.ask_once(length).await {
            Err(fault) if self.deserves_second_opinion(&fault) => fault,
            result => return result.map_err(|fault| Failed { length, fault }),
        };
        let mut result = self.ask_once(length).await;
        for _ in 1..SECOND_OPINIONS {
            if result.is_ok() {
                result = self.ask_once(length).await;
            }
        }
        result.map_err(|second| Failed { length, fault: confirmed(first, second) })
    }

    /// The pair goes first, so that its prefill has nothing cached and works in chunks.
    async fn ask_once(&self, length: Length) -> Result<Passed, Fault> {
        let riddle = Riddle::fresh(length);
        let request = riddle.request(self.model);
        let reply = self.subject.ask(Way::Pair, &request).await.map_err(Fault::Request)?;
        if self.depth == Depth::Completes {
            return Ok(Passed {
                handoff_ms: reply.handoff_ms,
                by_reference: false,
                longest: length,
            });
        }
        let answer = Sample::from_stream(&reply.events);
        let reference = match self.subject.ask(Way::PrefillAlone, &request).await {
            Ok(reference) => Some(Sample::from_stream(&reference.events)),
            Err(error) if error.status() == Some(StatusCode::BAD_REQUEST) => match length {
                Length::Short => None,
                // Its leg asked for one token, and this request's few more do not fit.
                Length::Long(_) => return Err(Fault::Request(error)),
            },
            Err(error) => return Err(Fault::Reference(error)),
        };
        let comparison = match &reference {
            Some(reference) => answer.compare(reference, self.tolerance),
            None => riddle.check(&answer),
        };
        comparison.map_err(Fault::Answer)?;
        let by_reference = reference.is_some();
        Ok(Passed { handoff_ms: reply.handoff_ms, by_reference, longest: length })
    }
}

/// One wrong answer may be noise, so it takes two to say that the text is wrong.
fn confirmed(first: Fault, second: Fault) -> Fault {
    match (&first, &second) {
        (Fault::Request(_) | Fault::Reference(_), Fault::Answer(_)) => first,
        _ => second,
    }
}
