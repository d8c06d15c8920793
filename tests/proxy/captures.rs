//! Pins the simulator to what real vLLM 0.35.0 sent.

use serde_json::{Value, json};

use crate::support::*;

fn fixture(name: &str) -> Vec<u8> {
    std::fs::read(format!("{}/tests/fixtures/{name}", env!("CARGO_MANIFEST_DIR"))).unwrap()
}

/// The value with every scalar replaced by the name of its type.
fn shape(value: &Value) -> Value {
    match value {
        Value::Object(members) => {
            members.iter().map(|(key, value)| (key.clone(), shape(value))).collect()
        }
        Value::Array(items) => items.iter().take(1).map(shape).collect(),
        Value::String(_) => "string".into(),
        Value::Number(_) => "number".into(),
        other => other.clone(),
    }
}

#[tokio::test]
async fn its_pings_have_the_real_shape() {
    for (read, mode) in [(READ, "read"), (WRITE, "write")] {
        let fleet = Fleet::pair(read).await;
        for (engine, role) in fleet.engines().zip(["prefill", "decode"]) {
            let real: Value =
                rmp_serde::from_slice(&fixture(&format!("{mode}_ping_{role}.msgpack"))).unwrap();
            assert_eq!(shape(&engine.ping()), shape(&real));
            assert_eq!(
                [&engine.ping()["type"], &engine.ping()["transfer_mode"]],
                [&real["type"], &real["transfer_mode"]]
            );
        }
    }
}

#[tokio::test]
async fn it_answers_real_prefill_legs_with_the_real_handoff() {
    for (read, name) in [
        (READ, "read_completion"),
        (READ, "read_chat"),
        (WRITE, "write_completion"),
        (WRITE, "write_chat"),
    ] {
        let leg: Value =
            serde_json::from_slice(&fixture(&format!("{name}_prefill.request.json"))).unwrap();
        let real: Value =
            serde_json::from_slice(&fixture(&format!("{name}_prefill.body"))).unwrap();
        let fleet = Fleet::of(1, read, &[], |spec| {
            spec.models = vec![real["model"].as_str().unwrap().into()]
        })
        .await;
        let request = fleet.client.post(format!(
            "http://{}{}",
            fleet.prefills[0].address,
            leg["path"].as_str().unwrap()
        ));
        let request =
            request.header("x-request-id", leg["headers"]["X-Request-Id"].as_str().unwrap());
        let simulated = Answer::to(request.json(&leg["body"])).await.json();
        assert_eq!(shape(&simulated["kv_transfer_params"]), shape(&real["kv_transfer_params"]));
        for place in
            ["/id", "/object", "/choices/0/finish_reason", "/kv_transfer_params/transfer_id"]
        {
            assert_eq!(simulated.pointer(place), real.pointer(place), "{name} {place}");
        }
    }
}

#[tokio::test]
async fn its_streams_end_as_real_ones_do() {
    let real = String::from_utf8(fixture("read_completion_sse_decode.body")).unwrap();
    let fleet = Fleet::pair(READ).await;
    let answer = fleet
        .complete(&completion(json!({"stream": true, "stream_options": {"include_usage": true}})))
        .await;
    let outline = |stream: &str| -> Vec<_> {
        let events =
            stream.split_terminator("\n\n").map(|event| event.strip_prefix("data: ").unwrap());
        let parsed = events.map(|data| serde_json::from_str(data).unwrap_or(Value::Null));
        parsed
            .map(|x| {
                (
                    x["object"].clone(),
                    x["choices"][0]["finish_reason"].is_string(),
                    x["usage"].is_object(),
                )
            })
            .collect()
    };
    assert_eq!(outline(&answer.body), outline(&real));
}
