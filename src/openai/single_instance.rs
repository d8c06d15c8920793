//! Finds what keeps a request on one instance: anything that runs several sequences or turns, or
//! that could give the two legs different tokens. Nothing in vLLM compares them, and a difference
//! corrupts the answer or kills decode.

use memchr::memmem;

use super::prompt::each_item;
use super::prompt::media::{self, Media};
use super::{Engines, Route};
use crate::json::{self, Node, Object, lax};

/// Above this size a chat may be thousands of messages, and a search is faster than reading them.
const SEARCH_FIRST_FROM: usize = 64 << 10;

fn is_set(body: &Object, key: &str) -> bool {
    // What cannot be read is for the engine to reject.
    body.get(key).is_some_and(|raw| lax::boolean(raw) != Some(false))
}

/// A list that is too intricate to read is taken to hold anything.
fn any_item(list: Option<&[u8]>, test: impl Fn(Node) -> bool) -> bool {
    let mut found = false;
    let unread = each_item(list.unwrap_or_default(), |item| found = found || test(item));
    found || !unread.is_empty()
}

fn any_child(holder: Node, key: &str, test: impl FnMut(Node) -> bool) -> bool {
    holder.get(key).is_some_and(|list| list.children().any(test))
}

/// Messages hold parts, and a tool's result holds parts again.
fn any_part(holder: Node, test: &impl Fn(Node) -> bool) -> bool {
    let below = |key| any_child(holder, key, |part| test(part) || any_part(part, test));
    below("content") || below("output")
}

/// Whether a chat can hold a URL or a uuid. An escape can spell any key.
fn may_refer_to_media(messages: &[u8]) -> bool {
    let has = |hint: &str| memmem::find(messages, hint.as_bytes()).is_some();
    messages.len() < SEARCH_FIRST_FROM || has("url\"") || has("uuid\"") || has("\\u00")
}

/// Each engine fetches a URL for itself, and may be given something else. Media that is only
/// named must be in the engine's own cache, and nothing sends a request to the decode that has it.
fn media_may_differ(route: Route, part: Node, split_remote_media: bool) -> bool {
    let given = || media::in_part(route, part);
    let fetched = !split_remote_media && given().any(|media| matches!(media, Media::Remote(_)));
    fetched || (media::uuid(route, part).is_some() && given().next().is_none())
}

/// With a tool server, the engine runs one of these itself and generates again, with the same
/// transfer params. It runs no other type, and never dials the server that an `mcp` tool names.
fn is_built_in(tool: Node) -> bool {
    let key = if *tool.keyword("type") == *b"mcp" { "server_label" } else { "type" };
    matches!(&*tool.keyword(key), b"web_search_preview" | b"code_interpreter" | b"container")
}

/// Each engine makes up an id for it, which some templates print.
fn lacks_id(route: Route, item: Node) -> bool {
    let lacks = |key| item.get(key).is_none();
    match (route, &*item.keyword("type")) {
        (Route::Messages, b"tool_use") => lacks("id"),
        (Route::Responses, b"tool_search_call" | b"tool_search_output") => {
            lacks("id") && lacks("call_id")
        }
        _ => false,
    }
}

fn prompt_needs_one_instance(route: Route, body: &Object, split_remote_media: bool) -> bool {
    let items = body.get(route.parts_key()).filter(|items| match route {
        Route::Completions => false,
        Route::Chat => may_refer_to_media(items),
        _ => items.starts_with(b"["),
    });
    let differs =
        |part: Node| lacks_id(route, part) || media_may_differ(route, part, split_remote_media);
    any_item(items, |item| match route {
        Route::Generate => differs(item),
        // The tools that an input item declares or loads join the request's own.
        Route::Responses if any_child(item, "tools", is_built_in) => true,
        _ => lacks_id(route, item) || any_part(item, &differs),
    })
}

/// The field that asks for the prompt to be cut down to what fits.
fn truncation_to_fit(route: Route, body: &Object) -> Option<&'static str> {
    match route {
        Route::Completions | Route::Chat => {
            let tokens = lax::integer(body.get("truncate_prompt_tokens")?)?;
            (tokens < 0).then_some("truncate_prompt_tokens")
        }
        // vLLM truncates for anything but `disabled`, and so for null.
        Route::Responses => (body.raw("truncation")? != b"\"disabled\"").then_some("truncation"),
        Route::Messages | Route::Generate => None,
    }
}

/// The field that keeps the request from this pair, though not from every pair.
pub fn feature_on(engines: &Engines, route: Route, body: &Object) -> Option<&'static str> {
    let sides = [engines.prefill, engines.decode];
    let completions = route == Route::Completions;
    if completions
        && body.get("prompt_embeds").is_some()
        && !sides.iter().all(|x| x.transfers_embeds)
    {
        return Some("prompt_embeds");
    }
    // Each engine cuts to its own context length, and some leave room for their leg's limit.
    let unlimited = completions && matches!(body.raw("max_tokens"), Some(b"null" | b"0"));
    let cut_alike = engines.same_context
        && !unlimited
        && sides.iter().all(|side| side.truncates_apart_from_limit);
    truncation_to_fit(route, body).filter(|_| !cut_alike)
}

/// The field that keeps the request on one instance, whatever the pair.
pub fn feature(route: Route, body: &Object, split_remote_media: bool) -> Option<&'static str> {
    let found = |key, present: bool| present.then_some(key);
    let own = match route {
        Route::Completions | Route::Chat => {
            let listed = |raw| json::elements(raw, 2).map_or(1, |items| items.len());
            let embeds = body.get("prompt_embeds").filter(|_| route == Route::Completions);
            let several = embeds.map_or(0, listed) > usize::from(body.get("prompt").is_none());
            found("use_beam_search", is_set(body, "use_beam_search"))
                .or(found("prompt_embeds", several))
        }
        Route::Responses => found("background", is_set(body, "background"))
            .or(found("tools", any_item(body.get("tools"), is_built_in))),
        Route::Messages => {
            // Prefill would parse its one token as the named tool's arguments, and answer 400.
            // Under `any`, a token that is no call is only ignored.
            let is_named = |choice: Node| *choice.keyword("type") == *b"tool";
            found("tool_choice", any_item(body.get("tool_choice"), is_named))
        }
        Route::Generate => {
            // These two describe the prompt, which decode does not compute.
            let of_prompt = ["return_prompt_features", "encode_media_fragment"];
            found("features", body.get("features").is_some_and(media::omits_tensors))
                .or(of_prompt.into_iter().find(|key| is_set(body, key)))
        }
    };
    own.or_else(|| {
        found(route.parts_key(), prompt_needs_one_instance(route, body, split_remote_media))
    })
}

#[cfg(test)]
mod tests {
    use super::Route::*;
    use super::*;

    fn of(route: Route, body: &str) -> Option<&'static str> {
        feature(route, &Object::parse(body.to_owned().into()).unwrap(), false)
    }

    fn with_part(route: Route, part: &str) -> String {
        match route {
            Generate => format!(r#"{{"content_parts":[{part}]}}"#),
            _ => format!(r#"{{"{}":[{{"content":[{part}]}}]}}"#, route.parts_key()),
        }
    }

    #[test]
    fn only_the_tools_that_vllm_runs_leave_the_pair() {
        for (tool, leaves) in [
            (r#""web_search_preview""#, true),
            (r#""code_interpreter""#, true),
            (r#""function","type":"c\u006fntainer""#, true),
            (r#""mcp","server_label":"code_interpreter""#, true),
            (r#""mcp","server_label":"docs""#, false),
            (r#""function","name":"code_interpreter","server_label":"container""#, false),
            (r#""web_search""#, false),
            (r#""web_search_preview_2025_03_11""#, false),
            (r#""local_shell""#, false),
            (r#""tool_search""#, false),
            (r#""not_invented_yet""#, false),
        ] {
            let tools = format!(r#""tools":[{{"type":{tool}}}]"#);
            assert_eq!(of(Responses, &format!("{{{tools}}}")), leaves.then_some("tools"), "{tool}");
            let added = format!(r#"{{"input":[{{"type":"additional_tools",{tools}}}]}}"#);
            assert_eq!(of(Responses, &added), leaves.then_some("input"), "{tool}");
        }
    }

    #[test]
    fn parts_that_could_differ_between_engines_leave_the_pair() {
        let source = r#""source":{"type":"url","url":"http://127.0.0.1"}"#;
        let result =
            |kind| format!(r#"{{"type":"tool_result","content":[{{"type":"{kind}",{source}}}]}}"#);
        for (route, part, leaves) in [
            (Chat, r#"{"image_url":{"url":"http://127.0.0.1/a"}}"#, true),
            (Chat, r#"{"image_url":"data:,","video_url":"file:///a"}"#, true),
            (Chat, r#"{"image_url":{"url":"DATA:image/png;base64,AA"}}"#, false),
            (Chat, r#"{"type":"text","text":"{\"url\":\"a\"}","url":"http://127.0.0.1"}"#, false),
            (Chat, r#"{"image_url":null,"uuid":"a"}"#, true),
            (Chat, r#"{"input_audio":{"data":""},"uuid":"a"}"#, true),
            (Chat, r#"{"image_embeds":"AA","uuid":"a"}"#, false),
            (Responses, r#"{"type":"input_image","image_url":"http://127.0.0.1"}"#, true),
            (Generate, r#"{"type":"image_url","url":"http://127.0.0.1"}"#, true),
            (Generate, r#"{"type":"image_url","url":"data:,"}"#, false),
            (Messages, &result("image"), true),
            (Messages, &result("document"), false),
            (Messages, r#"{"type":"tool_use","id":"a","input":{"url":"b"}}"#, false),
            (Messages, r#"{"type":"tool_use","call_id":"a"}"#, true),
            (Messages, r#"{"type":"tool\u005fuse","id":""}"#, true),
        ] {
            let expected = leaves.then_some(route.parts_key());
            assert_eq!(of(route, &with_part(route, part)), expected, "{part}");
        }
    }

    #[test]
    fn the_search_of_a_long_chat_misses_nothing() {
        let text = format!(r#""{}""#, "a".repeat(SEARCH_FIRST_FROM));
        assert_eq!(of(Chat, &with_part(Chat, &text)), None);
        for part in [
            r#"{"image_url":"http://127.0.0.1"}"#,
            r#"{"image_ur\u006c":"http://127.0.0.1"}"#,
            r#"{"image_embeds":null,"uuid":"a"}"#,
        ] {
            let body = with_part(Chat, &format!("{text},{part}"));
            assert_eq!(of(Chat, &body), Some("messages"), "{part}");
        }
    }

    #[test]
    fn other_features_are_found() {
        let features =
            |more| format!(r#"{{"features":{{"mm_hashes":{{"image":["a","b"]}}{more}}}}}"#);
        let one_sent = r#","kwargs_data":{"image":["AA",null]}"#;
        let both_sent =
            format!(r#"{one_sent},"kwargs_refs":{{"image":[null,{{"uri":"s3://a/b"}}]}}"#);
        for (route, body, expected) in [
            (Completions, r#"{"prompt_embeds":["a"]}"#, None),
            (Completions, r#"{"prompt_embeds":"a","prompt":"b"}"#, Some("prompt_embeds")),
            (Chat, r#"{"prompt_embeds":["a","b"]}"#, None),
            (Chat, r#"{"messages":[{"content":"a","uuid":"b"}]}"#, None),
            (Messages, r#"{"tool_choice":{"type":"tool"}}"#, Some("tool_choice")),
            (Messages, r#"{"tool_choice":{"type":"any"}}"#, None),
            (Responses, r#"{"input":[{"type":"tool_search_call","call_id":"a"}]}"#, None),
            (Responses, r#"{"input":[{"type":"tool_search_call","id":null}]}"#, Some("input")),
            (Responses, r#"{"input":[{"type":"tool_search_output"}]}"#, Some("input")),
            (Generate, &features(""), Some("features")),
            (Generate, &features(one_sent), Some("features")),
            (Generate, &features(&both_sent), None),
        ] {
            assert_eq!(of(route, body), expected, "{body}");
        }
    }

    #[test]
    fn trusted_urls_get_a_pair() {
        let body = with_part(Chat, r#"{"image_url":"http://127.0.0.1"}"#);
        assert_eq!(feature(Chat, &Object::parse(body.into()).unwrap(), true), None);
    }
}
