//! Talks to the engines: connections, legs, release frames, and the relay of answers.
//!
//! `fan_out` starts a `driver` for each of a request's sequences, and the driver does what that
//! sequence's machine in `request` says. This module says what happened to a leg, and the machine
//! what follows from that.

mod answer;
mod buffers;
mod call;
mod connection;
mod driver;
mod exchange;
mod failed_legs;
mod fan_out;
mod job;
mod notifier;
mod poison;
mod quarantine;
mod questions;
mod relay;
mod resume;
mod shared;
mod stored;

pub use answer::{Answer, EventBatch, StreamState};
pub use buffers::{BufferBudget, Reservation};
pub use call::Call;
pub use connection::close_idle_connections;
pub use failed_legs::Losses;
pub use fan_out::serve;
pub use job::Job;
pub use notifier::Notifier;
pub use shared::Upstream;
#[cfg(any(test, fuzzing))]
pub use stored::StoredResponses;
pub use stored::{ResponseNote, explain_loss};
