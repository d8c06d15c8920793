//! What a given prefill and decode can do together.

use super::Route;
use crate::moriio::{Capabilities, Mode, Role};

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
        self.prefill.serves_plain(Role::Prefill, self.mode)
    }

    pub(super) fn can_disaggregate(&self, route: Route) -> bool {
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
