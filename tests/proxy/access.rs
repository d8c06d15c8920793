//! Keys, TLS, CORS and the allow list.

mod tls_failures;

use serde_json::json;

use crate::sim::Spec;
use crate::support::*;

#[tokio::test]
async fn the_right_key_reaches_the_engines() {
    for (args, variable, client_key, engine_key) in [
        (&[][..], None, "client", "client"),
        (&[], Some("toy"), "client", "toy"),
        (&["--api-key=front"], Some("toy"), "front", "front"),
        (&["--api-key=front", "--engine-api-key=back"], None, "front", "back"),
    ] {
        let mut command = Proxy::command(args);
        command.envs(variable.map(|key| ("OPENAI_API_KEY", key)));
        let specs = [prefill(READ), decode(READ)]
            .map(|spec| Spec { api_key: Some(engine_key.into()), ..spec });
        let fleet = Fleet::behind(Proxy::spawn(command).await, specs).await;
        let request = completion(json!({}));
        assert_eq!(
            Answer::to(fleet.request("/v1/completions", &request).bearer_auth(client_key))
                .await
                .text(),
            expected(&request)
        );
        let models =
            Answer::to(fleet.client.get(fleet.url("/v1/models")).bearer_auth(client_key)).await;
        assert_eq!(models.json()["data"][0]["id"], "demo");
    }
}

#[tokio::test]
async fn the_api_key_guards_all_but_the_probes() {
    let file = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&file, "secret\r\n").unwrap();
    let fleet =
        Fleet::of(1, READ, &["--api-key-file", file.path().to_str().unwrap()], |_| ()).await;
    for path in ["/health", "/ready", "/metrics", "/ui"] {
        assert_eq!(fleet.get(path).await.status, 200, "{path}");
    }
    for path in ["/workers", "/v1/models", "/version", "/v1/completions", "/unknown"] {
        assert_eq!(
            Answer::to(fleet.client.get(fleet.url(path)).bearer_auth("secre")).await.status,
            401,
            "{path}"
        );
    }
    assert_eq!(
        Answer::to(fleet.client.get(fleet.url("/workers")).header("x-api-key", "secret"))
            .await
            .status,
        200
    );
}

#[tokio::test]
async fn changing_things_needs_the_admin_key_or_a_local_program() {
    let open = Fleet::of(1, READ, &["--cors-origin=*"], |_| ()).await;
    let locked = Fleet::of(1, READ, &["--admin-key=admin"], |_| ()).await;
    let requests = |fleet: &Fleet| {
        let (p, d) = (fleet.prefills[0].address, fleet.decodes[0].address);
        let pinned = fleet
            .request("/v1/completions", &completion(json!({})))
            .header("x-moriio-proxy-pin", format!("{p}/0 {d}/0"));
        [
            fleet.client.post(fleet.url(&format!("/workers/{p}/resume"))),
            fleet.client.post(fleet.url("/reset_prefix_cache")),
            pinned,
        ]
    };
    for (fleet, (header, value), status) in [
        (&open, ("accept", "*/*"), 200),
        (&open, ("origin", "http://127.0.0.1:1"), 403),
        (&open, ("x-forwarded-for", "127.0.0.9"), 403),
        (&locked, ("accept", "*/*"), 401),
        (&locked, ("authorization", "Bearer admin"), 200),
    ] {
        for request in requests(fleet) {
            assert_eq!(Answer::to(request.header(header, value)).await.status, status, "{header}");
        }
    }
    assert!(
        locked
            .engines()
            .flat_map(|engine| engine.legs())
            .all(|leg| !leg.headers.contains_key("authorization"))
    );
}

#[tokio::test]
async fn only_listed_origins_pass_a_preflight() {
    let proxy = Proxy::start(&["--cors-origin=http://127.0.0.1:1/", "--api-key=k"]).await;
    for (origin, allowed) in [("http://127.0.0.1:1", true), ("http://127.0.0.1:2", false)] {
        let preflight = proxy.client.request(http::Method::OPTIONS, proxy.url("/v1/completions"));
        let answer = Answer::to(
            preflight.header("origin", origin).header("access-control-request-method", "POST"),
        )
        .await;
        assert_eq!(
            (answer.status, answer.headers.contains_key("access-control-allow-origin")),
            (200, allowed)
        );
    }
}

#[tokio::test]
async fn the_allow_list_covers_the_sender_and_every_address() {
    let inside = |prefill| Spec::new(prefill, READ);
    let fleet =
        Fleet::start(&["--allow-instance=127.0.0.1,::1"], [inside(true), inside(false)]).await;
    let trap = std::net::TcpListener::bind("127.0.0.2:0").unwrap();
    trap.set_nonblocking(true).unwrap();
    for (field, value) in [
        ("http_address", json!(trap.local_addr().unwrap())),
        ("zmq_address", json!("host:127.0.0.2,handshake:1,notify:2")),
        ("node_hosts", json!(["127.0.0.1", "127.0.0.2"])),
    ] {
        let _socket = fleet.send_ping(&merged(fleet.prefills[0].ping(), json!({field: value})));
        fleet.logged(&format!("{field} names 127.0.0.2")).await;
    }
    fleet.assert_completes(json!({})).await;
    assert!(trap.accept().is_err());
}

#[tokio::test]
async fn a_refused_sender_registers_once_the_list_is_corrected() {
    let host = own_loopback().to_string();
    let start = async |allowed| {
        Proxy::start(&[
            "--host",
            &host,
            "--service-discovery-port=26369",
            "--allow-instance",
            allowed,
        ])
        .await
    };
    let mut fleet = Fleet::behind(start("127.0.0.2").await, []).await;
    fleet.add(prefill(READ));
    fleet.logged("its sender 127.0.0.1 is outside").await;
    drop(fleet.proxy);
    start("127.0.0.0/8").await.sees(&fleet.prefills[0], "serving").await;
}

#[tokio::test]
async fn a_handoff_cannot_send_decode_outside_the_allow_list() {
    let pods = Spec {
        dp: 2,
        hosts: vec!["127.0.0.1".parse().unwrap(), own_loopback()],
        ..Spec::new(true, READ)
    };
    let fleet = Fleet::start(
        &["--allow-instance=127.0.0.1", "--max-attempts=1"],
        [pods, Spec::new(false, READ)],
    )
    .await;
    fleet.assert_completes(json!({})).await;
    assert!(fleet.complete(&completion(json!({}))).await.message().contains("--allow-instance"));
}

#[tokio::test]
async fn an_empty_key_variable_is_an_error() {
    let mut config = command(&["config"]);
    config.env("MORIIO_PROXY_API_KEY", "");
    assert!(run(config).await.1.contains("MORIIO_PROXY_API_KEY is empty"));
}

#[tokio::test]
async fn tls_serves_clients_and_the_subcommands() {
    let (folder, identity) = (
        tempfile::tempdir().unwrap(),
        rcgen::generate_simple_self_signed(["127.0.0.1".into()]).unwrap(),
    );
    let [cert, key] =
        ["cert.pem", "key.pem"].map(|name| folder.path().join(name).display().to_string());
    std::fs::write(&cert, identity.cert.pem()).unwrap();
    std::fs::write(&key, identity.signing_key.serialize_pem()).unwrap();
    let mut fleet = Fleet::start(&["--tls-cert", &cert, "--tls-key", &key], []).await;
    fleet.add(prefill(READ));
    fleet.add(decode(READ));
    fleet.logged("Add Prefill").await;
    fleet.logged("Add Decode").await;
    assert!(fleet.client.get(fleet.url("/health")).send().await.is_err());
    let (succeeded, output) =
        run(command(&["verify", "--url", &format!("https://{}", fleet.http), "--ca-cert", &cert]))
            .await;
    assert!(succeeded, "{output}");
}
