//! A stored response, as one replica tells another of it.

use std::sync::Arc;

use serde::{Deserialize, Serialize};

use crate::fleet::{EngineKey, Instance};
use crate::moriio::RequestId;
use crate::openai::{IdRewrite, RESPONSE_PREFIX};
use crate::schedule::TenantId;

/// Its own, and that of the response which it continues.
const MOST_IDS: usize = 2;
const LONGEST_PUBLIC_ID: usize = 64;

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct ResponseNote {
    engine: EngineKey,
    /// A hash of the tenant's name.
    tenant: u64,
    is_prefixed: bool,
    /// As the engine and as the client know them. Its own is last.
    ids: Vec<(String, String)>,
}

#[derive(Debug, Clone)]
pub enum Holder {
    Known(Arc<Instance>),
    /// Another replica's word, which may come before the engine's first ping.
    Named(EngineKey),
}

/// A `Stored` whose instance has still to be found in the fleet.
#[derive(Debug, Clone)]
pub struct Entry {
    pub holder: Holder,
    pub tenant: TenantId,
    pub id: RequestId,
    pub prefix: &'static str,
    pub ids: IdRewrite,
}

/// It is written into replies as it is.
fn is_plain(public_id: &str) -> bool {
    public_id.len() <= LONGEST_PUBLIC_ID
        && public_id.bytes().all(|byte| byte.is_ascii_alphanumeric() || byte == b'_')
}

impl ResponseNote {
    pub(super) fn of(entry: &Entry) -> Self {
        Self {
            engine: match &entry.holder {
                Holder::Known(instance) => instance.key,
                Holder::Named(name) => *name,
            },
            tenant: entry.tenant.0,
            is_prefixed: !entry.prefix.is_empty(),
            ids: entry.ids.list(),
        }
    }

    /// With the id that its client knows. `None` if an id is not of the proxy's making.
    pub(super) fn entry(&self) -> Option<(&str, Entry)> {
        let (id, public_id) = self.ids.last().filter(|_| self.ids.len() <= MOST_IDS)?;
        let mut ids = IdRewrite::default();
        for (wire, public) in &self.ids {
            ids = ids
                .with(&RequestId::parse(wire)?, is_plain(public).then(|| public.clone())?.into());
        }
        let entry = Entry {
            holder: Holder::Named(self.engine),
            tenant: TenantId(self.tenant),
            id: RequestId::parse(id)?,
            prefix: if self.is_prefixed { RESPONSE_PREFIX } else { "" },
            ids,
        };
        Some((public_id, entry))
    }

    pub fn is_valid(&self) -> bool {
        self.entry().is_some()
    }
}
