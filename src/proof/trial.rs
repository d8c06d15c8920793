//! The check of one pair: which riddles it is asked, and what its answers amount to.

use bytes::Bytes;
use futures_util::future::try_join_all;
use http::StatusCode;
use serde_json::Value;

use super::evidence::{Odds, Runs, Showing};
use super::riddle::{Length, Riddle};
use super::sample::Completion;
use crate::request::LegError;

/// In nats.
pub const TOLERANCE: f64 = 0.5;

/// For the answer, and for what a riddle has beyond its nominal length.
const SPARE_CONTEXT: u64 = 128;
/// Runs of the prefill alone, in the batches in which they are asked for. Most riddles need one.
const REFERENCES: [usize; 3] = [1, 1, 6];
/// Enough to convict a corrupt pair where a third of the runs are odd.
const MOST_RIDDLES: usize = 16;
/// A pair that is never odd, and never agrees, is left in doubt after this many.
const MOST_UNCLEAR_RIDDLES: usize = 3;
/// Or a pair that is only sometimes wrong would soon be back.
const RIDDLES_TO_COME_BACK: usize = 3;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Way {
    Pair,
    /// With no transfer, which makes its answer the reference.
    PrefillAlone,
}

pub struct TrialReply {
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

    /// The same request may well be taken later.
    pub(super) fn is_temporary(&self) -> bool {
        self.status().is_some_and(|status| matches!(status.as_u16(), 408 | 409 | 425 | 429 | 503))
    }

    pub(super) fn is_rejection(&self) -> bool {
        self.status().is_some_and(|status| status.is_client_error()) && !self.is_temporary()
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
pub trait TrialPair {
    fn ask(
        &self,
        way: Way,
        request: &Value,
    ) -> impl Future<Output = Result<TrialReply, AskError>> + Send;
}

/// One of the pair's answers, beside what it should have been.
#[derive(Debug, thiserror::Error)]
pub enum Mismatch {
    #[error("it answered {answer:?}, and the prompt says {password:?}")]
    Password { answer: String, password: String },
    #[error(
        "it answered {answer:?}, and {reference:?} without a transfer, with logprobs off by {gap:.2}"
    )]
    Reference { answer: String, reference: String, gap: f64 },
}

#[derive(Debug, thiserror::Error)]
pub enum TrialError {
    #[error(transparent)]
    Request(AskError),
    #[error("the prefill alone gave no reference: {0}")]
    Reference(AskError),
    #[error(transparent)]
    WrongText(Mismatch),
    #[error("{0}; noise could explain that")]
    Unclear(Mismatch),
}

#[derive(Debug, thiserror::Error)]
#[error("on {length}, {fault}")]
pub struct Failed {
    pub length: Length,
    pub fault: TrialError,
}

#[derive(Debug)]
pub struct Passed {
    pub handoff_ms: Option<u64>,
    pub by_reference: bool,
    pub length: Length,
}

/// What came of one riddle.
struct Round {
    showing: Showing,
    mismatch: Mismatch,
    passed: Passed,
}

pub struct Trial<'a, S> {
    pub subject: &'a S,
    pub model: Option<&'a str>,
    /// The smaller `max_model_len` of the two, if it is known.
    pub context: Option<u64>,
    pub tolerance: f64,
    /// The pair has been convicted, so one riddle that it does not get right keeps it out.
    pub is_retrial: bool,
}

impl<S: TrialPair> Trial<'_, S> {
    /// One short request, whose text is not judged.
    pub async fn completes(&self) -> Result<(), Failed> {
        let length = Length::Short;
        let reply = self.subject.ask(Way::Pair, &Riddle::fresh(length).request(self.model)).await;
        reply.map(drop).map_err(|error| Failed { length, fault: TrialError::Request(error) })
    }

    pub async fn short(&self) -> Result<Passed, Failed> {
        self.ask_until_sure(Length::Short).await
    }

    /// With a prompt of `tokens`, or else about the longest that the engines take.
    pub async fn long(&self, tokens: u64) -> Result<Passed, Failed> {
        let room = self.context.map_or(u64::MAX, |context| context.saturating_sub(SPARE_CONTEXT));
        let mut tokens = tokens.min(room);
        // Most tokenizers miss the nominal length by little, so the first steps are small.
        let mut steps = [16, 16, 8, 8, 4].into_iter();
        while tokens > Length::Short.tokens() {
            match self.ask_until_sure(Length::Long(tokens)).await {
                Err(Failed { fault: TrialError::Request(error), .. }) if error.is_too_long() => {
                    tokens -= tokens / steps.next().unwrap_or(3);
                }
                result => return result,
            }
        }
        self.short().await
    }

    async fn ask_until_sure(&self, length: Length) -> Result<Passed, Failed> {
        let failed = |fault| Err(Failed { length, fault });
        let mut odds = Odds::EVEN;
        let mut has_erred = false;
        let mut riddles = 0;
        loop {
            let Round { showing, mismatch, passed } = match self.ask(length, !has_erred).await {
                Ok(round) => round,
                // One error can be a connection that closed at the wrong moment, or an engine that
                // gives no logprobs. Its text can still be judged.
                Err(fault) if std::mem::replace(&mut has_erred, true) => return failed(fault),
                Err(_) => continue,
            };
            riddles += 1;
            odds.record(showing);
            let most = if odds.favour_the_pair() { MOST_UNCLEAR_RIDDLES } else { MOST_RIDDLES };
            match showing {
                Showing::Agrees if self.is_retrial && riddles < RIDDLES_TO_COME_BACK => {}
                Showing::Agrees if odds.favour_the_pair() => return Ok(passed),
                _ if self.is_retrial => return failed(TrialError::WrongText(mismatch)),
                _ if odds.convict() => return failed(TrialError::WrongText(mismatch)),
                _ if riddles >= most => return failed(TrialError::Unclear(mismatch)),
                _ => {}
            }
        }
    }

    /// The pair goes first, so that its prefill has nothing cached and works in chunks.
    async fn ask(&self, length: Length, with_logprobs: bool) -> Result<Round, TrialError> {
        let riddle = Riddle::fresh(length);
        let mut request = riddle.request(self.model);
        if !with_logprobs {
            request["logprobs"] = Value::Null;
        }
        let reply = self.subject.ask(Way::Pair, &request).await.map_err(TrialError::Request)?;
        let passed = |by_reference| Passed { handoff_ms: reply.handoff_ms, by_reference, length };
        let answer = || Completion::from_stream(&reply.events);
        let mut runs = Runs::new(&riddle, answer(), self.tolerance);
        for batch in REFERENCES {
            let asked = (0..batch).map(|_| self.subject.ask(Way::PrefillAlone, &request));
            match (try_join_all(asked).await, length) {
                (Ok(all), _) => {
                    all.iter().for_each(|x| runs.add(Completion::from_stream(&x.events)))
                }
                (Err(error), Length::Short) if error.status() == Some(StatusCode::BAD_REQUEST) => {
                    return Ok(by_password(&riddle, answer(), passed(false)));
                }
                // Its leg asked for one token, and this request's few more do not fit.
                (Err(error), Length::Long(_)) if error.is_too_long() => {
                    return Err(TrialError::Request(error));
                }
                (Err(error), _) => return Err(TrialError::Reference(error)),
            }
            if runs.early_showing().is_some() || self.is_retrial {
                break;
            }
        }
        let (answer, reference, gap) = runs.example();
        Ok(Round {
            showing: runs.early_showing().unwrap_or_else(|| runs.showing()),
            mismatch: Mismatch::Reference { answer, reference, gap },
            passed: passed(true),
        })
    }
}

/// For a prefill that cannot answer alone. A small model misses through a sound pair too.
fn by_password(riddle: &Riddle, answer: Completion, passed: Passed) -> Round {
    Round {
        showing: if riddle.is_solved_by(&answer) { Showing::Agrees } else { Showing::Unclear },
        mismatch: Mismatch::Password { answer: answer.text, password: riddle.password() },
        passed,
    }
}
