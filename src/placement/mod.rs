//! The fleet and the scheduler of a running proxy: behind locks, with a clock, and in step.

mod lease;
mod live_fleet;
mod placer;
mod read_watch;
mod waiting;

pub use lease::StreamLease;
pub use live_fleet::LiveFleet;
pub use placer::Placer;
pub use waiting::{Patience, Submission, submit};
