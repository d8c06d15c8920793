//! The ZMQ ROUTER that engines ping and replicas send hints to, read on a thread of its own.

use std::io;
use std::net::SocketAddr;

use tokio::sync::mpsc;

use super::gate::{self, Message};
use super::link::HintReceiver;
use crate::fleet::AddressRules;

/// libzmq drops the connection of a larger message without a word. Smaller ones that are over
/// `max_ping_bytes` get a warning.
const LARGEST_FRAME: i64 = 1 << 20;
const MOST_FRAMES: usize = 4;
const BACKLOG: usize = 64;

/// With the name of its connection.
fn receive(router: &zmq::Socket) -> zmq::Result<(zmq::Message, Message)> {
    let mut message = Message { sender: None, frames: Vec::new() };
    let identity = router.recv_msg(0)?;
    let mut more = identity.get_more();
    while more {
        let mut frame = router.recv_msg(0)?;
        more = frame.get_more();
        message.sender = frame.gets("Peer-Address").and_then(|address| address.parse().ok());
        if !frame.is_empty() && message.frames.len() < MOST_FRAMES {
            message.frames.push(frame.to_vec());
        }
    }
    Ok((identity, message))
}

/// Hints are taken on this thread, so that they take no place in the backlog of pings.
fn next_ping(router: &zmq::Socket, receiver: &mut Option<HintReceiver>) -> zmq::Result<Message> {
    loop {
        let (identity, message) = receive(router)?;
        let Some(body) = HintReceiver::body_of(&message.frames) else { return Ok(message) };
        if let Some(answer) = receiver.as_mut().and_then(|x| x.receive(message.sender, body)) {
            // A peer that misses this asks again.
            let _ = router.send_multipart([&identity[..], &answer], zmq::DONTWAIT);
        }
    }
}

pub fn listen(
    zmq: &zmq::Context,
    address: SocketAddr,
    rules: &AddressRules,
    mut receiver: Option<HintReceiver>,
) -> io::Result<(SocketAddr, mpsc::Receiver<Message>)> {
    let router = zmq.socket(zmq::ROUTER)?;
    router.set_ipv6(address.is_ipv6())?;
    router.set_maxmsgsize(LARGEST_FRAME)?;
    router.set_rcvhwm(BACKLOG as i32)?;
    router.set_sndhwm(BACKLOG as i32)?;
    router.set_linger(0)?;
    // Or a node that lost power would hold its connection for good.
    router.set_tcp_keepalive(1)?;
    let (sender, pings) = mpsc::channel(BACKLOG);
    gate::guard(zmq, &router, rules.clone(), sender.clone())?;
    router.bind(&format!("tcp://{address}"))?;
    let endpoint = router.get_last_endpoint()?.unwrap_or_default();
    let port = endpoint.rsplit(':').next().and_then(|port| port.parse().ok());

    std::thread::Builder::new().name("discovery".into()).spawn(move || {
        loop {
            match next_ping(&router, &mut receiver).map(|message| sender.blocking_send(message)) {
                Ok(Ok(())) | Err(zmq::Error::EINTR) => {}
                Ok(Err(_)) | Err(zmq::Error::ETERM) => return,
                Err(error) => tracing::warn!("cannot read a ping: {error}"),
            }
        }
    })?;
    Ok((SocketAddr::new(address.ip(), port.unwrap_or(address.port())), pings))
}
