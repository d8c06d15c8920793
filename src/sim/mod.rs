//! A simulated vLLM fleet, for the demo and the tests.
//!
//! It is a second opinion, so it shares no code with the proxy. Its text is derived from the KV
//! that decode received, and it crashes, hangs, leaks or answers garbage where vLLM does.

mod api;
mod connector;
mod detokenizer;
mod engine;
mod fabric;
mod generation;
mod life;
mod noise;
mod prefix_cache;
mod replies;
mod sockets;
mod spec;
pub mod text;
mod transfer;
mod validation;

#[cfg(any(test, fuzzing))]
pub use connector::find_peer;
pub use engine::Engine;
pub use fabric::Fabric;
#[allow(unused_imports, reason = "only the integration tests use it")]
pub use fabric::LinkCondition;
pub use life::{Fault, ReceivedRequest};
pub use noise::Noise;
pub use spec::Spec;
