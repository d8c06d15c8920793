//! The bodies of requests that seem to kill engines.

use std::num::NonZeroUsize;
use std::time::{Duration, Instant};

use lru::LruCache;
use parking_lot::Mutex;
use xxhash_rust::xxh3::xxh3_128;

use crate::request::MOST_DEATHS;

const MOST_QUARANTINED: NonZeroUsize = NonZeroUsize::new(4096).unwrap();

/// Longer than any client library goes on retrying.
const QUARANTINE: Duration = Duration::from_secs(600);

/// Clients send a failed request again by themselves, and each time it would kill two more.
pub struct Quarantine(Mutex<LruCache<u128, Strikes>>);

/// The attempts of one body that have coincided with a death.
struct Strikes {
    count: usize,
    until: Instant,
}

impl Default for Quarantine {
    fn default() -> Self {
        Self(Mutex::new(LruCache::sparse(MOST_QUARANTINED)))
    }
}

impl Quarantine {
    pub fn add(&self, body: &[u8], strikes: usize, now: Instant) {
        let hash = xxh3_128(body);
        let mut bodies = self.0.lock();
        let earlier = bodies.peek(&hash).filter(|x| now < x.until).map_or(0, |x| x.count);
        bodies.put(hash, Strikes { count: earlier + strikes, until: now + QUARANTINE });
    }

    /// One attempt can meet two deaths, as when a node with both its engines fails. That is no proof.
    pub fn holds(&self, body: &[u8], now: Instant) -> bool {
        let mut bodies = self.0.lock();
        while bodies.peek_lru().is_some_and(|(_, strikes)| strikes.until <= now) {
            bodies.pop_lru();
        }
        if bodies.is_empty() {
            return false;
        }
        drop(bodies);
        let hash = xxh3_128(body);
        self.0.lock().peek(&hash).is_some_and(|strikes| strikes.count >= MOST_DEATHS)
    }
}
