//! Each way in which a subcommand's TLS fails gets one line, with the cause and the cure.

use rcgen::{BasicConstraints, CertificateParams, IsCa, KeyPair, date_time_ymd};
use tempfile::NamedTempFile;

use crate::support::*;

fn file_with(text: &str) -> NamedTempFile {
    let file = NamedTempFile::new().unwrap();
    std::fs::write(&file, text).unwrap();
    file
}

fn path(file: &NamedTempFile) -> &str {
    file.path().to_str().unwrap()
}

/// A self-signed certificate for 127.0.0.1, and its key.
fn identity(edit: fn(&mut CertificateParams)) -> [NamedTempFile; 2] {
    let mut params = CertificateParams::new(["127.0.0.1".into()]).unwrap();
    edit(&mut params);
    let key = KeyPair::generate().unwrap();
    [params.self_signed(&key).unwrap().pem(), key.serialize_pem()].map(|pem| file_with(&pem))
}

async fn serving([cert, key]: &[NamedTempFile; 2]) -> Proxy {
    Proxy::start(&["--tls-cert", path(cert), "--tls-key", path(key)]).await
}

fn status(scheme: &str, proxy: &Proxy, args: &[&str]) -> std::process::Command {
    command(&[&["status", "--url", &format!("{scheme}://{}", proxy.http)], args].concat())
}

async fn assert_fails(command: std::process::Command, cause: &str, cure: &str) {
    let (succeeded, output) = run(command).await;
    assert!(!succeeded && output.lines().count() == 1, "{output}");
    assert!(output.contains(cause) && output.contains(cure), "{output}");
}

#[tokio::test]
async fn a_faulty_certificate_is_named() {
    let check = async |edit, cause| {
        let files = identity(edit);
        let proxy = serving(&files).await;
        assert_fails(status("https", &proxy, &["--ca-cert", path(&files[0])]), cause, "--url")
            .await;
    };
    check(|cert| cert.is_ca = IsCa::Ca(BasicConstraints::Unconstrained), "CaUsedAsEndEntity").await;
    check(|cert| cert.subject_alt_names.clear(), "not valid for name").await;
    check(|cert| cert.not_after = date_time_ymd(2001, 1, 1), "certificate expired").await;
}

#[tokio::test]
async fn trust_in_the_wrong_file_is_explained() {
    let files = identity(|_| ());
    let proxy = serving(&files).await;
    let [same_name, _] = identity(|_| ());
    let [other_name, _] =
        identity(|cert| cert.distinguished_name.push(rcgen::DnType::CommonName, "other"));
    let damaged = file_with("-----BEGIN CERTIFICATE-----\nAAAA\n-----END CERTIFICATE-----\n");
    for (trusted, cause, cure) in [
        (&same_name, "BadSignature", "--ca-cert"),
        (&other_name, "UnknownIssuer", "--ca-cert"),
        (&files[1], "holds no whole PEM certificate", "BEGIN CERTIFICATE"),
        (&damaged, "holds no whole PEM certificate", "BEGIN CERTIFICATE"),
    ] {
        assert_fails(status("https", &proxy, &["--ca-cert", path(trusted)]), cause, cure).await;
    }
    let mut command = status("https", &proxy, &[]);
    command.env("SSL_CERT_FILE", path(&other_name));
    assert_fails(command, "UnknownIssuer", "--ca-cert").await;
}

#[tokio::test]
async fn the_wrong_scheme_is_explained() {
    let files = identity(|_| ());
    let (secure, plain) = (serving(&files).await, Proxy::start(&[]).await);
    let trust = ["--ca-cert", path(&files[0])];
    assert_fails(status("http", &secure, &[]), "invalid HTTP version", "--url").await;
    secure.logged("use https://").await;
    assert_fails(status("https", &plain, &trust), "corrupt message", "--url").await;
    plain.logged("use http://").await;
}
