//! Finds what keeps a request on one instance: anything that runs several sequences or turns, or
//! that could give the two legs different tokens. Nothing in vLLM compares them, and a difference
//! corrupts the answer or kills decode.

use bytes::Bytes;
use memchr::memmem;

use super::Route;
use crate::json::{self, Object, lax};

/// A longer list is not looked into, and is taken to hold anything.
const MOST_ITEMS: usize = 65_536;
/// Messages hold parts, and a tool's result holds parts again.
const DEEPEST_PART: usize = 3;

fn is_set(body: &Object, key: &str) -> bool {
    // What cannot be read is for the engine to reject.
    body.get(key).is_some_and(|raw| lax::boolean(raw) != Some(false))
}

fn kind(item: &Object) -> String {
    item.decode("type").unwrap_or_default()
}

fn any_item(list: Option<Bytes>, test: &dyn Fn(&Object) -> bool) -> bool {
    let Some(list) = list else { return false };
    let items = json::elements(&list, MOST_ITEMS).unwrap_or_default();
    let too_long = items.len() == MOST_ITEMS;
    let mut objects = items.into_iter().filter(|item| list[item.start] == b'{');
    too_long || objects.any(|item| Object::parse(list.slice(item)).map_or(true, |item| test(&item)))
}

fn any_part(list: Option<Bytes>, depth: usize, test: &dyn Fn(&Object) -> bool) -> bool {
    let below = |item: &Object| {
        ["content", "output"].iter().any(|key| any_part(item.shared(key), depth - 1, test))
    };
    depth > 0 && any_item(list, &|item| test(item) || below(item))
}

/// Looks into the prompt only if it has `hint`, the end of a key or value that `test` needs.
fn prompt_has(route: Route, body: &Object, hint: &str, test: &dyn Fn(&Object) -> bool) -> bool {
    let prompt =
        body.shared(route.parts_key()).filter(|raw| memmem::find(raw, hint.as_bytes()).is_some());
    any_part(prompt, DEEPEST_PART, test)
}

/// Each engine fetches it for itself, and may be given something else.
fn is_remote_media(part: &Object) -> bool {
    let remote = |url: &[u8]| url.starts_with(b"\"") && !url.starts_with(b"\"data:");
    ["image_url", "audio_url", "video_url", "file_url", "url", "source"].iter().any(
        |key| match part.child(key) {
            Some(holder) => holder.get("url").is_some_and(remote),
            None => *key != "source" && part.get(key).is_some_and(remote),
        },
    )
}

/// The engine runs such a tool itself and generates again, with the same transfer params.
fn has_built_in_tool(holder: &Object) -> bool {
    any_item(holder.shared("tools"), &|tool| {
        !matches!(kind(tool).as_str(), "function" | "custom" | "namespace")
    })
}

/// Each engine makes up an id for it, which some templates print.
fn lacks_id(call: &Object) -> bool {
    matches!(kind(call).as_str(), "tool_use" | "tool_search_call")
        && call.get("id").or(call.get("call_id")).is_none()
}

/// The field that keeps the request on one instance.
pub fn feature(route: Route, body: &Object, split_remote_media: bool) -> Option<&'static str> {
    let found = |key, present: bool| present.then_some(key);
    let own = match route {
        Route::Completions | Route::Chat => {
            let listed = |raw| json::elements(raw, 2).map_or(1, |items| items.len());
            let embeds = body.get("prompt_embeds").map_or(0, listed);
            // Older versions truncate to what the limit leaves, and the legs' limits differ.
            let to_fit = body
                .get("truncate_prompt_tokens")
                .and_then(lax::integer)
                .is_some_and(|tokens| tokens < 0);
            found("use_beam_search", is_set(body, "use_beam_search"))
                .or(found("prompt_embeds", embeds > usize::from(body.get("prompt").is_none())))
                .or(found("truncate_prompt_tokens", to_fit))
        }
        Route::Responses => {
            let to_fit = body.raw("truncation").is_some_and(|raw| raw != b"\"disabled\"");
            found("background", is_set(body, "background"))
                .or(found("truncation", to_fit))
                .or(found("tools", has_built_in_tool(body)))
                .or(found(
                    "input",
                    any_item(body.shared("input"), &|x| has_built_in_tool(x) || lacks_id(x)),
                ))
        }
        Route::Messages => {
            // Prefill would parse its one token as the tool's arguments, and answer 400.
            let forced = body
                .child("tool_choice")
                .is_some_and(|x| matches!(kind(&x).as_str(), "tool" | "any"));
            found("tool_choice", forced)
                .or(found("messages", prompt_has(route, body, "tool_use\"", &lacks_id)))
        }
        Route::Generate => None,
    };
    own.or_else(|| {
        let fetches = !split_remote_media
            && route != Route::Completions
            && prompt_has(route, body, "url\"", &is_remote_media);
        found(route.parts_key(), fetches)
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn features_are_found() {
        use Route::*;
        let url = r#"{"messages":[{"content":[{"image_url":{"url":"http://127.0.0.1/a"}}]}]}"#;
        for (route, body, expected) in [
            (Chat, url, Some("messages")),
            (Chat, &url.replace("http://", "data:"), None),
            (Chat, r#"{"messages":[{"content":"{\"url\":\"http://127.0.0.1\"}"}]}"#, None),
            (Completions, r#"{"prompt_embeds":["a"]}"#, None),
            (Completions, r#"{"prompt_embeds":"a","prompt":"b"}"#, Some("prompt_embeds")),
            (
                Messages,
                r#"{"messages":[{"content":[{"content":[{"source":{"url":"http://127.0.0.1"}}]}]}]}"#,
                Some("messages"),
            ),
            (
                Messages,
                r#"{"messages":[{"content":[{"type":"tool_use","id":"a","input":{"url":"b"}}]}]}"#,
                None,
            ),
            (Messages, r#"{"messages":[{"content":[{"type":"tool_use"}]}]}"#, Some("messages")),
            (Messages, r#"{"tool_choice":{"type":"tool"}}"#, Some("tool_choice")),
            (Responses, r#"{"tools":[{"type":"function","type":"mcp"}]}"#, Some("tools")),
            (
                Responses,
                r#"{"input":[{"type":"additional_tools","tools":[{"type":"mcp"}]}]}"#,
                Some("input"),
            ),
            (Responses, r#"{"truncation":null}"#, Some("truncation")),
        ] {
            assert_eq!(
                feature(route, &Object::parse(body.to_owned().into()).unwrap(), false),
                expected,
                "{body}"
            );
        }
        assert_eq!(feature(Chat, &Object::parse(url.into()).unwrap(), true), None);
    }
}
