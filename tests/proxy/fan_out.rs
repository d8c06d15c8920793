//! Requests that one KV transfer cannot serve.

use serde_json::{Value, json};

use crate::sim::{Fault, text};
use crate::support::*;

#[tokio::test]
async fn prompts_and_samples_are_merged_as_one_vllm_would() {
    for (read, stream) in [(READ, false), (READ, true), (WRITE, false), (WRITE, true)] {
        let fleet = Fleet::of(2, read, &[], |_| ()).await;
        // More than run at once.
        let prompts: Vec<Value> = (0..40).map(|n| json!([n, 2, 3])).collect();
        let options = stream.then(|| json!({"include_usage": true}));
        let request = completion(
            json!({"prompt": prompts, "n": 2, "seed": 7, "stream": stream, "stream_options": options}),
        );
        let answer = fleet.complete(&request).await;
        for index in 0..80 {
            assert_eq!(
                answer.text_of(index),
                text::expected(&prompts[index / 2], 7 + index as i64 % 2, 4)
            );
        }
        let chunks = answer.chunks();
        assert!(chunks.iter().all(|chunk| chunk["id"] == chunks[0]["id"]));
        let usage: Vec<_> = chunks.iter().filter_map(|chunk| chunk.get("usage")).collect();
        let wanted = json!({"prompt_tokens": 120, "total_tokens": 440, "completion_tokens": 320, "prompt_tokens_details": {"cached_tokens": 0}});
        assert_eq!(usage, [&wanted]);
        assert_eq!(answer.body.matches("[DONE]").count(), usize::from(stream));
        fleet.assert_clean().await;
    }
}

#[tokio::test]
async fn one_prompt_in_any_form_is_one_pair() {
    let fleet = Fleet::pair(READ).await;
    for prompt in [json!([1, 2, 3]), json!([[1, 2, 3]]), json!(["a"])] {
        assert_eq!(fleet.complete(&completion(json!({"prompt": prompt}))).await.status, 200);
        assert_eq!(fleet.decodes[0].legs().last().unwrap().body["prompt"], prompt);
    }
    assert_eq!(fleet.decodes[0].legs().len(), 3);
}

#[tokio::test]
async fn one_rejected_part_fails_the_request_and_the_rest_are_cleaned_up() {
    for (read, stream) in [(READ, false), (READ, true), (WRITE, false), (WRITE, true)] {
        let fleet = Fleet::of(1, read, &[], |spec| spec.max_model_len = 100).await;
        let answer = fleet
            .complete(&completion(json!({"prompt": ["a", "b".repeat(999), "c"], "stream": stream})))
            .await;
        assert!(answer.status == 400 && answer.message().contains("context length"), "{answer:?}");
        fleet.assert_clean().await;
    }
}

#[tokio::test]
async fn many_large_replies_in_one_task_all_arrive() {
    let fleet = Fleet::pair(READ).await;
    let request = completion(json!({"n": 128, "max_tokens": 2000, "prompt_logprobs": 0}));
    assert_eq!(fleet.complete(&request).await.text_of(127), expected(&request));
}

#[tokio::test]
async fn a_part_is_retried_by_itself() {
    let fleet = Fleet::pair(READ).await;
    fleet.prefills[0].inject(Fault::Status(500));
    assert_eq!(
        fleet.complete(&completion(json!({"n": 3}))).await.json()["choices"]
            .as_array()
            .unwrap()
            .len(),
        3
    );
    assert_eq!(fleet.prefills[0].legs().len(), 4);
}

#[tokio::test]
async fn what_a_transfer_cannot_serve_runs_on_prefill_alone() {
    for read in MODES {
        let fleet = Fleet::pair(read).await;
        for more in [
            json!({"echo": true, "logprobs": 1, "stream": true}),
            json!({"prompt_logprobs": 0}),
            json!({"use_beam_search": true, "n": 2}),
            json!({"max_tokens": 1, "kv_transfer_params": {"do_remote_decode": true}}),
        ] {
            fleet.assert_completes(more).await;
        }
        assert!(fleet.decodes[0].legs().is_empty());
        assert!(
            fleet.prefills[0].legs().iter().all(|leg| leg.body.get("kv_transfer_params").is_none())
        );
        fleet.assert_clean().await;
    }
}

#[tokio::test]
async fn old_write_still_scores_and_refuses_the_rest() {
    for minor in [19, 21, 23, 27] {
        let fleet = Fleet::of(1, WRITE, &[], |spec| spec.minor = minor).await;
        let scoring = completion(
            json!({"prompt": [[1, 2], [3, 4]], "echo": true, "logprobs": 1, "max_tokens": 1}),
        );
        let answer = fleet.complete(&scoring).await;
        assert_eq!(answer.text_of(1), text::expected(&json!([3, 4]), 0, 1));
        assert!(!answer.body.contains("127."), "{answer:?}");
        let refused = fleet.complete(&completion(json!({"use_beam_search": true}))).await;
        assert!(refused.status == 400 && refused.message().contains("0.28"), "{refused:?}");
        fleet.assert_clean().await;
    }
}

#[tokio::test]
async fn truncation_to_fit_has_a_pair_only_where_both_engines_cut_alike() {
    for (minor, decode_context, decode_legs) in [(32, 4096, 0), (35, 2048, 0), (35, 4096, 1)] {
        let fleet = Fleet::of(1, READ, &[], |spec| {
            spec.minor = minor;
            spec.max_model_len = if spec.prefill { 4096 } else { decode_context };
        })
        .await;
        fleet.assert_completes(json!({"truncate_prompt_tokens": -1})).await;
        assert_eq!(fleet.decodes[0].legs().len(), decode_legs);
    }
}
