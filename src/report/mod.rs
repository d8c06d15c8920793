//! Where recent requests' time went, and what to add. No I/O, and no clock of its own.
//!
//! A [`History`] gathers samples of the fleet and the stages of requests. `document` sums a window
//! of it, and `advice` asks `forecast` what other fleets would serve. `docs/design/scheduler.md` has the method.

mod advice;
mod capacity;
mod document;
mod forecast;
mod history;
mod latencies;
mod meter;
mod rank_load;
mod sample;
mod sampler;
mod tally;
#[cfg(test)]
mod tests;
mod timeline;

pub use advice::Limit;
pub use document::{Report, ReportScope, Side, Stages};
pub use history::{History, LONGEST_WINDOW};
pub use latencies::{Percentiles, Timeliness, Timing};
pub use rank_load::RankLoad;
pub use sample::{ModelSample, RoleLoad, RoleSize, Sample};
pub use sampler::Sampler;
pub use tally::StageTimes;
pub use timeline::{FleetEvent, Timeline, TimelineDocument};
