//! Priorities, and tenants with keys, limits and shares of their own.

use std::io::Write;

use serde_json::{Value, json};
use tempfile::NamedTempFile;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpStream;

use crate::support::*;

const TENANTS: &str = r#"
[[tenant]]
name = "chat"
key = "chat-key"
priority = -5
max_concurrent_requests = 2

[[tenant]]
name = "batch"
key = "batch-key"
priority = 10
weight = 0.5

[[tenant]]
name = "metered"
key = "old-key"
second_key = "new-key"
max_tokens_per_minute = 10
"#;

fn config(text: &str) -> NamedTempFile {
    let mut file = NamedTempFile::new().unwrap();
    file.write_all(text.as_bytes()).unwrap();
    file
}

async fn fleet_with(flags: &[&str]) -> Fleet {
    let file = config(TENANTS);
    let flags = [&["--config", file.path().to_str().unwrap()], flags].concat();
    Fleet::of(1, READ, &flags, |_| ()).await
}

impl Fleet {
    fn send_as(&self, key: &str, path: &str, body: &Value) -> tokio::task::JoinHandle<Answer> {
        tokio::spawn(Answer::to(self.request(path, body).bearer_auth(key)))
    }

    async fn holds(&self, at_engines: u64, queued: f64) {
        eventually("the requests have arrived", async || {
            self.prefills[0].waiting() == at_engines
                && self.total("queued_requests").await == queued
        })
        .await;
    }
}

const COMPLETIONS: &str = "/v1/completions";

#[tokio::test]
async fn a_tenant_is_known_by_its_key_which_no_engine_sees() {
    let fleet = fleet_with(&["--access-log", "--admin-key=admin-key"]).await;
    assert_eq!(fleet.complete(&completion(json!({}))).await.status, 401);
    let request = completion(json!({"stream": true}));
    assert_eq!(
        fleet.send_as("chat-key", COMPLETIONS, &request).await.unwrap().text(),
        expected(&request)
    );
    assert_eq!(fleet.logged("\"route\"").await["tenant"], "chat");
    for (series, value) in [
        (r#"tenant_requests_total{tenant="chat",outcome="ok"}"#, 1.0),
        (r#"tenant_requests_total{tenant="batch",outcome="ok"}"#, 0.0),
        (r#"tenant_output_tokens_total{tenant="chat"}"#, 4.0),
        (r#"tenant_time_to_first_token_seconds_count{tenant="chat"}"#, 1.0),
    ] {
        let metrics =
            Answer::to(fleet.client.get(fleet.url("/metrics")).bearer_auth("admin-key")).await.body;
        assert!(metrics.contains(&format!("{series} {value}")), "{series}");
    }
    for leg in fleet.engines().flat_map(|engine| engine.legs()) {
        assert!(!format!("{:?}", leg.headers).contains("chat-key"));
    }
    let drain = format!("/workers/{}/drain?force=true", fleet.decodes[0].address);
    assert_eq!(fleet.send_as("chat-key", &drain, &json!({})).await.unwrap().status, 403);
}

#[tokio::test]
async fn both_keys_of_a_tenant_draw_on_its_tokens_as_the_engine_counts_them() {
    let fleet = fleet_with(&[]).await;
    let request = completion(json!({"stream": true, "max_tokens": 200}));
    assert_eq!(fleet.send_as("old-key", COMPLETIONS, &request).await.unwrap().status, 200);
    let own =
        async |path| Answer::to(fleet.client.get(fleet.url(path)).bearer_auth("new-key")).await;
    eventually("they are counted", async || {
        own("/workers").await.json()["tenants"][0]["output_tokens"] == 200
    })
    .await;
    let refused = fleet.send_as("new-key", COMPLETIONS, &request).await.unwrap();
    assert!(refused.status == 429 && refused.message().contains("max_tokens_per_minute"));
    assert!(refused.headers.contains_key("retry-after"));
    assert_eq!(fleet.send_as("chat-key", COMPLETIONS, &request).await.unwrap().status, 200);

    for path in ["/requests", "/requests?tenant=chat"] {
        let seen = own(path).await.body;
        assert!(seen.contains("metered") != path.contains('?') && !seen.contains("chat"), "{seen}");
    }
}

#[tokio::test]
async fn refused_keys_are_counted_and_logged_once_and_never_shown() {
    let fleet = fleet_with(&[]).await;
    let before = fleet.total("refused_keys_total").await;
    for _ in 0..3 {
        assert_eq!(fleet.send_as("hunter2", COMPLETIONS, &json!({})).await.unwrap().status, 401);
    }
    assert_eq!(fleet.total("refused_keys_total").await, before + 3.0);
    assert_eq!(fleet.logged("wrong API key").await["client"], "127.0.0.1");
    assert!(fleet.lines_with("wrong API key").len() < 3 && fleet.lines_with("hunter2").is_empty());
}

#[tokio::test]
async fn a_tenant_cannot_claim_a_better_priority_than_its_own() {
    let fleet = fleet_with(&[]).await;
    for (in_body, in_header, given) in [
        (None, None, 10),
        (Some(-9), None, 10),
        (Some(20), None, 20),
        (Some(20), Some("-9"), 10),
        (Some(0), Some("30"), 30),
    ] {
        let mut request = fleet.request(
            COMPLETIONS,
            &completion(in_body.map_or(json!({}), |x| json!({"priority": x}))),
        );
        if let Some(priority) = in_header {
            request = request.header("X-Vllm-Priority", priority);
        }
        assert_eq!(Answer::to(request.bearer_auth("batch-key")).await.status, 200);
        for leg in fleet.engines().map(|engine| engine.legs().pop().unwrap()) {
            assert_eq!(leg.body["priority"], given);
            assert_eq!(leg.headers["x-vllm-priority"], given.to_string());
        }
    }
}

#[tokio::test]
async fn the_queue_goes_by_the_priority_in_the_body_or_the_header() {
    let fleet = Fleet::of(1, READ, &["--max-decode-sequences=1"], |_| ()).await;
    fleet.prefills[0].set_scheduling(false);
    let mut answers = Vec::new();
    for (queued, (name, in_body, in_header)) in [
        ("first", 0, None),
        ("late", 3, None),
        ("usual", 0, None),
        ("header", 9, Some("-2")),
        ("body", -1, Some("soon")),
    ]
    .into_iter()
    .enumerate()
    {
        let mut request =
            fleet.request(COMPLETIONS, &completion(json!({"prompt": name, "priority": in_body})));
        if let Some(priority) = in_header {
            request = request.header("X-Vllm-Priority", priority);
        }
        answers.push(tokio::spawn(Answer::to(request)));
        fleet.holds(1, queued as f64).await;
    }
    fleet.prefills[0].set_scheduling(true);
    futures_util::future::join_all(answers).await;
    let order: Vec<_> =
        fleet.prefills[0].legs().iter().map(|leg| leg.body["prompt"].clone()).collect();
    assert_eq!(order, ["first", "header", "body", "usual", "late"]);
}

#[tokio::test]
async fn a_tenant_past_its_limit_or_its_share_of_a_full_queue_gets_429() {
    let fleet = fleet_with(&["--max-decode-sequences=1", "--max-queued-requests=4"]).await;
    let send = |key| fleet.send_as(key, COMPLETIONS, &completion(json!({})));
    fleet.prefills[0].set_scheduling(false);
    let mut answers = Vec::new();
    for queued in 0..5 {
        answers.push(send("batch-key"));
        fleet.holds(1, queued.into()).await;
    }
    for _ in 0..2 {
        let refused = answers.pop().unwrap();
        answers.insert(0, send("chat-key"));
        let refused = refused.await.unwrap();
        assert!(refused.status == 429 && refused.message().contains("queue"), "{refused:?}");
    }
    let third = send("chat-key").await.unwrap();
    assert!(third.status == 429 && third.message().contains("Tenant chat"), "{third:?}");
    assert!(third.headers.contains_key("retry-after"));
    fleet.prefills[0].set_scheduling(true);
    for answer in answers {
        assert_eq!(answer.await.unwrap().status, 200);
    }
    fleet.assert_clean().await;
    assert_eq!(fleet.total("tenant_requests_in_flight").await, 0.0);
}

#[tokio::test]
async fn a_tenant_cannot_read_or_continue_anothers_stored_response() {
    let fleet = fleet_with(&[]).await;
    let body = json!({"input": fresh_prompt(), "max_output_tokens": 4});
    let id = fleet.send_as("chat-key", "/v1/responses", &body).await.unwrap().json()["id"].take();
    let next = merged(body, json!({"previous_response_id": id}));
    for (key, status) in [("batch-key", 404), ("chat-key", 200)] {
        let read = fleet.client.get(fleet.url(&format!("/v1/responses/{}", id.as_str().unwrap())));
        assert_eq!(Answer::to(read.bearer_auth(key)).await.status, status);
        assert_eq!(fleet.send_as(key, "/v1/responses", &next).await.unwrap().status, status);
    }
}

#[tokio::test]
async fn a_mistake_in_a_tenant_is_named_and_shows_no_key() {
    for (table, words) in [
        ("name = \"chat\"\nkey = \"sesame\"", "line 19: a second [[tenant]] named chat"),
        ("name = \"new\"", "line 19: a [[tenant]] needs either `key` or `key_file`"),
        ("name = \"new\"\nkey = \"chat-key\"", "tenant new has the same key"),
        ("name = \"new\"\nkey = 73737", "line 21, key `key`: expected a string"),
        ("name = \"a\\\"b\"\nkey = \"sesame\"", "line 20, key `name`"),
        ("name = \"new\"\nkey = \"sesame\"\nweight = 0", "line 22, key `weight`"),
        ("name = \"new\"\nkey_file = \"/no/such/file\"", "tenant new: key_file /no/such/file"),
    ] {
        let file = config(&format!("{TENANTS}[[tenant]]\n{table}\n"));
        let (loads, shown) = run(command(&["config", file.path().to_str().unwrap()])).await;
        assert!(!loads && shown.contains(words), "{words} is not in {shown}");
        assert!(!["sesame", "chat-key", "73737"].iter().any(|key| shown.contains(key)), "{shown}");
    }
}

#[tokio::test]
async fn slow_uploads_leave_half_of_the_buffers_to_others() {
    let fleet =
        Fleet::of(1, READ, &["--max-payload-size=1000", "--max-buffered-bytes=2000"], |_| ()).await;
    let mut uploads = Vec::new();
    for _ in 0..2 {
        let mut stream = TcpStream::connect(fleet.http).await.unwrap();
        let head = "POST /v1/completions HTTP/1.1\r\ncontent-length: 1000\r\n\r\n";
        stream.write_all(format!("{head}{}", " ".repeat(999)).as_bytes()).await.unwrap();
        uploads.push(Box::pin(async move {
            let mut status = [0; 12];
            stream.read_exact(&mut status).await.unwrap();
            status
        }));
    }
    let (status, _, _still_stalled) = futures_util::future::select_all(uploads).await;
    assert_eq!(&status, b"HTTP/1.1 429");
    fleet.assert_completes(json!({})).await;
}
