//! A proxy with simulated engines.

use std::ops::Deref;

use super::{Proxy, eventually, own_loopback};
use crate::sim::{Engine, Fabric, Spec};

pub const READ: bool = true;
pub const WRITE: bool = false;
pub const MODES: [bool; 2] = [READ, WRITE];

fn spec(prefill: bool, read: bool) -> Spec {
    let ping_every = std::time::Duration::from_millis(200);
    Spec { hosts: vec![own_loopback()], ping_every, ..Spec::new(prefill, read) }
}

pub fn prefill(read: bool) -> Spec {
    spec(true, read)
}

pub fn decode(read: bool) -> Spec {
    spec(false, read)
}

pub struct Fleet {
    pub proxy: Proxy,
    pub fabric: Fabric,
    pub prefills: Vec<Engine>,
    pub decodes: Vec<Engine>,
}

impl Deref for Fleet {
    type Target = Proxy;

    fn deref(&self) -> &Proxy {
        &self.proxy
    }
}

impl Fleet {
    pub async fn behind(proxy: Proxy, specs: impl IntoIterator<Item = Spec>) -> Self {
        let mut fleet =
            Self { proxy, fabric: Fabric::default(), prefills: Vec::new(), decodes: Vec::new() };
        specs.into_iter().for_each(|spec| fleet.add(spec));
        for engine in fleet.engines() {
            fleet.reaches(engine, "serving").await;
        }
        fleet
    }

    pub async fn start(args: &[&str], specs: impl IntoIterator<Item = Spec>) -> Self {
        Self::behind(Proxy::start(args).await, specs).await
    }

    /// `count` instances of each role, changed by `edit`.
    pub async fn of(count: usize, read: bool, args: &[&str], edit: impl Fn(&mut Spec)) -> Self {
        let mut specs: Vec<Spec> = (0..count).flat_map(|_| [prefill(read), decode(read)]).collect();
        specs.iter_mut().for_each(edit);
        Self::start(args, specs).await
    }

    pub async fn pair(read: bool) -> Self {
        Self::of(1, read, &[], |_| ()).await
    }

    pub fn add(&mut self, spec: Spec) {
        let role = if spec.prefill { &mut self.prefills } else { &mut self.decodes };
        role.push(Engine::start(&self.fabric, spec, self.proxy.discovery).unwrap());
    }

    pub fn engines(&self) -> impl Iterator<Item = &Engine> {
        self.prefills.iter().chain(&self.decodes)
    }

    pub async fn reaches(&self, engine: &Engine, state: &str) {
        self.proxy.sees(engine, state).await;
    }

    /// Waits until the proxy holds nothing, and no engine runs a request.
    pub async fn assert_drained(&self) {
        for gauge in [
            "requests_in_flight",
            "queued_requests",
            "buffered_bytes",
            "rank_requests",
            "rank_tokens",
        ] {
            eventually(&format!("{gauge} is 0"), async || self.total(gauge).await == 0.0).await;
        }
        eventually("no engine runs a request", async || self.engines().all(|x| x.running() == 0))
            .await;
    }

    /// The same, and no engine has crashed.
    pub async fn assert_idle(&self) {
        self.assert_drained().await;
        assert_eq!(self.fabric.crashes(), [""; 0]);
    }

    /// The same, and no block is pinned.
    pub async fn assert_clean(&self) {
        self.assert_idle().await;
        eventually("no block is pinned", async || self.engines().all(|x| x.pinned() == 0)).await;
        assert_eq!(self.fabric.crashes(), [""; 0]);
    }
}

impl Proxy {
    pub async fn sees(&self, engine: &Engine, state: &str) {
        let (spec, port) = (engine.spec(), engine.address.port());
        let address = spec
            .host_name
            .as_ref()
            .map_or(engine.address.to_string(), |name| format!("{name}:{port}"));
        let role = if spec.prefill { "prefill" } else { "decode" };
        let series =
            format!(r#"instance_state{{role="{role}",address="{address}",state="{state}"}}"#);
        eventually(&series, async || self.metric(&series).await == Some(1.0)).await;
    }
}
