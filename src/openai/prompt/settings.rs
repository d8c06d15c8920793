//! The fields outside a prompt that change how it starts, or which cache it may use.

use xxhash_rust::xxh3::xxh3_64;

use super::Hasher;
use crate::json::{self, Node, lax};
use crate::openai::{Request, Route};

/// Templates print these after the last message, and clients flip them within a conversation.
fn is_thinking_switch(argument: Node) -> bool {
    matches!(argument.key(), b"enable_thinking" | b"thinking")
}

/// The same for any order, and 0 for no arguments.
fn template_arguments(raw: &[u8]) -> u64 {
    let mut sum = 0u64;
    let add = |arguments: Node| {
        for argument in arguments.children().filter(|argument| !is_thinking_switch(*argument)) {
            sum =
                sum.wrapping_add(xxh3_64(argument.key()).rotate_left(1) ^ xxh3_64(argument.raw()));
        }
    };
    json::outline(raw, |_| false, add);
    sum
}

impl Request {
    /// Templates that print the effort do so before the first message. `none` is only a switch.
    fn effort(&self) -> Option<bytes::Bytes> {
        let effort = match self.route {
            Route::Chat => self.body.shared("reasoning_effort"),
            Route::Responses => self.body.child("reasoning")?.shared("effort"),
            Route::Messages => self.body.child("output_config")?.shared("effort"),
            Route::Completions | Route::Generate => None,
        };
        effort.filter(|effort| effort != "\"none\"")
    }

    pub(super) fn hash_settings(&self, hasher: &mut Hasher) {
        let raw = |key| self.body.get(key).unwrap_or_default();
        hasher.mix(self.model.as_deref().unwrap_or_default().as_bytes());
        hasher.mix(raw("cache_salt"));
        if matches!(self.route, Route::Completions | Route::Chat) {
            let special = self.body.get("add_special_tokens").and_then(lax::boolean);
            hasher.mix(&[special.unwrap_or(self.route == Route::Completions).into()]);
        }
        if self.route == Route::Chat {
            hasher.mix(raw("chat_template"));
        }
        if matches!(self.route, Route::Chat | Route::Responses | Route::Messages) {
            hasher.mix(&template_arguments(raw("chat_template_kwargs")).to_le_bytes());
            hasher.mix(&self.effort().unwrap_or_default());
        }
        if matches!(self.route, Route::Chat | Route::Responses | Route::Generate) {
            hasher.mix_into_media(raw("mm_processor_kwargs"));
            hasher.mix_into_media(raw("media_io_kwargs"));
        }
    }
}
