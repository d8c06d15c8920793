//! A request's priority as vLLM reads it, and held to its tenant's.

use bytes::Bytes;
use http::{HeaderMap, HeaderValue};

use crate::json::{self, Object};
use crate::openai::{PRIORITY_HEADER, Request, Route};

/// Makes `headers` say a priority no better than `best`. Gives the body that says so too, if it must
/// change: engines before the header read only that.
pub fn hold_to(
    best: i32,
    request: &Request,
    headers: &mut HeaderMap,
    body: &Bytes,
) -> Option<Bytes> {
    let priority = request.priority(headers).map_or(best, |claimed| claimed.max(best));
    headers.insert(PRIORITY_HEADER, HeaderValue::from(priority));
    // Anthropic's API has no such field.
    let must_change = !request.body_has_priority(priority) && request.route != Route::Messages;
    let object = must_change.then(|| Object::parse(body.clone()))?.ok()?;
    Some(object.edited(&[("priority", Some(json::number(priority)))]))
}
