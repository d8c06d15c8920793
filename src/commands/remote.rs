//! Calls a running proxy.

use std::error::Error;
use std::path::{Path, PathBuf};
use std::time::Duration;

use http::header::AUTHORIZATION;
use http::{HeaderMap, Method, StatusCode};
use reqwest::{Certificate, RequestBuilder, Response};
use rustls::RootCertStore;
use rustls::pki_types::CertificateDer;
use rustls::pki_types::pem::PemObject;
use serde::de::DeserializeOwned;
use serde_json::Value;

use super::table::printable;
use crate::config::{ConfigError, DEFAULT_PORT, Secret};

#[derive(Debug, Clone, clap::Args)]
pub struct Remote {
    /// The running proxy [default: this host, on MORIIO_PROXY_PORT or 10001]
    #[arg(long, env = "MORIIO_PROXY_URL")]
    url: Option<String>,
    /// Its API key
    #[arg(long, value_name = "KEY", env = "MORIIO_PROXY_API_KEY", hide_env_values = true)]
    api_key: Option<Secret>,
    /// File that holds --api-key
    #[arg(long, value_name = "FILE", env = "MORIIO_PROXY_API_KEY_FILE")]
    api_key_file: Option<PathBuf>,
    /// Its admin key, which also serves as the API key
    #[arg(long, value_name = "KEY", env = "MORIIO_PROXY_ADMIN_KEY", hide_env_values = true)]
    admin_key: Option<Secret>,
    /// File that holds --admin-key
    #[arg(long, value_name = "FILE", env = "MORIIO_PROXY_ADMIN_KEY_FILE")]
    admin_key_file: Option<PathBuf>,
    /// PEM certificate to trust for https, in place of the system's
    #[arg(long, value_name = "FILE")]
    ca_cert: Option<PathBuf>,
}

#[derive(Debug, thiserror::Error)]
pub enum RemoteError {
    #[error(transparent)]
    Key(#[from] ConfigError),
    #[error("{}: {source}", path.display())]
    UnreadableCertificate { path: PathBuf, source: std::io::Error },
    #[error(
        "{} holds no whole PEM certificate. Give --ca-cert a file with BEGIN CERTIFICATE in it",
        path.display()
    )]
    InvalidCertificate { path: PathBuf },

    #[error("{}", root_cause(.0))]
    Client(#[source] reqwest::Error),
    #[error("no answer in time from {url}")]
    Timeout { url: String, source: reqwest::Error },
    #[error(
        "cannot reach a proxy at {url}: {}. See --url, and --ca-cert for TLS",
        root_cause(source)
    )]
    Unreachable { url: String, source: reqwest::Error },
    #[error("{url} is not a moriio-proxy: {}", root_cause(source))]
    NotAProxy { url: String, source: reqwest::Error },
    #[error("{status}: {}", printable(message))]
    Refused { status: StatusCode, message: String },
}

pub struct ProxyClient {
    http: reqwest::Client,
    base: String,
}

impl Remote {
    pub fn connect(&self) -> Result<ProxyClient, RemoteError> {
        let admin_key = Secret::from_either("admin_key", &self.admin_key, &self.admin_key_file)?;
        let api_key = Secret::from_either("api_key", &self.api_key, &self.api_key_file)?;
        let roots = self.ca_cert.as_deref().map(read_certificates).transpose()?;
        let port = std::env::var("MORIIO_PROXY_PORT").ok().and_then(|port| port.parse().ok());
        let url = self
            .url
            .clone()
            .unwrap_or(format!("http://127.0.0.1:{}", port.unwrap_or(DEFAULT_PORT)));
        ProxyClient::new(&url, admin_key.or(api_key).as_ref(), roots)
    }
}

fn read_certificates(path: &Path) -> Result<Vec<Certificate>, RemoteError> {
    let pem = std::fs::read(path)
        .map_err(|source| RemoteError::UnreadableCertificate { path: path.into(), source })?;
    // reqwest parses a certificate only when it builds the client, and then names no file.
    let (usable, damaged) = RootCertStore::empty()
        .add_parsable_certificates(CertificateDer::pem_slice_iter(&pem).flatten());
    Certificate::from_pem_bundle(&pem)
        .ok()
        .filter(|_| usable > 0 && damaged == 0)
        .ok_or_else(|| RemoteError::InvalidCertificate { path: path.into() })
}

/// reqwest keeps the useful part in the innermost cause.
pub fn root_cause(error: &reqwest::Error) -> String {
    let causes = std::iter::successors(Some(error as &dyn Error), |cause| (*cause).source());
    causes.last().map(ToString::to_string).unwrap_or_default()
}

impl ProxyClient {
    pub fn new(
        url: &str,
        key: Option<&Secret>,
        roots: Option<Vec<Certificate>>,
    ) -> Result<Self, RemoteError> {
        let scheme = if url.contains("://") { "" } else { "http://" };
        let base = format!("{scheme}{}", url.trim_end_matches('/').trim_end_matches("/v1"));
        let headers: HeaderMap =
            key.and_then(Secret::bearer).map(|key| (AUTHORIZATION, key)).into_iter().collect();
        let builder = reqwest::Client::builder()
            .no_proxy()
            .redirect(reqwest::redirect::Policy::none())
            .default_headers(headers)
            .timeout(Duration::from_secs(10));
        let builder = match roots {
            None if base.starts_with("https") => builder,
            roots => builder.tls_certs_only(roots.unwrap_or_default()),
        };
        let http = builder.build().map_err(RemoteError::Client)?;
        Ok(Self { http, base })
    }

    pub fn request(&self, method: Method, path: &str) -> RequestBuilder {
        self.http.request(method, format!("{}{path}", self.base))
    }

    pub async fn send(&self, request: RequestBuilder) -> Result<Response, RemoteError> {
        request.send().await.map_err(|source| {
            let url = self.base.clone();
            if source.is_timeout() {
                RemoteError::Timeout { url, source }
            } else {
                RemoteError::Unreachable { url, source }
            }
        })
    }

    pub async fn json<T: DeserializeOwned>(
        &self,
        method: Method,
        path: &str,
    ) -> Result<T, RemoteError> {
        let reply = successful(self.send(self.request(method, path)).await?).await?;
        reply
            .json()
            .await
            .map_err(|source| RemoteError::NotAProxy { url: self.base.clone(), source })
    }
}

pub async fn successful(reply: Response) -> Result<Response, RemoteError> {
    let status = reply.status();
    if status.is_success() {
        return Ok(reply);
    }
    let body: Value = reply.json().await.unwrap_or_default();
    let message = body["error"]["message"].as_str().unwrap_or("no message").to_owned();
    Err(RemoteError::Refused { status, message })
}
