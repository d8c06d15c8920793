//! What each engine is sent.

use serde_json::json;

use crate::sim::{Fault, Spec};
use crate::support::*;

#[tokio::test]
async fn both_legs_carry_the_whole_contract() {
    for read in MODES {
        let fleet =
            Fleet::start(&[], [Spec { tp: 4, ..prefill(read) }, Spec { tp: 8, ..decode(read) }])
                .await;
        fleet
            .assert_completes(
                json!({"stop": ["x"], "min_tokens": 3, "stream": true, "stream_options": {}}),
            )
            .await;
        let (p, d) = (&fleet.prefills[0], &fleet.decodes[0]);
        let slots = [p, d].map(|engine| engine.ping()["zmq_address"].as_str().unwrap().to_owned());
        for (engine, peer) in [(p, d), (d, p)] {
            let leg = &engine.legs()[0];
            let (id, params) =
                (leg.body["request_id"].as_str().unwrap(), &leg.body["kv_transfer_params"]);
            assert_eq!(leg.headers["x-request-id"], id);
            let nonce = id
                .strip_prefix(&format!("___prefill_addr_{}___decode_addr_{}_", slots[0], slots[1]))
                .unwrap();
            assert_eq!(params["transfer_id"], format!("tx-{nonce}"));
            let (host, handshake, tp) =
                (peer.address.ip().to_string(), peer.handshake_port(), peer.spec().tp);
            let wanted = json!({"remote_host": host, "remote_hosts": [host], "remote_port": handshake, "remote_handshake_port": handshake,
                "tp_size": tp, "remote_tp_size": tp, "remote_dp_size": 1, "remote_dp_size_local": 1, "remote_dp_rank": 0});
            assert_eq!(merged(params.clone(), wanted), *params);
            assert!(
                params["remote_notify_port"].is_u64()
                    && params.get("remote_dp_rank_override").is_none()
            );
            assert!(!leg.headers.contains_key("x-data-parallel-rank"));
        }
        let (to_prefill, to_decode) = (&p.legs()[0].body, &d.legs()[0].body);
        assert_eq!([&to_prefill["max_tokens"], &to_prefill["min_tokens"]], [1, 1]);
        assert_eq!([&to_decode["max_tokens"], &to_decode["min_tokens"]], [4, 3]);
        assert_eq!(to_decode["kv_transfer_params"]["remote_block_ids"].is_array(), read);
        fleet.assert_clean().await;
    }
}

#[tokio::test]
async fn every_version_answers_as_a_plain_instance() {
    for (read, minor) in MODES
        .into_iter()
        .flat_map(|read| [18, 20, 22, 23, 24, 27, 28, 31, 35].map(|minor| (read, minor)))
    {
        let fleet = Fleet::of(1, read, &[], |spec| spec.minor = minor).await;
        for stream in [false, true] {
            fleet.assert_completes(json!({"stream": stream, "max_tokens": null})).await;
            fleet
                .assert_completes(
                    json!({"stream": stream, "prompt": "<eos>", "stop_token_ids": [2]}),
                )
                .await;
        }
        fleet.assert_idle().await;
    }
}

#[tokio::test]
async fn an_unknown_version_works_whatever_it_really_is() {
    for (read, minor) in
        MODES.into_iter().flat_map(|read| [19, 21, 25, 35].map(|minor| (read, minor)))
    {
        let unknown = |spec: &mut Spec| {
            (spec.minor, spec.reported_version) = (minor, Some("0.1.dev0".into()))
        };
        let fleet = Fleet::of(1, read, &[], unknown).await;
        fleet.assert_completes(json!({})).await;
        fleet.assert_completes(json!({"max_tokens": 1})).await;
        assert_eq!(fleet.complete(&completion(json!({"max_tokens": 1 << 21}))).await.status, 400);
        fleet.assert_idle().await;
    }
}

#[tokio::test]
async fn a_client_cannot_steer_and_all_else_arrives_byte_for_byte() {
    let fleet = Fleet::pair(READ).await;
    let kept =
        r#""prompt":"a","x_new" : {"zeta":1.0e0,"alpha":[12345678901234567890123,"\u00e9"]}"#;
    let body = format!(
        r#"{{"request_id":"EVIL","kv\u005ftransfer_params":{{"remote_host":"EVIL"}},{kept},"request_id":"EVIL","vllm_xargs":{{"kv_transfer_params":"EVIL","fine":1}}}}"#
    );
    let request =
        fleet.client.post(fleet.url("/v1/completions")).body(body).header("x-custom", "kept");
    let answer =
        Answer::to(request.header("x-request-id", "EVIL").header("x-data-parallel-rank", "7"))
            .await;
    assert_eq!(answer.text(), expected(&json!({"prompt": "a"})));
    assert_eq!(answer.headers["x-request-id"], "EVIL");
    assert!(!answer.body.contains("127."), "{answer:?}");
    for leg in fleet.engines().flat_map(|engine| engine.legs()) {
        let raw = String::from_utf8_lossy(&leg.raw);
        assert!(raw.contains(kept) && raw.contains(r#""vllm_xargs":{"fine":1}"#), "{raw}");
        assert!(
            !format!("{raw}{:?}", leg.headers).contains("EVIL")
                && !leg.headers.contains_key("x-data-parallel-rank")
        );
        assert_eq!(leg.headers["x-custom"], "kept");
    }
    let line = fleet.logged("EVIL").await;
    assert_eq!(answer.json()["id"], format!("cmpl-{}", line["request_id"].as_str().unwrap()));
}

#[tokio::test]
async fn write_sends_both_at_once_unless_told_otherwise() {
    for (order, decode_legs) in [("at_once", 1), ("in_sequence", 0)] {
        let fleet = Fleet::of(1, WRITE, &["--write-order", order], |_| ()).await;
        fleet.prefills[0].set_scheduling(false);
        let request = completion(json!({}));
        let answer = fleet.begin(&request);
        eventually("the legs arrive", async || {
            fleet.prefills[0].waiting() == 1 && fleet.decodes[0].waiting() >= decode_legs
        })
        .await;
        assert_eq!(fleet.decodes[0].waiting(), decode_legs);
        fleet.prefills[0].set_scheduling(true);
        assert_eq!(answer.await.unwrap().text(), expected(&request));
    }
}

#[tokio::test]
async fn read_never_sends_decode_an_empty_handoff() {
    let fleet = Fleet::of(1, READ, &["--max-attempts=1"], |_| ()).await;
    for fault in [Fault::NoHandoff, Fault::EmptyHandoff] {
        fleet.prefills[0].inject(fault);
        let answer = fleet.complete(&completion(json!({}))).await;
        assert!(
            answer.status == 502 && answer.message().contains("did not hand over"),
            "{answer:?}"
        );
    }
    assert!(fleet.decodes[0].legs().is_empty());
}

#[tokio::test]
async fn proxy_variables_are_ignored() {
    let trap = std::net::TcpListener::bind("127.0.0.1:0").unwrap();
    trap.set_nonblocking(true).unwrap();
    let mut command = Proxy::command(&[]);
    command.envs(
        ["HTTP_PROXY", "http_proxy", "ALL_PROXY"]
            .map(|name| (name, format!("http://{}", trap.local_addr().unwrap()))),
    );
    Fleet::behind(Proxy::spawn(command).await, [prefill(READ), decode(READ)])
        .await
        .assert_completes(json!({}))
        .await;
    assert!(trap.accept().is_err());
}

#[tokio::test]
async fn no_field_that_names_an_address_reaches_an_engine() {
    let fleet = Fleet::pair(READ).await;
    let steering = json!({"ec_transfer_params": {"peer_host": "smuggled"}, "kv_hints": "smuggled"});
    let nested = json!({"vllm_xargs": steering, "token_ids": [1], "sampling_params": {"extra_args": steering}});
    for (path, more) in [
        ("/v1/completions", json!({"prompt": "a", "vllm_xargs": steering})),
        ("/v1/completions", json!({"prompt": "a", "max_tokens": 1})),
        ("/inference/v1/generate", nested),
    ] {
        assert_eq!(fleet.post(path, &merged(steering.clone(), more)).await.status, 200);
    }
    let legs: Vec<_> = fleet.engines().flat_map(|engine| engine.legs()).collect();
    assert_eq!(legs.len(), 5);
    assert!(legs.iter().all(|leg| !leg.body.to_string().contains("smuggled")), "{legs:?}");
}

#[tokio::test]
async fn decode_is_given_the_ids_of_a_long_chat_only_where_that_is_safe() {
    let cases: [(bool, &[&str], u32, usize, bool); 6] = [
        (READ, &[], 35, 200, true),
        (WRITE, &["--write-order", "in_sequence"], 35, 200, true),
        (WRITE, &[], 35, 200, false),
        (READ, &[], 34, 200, false),
        (READ, &[], 35, 2, false),
        (READ, &["--max-payload-size", "10000"], 35, 200, false),
    ];
    for (read, args, minor, repeats, is_given) in cases {
        let fleet = Fleet::of(1, read, args, |spec| spec.minor = minor).await;
        let messages = json!([{"role": "user", "content": fresh_prompt().repeat(repeats)}]);
        let answer = fleet.post("/v1/chat/completions", &json!({"messages": messages})).await;
        assert_eq!(answer.text(), crate::sim::text::expected(&messages, 0, 16));
        assert!(answer.json()["prompt_token_ids"].is_null());
        let leg = &fleet.decodes[0].legs()[0].body;
        let ids = &leg["kv_transfer_params"]["prompt_token_ids"];
        assert_eq!(ids.is_array(), is_given, "{read} {args:?} {minor} {repeats}");
    }
}
