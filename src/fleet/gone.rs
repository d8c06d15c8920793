//! The instances that have been forgotten. Operators still see them, and their drains still hold.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use super::EngineKey;
use crate::moriio::{HttpAddress, Role};

const MOST_KEPT: usize = 1024;
/// A drained one is kept until it is resumed.
const KEPT_FOR: Duration = Duration::from_secs(24 * 3600);

#[derive(Debug, Clone, Copy)]
pub struct Gone {
    pub role: Role,
    pub last_seen: Instant,
    pub drained: bool,
}

#[derive(Debug, Clone, Default)]
pub struct GoneInstances(BTreeMap<HttpAddress, Gone>);

impl GoneInstances {
    pub fn add(&mut self, address: HttpAddress, gone: Gone) {
        self.0.insert(address, gone);
        if self.0.len() > MOST_KEPT {
            let least_wanted = self.0.iter().min_by_key(|(_, x)| (x.drained, x.last_seen));
            if let Some(address) = least_wanted.map(|(address, _)| address.clone()) {
                self.0.remove(&address);
            }
        }
    }

    pub fn take(&mut self, address: &HttpAddress) -> Option<Gone> {
        self.0.remove(address)
    }

    pub fn at(&mut self, address: &HttpAddress) -> Option<&mut Gone> {
        self.0.get_mut(address)
    }

    pub fn named(&mut self, name: EngineKey) -> Option<&mut Gone> {
        self.0.iter_mut().find(|(address, _)| EngineKey::at(address) == name).map(|(_, x)| x)
    }

    pub fn roles(&self) -> impl Iterator<Item = Role> {
        self.0.values().map(|gone| gone.role)
    }

    pub fn listed(&self, now: Instant) -> impl Iterator<Item = (&HttpAddress, &Gone)> {
        self.0.iter().filter(move |(_, gone)| gone.drained || now < gone.last_seen + KEPT_FOR)
    }
}
