//! Whose a request is, and how it ranks against others.

use xxhash_rust::xxh3::xxh3_64;

/// The same for one name, through reloads and on every replica. The default is no tenant.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct TenantId(pub u64);

impl TenantId {
    pub fn of(name: &str) -> Self {
        Self(xxh3_64(name.as_bytes()))
    }
}
