//! The few blocks under which a prompt is filed in a table for the whole fleet.
//!
//! They are at fixed positions, so a later prompt can look them up without knowing how long the
//! earlier one was.

/// The prefix lengths that have only three significant bits, such as 7, 8, 10, 12, 14, 16 and 20.
/// From 4 on they are at most a quarter apart. The longest comes first.
pub fn landmarks(blocks: usize) -> impl Iterator<Item = usize> {
    let at_most = |length: usize| {
        let dropped_bits = length.checked_ilog2()?.saturating_sub(2);
        Some(length >> dropped_bits << dropped_bits)
    };
    std::iter::successors(at_most(blocks), move |length| at_most(length - 1))
}

/// A block's place in a table.
pub fn slot_of(block: u64, slots: usize) -> usize {
    (block >> 32) as usize % slots
}

/// What tells a block from others in the same place. It is never 0, which marks an empty place.
pub fn tag_of(block: u64) -> u32 {
    block as u32 | 1
}
