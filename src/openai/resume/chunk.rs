//! Finds the fields of one streamed chunk, as slices of it. This runs for every token.

use std::borrow::Cow;

use crate::json;

/// Which of an answer's texts a chunk adds to.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub enum Field {
    #[default]
    Content,
    Reasoning,
}

/// Each slice is a raw JSON value. Null counts as absent, unless a field says otherwise.
#[derive(Debug, Default)]
pub struct Chunk<'a> {
    pub created: Option<&'a [u8]>,
    pub usage: Option<&'a [u8]>,
    pub prompt_ids: Option<&'a [u8]>,
    pub choice: Option<&'a [u8]>,
    pub ids: Option<&'a [u8]>,
    pub logprobs: Option<&'a [u8]>,
    pub content: Option<&'a [u8]>,
    pub reasoning: Option<&'a [u8]>,
    pub has_role: bool,
    pub has_tool_call: bool,
    pub has_empty_delta: bool,
    pub is_last: bool,
}

fn is_text(raw: &&[u8]) -> bool {
    *raw != b"\"\""
}

/// The text of a JSON string.
pub fn decode(raw: &[u8]) -> Option<Cow<'_, str>> {
    match raw {
        [b'"', text @ .., b'"'] if !text.contains(&b'\\') => {
            std::str::from_utf8(text).ok().map(Cow::Borrowed)
        }
        _ => serde_json::from_slice(raw).ok().map(Cow::Owned),
    }
}

/// Visits each id in a JSON list. `None` if it holds anything else.
pub fn each_id(list: &[u8], mut visit: impl FnMut(u32)) -> Option<()> {
    let items = list.strip_prefix(b"[")?.strip_suffix(b"]")?.trim_ascii();
    if items.is_empty() {
        return Some(());
    }
    let push_digit =
        |id: u32, digit: &u8| id.checked_mul(10)?.checked_add(char::from(*digit).to_digit(10)?);
    for item in items.split(|byte| *byte == b',') {
        visit(item.trim_ascii().iter().try_fold(0, push_digit)?);
    }
    Some(())
}

impl<'a> Chunk<'a> {
    /// `None` unless `data` is a chunk with at most one choice.
    pub fn read(data: &'a [u8]) -> Option<Self> {
        let mut chunk = Self::default();
        let mut choices = None;
        json::each_member(data, |key, value| match key {
            b"created" => chunk.created = Some(value),
            b"usage" => chunk.usage = Some(value),
            b"prompt_token_ids" => chunk.prompt_ids = Some(value),
            b"choices" => choices = Some(value),
            _ => {}
        })?;
        let choice = choices?.strip_prefix(b"[")?.strip_suffix(b"]")?.trim_ascii();
        if !choice.is_empty() {
            chunk.read_choice(choice)?;
        }
        Some(chunk)
    }

    fn read_choice(&mut self, choice: &'a [u8]) -> Option<()> {
        self.choice = Some(choice);
        let mut delta = None;
        json::each_member(choice, |key, value| match key {
            b"text" => self.content = Some(value),
            b"delta" => delta = Some(value),
            b"token_ids" => self.ids = Some(value),
            b"prompt_token_ids" => self.prompt_ids = Some(value),
            b"logprobs" => self.logprobs = Some(value),
            b"finish_reason" => self.is_last = true,
            _ => {}
        })?;
        let Some(delta) = delta else { return Some(()) };
        self.has_empty_delta = delta == b"{}";
        json::each_member(delta, |key, value| match key {
            b"content" => self.content = Some(value),
            b"reasoning" | b"reasoning_content" => self.reasoning = Some(value),
            b"role" => self.has_role = true,
            b"tool_calls" => self.has_tool_call = value != b"[]",
            _ => {}
        })
    }

    /// Its texts that are not empty, in the order that the model wrote them.
    pub fn texts(&self) -> impl Iterator<Item = (Field, &'a [u8])> + use<'a> {
        let reasoning = self.reasoning.filter(is_text).map(|raw| (Field::Reasoning, raw));
        let content = self.content.filter(is_text).map(|raw| (Field::Content, raw));
        reasoning.into_iter().chain(content)
    }

    /// Whether it adds nothing that a reader of the answer sees.
    pub fn is_quiet(&self) -> bool {
        self.texts().next().is_none() && !self.has_tool_call && !self.is_last
    }

    pub fn only_names_role(&self) -> bool {
        self.has_role && self.is_quiet() && self.ids.is_none_or(|ids| ids == b"[]")
    }
}

/// Appends `whole` to `out`, with some of its own slices replaced.
pub fn write_edited(whole: &[u8], edits: &mut [(Option<&[u8]>, &[u8])], out: &mut Vec<u8>) {
    edits.sort_unstable_by_key(|(old, _)| old.map(<[u8]>::as_ptr));
    let mut copied = 0;
    for (old, new) in edits {
        let Some(old) = old else { continue };
        let start = old.as_ptr().addr().wrapping_sub(whole.as_ptr().addr());
        let Some(between) = whole.get(copied..start) else { continue };
        out.extend_from_slice(between);
        out.extend_from_slice(new);
        copied = start + old.len();
    }
    out.extend_from_slice(whole.get(copied..).unwrap_or_default());
}
