//! The request that continues a stream from its cut.

use std::sync::Arc;

use bytes::Bytes;

use super::{Refusal, Terms, Transcript};
use crate::error::ApiError;
use crate::json::{self, Edit};
use crate::moriio::Capabilities;
use crate::openai::{Basis, Limits, Request, Route, Sequence};

/// What sets a continuation apart from a client's request.
#[derive(Debug)]
pub struct Continued {
    terms: Arc<Terms>,
    /// `None` if no output came before the cut, so that the prompt is the client's own.
    pub prompt_tokens: Option<u64>,
    /// A chat keeps its messages, and has the ids in every leg's `kv_transfer_params`.
    pub chat_ids: Option<Bytes>,
}

impl Continued {
    pub fn suits(&self, engine: &Capabilities) -> bool {
        self.prompt_tokens.is_none() || self.terms.suit(engine)
    }

    pub fn check(&self, engine: &Capabilities) -> Result<(), ApiError> {
        let too_old = || ApiError::bad_gateway("This vLLM version cannot continue the stream.");
        self.suits(engine).then_some(()).ok_or_else(too_old)
    }
}

fn id_list(ids: &[u32]) -> Bytes {
    serde_json::to_vec(ids).unwrap_or_default().into()
}

impl Request {
    pub fn is_continuation(&self) -> bool {
        self.continued.is_some()
    }

    /// False if it is a continuation that this engine would not serve exactly.
    pub fn can_continue_on(&self, engine: &Capabilities) -> bool {
        self.continued.as_ref().is_none_or(|continued| continued.suits(engine))
    }

    pub fn body_bytes(&self) -> usize {
        let ids = self.continued.as_ref().and_then(|x| x.chat_ids.as_ref());
        self.body.size() + ids.map_or(0, Bytes::len)
    }

    /// A request of one sequence, for the rest of the answer. `transcript` ends at the cut.
    pub fn continuation(
        &self,
        sequence: &Sequence,
        transcript: &Transcript,
        limits: Limits,
    ) -> Result<Self, Refusal> {
        let terms = transcript.terms.clone();
        let done = transcript.output_tokens as u64;
        let mut edits: Vec<Edit> = Vec::new();
        let mut continued = Continued { terms, prompt_tokens: None, chat_ids: None };
        if done > 0 {
            // Ids hold only an attachment's placeholders.
            if self.prompt(sequence).basis == Basis::Media {
                return Err(Refusal::Prompt);
            }
            let ids = Some(id_list(&transcript.ids));
            match self.route {
                Route::Chat => continued.chat_ids = ids,
                _ => edits.push(("prompt", ids)),
            }
            continued.prompt_tokens = Some(transcript.ids.len() as u64);
            edits.extend(rest_of_answer(&continued.terms, done));
        }
        // The first edit of a key is the one that counts.
        edits.extend(sequence.prompt.clone().map(|prompt| ("prompt", Some(prompt))));
        self.choose_sample(sequence, &mut edits);
        let body = self.body.edited(&edits);
        let mut request = Self::parse(self.route, body, limits).map_err(|_| Refusal::Prompt)?;
        request.continued = Some(continued);
        Ok(request)
    }
}

/// The edits to a request whose first `done` tokens have been generated.
fn rest_of_answer(terms: &Terms, done: u64) -> Vec<Edit> {
    let rest = |tokens: u64| json::number(tokens.saturating_sub(done));
    // The ids are what these made of the prompt, and the proxy now matches the stops.
    let spent = ["suffix", "truncate_prompt_tokens", "truncation_side", "stop"];
    let mut edits: Vec<Edit> = spent.map(|key| (key, None)).into();
    edits.push(("min_tokens", (terms.min_tokens > done).then(|| rest(terms.min_tokens))));
    if let Some(limit) = terms.limit {
        edits.extend([("max_tokens", Some(rest(limit))), ("max_completion_tokens", None)]);
    }
    edits
}
