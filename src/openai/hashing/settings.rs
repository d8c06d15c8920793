//! The fields outside a prompt that change how it starts, or which cache it may use.

use xxhash_rust::xxh3::xxh3_64;

use super::hasher::Hasher;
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

/// Templates that print the effort do so before the first message. `none` is only a switch.
fn effort(request: &Request) -> Option<bytes::Bytes> {
    let effort = match request.route {
        Route::Chat => request.body.shared("reasoning_effort"),
        Route::Responses => request.body.child("reasoning")?.shared("effort"),
        Route::Messages => request.body.child("output_config")?.shared("effort"),
        Route::Completions | Route::Generate => None,
    };
    effort.filter(|effort| effort != "\"none\"")
}

pub(super) fn hash_settings(request: &Request, hasher: &mut Hasher) {
    let raw = |key| request.body.get(key).unwrap_or_default();
    hasher.mix(request.model.as_deref().unwrap_or_default().as_bytes());
    hasher.mix(raw("cache_salt"));
    if matches!(request.route, Route::Completions | Route::Chat) {
        let special = request.body.get("add_special_tokens").and_then(lax::boolean);
        hasher.mix(&[special.unwrap_or(request.route == Route::Completions).into()]);
    }
    if request.route == Route::Chat {
        hasher.mix(raw("chat_template"));
    }
    if matches!(request.route, Route::Chat | Route::Responses | Route::Messages) {
        hasher.mix(&template_arguments(raw("chat_template_kwargs")).to_le_bytes());
        hasher.mix(&effort(request).unwrap_or_default());
    }
    if matches!(request.route, Route::Chat | Route::Responses | Route::Generate) {
        hasher.mix_into_media(raw("mm_processor_kwargs"));
        hasher.mix_into_media(raw("media_io_kwargs"));
    }
}
