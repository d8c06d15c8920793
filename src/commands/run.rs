//! Runs a subcommand, and starts a proxy for those that need one.

use std::path::PathBuf;
use std::process::ExitCode;

use tokio::runtime::Runtime;
use tokio::signal::unix::{SignalKind, signal};

use super::demo::DemoOptions;
use super::drain::DrainOptions;
use super::error::CommandError;
use super::reload::ReloadInputs;
use super::remote::Remote;
use super::report::ReportOptions;
use super::requests::{self, RequestsOptions};
use super::serve::Proxy;
use super::verify::VerifyOptions;
use super::{CommandResult, demo, drain, print, report, status, verify};
use crate::config::{Config, ConfigSources, Fingerprint};
use crate::state;
use crate::telemetry::{Telemetry, start_logging};

/// What the command line asks for.
pub enum Invocation {
    Serve(ConfigSources),
    Demo(ConfigSources, DemoOptions),
    Config(ConfigSources),
    Status { remote: Remote, json: bool },
    Alive(Remote),
    Report(ReportOptions),
    Requests(RequestsOptions),
    Verify(VerifyOptions),
    Drain(DrainOptions),
    Resume { remote: Remote, address: String },
    Completions { shell: clap_complete::Shell, command: Box<clap::Command> },
    Man { folder: PathBuf, command: Box<clap::Command> },
}

pub fn run(invocation: Invocation) -> CommandResult {
    match invocation {
        Invocation::Serve(sources) => with_proxy(sources, state::path_for, async |proxy| {
            proxy.serve().await;
            Ok(ExitCode::SUCCESS)
        }),
        Invocation::Demo(sources, options) => {
            // A simulated fleet has no place in the file of a real one.
            with_proxy(sources, |_| None, async |proxy| demo::run(proxy, options).await)
        }
        Invocation::Config(sources) => {
            print(&sources.to_toml()?);
            Ok(ExitCode::SUCCESS)
        }
        Invocation::Status { remote, json } => block_on(status::run(remote, json)),
        Invocation::Alive(remote) => block_on(status::alive(remote)),
        Invocation::Report(options) => block_on(report::run(options)),
        Invocation::Requests(options) => block_on(requests::run(options)),
        Invocation::Verify(options) => block_on(verify::run(options)),
        Invocation::Drain(options) => block_on(drain::drain(options)),
        Invocation::Resume { remote, address } => block_on(drain::resume(remote, address)),
        Invocation::Completions { shell, mut command } => {
            let mut script = Vec::new();
            clap_complete::generate(shell, &mut command, env!("CARGO_PKG_NAME"), &mut script);
            print(&String::from_utf8_lossy(&script));
            Ok(ExitCode::SUCCESS)
        }
        Invocation::Man { folder, command } => std::fs::create_dir_all(&folder)
            .and_then(|()| clap_mangen::generate_to(*command, &folder))
            .map(|()| ExitCode::SUCCESS)
            .map_err(|source| CommandError::ManPages { folder, source }),
    }
}

fn with_proxy(
    sources: ConfigSources,
    state_file: fn(&Config) -> Option<PathBuf>,
    then: impl AsyncFnOnce(Proxy) -> CommandResult,
) -> CommandResult {
    let runtime = runtime()?;
    // This comes first, as SIGHUP ends a process that has no handler for it.
    let hangups = runtime.block_on(async { signal(SignalKind::hangup()) });
    let hangups = hangups.map_err(CommandError::Runtime)?;
    let config = sources.load()?;
    let files = Fingerprint::of(&config);
    let (log, log_level, dropped_log_lines) = start_logging(&config.settings);
    let telemetry =
        Telemetry::new(&config.settings, Some(dropped_log_lines)).map_err(start_failed)?;
    let reload = ReloadInputs { sources, hangups, log_level, files };
    let state_file = state_file(&config);
    let outcome = run_last(runtime, async {
        then(Proxy::start(config, telemetry, reload, state_file).await.map_err(start_failed)?).await
    });
    log.finish();
    outcome
}

fn start_failed(cause: impl Into<Box<dyn std::error::Error + Send + Sync>>) -> CommandError {
    CommandError::Start(cause.into())
}

fn runtime() -> Result<Runtime, CommandError> {
    tokio::runtime::Builder::new_current_thread()
        .enable_all()
        .build()
        .map_err(CommandError::Runtime)
}

fn block_on(command: impl Future<Output = CommandResult>) -> CommandResult {
    run_last(runtime()?, command)
}

fn run_last(runtime: Runtime, command: impl Future<Output = CommandResult>) -> CommandResult {
    let result = runtime.block_on(command);
    // Dropping it would wait for name lookups and ZMQ sockets, which the exit ends anyway.
    std::mem::forget(runtime);
    result
}
