//! A newcomer's mistakes. Each gets one line that names it and the cure, wherever they look.

use serde_json::{Value, json};

use crate::sim::{Engine, Spec};
use crate::support::*;

const NO_WAIT: &str = "--pair-wait-secs=0";

fn has_all(text: &str, words: &[&str]) -> bool {
    words.iter().all(|word| text.contains(word))
}

async fn problems(proxy: &Proxy) -> Vec<String> {
    let workers = Answer::to(proxy.client.get(proxy.url("/workers")).bearer_auth("front")).await;
    serde_json::from_value(workers.json()["problems"].take()).unwrap()
}

/// Waits until the fleet's only problem has these words, and `status` shows it.
async fn assert_only_problem(proxy: &Proxy, words: &[&str], is_ready: bool) {
    let is_alone = async || matches!(&problems(proxy).await[..], [only] if has_all(only, words));
    eventually(&format!("the only problem has {words:?}"), is_alone).await;
    let (succeeded, output) = proxy.cli(&["status", "--api-key=front"]).await;
    assert!(succeeded == is_ready && has_all(&output, words), "{output}");
}

/// Apart from the line that each failed request gets.
async fn assert_warned_once(proxy: &Proxy, words: &str) {
    let lines = || {
        Vec::from_iter(proxy.lines_with(words).into_iter().filter(|x| !x.contains("request_id")))
    };
    eventually(&format!("the log has {words}"), async || !lines().is_empty()).await;
    assert!(matches!(&lines()[..], [only] if only.contains("WARN")), "{:?}", lines());
}

async fn assert_client_is_told(proxy: &Proxy, model: &str, words: &[&str]) {
    let request = proxy.request("/v1/completions", &completion(json!({"model": model})));
    let answer = Answer::to(request.bearer_auth("front")).await;
    let message = answer.message();
    assert!(answer.status == 503 && has_all(&message, words), "{answer:?}");
    assert!(!message.contains("127."), "{message}");
}

fn with_key(key: &str, spec: Spec) -> Spec {
    Spec { api_key: Some(key.into()), ..spec }
}

#[tokio::test]
async fn a_key_that_the_engines_refuse_is_named_by_its_source() {
    let tenants = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&tenants, "[[tenant]]\nname = 'team'\nkey = 'front'").unwrap();
    let config = format!("--config={}", tenants.path().display());
    let case = async |flag: &str, variable: Option<&str>, source| {
        let mut command = Proxy::command(&[NO_WAIT, flag]);
        command.envs(variable.map(|key| ("OPENAI_API_KEY", key)));
        let mut fleet = Fleet::behind(Proxy::spawn(command).await, []).await;
        (0..3)
            .flat_map(|_| [prefill(READ), decode(READ)])
            .for_each(|x| fleet.add(with_key("k", x)));
        let cure = "--engine-api-key to the engines' --api-key";
        assert_only_problem(&fleet, &["and 3 more are unusable", source, cure], false).await;
        assert_client_is_told(&fleet, "demo", &[source, cure]).await;
        assert_warned_once(&fleet, cure).await;
    };
    tokio::join!(
        case("--engine-api-key=wrong", None, "--engine-api-key gets 401"),
        case("--api-key=front", None, "--api-key, which engines are sent too"),
        case(NO_WAIT, Some("wrong"), "OPENAI_API_KEY"),
        case(&config, None, "has no key for engines"),
    );
}

#[tokio::test]
async fn an_engine_with_another_key_gets_no_request_until_the_key_is_right() {
    let key = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&key, "old").unwrap();
    let flag = format!("--engine-api-key-file={}", key.path().display());
    let mut fleet = Fleet::start(&[&flag], [prefill(READ), with_key("old", decode(READ))]).await;
    fleet.add(with_key("new", decode(READ)));
    fleet.reaches(&fleet.decodes[1], "unusable").await;
    for _ in 0..8 {
        fleet.assert_completes(json!({})).await;
    }
    std::fs::write(&key, "new").unwrap();
    assert!(fleet.reload().await);
    fleet.reaches(&fleet.decodes[0], "unusable").await;
    fleet.logged(&format!("Registered Decode {}", fleet.decodes[1].address)).await;
    fleet.assert_completes(json!({})).await;
}

async fn check_settings(flags: &[&str], variables: &[(&str, &str)]) -> (bool, String) {
    let mut config = command(&[&["config"], flags].concat());
    config.envs(variables.iter().copied());
    let (succeeded, output) = run(config).await;
    assert!(!output.contains("hunter2"), "{output}");
    (succeeded, output)
}

#[tokio::test]
async fn a_misspelt_variable_is_refused_only_if_it_leaves_the_proxy_open() {
    for (name, meant, closing_flag) in [
        ("MORIIO_PROXY_APIKEY", "MORIIO_PROXY_API_KEY", "--api-key=k"),
        ("MORIIO_PROXY_API_KEYS", "MORIIO_PROXY_API_KEY", "--api-key=k"),
        ("MORIO_PROXY_API_KEY", "MORIIO_PROXY_API_KEY", "--api-key=k"),
        ("MORIIO_API_KEY", "MORIIO_PROXY_API_KEY", "--api-key=k"),
        ("moriio_proxy_api_key", "MORIIO_PROXY_API_KEY", "--api-key=k"),
        ("MORIIO_PROXY_API_KEYFILE", "MORIIO_PROXY_API_KEY_FILE", "--api-key=k"),
        ("MORIIO_PROXY_ALLOW_INSTANCES", "MORIIO_PROXY_ALLOW_INSTANCE", "--allow-instance=::1"),
    ] {
        let (started, output) = check_settings(&[], &[(name, "hunter2")]).await;
        assert!(
            !started && has_all(&output, &[name, &format!("rename it to {meant},")]),
            "{output}"
        );
        let (started, output) = check_settings(&[closing_flag], &[(name, "hunter2")]).await;
        assert!(started && output.contains(&format!("did you mean {meant}?")), "{output}");
    }
    for (name, words) in [
        ("MORIIO_PROXY_MAX_ATTEMPT", "did you mean MORIIO_PROXY_MAX_ATTEMPTS?"),
        ("MORIIO_PROXY_CONFIG_FILE", "did you mean MORIIO_PROXY_CONFIG?"),
        ("MORIIO_PROXY_TOKEN", "clients need no key"),
        ("MORIIO_PROXY_API_URL", "is no setting"),
        ("VLLM_API_KEY", "clients need no key; did you mean MORIIO_PROXY_API_KEY?"),
    ] {
        let (started, output) = check_settings(&[], &[(name, "hunter2")]).await;
        assert!(started && has_all(&output, &[name, words]), "{output}");
    }
}

#[tokio::test]
async fn the_variables_of_kubernetes_services_are_no_mistake() {
    let link = "tcp://127.0.0.1:10001";
    let variables = [
        ("MORIIO_PROXY_SERVICE_HOST", "127.0.0.1"),
        ("MORIIO_PROXY_SERVICE_PORT", "10001"),
        ("MORIIO_PROXY_SERVICE_PORT_HTTP", "10001"),
        ("MORIIO_PROXY_PORT", link),
        ("MORIIO_PROXY_PORT_10001_TCP", link),
        ("MORIIO_PROXY_PORT_10001_TCP_PORT", "10001"),
        ("MORIIO_PROXY_DISCOVERY_PORT", link),
        ("MORIIO_PROXY_DISCOVERY_PORT_36367_TCP_ADDR", "127.0.0.1"),
        ("MORIIO_PROXY_PROMETHEUS_PORT", link),
        ("MORIIO_PROXY_URL", "http://127.0.0.1:10001"),
    ];
    assert_eq!(check_settings(&[], &variables).await, check_settings(&[], &[]).await);
}

#[tokio::test]
async fn several_api_keys_lead_to_tenants() {
    let flags = ["--api-key", "hunter2", "--api-key=front"];
    let fleet = Fleet::of(1, READ, &flags, |_| ()).await;
    assert_only_problem(&fleet, &["--api-key is given more than once", "[[tenant]]"], true).await;
    assert_warned_once(&fleet, "only the last counts").await;
    assert_eq!(fleet.lines_with("hunter2"), [""; 0]);

    let (started, output) = run(Proxy::command(&["--api-key", "first", "hunter2"])).await;
    assert!(!started && output.contains("[[tenant]]") && !output.contains("hunter2"), "{output}");
    assert!(check_settings(&["--api-key", "hunter2", "config/default.toml"], &[]).await.0);
}

#[tokio::test]
async fn the_habits_of_vllms_command_line_are_told_ours() {
    for (args, cure) in [
        (&["serve", "--port=x"][..], "leave out `serve`"),
        (&["--allow-instance", "127.0.0.1", "127.0.0.2"], "with commas"),
    ] {
        let (started, output) = run(command(args)).await;
        assert!(!started && output.contains(cure), "{output}");
    }
}

#[tokio::test]
async fn an_adapter_or_an_alias_on_one_role_is_named() {
    let fleet = Fleet::of(2, READ, &[NO_WAIT], |_| ()).await;
    fleet.decodes.iter().for_each(|decode| decode.set_adapters(&["sql"]));
    let words = ["LoRA adapter", "on no prefill instance", "/v1/load_lora_adapter"];
    assert_client_is_told(&fleet, "sql", &words).await;
    assert_only_problem(&fleet, &[&words[..], &["`sql`"]].concat(), true).await;
    assert_warned_once(&fleet, "`sql`").await;

    let aliased = Spec { models: vec!["demo".into(), "alias".into()], ..prefill(READ) };
    let fleet = Fleet::start(&[NO_WAIT], [aliased, decode(READ)]).await;
    let words = ["on no decode instance", "--served-model-name"];
    assert_client_is_told(&fleet, "alias", &words).await;
    assert_only_problem(&fleet, &words, true).await;
}

#[tokio::test]
async fn different_model_names_are_shown_side_by_side() {
    let renamed = Spec { models: vec!["org/demo".into()], ..decode(READ) };
    let fleet = Fleet::start(&[NO_WAIT], [prefill(READ), renamed]).await;
    assert_only_problem(&fleet, &["(demo)", "(org/demo)", "--served-model-name"], false).await;
    assert_client_is_told(&fleet, "demo", &["--served-model-name"]).await;
}

#[tokio::test]
async fn write_decodes_in_a_read_fleet_are_one_line_about_read_mode() {
    let specs = (0..3).flat_map(|_| [prefill(READ), decode(READ)]);
    let fleet = Fleet::start(&[], specs.chain([decode(WRITE), decode(WRITE)])).await;
    let odd = [3, 4].map(|index| format!("{} (WRITE)", fleet.decodes[index].address));
    assert_only_problem(&fleet, &[&odd[0], &odd[1], "any prefill", "read_mode"], true).await;
    assert_warned_once(&fleet, "read_mode").await;
    for worker in fleet.workers().await["workers"].as_array().unwrap() {
        assert_eq!(worker["unpaired"], worker["mode"] == "WRITE");
    }
    assert_eq!(fleet.cli(&["status"]).await.1.matches("unpaired").count(), 2);
}

#[tokio::test]
async fn a_fleet_of_one_role_is_told_the_kv_role_that_it_lacks() {
    for (spec, kv_role) in [(prefill(READ), "kv_consumer"), (decode(READ), "kv_producer")] {
        let fleet = Fleet::start(&[NO_WAIT], [spec]).await;
        assert_only_problem(&fleet, &[kv_role], false).await;
        assert_client_is_told(&fleet, "demo", &[kv_role]).await;
    }
}

/// The ping of a decode on another host, which gives this `http_address`.
fn decode_ping(like: &Engine, http_address: std::net::SocketAddr) -> Value {
    let kv = format!("host:{},handshake:7301,notify:7401", own_loopback());
    merged(like.ping(), json!({"type": "D", "http_address": http_address, "zmq_address": kv}))
}

#[tokio::test]
async fn a_wrong_http_port_is_named() {
    let closed = std::net::TcpListener::bind((own_loopback(), 0)).unwrap().local_addr().unwrap();
    for (address, symptom) in [(Some(closed), "nothing listens"), (None, "the proxy's port")] {
        let fleet = Fleet::start(&[NO_WAIT], [prefill(READ)]).await;
        let ping = decode_ping(&fleet.prefills[0], address.unwrap_or(fleet.http));
        let _socket = fleet.send_ping(&ping);
        let words = [symptom, "set http_port", "--port"];
        assert_only_problem(&fleet, &words, false).await;
        assert_client_is_told(&fleet, "demo", &words).await;
    }
}

#[tokio::test]
async fn two_engines_with_one_http_port_get_no_request_and_do_not_flip() {
    let fleet = Fleet::of(1, READ, &[NO_WAIT], |_| ()).await;
    let ping = decode_ping(&fleet.prefills[0], fleet.prefills[0].address);
    let socket = fleet.send_ping(&ping);
    let words = ["two engines ping with the same http_port", "its own --port"];
    eventually("it is logged", async || {
        socket.send(rmp_serde::to_vec(&ping).unwrap(), 0).unwrap();
        !fleet.lines_with(words[1]).is_empty()
    })
    .await;
    assert_warned_once(&fleet, words[1]).await;
    assert_only_problem(&fleet, &words, false).await;
    assert_client_is_told(&fleet, "demo", &words).await;
    let shared = format!("{};", fleet.prefills[0].address);
    assert_eq!(fleet.lines_with(&shared).len(), 2, "each is heard from once");
    assert!(fleet.prefills[0].legs().is_empty());
}

#[tokio::test]
async fn engines_that_ping_the_http_port_are_told_of_proxy_ping_port() {
    let fleet = Fleet::start(&[NO_WAIT], []).await;
    let _engines = [prefill(READ), decode(READ)]
        .map(|spec| Engine::start(&fleet.fabric, spec, fleet.http).unwrap());
    let words = ["the HTTP port", "proxy_ping_port", "--service-discovery-port"];
    eventually("/ready tells", async || has_all(&fleet.get("/ready").await.body, &words)).await;
    assert_only_problem(&fleet, &words, false).await;
    assert_client_is_told(&fleet, "demo", &words).await;
    assert_warned_once(&fleet, words[0]).await;
}

#[tokio::test]
async fn engines_outside_the_allow_list_are_one_line() {
    let mut fleet = Fleet::start(&[NO_WAIT, "--allow-instance=127.0.0.1"], []).await;
    (0..3).flat_map(|_| [prefill(READ), decode(READ)]).for_each(|spec| fleet.add(spec));
    let cure = "add the engines' network to --allow-instance";
    eventually("/ready tells", async || fleet.get("/ready").await.body.contains(cure)).await;
    assert_only_problem(&fleet, &[cure], false).await;
    assert_client_is_told(&fleet, "demo", &[cure]).await;
    assert_warned_once(&fleet, cure).await;
}

#[tokio::test]
async fn a_wrong_base_url_is_told_the_route() {
    let proxy = Proxy::start(&[]).await;
    for (path, advice) in [
        ("/chat/completions", "mean /v1/chat/completions? An OpenAI"),
        ("/v1/v1/completions", "mean /v1/completions?"),
        ("/v1//models/", "mean /v1/models?"),
        ("/v1/chat/completions/chat/completions", "mean /v1/chat/completions?"),
        ("/v1/v1/messages", "mean /v1/messages? An Anthropic"),
        ("/v1/tokenize", "mean /tokenize?"),
        ("/", "/ui"),
        ("/v1/embeddings", "only routes that are safe"),
    ] {
        let answer = proxy.post(path, &json!({})).await;
        assert!(answer.status == 404 && answer.message().contains(advice), "{answer:?}");
    }
    assert!(proxy.client.get(format!("https://{}", proxy.http)).send().await.is_err());
    assert_warned_once(&proxy, "use http://").await;
}

#[tokio::test]
async fn a_port_in_use_names_its_flag() {
    let holder = std::net::TcpListener::bind("127.0.0.1:0").unwrap();
    let port = holder.local_addr().unwrap().port();
    for flag in ["--port", "--service-discovery-port", "--prometheus-port"] {
        let (started, output) = run(Proxy::command(&[&format!("{flag}={port}")])).await;
        assert!(!started && output.contains(&format!("choose another {flag}\n")), "{output}");
    }
}

#[tokio::test]
async fn a_subcommand_that_cannot_get_in_names_the_flag() {
    let proxy = Fleet::start(&["--api-key=front", "--admin-key=root"], [prefill(READ)]).await;
    let closed = std::net::TcpListener::bind((own_loopback(), 0)).unwrap().local_addr().unwrap();
    for (args, address, cure) in [
        (&["status"][..], proxy.http, "--api-key or MORIIO_PROXY_API_KEY"),
        (&["resume", "127.0.0.1:1", "--api-key=front"], proxy.http, "--admin-key"),
        (&["status"], proxy.prefills[0].address, "not an engine's"),
        (&["status"], closed, "start one there"),
        (&["status"], proxy.discovery, "not its discovery port"),
    ] {
        let (succeeded, output) =
            run(command(&[args, &["--url", &address.to_string()]].concat())).await;
        assert!(!succeeded && output.contains(cure), "{output}");
    }
}
