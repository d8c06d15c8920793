//! Reads scalars as vLLM's pydantic models do: `"2"` and `2.0` are 2, and `"yes"` is true.
//!
//! A stricter reading would let `"n": "2"` through as one sequence.

use std::borrow::Cow;

/// No number or flag is this long, so a longer value need not be read.
const MAX_SCALAR_BYTES: usize = 256;

fn scalar_text(raw: &[u8]) -> Option<Cow<'_, str>> {
    match raw {
        _ if raw.len() > MAX_SCALAR_BYTES => None,
        b"true" => Some("1".into()),
        b"false" => Some("0".into()),
        [b'"', ..] => serde_json::from_slice::<String>(raw).ok().map(Cow::Owned),
        _ => std::str::from_utf8(raw).ok().map(Cow::Borrowed),
    }
}

pub fn float(raw: &[u8]) -> Option<f64> {
    scalar_text(raw)?.trim().replace('_', "").parse().ok()
}

pub fn integer(raw: &[u8]) -> Option<i128> {
    let exact = scalar_text(raw)?.trim().parse().ok();
    exact.or_else(|| float(raw).filter(|number| number.fract() == 0.0).map(|whole| whole as i128))
}

pub fn boolean(raw: &[u8]) -> Option<bool> {
    match scalar_text(raw)?.to_ascii_lowercase().as_str() {
        "1" | "true" | "t" | "yes" | "y" | "on" => Some(true),
        "0" | "false" | "f" | "no" | "n" | "off" => Some(false),
        _ => integer(raw).filter(|number| matches!(number, 0 | 1)).map(|number| number == 1),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_spelling_of_two_is_two() {
        for raw in ["2", "2.0", "2e0", r#""2""#, r#"" 2 ""#, r#""0_2""#, r#""\u0032""#] {
            assert_eq!(integer(raw.as_bytes()), Some(2), "{raw}");
        }
        for raw in ["2.5", "[2]", r#""two""#, "NaN", "Infinity"] {
            assert_eq!(integer(raw.as_bytes()), None, "{raw}");
        }
    }

    #[test]
    fn flags_follow_pydantic() {
        for raw in ["true", "1", "1.0", r#""Yes""#, r#""on""#] {
            assert_eq!(boolean(raw.as_bytes()), Some(true), "{raw}");
        }
        assert_eq!(boolean(br#""off""#), Some(false));
        assert_eq!(boolean(b"2"), None);
    }
}
