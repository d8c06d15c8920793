//! The request that continues a stream from its cut.

use bytes::Bytes;

use super::resume::{Continued, ResumeRefusal, Terms, Transcript};
use crate::json::{self, Edit};
use crate::openai::legs::choose_sample;
use crate::openai::{Basis, Limits, Request, Route, Sequence, hash_prompt};

fn id_list(ids: &[u32]) -> Bytes {
    serde_json::to_vec(ids).unwrap_or_default().into()
}

/// A request of one sequence, for the rest of the answer. `transcript` ends at the cut.
pub fn continuation(
    original: &Request,
    sequence: &Sequence,
    transcript: &Transcript,
    limits: Limits,
) -> Result<Request, ResumeRefusal> {
    let terms = transcript.terms.clone();
    let done = transcript.output_tokens as u64;
    let mut edits: Vec<Edit> = Vec::new();
    let mut continued = Continued { terms, prompt_tokens: None, chat_ids: None };
    if done > 0 {
        // Ids hold only an attachment's placeholders.
        if hash_prompt(original, sequence).basis == Basis::Media {
            return Err(ResumeRefusal::Prompt);
        }
        let ids = Some(id_list(&transcript.ids));
        match original.route {
            Route::Chat => continued.chat_ids = ids,
            _ => edits.push(("prompt", ids)),
        }
        continued.prompt_tokens = Some(transcript.ids.len() as u64);
        edits.extend(rest_of_answer(&continued.terms, done));
    }
    // The first edit of a key is the one that counts.
    edits.extend(sequence.prompt.clone().map(|prompt| ("prompt", Some(prompt))));
    choose_sample(original, sequence, &mut edits);
    let body = original.body.edited(&edits);
    let mut request =
        Request::parse(original.route, body, limits).map_err(|_| ResumeRefusal::Prompt)?;
    request.continued = Some(continued);
    Ok(request)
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
