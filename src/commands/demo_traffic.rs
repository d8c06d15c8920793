//! The demo's own clients, which give `/ui`, `report` and `requests` something to show.

use std::time::{Duration, Instant};

use futures_util::future::join_all;
use http::Method;
use serde_json::json;

use super::remote::ProxyClient;

const USERS: [&str; 6] = ["north", "south", "east", "west", "centre", "abroad"];
const LONGEST_PAUSE_MS: u64 = 1500;

async fn converse(client: &ProxyClient, user: &str, is_over: &impl Fn() -> bool) {
    while !is_over() {
        let prompt =
            format!("{} {}", fastrand::u64(..), "Tell me more. ".repeat(fastrand::usize(5..60)));
        let body = json!({"model": "demo", "prompt": prompt, "max_tokens": fastrand::u64(8..64), "stream": true, "user": user});
        // The proxy itself shows what fails.
        if let Ok(reply) =
            client.send(client.request(Method::POST, "/v1/completions").json(&body)).await
        {
            let _ = reply.bytes().await;
        }
        tokio::time::sleep(Duration::from_millis(fastrand::u64(..LONGEST_PAUSE_MS))).await;
    }
}

pub async fn send_for(client: ProxyClient, time: Duration, is_stopping: impl Fn() -> bool) {
    let began = Instant::now();
    let is_over = || is_stopping() || began.elapsed() >= time;
    join_all(USERS.map(|user| converse(&client, user, &is_over))).await;
}
