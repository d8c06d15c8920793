//! The bytes on the link.
//!
//! A batch is the frames `[MARKER, body]`. Its body is a `Header` and then any number
//! of `BatchItem`s, each in msgpack.

use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use crate::fleet::DrainOrder;
use crate::replica::{Hint, Position, ReplicaId};
use crate::upstream::ResponseNote;

/// Any change to an item needs a new number here, as a batch is taken whole or not at all.
pub const MARKER: &[u8] = b"moriio-proxy hints 2";
/// A batch is closed once it has this much, so that its receiver holds the scheduler only briefly.
const FULL_BYTES: usize = 32 << 10;
/// A full batch, and the largest item after that.
const LARGEST_BODY: usize = 256 << 10;
const MAX_NESTING: usize = 16;

#[derive(Debug, Clone, Copy, Serialize, Deserialize)]
pub struct Header {
    pub position: Position,
    pub wants_answer: bool,
}

#[derive(Debug, Serialize, Deserialize)]
pub enum BatchItem {
    Hint(Hint),
    Drain(DrainOrder),
    Response(ResponseNote),
}

/// It comes back on the connection that asked, so no replica needs to know its own address.
#[derive(Debug, Clone, Copy, Serialize, Deserialize)]
pub struct Acknowledgement {
    pub from: ReplicaId,
    /// Of the batch that asked.
    pub number: u64,
    pub is_up_to_date: bool,
}

#[derive(Debug, thiserror::Error)]
pub enum Malformed {
    #[error("they are over {LARGEST_BODY} bytes")]
    TooLarge,
    #[error("they are not in this release's format")]
    Unreadable,
    #[error("a value is out of range")]
    OutOfRange,
}

pub fn write(bytes: &mut Vec<u8>, value: &impl Serialize) {
    // Writing these types to memory cannot fail.
    let _ = rmp_serde::encode::write(bytes, value);
}

pub fn read<T: DeserializeOwned>(bytes: &mut &[u8]) -> Result<T, Malformed> {
    let mut deserializer = rmp_serde::Deserializer::new(bytes);
    deserializer.set_max_depth(MAX_NESTING);
    T::deserialize(&mut deserializer).map_err(|_| Malformed::Unreadable)
}

/// What follows the header in each of the batches that carry `items`.
pub fn pack(items: impl IntoIterator<Item = BatchItem>) -> Vec<Vec<u8>> {
    let mut batches = Vec::new();
    let mut batch = Vec::new();
    for item in items {
        write(&mut batch, &item);
        if batch.len() >= FULL_BYTES {
            batches.push(std::mem::take(&mut batch));
        }
    }
    batches.extend((!batch.is_empty()).then_some(batch));
    batches
}

pub fn unpack(mut body: &[u8]) -> Result<(Header, Vec<BatchItem>), Malformed> {
    if body.len() > LARGEST_BODY {
        return Err(Malformed::TooLarge);
    }
    let header = read(&mut body)?;
    let mut items = Vec::new();
    while !body.is_empty() {
        let item = read(&mut body)?;
        let is_valid = match &item {
            BatchItem::Hint(hint) => hint.is_valid(),
            BatchItem::Drain(order) => order.is_valid(),
            BatchItem::Response(note) => note.is_valid(),
        };
        is_valid.then_some(()).ok_or(Malformed::OutOfRange)?;
        items.push(item);
    }
    Ok((header, items))
}
