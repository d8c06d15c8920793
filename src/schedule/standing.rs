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

#[derive(Debug, Clone, Copy, PartialEq)]
pub struct Standing {
    /// As in vLLM, the lowest goes first.
    pub priority: i32,
    pub tenant: TenantId,
    pub weight: f64,
    /// Names the request, if this is one of several sequences of it.
    pub batch: Option<u64>,
}

impl Default for Standing {
    fn default() -> Self {
        Self { priority: 0, tenant: TenantId::default(), weight: 1.0, batch: None }
    }
}
