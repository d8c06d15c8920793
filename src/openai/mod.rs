//! The client-facing APIs, with no I/O: what a request needs, and how legs and replies are edited.

mod abort;
mod isolation;
mod legs;
mod merge;
mod plan;
mod priority;
mod prompt;
mod rejection;
mod request;
pub mod resume;
mod rewrite;
mod route;
mod single_instance;
pub mod sse;
mod usage;

pub use abort::is_aborted_reply;
pub use isolation::isolate;
pub use legs::Leg;
pub use merge::{StreamMerger, merge_replies};
pub use plan::{Engines, Plan, can_transfer, needs_one_instance, serves_plain};
pub use priority::PRIORITY_HEADER;
pub use prompt::{Basis, Prompt, PromptText, bytes_in};
pub use request::{Limits, Request, Sequence, parse_body};
pub use rewrite::{IdRewrite, RESPONSE_PREFIX};
pub use route::Route;
pub use usage::{PrefillUsage, PromptUsage, generated_tokens, mentions_tokens};
