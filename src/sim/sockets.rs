//! An engine's ZMQ side: its pings, and the notify port of each rank.

use std::collections::HashMap;
use std::io;
use std::net::SocketAddr;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Instant;

use serde_json::{Value, json};

use super::Spec;
use super::connector::ConnectorError;
use super::life::EngineRun;

const POLL_MILLIS: i64 = 20;

/// Sockets with their DP ranks.
pub type Listeners = Vec<(u32, zmq::Socket)>;

fn socket(
    zmq: &zmq::Context,
    kind: zmq::SocketType,
    address: SocketAddr,
) -> zmq::Result<zmq::Socket> {
    let socket = zmq.socket(kind)?;
    socket.set_ipv6(address.is_ipv6())?;
    socket.set_linger(0)?;
    let endpoint = format!("tcp://{address}");
    if kind == zmq::ROUTER { socket.bind(&endpoint) } else { socket.connect(&endpoint) }?;
    Ok(socket)
}

pub fn bind(zmq: &zmq::Context, spec: &Spec, base: u16) -> zmq::Result<Listeners> {
    let ranks = (0..spec.dp).flat_map(|dp| (0..spec.tp).map(move |tp| (dp, tp)));
    let listen = |(dp, tp): (u32, u32)| {
        let host = spec.hosts[(dp / spec.dp_local()) as usize];
        let offset = dp % spec.dp_local() * spec.tp + tp;
        Ok((dp, socket(zmq, zmq::ROUTER, SocketAddr::new(host, base + offset as u16))?))
    };
    ranks.map(listen).collect()
}

/// Any other message ends the real listener for good.
fn answer_handshakes(life: &EngineRun, socket: &zmq::Socket) {
    while let Ok(frames) = socket.recv_multipart(zmq::DONTWAIT) {
        if frames[1..] != [b"get_meta_msg"] {
            return life.fabric.nodes().crash(life.number, "a bad handshake".into());
        }
        for reply in [json!({"engine_id": "a", "block_len": life.spec.block_bytes()}), json!({})] {
            let reply = rmp_serde::to_vec(&reply).unwrap_or_default();
            let _ = socket.send_multipart([&frames[0][..], b"", &reply], 0);
        }
    }
}

pub fn ping(spec: &Spec, http: u16, handshake: u16, notify: u16) -> Value {
    let role = if spec.prefill { "P" } else { "D" };
    let host = spec.head();
    let mut ping = match spec.minor {
        ..=19 => {
            json!({"type": "register", "role": role, "index": "1", "handshake_port": handshake, "notify_port": notify,
            "request_address": format!("http://{host}:{http}/v1/completions")})
        }
        _ => json!({"type": role, "http_address": format!("{host}:{http}"),
            "zmq_address": format!("host:{host},handshake:{handshake},notify:{notify}")}),
    };
    ping["dp_size"] = spec.dp.into();
    ping["tp_size"] = spec.tp.into();
    ping["transfer_mode"] = if spec.read { "READ" } else { "WRITE" }.into();
    if spec.pings_its_hosts {
        ping["node_hosts"] = spec.host_list().into();
    }
    ping
}

/// The transfer that a frame is about, or why it ends the listener.
fn parse_frame(spec: &Spec, frame: &[u8]) -> Result<String, ConnectorError> {
    let message: Value = rmp_serde::from_slice(frame).unwrap_or_default();
    let known = match message["type"].as_str() {
        Some("release") => spec.prefill && spec.minor >= 24,
        Some("write_failed") => !spec.prefill && spec.minor >= 33,
        _ if frame.starts_with(b"tx") && spec.prefill && spec.minor >= 23 => {
            return Ok(String::from_utf8_lossy(frame).into());
        }
        _ => false,
    };
    let transfer = message["transfer_id"].as_str().filter(|_| known);
    transfer
        .map(Into::into)
        .ok_or_else(|| ConnectorError::UnknownFrame { minor: spec.minor, frame: frame.into() })
}

fn handle_frame(life: &EngineRun, rank: u32, transfer: &str) {
    let mut nodes = life.fabric.nodes();
    if !life.spec.prefill {
        return nodes.end_write(life.number, transfer, None);
    }
    match nodes.get(life.number).and_then(|node| node.held.get(transfer)).map(|held| held.rank) {
        Some(owner) if owner != rank => {}
        None if life.spec.minor <= 27 => {
            nodes.crash(life.number, "a release for a freed request".into())
        }
        _ => nodes.release(life.number, transfer),
    }
}

pub fn serve(
    zmq: &zmq::Context,
    life: &Arc<EngineRun>,
    mut listeners: Listeners,
    mut handshakes: Listeners,
    proxy: SocketAddr,
    ping: &Value,
) -> io::Result<std::thread::JoinHandle<()>> {
    let dealer = socket(zmq, zmq::DEALER, proxy)?;
    let life = life.clone();
    let ping = rmp_serde::to_vec(ping).map_err(io::Error::other)?;
    let mut next_ping = Instant::now();
    // Blocks are freed only when every TP rank has heard, so frames are counted for each DP rank
    // and transfer.
    let mut heard = HashMap::<(u32, String), u32>::new();
    std::thread::Builder::new().name("sim".into()).spawn(move || {
        while life.fabric.nodes().alive.contains_key(&life.number) {
            if Instant::now() >= next_ping && !life.pings_stalled.load(Relaxed) {
                let _ = dealer.send(&ping, zmq::DONTWAIT);
                next_ping = Instant::now() + life.spec.ping_every;
            }
            let mut items: Vec<_> =
                listeners.iter().map(|(_, socket)| socket.as_poll_item(zmq::POLLIN)).collect();
            let _ = zmq::poll(&mut items, POLL_MILLIS);
            if life.has_lost_nodes.load(Relaxed) {
                for sockets in [&mut listeners, &mut handshakes] {
                    sockets.retain(|(rank, _)| *rank < life.spec.dp_local());
                }
            }
            handshakes.iter().for_each(|(_, socket)| answer_handshakes(&life, socket));
            for (rank, socket) in &listeners {
                while let Ok(frames) = socket.recv_multipart(zmq::DONTWAIT) {
                    match parse_frame(&life.spec, &frames[1]) {
                        Ok(transfer) => *heard.entry((*rank, transfer)).or_default() += 1,
                        Err(error) => life.fabric.nodes().crash(life.number, error.to_string()),
                    }
                }
            }
            for ((rank, transfer), _) in heard.extract_if(|_, ranks| *ranks >= life.spec.tp) {
                handle_frame(&life, rank, &transfer);
            }
        }
    })
}
