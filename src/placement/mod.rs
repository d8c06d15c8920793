//! The fleet and the scheduler of a running proxy: behind locks, with a clock, and in step.

mod lease;
mod live_fleet;
mod placer;
mod waiting;

pub use lease::StreamLease;
pub use live_fleet::LiveFleet;
pub use placer::{Placer, Submission};
pub use waiting::Patience;
