//! Indexes nested values in one pass, for text that is already known to be valid.
//!
//! A conversation is thousands of small objects, several levels deep. An `Object` for each would
//! validate every byte again at every level.

use std::borrow::Cow;

use super::scan::{self, MAX_DEPTH, skip_space};

/// The source of an image in a tool's result is six levels into its message.
const DEEPEST: usize = 8;
/// These two bound the memory and the time that a hostile list can take.
const MOST_ENTRIES_IN_AN_ITEM: usize = 1 << 16;
const MOST_ENTRIES: usize = 1 << 20;
/// No key or keyword that the proxy knows is this long, even with every letter escaped.
const LONGEST_WORD: usize = 256;

struct OutlineEntry<'a> {
    key: Cow<'a, [u8]>,
    raw: &'a [u8],
    /// How many of the entries that follow lie inside this one.
    descendants: usize,
}

/// A value, and what was indexed inside it.
#[derive(Clone, Copy)]
pub struct Node<'a> {
    entry: &'a OutlineEntry<'a>,
    inside: &'a [OutlineEntry<'a>],
}

fn unquoted(raw: &[u8]) -> Option<&[u8]> {
    raw.strip_prefix(b"\"")?.strip_suffix(b"\"")
}

fn word(quoted: &[u8]) -> Option<Cow<'_, [u8]>> {
    let spelt = unquoted(quoted).filter(|spelt| spelt.len() <= LONGEST_WORD)?;
    if !spelt.contains(&b'\\') {
        return Some(spelt.into());
    }
    serde_json::from_slice::<String>(quoted).ok().map(|decoded| decoded.into_bytes().into())
}

impl<'a> Node<'a> {
    /// With its escapes decoded. Empty for an element of a list.
    pub fn key(self) -> &'a [u8] {
        &self.entry.key
    }

    pub fn raw(self) -> &'a [u8] {
        self.entry.raw
    }

    /// What lies between the quotes of a string, escapes and all.
    pub fn string(self) -> Option<&'a [u8]> {
        unquoted(self.raw())
    }

    /// Whether Python would take it as false, numbers and flags aside.
    pub fn is_blank(self) -> bool {
        matches!(self.raw(), b"null" | b"\"\"" | b"[]" | b"{}")
    }

    /// The members of an object or the elements of a list, if it was opened.
    pub fn children(self) -> impl Iterator<Item = Self> {
        let mut rest = self.inside;
        std::iter::from_fn(move || {
            let (entry, following) = rest.split_first()?;
            let (inside, siblings) = following.split_at_checked(entry.descendants)?;
            rest = siblings;
            Some(Self { entry, inside })
        })
    }

    /// The member `key`, unless it is blank. The last of repeated keys wins, as in Python.
    pub fn get(self, key: &str) -> Option<Self> {
        let member = self.children().filter(|member| member.key() == key.as_bytes()).last();
        member.filter(|member| !member.is_blank())
    }

    /// The member `key` with its escapes decoded, if it is a short string. Otherwise empty.
    pub fn keyword(self, key: &str) -> Cow<'a, [u8]> {
        self.get(key).and_then(|member| word(member.raw())).unwrap_or_default()
    }
}

struct Reader<'a> {
    text: &'a [u8],
    opens: fn(&[u8]) -> bool,
    entries: Vec<OutlineEntry<'a>>,
}

impl<'a> Reader<'a> {
    /// In valid text, a string ends at the first quote that follows an even run of backslashes.
    fn string_end(&self, start: usize) -> Option<usize> {
        let mut at = start + 1;
        loop {
            let rest = self.text.get(at..)?;
            let quote = memchr::memchr(b'"', rest)?;
            let backslashes = rest[..quote].iter().rev().take_while(|byte| **byte == b'\\').count();
            at += quote + 1;
            if backslashes % 2 == 0 {
                return Some(at);
            }
        }
    }

    /// Indexes the value at `start` and `depth` levels inside it, and returns where it ends.
    fn value(&mut self, key: Cow<'a, [u8]>, start: usize, depth: usize) -> Option<usize> {
        let index = self.entries.len();
        if index == MOST_ENTRIES_IN_AN_ITEM {
            return None;
        }
        let first = *self.text.get(start)?;
        let opened = matches!(first, b'{' | b'[') && depth > 0;
        let opened = opened && (key.is_empty() || (self.opens)(&key));
        self.entries.push(OutlineEntry { key, raw: &[], descendants: 0 });
        let end = match first {
            b'"' => self.string_end(start)?,
            _ if opened => self.children(start, first == b'{', depth - 1)?,
            _ => scan::value(self.text, start, MAX_DEPTH).ok()?,
        };
        self.entries[index].raw = self.text.get(start..end)?;
        self.entries[index].descendants = self.entries.len() - index - 1;
        Some(end)
    }

    fn children(&mut self, start: usize, keyed: bool, depth: usize) -> Option<usize> {
        let mut at = skip_space(self.text, start + 1);
        while !matches!(self.text.get(at)?, b'}' | b']') {
            let mut key = Cow::default();
            if keyed {
                let key_end = self.string_end(at)?;
                key = word(self.text.get(at..key_end)?).unwrap_or_default();
                at = self.after_separator(key_end);
            }
            let end = self.value(key, at, depth)?;
            at = self.after_separator(end);
        }
        Some(at + 1)
    }

    fn after_separator(&self, end: usize) -> usize {
        let at = skip_space(self.text, end);
        match self.text.get(at) {
            Some(b',' | b':') => skip_space(self.text, at + 1),
            _ => at,
        }
    }
}

/// Visits each element of a list, or any other value once. Only members whose key `opens` have
/// children. Returns the tail of the text that was too intricate to index, which is usually empty.
pub fn outline(text: &[u8], opens: fn(&[u8]) -> bool, mut visit: impl FnMut(Node)) -> &[u8] {
    let mut reader = Reader { text, opens, entries: Vec::new() };
    let mut at = skip_space(text, usize::from(text.starts_with(b"[")));
    let mut indexed = 0;
    while text.get(at).is_some_and(|byte| *byte != b']') {
        reader.entries.clear();
        let end = reader.value(Cow::default(), at, DEEPEST);
        indexed += reader.entries.len();
        match (end, reader.entries.split_first()) {
            (Some(end), Some((entry, inside))) if indexed <= MOST_ENTRIES => {
                visit(Node { entry, inside });
                at = reader.after_separator(end);
            }
            _ => return &text[at..],
        }
    }
    &[]
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;
    use serde_json::Value;

    use super::*;

    fn rebuilt(node: Node) -> Value {
        let key = |member: Node| String::from_utf8(member.key().into()).unwrap();
        match node.raw()[0] {
            b'{' => node.children().map(|member| (key(member), rebuilt(member))).collect(),
            b'[' => node.children().map(rebuilt).collect(),
            _ => serde_json::from_slice(node.raw()).unwrap(),
        }
    }

    fn json() -> impl Strategy<Value = String> {
        r#"null|-?[1-9]{1,3}|"([a,:\]}]|\\["\\n]){0,6}""#.prop_recursive(4, 40, 4, |inner| {
            let member = (r#""(a|b|\\u0061|\\")" ?: ?"#, inner.clone());
            let member = member.prop_map(|(key, value)| key + &value);
            prop_oneof![
                prop::collection::vec(inner, 0..4).prop_map(|x| format!("[ {}]", x.join(" ,"))),
                prop::collection::vec(member, 0..4).prop_map(|x| format!("{{{} }}", x.join(", "))),
            ]
        })
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..ProptestConfig::default() })]

        #[test]
        fn it_finds_what_serde_finds(items in prop::collection::vec(json(), 0..4)) {
            let list = format!("[{}]", items.join(", "));
            let mut found = Vec::new();
            let unread = outline(list.as_bytes(), |_| true, |item| found.push(rebuilt(item)));
            assert_eq!(unread, b"");
            assert_eq!(found, serde_json::from_str::<Vec<Value>>(&list).unwrap());
        }
    }

    #[test]
    fn the_last_spelling_of_a_key_wins_and_other_members_stay_closed() {
        let mut found = Vec::new();
        let text = br#"{"type":"a","t\u0079pe":"\u0062","open":[1,2],"closed":[1,2]}"#;
        let visit = |item: Node| {
            let count = |key| item.get(key).unwrap().children().count();
            found.push((item.keyword("type").into_owned(), count("open"), count("closed")));
        };
        outline(text, |key| key == b"open", visit);
        assert_eq!(found, [(b"b".to_vec(), 2, 0)]);
    }

    #[test]
    fn what_is_too_intricate_is_returned() {
        let wide = format!("[{}0]]", "0,".repeat(MOST_ENTRIES_IN_AN_ITEM));
        assert_eq!(outline(format!("[1,{wide}").as_bytes(), |_| true, |_| ()), wide.as_bytes());
        let long = format!("[{}7]", "0,".repeat(MOST_ENTRIES));
        assert_eq!(outline(long.as_bytes(), |_| true, |_| ()), b"7]");
    }
}
