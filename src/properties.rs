//! What must hold for any input to the parsers. proptest and the targets in `fuzz/` both check it.

mod hints;

use bytes::Bytes;
use serde_json::Value;

use crate::json::{Object, literal};
use crate::moriio::{Host, HttpAddress, KvAddress, Nonce, RequestId, parse_ping};
use crate::openai::sse::{self, Framer};
use crate::openai::{Leg, Limits, Request, Route, hash_prompt, leg_body};
use crate::sim;

/// The simulator's own parser must find in an id the address that was put there.
fn survives_an_id(address: &KvAddress) {
    let id = RequestId::new(address, address, Nonce::fresh());
    assert_eq!(serde_json::from_slice::<String>(&id.json()).ok(), Some(id.to_string()));
    for prefill in [true, false] {
        let peer = sim::find_peer(
            &sim::Spec::new(prefill, true),
            &format!("cmpl-{id}-0-1a2b3c4d"),
            &Value::Null,
        );
        let peer = peer.map(|peer| (peer.host, peer.handshake, peer.notify));
        assert_eq!(
            peer,
            Ok((address.host.to_string(), address.handshake.get(), address.notify.get()))
        );
    }
}

pub fn ping(payload: &[u8]) {
    match parse_ping(payload) {
        Ok(Some(ping)) => survives_an_id(&ping.kv),
        Ok(None) => {}
        Err(error) => assert!(!error.to_string().contains('\n')),
    }
}

/// Takes the input for a body, and then for places in a sound one and the bytes to put there.
pub fn hints(input: &[u8]) {
    hints::survives(input);
    let mut body = hints::sound_body();
    let length = body.len();
    for [high, low, byte] in input.as_chunks().0 {
        body[usize::from(u16::from_be_bytes([*high, *low])) % length] = *byte;
    }
    hints::survives(&body);
}

pub fn address(text: &str) {
    if let Ok(host) = text.parse::<Host>() {
        let port = std::num::NonZeroU16::MAX;
        survives_an_id(&KvAddress { host, handshake: port, notify: port });
    }
    if let Ok(address) = text.parse::<KvAddress>() {
        survives_an_id(&address);
    }
    if let Ok(address) = text.parse::<HttpAddress>() {
        assert_eq!(address.to_string().parse(), Ok(address));
    }
}

/// `serde_json` is the oracle, for what is valid and for what a leg must equal.
pub fn splice(body: &[u8]) {
    let bytes = Bytes::copy_from_slice(body);
    let Ok(Value::Object(mut expected)) = serde_json::from_slice(body) else {
        let only_python_takes = [&b"NaN"[..], b"Infinity", b"\xef\xbb\xbf"];
        let python_only =
            only_python_takes.iter().any(|word| memchr::memmem::find(body, word).is_some());
        // Skipping a value, serde_json too allows lone surrogates, huge numbers and any depth.
        let valid = serde_json::from_slice::<serde::de::IgnoredAny>(body).is_ok();
        assert!(Object::parse(bytes).is_err() || valid || python_only);
        return;
    };
    assert!(Object::parse(bytes.clone()).is_ok());
    let limits = Limits { max_depth: 128, max_sequences: 8, split_remote_media: false };
    for request in
        Route::ALL.into_iter().filter_map(|route| Request::parse(route, bytes.clone(), limits).ok())
    {
        for part in request.each_sequence() {
            assert!(hash_prompt(&request, &part).uncached(1) >= 1);
            let leg =
                leg_body(&request, &part, literal("1"), Leg::Prefill(literal("2"))).into_bytes();
            assert!(serde_json::from_slice::<Value>(&leg).is_ok_and(|leg| leg["stream"] == false));
        }
        if request.route == Route::Chat && request.sequences() == 1 {
            expected
                .extend([("request_id".into(), 1.into()), ("kv_transfer_params".into(), 2.into())]);
            expected
                .get_mut("vllm_xargs")
                .and_then(Value::as_object_mut)
                .map(|x| x.remove("kv_transfer_params"));
            let leg =
                leg_body(&request, &Default::default(), literal("1"), Leg::Decode(literal("2")))
                    .into_bytes();
            assert_eq!(serde_json::from_slice(&leg).ok().as_ref(), Some(&expected));
        }
    }
}

/// Wherever a stream is cut into chunks, the same events come out and no byte is lost.
pub fn framing(stream: &[u8], chunk_size: usize) {
    let frame = |size: usize| {
        let mut framer = Framer::default();
        let runs: Vec<Bytes> =
            stream.chunks(size.max(1)).map(|x| framer.push(Bytes::copy_from_slice(x))).collect();
        assert_eq!([&runs.concat(), framer.unfinished()].concat(), stream);
        let events = runs.iter().flat_map(|run| sse::events(run));
        events.filter_map(|event| Some((event.kind(), event.data()?.to_vec()))).collect::<Vec<_>>()
    };
    assert_eq!(frame(chunk_size), frame(stream.len()));
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    fn json() -> impl Strategy<Value = String> {
        let scalar = r#"null|true|-?(0|[1-9][0-9]{0,11})(\.[0-9]{1,3})?([eE]-?[0-9])?|"([a-z é]|\\[n"\\]|\\u00[0-7]f){0,9}""#;
        scalar.prop_recursive(4, 40, 5, |inner| {
            let list = prop::collection::vec(inner.clone(), 0..5)
                .prop_map(|items| format!("[{}]", items.join(" ,")));
            prop_oneof![list, object(inner)]
        })
    }

    fn object(value: impl Strategy<Value = String>) -> impl Strategy<Value = String> {
        let key = r#"[ \n]?"(request(_|\\u005f)id|(k|\\u006b)v_transfer_params|vllm_xargs|sampling_params|prompt|messages|n|seed|stop|max_tokens|[a-c])" ?"#;
        let members = prop::collection::vec(
            (key, value).prop_map(|(key, value)| format!("{key}:{value}")),
            0..7,
        );
        members.prop_map(|members| format!("{{{}}}", members.join(",")))
    }

    const HOST: &str = r"([a-f0-9.:_\[\],-]|___|_addr_|___decode_addr_|[0-9a-f]{16}){0,8}";

    #[test]
    fn undamaged_hints_are_taken() {
        assert!(super::hints::survives(&super::hints::sound_body()));
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..ProptestConfig::with_cases(1000) })]

        #[test]
        fn legs_equal_the_oracle(body in object(json())) {
            super::splice(body.as_bytes());
        }

        #[test]
        fn damaged_bodies_are_judged_as_the_oracle_judges(body in object(json()), at: prop::sample::Index, byte: u8) {
            let mut body = body.into_bytes();
            *at.get_mut(&mut body) = byte;
            super::splice(&body);
        }

        #[test]
        fn long_values_are_judged_as_the_oracle_judges(
            value in r#"\[((0|[1-9][0-9]{0,5}), ?){20,50}7\]|"([a-z ]{0,9}|\\[\\"n]|\\u005c){20,50}""#,
            at: prop::sample::Index,
            byte in prop::sample::select(&b"0,. \"\\\nu"[..]),
        ) {
            let mut body = format!(r#"{{"a":{value}}}"#).into_bytes();
            super::splice(&body);
            *at.get_mut(&mut body) = byte;
            super::splice(&body);
        }

        #[test]
        fn accepted_addresses_survive_an_id(host in HOST, port in 0..70_000) {
            super::address(&host);
            super::address(&format!("{host}:{port}"));
            super::address(&format!("host:{host},handshake:{port},notify:1"));
        }

        #[test]
        fn damaged_pings_are_refused_or_safe(damage in prop::collection::vec(any::<(prop::sample::Index, u8)>(), 0..3)) {
            let mut ping = include_bytes!("../tests/fixtures/read_ping_prefill.msgpack").to_vec();
            damage.into_iter().for_each(|(at, byte)| *at.get_mut(&mut ping) = byte);
            super::ping(&ping);
        }

        #[test]
        fn damaged_hints_are_refused_or_safe(damage in prop::collection::vec(any::<u8>(), 3..12)) {
            super::hints(&damage);
        }

        #[test]
        fn framing_ignores_chunk_boundaries(stream in r"(data: [a-z]{0,4}|data: \[DONE\]|event: error|\n|\n\n|\r\n){0,24}", size in 1..24usize) {
            super::framing(stream.as_bytes(), size);
        }
    }
}
