//! Requests that are too large, too slow or too many.

use std::process::Command;

use futures_util::future::join_all;
use serde_json::json;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpStream;

use crate::support::*;

async fn send_raw(proxy: &Proxy, bytes: &str) -> TcpStream {
    let mut stream = TcpStream::connect(proxy.http).await.unwrap();
    stream.write_all(bytes.as_bytes()).await.unwrap();
    stream
}

async fn read_to_close(mut stream: TcpStream) -> String {
    let mut reply = String::new();
    tokio::time::timeout(PATIENCE, stream.read_to_string(&mut reply)).await.unwrap().unwrap();
    reply
}

#[tokio::test]
async fn bad_bodies_get_a_400_and_reach_no_engine() {
    let fleet = Fleet::pair(READ).await;
    let deep = format!(r#"{{"a":{}}}"#, "[".repeat(100_000));
    for (body, cause) in [
        ("", "JSON"),
        ("[]", "JSON"),
        (r#"{"a":1,}"#, "JSON"),
        (&deep, "max_json_depth"),
        (r#"{"n":9999}"#, "max_sequences"),
    ] {
        let answer =
            Answer::to(fleet.client.post(fleet.url("/v1/completions")).body(body.to_owned())).await;
        assert!(answer.message().contains(cause), "{answer:?}");
        assert_eq!(
            answer.json()["error"].as_object().unwrap().keys().collect::<Vec<_>>(),
            ["message", "type", "param", "code"]
        );
        assert_eq!(answer.status, 400);
    }
    assert!(fleet.engines().all(|engine| engine.legs().is_empty()));
}

#[tokio::test]
async fn a_large_body_passes_and_one_over_the_limit_gets_a_413() {
    let fleet = Fleet::of(1, READ, &["--max-payload-size=10000000"], |_| ()).await;
    fleet.assert_completes(json!({"image": "A".repeat(9_000_000)})).await;
    let answer = fleet.complete(&completion(json!({"image": "A".repeat(11_000_000)}))).await;
    assert!(answer.status == 413 && answer.message().contains("max_payload_size"));
}

#[tokio::test]
async fn held_bytes_and_requests_are_limited() {
    for (flag, setting) in [
        ("--max-buffered-bytes=1000", "max_buffered_bytes"),
        ("--max-concurrent-requests=1", "max_concurrent_requests"),
    ] {
        let fleet = Fleet::of(1, READ, &["--max-payload-size=1000", flag], |_| ()).await;
        let request = completion(json!({"padding": "x".repeat(600)}));
        fleet.prefills[0].set_scheduling(false);
        let first = fleet.begin(&request);
        eventually("the first is held", async || fleet.prefills[0].waiting() == 1).await;
        let second = fleet.complete(&request).await;
        assert!(second.status == 429 && second.message().contains(setting), "{second:?}");
        fleet.prefills[0].set_scheduling(true);
        assert_eq!(first.await.unwrap().status, 200);
        fleet.assert_clean().await;
    }
}

#[tokio::test]
async fn a_client_that_never_finishes_is_timed_out() {
    let proxy = Proxy::start(&["--client-timeout-secs=0.2"]).await;
    assert_eq!(read_to_close(send_raw(&proxy, "POST /v1/comp").await).await, "");
    let reply = read_to_close(
        send_raw(&proxy, "POST /v1/completions HTTP/1.1\r\ncontent-length: 9\r\n\r\n{").await,
    )
    .await;
    assert!(reply.starts_with("HTTP/1.1 408") && reply.contains("client_timeout_secs"), "{reply}");
}

async fn burst(ulimit: &str, connections: usize) -> Proxy {
    let (plain, mut limited) = (Proxy::command(&[]), Command::new("sh"));
    limited
        .args(["-c", &format!("ulimit {ulimit} && exec \"$@\""), "sh"])
        .arg(plain.get_program())
        .args(plain.get_args());
    let proxy = Proxy::spawn(limited).await;
    rlimit::increase_nofile_limit(u64::MAX).unwrap();
    let streams = join_all(
        (0..connections).map(|_| send_raw(&proxy, "GET /health HTTP/1.1\r\nconnection: close\r\n")),
    )
    .await;
    if connections < 4096 {
        proxy.logged("cannot accept").await;
    }
    let replies = streams.into_iter().map(async |mut stream| {
        stream.write_all(b"\r\n").await.unwrap();
        read_to_close(stream).await
    });
    assert!(join_all(replies).await.iter().all(|reply| reply.starts_with("HTTP/1.1 200")));
    proxy
}

#[tokio::test]
async fn a_burst_is_taken_despite_a_low_soft_limit() {
    assert!(burst("-Sn 256", 4096).await.lines_with("cannot accept").is_empty());
}

#[tokio::test]
async fn running_out_of_descriptors_is_survived() {
    assert_eq!(burst("-n 80", 200).await.get("/health").await.status, 200);
}
