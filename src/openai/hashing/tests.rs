use serde_json::{Value, json};

use super::*;
use crate::openai::Route::*;
use crate::openai::prompt::blocks::*;
use crate::openai::{Limits, Request, Route, Sequence};

fn of_text(route: Route, body: &str) -> Prompt {
    let limits = Limits { max_depth: 32, max_sequences: 1, split_remote_media: false };
    hash_prompt(
        &Request::parse(route, body.to_owned().into(), limits).unwrap(),
        &Sequence::default(),
    )
}

fn prompt(route: Route, mut body: Value) -> Prompt {
    body["sampling_params"] = json!({});
    of_text(route, &body.to_string())
}

fn with_content(route: Route, role: &str, content: Value) -> Value {
    json!({route.parts_key(): [{"role": role, "content": content}]})
}

fn with_part(route: Route, part: Value) -> Value {
    match route {
        Generate => json!({"token_ids": [1, 2], "content_parts": [part]}),
        _ => with_content(route, "user", json!([part])),
    }
}

fn text(text: &str) -> Value {
    json!({"type": "text", "text": text})
}

#[track_caller]
fn assert_alike(route: Route, one: Value, other: Value) {
    let seen = |body: &Value| {
        let prompt = prompt(route, body.clone());
        (prompt.whole, prompt.tokens)
    };
    assert_eq!(seen(&one), seen(&other), "{one}\n{other}");
}

#[test]
fn the_next_turn_extends_the_prefix_wherever_a_block_ends() {
    for length in (500..500 + SMALL_BLOCK_BYTES).chain((16_000..18_000).step_by(61)) {
        let words = "w".repeat(length);
        let turn = json!({"role": "user", "content": words});
        let tools = json!([{"function": {"name": "a"}}]);
        for (route, first, next) in [
            (Completions, json!({"prompt": words}), json!({"prompt": words.repeat(2)})),
            (Responses, json!({"input": words}), json!({"input": [turn, turn]})),
            (
                Chat,
                json!({"messages": [turn], "tools": tools}),
                json!({"tools": tools, "messages": [turn, turn]}),
            ),
        ] {
            let first = prompt(route, first).blocks;
            assert!(!first.is_empty() && prompt(route, next).blocks.starts_with(&first));
        }
    }
}

#[test]
fn the_recorded_turns_of_agents_extend_each_other() {
    for (route, turns) in [
        (Messages, include_str!("../../../tests/fixtures/claude_code_turns.jsonl")),
        (Responses, include_str!("../../../tests/fixtures/codex_turns.jsonl")),
    ] {
        let turns: Vec<_> = turns.lines().map(|turn| of_text(route, turn)).collect();
        assert!(turns.len() >= 5);
        for (number, pair) in turns.windows(2).enumerate() {
            assert!(
                pair[0].blocks.len() > 4 && pair[1].tokens > pair[0].tokens,
                "{route:?} {number}"
            );
            assert!(pair[1].blocks.starts_with(&pair[0].blocks), "{route:?} {number}");
        }
    }
}

#[test]
fn settings_separate_prefixes_only_if_they_change_how_a_prompt_starts() {
    for (route, key, value, separates) in [
        (Completions, "model", json!("a"), true),
        (Completions, "cache_salt", json!("a"), true),
        (Completions, "add_special_tokens", json!(false), true),
        (Completions, "add_special_tokens", json!(true), false),
        (Chat, "add_special_tokens", json!(true), true),
        (Chat, "chat_template", json!("a"), true),
        (Chat, "chat_template_kwargs", json!({"model_identity": "a"}), true),
        (Chat, "chat_template_kwargs", json!({"enable_thinking": false}), false),
        (Chat, "reasoning_effort", json!("high"), true),
        (Chat, "reasoning_effort", json!("none"), false),
        (Chat, "mm_processor_kwargs", json!({"fps": 2}), false),
        (Responses, "reasoning", json!({"effort": "high"}), true),
        (Responses, "reasoning", json!({"summary": "auto"}), false),
        (Messages, "output_config", json!({"effort": "high"}), true),
    ] {
        let words = json!("x".repeat(300));
        let mut body = with_content(route, "user", words.clone());
        body["prompt"] = words;
        let plain = prompt(route, body.clone()).blocks[0];
        body[key] = value;
        assert_eq!(prompt(route, body.clone()).blocks[0] != plain, separates, "{}", body[key]);
    }
}

#[test]
fn media_in_any_form_is_one_attachment() {
    let parts = |data: &str| {
        let url = format!("data:image/png;base64,{data}");
        let image = json!({"source": {"data": data, "media_type": "image/png", "type": "base64"}, "type": "image"});
        [
            (Chat, json!({"type": "image_url", "image_url": {"url": url}})),
            (Chat, json!({"video_url": url})),
            (Chat, json!({"audio_url": {"url": format!("http://127.0.0.1/{}", &data[..4])}})),
            (Chat, json!({"type": "input_audio", "input_audio": {"data": data, "format": "wav"}})),
            (Chat, json!({"type": "image_embeds", "image_embeds": {"image_embeds": data}})),
            (Chat, json!({"type": "audio_embeds", "audio_embeds": data})),
            (Chat, json!({"type": "video_embeds", "video_embeds": data})),
            (Chat, json!({"data": data, "type": "prompt_embeds"})),
            (Responses, json!({"type": "input_image", "image_url": url})),
            (Responses, json!({"type": "input_file", "file_data": data})),
            (Messages, json!({"type": "tool_result", "content": [image]})),
            (Messages, image),
            (Generate, json!({"type": "image_url", "url": url})),
        ]
        .map(|(route, part)| (route, with_part(route, part)))
        .into_iter()
        .chain([
            (Completions, json!({"prompt_embeds": data})),
            (Responses, json!({"input": [{"type": "function_call_output", "output": [{"image_url": url}]}]})),
        ])
    };
    let one = "A/".repeat(50_000);
    let other = "B/".repeat(50_000);
    for (number, ((route, mut one), (_, other))) in parts(&one).zip(parts(&other)).enumerate() {
        one["sampling_params"] = json!({});
        let escaped = of_text(route, &one.to_string().replace('/', "\\/"));
        let one = prompt(route, one);
        assert!((1024..1050).contains(&one.tokens), "{number}: {}", one.tokens);
        assert_eq!(escaped.tokens, one.tokens, "{number}");
        assert_ne!(one.blocks[0], prompt(route, other).blocks[0], "{number}");
    }
}

#[test]
fn base64_in_text_is_text() {
    let pasted = format!(r#"{{"url":"data:image/png;base64,{}"}}"#, "A".repeat(64_000));
    let call = json!({"type": "tool_use", "input": {"source": {"data": "A".repeat(64_000)}}});
    for (route, part) in
        [(Chat, text(&"base64 a".repeat(8000))), (Chat, text(&pasted)), (Messages, call)]
    {
        let tokens = prompt(route, with_part(route, part)).tokens;
        assert!((16_000..16_050).contains(&tokens), "{tokens}");
    }
}

#[test]
fn the_text_before_a_large_image_keeps_its_share_of_the_tokens() {
    let words = text(&"word".repeat(10_000));
    let image = json!({"image_url": format!("data:,{}", "A".repeat(3 << 20))});
    let before = prompt(Chat, with_part(Chat, words.clone()));
    let after = prompt(Chat, with_content(Chat, "user", json!([words, image])));
    assert!((1024..1300).contains(&after.uncached(before.blocks.len())));
}

#[test]
fn media_is_known_by_its_uuid_and_its_options() {
    let image = |url: Value| with_part(Chat, json!({"image_url": url, "uuid": "a"}));
    assert_alike(Chat, image(json!("data:,A")), image(Value::Null));
    let mut resized = image(Value::Null);
    resized["mm_processor_kwargs"] = json!({"max_pixels": 9});
    assert_ne!(prompt(Chat, resized).blocks, prompt(Chat, image(Value::Null)).blocks);
}

#[test]
fn ids_are_counted_and_features_tell_their_placeholders_apart() {
    assert_eq!(prompt(Completions, json!({"prompt": [[10, 200, 3000]]})).tokens, 3);
    let rendered = |hash| {
        let features = json!({
            "mm_hashes": {"image": [hash]},
            "mm_placeholders": {"image": [{"offset": 300, "length": 100}]},
            "kwargs_data": {"image": ["A".repeat(9000)]},
        });
        prompt(Generate, json!({"token_ids": vec![7; 600], "features": features}))
    };
    let [one, other] = ["a", "b"].map(rendered);
    assert_eq!(one.tokens, 600);
    assert_eq!(one.blocks[1], other.blocks[1]);
    assert_ne!(one.blocks[2], other.blocks[2]);
}

#[test]
fn the_billing_header_is_dropped_where_vllm_drops_it() {
    let header = r"x-anthropic-billing-header: cch=\n1;";
    let two_lines = format!("{header}\nrules");
    let blocks = json!([text(&two_lines), text("ru"), text("les")]);
    assert_alike(Messages, json!({"system": blocks}), json!({"system": "rules"}));
    assert_alike(Messages, json!({"system": two_lines}), json!({"system": "rules"}));
    assert_alike(Responses, json!({"instructions": two_lines}), json!({"instructions": "rules"}));
    for (route, content) in
        [(Messages, blocks), (Chat, json!(two_lines)), (Chat, json!([text(header), text("rules")]))]
    {
        let rules = |role| with_content(route, role, json!("rules"));
        assert_alike(route, with_content(route, "system", content.clone()), rules("system"));
        let quoted = prompt(route, with_content(route, "user", content));
        assert!(quoted.tokens > prompt(route, rules("user")).tokens);
    }
}

#[test]
fn what_reaches_no_template_changes_nothing() {
    let noise = "n".repeat(100);
    let marked = json!({"cache_control": {"type": "ephemeral"}, "text": "a", "type": "text"});
    for route in [Chat, Messages] {
        assert_alike(
            route,
            with_part(route, marked.clone()),
            with_content(route, "user", json!("a")),
        );
    }
    for (sent, kept) in [
        (
            json!([{"type": "thinking", "thinking": "a", "signature": noise}, {"type": "redacted_thinking", "data": noise}]),
            json!([{"type": "thinking", "thinking": "a"}]),
        ),
        (
            json!([{"type": "tool_result", "is_error": true, "content": [text("a"), {"type": "document", "source": {"data": noise}}]}]),
            json!([{"type": "tool_result", "content": "a"}]),
        ),
    ] {
        assert_alike(
            Messages,
            with_content(Messages, "user", sent),
            with_content(Messages, "user", kept),
        );
    }
    let output = json!([{"type": "output_text", "text": "a", "annotations": [noise]}]);
    assert_alike(
        Responses,
        json!({"tools": [{"type": "web_search", "external_web_access": false}], "input": [
            {"type": "message", "id": noise, "status": "completed", "role": "assistant", "content": output},
            {"type": "reasoning", "id": noise, "encrypted_content": noise, "summary": [text(&noise)], "content": [text("b")]},
        ]}),
        json!({"input": [{"content": "a", "role": "assistant"}, {"type": "reasoning", "summary": [text("b")]}]}),
    );
}

#[test]
fn what_reaches_the_template_changes_the_hash() {
    for (route, body) in [
        (Completions, r#"{"prompt":"@","suffix":"@"}"#),
        (
            Chat,
            r#"{"tools":[{"function":{"name":"@","description":"@","parameters":{"@":1}}}],"documents":[{"text":"@"}]}"#,
        ),
        (
            Chat,
            r#"{"messages":[{"role":"@","name":"@","reasoning_content":"@","refusal":"@","tool_call_id":"@","tool_calls":[{"id":"@","function":{"name":"@","arguments":"@"}}]}]}"#,
        ),
        (
            Responses,
            r#"{"instructions":"@","tools":[{"name":"@","tools":[{"name":"@"}]}],"previous_input_messages":[{"content":"@"}]}"#,
        ),
        (
            Responses,
            r#"{"input":[{"type":"function_call","call_id":"@","namespace":"@","name":"@","arguments":"@"},{"type":"custom_tool_call","input":"@"},{"type":"function_call_output","output":"@"},{"type":"additional_tools","tools":[{"name":"@"}]},{"content":[{"type":"input_text","text":"@"}]}]}"#,
        ),
        (
            Messages,
            r#"{"system":"@","tools":[{"name":"@","input_schema":{"@":1}}],"messages":[{"role":"@","content":[{"type":"thinking","thinking":"@"},{"type":"tool_use","id":"@","name":"@","input":{"@":1}},{"type":"tool_result","tool_use_id":"@","content":[{"type":"tool_reference","tool_name":"@"}]}]}]}"#,
        ),
    ] {
        for (at, _) in body.match_indices('@') {
            let changed = format!("{}#{}", &body[..at], &body[at + 1..]);
            assert_ne!(of_text(route, &changed).whole, of_text(route, body).whole, "{changed}");
        }
    }
}

#[test]
fn a_deferred_tool_adds_tokens_and_keeps_the_prefix() {
    let mut body = with_content(Messages, "user", json!("a"));
    let before = prompt(Messages, body.clone());
    body["tools"] = json!([{"description": "word".repeat(100), "defer_loading": true}]);
    let after = prompt(Messages, body);
    assert_eq!(after.whole, before.whole);
    assert!(after.tokens >= before.tokens + 100);
}

#[test]
fn a_message_too_intricate_to_read_counts_as_text() {
    let tokens = prompt(Chat, with_content(Chat, "user", json!(vec!["a"; 100_000]))).tokens;
    assert!((100_000..100_020).contains(&tokens), "{tokens}");
}

#[test]
fn what_is_truncated_is_not_counted() {
    let keeping = |tokens| {
        prompt(Completions, json!({"prompt": [1, 2, 3], "truncate_prompt_tokens": tokens})).tokens
    };
    assert_eq!([2, 9, -1].map(keeping), [2, 3, 3]);
}

#[test]
fn a_prompt_of_two_million_tokens_is_followed_to_its_end() {
    let ending = |last: &str| prompt(Completions, json!({"prompt": "word".repeat(2 << 20) + last}));
    let first = ending("");
    let next = ending(&"more".repeat(1000));
    assert!(next.blocks.starts_with(&first.blocks));
    assert!((1000..1300).contains(&next.uncached(first.blocks.len())));
}

#[test]
fn a_prompt_is_hashed_once_for_all_its_samples() {
    let limits = Limits { max_depth: 32, max_sequences: 4, split_remote_media: false };
    let body = json!({"prompt": ["a".repeat(999), "b".repeat(999)], "n": 2}).to_string();
    let request = Request::parse(Completions, body.into(), limits).unwrap();
    let blocks: Vec<_> =
        request.each_sequence().map(|x| hash_prompt(&request, &x).blocks).collect();
    let is_shared = [0, 1, 2].map(|n| std::sync::Arc::ptr_eq(&blocks[n], &blocks[n + 1]));
    assert!(is_shared == [true, false, true] && blocks[0] != blocks[2]);
}
