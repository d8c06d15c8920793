//! The parts of a prompt: its items, its attachments, and the blocks that stand for it in routing.

pub(super) mod blocks;
mod items;
pub(super) mod media;

pub use blocks::{Basis, Prompt, bytes_in};
pub(super) use items::each_item;
