//! Hashes what vLLM hands to a chat template, in an order that ignores how the client wrote it.
//!
//! Only members that are named here count. Agents change the others from turn to turn: they move
//! `cache_control` to the last message, and spell a lone text block as a string once it has gone.

use super::hasher::Hasher;
use crate::json::Node;
use crate::openai::Route;
use crate::openai::prompt::{each_item, media};

/// Stands for the tokens that a template puts around each message, call and tool.
const FRAME: &[u8] = b"\0<turn></turn>\0\0";
/// Claude Code starts its system prompt with this, and with a checksum that can change each time.
const BILLING_HEADER: &[u8] = b"x-anthropic-billing-header";

/// What vLLM drops of a text that starts with the billing header.
#[derive(Clone, Copy, PartialEq)]
enum Billing {
    Nothing,
    FirstLine,
    WholeText,
}

/// What follows the first line break of a string that still has its escapes.
fn after_first_line(text: &[u8]) -> &[u8] {
    let mut rest = text;
    while let Some(escape) = memchr::memchr(b'\\', rest) {
        let after = rest.get(escape + 2..).unwrap_or_default();
        if rest.get(escape + 1) == Some(&b'n') {
            return after;
        }
        rest = after;
    }
    &[]
}

struct Conversation<'a> {
    hasher: &'a mut Hasher,
    route: Route,
}

impl Conversation<'_> {
    fn text(&mut self, value: Node, billing: Billing) {
        let text = value.string().unwrap_or(value.raw());
        self.hasher.text(match billing {
            Billing::FirstLine if text.starts_with(BILLING_HEADER) => after_first_line(text),
            Billing::WholeText if text.starts_with(BILLING_HEADER) => &[],
            _ => text,
        });
    }

    fn members(&mut self, holder: Node, keys: &[&str]) {
        for member in keys.iter().filter_map(|key| holder.get(key)) {
            self.text(member, Billing::Nothing);
        }
    }

    fn framed(&mut self, holder: Node, keys: &[&str]) {
        self.hasher.text(FRAME);
        self.members(holder, keys);
    }

    /// A string, a list of parts, or one part.
    fn content(&mut self, content: Option<Node>, billing: Billing) {
        match content {
            Some(list) if list.raw().starts_with(b"[") => {
                list.children().for_each(|part| self.part(part, billing));
            }
            Some(part) => self.part(part, billing),
            None => {}
        }
    }

    fn part(&mut self, part: Node, billing: Billing) {
        if part.string().is_some() {
            return self.text(part, billing);
        }
        let inline = || media::in_part(self.route, part).next().map(media::Media::identity);
        if let Some(identity) = media::uuid(self.route, part).or_else(inline) {
            return self.hasher.attachment(identity);
        }
        match (self.route, &*part.keyword("type")) {
            (_, b"text") => self.content(part.get("text"), billing),
            (_, b"thinking") => self.members(part, &["thinking"]),
            (_, b"tool_reference") => self.members(part, &["tool_name", "name"]),
            (Route::Messages, b"tool_use") => self.framed(part, &["id", "name", "input"]),
            (Route::Messages, b"tool_result") => {
                self.framed(part, &["tool_use_id"]);
                self.content(part.get("content"), Billing::Nothing);
            }
            (Route::Messages, b"tool_addition" | b"tool_removal") => {
                self.members(part, &["type", "tool"]);
            }
            // Redacted thinking, and a document or search result from a tool, never get further.
            (Route::Messages, _) => {}
            _ => self.members(part, &["text", "refusal"]),
        }
    }

    fn message(&mut self, message: Node) {
        let role = message.keyword("role");
        self.hasher.text(FRAME);
        self.hasher.text(&role);
        let billing = match (self.route, &*role) {
            (Route::Messages, b"system") => Billing::WholeText,
            (_, b"system") => Billing::FirstLine,
            _ => Billing::Nothing,
        };
        if self.route == Route::Messages {
            return self.content(message.get("content"), billing);
        }
        self.members(message, &["name", "task", "tool_call_id"]);
        self.tools_of(message);
        let reasoning = message.get("reasoning").or_else(|| message.get("reasoning_content"));
        self.content(reasoning, Billing::Nothing);
        self.content(message.get("content").or_else(|| message.get("refusal")), billing);
        for call in message.get("tool_calls").into_iter().flat_map(Node::children) {
            self.framed(call, &["id"]);
            self.members(call.get("function").unwrap_or(call), &["name", "arguments"]);
        }
    }

    /// An item of a response's `input`. Its `id` and `status` reach no template.
    fn input_item(&mut self, item: Node) {
        match &*item.keyword("type") {
            b"" | b"message" => self.message(item),
            b"reasoning" => {
                self.hasher.text(FRAME);
                self.content(item.get("content").or_else(|| item.get("summary")), Billing::Nothing);
            }
            _ => {
                self.framed(item, &["call_id", "namespace", "name", "arguments", "input"]);
                self.content(item.get("output"), Billing::Nothing);
                self.tools_of(item);
            }
        }
    }

    fn tools_of(&mut self, holder: Node) {
        holder.get("tools").into_iter().flat_map(Node::children).for_each(|tool| self.tool(tool));
    }

    /// A hosted tool such as `web_search` has none of these members, and templates never see it.
    fn tool(&mut self, tool: Node) {
        let function = tool.get("function").unwrap_or(tool);
        let deferred =
            |holder: Node| holder.get("defer_loading").is_some_and(|x| x.raw() == b"true");
        // An agent inserts a deferred tool when it first needs it, and a template that knows of
        // them prints it at that turn. To hash it here would part the conversation from its cache.
        let add = if deferred(tool) || deferred(function) { Hasher::count } else { Hasher::text };
        for key in ["name", "description", "parameters", "input_schema"] {
            if let Some(member) = function.get(key) {
                add(self.hasher, FRAME);
                add(self.hasher, member.raw());
            }
        }
        self.tools_of(tool);
    }

    /// A string that vLLM makes a message of.
    fn lone_message(&mut self, role: &[u8], text: Node, billing: Billing) {
        self.hasher.text(FRAME);
        self.hasher.text(role);
        self.text(text, billing);
    }

    fn item(&mut self, field: &str, listed: bool, item: Node) {
        match field {
            "tools" => self.tool(item),
            "messages" => self.message(item),
            "input" if listed => self.input_item(item),
            "input" => self.lone_message(b"user", item, Billing::Nothing),
            "instructions" => self.lone_message(b"system", item, Billing::FirstLine),
            "system" if listed => self.part(item, Billing::WholeText),
            "system" => self.text(item, Billing::FirstLine),
            "content_parts" => self.part(item, Billing::Nothing),
            _ => self.text(item, Billing::Nothing),
        }
    }
}

pub fn hash_field(hasher: &mut Hasher, route: Route, field: &str, raw: &[u8]) {
    let mut conversation = Conversation { hasher, route };
    let listed = raw.starts_with(b"[");
    let unread = each_item(raw, |item| conversation.item(field, listed, item));
    hasher.text(unread);
}
