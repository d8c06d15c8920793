//! Which rank probably holds which prefix. No I/O, and no clock of its own.
//!
//! Each rank has a [`RankCache`]. The other three tables cover the whole fleet.

mod holders;
mod homes;
mod hot_prefixes;
mod landmarks;
mod prefix_index;
mod rank_cache;

pub use holders::Holders;
pub use homes::{Home, Homes};
pub use hot_prefixes::HotPrefixes;
pub use rank_cache::{CacheId, RankCache};
