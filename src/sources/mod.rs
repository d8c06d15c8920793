//! Learns of instances: hears pings, reads tables, and probes what they name.

mod discovery;
mod gate;
mod intake;
pub mod link;
mod listed;
mod monitor;
mod nodes;
mod probe;
mod problem_log;
mod registrar;
mod rejections;
mod replicas;
mod resolve;
mod socket;
mod start;

pub use discovery::Discovery;
pub use rejections::{Refusal, Rejections};
pub use resolve::lookup;
pub use start::start;
