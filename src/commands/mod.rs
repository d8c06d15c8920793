//! The subcommands.

mod demo;
mod demo_traffic;
mod drain;
mod error;
mod output;
mod reload;
mod remote;
mod report;
mod requests;
mod run;
mod serve;
mod status;
mod table;
mod verify;

pub use demo::DemoOptions;
pub use drain::DrainOptions;
pub use error::CommandError;
use output::{CommandResult, exit_code, print};
pub use remote::Remote;
pub use report::ReportOptions;
pub use requests::RequestsOptions;
pub use run::{Invocation, run};
pub use verify::VerifyOptions;
