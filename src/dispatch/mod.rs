//! One request's life: placement, legs, retries, cleanup and the relay of its answer.
//!
//! `fan_out` splits a request into sequences. `sequence` tries each until it has an answer. An
//! `attempt` is one pair of legs, and frees whatever it leaves behind.

mod answer;
mod attempt;
mod connection;
mod direct;
mod exchange;
mod failure;
mod fan_out;
mod job;
mod lease;
mod notifier;
mod placer;
mod preflight;
mod relay;
mod retry_budget;
mod sequence;
mod stored;

pub use answer::{Answer, Flow, Piece, Reply};
pub use connection::{close_idle_connections, is_refusal};
pub use direct::{Call, call};
pub use failure::{Failure, RETRY_CAUSES};
pub use fan_out::serve;
pub use job::{Job, Pinned};
pub use notifier::Notifier;
pub use placer::Placer;
pub use retry_budget::RetryBudget;
pub use stored::StoredResponses;
