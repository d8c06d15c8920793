//! A validating scanner that finds where values end and builds nothing.
//!
//! It takes what vLLM's parser takes, which includes `NaN`, `Infinity` and lone surrogates, and it
//! limits nesting in the same pass. `serde_json`'s raw values do neither.

use std::ops::Range;

use super::masks::{self, WIDTH};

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

fn block_at(text: &[u8], at: usize) -> Option<&[u8; WIDTH]> {
    text.get(at..)?.first_chunk()
}

fn string(text: &[u8], start: usize) -> Scanned {
    let mut at = start + 1;
    while at < text.len() {
        let base = at;
        let mut stops = block_at(text, base).map(masks::string_stops).unwrap_or_else(|| {
            let mut padded = [b' '; WIDTH];
            padded[..text.len() - base].copy_from_slice(&text[base..]);
            masks::string_stops(&padded)
        });
        while stops != 0 {
            let stop = base + stops.trailing_zeros() as usize;
            stops &= stops - 1;
            at = match &text[stop..] {
                // The second byte of an escape.
                _ if stop < at => continue,
                [b'"', ..] => return Ok(stop + 1),
                [b'\\', b'"' | b'\\' | b'/' | b'b' | b'f' | b'n' | b'r' | b't', ..] => stop + 2,
                [b'\\', b'u', a, b, c, d, ..]
                    if [a, b, c, d].iter().all(|x| x.is_ascii_hexdigit()) =>
                {
                    stop + 6
                }
                _ => return expected("a valid escape sequence", stop),
            };
        }
        at = at.max(base + WIDTH);
    }
    expected("a closing quote", text.len())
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
            while let Some(skipped) = block_at(text, at).and_then(masks::last_integer) {
                at += skipped;
            }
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
