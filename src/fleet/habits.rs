//! What an engine has shown of itself in its replies, which no route of its tells beforehand.

use std::collections::BTreeMap;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;

use parking_lot::Mutex;

use crate::moriio::{Host, LearntNodes};

/// Shared by all the values that stand for one instance, so the next leg goes by the last reply.
#[derive(Debug, Default)]
pub struct Habits {
    wants_key: AtomicBool,
    has_handed_off: AtomicBool,
    hands_off_checksums: AtomicBool,
    /// The DP ranks on each node, and the nodes that hand-offs have named, by their place.
    nodes: Mutex<(u32, BTreeMap<u32, Host>)>,
}

impl Habits {
    /// For an engine that may have restarted with other flags.
    pub fn forget(&self) {
        *self.nodes.lock() = Default::default();
        for habit in [&self.wants_key, &self.has_handed_off, &self.hands_off_checksums] {
            habit.store(false, Relaxed);
        }
    }

    /// It has refused a request that had no key. No other engine is sent the proxy's.
    pub fn wants_key(&self) -> bool {
        self.wants_key.load(Relaxed)
    }

    pub fn record_refusal(&self) {
        self.wants_key.store(true, Relaxed);
    }

    /// `None` until its first hand-off.
    pub fn hands_off_checksums(&self) -> Option<bool> {
        self.has_handed_off.load(Relaxed).then(|| self.hands_off_checksums.load(Relaxed))
    }

    pub fn record_node(&self, rank: u32, host: &Host, dp_size_local: u32) {
        let mut nodes = self.nodes.lock();
        if nodes.0 != dp_size_local {
            *nodes = (dp_size_local, BTreeMap::new());
        }
        nodes.1.extend(rank.checked_div(dp_size_local).map(|place| (place, host.clone())));
    }

    /// What hand-offs have shown, if that contradicts `known` or adds to it.
    pub fn nodes_beyond(&self, known: &LearntNodes) -> Option<LearntNodes> {
        let (local, hosts) = &*self.nodes.lock();
        let others: Vec<_> = (1..).map_while(|place| hosts.get(&place)).cloned().collect();
        let is_news = known.dp_size_local != Some(*local) || others.len() > known.others.len();
        (*local > 0 && is_news).then_some(LearntNodes { dp_size_local: Some(*local), others })
    }

    pub fn record_handoff(&self, has_checksums: bool) {
        if self.hands_off_checksums() != Some(has_checksums) {
            self.hands_off_checksums.store(has_checksums, Relaxed);
            self.has_handed_off.store(true, Relaxed);
        }
    }
}
