//! Counts the requests whose key was refused, and logs them without a flood.

use std::net::IpAddr;
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use prometheus_client::metrics::counter::Counter;
use prometheus_client::registry::Registry;

use super::series::add;

const LOG_EVERY: Duration = Duration::from_secs(10);

pub struct RefusedKeys {
    count: Counter,
    logged: Mutex<Option<Instant>>,
}

impl RefusedKeys {
    pub(super) fn new(registry: &mut Registry) -> Self {
        let help = "Requests with a missing or wrong key";
        Self {
            count: add(registry, "refused_keys", help, Counter::default()),
            logged: Mutex::default(),
        }
    }

    pub fn count(&self) -> u64 {
        self.count.get()
    }

    pub fn record(&self, caller: Option<IpAddr>) {
        let total = self.count.inc() + 1;
        let mut logged = self.logged.lock();
        if logged.is_none_or(|then| then.elapsed() >= LOG_EVERY) {
            *logged = Some(Instant::now());
            let client = caller.map(|address| address.to_canonical().to_string());
            tracing::warn!(client, total, "refused a request with a missing or wrong API key");
        }
    }
}
