//! What a request is entered in the ledger as, on the replica that placed it and on every other.

use std::sync::Arc;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::latency::{Latency, PromptWork};
use super::token_scales::BELIEVABLE;
use crate::cache::PromptHistory;
use crate::openai::Prompt;

/// What a decode is expected to do for a turn that skips prefill.
#[derive(Debug, Clone, Copy, Serialize, Deserialize)]
pub struct Append {
    /// The seconds that it takes of the decode, and of its budget for delaying other streams.
    pub compute: f64,
    pub delay: f64,
    /// Set if the decode is lent: for how long it is then lent to no other.
    pub rest: Option<Duration>,
    #[serde(skip)]
    pub work: PromptWork,
    /// The costs that were gone by.
    #[serde(skip)]
    pub latency: Latency,
}

impl Append {
    /// No prompt takes an engine that works longer than this.
    pub const LONGEST: Duration = Duration::from_secs(600);
}

/// Other replicas are sent all but the skipped fields.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Booking {
    pub prompt: Prompt,
    pub output_tokens: u64,
    /// The blocks of a prefix that a decode holds once for all.
    pub hot: usize,
    pub history: PromptHistory,
    /// A hash of the client's name for the conversation.
    pub conversation: Option<u64>,
    pub append: Option<Append>,
    /// It is a client's, and no retry.
    pub is_new_work: bool,
    #[serde(skip)]
    pub model: Option<Arc<str>>,
    #[serde(skip)]
    pub shows_first_token: bool,
}

impl Booking {
    /// For one that another replica has sent. No sum over valid ones can overflow.
    pub fn is_valid(&self) -> bool {
        let Prompt { length, nominal_tokens, tokens, .. } = self.prompt;
        let is_cost = |x: Append| {
            x.compute >= 0.0
                && [x.compute, x.delay].iter().all(|x| x.abs() <= Append::LONGEST.as_secs_f64())
                && x.rest <= Some(Append::LONGEST)
        };
        [length, nominal_tokens, tokens, self.output_tokens, self.hot as u64]
            .iter()
            .all(|x| *x <= u32::MAX.into())
            && nominal_tokens.min(tokens) > 0
            && self.history.is_valid(BELIEVABLE)
            && self.append.is_none_or(is_cost)
    }
}
