//! How replicas name an engine to each other.

use serde::{Deserialize, Serialize};
use xxhash_rust::xxh3::xxh3_64;

use super::Instance;
use crate::moriio::HttpAddress;

/// A hash of its HTTP address. It can be matched with a member of the fleet, but never dialled.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct EngineName(u64);

impl EngineName {
    pub fn at(address: &HttpAddress) -> Self {
        Self(xxh3_64(address.to_string().as_bytes()))
    }

    pub fn of(instance: &Instance) -> Self {
        Self(xxh3_64(instance.authority.as_bytes()))
    }
}
