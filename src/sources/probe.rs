//! Asks an instance's HTTP server how it is and what it serves.

use std::error::Error;
use std::io;
use std::net::SocketAddr;
use std::time::Duration;

use http::header::{AUTHORIZATION, HOST, SERVER};
use http::{HeaderValue, StatusCode};
use serde::Deserialize;
use serde_json::{Value, json};
use tokio::net::TcpStream;
use xxhash_rust::xxh3::xxh3_64;

use crate::config::LiveConfig;
use crate::dealer::{Delivery, dealer};
use crate::fleet::{
    Addresses, EngineFlags, EngineReport, Instance, KeySource, Model, Outage, Tokenization,
};
use crate::moriio::{
    ASK_FOR_LAYOUT, DEFAULT_DEFER_TIMEOUT, FrontEnd, Host, HttpAddress, block_bytes_in,
};
use crate::request::is_refusal;

const TIMEOUT: Duration = Duration::from_secs(5);
const HANDSHAKE_MILLIS: i32 = 2000;
/// Long enough to mean never, and short enough to add to any instant.
const LONGEST_DEFER_SECONDS: f64 = 1e8;
const LARGEST_REPLY: usize = 16 << 20;
const MOST_MODELS: usize = 4096;
const LONGEST_NAME: usize = 1024;

/// What `/v1/models` gave.
pub struct ModelList {
    pub models: Option<Vec<Model>>,
    pub refused_key: Option<KeySource>,
}

#[derive(Clone)]
pub struct Prober {
    client: reqwest::Client,
    config: LiveConfig,
    zmq: zmq::Context,
}

fn outage(error: reqwest::Error) -> Outage {
    let mut causes = std::iter::successors(error.source(), |cause| (*cause).source());
    let refused = causes.any(|cause| cause.downcast_ref().is_some_and(is_refusal));
    if refused { Outage::Refused } else { Outage::Silent }
}

impl Prober {
    pub fn new(config: LiveConfig, zmq: zmq::Context) -> io::Result<Self> {
        let client = reqwest::Client::builder()
            .no_proxy()
            .redirect(reqwest::redirect::Policy::none())
            // Engines speak plain HTTP, and an image may have no root certificates to load.
            .tls_certs_only([])
            .pool_idle_timeout(Duration::from_secs(3))
            .timeout(TIMEOUT)
            .build();
        Ok(Self { client: client.map_err(io::Error::other)?, config, zmq })
    }

    /// A GET, or with a body a POST. The key is sent only once the engine has asked for one.
    async fn ask(
        &self,
        instance: &Instance,
        address: SocketAddr,
        path: &str,
        body: Option<&Value>,
    ) -> Result<(StatusCode, Vec<u8>), Outage> {
        let send = async |key: Option<&HeaderValue>| {
            let url = format!("http://{address}{path}");
            let request = match body {
                Some(body) => self.client.post(url).json(body),
                None => self.client.get(url),
            };
            let key = key.map(|key| (AUTHORIZATION, key.clone()));
            let headers = key.into_iter().chain([(HOST, instance.authority.clone())]).collect();
            request.headers(headers).send().await.map_err(outage)
        };
        let config = self.config.get();
        let key = config.engine_authorization.as_ref();
        let wants_key = instance.habits.wants_key();
        let mut reply = send(key.filter(|_| wants_key)).await?;
        if reply.status() == StatusCode::UNAUTHORIZED && !wants_key && key.is_some() {
            instance.habits.record_refusal();
            reply = send(key).await?;
        }
        // An engine whose http_port is a proxy's would have requests go round in a circle.
        if reply.headers().get(SERVER).is_some_and(|name| name == env!("CARGO_PKG_NAME")) {
            return Err(Outage::Proxy);
        }
        let mut body = Vec::new();
        while let Some(chunk) =
            reply.chunk().await.map_err(outage)?.filter(|_| body.len() < LARGEST_REPLY)
        {
            body.extend_from_slice(&chunk);
        }
        Ok((reply.status(), body))
    }

    /// `None` if the route is absent, needs a key or is broken. An outage is worth asking again.
    async fn read(
        &self,
        instance: &Instance,
        address: SocketAddr,
        path: &str,
    ) -> Result<Option<Vec<u8>>, Outage> {
        match self.ask(instance, address, path, None).await? {
            (StatusCode::SERVICE_UNAVAILABLE, _) => Err(Outage::Unhealthy(503)),
            (status, body) => Ok(status.is_success().then_some(body)),
        }
    }

    pub async fn health(&self, instance: &Instance, address: SocketAddr) -> Result<(), Outage> {
        match self.ask(instance, address, "/health", None).await?.0.as_u16() {
            // The client may hold a key that the proxy does not.
            200..=299 | 401 | 403 => Ok(()),
            status => Err(Outage::Unhealthy(status)),
        }
    }

    pub async fn version(
        &self,
        instance: &Instance,
        address: SocketAddr,
    ) -> Result<Option<(String, FrontEnd)>, Outage> {
        #[derive(Deserialize)]
        struct VersionReply {
            version: String,
            rust_frontend_version: Option<Value>,
        }
        let body = self.read(instance, address, "/version").await?;
        let reply = body.and_then(|body| serde_json::from_slice::<VersionReply>(&body).ok());
        Ok(reply.map(|reply| {
            let front_end =
                reply.rust_frontend_version.map_or(FrontEnd::Python, |_| FrontEnd::Rust);
            (reply.version.chars().filter(char::is_ascii_graphic).take(64).collect(), front_end)
        }))
    }

    pub async fn flags(
        &self,
        instance: &Instance,
        address: SocketAddr,
    ) -> Result<EngineFlags, Outage> {
        let body = self.read(instance, address, "/server_info?config_format=json").await?;
        let reply: Value = serde_json::from_slice(&body.unwrap_or_default()).unwrap_or_default();
        let config = &reply["vllm_config"];
        let connector = config["kv_transfer_config"]["kv_connector_extra_config"].as_object();
        // The connector makes a number of a string too.
        let seconds = |x: &Value| x.as_f64().or_else(|| x.as_str()?.trim().parse().ok());
        let time = |x| Duration::try_from_secs_f64(seconds(x)?.min(LONGEST_DEFER_SECONDS)).ok();
        let sequences =
            config["scheduler_config"]["max_num_seqs"].as_u64().filter(|most| *most > 0);
        Ok(EngineFlags {
            defer_timeout: connector
                .and_then(|x| x.get("defer_timeout").map_or(Some(DEFAULT_DEFER_TIMEOUT), time)),
            max_sequences: sequences.and_then(|most| most.try_into().ok()),
        })
    }

    /// The host of each DP rank. A publisher of KV events at `tcp://*:0` binds its node's address.
    pub async fn rank_hosts(&self, instance: &Instance) -> Option<Vec<Host>> {
        let body =
            self.read(instance, instance.addresses.http, "/kv_event_sources").await.ok()??;
        let sources: Value = serde_json::from_slice(&body).ok()?;
        let host = |rank: u32| {
            let endpoint =
                sources[rank.to_string()]["endpoint"].as_str()?.strip_prefix("tcp://")?;
            Some(endpoint.parse::<HttpAddress>().ok()?.host).filter(|host| host.ip().is_some())
        };
        (0..instance.topology.dp_size()).map(host).collect()
    }

    /// Each leg is tokenized by its own engine, and nothing in vLLM compares the two.
    pub async fn tokenization(&self, instance: &Instance, address: SocketAddr) -> Tokenization {
        let turns =
            [("user", "Grüße!  What is 1234.5 × 6?"), ("assistant", "7407\n"), ("user", "谢谢 🙂")];
        let chat =
            json!({"messages": turns.map(|(role, text)| json!({"role": role, "content": text}))});
        let (_, body) =
            self.ask(instance, address, "/tokenize", Some(&chat)).await.unwrap_or_default();
        let reply: Value = serde_json::from_slice(&body).unwrap_or_default();
        reply["tokens"].as_array().map_or(Tokenization::Unknown, |tokens| Tokenization::Known {
            tokens: tokens.len(),
            hash: xxh3_64(reply["tokens"].to_string().as_bytes()),
        })
    }

    /// Asks the connector of its first rank, as a peer would.
    pub async fn block_bytes(&self, instance: &Instance, addresses: &Addresses) -> Option<u64> {
        let port = instance.registration.kv.handshake.get();
        let address = SocketAddr::new((*addresses.nodes.first()?)?, port);
        // ZMQ would go on dialling a port that is closed.
        tokio::time::timeout(TIMEOUT, TcpStream::connect(address)).await.ok()?.ok()?;
        let zmq = self.zmq.clone();
        let ask = move || {
            let socket = dealer(&zmq, address, Delivery::Queued)?;
            socket.set_rcvtimeo(HANDSHAKE_MILLIS)?;
            socket.send(ASK_FOR_LAYOUT, zmq::DONTWAIT)?;
            socket.recv_multipart(0)
        };
        block_bytes_in(tokio::task::spawn_blocking(ask).await.ok()?.ok()?.last()?)
    }

    pub async fn models(
        &self,
        instance: &Instance,
        address: SocketAddr,
    ) -> Result<ModelList, Outage> {
        #[derive(Deserialize)]
        struct ModelsReply {
            data: Vec<Model>,
        }
        let body = match self.ask(instance, address, "/v1/models", None).await? {
            (StatusCode::SERVICE_UNAVAILABLE, _) => return Err(Outage::Unhealthy(503)),
            (StatusCode::UNAUTHORIZED, _) => {
                let refused_key = self.config.get().engine_key_source;
                return Ok(ModelList { models: None, refused_key });
            }
            (status, body) => status.is_success().then_some(body),
        };
        let reply = body.and_then(|body| serde_json::from_slice::<ModelsReply>(&body).ok());
        let models = reply.into_iter().flat_map(|reply| reply.data);
        let models: Vec<Model> =
            models.filter(|x| x.id.len() <= LONGEST_NAME).take(MOST_MODELS).collect();
        Ok(ModelList { models: Some(models).filter(|x| !x.is_empty()), refused_key: None })
    }

    pub async fn report(
        &self,
        instance: &Instance,
        address: SocketAddr,
    ) -> Result<EngineReport, Outage> {
        let body = self.read(instance, address, "/metrics").await?;
        Ok(EngineReport::parse(&String::from_utf8_lossy(&body.unwrap_or_default())))
    }
}
