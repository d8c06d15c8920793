//! The ZMQ socket that sends frames, to an engine or to another replica.

use std::net::{IpAddr, SocketAddr};

const UNSENT_MESSAGES: i32 = 4096;
/// Nothing is expected back, so this only bounds what a peer can make libzmq buffer.
const LARGEST_FRAME: i64 = 1 << 20;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Delivery {
    /// Messages wait for the connection.
    Queued,
    /// Messages are refused while there is none, so that none arrives stale. The connection is
    /// made from this address if it is a specific one, since replicas know each other by theirs.
    IfConnected { from: IpAddr },
}

/// A socket that sends to `address`, and forgets unsent messages when it is dropped.
pub fn dealer(
    zmq: &zmq::Context,
    address: SocketAddr,
    delivery: Delivery,
) -> zmq::Result<zmq::Socket> {
    let dealer = zmq.socket(zmq::DEALER)?;
    dealer.set_ipv6(address.is_ipv6())?;
    dealer.set_linger(0)?;
    dealer.set_immediate(delivery != Delivery::Queued)?;
    dealer.set_sndhwm(UNSENT_MESSAGES)?;
    dealer.set_tcp_keepalive(1)?;
    dealer.set_rcvhwm(1)?;
    dealer.set_maxmsgsize(LARGEST_FRAME)?;
    let source = match delivery {
        Delivery::IfConnected { from }
            if !from.is_unspecified() && from.is_ipv4() == address.is_ipv4() =>
        {
            format!("{};", SocketAddr::new(from, 0))
        }
        _ => String::new(),
    };
    dealer.connect(&format!("tcp://{source}{address}"))?;
    Ok(dealer)
}
