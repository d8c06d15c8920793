//! `status`: `/workers` as a table.

use http::Method;
use serde_json::Value;

use super::table::{printable, table};
use super::{CommandError, CommandResult, Remote, exit_code, print};
use crate::server::{Status, WorkerStatus};

pub async fn run(remote: Remote, json: bool) -> CommandResult {
    let document: Value = remote.connect()?.json(Method::GET, "/workers").await?;
    let status: Status =
        serde_json::from_value(document.clone()).map_err(CommandError::UnexpectedStatus)?;
    print(&if json { format!("{document:#}") } else { describe(&status) });
    Ok(exit_code(status.ready))
}

pub async fn alive(remote: Remote) -> CommandResult {
    let health: Value = remote.connect()?.json(Method::GET, "/liveness").await?;
    Ok(exit_code(health["status"] == "ok"))
}

fn row(worker: &WorkerStatus) -> Vec<String> {
    let model = match &worker.models[..] {
        [] => "?".into(),
        [only] => only.clone(),
        [first, others @ ..] => format!("{first} +{}", others.len()),
    };
    vec![
        worker.role.clone(),
        worker.address.clone(),
        model,
        worker.mode.clone(),
        worker.version.clone().unwrap_or("?".into()),
        worker.tp_size.to_string(),
        worker.dp_size.to_string(),
        worker.nodes.map_or("?".into(), |nodes| nodes.to_string()),
        if worker.listed { "listed".into() } else { format!("{:.0}s ago", worker.last_ping_secs) },
        worker.requests().to_string(),
        worker.ranks.iter().map(|rank| rank.tokens).sum::<u64>().to_string(),
        state(worker),
    ]
}

fn state(worker: &WorkerStatus) -> String {
    let drained = if worker.drained && worker.state != "draining" { ", and drained" } else { "" };
    let reason = worker.reason.as_ref().map(|reason| format!(": {reason}"));
    let state = if worker.unpaired { "unpaired" } else { &worker.state };
    format!("{state}{drained}{}", reason.unwrap_or_default())
}

/// `None` for an instance on one node.
fn list_nodes(worker: &WorkerStatus) -> Option<String> {
    let nodes = worker.nodes.filter(|nodes| *nodes > 1)? as usize;
    let unknown = nodes.saturating_sub(worker.hosts.len());
    let unknown = if unknown > 0 { format!(", and {unknown} unknown") } else { String::new() };
    Some(format!("{} {}: {}{unknown}", worker.role, worker.address, worker.hosts.join(" ")))
}

fn describe(status: &Status) -> String {
    let state = match status.ready {
        _ if status.stopping => "Stopping",
        true => "Ready",
        false => "Not ready",
    };
    let mut text = format!("{state}: {} in flight, {} waiting\n", status.in_flight, status.queued);
    if !status.workers.is_empty() {
        let headings = [
            "ROLE", "ADDRESS", "MODEL", "MODE", "VERSION", "TP", "DP", "NODES", "PING", "REQUESTS",
            "TOKENS", "STATE",
        ];
        let rows =
            [headings.map(String::from).into()].into_iter().chain(status.workers.iter().map(row));
        text += &format!("\n{}", table(&rows.collect::<Vec<_>>()));
    }
    let pings = status.rejected_pings.iter().map(|ping| {
        format!(
            "{} from {}, last {:.0}s ago: {}",
            ping.count, ping.sender, ping.last_seen_secs, ping.reason
        )
    });
    let gone = status.gone.iter().map(|gone| {
        let drained = if gone.drained { ", and drained until it is resumed" } else { "" };
        format!(
            "{} {}, last seen {:.0}s ago{drained}",
            gone.role, gone.address, gone.last_seen_secs
        )
    });
    let from_file = format!(
        "From the state file {}",
        printable(status.state_file.as_deref().unwrap_or_default())
    );
    for (title, lines) in [
        ("Nodes", status.workers.iter().filter_map(list_nodes).collect()),
        ("Problems", status.problems.clone()),
        (&from_file, status.restored.clone()),
        ("Gone", gone.collect()),
        ("Rejected pings", pings.collect()),
    ] {
        if !lines.is_empty() {
            text += &format!("\n{title}:\n");
            text.extend(lines.iter().map(|line| format!("  {}\n", printable(line))));
        }
    }
    text
}
