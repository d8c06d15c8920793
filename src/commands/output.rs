//! What a subcommand gives back.

use std::io::Write;
use std::process::ExitCode;

use super::CommandError;

pub type CommandResult = Result<ExitCode, CommandError>;

/// Unlike `println!`, this survives a closed pipe.
pub fn print(text: &str) {
    let _ = writeln!(std::io::stdout(), "{}", text.trim_end());
}

pub fn exit_code(success: bool) -> ExitCode {
    if success { ExitCode::SUCCESS } else { ExitCode::FAILURE }
}
