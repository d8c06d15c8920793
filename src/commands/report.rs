//! `report`: `/report` as text.

use std::num::NonZeroU32;
use std::process::ExitCode;

use http::Method;
use serde_json::Value;

use super::table::{printable, table, time};
use super::{CommandError, CommandResult, Remote, print};
use crate::report::{LONGEST_WINDOW, Limit, Percentiles, Report, Side, Stages};
use crate::server::DEFAULT_WINDOW_SECS;

#[derive(Debug, clap::Args)]
pub struct ReportOptions {
    #[command(flatten)]
    remote: Remote,
    /// How far back to look, up to an hour
    #[arg(long, value_name = "SECS", default_value_t = DEFAULT_WINDOW_SECS,
          value_parser = clap::value_parser!(u64).range(1..=LONGEST_WINDOW.as_secs()))]
    window_secs: u64,
    /// The base model to report on [default: the one with the most requests]
    #[arg(long)]
    model: Option<String>,
    /// Judge requests by this time to first token [default: the proxy's targets]
    #[arg(long, value_name = "MS")]
    target_ttft_ms: Option<NonZeroU32>,
    /// The same for the time per output token
    #[arg(long, value_name = "MS")]
    target_tpot_ms: Option<NonZeroU32>,
    /// Print the JSON of /report
    #[arg(long)]
    json: bool,
}

pub async fn run(options: ReportOptions) -> CommandResult {
    let mut query = form_urlencoded::Serializer::new(String::new());
    query.append_pair("window_secs", &options.window_secs.to_string());
    query.extend_pairs(options.model.iter().map(|model| ("model", model)));
    for (name, millis) in
        [("target_ttft_ms", options.target_ttft_ms), ("target_tpot_ms", options.target_tpot_ms)]
    {
        query.extend_pairs(millis.map(|millis| (name, millis.to_string())));
    }
    let path = format!("/report?{}", query.finish());
    let document: Value = options.remote.connect()?.json(Method::GET, &path).await?;
    let report: Report =
        serde_json::from_value(document.clone()).map_err(CommandError::UnexpectedStatus)?;
    print(&if options.json { format!("{document:#}") } else { describe(&report) });
    Ok(ExitCode::SUCCESS)
}

fn percent(share: f64) -> String {
    format!("{:.0}%", share * 100.0)
}

/// `last` names the stage that follows prefill.
fn describe_stages(title: &str, last: &str, stages: &Stages) -> String {
    let parts = [
        ("in the proxy", stages.queue_secs),
        ("prefill", stages.prefill_secs),
        (last, stages.handoff_secs),
        ("on one instance", stages.single_secs),
    ];
    let row = |(name, seconds): (&str, f64)| {
        vec![format!("  {name}"), time(seconds), percent(seconds / stages.total_secs)]
    };
    let rows: Vec<_> = parts.into_iter().filter(|(_, seconds)| *seconds > 0.0).map(row).collect();
    format!(
        "{title}: {} on average, over {}\n{}",
        time(stages.total_secs),
        stages.requests,
        table(&rows)
    )
}

fn describe_times(report: &Report) -> Option<String> {
    let row = |name: &str, times: Option<Percentiles>, target: Option<f64>| {
        let Percentiles { p50, p90, p99 } = times?;
        Some(vec![name.into(), time(p50), time(p90), time(p99), target.map_or("none".into(), time)])
    };
    let mut rows = vec![["TIME", "P50", "P90", "P99", "TARGET"].map(String::from).into()];
    rows.push(row("to first token", report.ttft_secs, report.target_ttft_secs)?);
    rows.extend(row("per output token", report.tpot_secs, report.target_tpot_secs));
    Some(table(&rows))
}

fn describe_targets(report: &Report) -> Option<String> {
    let x = report.attainment.as_ref()?;
    let mut text =
        format!("Within the targets: {} of {} requests\n", percent(x.in_time), x.requests);
    for (share, what) in [
        (x.missed_ttft.prefill, "had a late first token, mostly from prefill"),
        (x.missed_ttft.decode, "had a late first token, mostly from decode"),
        (x.missed_tpot.decode, "had slow tokens, on a decode"),
        (x.missed_tpot.prefill, "had slow tokens, on a prefill"),
        (x.failed, "failed"),
    ] {
        text.extend((share > 0.0).then(|| format!("  {} {what}\n", percent(share))));
    }
    text += &match &report.capacity {
        Some(x) => format!(
            "This mix fits about {} requests a minute within them: {} with one more prefill, {} with one more decode\n",
            x.now, x.with_one_more_prefill, x.with_one_more_decode
        ),
        None => "These are too few to say how many would fit\n".into(),
    };
    Some(text)
}

fn describe_sides(report: &Report) -> String {
    let row = |name: &str, side: &Side| {
        vec![
            name.to_owned(),
            side.instances.to_string(),
            side.nodes.to_string(),
            side.gpus.to_string(),
            percent(side.full),
            format!("{:.1}", side.serving),
            format!("{:.1}", side.waiting),
        ]
    };
    let headings =
        ["SIDE", "INSTANCES", "NODES", "GPUS", "FULL", "SERVING", "WAITING"].map(String::from);
    table(&[headings.into(), row("prefill", &report.prefill), row("decode", &report.decode)])
}

fn describe_findings(report: &Report) -> String {
    let tokens = &report.tokens;
    let mut text = format!(
        "Tokens: {} sent to prefills, {} generated by decodes\n",
        tokens.sent_to_prefills, tokens.generated_by_decodes
    );
    if let Some(shapes) = &report.served_by {
        let [pair, prefill, decode] = [shapes.pair, shapes.prefill, shapes.decode].map(percent);
        text += &format!(
            "Served by: a pair {pair}, a prefill alone {prefill}, a decode alone {decode}\n"
        );
    }
    if let Some(reusable) = tokens.reusable_share.map(percent) {
        let hits =
            tokens.hit_share.map_or("unknown (no prefill has reported any)".into(), |share| {
                format!("{} of prompt tokens", percent(share))
            });
        text += &format!("Cache hits: {hits}; at least {reusable} could have been reused\n");
    }
    if let Some(pair) = &report.slowest_pair {
        let others =
            pair.others_handoff_secs.map(|x| format!(", against {} for the others", time(x)));
        text += &format!(
            "Slowest pair: {} -> {}, with a hand-off of {}{}\n",
            printable(&pair.prefill),
            printable(&pair.decode),
            time(pair.handoff_secs),
            others.unwrap_or_default()
        );
    }
    text
}

fn describe(report: &Report) -> String {
    let mut sections = Vec::new();
    if report.advice.limit != Limit::NoRequests && report.busy_secs > 0.0 {
        let model = report.model.as_deref().filter(|model| !model.is_empty());
        sections.push(format!(
            "{}: {} requests in the last {} s, on {}P{}D\nBusy for {:.0} s, at {:.1} requests a second with {:.1} in flight\n",
            printable(model.unwrap_or("The fleet")),
            report.requests,
            report.window_secs,
            report.prefill.instances,
            report.decode.instances,
            report.busy_secs,
            report.requests_per_sec,
            report.in_flight,
        ));
        sections.extend(describe_times(report).into_iter().chain(describe_targets(report)));
        let (streamed, unstreamed) = (report.streamed.iter(), report.unstreamed.iter());
        sections.extend(streamed.map(|x| describe_stages("Time to first token", "hand-off", x)));
        sections.extend(
            unstreamed.map(|x| describe_stages("Time to an unstreamed answer", "decode", x)),
        );
        sections.extend([describe_sides(report), describe_findings(report)]);
    }
    if !report.other_models.is_empty() {
        let others = printable(&report.other_models.join(", "));
        sections.push(format!("Other models, for --model: {others}\n"));
    }
    sections.push(printable(&report.advice.text));
    sections.join("\n")
}
