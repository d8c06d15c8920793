//! Remembers which instance holds each `/v1/responses` reply, and under what id.

mod note;

use std::collections::VecDeque;
use std::num::NonZeroUsize;
use std::sync::{Arc, OnceLock};
use std::thread::Thread;
use std::time::Duration;

use http::StatusCode;
use lru::LruCache;
use parking_lot::Mutex;
use tokio::sync::Notify;
use tokio::time::{Instant, timeout_at};

pub use note::ResponseNote;
use note::{Entry, Holder};

use crate::error::ApiError;
use crate::fleet::Instance;
use crate::moriio::RequestId;
use crate::openai::IdRewrite;
use crate::placement::LiveFleet;
use crate::request::Failure;
use crate::schedule::TenantId;

const REMEMBERED: NonZeroUsize = NonZeroUsize::new(100_000).unwrap();
/// The most that replicas are told of at once. It makes about 10 MB.
const MOST_TOLD: usize = 1 << 15;
/// A client can come from another replica sooner than that replica's word of its response.
const WAIT_FOR_REPLICAS: Duration = Duration::from_secs(1);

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

/// An engine says only that it has no such response. The proxy knows that it made one.
pub fn explain_loss(failure: Failure) -> Failure {
    let Failure::Engine(reply) = &failure else { return failure };
    if reply.status != StatusCode::NOT_FOUND
        || memchr::memmem::find(&reply.body, b"Response ").is_none()
    {
        return failure;
    }
    let message = "Response not found on the engine that made it. An engine keeps responses only with \
                   VLLM_ENABLE_RESPONSES_API_STORE=1, and each in one of its API servers, so it also \
                   needs --api-server-count 1.";
    ApiError::new(StatusCode::NOT_FOUND, message).about("response_id").into()
}

#[derive(Debug)]
pub struct StoredResponses {
    entries: Mutex<LruCache<String, Entry>>,
    /// The thread that tells replicas, if there are any.
    sender: OnceLock<Thread>,
    untold: Mutex<VecDeque<Entry>>,
    heard: Notify,
}

impl Default for StoredResponses {
    fn default() -> Self {
        Self {
            entries: Mutex::new(LruCache::sparse(REMEMBERED)),
            sender: OnceLock::new(),
            untold: Mutex::default(),
            heard: Notify::new(),
        }
    }
}

impl StoredResponses {
    pub fn remember(&self, public_id: &[u8], stored: Stored) {
        let Stored { instance, tenant, id, prefix, ids } = stored;
        let entry = Entry { holder: Holder::Known(instance), tenant, id, prefix, ids };
        let for_replicas = self.sender.get().map(|sender| (sender, entry.clone()));
        self.entries.lock().put(String::from_utf8_lossy(public_id).into(), entry);
        if let Some((sender, entry)) = for_replicas {
            let mut untold = self.untold.lock();
            if untold.len() >= MOST_TOLD {
                untold.pop_front();
            }
            untold.push_back(entry);
            sender.unpark();
        }
    }

    fn find(&self, public_id: &str, tenant: TenantId) -> Result<Entry, ApiError> {
        self.entries.lock().get(public_id).filter(|x| x.tenant == tenant).cloned().ok_or_else(
            || {
                let id: String = public_id.chars().take(128).collect();
                let message = format!("Response with id '{id}' not found.");
                ApiError::new(StatusCode::NOT_FOUND, message).about("response_id")
            },
        )
    }

    /// Another tenant's response takes as long to be refused as one that does not exist.
    async fn wait_for(&self, public_id: &str, tenant: TenantId) -> Result<Entry, ApiError> {
        let deadline = Instant::now() + WAIT_FOR_REPLICAS;
        loop {
            let heard = self.heard.notified();
            let found = self.find(public_id, tenant);
            let is_final =
                found.is_ok() || self.sender.get().is_none() || Instant::now() >= deadline;
            if is_final || timeout_at(deadline, heard).await.is_err() {
                return found;
            }
        }
    }

    /// `sender` is woken whenever `take_untold` has something to give.
    pub fn join_replicas(&self, sender: Thread) {
        self.sender.get_or_init(|| sender);
    }

    pub fn take_untold(&self) -> Vec<ResponseNote> {
        let untold = std::mem::take(&mut *self.untold.lock());
        untold.iter().map(ResponseNote::of).collect()
    }

    /// Those that were used last, whichever replica served them. The oldest is first.
    pub fn recap(&self) -> Vec<ResponseNote> {
        let latest: Vec<_> =
            self.entries.lock().iter().take(MOST_TOLD).map(|(_, entry)| entry.clone()).collect();
        latest.iter().rev().map(ResponseNote::of).collect()
    }

    /// A response never changes hands, so a note of one that is known is passed over.
    pub fn hear(&self, note: &ResponseNote) {
        let Some((public_id, entry)) = note.entry() else { return };
        let mut entries = self.entries.lock();
        if !entries.contains(public_id) {
            entries.put(public_id.into(), entry);
            self.heard.notify_waiters();
        }
    }

    /// Finds a response by the id that its client knows. Its instance is still in the fleet.
    pub async fn locate(
        &self,
        fleet: &LiveFleet,
        public_id: &str,
        tenant: TenantId,
    ) -> Result<Stored, ApiError> {
        let Entry { holder, tenant, id, prefix, ids } = self.wait_for(public_id, tenant).await?;
        let instance = match holder {
            Holder::Known(then) => {
                let now = fleet.read_member(&then, |member| member.instance.clone());
                // Another engine at the same address has neither the response nor, perhaps, the same version.
                now.filter(|now| now.capabilities == then.capabilities)
            }
            Holder::Named(name) => fleet.read(|x| Some(x.named(name)?.instance.clone())),
        };
        let gone = "The instance that stored this response has left the fleet.";
        let instance = instance.ok_or_else(|| ApiError::new(StatusCode::NOT_FOUND, gone))?;
        Ok(Stored { instance, tenant, id, prefix, ids })
    }
}
