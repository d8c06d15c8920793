//! A byte string in pieces, so that a large prompt is shared by both legs and never copied.

use bytes::{Bytes, BytesMut};

/// Below this, a copy is cheaper than another piece.
const SHARE_FROM: usize = 4096;

#[derive(Debug, Default)]
pub struct Rope {
    pieces: Vec<Bytes>,
    tail: BytesMut,
}

impl Rope {
    pub fn with_capacity(expected: usize) -> Self {
        let tail = BytesMut::with_capacity(expected.min(SHARE_FROM) + 1024);
        Self { pieces: Vec::new(), tail }
    }

    pub fn copy(&mut self, bytes: &[u8]) {
        self.tail.extend_from_slice(bytes);
    }

    /// Appends `part`, which must lie within `owner`.
    pub fn share(&mut self, owner: &Bytes, part: &[u8]) {
        if part.len() < SHARE_FROM {
            return self.copy(part);
        }
        if !self.tail.is_empty() {
            self.pieces.push(self.tail.split().freeze());
        }
        self.pieces.push(owner.slice_ref(part));
    }

    pub fn into_pieces(mut self) -> Vec<Bytes> {
        if !self.tail.is_empty() {
            self.pieces.push(self.tail.freeze());
        }
        self.pieces
    }

    pub fn into_bytes(self) -> Bytes {
        if self.pieces.is_empty() { self.tail.freeze() } else { self.into_pieces().concat().into() }
    }
}
