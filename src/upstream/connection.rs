//! Connections to engines.
//!
//! The task that uses a connection also drives it, so a token crosses no channel between tasks.
//! Unlike a general client, this never resends a request, and dials only a checked address.

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::convert::Infallible;
use std::io;
use std::net::SocketAddr;
use std::pin::{Pin, pin};
use std::task::{Context, Poll, Waker, ready};
use std::time::{Duration, Instant};

use bytes::Bytes;
use http_body::{Body, Frame, SizeHint};
use hyper::body::Incoming;
use hyper::client::conn::http1;
use hyper_util::rt::TokioIo;
use socket2::{SockRef, TcpKeepalive};
use tokio::net::TcpStream;

use crate::json::Rope;
use crate::request::{Break, LegError};

/// vLLM closes an idle connection after 5 s.
const IDLE_LIMIT: Duration = Duration::from_secs(3);
/// A connection that closes later than this after a request was not closed for being idle.
const CLOSE_RACE: Duration = Duration::from_secs(1);
const MOST_IDLE: usize = 1024;
/// Notices a host that has vanished, in a leg that is silent for a good reason.
const KEEPALIVE: TcpKeepalive =
    TcpKeepalive::new().with_time(Duration::from_secs(10)).with_interval(Duration::from_secs(2));

type Idle = BTreeMap<SocketAddr, Vec<(Instant, Box<Connection>)>>;

thread_local! {
    /// A socket belongs to the runtime of the thread that opened it.
    static IDLE: RefCell<Idle> = RefCell::default();
}

/// Closes those of this thread that have been idle for too long.
pub fn close_idle_connections() {
    IDLE.with_borrow_mut(|idle| {
        idle.values_mut().for_each(|pool| pool.retain(|(since, _)| since.elapsed() < IDLE_LIMIT));
        idle.retain(|_, pool| !pool.is_empty());
    });
}

fn broken(error: hyper::Error) -> LegError {
    LegError::Broken(Break::Connection(error.into()))
}

pub struct LegBody(std::vec::IntoIter<Bytes>);

impl From<Rope> for LegBody {
    fn from(rope: Rope) -> Self {
        Self(rope.into_pieces().into_iter())
    }
}

impl Body for LegBody {
    type Data = Bytes;
    type Error = Infallible;

    fn poll_frame(
        mut self: Pin<&mut Self>,
        _: &mut Context,
    ) -> Poll<Option<Result<Frame<Bytes>, Infallible>>> {
        Poll::Ready(self.0.next().map(|piece| Ok(Frame::data(piece))))
    }

    fn is_end_stream(&self) -> bool {
        self.0.len() == 0
    }

    fn size_hint(&self) -> SizeHint {
        SizeHint::with_exact(self.0.as_slice().iter().map(|piece| piece.len() as u64).sum())
    }
}

pub struct Connection {
    sender: http1::SendRequest<LegBody>,
    /// `None` once the connection has closed.
    io: Option<http1::Connection<TokioIo<TcpStream>, LegBody>>,
    address: SocketAddr,
    reused: bool,
}

impl Connection {
    pub async fn open(address: SocketAddr, timeout: Duration) -> Result<Box<Self>, LegError> {
        if let Some(connection) = Self::reuse(address) {
            return Ok(connection);
        }
        let dialled = tokio::time::timeout(timeout, Box::pin(Self::dial(address))).await;
        dialled
            .unwrap_or_else(|_| Err(io::ErrorKind::TimedOut.into()))
            .map_err(LegError::Unreachable)
    }

    /// An idle connection of this thread, if one is still open.
    pub fn reuse(address: SocketAddr) -> Option<Box<Self>> {
        IDLE.with_borrow_mut(|idle| {
            let pool = idle.get_mut(&address)?;
            std::iter::from_fn(|| pool.pop()).find_map(|(since, mut connection)| {
                // This is where a connection that the engine has closed shows it.
                connection.drive(&mut Context::from_waker(Waker::noop()));
                let open = connection.io.is_some() && connection.sender.is_ready();
                (open && since.elapsed() < IDLE_LIMIT).then_some(connection)
            })
        })
    }

    async fn dial(address: SocketAddr) -> io::Result<Box<Self>> {
        let stream = TcpStream::connect(address).await?;
        stream.set_nodelay(true)?;
        SockRef::from(&stream).set_tcp_keepalive(&KEEPALIVE)?;
        let (sender, io) =
            http1::handshake(TokioIo::new(stream)).await.map_err(io::Error::other)?;
        Ok(Box::new(Self { sender, io: Some(io), address, reused: false }))
    }

    fn drive(&mut self, cx: &mut Context) {
        // Dropping `io` passes its error to whoever waits for the reply or the body.
        if self.io.as_mut().is_some_and(|io| Pin::new(io).poll(cx).is_ready()) {
            self.io = None;
        }
    }

    pub async fn send(
        mut self: Box<Self>,
        request: http::Request<LegBody>,
    ) -> Result<http::Response<EngineBody>, LegError> {
        let sent = Instant::now();
        let mut reply = pin!(self.sender.send_request(request));
        let reply = std::future::poll_fn(|cx| {
            self.drive(cx);
            reply.as_mut().poll(cx)
        });
        match reply.await {
            Ok(reply) => Ok(reply.map(|body| EngineBody { connection: Some(self), body })),
            Err(error) if self.reused && !error.is_parse() && sent.elapsed() < CLOSE_RACE => {
                // The others have been idle for longer still.
                IDLE.with_borrow_mut(|idle| idle.remove(&self.address));
                Err(LegError::Stale)
            }
            Err(error) => Err(broken(error)),
        }
    }

    fn keep(mut self: Box<Self>) {
        self.reused = true;
        IDLE.with_borrow_mut(|idle| {
            let pool = idle.entry(self.address).or_default();
            if self.io.is_some() && pool.len() < MOST_IDLE {
                pool.push((Instant::now(), self));
            }
        });
    }
}

/// Read to its end, it gives the connection back. Dropped before, it aborts the leg.
pub struct EngineBody {
    connection: Option<Box<Connection>>,
    body: Incoming,
}

impl EngineBody {
    pub fn length(&self) -> Option<u64> {
        self.body.size_hint().exact()
    }

    pub fn poll_chunk(&mut self, cx: &mut Context) -> Poll<Result<Option<Bytes>, LegError>> {
        // Only `io` fills the body, and it has this task's waker.
        let mut poll_body =
            || Pin::new(&mut self.body).poll_frame(&mut Context::from_waker(Waker::noop()));
        loop {
            let mut frame = poll_body();
            if let (Poll::Pending, Some(connection)) = (&frame, &mut self.connection) {
                connection.drive(cx);
                frame = poll_body();
            }
            return Poll::Ready(match ready!(frame).map(|frame| frame.map(Frame::into_data)) {
                Some(Ok(Ok(chunk))) => Ok(Some(chunk)),
                Some(Ok(Err(_trailers))) => continue,
                Some(Err(error)) => Err(broken(error)),
                None => {
                    self.connection.take().into_iter().for_each(Connection::keep);
                    Ok(None)
                }
            });
        }
    }

    pub async fn chunk(&mut self) -> Result<Option<Bytes>, LegError> {
        std::future::poll_fn(|cx| self.poll_chunk(cx)).await
    }
}
