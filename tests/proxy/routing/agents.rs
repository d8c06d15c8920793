//! Coding agents. The fixtures are the turns of one session of Claude Code 2.1.358 and one of
//! Codex 0.177.3, with filler in place of every text, name and schema.

use serde_json::{Value, json};

use super::{ONLY_PAIRS, prefill_of};
use crate::support::*;

const CLAUDE_CODE: &str = include_str!("../../fixtures/claude_code_turns.jsonl");
const CODEX: &str = include_str!("../../fixtures/codex_turns.jsonl");

fn turns(fixture: &str, limit_key: &str) -> Vec<Value> {
    let turn = |line| merged(serde_json::from_str(line).unwrap(), json!({limit_key: 4}));
    fixture.lines().map(turn).collect()
}

/// Whether a decode had a part in the answer.
async fn is_paired(fleet: &Fleet, path: &str, body: &Value) -> bool {
    let before = fleet.decodes[0].legs().len();
    fleet.post(path, body).await.text();
    fleet.decodes[0].legs().len() > before
}

#[tokio::test]
async fn every_turn_of_claude_code_finds_its_prefill_and_the_turn_before() {
    let fleet = Fleet::of(3, READ, &ONLY_PAIRS, |_| ()).await;
    for _ in 0..4 {
        let task = fresh_prompt().repeat(500);
        let mut home = None;
        for mut turn in turns(CLAUDE_CODE, "max_tokens") {
            // Some builds put a new checksum in each request's header.
            let header = format!("x-anthropic-billing-header: cch={};", fresh_prompt());
            turn["system"][0]["text"] = header.into();
            turn["messages"][0]["content"][1]["text"] = task.as_str().into();
            let tokens_before = fleet.total("prompt_tokens").await;
            let hits_before = fleet.total("expected_prefix_hit_tokens").await;
            let prefill = prefill_of(&fleet, "/v1/messages", &turn).await;
            let hits = fleet.total("expected_prefix_hit_tokens").await - hits_before;
            let tokens = fleet.total("prompt_tokens").await - tokens_before;
            assert!(home.is_none() || hits > 0.8 * tokens, "{hits} of {tokens}");
            assert_eq!(prefill, *home.get_or_insert(prefill));
        }
    }
}

#[tokio::test]
async fn both_agents_later_turns_are_appended() {
    let fleet = Fleet::pair(READ).await;
    for (path, turns, task) in [
        ("/v1/messages", turns(CLAUDE_CODE, "max_tokens"), "/messages/0/content/1/text"),
        ("/v1/responses", turns(CODEX, "max_output_tokens"), "/input/0/content/0/text"),
    ] {
        let text = fresh_prompt().repeat(500);
        let mut shapes = Vec::new();
        for mut turn in turns {
            *turn.pointer_mut(task).unwrap() = text.as_str().into();
            // The times of streams would be learnt from, and a busy machine makes them arbitrary.
            turn["stream"] = false.into();
            shapes.push(fleet.post(path, &turn).await.served_by().to_owned());
        }
        assert_eq!(shapes[0], "pair");
        assert!(shapes[1..].iter().all(|shape| shape == "decode"), "{path} {shapes:?}");
    }
}

#[tokio::test]
async fn every_turn_of_both_agents_can_be_split() {
    for read in MODES {
        let fleet = Fleet::of(1, read, &ONLY_PAIRS, |_| ()).await;
        for (path, turns) in [
            ("/v1/messages", turns(CLAUDE_CODE, "max_tokens")),
            ("/v1/responses", turns(CODEX, "max_output_tokens")),
        ] {
            for turn in turns {
                assert!(is_paired(&fleet, path, &turn).await, "{path}");
            }
        }
        fleet.assert_clean().await;
    }
}

#[tokio::test]
async fn a_request_leaves_the_pair_only_for_what_the_engine_does_itself() {
    let fleet = Fleet::pair(READ).await;
    for (tool, paired) in [
        (json!({"type": "web_search"}), true),
        (json!({"type": "local_shell"}), true),
        (json!({"type": "mcp", "server_label": "docs"}), true),
        (json!({"type": "mcp", "server_label": "container"}), false),
        (json!({"type": "web_search_preview"}), false),
        (json!({"type": "code_interpreter"}), false),
    ] {
        let body = json!({"input": "a", "tools": [tool]});
        assert_eq!(is_paired(&fleet, "/v1/responses", &body).await, paired, "{body}");
    }
    for (choice, paired) in [("any", true), ("tool", false)] {
        let messages = json!([{"role": "user", "content": "a"}]);
        let body = json!({"messages": messages, "max_tokens": 4, "tool_choice": {"type": choice}});
        assert_eq!(is_paired(&fleet, "/v1/messages", &body).await, paired, "{body}");
    }
}
