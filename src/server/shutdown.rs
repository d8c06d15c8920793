//! Signals, and the drain that follows the first one.

use std::io;
use std::time::{Duration, Instant};

use tokio::signal::unix::{Signal, SignalKind, signal};
use tokio::task::JoinHandle;
use tokio::time::{sleep, timeout};
use tokio_util::sync::CancellationToken;

use super::Server;

/// While a drain lasts anyway, new requests are served for this long after the delay, as a load
/// balancer may not have seen `/ready` yet.
const LATE_ARRIVALS: Duration = Duration::from_secs(5);
/// For the last bytes to reach clients.
const FLUSH_TIME: Duration = Duration::from_secs(5);

pub struct Signals([Signal; 2]);

impl Signals {
    pub fn listen() -> io::Result<Self> {
        Ok(Self([signal(SignalKind::terminate())?, signal(SignalKind::interrupt())?]))
    }

    pub async fn next(&mut self) {
        let [terminate, interrupt] = &mut self.0;
        tokio::select! {
            _ = terminate.recv() => {}
            _ = interrupt.recv() => {}
        }
    }
}

pub fn takes_new_requests(server: &Server) -> bool {
    server.stopping.get().is_none_or(|since| {
        since.elapsed() < server.config.get().settings.shutdown_delay_secs.0 + LATE_ARRIVALS
    })
}

pub async fn drain(server: &Server, stop_accepting: CancellationToken, acceptor: JoinHandle<()>) {
    server.stopping.get_or_init(Instant::now);
    tracing::info!("stopping, with {} requests to finish", server.requests.len());
    sleep(server.config.get().settings.shutdown_delay_secs.0).await;
    server.requests.close();
    let finished = async {
        // The port stays open until then, so that `/ready` can say 503.
        server.requests.wait().await;
        stop_accepting.cancel();
        let _ = timeout(FLUSH_TIME, acceptor).await;
        // Some may have come in while the port was closing.
        server.requests.wait().await;
        server.upstream.finish().await;
    };
    if timeout(server.config.get().settings.shutdown_timeout_secs.0, finished).await.is_err() {
        tracing::warn!("shutdown_timeout_secs is over: cutting {} requests", server.requests.len());
    }
}
