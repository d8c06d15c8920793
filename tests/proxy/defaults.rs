//! With no option set, no key, prompt or name gets to whom it should not.

use serde_json::{Value, json};
use tempfile::NamedTempFile;

use crate::sim::Spec;
use crate::support::*;

const TENANTS: &str = r#"
admin_key = "admin"
[[tenant]]
name = "search"
key = "key-a"
[[tenant]]
name = "ads"
key = "key-b"
"#;

fn file_of(text: &str) -> (NamedTempFile, String) {
    let file = NamedTempFile::new().unwrap();
    std::fs::write(&file, text).unwrap();
    let flag = format!("--config={}", file.path().display());
    (file, flag)
}

async fn with_shell_key(specs: [Spec; 2]) -> Fleet {
    let mut command = Proxy::checking(&[]);
    command.env("OPENAI_API_KEY", "shell");
    Fleet::behind(Proxy::spawn(command).await, specs).await
}

fn locked(spec: Spec) -> Spec {
    Spec { api_key: Some("shell".into()), ..spec }
}

#[tokio::test]
async fn a_key_goes_only_to_an_engine_that_asks_for_one() {
    let fleet = with_shell_key([locked(prefill(READ)), decode(READ)]).await;
    fleet.assert_completes(json!({})).await;
    assert_eq!(fleet.get("/v1/models").await.status, 200);
    assert!(fleet.prefills[0].keys_seen() > 0);
    assert_eq!(fleet.decodes[0].keys_seen(), 0);
}

#[tokio::test]
async fn the_shells_key_is_not_lent_to_a_caller_behind_a_balancer() {
    let fleet = with_shell_key([prefill(WRITE), decode(WRITE)].map(locked)).await;
    fleet.assert_completes(json!({})).await;
    for header in ["x-forwarded-for", "forwarded", "x-real-ip"] {
        let request =
            || fleet.request("/v1/completions", &completion(json!({}))).header(header, "192.0.2.1");
        assert_eq!(Answer::to(request()).await.status, 401);
        assert_eq!(Answer::to(request().bearer_auth("shell")).await.status, 200);
    }
}

#[tokio::test]
async fn a_router_line_listens_on_loopback_and_is_healthy_once_it_has_a_pair() {
    let line = ["--vllm-pd-disaggregation", "--vllm-discovery-address=127.0.0.1:36367"];
    let (_, shown) = run(command(&[&["config"], &line[..]].concat())).await;
    assert!(shown.contains("\nhost = \"127.0.0.1\""), "{shown}");

    let host = format!("--host={}", own_loopback());
    let proxy = Proxy::start(&["--kv-connector=moriio", &host, "--prometheus-port=0"]).await;
    assert!(
        proxy.logged("serving metrics").await["address"]
            .as_str()
            .unwrap()
            .starts_with("127.0.0.1:")
    );
    assert_eq!(
        (proxy.get("/health").await.status, proxy.get("/liveness").await.status),
        (503, 200)
    );
    assert!(proxy.cli(&["status", "--alive"]).await.0);
    let fleet = Fleet::behind(proxy, [prefill(READ), decode(READ)]).await;
    assert_eq!(fleet.get("/health").await.status, 200);
}

#[tokio::test]
async fn a_router_line_that_would_lose_its_validation_of_keys_does_not_start() {
    let folder = tempfile::tempdir().unwrap();
    let line = || command(&["config", "--vllm-pd-disaggregation"]);
    let [mut in_variable, mut in_file] = [line(), line()];
    in_variable.env("API_KEY_VALIDATION_URLS", "http://127.0.0.1:1");
    std::fs::write(folder.path().join(".env"), "API_KEY_VALIDATION_URLS=http://127.0.0.1:1\n")
        .unwrap();
    in_file.current_dir(&folder);
    for command in [in_variable, in_file] {
        let (has_started, shown) = run(command).await;
        assert!(!has_started && shown.contains("API_KEY_VALIDATION_URLS is refused"), "{shown}");
    }
}

#[tokio::test]
async fn neither_a_reload_nor_an_empty_file_takes_a_lock_off() {
    let (file, flag) = file_of("api_key = \"key\"\nadmin_key = \"admin\"");
    let proxy = Proxy::start(&[&flag]).await;
    for text in ["admin_key = \"admin\"", "api_key = \"key\"", " \n"] {
        std::fs::write(&file, text).unwrap();
        assert!(!proxy.reload().await);
        assert_eq!(proxy.get("/workers").await.status, 401);
    }
    proxy.logged("restart the proxy").await;
    let (has_started, shown) = run(Proxy::command(&[&flag])).await;
    assert!(!has_started && shown.contains("is empty"), "{shown}");
}

#[tokio::test]
async fn each_tenant_has_its_own_cache_on_both_legs() {
    let (_file, flag) = file_of(TENANTS);
    let fleet = Fleet::of(1, READ, &[&flag, "--append-on-decode=never"], |_| ()).await;
    let request = completion(json!({"prompt": fresh_prompt().repeat(100)}));
    let mut cached = Vec::new();
    for key in ["key-a", "key-b", "key-a"] {
        let answer = Answer::to(fleet.request("/v1/completions", &request).bearer_auth(key)).await;
        assert_eq!(answer.text(), expected(&request));
        cached.push(
            answer.json()["usage"]["prompt_tokens_details"]["cached_tokens"].as_u64() > Some(0),
        );
        let expects_hits = fleet.total("expected_prefix_hit_tokens").await > 0.0;
        assert_eq!(Some(&expects_hits), cached.last());
    }
    assert_eq!(cached, [false, false, true]);
    let salts = |legs: Vec<crate::sim::ReceivedRequest>| {
        legs.iter().map(|x| x.body["cache_salt"].clone()).collect::<Vec<_>>()
    };
    assert_eq!(salts(fleet.prefills[0].legs()), salts(fleet.decodes[0].legs()));
}

#[tokio::test]
async fn a_tenant_is_refused_a_route_on_which_the_engine_would_drop_its_salt() {
    let (_file, flag) = file_of(TENANTS);
    let request =
        json!({"model": "demo", "max_tokens": 4, "messages": [{"role": "user", "content": "Hi"}]});
    for (minor, status) in [(27, 400), (28, 200)] {
        let fleet = Fleet::of(1, READ, &[&flag], |spec| spec.minor = minor).await;
        let answer = Answer::to(fleet.request("/v1/messages", &request).bearer_auth("key-a")).await;
        assert_eq!(answer.status, status, "0.{minor}");
    }
}

#[tokio::test]
async fn a_tenant_sees_only_itself() {
    let (_file, flag) = file_of(TENANTS);
    let proxy = Proxy::start(&[&flag, "--prometheus-port=0"]).await;
    let names = async |url: String, key: &str| {
        let body = Answer::to(proxy.client.get(url).bearer_auth(key)).await.body;
        ["search", "ads"].map(|name| body.contains(&format!("\"{name}\"")))
    };
    for path in ["/workers", "/metrics"] {
        assert_eq!(names(proxy.url(path), "none").await, [false, false]);
        assert_eq!(names(proxy.url(path), "key-a").await, [true, false]);
        assert_eq!(names(proxy.url(path), "admin").await, [true, true]);
    }
    let second_port: Value = proxy.logged("serving metrics").await;
    let url = format!("http://{}/metrics", second_port["address"].as_str().unwrap());
    assert_eq!(names(url, "none").await, [true, true]);
}

#[tokio::test]
async fn a_web_page_may_post_only_from_a_listed_origin() {
    for (flag, statuses) in [
        ("--threads=1", [403, 403]),
        ("--cors-origin=https://a.example", [200, 403]),
        ("--cors-origin=*", [200, 200]),
    ] {
        let fleet = Fleet::of(1, READ, &[flag], |_| ()).await;
        for (origin, status) in ["https://a.example", "null"].into_iter().zip(statuses) {
            let post = fleet.request("/v1/completions", &completion(json!({})));
            let answer =
                Answer::to(post.header("origin", origin).header("content-type", "text/plain"))
                    .await;
            assert_eq!(answer.status, status, "{flag} {origin}");
        }
    }
}

#[tokio::test]
async fn only_a_peer_is_heard() {
    let [own, peer, stranger] = [(); 3].map(|()| own_loopback().to_string());
    let start = async |host: &str, peer: &str| {
        Proxy::start(&[
            "--host",
            host,
            "--service-discovery-port=36367",
            &format!("--peer={peer}:36367"),
        ])
        .await
    };
    let fleet =
        Fleet::behind(start(&own, &peer).await, [prefill(READ), decode(READ), decode(READ)]).await;
    for (host, engine, is_heard) in
        [(&stranger, &fleet.decodes[0], false), (&peer, &fleet.decodes[1], true)]
    {
        let sender = start(host, &own).await;
        let _ping = sender.send_ping(&engine.ping());
        sender.sees(engine, "serving").await;
        let drain = format!("/workers/{}/drain?force=true", engine.address);
        assert_eq!(sender.post(&drain, &json!({})).await.status, 200);
        if is_heard {
            fleet.reaches(engine, "draining").await;
        } else {
            fleet.logged(&format!("dropped hints from {stranger}")).await;
        }
    }
    fleet.reaches(&fleet.decodes[0], "serving").await;
}
