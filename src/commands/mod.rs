//! The subcommands.

mod demo;
mod drain;
mod error;
mod remote;
mod serve;
mod status;
mod table;
mod verify;

use std::io::Write;
use std::process::ExitCode;
use std::sync::Arc;

pub use demo::DemoOptions;
pub use drain::DrainOptions;
pub use error::CommandError;
pub use remote::Remote;
use serve::Proxy;
pub use verify::VerifyOptions;

use crate::config::{Config, ConfigSources};
use crate::telemetry::{LogWriter, Telemetry, start_logging};

type CommandResult = Result<ExitCode, CommandError>;

/// What the command line asks for.
pub enum Invocation {
    Serve(ConfigSources),
    Demo(ConfigSources, DemoOptions),
    Config(ConfigSources),
    Status { remote: Remote, json: bool },
    Alive(Remote),
    Verify(VerifyOptions),
    Drain(DrainOptions),
    Resume { remote: Remote, address: String },
    Completions { shell: clap_complete::Shell, command: Box<clap::Command> },
}

pub fn run(invocation: Invocation) -> CommandResult {
    match invocation {
        Invocation::Serve(sources) => with_proxy(sources.load()?, async |proxy| {
            proxy.serve().await;
            Ok(ExitCode::SUCCESS)
        }),
        Invocation::Demo(sources, options) => {
            with_proxy(sources.load()?, async |proxy| demo::run(proxy, options).await)
        }
        Invocation::Config(sources) => {
            print(&sources.to_toml()?);
            Ok(ExitCode::SUCCESS)
        }
        Invocation::Status { remote, json } => block_on(status::run(remote, json)),
        Invocation::Alive(remote) => block_on(status::alive(remote)),
        Invocation::Verify(options) => block_on(verify::run(options)),
        Invocation::Drain(options) => block_on(drain::drain(options)),
        Invocation::Resume { remote, address } => block_on(drain::resume(remote, address)),
        Invocation::Completions { shell, mut command } => {
            let mut script = Vec::new();
            clap_complete::generate(shell, &mut command, env!("CARGO_PKG_NAME"), &mut script);
            print(&String::from_utf8_lossy(&script));
            Ok(ExitCode::SUCCESS)
        }
    }
}

fn with_proxy(
    config: Arc<Config>,
    then: impl AsyncFnOnce(Proxy) -> CommandResult,
) -> CommandResult {
    let telemetry = Telemetry::new(&config.settings).map_err(start_failed)?;
    let log = LogWriter::start(telemetry.metrics.dropped_log_lines.clone())
        .map_err(CommandError::Runtime)?;
    start_logging(&config.settings, log.clone());
    let outcome = block_on(async {
        then(Proxy::start(config, telemetry).await.map_err(start_failed)?).await
    });
    log.finish();
    outcome
}

fn start_failed(cause: impl Into<Box<dyn std::error::Error + Send + Sync>>) -> CommandError {
    CommandError::Start(cause.into())
}

fn block_on(command: impl Future<Output = CommandResult>) -> CommandResult {
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build();
    let runtime = runtime.map_err(CommandError::Runtime)?;
    let result = runtime.block_on(command);
    // Dropping it would wait for name lookups and ZMQ sockets, which the exit ends anyway.
    std::mem::forget(runtime);
    result
}

/// Unlike `println!`, this survives a closed pipe.
fn print(text: &str) {
    let _ = writeln!(std::io::stdout(), "{}", text.trim_end());
}

fn exit_code(success: bool) -> ExitCode {
    if success { ExitCode::SUCCESS } else { ExitCode::FAILURE }
}
