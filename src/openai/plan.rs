//! Chooses how a given pair of engines can serve a request safely.

use super::request::Obstacle;
use super::{Request, Route, Sequence, single_instance};
use crate::error::ApiError;
use crate::moriio::{Capabilities, Mode, Role};

/// A shorter prompt is tokenized in a millisecond or two.
const FEWEST_IDS_TO_PASS: u64 = 512;
/// Seven digits and a comma.
const MOST_BYTES_AN_ID: usize = 8;

#[derive(Debug, Clone, Copy)]
pub struct Engines<'a> {
    pub mode: Mode,
    pub prefill: &'a Capabilities,
    pub decode: &'a Capabilities,
    pub any_dp: bool,
    /// Decode's `max_model_len`.
    pub context: Option<u64>,
    /// Prefill's is known to be the same.
    pub same_context: bool,
    /// Speculative decoding refuses `min_p` and `logit_bias`, and prefill often runs without it.
    pub decode_speculates: bool,
}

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

/// Whether an engine answers correctly without transfer params.
pub fn serves_plain(role: Role, mode: Mode, capabilities: &Capabilities) -> bool {
    match (role, mode) {
        (Role::Prefill, Mode::Read) => true,
        (Role::Prefill, Mode::Write) => capabilities.plain_write_prefill,
        (Role::Decode, Mode::Read) => capabilities.plain_read_decode,
        (Role::Decode, Mode::Write) => capabilities.plain_write_decode,
    }
}

/// Whether an engine can be one side of a pair on this route.
pub fn can_transfer(route: Route, mode: Mode, any_dp: bool, engine: &Capabilities) -> bool {
    match route {
        Route::Completions | Route::Chat => true,
        Route::Responses => {
            engine.responses_route
                && (engine.responses_rank_header || !any_dp)
                && (engine.survives_missed_write || mode == Mode::Read)
        }
        Route::Messages => engine.messages_route,
        Route::Generate => engine.generate_route,
    }
}

impl Engines<'_> {
    pub fn prefill_serves_plain(&self) -> bool {
        serves_plain(Role::Prefill, self.mode, self.prefill)
    }

    fn can_disaggregate(&self, route: Route) -> bool {
        let able = |engine| can_transfer(route, self.mode, self.any_dp, engine);
        able(self.prefill) && able(self.decode)
    }

    /// Whether decode must be kept from a leg that it would reject, once prefill has answered.
    pub fn must_not_reject(&self) -> bool {
        self.mode == Mode::Read && self.decode.read_rejection_may_crash
    }

    /// Whether decode must be kept from a leg, given prefill's count of the prompt's tokens.
    pub fn is_unfit(&self, prompt_tokens: u64, limit: Option<u64>) -> bool {
        match self.mode {
            Mode::Read => self.must_not_reject() && self.overflows(prompt_tokens, limit),
            Mode::Write => self.decode.one_token_write_hangs && prompt_tokens == 1,
        }
    }

    pub fn overflows(&self, prompt_tokens: u64, limit: Option<u64>) -> bool {
        let needed = prompt_tokens.saturating_add(limit.unwrap_or(16));
        self.context.is_some_and(|context| needed > context)
    }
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
        let obstacle = on_this_pair.map(Obstacle::Feature).or(self.obstacle);
        if (obstacle.is_some() || !splittable) && engines.prefill_serves_plain() {
            return Ok(Plan::PrefillAlone);
        }
        if !splittable {
            return Err(needs_one_instance(&format!("On this version, {}", self.route.path())));
        }
        let scoring = !self.stream && self.limit.is_some_and(|limit| limit <= 1);
        match obstacle {
            Some(Obstacle::PromptLogprobs) if scoring => Ok(Plan::PrefillAnswers),
            Some(Obstacle::PromptLogprobs) => {
                Err(needs_one_instance("Prompt logprobs with a stream or a limit above 1"))
            }
            Some(Obstacle::Feature(key)) => {
                Err(needs_one_instance(&format!("This use of `{key}`")).about(key))
            }
            Some(Obstacle::Invalid(key)) => Err(invalid(key)),
            Some(Obstacle::ShortLimit) | None => Ok(self.order_of_legs(sequence, engines)),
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
}
