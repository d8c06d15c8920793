//! The manual's reference of metrics, and its links.

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};

use serde_json::json;

use crate::support::generated::assert_generated;
use crate::support::*;

/// Each of their values has a series from the start.
const CLOSED_LABELS: [&str; 6] = ["cause", "finding", "method", "outcome", "result", "state"];

fn labels_of(metrics: &str, series: &str) -> String {
    let mut labels = BTreeMap::<_, BTreeSet<_>>::new();
    let sets = metrics.lines().filter_map(|x| x.strip_prefix(series)?.strip_prefix('{'));
    let pairs = sets.flat_map(|set| set.split('}').next().unwrap().split(','));
    for (label, value) in pairs.filter_map(|pair| pair.split_once('=')) {
        labels.entry(label).or_default().insert(value.trim_matches('"'));
    }
    let describe = |(label, values)| match CLOSED_LABELS.contains(&label) {
        true => format!("`{label}` ({})", Vec::from_iter(values).join(", ")),
        false => format!("`{label}`"),
    };
    labels.into_iter().map(describe).collect::<Vec<_>>().join(", ")
}

#[tokio::test]
async fn the_metrics_reference_is_current() {
    let file = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&file, "[[tenant]]\nname = 'team'\nkey = 'key'\ntarget_ttft_ms = 60000")
        .unwrap();
    let fleet = Fleet::of(1, READ, &["--config", file.path().to_str().unwrap()], |_| ()).await;
    let mut metrics = String::new();
    eventually("the series that follow requests exist", async || {
        let request = fleet.request("/v1/completions", &completion(json!({"stream": true})));
        assert_eq!(Answer::to(request.bearer_auth("key")).await.status, 200);
        metrics = Answer::to(fleet.client.get(fleet.url("/metrics")).bearer_auth("key")).await.body;
        [
            "saturation{",
            "rank_prefix_cache_hits_total{",
            "waited_seconds_total{",
            "\nmoriio_proxy_in_time",
        ]
        .iter()
        .all(|series| metrics.contains(series))
    })
    .await;
    let lines: Vec<_> = metrics.lines().collect();
    let row = |lines: &[&str]| {
        let (name, help) = lines[0].strip_prefix("# HELP moriio_proxy_")?.split_once(' ')?;
        let (suffix, of_series, kind) = match lines[1].rsplit(' ').next()? {
            "counter" => ("_total", "_total", ""),
            "histogram" => ("", "_count", "Histogram. "),
            _ => ("", "", ""),
        };
        let labels = labels_of(&metrics, &format!("moriio_proxy_{name}{of_series}"));
        Some(format!("| `{name}{suffix}` | {labels} | {kind}{} |\n", help.trim_end_matches('.')))
    };
    let rows: String =
        lines.windows(2).filter_map(row).collect::<BTreeSet<_>>().into_iter().collect();
    assert_generated(
        "metrics.md",
        &format!("\n| Metric | Labels | Meaning |\n|---|---|---|\n{rows}"),
    );
}

fn pages_in(folder: PathBuf) -> impl Iterator<Item = PathBuf> {
    let paths = std::fs::read_dir(folder).unwrap().map(|entry| entry.unwrap().path());
    paths.filter(|path| path.extension().is_some_and(|x| x == "md"))
}

fn anchor_of(heading: &str) -> String {
    let title = heading.trim_start_matches('#').trim().to_lowercase().replace(' ', "-");
    title.chars().filter(|x| x.is_alphanumeric() || "-_".contains(*x)).collect()
}

#[test]
fn every_link_between_pages_leads_to_a_heading() {
    let root = Path::new(env!("CARGO_MANIFEST_DIR"));
    let mut broken = Vec::new();
    for page in ["", "docs", "docs/design"].into_iter().flat_map(|x| pages_in(root.join(x))) {
        let text = std::fs::read_to_string(&page).unwrap();
        for link in text.split("](").skip(1).filter_map(|rest| rest.split(')').next()) {
            let (file, anchor) = link.split_once('#').unwrap_or((link, ""));
            if link.contains("://") || !(file.is_empty() || file.ends_with(".md")) {
                continue;
            }
            let target = if file.is_empty() { page.clone() } else { page.with_file_name(file) };
            let has_anchor = |text: String| {
                let mut headings = text.lines().filter(|line| line.starts_with('#'));
                anchor.is_empty() || headings.any(|heading| anchor_of(heading) == anchor)
            };
            if !std::fs::read_to_string(target).is_ok_and(has_anchor) {
                broken.push(format!("{}: {link}", page.display()));
            }
        }
    }
    assert!(broken.is_empty(), "{broken:#?}");
}
