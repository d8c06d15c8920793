//! What each rank has to do, how fast it works and what it holds. Only the [`Ledger`] changes it.

mod appends;
mod batch_limit;
mod booking;
mod decode;
mod delay_budget;
mod latency;
mod ledger;
mod misses;
mod prefill;
mod ranks;
mod throughput;
mod token_scales;
mod token_times;

pub use booking::{Append, Booking};
pub use decode::{DecodeLoad, DecodeRank};
pub use latency::PromptWork;
pub use ledger::Ledger;
pub use prefill::{PrefillLoad, PrefillRank};
pub use ranks::Rank;
pub use token_times::GenerationSums;
