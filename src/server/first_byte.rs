//! Notices a connection that speaks another protocol than its port does.
//!
//! The first byte tells, and it is looked at as it is read anyway, so no connection pays a call.

use std::io;
use std::pin::Pin;
use std::task::{Context, Poll, ready};

use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};
use tokio::net::TcpStream;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Protocol {
    Http,
    Tls,
    Zmq,
}

impl Protocol {
    fn starting_with(byte: u8) -> Option<Self> {
        match byte {
            // A method.
            b'A'..=b'Z' => Some(Self::Http),
            // A handshake record.
            0x16 => Some(Self::Tls),
            // The signature of ZMTP 2 and later.
            0xff => Some(Self::Zmq),
            _ => None,
        }
    }
}

/// A stream that calls `tell` with the protocol of the first byte that it reads.
pub struct Watched<F> {
    stream: TcpStream,
    tell: Option<F>,
}

impl<F: FnOnce(Protocol)> Watched<F> {
    pub fn new(stream: TcpStream, tell: F) -> Self {
        Self { stream, tell: Some(tell) }
    }
}

impl<F: FnOnce(Protocol) + Unpin> AsyncRead for Watched<F> {
    fn poll_read(
        mut self: Pin<&mut Self>,
        cx: &mut Context,
        buffer: &mut ReadBuf,
    ) -> Poll<io::Result<()>> {
        let start = buffer.filled().len();
        ready!(Pin::new(&mut self.stream).poll_read(cx, buffer))?;
        if let Some(tell) = self.tell.take()
            && let Some(protocol) =
                buffer.filled().get(start).copied().and_then(Protocol::starting_with)
        {
            tell(protocol);
        }
        Poll::Ready(Ok(()))
    }
}

impl<F: Unpin> AsyncWrite for Watched<F> {
    fn poll_write(
        mut self: Pin<&mut Self>,
        cx: &mut Context,
        bytes: &[u8],
    ) -> Poll<io::Result<usize>> {
        Pin::new(&mut self.stream).poll_write(cx, bytes)
    }

    fn poll_write_vectored(
        mut self: Pin<&mut Self>,
        cx: &mut Context,
        slices: &[io::IoSlice],
    ) -> Poll<io::Result<usize>> {
        Pin::new(&mut self.stream).poll_write_vectored(cx, slices)
    }

    fn is_write_vectored(&self) -> bool {
        self.stream.is_write_vectored()
    }

    fn poll_flush(mut self: Pin<&mut Self>, cx: &mut Context) -> Poll<io::Result<()>> {
        Pin::new(&mut self.stream).poll_flush(cx)
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, cx: &mut Context) -> Poll<io::Result<()>> {
        Pin::new(&mut self.stream).poll_shutdown(cx)
    }
}
