//! Gives a tenant caches of its own in the engines, by renaming what its requests call them.
//!
//! vLLM keeps prefixes apart by `cache_salt`. It keeps media under the name that a client gives
//! them, whatever the salt.

use aws_lc_rs::digest::{Context, SHA256};
use bytes::Bytes;

use super::prompt::each_item;
use super::prompt::media::each_hash;
use crate::error::ApiError;
use crate::json::{Edit, Node, Object};

/// The fields whose items hold parts. Anthropic's parts have no name, and may have anything else.
const LISTS_OF_MESSAGES: [&str; 3] = ["messages", "input", "previous_input_messages"];

/// A JSON string. The hash is one that no tenant can steer to another's.
fn own_name(tenant: &str, given: &[u8]) -> Vec<u8> {
    let mut hash = Context::new(&SHA256);
    [tenant.as_bytes(), b"\0", given].into_iter().for_each(|part| hash.update(part));
    let hex: String = hash.finish().as_ref()[..16].iter().map(|x| format!("{x:02x}")).collect();
    format!("\"{hex}\"").into()
}

fn uuid_of(part: Node, found: &mut dyn FnMut(&[u8])) {
    let uuids = part.children().filter(|member| member.key() == b"uuid" && member.raw() != b"null");
    uuids.for_each(|uuid| found(uuid.raw()));
}

fn uuids_below(holder: Node, found: &mut dyn FnMut(&[u8])) {
    let lists = holder.children().filter(|member| matches!(member.key(), b"content" | b"output"));
    for part in lists.flat_map(Node::children) {
        uuid_of(part, found);
        uuids_below(part, found);
    }
}

/// `find` shows each name within the field, and gives the tail that it could not read.
fn rename(
    body: &Object,
    key: &'static str,
    tenant: &str,
    find: impl for<'a> Fn(&'a [u8], &mut dyn FnMut(&[u8])) -> &'a [u8],
) -> Result<Option<Edit>, ApiError> {
    let Some(field) = body.get(key) else { return Ok(None) };
    let mut names = Vec::new();
    let mut note = |name: &[u8]| {
        let start = name.as_ptr().addr() - field.as_ptr().addr();
        names.push(start..start + name.len());
    };
    if !find(field, &mut note).is_empty() {
        let message = format!("`{key}` has too many parts for a tenant's media to be kept apart.");
        return Err(ApiError::bad_request(message).about(key));
    }
    if names.is_empty() {
        return Ok(None);
    }
    names.sort_by_key(|name| name.start);
    let mut renamed = Vec::with_capacity(field.len());
    let mut copied = 0;
    for name in names {
        renamed.extend_from_slice(&field[copied..name.start]);
        copied = name.end;
        renamed.extend(own_name(tenant, &field[name]));
    }
    renamed.extend_from_slice(&field[copied..]);
    Ok(Some((key, Some(renamed.into()))))
}

/// `body` as the engines are to see it, for a POST to `path`.
pub fn isolate(path: &str, body: &Object, tenant: &str) -> Result<Bytes, ApiError> {
    let mut edits = Vec::new();
    // The other routes cache no KV, and those that render a request give its salt back.
    if super::Route::ALL.iter().any(|route| route.path() == path) {
        let salt = own_name(tenant, body.get("cache_salt").unwrap_or_default());
        edits.push(("cache_salt", Some(salt.into())));
    }
    for key in LISTS_OF_MESSAGES.into_iter().filter(|_| !path.starts_with("/v1/messages")) {
        edits.extend(rename(body, key, tenant, |list, found| {
            each_item(list, |x| uuids_below(x, found))
        })?);
    }
    edits.extend(rename(body, "content_parts", tenant, |list, found| {
        each_item(list, |x| uuid_of(x, found))
    })?);
    edits.extend(rename(body, "features", tenant, each_hash)?);
    Ok(body.edited(&edits))
}

#[cfg(test)]
mod tests {
    use serde_json::Value;

    use super::*;

    fn isolated(path: &str, body: &str, tenant: &str) -> Value {
        let body = Object::parse(body.to_owned().into()).unwrap();
        serde_json::from_slice(&isolate(path, &body, tenant).unwrap()).unwrap()
    }

    #[test]
    fn each_name_of_a_cache_is_the_tenants_own_and_still_tells_its_uses_apart() {
        for (path, body, place) in [
            ("/v1/completions", r#"{"cache_salt":"NAME"}"#, "/cache_salt"),
            ("/v1/messages", r#"{"cache_salt":"x","cache\u005fsalt":"NAME"}"#, "/cache_salt"),
            (
                "/v1/chat/completions",
                r#"{"messages":[{"content":[{"uuid":"NAME"}]}]}"#,
                "/messages/0/content/0/uuid",
            ),
            (
                "/tokenize",
                r#"{"messages":[{"content":[{"uuid":1,"\u0075uid":["NAME"]}]}]}"#,
                "/messages/0/content/0/uuid",
            ),
            (
                "/v1/responses",
                r#"{"input":[{"output":[{}, {"uuid":"NAME"}]}]}"#,
                "/input/0/output/1/uuid",
            ),
            (
                "/inference/v1/generate",
                r#"{"content_parts":[{"uuid":"NAME"}]}"#,
                "/content_parts/0/uuid",
            ),
            (
                "/inference/v1/generate",
                r#"{"features":{"mm_hashes":{"image":["NAME"]}}}"#,
                "/features/mm_hashes/image/0",
            ),
        ] {
            let name = |given, tenant| {
                let body = isolated(path, &body.replace("NAME", given), tenant);
                body.pointer(place).unwrap().as_str().unwrap().to_owned()
            };
            assert_eq!(name("x", "a"), name("x", "a"));
            assert_ne!(name("x", "a"), name("y", "a"), "{body}");
            assert_ne!(name("x", "a"), name("x", "b"), "{body}");
            assert_ne!(name("x", "a"), name(&name("x", "a"), "b"), "{body}");
        }
    }

    #[test]
    fn a_prompt_is_left_as_it_is() {
        let body = r#"{"messages":[{"uuid":"m","content":[{"text":"\"uuid\":1","uuid":null}],"tool_calls":[{"function":{"arguments":{"uuid":"a"}}}]}]}"#;
        let isolated = isolated("/v1/chat/completions", body, "a");
        assert_eq!(isolated["messages"], serde_json::from_str::<Value>(body).unwrap()["messages"]);
        assert!(isolated["cache_salt"].is_string());
    }
}
