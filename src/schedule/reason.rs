//! Why a request got its shape. `docs/routing.md` explains each to operators.

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Reason {
    ReturningTurn,
    NewPrompt,
    ShortPrompt,
    NotOnDecode,
    DecodeBusy,
    PairIsSooner,
    DelayBound,
    WrongGuess,
    AppendOff,
    PrefillsFull,
    DecodesFull,
    NeedsOneInstance,
    Retry,
    Pinned,
}

impl Reason {
    /// A metric label.
    pub fn name(self) -> &'static str {
        match self {
            Self::ReturningTurn => "returning_turn",
            Self::NewPrompt => "new_prompt",
            Self::ShortPrompt => "short_prompt",
            Self::NotOnDecode => "not_on_decode",
            Self::DecodeBusy => "decode_busy",
            Self::PairIsSooner => "pair_is_sooner",
            Self::DelayBound => "delay_bound",
            Self::WrongGuess => "wrong_guess",
            Self::AppendOff => "append_off",
            Self::NeedsOneInstance => "needs_one_instance",
            Self::PrefillsFull => "prefills_full",
            Self::DecodesFull => "decodes_full",
            Self::Retry => "retry",
            Self::Pinned => "pinned",
        }
    }
}
