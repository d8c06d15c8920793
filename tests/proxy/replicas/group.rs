//! Replicas of one fleet, with a network between them that can be cut.

use std::net::{IpAddr, SocketAddr};

use serde_json::Value;
use tokio::net::{TcpListener, TcpSocket};
use tokio::sync::watch;

use crate::sim::{Engine, Spec};
use crate::support::*;

const DISCOVERY_PORT: u16 = 26367;

/// Passes connections on to `target`. A cut ends them, and turns away new ones.
async fn pass_on(listener: TcpListener, target: SocketAddr, is_cut: watch::Receiver<bool>) {
    while let Ok((mut near, from)) = listener.accept().await {
        let mut is_cut = is_cut.clone();
        tokio::spawn(async move {
            // A network keeps the address by which a replica knows its peer.
            let socket = TcpSocket::new_v4().unwrap();
            socket.bind((from.ip(), 0).into()).unwrap();
            let Ok(mut far) = socket.connect(target).await else { return };
            for stream in [&near, &far] {
                stream.set_nodelay(true).unwrap();
            }
            tokio::select! {
                biased;
                _ = is_cut.wait_for(|is_cut| *is_cut) => {}
                _ = tokio::io::copy_bidirectional(&mut near, &mut far) => {}
            }
        });
    }
}

pub struct Network {
    hosts: [IpAddr; 2],
    /// Each replica is told of both, as it would be by a headless Service.
    peers: String,
    args: Vec<String>,
    is_cut: watch::Sender<bool>,
}

impl Network {
    pub async fn new(args: &[&str]) -> Self {
        let hosts = [(); 2].map(|()| own_loopback());
        let is_cut = watch::Sender::new(false);
        let mut peers = Vec::new();
        for host in hosts {
            let listener = TcpListener::bind((host, 0)).await.unwrap();
            peers.push(listener.local_addr().unwrap().to_string());
            tokio::spawn(pass_on(listener, (host, DISCOVERY_PORT).into(), is_cut.subscribe()));
        }
        let args = args.iter().map(|arg| (*arg).to_owned()).collect();
        Self { hosts, peers: peers.join(","), args, is_cut }
    }

    pub async fn start(&self, replica: usize) -> Proxy {
        let host = format!("--host={}", self.hosts[replica]);
        let port = format!("--service-discovery-port={DISCOVERY_PORT}");
        let mut args = vec![&*host, &port, "--peer", &self.peers];
        args.extend(self.args.iter().map(String::as_str));
        Proxy::start(&args).await
    }

    /// The first replica, which the engines ping. They have two instances of each role.
    pub async fn fleet(&self, edit: impl Fn(&mut Spec)) -> Fleet {
        let mut specs = [prefill(READ), prefill(READ), decode(READ), decode(READ)];
        specs.iter_mut().for_each(edit);
        Fleet::behind(self.start(0).await, specs).await
    }

    /// The second replica, once it knows the fleet and the two tell each other.
    pub async fn sibling(&self, fleet: &Fleet) -> Proxy {
        let sibling = self.start(1).await;
        for engine in fleet.engines() {
            sibling.sees(engine, "serving").await;
        }
        link([fleet, &sibling]).await;
        sibling
    }

    pub fn set_cut(&self, is_cut: bool) {
        self.is_cut.send_replace(is_cut);
    }
}

pub async fn link(replicas: [&Proxy; 2]) {
    for replica in replicas {
        eventually("it is linked", async || replica.metric("linked_peers").await == Some(1.0))
            .await;
    }
}

impl Proxy {
    pub async fn sees_sibling_requests(&self, count: u64) {
        let sum = |workers: Value| -> u64 {
            let workers = workers["workers"].as_array().unwrap().iter();
            let ranks = workers.flat_map(|worker| worker["ranks"].as_array().unwrap());
            ranks.map(|rank| rank["sibling_requests"].as_u64().unwrap()).sum()
        };
        let what = format!("siblings have {count} legs");
        eventually(&what, async || sum(self.workers().await) == count).await;
    }

    /// `order` is `drain` or `resume`.
    pub async fn order(&self, order: &str, engine: &Engine) {
        let path = format!("/workers/{}/{order}", engine.address);
        assert_eq!(Answer::to(self.client.post(self.url(&path))).await.status, 200);
    }
}
