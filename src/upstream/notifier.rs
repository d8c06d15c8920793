//! Sends frames to connectors' notify ports, from a thread that owns the sockets.

use std::collections::HashMap;
use std::collections::hash_map::Entry;
use std::io;
use std::net::SocketAddr;
use std::sync::mpsc::{self, Receiver, RecvTimeoutError, SyncSender};
use std::time::{Duration, Instant};

use crate::dealer::{Delivery, dealer};

const BACKLOG: usize = 65_536;
/// Below libzmq's limit of 1,023.
const MOST_SOCKETS: usize = 700;
/// Closing a socket drops its unsent frames, which must never reach an engine's next life.
const KEEP_SOCKET: Duration = Duration::from_secs(2);

pub struct Notifier(SyncSender<(Vec<SocketAddr>, Vec<u8>)>);

impl Notifier {
    /// How long a frame is given to leave. The process outlives its last one by this much.
    pub const FLIGHT_TIME: Duration = Duration::from_millis(200);

    pub fn start(zmq: zmq::Context) -> io::Result<Self> {
        let (sender, receiver) = mpsc::sync_channel(BACKLOG);
        std::thread::Builder::new()
            .name("notifier".into())
            .spawn(move || deliver(&zmq, &receiver))?;
        Ok(Self(sender))
    }

    /// There is no reply, so nothing shows that a frame has arrived.
    pub fn send(&self, endpoints: Vec<SocketAddr>, frame: Vec<u8>) {
        if self.0.try_send((endpoints, frame)).is_err() {
            tracing::warn!("dropped a frame that frees blocks: {BACKLOG} are waiting to be sent");
        }
    }
}

fn deliver(zmq: &zmq::Context, frames: &Receiver<(Vec<SocketAddr>, Vec<u8>)>) {
    let mut sockets: HashMap<SocketAddr, (zmq::Socket, Instant)> = HashMap::new();
    loop {
        let next = frames.recv_timeout(KEEP_SOCKET / 2);
        sockets.retain(|_, (_, used)| used.elapsed() < KEEP_SOCKET);
        let (endpoints, frame) = match next {
            Ok(next) => next,
            Err(RecvTimeoutError::Timeout) => continue,
            Err(RecvTimeoutError::Disconnected) => return,
        };
        for endpoint in endpoints {
            if sockets.len() >= MOST_SOCKETS {
                std::thread::sleep(Notifier::FLIGHT_TIME);
                sockets.clear();
            }
            let socket = match sockets.entry(endpoint) {
                Entry::Occupied(known) => Ok(known.into_mut()),
                Entry::Vacant(new) => {
                    dealer(zmq, endpoint, Delivery::Queued).map(|x| new.insert((x, Instant::now())))
                }
            };
            let sent = socket.and_then(|(socket, used)| {
                *used = Instant::now();
                socket.send(&frame, zmq::DONTWAIT)
            });
            if let Err(error) = sent {
                tracing::warn!("cannot notify {endpoint}: {error}");
            }
        }
    }
}
