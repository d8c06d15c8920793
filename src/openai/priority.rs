//! vLLM's `priority`, in which the lowest goes first.

use http::{HeaderMap, HeaderName};

use super::Request;
use crate::json::lax;

pub const PRIORITY_HEADER: HeaderName = HeaderName::from_static("x-vllm-priority");

impl Request {
    /// False for a value that the proxy cannot read, as an engine may still make a number of it.
    pub fn body_has_priority(&self, priority: i32) -> bool {
        self.body.get("priority").map_or(Some(0), lax::integer) == Some(priority.into())
    }

    /// As in vLLM, the header beats the body, unless it is no integer. The engine rejects one that
    /// is out of range.
    pub fn priority(&self, headers: &HeaderMap) -> Option<i32> {
        let in_header = || headers.get(PRIORITY_HEADER)?.to_str().ok()?.trim().parse::<i128>().ok();
        let priority = in_header().or_else(|| self.body.get("priority").and_then(lax::integer))?;
        Some(priority.clamp(i32::MIN.into(), i32::MAX.into()) as i32)
    }
}
