mod client;
mod fleet;
pub mod generated;
mod process;
mod reason;

use std::time::{Duration, Instant};

pub use client::{Answer, completion, expected, fresh_prompt, merged};
pub use fleet::{Fleet, MODES, READ, WRITE, decode, prefill};
pub use process::{Proxy, command, run};

/// Only a failing test waits this long.
pub const PATIENCE: Duration = Duration::from_secs(60);

pub async fn eventually(what: &str, mut condition: impl AsyncFnMut() -> bool) {
    let began = Instant::now();
    while !condition().await {
        assert!(began.elapsed() < PATIENCE, "gave up waiting until {what}");
        tokio::time::sleep(Duration::from_millis(10)).await;
    }
}

/// An address of 127.0.0.0/8 that no other test has, so that no test takes another's ports.
pub fn own_loopback() -> std::net::IpAddr {
    let bytes = uuid::Uuid::new_v4().into_bytes();
    [127, bytes[0].max(1), bytes[1], bytes[2].clamp(1, 254)].into()
}
