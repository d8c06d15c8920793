//! Sixty-four bytes at a time, as one bit for each. Prompts are long strings or long lists of ids.
//!
//! A function gets the instructions that `dispatch!` chose only if it is inlined there.

use fearless_simd::prelude::*;
use fearless_simd::{u8x16, u8x64};

pub const WIDTH: usize = 64;

/// Where the closing quote is, if a string ends within `head` and has nothing to check.
#[inline(always)]
pub fn plain_end(simd: impl Simd, head: &[u8; 16]) -> Option<usize> {
    let bytes = u8x16::from_slice(simd, head);
    let stops = bytes.simd_eq(b'"') | bytes.simd_eq(b'\\') | bytes.simd_lt(b' ');
    let first = stops.to_bitmask().trailing_zeros() as usize;
    (head.get(first) == Some(&b'"')).then_some(first)
}

/// Finds the bytes of a string that need a closer look, in one block after another.
#[derive(Default)]
pub struct StringStops {
    /// Whether the block before ended with the backslash of an escape.
    starts_escaped: bool,
}

impl StringStops {
    /// Closing quotes, control characters, and the backslash of each escape that is not plainly
    /// valid. Stopping at every escape would cost a mispredicted branch for each line of a prompt.
    #[inline(always)]
    pub fn next(&mut self, simd: impl Simd, block: &[u8; WIDTH]) -> u64 {
        let bytes = u8x64::from_slice(simd, block);
        let quotes = bytes.simd_eq(b'"');
        let letters = bytes.simd_eq(b'n') | bytes.simd_eq(b'r') | bytes.simd_eq(b't');
        let backslashes = bytes.simd_eq(b'\\').to_bitmask();

        let carried = u64::from(self.starts_escaped);
        let escapes = every_other_in_each_run(backslashes & !carried);
        self.starts_escaped = escapes >> (WIDTH - 1) == 1;

        let ends = (quotes | bytes.simd_lt(b' ')).to_bitmask() & !(escapes << 1 | carried);
        let mut unusual = escapes & !(((quotes | letters).to_bitmask() | backslashes) >> 1);
        if unusual != 0 {
            unusual &= !(code_units(simd, block) >> 1);
        }
        ends | unusual
    }
}

/// Keeps the first, third, fifth and so on of each run of bits, as simdjson does.
#[inline(always)]
fn every_other_in_each_run(bits: u64) -> u64 {
    const ODD: u64 = 0xaaaa_aaaa_aaaa_aaaa;
    ((bits << 1 | ODD).wrapping_sub(bits) ^ ODD) & bits
}

/// Each `u` that four hex digits follow. Python spells all but ASCII this way by default.
#[inline(always)]
fn code_units(simd: impl Simd, block: &[u8; WIDTH]) -> u64 {
    let bytes = u8x64::from_slice(simd, block);
    let hex = ((bytes - b'0').simd_le(9) | ((bytes | 0x20) - b'a').simd_le(5)).to_bitmask();
    bytes.simd_eq(b'u').to_bitmask() & hex >> 1 & hex >> 2 & hex >> 3 & hex >> 4
}

/// If `block` is a valid part of a list of plain integers, where the last of them begins. Its first
/// byte is only context, and its last may yet prove to be a leading zero.
#[inline(always)]
pub fn last_integer(simd: impl Simd, block: &[u8; WIDTH]) -> Option<usize> {
    let bytes = u8x64::from_slice(simd, block);
    let digits = (bytes - b'0').simd_le(9).to_bitmask();
    let commas = bytes.simd_eq(b',').to_bitmask();
    let spaces = bytes.simd_eq(b' ').to_bitmask();
    let zeros = bytes.simd_eq(b'0').to_bitmask();
    let starts = digits & !(digits << 1);
    let misplaced =
        (commas & !(digits << 1)) | (spaces & !(commas << 1)) | (starts & zeros & (digits >> 1));
    let faults = misplaced | !(digits | commas | spaces);
    (faults <= 1 && starts > 1).then(|| starts.ilog2() as usize)
}
