//! Asks an instance's HTTP server how it is and what it serves.

use std::error::Error;
use std::io;
use std::net::SocketAddr;
use std::time::Duration;

use http::StatusCode;
use http::header::{AUTHORIZATION, HOST, SERVER};
use serde::Deserialize;

use crate::config::LiveConfig;
use crate::fleet::{EngineReport, Instance, KeySource, Model, Outage};
use crate::request::is_refusal;

const TIMEOUT: Duration = Duration::from_secs(5);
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
}

fn outage(error: reqwest::Error) -> Outage {
    let mut causes = std::iter::successors(error.source(), |cause| (*cause).source());
    let refused = causes.any(|cause| cause.downcast_ref().is_some_and(is_refusal));
    if refused { Outage::Refused } else { Outage::Silent }
}

impl Prober {
    pub fn new(config: LiveConfig) -> io::Result<Self> {
        let client = reqwest::Client::builder()
            .no_proxy()
            .redirect(reqwest::redirect::Policy::none())
            // Engines speak plain HTTP, and an image may have no root certificates to load.
            .tls_certs_only([])
            .pool_idle_timeout(Duration::from_secs(3))
            .timeout(TIMEOUT)
            .build();
        Ok(Self { client: client.map_err(io::Error::other)?, config })
    }

    async fn get(
        &self,
        instance: &Instance,
        address: SocketAddr,
        path: &str,
    ) -> Result<(StatusCode, Vec<u8>), Outage> {
        let mut request =
            self.client.get(format!("http://{address}{path}")).header(HOST, &instance.authority);
        if let Some(key) = &self.config.get().engine_authorization {
            request = request.header(AUTHORIZATION, key);
        }
        let mut reply = request.send().await.map_err(outage)?;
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
        match self.get(instance, address, path).await? {
            (StatusCode::SERVICE_UNAVAILABLE, _) => Err(Outage::Unhealthy(503)),
            (status, body) => Ok(status.is_success().then_some(body)),
        }
    }

    pub async fn health(&self, instance: &Instance, address: SocketAddr) -> Result<(), Outage> {
        match self.get(instance, address, "/health").await?.0.as_u16() {
            // The client may hold a key that the proxy does not.
            200..=299 | 401 | 403 => Ok(()),
            status => Err(Outage::Unhealthy(status)),
        }
    }

    pub async fn version(
        &self,
        instance: &Instance,
        address: SocketAddr,
    ) -> Result<Option<String>, Outage> {
        #[derive(Deserialize)]
        struct Reply {
            version: String,
        }
        let body = self.read(instance, address, "/version").await?;
        let reply = body.and_then(|body| serde_json::from_slice::<Reply>(&body).ok());
        Ok(reply
            .map(|reply| reply.version.chars().filter(char::is_ascii_graphic).take(64).collect()))
    }

    pub async fn models(
        &self,
        instance: &Instance,
        address: SocketAddr,
    ) -> Result<ModelList, Outage> {
        #[derive(Deserialize)]
        struct Reply {
            data: Vec<Model>,
        }
        let body = match self.get(instance, address, "/v1/models").await? {
            (StatusCode::SERVICE_UNAVAILABLE, _) => return Err(Outage::Unhealthy(503)),
            (StatusCode::UNAUTHORIZED, _) => {
                let refused_key = self.config.get().engine_key_source;
                return Ok(ModelList { models: None, refused_key });
            }
            (status, body) => status.is_success().then_some(body),
        };
        let reply = body.and_then(|body| serde_json::from_slice::<Reply>(&body).ok());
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
