//! Foresees what decode would reject after prefill has accepted it.
//!
//! The prefill leg has its own limit, `min_tokens`, stops and streaming, so prefill never judges
//! the client's. Some versions die of a rejected decode leg: see `docs/failures.md`.

use super::{Engines, Request, Route, Sequence};
use crate::error::ApiError;
use crate::json::{self, lax};
use crate::moriio::Capabilities;

/// vLLM's sampler has room for 128, of which the model's own end tokens take a few.
const MOST_STOP_IDS: usize = 120;
/// A longer list is not looked into, and is taken to hold anything.
const MOST_STOPS: usize = 1024;
/// As JSON, no token is longer.
const LONGEST_TOKEN_BYTES: usize = 1024;
pub(super) const COMPLETIONS_DEFAULT_LIMIT: u64 = 16;

fn all_elements(list: &[u8], test: impl Fn(&[u8]) -> bool) -> bool {
    json::elements(list, MOST_STOPS).is_some_and(|elements| {
        elements.len() < MOST_STOPS && elements.into_iter().all(|at| test(&list[at]))
    })
}

fn is_stop_string(raw: &[u8]) -> bool {
    serde_json::from_slice::<String>(raw).is_ok_and(|stop| !stop.is_empty())
}

fn token_id(raw: &[u8]) -> Option<u32> {
    lax::integer(raw)?.try_into().ok()
}

/// What the fields that only decode sees amount to. They are read once, when the request is
/// parsed, because the scheduler asks about them under its lock.
#[derive(Debug, Default)]
pub(super) struct DecodeFields {
    min_tokens: u64,
    highest_stop_id: Option<u32>,
    /// There are too many, or one that no vocabulary has.
    has_unsafe_stop_ids: bool,
    is_malformed: bool,
    needs_plain_sampling: bool,
}

impl Request {
    pub(super) fn read_decode_fields(&self) -> DecodeFields {
        let list = self.sampling().get("stop_token_ids").unwrap_or_default();
        let elements = json::elements(list, MOST_STOPS).unwrap_or_default();
        let stop_ids: Vec<_> = elements.into_iter().map(|at| token_id(&list[at])).collect();
        DecodeFields {
            min_tokens: self.sampling().count("min_tokens").unwrap_or(0),
            highest_stop_id: stop_ids.iter().flatten().copied().max(),
            has_unsafe_stop_ids: stop_ids.len() > MOST_STOP_IDS || stop_ids.contains(&None),
            is_malformed: !self.has_sound_decode_fields(),
            needs_plain_sampling: self.needs_plain_sampling(),
        }
    }

    pub fn min_tokens(&self) -> u64 {
        self.decode_fields.min_tokens
    }

    pub fn highest_stop_id(&self) -> Option<u32> {
        self.decode_fields.highest_stop_id
    }

    /// Refuses what kills any engine of this version, or leaks through its cache, with or without a transfer.
    pub fn check_survivable(&self, engine: &Capabilities) -> Result<(), ApiError> {
        // One that ignored a continuation's ids would disagree with its peer about the blocks.
        self.continued.as_ref().map_or(Ok(()), |continued| continued.check(engine))?;
        let has_salt = self.body.get("cache_salt").is_some();
        if self.route == Route::Messages && has_salt && !engine.salts_messages {
            return Err(ApiError::bad_request(
                "Before vLLM 0.28, /v1/messages cannot keep the cache of a tenant or of a \
                 `cache_salt` apart. Use /v1/chat/completions, upgrade, or set --engine-version \
                 if the engines are newer than they report.",
            ));
        }
        if !engine.min_tokens_may_crash || self.min_tokens() == 0 {
            return Ok(());
        }
        let refuse = |key, needs: &str| {
            let message = format!("With `min_tokens`, this vLLM version needs {needs}.");
            Err(ApiError::bad_request(message).about(key))
        };
        if self.decode_fields.has_unsafe_stop_ids {
            return refuse("stop_token_ids", &format!("at most {MOST_STOP_IDS} valid stop ids"));
        }
        if self.route == Route::Generate && self.limit.is_none() && self.min_tokens() > 1 {
            return refuse("max_tokens", "`max_tokens` too");
        }
        Ok(())
    }

    /// Whether every field that the prefill leg replaces has a form that vLLM takes.
    fn has_sound_decode_fields(&self) -> bool {
        let sampling = self.sampling();
        let is_flag = |raw: &[u8]| lax::boolean(raw).is_some();
        let stream_options_are_sound = || {
            let flags = ["include_usage", "continuous_usage_stats"];
            let options = self.body.child("stream_options").filter(|_| self.stream);
            options.is_some_and(|x| flags.iter().all(|flag| x.get(flag).is_none_or(is_flag)))
        };
        let stops_are_sound = |raw| is_stop_string(raw) || all_elements(raw, is_stop_string);
        let ids_are_sound = |raw| all_elements(raw, |id| token_id(id).is_some());
        sampling.raw("ignore_eos").is_none_or(is_flag)
            && sampling.raw("min_tokens") != Some(b"null")
            && sampling.get("max_tokens").is_none_or(|raw| lax::integer(raw).is_some())
            && sampling.get("stop").is_none_or(stops_are_sound)
            && sampling.get("stop_token_ids").is_none_or(ids_are_sound)
            && self.body.get("store").is_none_or(is_flag)
            && (self.body.get("stream_options").is_none() || stream_options_are_sound())
    }

    /// The limit that decode will apply, unless it depends on the prompt and the server's defaults.
    pub fn known_limit(&self) -> Option<u64> {
        let defaulted = self.route == Route::Completions && self.body.raw("max_tokens").is_none();
        self.limit.or(defaulted.then_some(COMPLETIONS_DEFAULT_LIMIT))
    }

    fn needs_plain_sampling(&self) -> bool {
        let sampling = self.sampling();
        sampling.get("min_p").and_then(lax::float).is_some_and(|min_p| min_p > 0.0)
            || sampling.child("logit_bias").is_some_and(|bias| bias.members().next().is_some())
    }

    /// A template adds tokens of its own, and tokenizers do not join words.
    pub(super) fn may_be_one_token(&self, sequence: &Sequence) -> bool {
        let whole = || self.body.get("prompt").or(self.body.get("token_ids"));
        let prompt = self.listed_prompt(sequence).map(|listed| &listed[..]).or_else(whole);
        let is_one_piece = |prompt: &[u8]| match prompt {
            [b'"', text @ .., b'"'] => !text.trim_ascii().contains(&b' '),
            ids => !ids.contains(&b','),
        };
        prompt.is_some_and(|prompt| prompt.len() <= LONGEST_TOKEN_BYTES && is_one_piece(prompt))
            || self.body.count("truncate_prompt_tokens") == Some(1)
    }

    /// What can be told without asking decode, and before the prompt's length is known.
    pub(super) fn decode_may_reject(&self, engines: &Engines) -> bool {
        let truncated = self.body.count("truncate_prompt_tokens");
        self.decode_fields.is_malformed
            || self.min_tokens() > self.known_limit().unwrap_or(1)
            || truncated.is_some_and(|tokens| engines.overflows(tokens, self.limit))
            || (engines.decode_speculates && self.decode_fields.needs_plain_sampling)
    }
}

#[cfg(test)]
mod tests {
    use super::super::request::tests::parse;
    use super::*;
    use crate::moriio::Versions;

    #[test]
    fn only_versions_that_would_die_refuse() {
        let many = format!(r#"{{"min_tokens":1,"stop_token_ids":{:?}}}"#, [7; 129]);
        for (route, body, refused) in [
            (Route::Chat, many.as_str(), true),
            (Route::Chat, r#"{"min_tokens":1,"stop_token_ids":[-1]}"#, true),
            (Route::Chat, r#"{"min_tokens":1,"stop_token_ids":[7]}"#, false),
            (Route::Chat, &many.replace(":1,", ":0,"), false),
            (Route::Generate, r#"{"sampling_params":{"min_tokens":9}}"#, true),
            (Route::Generate, r#"{"sampling_params":{"min_tokens":9,"max_tokens":9}}"#, false),
        ] {
            let request = parse(route, body).unwrap();
            let refuses = |version: &str| {
                request.check_survivable(&version.parse::<Versions>().unwrap().into()).is_err()
            };
            assert_eq!([refuses("0.34"), refuses("0.35")], [refused, false], "{body}");
        }
    }
}
