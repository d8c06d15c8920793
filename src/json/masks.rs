//! Sixty-four bytes at a time, as one bit for each. Prompts are long strings or long lists of ids.

use wide::u8x16;

pub const WIDTH: usize = 64;

#[inline]
fn mask(block: &[u8; WIDTH], test: impl Fn(u8x16) -> u8x16) -> u64 {
    let lanes = block
        .as_chunks()
        .0
        .iter()
        .map(|lane| u64::from(test(u8x16::from_array(*lane)).to_bitmask()));
    lanes.rev().fold(0, |mask, lane| mask << 16 | lane)
}

#[inline]
fn is(lane: u8x16, byte: u8) -> u8x16 {
    lane.simd_eq(u8x16::splat(byte))
}

#[inline]
fn at_most(lane: u8x16, byte: u8) -> u8x16 {
    lane.min(u8x16::splat(byte)).simd_eq(lane)
}

/// Quotes, backslashes and control characters.
#[inline]
pub fn string_stops(block: &[u8; WIDTH]) -> u64 {
    mask(block, |lane| is(lane, b'"') | is(lane, b'\\') | at_most(lane, 0x1f))
}

/// If `block` is the start of a valid list of plain integers, where the last of them begins.
#[inline]
pub fn last_integer(block: &[u8; WIDTH]) -> Option<usize> {
    let digits = mask(block, |lane| at_most(lane - u8x16::splat(b'0'), 9));
    let [commas, spaces, zeros] = [b',', b' ', b'0'].map(|byte| mask(block, |lane| is(lane, byte)));
    let starts = digits & !(digits << 1);
    let misplaced =
        (commas & !(digits << 1)) | (spaces & !(commas << 1)) | (starts & zeros & (digits >> 1));
    (digits | commas | spaces == u64::MAX && misplaced == 0 && starts > 1)
        .then(|| starts.ilog2() as usize)
}
