//! Reads and edits JSON without re-encoding it.
//!
//! Key order and number spelling are part of a prompt, so whatever is not edited is passed on as
//! slices of the original buffer.

pub mod lax;
mod masks;
mod object;
mod outline;
mod rope;
mod scan;

pub use object::{Edit, Object};
pub use outline::{Node, outline};
pub use rope::Rope;
pub use scan::{JsonError, each_member, elements};

use bytes::Bytes;

pub fn number(value: impl ToString) -> Bytes {
    value.to_string().into()
}

pub const fn literal(json: &'static str) -> Bytes {
    Bytes::from_static(json.as_bytes())
}
