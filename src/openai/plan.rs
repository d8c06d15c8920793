//! Chooses how a given pair of engines can serve a request safely.

use super::decode_fields::MOST_STOP_IDS;
use super::request::SplitObstacle;
use super::{Engines, Request, Route, Sequence, single_instance};
use crate::error::ApiError;
use crate::moriio::{Capabilities, Mode};

/// A shorter prompt is tokenized in a millisecond or two.
const FEWEST_IDS_TO_PASS: u64 = 512;
/// As JSON, no token is longer.
const LONGEST_TOKEN_BYTES: usize = 1024;
/// Seven digits and a comma.
const MOST_BYTES_AN_ID: usize = 8;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Plan {
    /// Prefill, check the hand-off, then decode.
    InSequence,
    /// The same, and decode is given prefill's token ids, so that it need not tokenize again.
    InSequenceWithIds,
    /// WRITE's two legs together.
    AtOnce,
    /// A plain request to prefill.
    PrefillAlone,
    /// A prefill leg whose own reply is the answer, after which its blocks are released.
    PrefillAnswers,
}

pub fn needs_one_instance(what: &str) -> ApiError {
    ApiError::bad_request(format!(
        "{what} cannot be split between prefill and decode, and a WRITE prefill can serve a whole \
         request only from vLLM 0.28. Upgrade, use READ mode, or set --engine-version if the \
         engines are newer than they report."
    ))
}

impl Request {
    /// Whether the request is expected to reach a decode instance.
    pub fn wants_decode(&self) -> bool {
        self.obstacle.is_none()
    }

    pub fn plan(&self, sequence: &Sequence, engines: &Engines) -> Result<Plan, ApiError> {
        self.check_survivable(engines.prefill)?;
        self.check_survivable(engines.decode)?;
        if engines.must_not_reject() && self.decode_may_reject(engines) {
            return Ok(Plan::PrefillAlone);
        }
        let splittable = engines.can_disaggregate(self.route);
        let on_this_pair = single_instance::feature_on(engines, self.route, &self.body);
        let obstacle = on_this_pair.map(SplitObstacle::Feature).or(self.obstacle);
        if (obstacle.is_some() || !splittable) && engines.prefill_serves_plain() {
            return Ok(Plan::PrefillAlone);
        }
        if !splittable {
            return Err(needs_one_instance(&format!("On this version, {}", self.route.path())));
        }
        let scoring = !self.stream && self.limit.is_some_and(|limit| limit <= 1);
        match obstacle {
            Some(SplitObstacle::PromptLogprobs) if scoring => Ok(Plan::PrefillAnswers),
            Some(SplitObstacle::PromptLogprobs) => {
                Err(needs_one_instance("Prompt logprobs with a stream or a limit above 1"))
            }
            Some(SplitObstacle::Feature(key)) => {
                Err(needs_one_instance(&format!("This use of `{key}`")).about(key))
            }
            Some(SplitObstacle::Invalid(key)) => Err(invalid(key)),
            Some(SplitObstacle::ShortLimit) | None => Ok(self.order_of_legs(sequence, engines)),
        }
    }

    /// Whether decode should be given prefill's token ids, if the legs run in sequence.
    pub fn passes_ids(
        &self,
        engines: &Engines,
        prompt_tokens: u64,
        max_reply_bytes: usize,
    ) -> bool {
        // A tokenizer gives at most one id for each byte, and the ids must not overflow the reply.
        let ids_fit = || {
            let messages = self.body.get("messages").unwrap_or_default();
            let tools = self.body.get("tools").unwrap_or_default();
            (messages.len() + tools.len()).saturating_mul(MOST_BYTES_AN_ID) <= max_reply_bytes
        };
        self.route == Route::Chat
            && self.chat_ids().is_none()
            && prompt_tokens >= FEWEST_IDS_TO_PASS
            && engines.decode.reuses_prompt_ids
            // Given ids, decode does not check the prompt's length, so prefill's check must serve.
            && engines.same_context
            && ids_fit()
    }

    fn order_of_legs(&self, sequence: &Sequence, engines: &Engines) -> Plan {
        // A decode that rejects its leg tells prefill so, which kills a prefill in mid-prompt.
        // Not every rejection can be foreseen, so such a prefill always finishes first.
        let risky = engines.prefill.write_rejection_may_crash
            || (engines.decode.one_token_write_hangs && self.may_be_one_token(sequence));
        // Without `min_tokens`, only its reply shows that prefill handed over.
        let unforced = self.route == Route::Responses;
        match engines.mode {
            Mode::Write if !risky && !unforced => Plan::AtOnce,
            _ => Plan::InSequence,
        }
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

    /// A template adds tokens of its own, and tokenizers do not join words.
    fn may_be_one_token(&self, sequence: &Sequence) -> bool {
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
    fn decode_may_reject(&self, engines: &Engines) -> bool {
        let truncated = self.body.count("truncate_prompt_tokens");
        self.decode_fields.is_malformed
            || self.min_tokens() > self.known_limit().unwrap_or(1)
            || truncated.is_some_and(|tokens| engines.overflows(tokens, self.limit))
            || (engines.decode_speculates && self.decode_fields.needs_plain_sampling)
    }
}

fn invalid(key: &'static str) -> ApiError {
    let rule = match key {
        "n" => "at least 1, and 1 when sampling is greedy",
        "min_tokens" => "an integer from 0 to the output limit",
        "stop" => "free of empty strings",
        _ => "an integer of at least 1",
    };
    ApiError::bad_request(format!("`{key}` must be {rule}.")).about(key)
}

#[cfg(test)]
mod tests {
    use super::super::request::tests::parse;
    use super::*;
    use crate::moriio::Versions;

    #[test]
    fn each_version_gets_what_is_safe_on_it() {
        use Mode::*;
        use Plan::*;
        use Route::*;
        let scoring = r#"{"echo":true,"logprobs":1,"max_tokens":1}"#;
        for (route, body, mode, version, expected) in [
            (Completions, "{}", Read, "0.35", Some(InSequence)),
            (Completions, "{}", Write, "0.23", Some(AtOnce)),
            (Completions, "{}", Write, "0.26", Some(InSequence)),
            (Completions, r#"{"max_tokens":2000}"#, Write, "0.26", Some(InSequence)),
            (Completions, r#"{"max_tokens":2000}"#, Write, "0.35", Some(AtOnce)),
            (Completions, r#"{"max_tokens":1}"#, Write, "0.21", Some(AtOnce)),
            (Completions, scoring, Read, "0.21", Some(PrefillAlone)),
            (Completions, scoring, Write, "0.27", Some(PrefillAnswers)),
            (Completions, scoring, Write, "0.28", Some(PrefillAlone)),
            (Completions, r#"{"use_beam_search":true}"#, Write, "0.27", None),
            (Chat, r#"{"truncate_prompt_tokens":-1}"#, Read, "0.32", Some(PrefillAlone)),
            (Chat, r#"{"truncate_prompt_tokens":-1}"#, Read, "0.33", Some(InSequence)),
            (Responses, r#"{"truncation":null}"#, Read, "0.32", Some(PrefillAlone)),
            (Responses, r#"{"truncation":"auto"}"#, Read, "0.33", Some(InSequence)),
            (Completions, r#"{"prompt_embeds":"a"}"#, Read, "0.30", Some(PrefillAlone)),
            (Completions, r#"{"prompt_embeds":"a"}"#, Read, "0.31", Some(InSequence)),
            (Responses, "{}", Write, "0.35", Some(InSequence)),
            (Responses, "{}", Read, "0.23", Some(PrefillAlone)),
            (Messages, "{}", Read, "0.22", Some(PrefillAlone)),
            (Messages, "{}", Write, "0.22", None),
        ] {
            let engine = version.parse::<Versions>().unwrap().into();
            let engines = Engines {
                mode,
                prefill: &engine,
                decode: &engine,
                any_dp: false,
                context: Some(1024),
                same_context: true,
                decode_speculates: false,
            };
            let plan = parse(route, body).unwrap().plan(&Sequence::default(), &engines);
            assert_eq!(plan.ok(), expected, "{route:?} {body} {mode:?} {version}");
        }
    }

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
