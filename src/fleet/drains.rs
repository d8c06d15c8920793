//! The latest drain or resume of each engine, on whichever replica it was ordered.

use std::collections::{BTreeMap, BTreeSet};

use serde::{Deserialize, Serialize};

use super::EngineKey;
use crate::moriio::{HttpAddress, Role};

const MOST_KEPT: usize = 4096;
/// Thousands of years on. It leaves every order room for a later one.
const LATEST_STAMP: u64 = 1 << 48;

/// Of two orders with one stamp, the last here wins.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum Service {
    Resumed,
    Drained,
    /// Its streams go to other instances too.
    Emptied,
}

impl Service {
    pub fn is_drained(self) -> bool {
        self != Self::Resumed
    }
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub struct DrainOrder {
    pub engine: EngineKey,
    /// Milliseconds since 1970, or more if that is needed to follow the order before it. So a slow
    /// clock cannot lose to an order that its replica had heard of.
    stamp: u64,
    pub service: Service,
}

impl DrainOrder {
    pub fn is_valid(&self) -> bool {
        self.stamp <= LATEST_STAMP
    }
}

/// A drain, as it is kept for the next run of the proxy.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct SavedDrain {
    pub address: HttpAddress,
    pub role: Role,
    stamp: u64,
}

/// A resume is kept too, or a replica that had missed it would bring the drain back.
#[derive(Debug, Clone, Default)]
pub struct DrainOrders {
    latest: BTreeMap<EngineKey, DrainOrder>,
    /// Those in `latest` that were given here, and that replicas have not been told of.
    untold: BTreeSet<EngineKey>,
    /// Those in `latest` that an earlier run saved.
    restored: BTreeSet<EngineKey>,
}

impl DrainOrders {
    /// Notes an operator's order to this replica.
    pub fn give(&mut self, engine: EngineKey, service: Service, unix_millis: u64) -> DrainOrder {
        let next = self.latest.get(&engine).map_or(0, |order| order.stamp + 1);
        let order = DrainOrder { engine, stamp: unix_millis.max(next).min(LATEST_STAMP), service };
        self.untold.insert(engine);
        self.keep(order);
        order
    }

    /// Notes another replica's order. False unless it is later than the one that stands.
    pub fn hear(&mut self, order: DrainOrder) -> bool {
        let precedence = |order: &DrainOrder| (order.stamp, order.service);
        let is_later = self.latest.get(&order.engine).map(precedence) < Some(precedence(&order));
        if is_later {
            self.keep(order);
        }
        is_later
    }

    pub(super) fn saved(&self, address: &HttpAddress, role: Role) -> Option<SavedDrain> {
        let order = self.latest.get(&EngineKey::at(address)).filter(|x| x.service.is_drained())?;
        Some(SavedDrain { address: address.clone(), role, stamp: order.stamp })
    }

    /// It keeps its stamp, so that a resume which another replica has had since then wins.
    pub(super) fn restore(&mut self, drain: &SavedDrain) {
        let engine = EngineKey::at(&drain.address);
        self.keep(DrainOrder {
            engine,
            stamp: drain.stamp.min(LATEST_STAMP),
            service: Service::Drained,
        });
        self.restored.insert(engine);
    }

    pub fn is_restored(&self, address: &HttpAddress) -> bool {
        self.restored.contains(&EngineKey::at(address))
    }

    fn keep(&mut self, order: DrainOrder) {
        self.restored.remove(&order.engine);
        self.latest.insert(order.engine, order);
        if self.latest.len() > MOST_KEPT
            && let Some(least_wanted) = self.all().min_by_key(|x| (x.service.is_drained(), x.stamp))
        {
            self.latest.remove(&least_wanted.engine);
            self.untold.remove(&least_wanted.engine);
            self.restored.remove(&least_wanted.engine);
        }
    }

    pub fn is_drained(&self, engine: EngineKey) -> bool {
        self.latest.get(&engine).is_some_and(|order| order.service.is_drained())
    }

    pub fn all(&self) -> impl Iterator<Item = DrainOrder> {
        self.latest.values().copied()
    }

    pub fn take_untold(&mut self) -> Vec<DrainOrder> {
        let untold = std::mem::take(&mut self.untold);
        untold.iter().filter_map(|engine| self.latest.get(engine).copied()).collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_later_order_wins_in_any_order_of_arrival_and_despite_a_slow_clock() {
        let engine = EngineKey::at(&"127.0.0.1:8000".parse().unwrap());
        let both = [Service::Drained, Service::Resumed];
        for [first, second] in [both, [both[1], both[0]]] {
            let earlier = DrainOrders::default().give(engine, first, 5000);
            let mut slow = DrainOrders::default();
            slow.hear(earlier);
            let later = slow.give(engine, second, 1000);
            for arrivals in [[earlier, later], [later, earlier]] {
                let mut third = DrainOrders::default();
                for order in arrivals {
                    third.hear(order);
                }
                assert_eq!(third.is_drained(engine), second.is_drained());
            }
        }
    }
}
