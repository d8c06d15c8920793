//! Walks the messages, tools or parts of a field.

use crate::json::{self, Node};

/// Visits each message, tool or part of a field, and returns the tail that it could not read.
pub fn each_item(field: &[u8], visit: impl FnMut(Node)) -> &[u8] {
    // Schemas, arguments and embeddings are long, and are only ever taken whole.
    let opens = |key: &[u8]| {
        matches!(key, b"content" | b"output" | b"summary" | b"reasoning")
            || matches!(key, b"tools" | b"tool_calls" | b"function")
            || matches!(
                key,
                b"source" | b"input_audio" | b"image_url" | b"audio_url" | b"video_url"
            )
    };
    json::outline(field, opens, visit)
}
