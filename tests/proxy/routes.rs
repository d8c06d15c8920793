//! The other APIs, pass-through routes and several models.

use serde_json::{Value, json};

use crate::sim::{Spec, text};
use crate::support::*;

pub fn requests(stream: bool) -> [(&'static str, &'static str, Value); 4] {
    let messages = json!([{"role": "user", "content": "<eos>"}]);
    [
        (
            "/v1/chat/completions",
            "messages",
            json!({"messages": messages, "max_completion_tokens": 4}),
        ),
        ("/v1/responses", "input", json!({"input": "<eos>", "max_output_tokens": 4})),
        ("/v1/messages", "messages", json!({"messages": messages, "max_tokens": 4})),
        (
            "/inference/v1/generate",
            "token_ids",
            json!({"token_ids": [1, 2], "sampling_params": {"max_tokens": 4}}),
        ),
    ]
    .map(|(path, key, body)| (path, key, merged(body, json!({"stream": stream}))))
}

#[tokio::test]
async fn every_api_is_disaggregated() {
    for read in MODES {
        let fleet = Fleet::pair(read).await;
        for (path, prompt, body) in [false, true].into_iter().flat_map(requests) {
            let answer = fleet.post(path, &body).await;
            assert_eq!(answer.text(), text::expected(&body[prompt], 0, 4), "{path}");
            assert!(!answer.body.contains("127."), "{answer:?}");
        }
        assert_eq!([fleet.prefills[0].generated(), fleet.decodes[0].generated()], [8, 32]);
        fleet.assert_clean().await;
    }
}

#[tokio::test]
async fn an_unsafe_route_falls_back_or_is_refused_in_its_own_dialect() {
    let fleet = Fleet::of(1, READ, &[], |spec| spec.minor = 22).await;
    for (path, prompt, body) in &requests(false)[1..] {
        assert_eq!(fleet.post(path, body).await.text(), text::expected(&body[prompt], 0, 4));
    }
    assert!(fleet.decodes[0].legs().is_empty());
    let (path, _, body) = &requests(false)[2];
    let fleet = Fleet::of(1, WRITE, &[], |spec| spec.minor = 22).await;
    let refusal = fleet.post(path, body).await.json();
    assert_eq!([&refusal["type"], &refusal["error"]["type"]], ["error", "invalid_request_error"]);
}

#[tokio::test]
async fn a_stored_response_is_fetched_and_continued_where_it_lives() {
    for rust_front_end in [false, true] {
        continue_responses(Fleet::of(3, READ, &[], |x| x.rust_front_end = rust_front_end).await)
            .await;
    }
}

async fn continue_responses(fleet: Fleet) {
    let mut previous = Value::Null;
    for turn in ["a", "b", "c"] {
        let answer = fleet
            .post("/v1/responses", &json!({"input": turn, "previous_response_id": previous}))
            .await;
        assert_eq!(answer.text(), text::expected(&turn.into(), 0, 16));
        previous = answer.json()["id"].take();
        assert_eq!(previous.as_str().unwrap().matches("resp_").count(), 1);
        let fetched = fleet.get(&format!("/v1/responses/{}", previous.as_str().unwrap())).await;
        assert_eq!((&fetched.json()["id"], fetched.text()), (&previous, answer.text()));
    }
    assert_eq!(fleet.get("/v1/responses/resp_unknown").await.status, 404);
}

#[tokio::test]
async fn other_routes_go_to_one_to_all_or_nowhere() {
    let fleet = Fleet::of(2, READ, &[], |_| ()).await;
    let sent = |path: &str| {
        fleet.engines().flat_map(|engine| engine.legs()).filter(|leg| leg.path == path).count()
    };
    assert_eq!(fleet.post("/tokenize", &json!({"prompt": [1, 2]})).await.json()["count"], 2);
    assert_eq!(
        (sent("/tokenize"), &fleet.get("/version").await.json()["version"]),
        (1, &json!("0.36.0"))
    );
    for api in ["completions", "chat/completions"] {
        for path in [format!("/v1/{api}/render"), format!("/v1/{api}/derender")] {
            assert_eq!((fleet.post(&path, &json!({})).await.status, sent(&path)), (200, 1));
        }
    }
    assert_eq!(fleet.get("/ping").await.status, 200);
    assert_eq!(fleet.post("/ping", &json!({})).await.status, 200);
    for path in ["/start_profile", "/stop_profile", "/reset_prefix_cache"] {
        assert_eq!(
            (Answer::to(fleet.client.post(fleet.url(path))).await.status, sent(path)),
            (200, 4)
        );
    }
    for path in ["/sleep", "/collective_rpc", "/invocations", "/v1/chat/completions/batch"] {
        let answer = fleet.post(path, &json!({})).await;
        assert!(answer.status == 404 && answer.message().contains(path) && sent(path) == 0);
    }
    assert!(fleet.get("/v1/completions").await.message().contains("GET"));
}

#[tokio::test]
async fn models_are_routed_listed_and_missed() {
    let serving = |spec: Spec, models: &[&str]| Spec {
        models: models.iter().map(|x| x.to_string()).collect(),
        ..spec
    };
    let specs = [
        serving(prefill(READ), &["a", "alias"]),
        serving(decode(READ), &["a", "alias"]),
        serving(prefill(READ), &["b", "half-loaded"]),
        serving(decode(READ), &["b"]),
    ];
    let fleet = Fleet::start(&["--pair-wait-secs=0"], specs).await;
    for model in ["a", "alias", "b", "a", "b", "b"] {
        fleet.assert_completes(json!({"model": model})).await;
    }
    assert!(fleet.engines().all(|engine| engine.legs().len() == 3));
    fleet.assert_completes(json!({"model": null})).await;
    let listed = fleet.get("/v1/models").await.json();
    let ids: Vec<_> = listed["data"].as_array().unwrap().iter().map(|model| &model["id"]).collect();
    assert_eq!(ids, ["a", "alias", "b", "half-loaded"]);

    let missing = fleet.complete(&completion(json!({"model": "c"}))).await;
    assert!(
        missing.status == 404 && missing.message().starts_with("The model `c` does not exist.")
    );
    assert!(
        fleet
            .complete(&completion(json!({"model": "half-loaded"})))
            .await
            .message()
            .contains("no decode")
    );
}
