//! Which rank probably holds which prefix. No I/O, and no clock of its own.
//!
//! A prefill rank has a [`RankCache`], and a decode rank a [`DecodeCache`] and its
//! [`SharedOpenings`]. The other tables cover the whole fleet.

mod conversations;
mod decode_cache;

mod homes;
mod hot_prefixes;
mod landmarks;
mod prefix_index;
mod rank_cache;
mod seen;
mod shared_openings;

pub use conversations::{Conversations, FEWEST_BLOCKS, Head, PromptHistory};
pub use decode_cache::{DecodeCache, Hold};

pub use homes::{CacheId, Homes};
pub use hot_prefixes::HotPrefixes;
pub use prefix_index::{capacity, first_unmatched};
pub use rank_cache::RankCache;
pub use seen::SeenPrefixes;
pub use shared_openings::SharedOpenings;
