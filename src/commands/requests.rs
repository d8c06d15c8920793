//! `requests`: `/requests` as tables.

use std::process::ExitCode;

use http::Method;
use jiff::{Timestamp, ToSpan, ZonedDateTime, civil};
use serde_json::Value;

use super::table::{table, time};
use super::{CommandError, CommandResult, Remote, print};
use crate::server::{DEFAULT_LIMIT, RequestList, RequestLists};
use crate::telemetry::RequestRecord;

#[derive(Debug, clap::Args)]
pub struct RequestsOptions {
    /// Part of a request's id, or of its client's or an instance's address, its model or its outcome
    text: Option<String>,
    /// Only those in flight within 90 s of this time of day, on this machine's clock
    #[arg(long, value_name = "HH:MM", value_parser = latest_time)]
    at: Option<Timestamp>,
    /// Only those with this `user` in their body
    #[arg(long)]
    user: Option<String>,
    /// Only this tenant's
    #[arg(long)]
    tenant: Option<String>,
    /// The most to show in each list
    #[arg(long, value_name = "N", default_value_t = DEFAULT_LIMIT)]
    limit: usize,
    /// Print the JSON of /requests, which has every field
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    remote: Remote,
}

/// Today's, or yesterday's if that is still hours away.
fn latest_time(text: &str) -> Result<Timestamp, jiff::Error> {
    let clock = civil::Time::strptime("%H:%M", text).or_else(|_| text.parse())?;
    let now = ZonedDateTime::now();
    let today = now.with().time(clock).build()?;
    Ok(if today > now.checked_add(1.hour())? { today.yesterday()? } else { today }.timestamp())
}

pub async fn run(options: RequestsOptions) -> CommandResult {
    let RequestsOptions { text, at, user, tenant, limit, json, remote } = options;
    let at = at.map(|at| at.as_second().to_string());
    let filters = [
        ("text", text),
        ("at", at),
        ("user", user),
        ("tenant", tenant),
        ("limit", Some(limit.to_string())),
    ];
    let mut query = form_urlencoded::Serializer::new(String::new());
    query.extend_pairs(filters.into_iter().filter_map(|(name, value)| Some((name, value?))));
    let path = format!("/requests?{}", query.finish());
    let document: Value = remote.connect()?.json(Method::GET, &path).await?;
    let lists: RequestLists =
        serde_json::from_value(document.clone()).map_err(CommandError::UnexpectedStatus)?;
    print(&if json { format!("{document:#}") } else { describe(&lists) });
    Ok(ExitCode::SUCCESS)
}

fn row(x: &RequestRecord) -> Vec<String> {
    let text = |text: &Option<String>| text.clone().unwrap_or("-".into());
    let millis = |millis: Option<f64>| millis.map_or("-".into(), |millis| time(millis / 1e3));
    let arrived = Timestamp::from_second(x.arrived as i64).unwrap_or_default();
    let status = x.status.filter(|status| *status != 200).map(|status| format!(" {status}"));
    let missed = x.missed.as_ref().map(|target| format!(", missed {target}"));
    let error = x.error.as_ref().map(|error| format!(": {error}"));
    vec![
        arrived.to_zoned_datetime(jiff::tz::TimeZone::system()).strftime("%T").to_string(),
        x.request_id.clone(),
        text(&x.tenant),
        text(&x.user),
        text(&x.prompt_tokens.map(|tokens| tokens.to_string())),
        millis(Some(x.queue_ms)),
        millis(x.prefill_ms),
        millis(x.first_token_ms),
        millis(x.per_token_ms),
        millis(x.longest_gap_ms),
        millis(Some(x.total_ms)),
        (x.attempts as usize).saturating_sub(x.sequences.unwrap_or(1)).to_string(),
        format!("{} > {}", text(&x.prefill), text(&x.decode)),
        text(&x.reason),
        [Some(x.outcome.clone()), status, missed, error].into_iter().flatten().collect(),
    ]
}

fn describe(lists: &RequestLists) -> String {
    let headings = [
        "ARRIVED", "ID", "TENANT", "USER", "PROMPT", "QUEUE", "PREFILL", "TTFT", "TPOT", "GAP",
        "TOTAL", "RETRIES", "RANKS", "REASON", "OUTCOME",
    ];
    let section = |(title, RequestList { matched, requests }): (&str, &RequestList)| {
        let rows =
            [headings.map(String::from).into()].into_iter().chain(requests.iter().map(|x| row(x)));
        match requests.len() {
            0 => format!("{title}: none\n"),
            shown => format!("{title}: {shown} of {matched}\n{}", table(&rows.collect::<Vec<_>>())),
        }
    };
    [("Running", &lists.running), ("Slowest", &lists.slowest), ("Failed", &lists.failed)]
        .map(section)
        .join("\n")
}
