//! Accepts connections and serves HTTP on them.

use std::io;
use std::net::SocketAddr;
use std::sync::{Arc, Once};
use std::time::Duration;

use futures_util::TryFutureExt;
use http::HeaderValue;
use http::header::CONNECTION;
use hyper::server::conn::http1;
use hyper_util::rt::{TokioIo, TokioTimer};
use hyper_util::server::graceful::{GracefulShutdown, Watcher};
use socket2::{Domain, Socket, TcpKeepalive, Type};
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::net::{TcpListener, TcpStream};
use tokio_rustls::TlsAcceptor;
use tokio_util::sync::CancellationToken;
use tower_service::Service;

use super::Server;
use super::client::Caller;
use super::routes::Routers;
use super::threads::Threads;
use crate::config::Settings;
use crate::sources::Refusal;

const PAUSE_AFTER_ERROR: Duration = Duration::from_millis(100);
/// The first bytes of two other protocols.
const ZMQ_SIGNATURE: u8 = 0xff;
const TLS_HANDSHAKE: u8 = 0x16;

pub fn bind(address: SocketAddr, settings: &Settings) -> io::Result<(TcpListener, SocketAddr)> {
    let socket = Socket::new(Domain::for_address(address), Type::STREAM, None)?;
    socket.set_reuse_address(true)?;
    socket.set_nonblocking(true)?;
    // Accepted sockets inherit these.
    socket.set_tcp_nodelay(true)?;
    socket.set_tcp_keepalive(&TcpKeepalive::new().with_time(Duration::from_secs(60)))?;
    socket.bind(&address.into())?;
    socket.listen(settings.listen_backlog.get().try_into().unwrap_or(i32::MAX))?;
    let listener = TcpListener::from_std(socket.into())?;
    listener.local_addr().map(|bound| (listener, bound))
}

/// Ends the connection of a client that has stopped reading. It is set on each connection, and not
/// inherited from the listener, as a reload can change it.
#[cfg(target_os = "linux")]
fn limit_unread_time(stream: &TcpStream, settings: &Settings) {
    let timeout = settings.stream_idle_timeout_secs.0.min(Duration::from_secs(86_400));
    // It fails only on a socket that is already of no use, which the first read finds too.
    let _ = socket2::SockRef::from(stream).set_tcp_user_timeout(Some(timeout));
}

pub struct Acceptor {
    pub server: Arc<Server>,
    pub threads: Arc<Threads>,
    pub routers: Routers,
    pub tls: Option<TlsAcceptor>,
    pub stop: CancellationToken,
}

impl Acceptor {
    /// Once stopped, returns when every connection has finished its request and closed.
    pub async fn run(self, listener: TcpListener) {
        let this = Arc::new(self);
        let open = GracefulShutdown::new();
        let mut failing = false;
        while let Some(accepted) = this.stop.run_until_cancelled(listener.accept()).await {
            match accepted.and_then(|(stream, caller)| Ok((stream.into_std()?, caller))) {
                Ok((stream, caller)) => {
                    failing = false;
                    this.threads.spawn(|count| {
                        this.clone().serve(stream, Caller(caller.ip()), open.watcher(), count)
                    });
                }
                Err(error) if error.kind() == io::ErrorKind::ConnectionAborted => {}
                // Out of descriptors, most likely. The connection waits in the backlog.
                Err(error) => {
                    if !std::mem::replace(&mut failing, true) {
                        tracing::warn!("cannot accept connections: {error}");
                    }
                    tokio::time::sleep(PAUSE_AFTER_ERROR).await;
                }
            }
        }
        drop(listener);
        open.shutdown().await;
    }

    async fn serve(
        self: Arc<Self>,
        stream: std::net::TcpStream,
        caller: Caller,
        watcher: Watcher,
        _count: Arc<()>,
    ) {
        let Ok(stream) = TcpStream::from_std(stream) else { return };
        #[cfg(target_os = "linux")]
        limit_unread_time(&stream, &self.server.config.get().settings);
        let (mut first_byte, patience) =
            ([0], self.server.config.get().settings.client_timeout_secs.0);
        tokio::select! {
            biased;
            _ = stream.peek(&mut first_byte) => {}
            () = tokio::time::sleep(patience) => return,
            () = self.stop.cancelled() => return,
        }
        self.check_protocol(first_byte[0], caller);
        let Some(tls) = &self.tls else { return self.http(stream, caller, watcher).await };
        // Boxed, so that plain connections do not pay for its size.
        let secure = Box::pin(async {
            let handshake = tokio::time::timeout(patience, tls.accept(stream));
            if let Ok(Ok(stream)) = handshake.await {
                self.http(stream, caller, watcher).await;
            }
        });
        secure.await;
    }

    /// Such a caller cannot be answered in its own protocol, so the operator is told.
    fn check_protocol(&self, first_byte: u8, Caller(ip): Caller) {
        static WRONG_SCHEME: Once = Once::new();
        let advice = match (first_byte, self.tls.is_some()) {
            (ZMQ_SIGNATURE, _) => {
                self.server.telemetry.metrics.rejected_pings.inc();
                return self.server.rejections.lock().drop_ping(Some(ip), &Refusal::WrongPort);
            }
            (b'A'..=b'Z', true) => "plain HTTP to a port that serves TLS; use https://",
            (TLS_HANDSHAKE, false) => {
                "TLS to a port that serves plain HTTP; use http://, or set --tls-cert and --tls-key"
            }
            _ => return,
        };
        WRONG_SCHEME.call_once(|| tracing::warn!("{ip} spoke {advice}"));
    }

    fn http<S>(
        self: &Arc<Self>,
        stream: S,
        caller: Caller,
        watcher: Watcher,
    ) -> impl Future<Output = ()> + use<S>
    where
        S: AsyncRead + AsyncWrite + Unpin + Send + 'static,
    {
        let this = self.clone();
        let service = hyper::service::service_fn(move |mut request: http::Request<_>| {
            request.extensions_mut().insert(caller);
            let server = this.server.clone();
            let mut router = this.routers.for_request(&server.config.get(), &request);
            let response = router.call(request).map_ok(move |mut response| {
                if server.stopping.get().is_some() {
                    response.headers_mut().insert(CONNECTION, HeaderValue::from_static("close"));
                }
                response
            });
            Box::pin(response)
        });
        let connection = http1::Builder::new()
            .timer(TokioTimer::new())
            .header_read_timeout(self.server.config.get().settings.client_timeout_secs.0)
            .serve_connection(TokioIo::new(stream), service);
        // Port probes and clients that leave are routine.
        futures_util::FutureExt::map(watcher.watch(connection), drop)
    }
}
