//! A proxy for vLLM's disaggregated prefill/decode serving with the MoRIIO KV connector.
//!
//! The product is the `moriio-proxy` binary, and this library offers only its entry point.
//! `docs/design/architecture.md` maps the modules.

mod attempt;
mod cache;
mod cli;
mod commands;
mod config;
mod dealer;
mod error;
mod fleet;
mod health;
mod json;
mod moriio;
mod openai;
mod params;
mod placement;
mod proof;
mod replica;
mod report;
mod request;
mod schedule;
mod server;
// The integration tests include this module too, and use the faults that the demo does not.
#[allow(dead_code)]
mod sim;
mod sources;
mod state;
mod telemetry;
mod upstream;

#[cfg(test)]
#[path = "../benchmarks/harness/mod.rs"]
mod harness;
#[cfg(fuzzing)]
pub mod properties;
#[cfg(all(test, not(fuzzing)))]
mod properties;

use std::process::ExitCode;

/// Runs the command line of this process, as the `moriio-proxy` binary does.
pub fn run() -> ExitCode {
    match cli::parse().and_then(commands::run) {
        Ok(code) => code,
        Err(commands::CommandError::Usage(error)) => {
            // clap knows which stream each message goes to, and `--help` is among them, with code 0.
            let _ = error.print();
            u8::try_from(error.exit_code()).map_or(ExitCode::FAILURE, ExitCode::from)
        }
        Err(error) => {
            eprintln!("error: {error}");
            ExitCode::FAILURE
        }
    }
}
