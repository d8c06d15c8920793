//! Remembers which instance holds each `/v1/responses` reply, and under what id.

use std::num::NonZeroUsize;
use std::sync::Arc;

use http::StatusCode;
use lru::LruCache;
use parking_lot::Mutex;

use super::Upstream;
use crate::error::ApiError;
use crate::fleet::Instance;
use crate::moriio::RequestId;
use crate::openai::IdRewrite;
use crate::schedule::TenantId;

const REMEMBERED: NonZeroUsize = NonZeroUsize::new(100_000).unwrap();

#[derive(Debug, Clone)]
pub struct Stored {
    pub instance: Arc<Instance>,
    /// To any other, it does not exist.
    pub tenant: TenantId,
    pub id: RequestId,
    /// What the engine put before `id`.
    pub prefix: &'static str,
    /// Covers this response's id, and that of the one which it continues.
    pub ids: IdRewrite,
}

impl Stored {
    /// The id under which the engine stored it.
    pub fn name(&self) -> String {
        format!("{}{}", self.prefix, self.id)
    }
}

impl Upstream {
    /// Finds a response by the id that its client knows. Its instance is still in the fleet.
    pub fn stored_response(&self, public_id: &str, tenant: TenantId) -> Result<Stored, ApiError> {
        let stored = self.stored.find(public_id, tenant)?;
        let current = self.fleet.read_member(&stored.instance, |member| member.instance.clone());
        // Another engine at the same address has neither the response nor, perhaps, the same version.
        let same = current.filter(|now| now.capabilities == stored.instance.capabilities);
        let gone = "The instance that stored this response has left the fleet.";
        let instance = same.ok_or_else(|| ApiError::new(StatusCode::NOT_FOUND, gone))?;
        Ok(Stored { instance, ..stored })
    }
}

#[derive(Debug)]
pub struct StoredResponses(Mutex<LruCache<String, Stored>>);

impl Default for StoredResponses {
    fn default() -> Self {
        Self(Mutex::new(LruCache::sparse(REMEMBERED)))
    }
}

impl StoredResponses {
    pub fn remember(&self, public_id: &[u8], stored: Stored) {
        self.0.lock().put(String::from_utf8_lossy(public_id).into(), stored);
    }

    fn find(&self, public_id: &str, tenant: TenantId) -> Result<Stored, ApiError> {
        self.0.lock().get(public_id).filter(|x| x.tenant == tenant).cloned().ok_or_else(|| {
            let id: String = public_id.chars().take(128).collect();
            let message = format!(
                "Response with id '{id}' not found. Only the replica that served it knows it."
            );
            ApiError::new(StatusCode::NOT_FOUND, message).about("response_id")
        })
    }
}
