//! Reads the settings again at SIGHUP, and the keys and the certificate when their files change.
//!
//! Everything is read and checked before anything is replaced, so a reload is whole or not at all.

use std::io;
use std::sync::Arc;
use std::sync::mpsc::{self, Receiver, RecvTimeoutError};
use std::time::Duration;

use prometheus_client::metrics::counter::Counter;
use prometheus_client::metrics::family::Family;
use prometheus_client::metrics::gauge::Gauge;
use prometheus_client::registry::Registry;
use rustls::sign::CertifiedKey;
use tokio::signal::unix::Signal;

use crate::config::{Config, ConfigError, ConfigSources, Fingerprint, LiveConfig};
use crate::server::tls::{self, LiveCertificate, TlsError};
use crate::telemetry::LogLevel;

const POLL_EVERY: Duration = Duration::from_secs(1);

#[derive(Debug, thiserror::Error)]
enum ReloadError {
    #[error(transparent)]
    Config(#[from] ConfigError),
    #[error(transparent)]
    Tls(#[from] TlsError),
}

/// What reloading needs from before the proxy was built.
pub struct ReloadInputs {
    pub sources: ConfigSources,
    pub hangups: Signal,
    pub log_level: LogLevel,
    /// Of the files that the first `Config` was made from.
    pub files: Fingerprint,
}

pub struct ReloadMetrics {
    reloads: Family<[(&'static str, &'static str); 1], Counter>,
    last_successful: Gauge,
}

impl ReloadMetrics {
    pub fn register(registry: &mut Registry) -> Self {
        let metrics = Self { reloads: Family::default(), last_successful: Gauge::default() };
        // A series that appears only with its first failure hides that failure from `rate`.
        for outcome in ["applied", "failed"] {
            drop(metrics.reloads.get_or_create(&[("outcome", outcome)]));
        }
        metrics.last_successful.set(1);
        registry.register(
            "config_reloads",
            "Reloads of the settings, the keys or the certificate",
            metrics.reloads.clone(),
        );
        registry.register(
            "config_last_reload_successful",
            "0 while a file that could not be loaded leaves older settings in force",
            metrics.last_successful.clone(),
        );
        metrics
    }
}

struct NextConfig {
    config: Config,
    certificate: Option<CertifiedKey>,
}

impl NextConfig {
    fn with_certificate(config: Config) -> Result<Self, ReloadError> {
        Ok(Self { certificate: tls::read(&config.settings)?, config })
    }
}

struct Reloader {
    sources: ConfigSources,
    config: LiveConfig,
    certificate: Option<Arc<LiveCertificate>>,
    log_level: LogLevel,
    metrics: ReloadMetrics,
    /// The files as they were when last loaded or refused, so that a bad one is reported once.
    tried: Fingerprint,
    /// The files at the last poll.
    polled: Fingerprint,
    /// A new key does not make up for a config file that was refused.
    last_hangup_failed: bool,
}

/// Reloads run on a thread of their own, as a file on a network mount can block for long.
pub fn start(
    inputs: ReloadInputs,
    config: LiveConfig,
    certificate: Option<Arc<LiveCertificate>>,
    metrics: ReloadMetrics,
) -> io::Result<()> {
    let ReloadInputs { sources, mut hangups, log_level, files } = inputs;
    let reloader = Reloader {
        sources,
        config,
        certificate,
        log_level,
        metrics,
        tried: files,
        polled: files,
        last_hangup_failed: false,
    };
    let (sender, receiver) = mpsc::sync_channel(1);
    std::thread::Builder::new().name("reload".into()).spawn(move || reloader.run(&receiver))?;
    tokio::spawn(async move {
        while hangups.recv().await.is_some() {
            // If one is waiting already, it will read the same files.
            let _ = sender.try_send(());
        }
    });
    Ok(())
}

impl Reloader {
    fn run(mut self, hangups: &Receiver<()>) {
        loop {
            match hangups.recv_timeout(POLL_EVERY) {
                Ok(()) => self.reload_all(),
                Err(RecvTimeoutError::Timeout) => self.poll_files(),
                Err(RecvTimeoutError::Disconnected) => return,
            }
        }
    }

    fn reload_all(&mut self) {
        let running = self.config.get();
        // Taken first, so that a file which changes during the reload is read once more.
        let files = Fingerprint::of(&running);
        let loaded = self.sources.reload(&running).map_err(ReloadError::from);
        let candidate = loaded.and_then(|(config, need_restart)| {
            let candidate = NextConfig::with_certificate(config)?;
            warn_of_changes(&running, &candidate.config, &need_restart);
            Ok(candidate)
        });
        self.last_hangup_failed = candidate.is_err();
        if candidate.is_ok() {
            self.tried = files;
        }
        self.conclude("the settings", candidate);
    }

    fn poll_files(&mut self) {
        let running = self.config.get();
        let files = Fingerprint::of(&running);
        // The first half of a key is a valid key, so a file must have stopped changing.
        let is_settled = std::mem::replace(&mut self.polled, files) == files;
        if !is_settled || files == self.tried {
            return;
        }
        let loaded = self.sources.reload_keys(&running).map_err(ReloadError::from);
        let candidate = loaded.and_then(NextConfig::with_certificate);
        if Fingerprint::of(&running) == files {
            self.tried = files;
            self.conclude("the key and certificate files", candidate);
        }
    }

    fn conclude(&self, what: &str, candidate: Result<NextConfig, ReloadError>) {
        let is_current = candidate.is_ok() && !self.last_hangup_failed;
        let outcome = match candidate {
            Ok(candidate) => {
                self.apply(candidate);
                tracing::info!("reloaded {what}");
                "applied"
            }
            Err(error) => {
                tracing::error!("cannot reload {what}, so the old ones stay in force: {error}");
                "failed"
            }
        };
        self.metrics.last_successful.set(is_current.into());
        self.metrics.reloads.get_or_create(&[("outcome", outcome)]).inc();
    }

    fn apply(&self, NextConfig { config, certificate }: NextConfig) {
        if let Some((live, certificate)) = self.certificate.as_ref().zip(certificate) {
            live.replace(certificate);
        }
        self.log_level.set(config.settings.log_level);
        self.config.replace(Arc::new(config));
    }
}

fn warn_of_changes(running: &Config, new: &Config, need_restart: &[&str]) {
    for setting in need_restart {
        tracing::warn!("{setting} has changed, but keeps its old value until a restart");
    }
    let known = running.warnings();
    for warning in new.warnings().iter().filter(|warning| !known.contains(warning)) {
        tracing::warn!("{warning}");
    }
}
