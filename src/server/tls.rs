//! TLS for the main listener, with a certificate that can be replaced while it runs.

use std::path::{Path, PathBuf};
use std::sync::Arc;

use parking_lot::RwLock;
use rustls::ServerConfig;
use rustls::crypto::aws_lc_rs;
use rustls::pki_types::pem::{self, PemObject};
use rustls::pki_types::{CertificateDer, PrivateKeyDer};
use rustls::server::{ClientHello, ResolvesServerCert};
use rustls::sign::CertifiedKey;
use tokio_rustls::TlsAcceptor;

use crate::config::Settings;

#[derive(Debug, thiserror::Error)]
pub enum TlsError {
    #[error("tls_cert {0}: {1}")]
    Certificate(PathBuf, #[source] pem::Error),
    /// The PEM parser's own errors quote the line that it stopped at, which may be the key.
    #[error("tls_key {0}: it holds no whole PEM private key")]
    MalformedKey(PathBuf),
    #[error("tls_key {0}: {1}")]
    UnreadableKey(PathBuf, #[source] std::io::Error),
    #[error("tls_cert {0}: {1}")]
    Unusable(PathBuf, #[source] rustls::Error),
    #[error("cannot set up TLS: {0}")]
    Setup(#[source] rustls::Error),
}

/// The certificate and its key as their files are now, if the settings name any.
pub fn read(settings: &Settings) -> Result<Option<CertifiedKey>, TlsError> {
    let paths = settings.tls_cert.as_ref().zip(settings.tls_key.as_ref());
    paths.map(|(cert, key)| read_pair(cert, key)).transpose()
}

fn read_pair(cert: &Path, key: &Path) -> Result<CertifiedKey, TlsError> {
    let chain = CertificateDer::pem_file_iter(cert).and_then(Iterator::collect);
    let chain = chain.map_err(|error| TlsError::Certificate(cert.into(), error))?;
    let secret = PrivateKeyDer::from_pem_file(key).map_err(|error| match error {
        pem::Error::Io(error) => TlsError::UnreadableKey(key.into(), error),
        _ => TlsError::MalformedKey(key.into()),
    })?;
    // This also refuses an empty chain, and a key that is not the certificate's.
    CertifiedKey::from_der(chain, secret, &aws_lc_rs::default_provider())
        .map_err(|error| TlsError::Unusable(cert.into(), error))
}

/// What each new handshake presents. Open connections have no more use for it.
#[derive(Debug)]
pub struct LiveCertificate(RwLock<Arc<CertifiedKey>>);

impl LiveCertificate {
    pub fn new(certificate: CertifiedKey) -> Arc<Self> {
        Arc::new(Self(RwLock::new(Arc::new(certificate))))
    }

    pub fn replace(&self, certificate: CertifiedKey) {
        *self.0.write() = Arc::new(certificate);
    }

    pub fn acceptor(self: Arc<Self>) -> Result<TlsAcceptor, TlsError> {
        let builder = ServerConfig::builder_with_provider(aws_lc_rs::default_provider().into())
            .with_safe_default_protocol_versions()
            .map_err(TlsError::Setup)?;
        let mut config = builder.with_no_client_auth().with_cert_resolver(self);
        config.alpn_protocols = vec![b"http/1.1".to_vec()];
        Ok(Arc::new(config).into())
    }
}

impl ResolvesServerCert for LiveCertificate {
    fn resolve(&self, _hello: ClientHello<'_>) -> Option<Arc<CertifiedKey>> {
        Some(self.0.read().clone())
    }
}
