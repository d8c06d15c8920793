//! Turns away senders outside the allow list at the ZMQ handshake.
//!
//! libzmq buffers a message of endless frames without limit, so checking whole messages is too late.

use std::io;
use std::net::IpAddr;

use tokio::sync::mpsc;

use crate::fleet::AddressRules;

/// Where libzmq looks for an authenticator. RFC 27 gives the frames.
const ZAP_ENDPOINT: &str = "inproc://zeromq.zap.01";
/// "Temporary", because a sender that is refused for good never reconnects, and an engine would
/// then have to be restarted after the list is corrected.
const REFUSED: &[u8] = b"300";

#[derive(Debug)]
pub struct Message {
    pub sender: Option<IpAddr>,
    /// Without the identity and any empty delimiter.
    pub frames: Vec<Vec<u8>>,
}

/// Reports each refusal to `intake` as an empty message, which it rejects and logs.
pub fn guard(
    zmq: &zmq::Context,
    router: &zmq::Socket,
    rules: AddressRules,
    intake: mpsc::Sender<Message>,
) -> io::Result<()> {
    let handler = zmq.socket(zmq::REP)?;
    handler.bind(ZAP_ENDPOINT)?;
    router.set_zap_domain("discovery")?;
    let answer = move || -> zmq::Result<()> {
        let request = handler.recv_multipart(0)?;
        let frame = |index: usize| request.get(index).map_or(&[][..], Vec::as_slice);
        let sender: Option<IpAddr> = String::from_utf8_lossy(frame(3)).parse().ok();
        let allowed = sender.is_some_and(|ip| rules.check(ip).is_ok());
        if !allowed {
            let _ = intake.try_send(Message { sender, frames: Vec::new() });
        }
        handler.send_multipart(
            [frame(0), frame(1), if allowed { b"200" } else { REFUSED }, b"", b"", b""],
            0,
        )
    };
    std::thread::Builder::new()
        .name("gate".into())
        .spawn(move || while answer() != Err(zmq::Error::ETERM) {})?;
    Ok(())
}
