//! What images, audio and embeddings weigh, and where they go.

use serde_json::{Value, json};

use crate::support::*;

const CHAT: &str = "/v1/chat/completions";

fn asking(key: &str, part: Value) -> Value {
    json!({key: [{"role": "user", "content": [part]}], "max_tokens": 4})
}

#[tokio::test]
async fn inline_media_weighs_as_an_attachment_and_pasted_base64_as_text() {
    let fleet = Fleet::of(1, READ, &[], |spec| spec.max_model_len = 1 << 20).await;
    let data = "QUJD".repeat(50_000);
    let url = format!("data:image/png;base64,{data}");
    let source = json!({"data": data, "media_type": "image/png", "type": "base64"});
    for (path, body, expected) in [
        (
            CHAT,
            asking("messages", json!({"type": "input_audio", "input_audio": {"data": data}})),
            1024.0,
        ),
        (CHAT, asking("messages", json!({"type": "image_embeds", "image_embeds": data})), 1024.0),
        ("/v1/messages", asking("messages", json!({"source": source, "type": "image"})), 1024.0),
        (
            "/v1/responses",
            asking("input", json!({"type": "input_image", "image_url": url})),
            1024.0,
        ),
        (CHAT, asking("messages", json!({"type": "text", "text": url})), 50_000.0),
    ] {
        let before = fleet.total("prompt_tokens").await;
        fleet.post(path, &body).await.text();
        let tokens = fleet.total("prompt_tokens").await - before;
        assert!((expected..expected + 50.0).contains(&tokens), "{path}: {tokens}, not {expected}");
    }
}

#[tokio::test]
async fn media_that_is_only_named_is_served_where_it_was_sent() {
    let fleet = Fleet::of(3, READ, &[], |_| ()).await;
    let image =
        |url| asking("messages", json!({"type": "image_url", "image_url": url, "uuid": "a"}));
    fleet.post(CHAT, &image(json!({"url": "data:image/png;base64,QUJD"}))).await.text();
    fleet.post(CHAT, &image(Value::Null)).await.text();
    assert_eq!(super::legs_per_prefill(&fleet), [0, 0, 2]);
    assert_eq!(fleet.decodes.iter().map(|engine| engine.legs().len()).sum::<usize>(), 1);
}
