//! Reads back a request id that another replica made.

use super::{Nonce, RequestId};

impl RequestId {
    /// `None` unless `new` could have made it. So it is as safe in a URL or in JSON as any other.
    pub fn parse(text: &str) -> Option<Self> {
        let (prefill, rest) = text.strip_prefix(Self::MARKER)?.split_once("___decode_addr_")?;
        let (decode, digits) = rest.rsplit_once('_')?;
        let nonce = Nonce(digits.as_bytes().try_into().ok()?);
        let is_hex = nonce.0.iter().all(|digit| matches!(digit, b'0'..=b'9' | b'a'..=b'f'));
        let id = Self::new(&prefill.parse().ok()?, &decode.parse().ok()?, nonce);
        (is_hex && id.bytes() == text).then_some(id)
    }
}
