//! Which rank probably holds which prefix. No I/O, and no clock of its own.

mod homes;
mod hot_prefixes;
mod prefix_index;

pub use homes::{CacheId, Homes};
pub use hot_prefixes::HotPrefixes;
pub use prefix_index::PrefixIndex;
