//! The client-facing APIs, with no I/O: what a request needs, and how legs and replies are edited.

mod abort;
mod continuation;
mod decode_fields;
mod engines;
mod hashing;
mod hidden_usage;
mod isolation;
mod legs;
mod merge;
mod plan;
mod prompt;

mod request;
pub mod resume;
mod rewrite;
mod route;
mod single_instance;
pub mod sse;
mod usage;

pub use abort::is_aborted_reply;
pub use continuation::continuation;
pub use engines::{Engines, can_transfer};
pub use hashing::{hash_head, hash_prompt};
pub use hidden_usage::HiddenUsage;
pub use isolation::isolate;
pub use legs::{Leg, leg_body};
pub use merge::{StreamMerger, merge_replies};
pub use plan::{Plan, needs_one_instance};
pub use prompt::{Basis, Prompt, bytes_in};
pub use request::{Limits, PRIORITY_HEADER, Request, Sequence, parse_body};
pub use rewrite::{IdRewrite, RESPONSE_PREFIX};
pub use route::Route;
pub use usage::{PrefillUsage, PromptUsage, generated_tokens, mentions_tokens};
