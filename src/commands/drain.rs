//! `drain` and `resume`.

use std::process::ExitCode;
use std::time::{Duration, Instant};

use http::Method;

use super::{CommandError, CommandResult, Remote, print};
use crate::server::{Status, WorkerStatus};

#[derive(Debug, clap::Args)]
pub struct DrainOptions {
    /// The instance's HOST:PORT, as `status` shows it
    address: String,
    /// Drain it even if no other instance can take its place
    #[arg(long)]
    force: bool,
    /// Move its streams to other instances where that is exact. Needs --resume-streams
    #[arg(long)]
    now: bool,
    /// How long to wait for its requests to finish
    #[arg(long, default_value = "600")]
    timeout_secs: u32,
    #[command(flatten)]
    remote: Remote,
}

fn path(address: &str, action: &str) -> String {
    format!("/workers/{}/{action}", address.trim_start_matches("http://").trim_end_matches('/'))
}

pub async fn drain(
    DrainOptions { address, force, now, timeout_secs, remote }: DrainOptions,
) -> CommandResult {
    let client = remote.connect()?;
    let began = Instant::now();
    let action = format!("drain?force={force}&now={now}");
    let worker: WorkerStatus = client.json(Method::POST, &path(&address, &action)).await?;
    let address = &worker.address;
    let mut requests = worker.requests();
    print(&format!("{address} takes no new requests, and has {requests} to finish."));
    while requests > 0 {
        if began.elapsed().as_secs() >= timeout_secs.into() {
            return Err(CommandError::StillDraining { address: address.clone(), requests });
        }
        tokio::time::sleep(Duration::from_millis(200)).await;
        let status: Status = client.json(Method::GET, "/workers").await?;
        requests = status
            .workers
            .iter()
            .filter(|worker| worker.address == *address)
            .map(WorkerStatus::requests)
            .sum();
    }
    print(&format!("{address} is drained."));
    Ok(ExitCode::SUCCESS)
}

pub async fn resume(remote: Remote, address: String) -> CommandResult {
    let worker: WorkerStatus =
        remote.connect()?.json(Method::POST, &path(&address, "resume")).await?;
    print(&format!("{} is {}.", worker.address, worker.state));
    Ok(ExitCode::SUCCESS)
}
