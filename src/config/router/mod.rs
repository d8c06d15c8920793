//! Turns a vllm-router command line into one of ours.
//!
//! Its flags never reach clap, so they are in no help, completion, variable or file key.

mod error;
pub(super) mod line;
pub(super) mod table;
mod words;

pub use error::RouterError;
pub use line::RouterLine;
pub use table::DP_SIZES;
