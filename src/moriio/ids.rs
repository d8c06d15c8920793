//! Request and transfer ids. Every attempt gets fresh ones.

mod parse;

use std::fmt;

use bytes::Bytes;

use super::KvAddress;

/// 32 lowercase hex digits, which is the only suffix that the connector accepts.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct Nonce([u8; 32]);

impl Nonce {
    pub fn fresh() -> Self {
        let mut digits = [0; 32];
        uuid::Uuid::new_v4().simple().encode_lower(&mut digits);
        Self(digits)
    }

    pub fn as_str(&self) -> &str {
        std::str::from_utf8(&self.0).unwrap_or_default()
    }
}

impl fmt::Display for Nonce {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.as_str())
    }
}

/// The id from which each engine reads its peer's address.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct RequestId {
    quoted: Bytes,
}

impl RequestId {
    pub const MARKER: &str = "___prefill_addr_";

    pub fn new(prefill: &KvAddress, decode: &KvAddress, nonce: Nonce) -> Self {
        let mut quoted = String::with_capacity(192);
        let id = format_args!("\"{}{prefill}___decode_addr_{decode}_{nonce}\"", Self::MARKER);
        // Writing to a string cannot fail.
        let _ = fmt::write(&mut quoted, id);
        Self { quoted: quoted.into() }
    }

    pub fn json(&self) -> Bytes {
        self.quoted.clone()
    }

    pub fn bytes(&self) -> Bytes {
        self.quoted.slice(1..self.quoted.len() - 1)
    }
}

impl fmt::Display for RequestId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&String::from_utf8_lossy(&self.bytes()))
    }
}

/// What matches the two legs. Old engines stop listening on one that does not start with `tx`.
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct TransferId(pub Nonce);

impl TransferId {
    pub const PREFIX: &str = "tx-";
}

impl fmt::Display for TransferId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}{}", Self::PREFIX, self.0)
    }
}
