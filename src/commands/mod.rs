//! The subcommands.

mod demo;
mod drain;
mod remote;
mod show_config;
mod status;
mod table;
mod verify;

use std::io::Write;
use std::process::ExitCode;
use std::sync::Arc;

pub use demo::DemoOptions;
pub use drain::DrainOptions;
pub use remote::Remote;
pub use verify::VerifyOptions;

use crate::cli::{self, Invocation};
use crate::config::Config;
use crate::server::Proxy;
use crate::telemetry::{LogWriter, Telemetry, start_logging};

type Outcome = Result<ExitCode, String>;

pub fn run(invocation: Invocation) -> Outcome {
    match invocation {
        Invocation::Serve(config) => with_proxy(config, async |proxy| {
            proxy.serve().await;
            Ok(ExitCode::SUCCESS)
        }),
        Invocation::Demo(config, options) => {
            with_proxy(config, async |proxy| demo::run(proxy, options).await)
        }
        Invocation::Config(config, matches) => {
            print(&show_config::as_toml(&config, &matches));
            Ok(ExitCode::SUCCESS)
        }
        Invocation::Status { remote, json } => block_on(status::run(remote, json)),
        Invocation::Alive(remote) => block_on(status::alive(remote)),
        Invocation::Verify(options) => block_on(verify::run(options)),
        Invocation::Drain(options) => block_on(drain::drain(options)),
        Invocation::Resume { remote, address } => block_on(drain::resume(remote, address)),
        Invocation::Completions(shell) => {
            let mut script = Vec::new();
            clap_complete::generate(
                shell,
                &mut cli::command(),
                env!("CARGO_PKG_NAME"),
                &mut script,
            );
            print(&String::from_utf8_lossy(&script));
            Ok(ExitCode::SUCCESS)
        }
    }
}

fn with_proxy(config: Arc<Config>, then: impl AsyncFnOnce(Proxy) -> Outcome) -> Outcome {
    let telemetry = Telemetry::new(&config.settings)?;
    let log = LogWriter::start(telemetry.metrics.dropped_log_lines.clone())
        .map_err(|error| format!("cannot start: {error}"))?;
    start_logging(&config.settings, log.clone());
    let outcome = block_on(async { then(Proxy::start(config, telemetry).await?).await });
    log.finish();
    outcome
}

fn block_on(command: impl Future<Output = Outcome>) -> Outcome {
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build();
    let runtime = runtime.map_err(|error| format!("cannot start: {error}"))?;
    let outcome = runtime.block_on(command);
    // Dropping it would wait for name lookups and ZMQ sockets, which the exit ends anyway.
    std::mem::forget(runtime);
    outcome
}

/// Unlike `println!`, this survives a closed pipe.
fn print(text: &str) {
    let _ = writeln!(std::io::stdout(), "{}", text.trim_end());
}

fn exit_code(success: bool) -> ExitCode {
    if success { ExitCode::SUCCESS } else { ExitCode::FAILURE }
}
