//! Large bodies and replies take about their own size, and only while they are needed.

use futures_util::future::join_all;
use serde_json::json;

use crate::support::*;

const MIB: usize = 1 << 20;

#[tokio::test]
async fn a_reply_over_the_limit_is_generated_once() {
    let fleet = Fleet::of(1, READ, &["--max-payload-size=100000"], |spec| {
        spec.reply_padding = if spec.prefill { 0 } else { 200_000 };
    })
    .await;
    let answer = fleet.complete(&completion(json!({}))).await;
    assert!(answer.status == 502 && answer.message().contains("max_payload_size"), "{answer:?}");
    assert_eq!(fleet.decodes[0].legs().len(), 1);
    fleet.assert_clean().await;
}

#[tokio::test]
async fn a_large_reply_is_held_once() {
    let size = 40 * MIB;
    let padded =
        |spec: &mut crate::sim::Spec| spec.reply_padding = if spec.prefill { 0 } else { size };
    let fleet = Fleet::of(1, READ, &[], padded).await;
    let before = fleet.memory("VmRSS");
    let answer = fleet.complete(&completion(json!({}))).await;
    assert!(answer.status == 200 && answer.body.len() > size);
    let grown = fleet.memory("VmHWM") - before;
    assert!(grown < size * 3 / 2, "{} MiB", grown / MIB);
}

#[tokio::test]
async fn bodies_take_their_own_size_and_it_is_given_back() {
    // With no engine, each request waits with its body.
    let proxy = Proxy::start(&["--pair-wait-secs=600"]).await;
    let before = proxy.memory("VmRSS");
    let body = bytes::Bytes::from(format!(r#"{{"prompt":"a"}}{}"#, " ".repeat(8_500_000)));
    let total = 12 * body.len();
    let send =
        |_| tokio::spawn(proxy.client.post(proxy.url("/v1/completions")).body(body.clone()).send());
    let clients: Vec<_> = (0..12).map(send).collect();
    eventually("all wait", async || proxy.metric("queued_requests").await == Some(12.0)).await;
    let grown = proxy.memory("VmHWM") - before;
    assert!(grown < total * 13 / 10, "{} MiB", grown / MIB);
    clients.iter().for_each(|client| client.abort());
    join_all(clients).await;
    eventually("it is given back", async || proxy.memory("VmRSS") < before + total / 4).await;
}
