//! The routes that generate, and how they differ.

use crate::error::Dialect;

#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub enum Route {
    Completions,
    Chat,
    Responses,
    Messages,
    Generate,
}

impl Route {
    pub const ALL: [Self; 5] =
        [Self::Completions, Self::Chat, Self::Responses, Self::Messages, Self::Generate];

    pub fn path(self) -> &'static str {
        match self {
            Self::Completions => "/v1/completions",
            Self::Chat => "/v1/chat/completions",
            Self::Responses => "/v1/responses",
            Self::Messages => "/v1/messages",
            Self::Generate => "/inference/v1/generate",
        }
    }

    pub fn dialect(self) -> Dialect {
        if self == Self::Messages { Dialect::Anthropic } else { Dialect::OpenAi }
    }

    /// The fields that limit the output. The first one that is set counts.
    pub(super) fn limit_keys(self) -> &'static [&'static str] {
        match self {
            Self::Chat => &["max_completion_tokens", "max_tokens"],
            Self::Responses => &["max_output_tokens"],
            Self::Completions | Self::Messages | Self::Generate => &["max_tokens"],
        }
    }

    /// The fields that make up the prompt, in the order that templates print them.
    pub(super) fn prompt_keys(self) -> &'static [&'static str] {
        match self {
            Self::Completions => &["prompt_embeds", "prompt", "suffix"],
            Self::Chat => &["tools", "documents", "messages"],
            Self::Responses => &["tools", "instructions", "previous_input_messages", "input"],
            Self::Messages => &["tools", "system", "messages"],
            Self::Generate => &["token_ids", "content_parts"],
        }
    }

    /// The field that can hold images and tool calls.
    pub(super) fn parts_key(self) -> &'static str {
        match self {
            Self::Completions => "prompt",
            Self::Chat | Self::Messages => "messages",
            Self::Responses => "input",
            Self::Generate => "content_parts",
        }
    }

    /// Whether it has `n` and answers with a list of choices.
    pub(super) fn has_choices(self) -> bool {
        !matches!(self, Self::Responses | Self::Messages)
    }
}
