//! Starts the proxy, and runs it until it is told to stop.

use std::net::SocketAddr;
use std::sync::Arc;

use tokio_util::sync::CancellationToken;

use super::listener::{self, Acceptor};
use super::shutdown::{self, Signals};
use super::threads::Threads;
use super::{routes, tls};
use crate::app::App;
use crate::config::Config;
use crate::discovery;
use crate::dispatch::Notifier;
use crate::moriio::Host;
use crate::telemetry::{ANNOUNCE, Telemetry};

pub struct Proxy {
    pub app: Arc<App>,
    pub http: SocketAddr,
    pub discovery: SocketAddr,
    signals: Signals,
    stop_accepting: CancellationToken,
    acceptor: tokio::task::JoinHandle<()>,
}

async fn socket_address(host: &Host, port: u16) -> Result<SocketAddr, String> {
    let first = discovery::lookup(host).await.into_iter().next();
    first.map(|ip| SocketAddr::new(ip, port)).ok_or_else(|| format!("cannot resolve {host}"))
}

impl Proxy {
    pub async fn start(config: Arc<Config>, telemetry: Telemetry) -> Result<Self, String> {
        // A stream holds up to three sockets, and the usual soft limit is 1,024.
        if let Err(error) = rlimit::increase_nofile_limit(u64::MAX) {
            tracing::warn!("cannot raise the descriptor limit: {error}");
        }
        config.warnings().iter().for_each(|warning| tracing::warn!("{warning}"));
        if let Some(advice) = config.policy_advice() {
            tracing::info!("{advice}");
        }
        let failed = |error: std::io::Error| format!("cannot start: {error}");
        let (settings, zmq) = (&config.settings, zmq::Context::new());
        let signals = Signals::listen().map_err(failed)?;
        let tls = settings.tls_cert.as_ref().zip(settings.tls_key.as_ref());
        let tls = tls.map(|(cert, key)| tls::acceptor(cert, key)).transpose()?;
        let app =
            App::new(config.clone(), telemetry, Notifier::start(zmq.clone()).map_err(failed)?);
        tokio::spawn(app.placer.clone().tick_while_requests_wait());

        let (host, port) = config.discovery_address();
        let wanted = socket_address(host, port).await?;
        let discovery = discovery::start(&app, &zmq, wanted)
            .map_err(|error| format!("cannot bind the discovery port {wanted}: {error}"))?;
        if app.rules.is_open() && !discovery.ip().is_loopback() {
            tracing::warn!(
                "discovery is open to everyone: any host that reaches {discovery} can receive prompts and keys. See --allow-instance"
            );
        }

        let threads = Arc::new(Threads::start(settings.threads).map_err(failed)?);
        let stop_accepting = CancellationToken::new();
        let accept = |router, tls| Acceptor {
            app: app.clone(),
            threads: threads.clone(),
            router,
            tls,
            stop: stop_accepting.clone(),
        };
        if let Some(port) = settings.prometheus_port {
            let host = settings.prometheus_host.as_ref().unwrap_or(&settings.host);
            let (socket, address) = listener::bind(socket_address(host, port).await?, settings)?;
            tokio::spawn(accept(routes::metrics_only(&app), None).run(socket));
            tracing::info!(target: ANNOUNCE, %address, "serving metrics");
        }
        let (socket, http) =
            listener::bind(socket_address(&settings.host, config.port()).await?, settings)?;
        let acceptor = tokio::spawn(accept(routes::all(&app), tls).run(socket));
        tracing::info!(target: ANNOUNCE, %http, %discovery, version = env!("CARGO_PKG_VERSION"), "listening");
        Ok(Self { app, http, discovery, signals, stop_accepting, acceptor })
    }

    /// Returns after a signal, once running requests have finished, or at a second signal.
    pub async fn serve(mut self) {
        self.signals.next().await;
        tokio::select! {
            () = shutdown::drain(&self.app, self.stop_accepting, self.acceptor) => self.app.telemetry.flush(),
            () = self.signals.next() => tracing::warn!("second signal: exiting at once"),
        }
    }
}
