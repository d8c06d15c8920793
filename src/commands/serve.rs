//! The wiring: builds a proxy from its parts, and runs it until it is told to stop.

use std::io;
use std::net::SocketAddr;
use std::path::PathBuf;
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use tokio::net::TcpListener;
use tokio::task::JoinHandle;
use tokio_util::sync::CancellationToken;
use tokio_util::task::TaskTracker;

use super::reload::{self, ReloadInputs, ReloadMetrics};
use crate::config::{Config, LiveConfig, Settings};
use crate::moriio::Host;
use crate::placement::{LiveFleet, Placer};
use crate::proof::{CheckCounter, Prover, Sender};
use crate::server::listener::{self, Acceptor};
use crate::server::shutdown::{self, Signals};
use crate::server::tls::{self, LiveCertificate};
use crate::server::{Server, Threads, routes, sample_fleet};
use crate::sources::{self, Discovery};
use crate::state::Keeper;
use crate::telemetry::{ANNOUNCE, Telemetry};
use crate::upstream::{BufferBudget, Notifier, Upstream};

/// At shutdown, for abandoned checks to free their blocks. One of a hung rank would never end.
const CHECK_CLEANUP: Duration = Duration::from_secs(5);

#[derive(Debug, thiserror::Error)]
pub enum StartError {
    #[error("cannot start: {0}")]
    System(#[from] io::Error),
    #[error(transparent)]
    Tls(#[from] tls::TlsError),
    #[error("cannot resolve {0}")]
    Resolve(Host),
    #[error("cannot bind the discovery port {0}: {1}{cure}", cure = bind_cure(.1, "--service-discovery-port"))]
    Discovery(SocketAddr, #[source] io::Error),
    /// With the flag that sets the port.
    #[error("cannot listen on {0}: {1}{cure}", cure = bind_cure(.1, .2))]
    Listen(SocketAddr, #[source] io::Error, &'static str),
}

fn bind_cure(error: &io::Error, flag: &str) -> String {
    match error.kind() {
        io::ErrorKind::AddrInUse => {
            format!("; stop what has that port, perhaps another proxy, or choose another {flag}")
        }
        io::ErrorKind::AddrNotAvailable => "; set --host to an address of this machine".into(),
        io::ErrorKind::PermissionDenied => format!("; choose a {flag} of 1024 or more"),
        _ => String::new(),
    }
}

pub struct Proxy {
    pub server: Arc<Server>,
    pub http: SocketAddr,
    pub discovery: SocketAddr,
    signals: Signals,
    stop_accepting: CancellationToken,
    acceptor: JoinHandle<()>,
    prover: JoinHandle<()>,
}

async fn socket_address(host: &Host, port: u16) -> Result<SocketAddr, StartError> {
    let first = sources::lookup(host).await.into_iter().next();
    first.map(|ip| SocketAddr::new(ip, port)).ok_or_else(|| StartError::Resolve(host.clone()))
}

async fn listen(
    host: &Host,
    port: u16,
    flag: &'static str,
    settings: &Settings,
) -> Result<(TcpListener, SocketAddr), StartError> {
    let wanted = socket_address(host, port).await?;
    listener::bind(wanted, settings).map_err(|error| StartError::Listen(wanted, error, flag))
}

fn assemble(
    config: Arc<Config>,
    telemetry: Telemetry,
    notifier: Notifier,
    state_file: Option<PathBuf>,
) -> Arc<Server> {
    let telemetry = Arc::new(telemetry);
    let placer = Placer::new(config.scheduling());
    let fleet = LiveFleet::new(placer.clone());
    let live = LiveConfig::new(config.clone());
    let rules = live.address_rules();
    Arc::new(Server {
        keeper: state_file.map(|path| Keeper::restore(path, fleet.clone(), placer.clone())),
        upstream: Upstream::new(fleet.clone(), placer.clone(), telemetry.clone(), rules, notifier),
        fleet,
        placer,
        rejections: Arc::default(),
        telemetry,
        buffers: BufferBudget::new(config.settings.max_buffered_bytes.get()),
        token_limits: Default::default(),
        requests: TaskTracker::new(),
        stopping: OnceLock::new(),
        config: live,
    })
}

async fn start_discovery(server: &Server, zmq: &zmq::Context) -> Result<SocketAddr, StartError> {
    let config = server.config.get();
    let discovery = Discovery {
        config: server.config.clone(),
        rules: server.config.address_rules(),
        fleet: server.fleet.clone(),
        placer: server.placer.clone(),
        upstream: server.upstream.clone(),
        rejections: server.rejections.clone(),
        telemetry: server.telemetry.clone(),
    };
    let (host, port) = config.discovery_address();
    let wanted = socket_address(host, port).await?;
    sources::start(discovery, zmq, wanted).map_err(|error| StartError::Discovery(wanted, error))
}

/// The task ends after the first signal, once the blocks of its checks are freed.
fn start_prover(
    server: Arc<Server>,
    counter: CheckCounter,
    notifier: Notifier,
) -> io::Result<JoinHandle<()>> {
    let placer = server.placer.clone();
    let sender =
        Sender::start(server.config.clone(), server.fleet.clone(), placer.clone(), notifier)?;
    let prover = Arc::new(Prover { placer, sender, counter });
    Ok(tokio::spawn(prover.run(move || server.stopping.get().is_some())))
}

impl Proxy {
    pub async fn start(
        config: Arc<Config>,
        mut telemetry: Telemetry,
        reload: ReloadInputs,
        state_file: Option<PathBuf>,
    ) -> Result<Self, StartError> {
        // A stream holds up to three sockets, and the usual soft limit is 1,024.
        if let Err(error) = rlimit::increase_nofile_limit(u64::MAX) {
            tracing::warn!("cannot raise the descriptor limit: {error}");
        }
        config.warnings().iter().for_each(|warning| tracing::warn!("{warning}"));
        if let Some(advice) = config.policy_advice() {
            tracing::info!("{advice}");
        }
        let settings = &config.settings;
        let signals = Signals::listen()?;
        let certificate = tls::read(settings)?.map(LiveCertificate::new);
        let tls = certificate.clone().map(LiveCertificate::acceptor).transpose()?;
        let zmq = zmq::Context::new();
        let checks = CheckCounter::register(&mut telemetry.metrics.registry);
        let reloads = ReloadMetrics::register(&mut telemetry.metrics.registry);
        let server = assemble(config.clone(), telemetry, Notifier::start(zmq.clone())?, state_file);
        tokio::spawn(server.placer.clone().tick_while_requests_wait());
        tokio::spawn(server.placer.clone().watch_for_stalls());
        tokio::spawn(sample_fleet(server.clone()));
        let prover = start_prover(server.clone(), checks, Notifier::start(zmq.clone())?)?;
        let discovery = start_discovery(&server, &zmq).await?;

        let threads = Arc::new(Threads::start(settings.threads)?);
        let stop_accepting = CancellationToken::new();
        let accept = |routers, tls| Acceptor {
            server: server.clone(),
            threads: threads.clone(),
            routers,
            tls,
            stop: stop_accepting.clone(),
        };
        if let Some(port) = settings.prometheus_port {
            let host = &config.metrics_host();
            let (socket, address) = listen(host, port, "--prometheus-port", settings).await?;
            tokio::spawn(accept(routes::metrics_only(&server), None).run(socket));
            tracing::info!(target: ANNOUNCE, %address, "serving metrics");
        }
        let (socket, http) = listen(&settings.host, config.port(), "--port", settings).await?;
        let acceptor = tokio::spawn(accept(routes::all(&server), tls).run(socket));
        // Only now is it certain that no other proxy has this port, and so this file.
        server.keeper.clone().map(Keeper::start).transpose()?;
        reload::start(reload, server.config.clone(), certificate, reloads)?;
        tracing::info!(target: ANNOUNCE, %http, %discovery, version = env!("CARGO_PKG_VERSION"), "listening");
        Ok(Self { server, http, discovery, signals, stop_accepting, acceptor, prover })
    }

    /// Returns after a signal, once running requests have finished, or at a second signal.
    pub async fn serve(mut self) {
        self.signals.next().await;
        let drained = shutdown::drain(&self.server, self.stop_accepting, self.acceptor);
        let checks_ended = tokio::time::timeout(CHECK_CLEANUP, self.prover);
        tokio::select! {
            _ = async { tokio::join!(drained, checks_ended) } => self.server.telemetry.flush(),
            () = self.signals.next() => tracing::warn!("second signal: exiting at once"),
        }
        self.server.save_state().await;
    }
}
