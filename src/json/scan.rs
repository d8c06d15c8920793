//! A validating scanner that finds where values end and builds nothing.
//!
//! It takes what vLLM's parser takes, which includes `NaN`, `Infinity` and lone surrogates, and it
//! limits nesting in the same pass. `serde_json`'s raw values do neither.

use std::ops::Range;

use fearless_simd::{Level, Simd, dispatch};

use super::masks::{self, StringStops, WIDTH};

#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
pub enum JsonError {
    #[error("expected {expected} at byte {at}")]
    Syntax { expected: &'static str, at: usize },
    #[error("it is nested too deeply")]
    TooDeep,
    #[error("it has too many top-level keys")]
    TooManyKeys,
}

/// Deep enough for anything an engine writes, and shallow enough for the stack.
pub(super) const MAX_DEPTH: usize = 512;

type Scanned = Result<usize, JsonError>;

fn expected<T>(expected: &'static str, at: usize) -> Result<T, JsonError> {
    Err(JsonError::Syntax { expected, at })
}

#[inline]
pub(super) fn skip_space(text: &[u8], mut at: usize) -> usize {
    while matches!(text.get(at), Some(b' ' | b'\n' | b'\r' | b'\t')) {
        at += 1;
    }
    at
}

pub(super) fn value(text: &[u8], at: usize, depth: usize) -> Scanned {
    match text.get(at) {
        Some(b'"') => string(text, at),
        Some(b'{') => object(text, at, depth, &mut |_, _| Ok(())),
        Some(b'[') => array(text, at, depth, None),
        Some(b'0'..=b'9') => number(text, at),
        Some(b'-') if text.get(at + 1).is_some_and(u8::is_ascii_digit) => number(text, at + 1),
        _ => word(text, at),
    }
}

fn word(text: &[u8], at: usize) -> Scanned {
    let rest = text.get(at..).unwrap_or_default();
    let words = ["null", "true", "false", "NaN", "Infinity", "-Infinity"];
    match words.iter().find(|word| rest.starts_with(word.as_bytes())) {
        Some(word) => Ok(at + word.len()),
        None => expected("a value", at),
    }
}

#[inline]
fn digits(text: &[u8], start: usize) -> Scanned {
    let mut at = start;
    while text.get(at).is_some_and(u8::is_ascii_digit) {
        at += 1;
    }
    if at > start { Ok(at) } else { expected("a digit", at) }
}

#[inline]
fn number(text: &[u8], start: usize) -> Scanned {
    let mut at = if text.get(start) == Some(&b'0') { start + 1 } else { digits(text, start)? };
    if text.get(at) == Some(&b'.') {
        at = digits(text, at + 1)?;
    }
    if matches!(text.get(at), Some(b'e' | b'E')) {
        let sign = usize::from(matches!(text.get(at + 1), Some(b'+' | b'-')));
        at = digits(text, at + 1 + sign)?;
    }
    Ok(at)
}

fn block_at<const N: usize>(text: &[u8], at: usize) -> Option<&[u8; N]> {
    text.get(at..)?.first_chunk()
}

#[inline]
fn string(text: &[u8], quote: usize) -> Scanned {
    let start = quote + 1;
    // Most strings are keys and keywords, too short to repay the call to wider instructions.
    if let Some(head) = block_at(text, start)
        && let Some(end) = dispatch!(Level::baseline(), simd => masks::plain_end(simd, head))
    {
        return Ok(start + end + 1);
    }
    dispatch!(Level::new(), simd => rest_of_string(simd, text, start))
}

#[inline(always)]
fn rest_of_string(simd: impl Simd, text: &[u8], start: usize) -> Scanned {
    let mut finder = StringStops::default();
    let mut base = start;
    while base < text.len() {
        let mut stops = match block_at(text, base) {
            Some(block) => finder.next(simd, block),
            None => {
                let mut padded = [b' '; WIDTH];
                padded[..text.len() - base].copy_from_slice(&text[base..]);
                finder.next(simd, &padded)
            }
        };
        while stops != 0 {
            let stop = base + stops.trailing_zeros() as usize;
            stops &= stops - 1;
            match &text[stop..] {
                [b'"', ..] => return Ok(stop + 1),
                [b'\\', b'"' | b'\\' | b'/' | b'b' | b'f' | b'n' | b'r' | b't', ..] => {}
                [b'\\', b'u', a, b, c, d, ..] if all_hex([*a, *b, *c, *d]) => {}
                _ => return expected("a valid escape sequence", stop),
            }
        }
        base += WIDTH;
    }
    expected("a closing quote", text.len())
}

/// With no early exit, because a branch on digit or letter cannot be predicted.
#[inline]
fn all_hex(digits: [u8; 4]) -> bool {
    digits.iter().fold(true, |all, digit| all & digit.is_ascii_hexdigit())
}

/// Skips from the integer at `first` by the block, and returns where an element of its list begins.
#[inline(always)]
fn skip_integers(simd: impl Simd, text: &[u8], first: usize) -> usize {
    let mut element = first;
    let mut base = first - 1;
    while let Some(block) = block_at(text, base)
        && let Some(last) = masks::last_integer(simd, block)
    {
        element = base + last;
        // A fixed step lets the processor start on the next block before this one is judged.
        base += WIDTH - 2;
    }
    element
}

fn array(
    text: &[u8],
    start: usize,
    depth: usize,
    mut each: Option<&mut dyn FnMut(Range<usize>)>,
) -> Scanned {
    let depth = depth.checked_sub(1).ok_or(JsonError::TooDeep)?;
    let mut at = skip_space(text, start + 1);
    if text.get(at) == Some(&b']') {
        return Ok(at + 1);
    }
    loop {
        if each.is_none() && text.get(at).is_some_and(u8::is_ascii_digit) {
            at = dispatch!(Level::new(), simd => skip_integers(simd, text, at));
        }
        let end = value(text, at, depth)?;
        if let Some(each) = &mut each {
            each(at..end);
        }
        at = skip_space(text, end);
        match text.get(at) {
            Some(b',') => at = skip_space(text, at + 1),
            Some(b']') => return Ok(at + 1),
            _ => return expected("`,` or `]`", at),
        }
    }
}

type MemberVisitor<'a> = dyn FnMut(Range<usize>, Range<usize>) -> Result<(), JsonError> + 'a;

/// Calls `each` with the places of every quoted key and its value.
pub(super) fn object(text: &[u8], start: usize, depth: usize, each: &mut MemberVisitor) -> Scanned {
    if text.get(start) != Some(&b'{') {
        return expected("an object", start);
    }
    let depth = depth.checked_sub(1).ok_or(JsonError::TooDeep)?;
    let mut at = skip_space(text, start + 1);
    if text.get(at) == Some(&b'}') {
        return Ok(at + 1);
    }
    loop {
        if text.get(at) != Some(&b'"') {
            return expected("a key", at);
        }
        let key = at..string(text, at)?;
        at = skip_space(text, key.end);
        if text.get(at) != Some(&b':') {
            return expected("`:`", at);
        }
        at = skip_space(text, at + 1);
        let end = value(text, at, depth)?;
        each(key, at..end)?;
        at = skip_space(text, end);
        match text.get(at) {
            Some(b',') => at = skip_space(text, at + 1),
            Some(b'}') => return Ok(at + 1),
            _ => return expected("`,` or `}`", at),
        }
    }
}

/// Visits each key of an object, as it is spelt, with its value unless that is null. It allocates
/// nothing. `None` if `text` is not exactly one object.
pub fn each_member<'a>(text: &'a [u8], mut visit: impl FnMut(&'a [u8], &'a [u8])) -> Option<()> {
    let mut each = |key: Range<usize>, value: Range<usize>| {
        if text[value.start] != b'n' {
            visit(&text[key.start + 1..key.end - 1], &text[value]);
        }
        Ok(())
    };
    (object(text, 0, MAX_DEPTH, &mut each).ok()? == text.len()).then_some(())
}

/// The places of the first `most` elements of an array, or `None` for any other value.
pub fn elements(text: &[u8], most: usize) -> Option<Vec<Range<usize>>> {
    let mut found = Vec::new();
    let mut keep = |element| {
        if found.len() < most {
            found.push(element);
        }
    };
    text.starts_with(b"[").then(|| array(text, 0, MAX_DEPTH, Some(&mut keep)))?.ok()?;
    Some(found)
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;
    use serde::de::IgnoredAny;

    use super::*;

    /// `serde_json` is the oracle, for whether the first value is valid and for where it ends.
    fn check(text: &str) {
        let mut values = serde_json::Deserializer::from_str(text).into_iter::<IgnoredAny>();
        let end = values.next().unwrap().ok().map(|_| values.byte_offset());
        assert_eq!(value(text.as_bytes(), 0, MAX_DEPTH).ok(), end, "{text:?}");
    }

    #[test]
    fn a_fault_among_integers_is_found_at_every_place_in_a_block() {
        for filler in ["7,", "10, ", "0,", "1000000,"] {
            let list = format!("[{}0]", filler.repeat(4 * WIDTH / filler.len()));
            for at in 1..list.len() {
                for byte in ["0", "1", ",", " ", ".", "-", "]", "x"] {
                    check(&[&list[..at], byte, &list[at + 1..]].concat());
                    check(&[&list[..at], byte, &list[at..]].concat());
                }
            }
        }
    }

    #[test]
    fn an_escape_means_the_same_at_every_place_in_a_block() {
        let endings = ["", "n", "/", "x", "é", "\n", "u09aF", "u123", "ug000", "u000:", "u00\x100"];
        for before in 0..=2 * WIDTH {
            for backslashes in [0, 1, 2, 3, 4, WIDTH, WIDTH + 1] {
                for ending in endings {
                    let open =
                        format!("\"{}{}{ending}", "a".repeat(before), "\\".repeat(backslashes));
                    check(&open);
                    check(&format!("{open}\""));
                    check(&format!("{open}\"{}\"", " ".repeat(WIDTH)));
                }
            }
        }
    }

    #[test]
    fn every_character_is_judged_in_every_part_of_an_escape() {
        for x in (0..=u8::MAX).map(char::from) {
            for part in
                [format!("{x}"), format!("\\{x}"), format!("\\u{x}000"), format!("\\u000{x}")]
            {
                check(&format!("\"{part}\"{}", " ".repeat(WIDTH)));
            }
        }
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..ProptestConfig::with_cases(1000) })]

        #[test]
        fn dense_escapes_are_judged_as_the_oracle_judges(
            text in r#""([nué]|\\[\\"/bfnrt]|\\u[09afAF]{4}){0,90}[\\"\nu]{0,3}[0n ]{0,70}""#,
        ) {
            check(&text);
        }
    }
}
