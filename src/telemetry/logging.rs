//! The log, and the lines that launch scripts wait for.

use std::io::IsTerminal;
use std::time::Duration;

use tracing::level_filters::LevelFilter;
use tracing_appender::non_blocking::{ErrorCounter, NonBlockingBuilder, WorkerGuard};
use tracing_subscriber::filter::Targets;
use tracing_subscriber::prelude::*;
use tracing_subscriber::{Registry, reload};

use crate::config::{LogFormat, Settings};
use crate::fleet::Member;
use crate::moriio::{Registration, Role};

/// The target of lines that are written at every log level, because scripts depend on them.
pub const ANNOUNCE: &str = "announce";

const MOST_QUEUED_LINES: usize = 4096;
const FLUSH_TIME: Duration = Duration::from_secs(1);

/// The thread that writes the log, so that a reader who stalls cannot stall serving.
pub struct LogWriter(WorkerGuard);

impl LogWriter {
    /// Gives the queued lines a moment. The guard prints if they are stuck, which would block too.
    pub fn finish(self) {
        let (done, finished) = std::sync::mpsc::channel::<()>();
        let _ = std::thread::Builder::new().spawn(move || drop((self.0, done)));
        let _ = finished.recv_timeout(FLUSH_TIME);
    }
}

/// Changes the level of a log that has started.
pub struct LogLevel(reload::Handle<Targets, Registry>);

impl LogLevel {
    pub fn set(&self, level: LevelFilter) {
        // It fails only if another subscriber was set first.
        let _ = self.0.reload(targets(level));
    }
}

fn targets(level: LevelFilter) -> Targets {
    // Libraries stay at warnings: their debug lines can hold headers.
    Targets::new()
        .with_default(level.min(LevelFilter::WARN))
        .with_target(env!("CARGO_CRATE_NAME"), level)
        .with_target(ANNOUNCE, LevelFilter::INFO)
}

/// The counter is of the lines that were dropped.
pub fn start_logging(settings: &Settings) -> (LogWriter, LogLevel, ErrorCounter) {
    let (writer, guard) = NonBlockingBuilder::default()
        .buffered_lines_limit(MOST_QUEUED_LINES)
        .finish(std::io::stdout());
    let dropped = writer.error_counter();
    let (filter, handle) = reload::Layer::new(targets(settings.log_level));
    let lines = tracing_subscriber::fmt::layer()
        .with_writer(writer)
        .with_target(false)
        .log_internal_errors(false);
    let lines = match settings.log_format {
        LogFormat::Text => lines.with_ansi(std::io::stdout().is_terminal()).boxed(),
        LogFormat::Json => lines.json().flatten_event(true).boxed(),
    };
    // It fails only if a subscriber is already set.
    let _ = tracing_subscriber::registry().with(filter).with(lines).try_init();
    (LogWriter(guard), LogLevel(handle), dropped)
}

pub fn log_state_change(before: &Member, after: &Member) {
    let instance = &after.instance;
    let name = instance.name();
    let ping = &instance.registration;
    let (state, reason) = after.state();
    if after.has_served && !before.has_served {
        let role = if ping.role == Role::Prefill { "Prefill" } else { "Decode" };
        let version = instance.profile.version.as_deref().unwrap_or("unknown");
        let mode = ping.mode.name();
        let Registration { tp_size, dp_size, .. } = ping;
        // Scripts count the toy proxy's phrase or vllm-router's, one line to an instance.
        tracing::info!(target: ANNOUNCE, "Registered {role} {name} (Add {role}): {mode}, TP {tp_size}, DP {dp_size}, vLLM {version}");
        if let Some(hazard) = instance.hazard() {
            tracing::warn!("{name}: {hazard}");
        }
        if !instance.version_known {
            tracing::warn!(
                "the version of {name} is unknown, so it gets only what is safe on all; see --engine-version"
            );
        }
    } else if before.state() != after.state() {
        match reason {
            // The fleet's problems give one warning for all who share such a reason.
            Some(reason) if matches!(state, "starting" | "unusable") => {
                tracing::info!("{} {name} is {state}: {reason}", ping.role.name())
            }
            Some(reason) => tracing::warn!("{} {name} is {state}: {reason}", ping.role.name()),
            None => tracing::info!("{} {name} is {state}", ping.role.name()),
        }
    }
}
