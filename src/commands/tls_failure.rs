//! Why a subcommand's TLS connection failed, and the cure.

use std::error::Error;
use std::io;

use rustls::CertificateError;

/// What `openssl req -x509` needs to make a certificate that a server can present.
const OPENSSL_FLAGS: &str = "-addext basicConstraints=CA:FALSE -addext subjectAltName=";

#[derive(Debug, thiserror::Error)]
pub enum TlsFailure {
    #[error(
        "its certificate is a CA's, as `openssl req -x509` makes by default, and a server may not \
         present one. Make it again with {OPENSSL_FLAGS}{alt_name}"
    )]
    AuthorityAsServer { alt_name: String },
    #[error(
        "its certificate's issuer is not trusted. Give --ca-cert the issuer's certificate, or the \
         proxy's current --tls-cert if that is self-signed"
    )]
    UnknownIssuer,
    #[error(
        "its certificate's subjectAltName lacks {alt_name}. Put a name that it has in --url, or \
         issue it again with that one"
    )]
    WrongName { alt_name: String },
    #[error("its certificate has expired. Put a new one in the proxy's --tls-cert and --tls-key")]
    Expired,
    #[error("its certificate is not valid yet. Check the clocks of this host and of its issuer")]
    NotValidYet,
    #[error("its certificate is not for a server. Issue it again with extendedKeyUsage=serverAuth")]
    NotForServers,
    #[error("this host trusts no CA at all. Give --ca-cert the certificate of the proxy's issuer")]
    NoSystemRoots,
    #[error(
        "it does not answer in TLS. Use http:// in --url, or start the proxy with --tls-cert and \
         --tls-key"
    )]
    NotTls,
    #[error(
        "it does not answer in plain HTTP. Use https:// in --url if the proxy has --tls-cert, and \
         its HTTP port, not its discovery port"
    )]
    NotPlainHttp,
}

impl TlsFailure {
    /// `None` if the error has another cause, or one that has no known cure.
    pub fn behind(error: &reqwest::Error) -> Option<Self> {
        let is_plain = error.url().is_some_and(|url| url.scheme() == "http");
        if is_plain && find::<hyper::Error>(error).is_some_and(hyper::Error::is_parse) {
            return Some(Self::NotPlainHttp);
        }
        match find(error)? {
            rustls::Error::InvalidCertificate(fault) => Self::of_certificate(fault, error.url()?),
            rustls::Error::InvalidMessage(_) => Some(Self::NotTls),
            // Loading the system's roots is the only step of building a client that fails so.
            rustls::Error::General(_) if error.is_builder() => Some(Self::NoSystemRoots),
            _ => None,
        }
    }

    fn of_certificate(fault: &CertificateError, url: &reqwest::Url) -> Option<Self> {
        use CertificateError::*;
        let alt_name = match url.domain() {
            Some(name) => format!("DNS:{name}"),
            None => format!("IP:{}", url.host_str()?.trim_matches(['[', ']'])),
        };
        match fault {
            // A certificate that was made again has the old one's issuer name and another key.
            UnknownIssuer | BadSignature => Some(Self::UnknownIssuer),
            NotValidForName | NotValidForNameContext { .. } => Some(Self::WrongName { alt_name }),
            Expired | ExpiredContext { .. } => Some(Self::Expired),
            NotValidYet | NotValidYetContext { .. } => Some(Self::NotValidYet),
            InvalidPurpose | InvalidPurposeContext { .. } => Some(Self::NotForServers),
            Other(other) => {
                matches!(other.0.downcast_ref(), Some(webpki::Error::CaUsedAsEndEntity))
                    .then_some(Self::AuthorityAsServer { alt_name })
            }
            _ => None,
        }
    }
}

/// The first cause of type `T`.
fn find<'a, T: Error + 'static>(error: &'a (dyn Error + 'static)) -> Option<&'a T> {
    // The `source` of an `io::Error` skips the error that it wraps.
    let next = |error: &&'a (dyn Error + 'static)| match error.downcast_ref::<io::Error>() {
        Some(error) => error.get_ref().map(|inner| inner as &dyn Error),
        None => (*error).source(),
    };
    std::iter::successors(Some(error), next).find_map(|error| error.downcast_ref())
}
