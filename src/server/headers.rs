//! Which of a client's headers reach an engine.

use http::HeaderMap;
use http::header::{AUTHORIZATION, CONNECTION, HeaderName};
use http::request::Parts;
use xxhash_rust::xxh3::xxh3_64;

use super::{PIN_HEADER, auth};
use crate::config::Config;
use crate::fleet::KeySource;

/// In vllm-router's order of preference.
const SESSION_HEADERS: [&str; 6] =
    ["x-session-id", "x-user-id", "x-tenant-id", "x-correlation-id", "x-request-id", "x-trace-id"];

/// Those that name one conversation: the usual one, Claude Code's and Codex's.
const CONVERSATION_HEADERS: [HeaderName; 3] = [
    HeaderName::from_static("x-session-id"),
    HeaderName::from_static("x-claude-code-session-id"),
    HeaderName::from_static("session-id"),
];

fn is_withheld(name: &str) -> bool {
    matches!(
        name,
        // These would steer an engine.
        "x-request-id" | "x-data-parallel-rank" | PIN_HEADER
        // These describe the client's connection or body, not the leg's.
        | "host" | "connection" | "keep-alive" | "upgrade" | "te" | "trailer" | "transfer-encoding" | "expect"
        | "content-length" | "content-type" | "content-encoding" | "accept-encoding" | "http2-settings"
        | "proxy-authorization" | "proxy-connection" | "cookie" | "origin"
    )
}

pub fn for_engines(config: &Config, request: &Parts, is_tenant: bool) -> HeaderMap {
    let client = &request.headers;
    let is_known = is_tenant || auth::presents(client, &config.admin_key);
    // Nobody chose to lend the shell's key to the network, and it may be what locks the engines.
    let is_the_shells = config.engine_key_source == Some(KeySource::OpenAiVariable);
    let may_borrow = !is_the_shells || is_known || auth::is_local(request);
    let key = config.engine_authorization.as_ref().filter(|_| may_borrow);
    let keeps_credentials = key.is_none() && !is_known;
    let per_hop = client.get(CONNECTION).and_then(|value| value.to_str().ok()).unwrap_or_default();
    let mut headers = HeaderMap::new();
    for (name, value) in client {
        let withheld = is_withheld(name.as_str())
            // Some servers read an underscore as a hyphen.
            || (name.as_str().contains('_') && is_withheld(&name.as_str().replace('_', "-")))
            || per_hop.split(',').any(|listed| listed.trim().eq_ignore_ascii_case(name.as_str()))
            || (!keeps_credentials && (name == AUTHORIZATION || name == "x-api-key"));
        if !withheld {
            headers.append(name, value.clone());
        }
    }
    headers.extend(key.map(|key| (AUTHORIZATION, key.clone())));
    headers
}

pub fn session(client: &HeaderMap) -> Option<u64> {
    SESSION_HEADERS.iter().find_map(|name| client.get(*name)).map(|value| xxh3_64(value.as_bytes()))
}

pub fn conversation(client: &HeaderMap) -> Option<u64> {
    let value = CONVERSATION_HEADERS.iter().find_map(|name| client.get(name))?;
    Some(xxh3_64(value.as_bytes()))
}
