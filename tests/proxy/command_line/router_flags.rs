//! Command lines that were written for vllm-router.

use std::os::unix::fs::symlink;
use std::process::Command;

use serde_json::json;

use super::project;
use crate::support::*;

const FLAGS: &str = include_str!("../../fixtures/vllm-router-flags.txt");

struct Flag {
    fate: &'static str,
    name: &'static str,
    /// With its values.
    line: &'static str,
}

fn flags() -> Vec<Flag> {
    let rows = FLAGS.lines().filter(|row| !row.is_empty() && !row.starts_with('#'));
    let flag = |row: &'static str| {
        let (fate, line) = row.split_once(' ').unwrap();
        Flag { fate, name: line.split(' ').next().unwrap(), line }
    };
    rows.map(flag).collect()
}

fn words(line: &str) -> Vec<&str> {
    line.split_whitespace().collect()
}

async fn config(line: &str) -> (bool, String) {
    run(command(&words(&format!("config {line}")))).await
}

#[tokio::test]
async fn every_flag_meets_its_fate() {
    for Flag { fate, name, line } in flags() {
        let (accepted, output) = config(line).await;
        assert_eq!(accepted, fate != "refused", "{line}: {output}");
        assert_eq!(output.contains(&format!("{name} is refused: ")), !accepted, "{output}");
        let warnings = output.matches(&format!(" {name} has no effect")).count();
        assert_eq!(warnings, usize::from(fate == "idle"), "{line}: {output}");
        assert!(!output.contains("hunter2"), "{output}");
    }
}

#[tokio::test]
async fn all_idle_flags_twice_over_serve_with_one_warning_each() {
    let idle: Vec<_> = flags().into_iter().filter(|flag| flag.fate == "idle").collect();
    let once: Vec<_> = idle.iter().flat_map(|flag| words(flag.line)).collect();
    let proxy = Proxy::start(&once.repeat(2)).await;
    assert_eq!(proxy.lines_with("has no effect").len(), idle.len());
    for unwanted in ["hunter2", "Add Prefill", "Add Decode", "Registered"] {
        assert_eq!(proxy.lines_with(unwanted), [""; 0]);
    }
    Fleet::behind(proxy, [prefill(READ), decode(READ)]).await.assert_completes(json!({})).await;
}

#[tokio::test]
async fn values_keep_their_meaning() {
    for (line, expected) in [
        ("--retry-max-retries 9 --retry-max-retries=2", "max_attempts = 2"),
        ("--retry-max-retries 0", "max_attempts = 1"),
        ("--disable-retries --retry-max-retries 9", "max_attempts = 1"),
        ("--max-attempts 3 --retry-max-retries 9 --disable-retries", "max_attempts = 3"),
        (
            "--cors-allowed-origins http://a http://b --cors-allowed-origins=http://c",
            r#"cors_origin = ["http://a", "http://b", "http://c"]"#,
        ),
        ("--cors-origin http://a --cors-allowed-origins *", r#"cors_origin = ["http://a"]"#),
        ("--cors-allowed-origins --port 1", "cors_origin = []"),
        ("--api-key-validation-urls --worker-urls --port 1", "port = 1"),
        ("--max-tree-size -1 --selector=a=b --router-temperature -0.5 --port 1", "port = 1"),
        ("--policy random --policy kv_aware", r#"policy = "cache_aware""#),
        ("--prefill-policy=rendezvous_hash", r#"prefill_policy = "consistent_hash""#),
        ("--decode-policy sticky_least_loaded", r#"decode_policy = "consistent_hash""#),
        ("--vllm-discovery-address *:1", r#"vllm_discovery_address = "0.0.0.0:1""#),
        ("--queue-size 0 --queue-timeout-secs 0", "queue_timeout_secs = 600"),
        ("--queue-size 100", "max_queued_requests = 16384"),
        ("--worker-startup-timeout-secs 1800", "pair_wait_secs = 10"),
    ] {
        let (_, output) = config(line).await;
        assert!(output.lines().any(|shown| shown == expected), "{line}: {output}");
    }
}

#[tokio::test]
async fn a_mapped_flag_beats_a_variable() {
    let mut config = command(&["config", "--retry-max-retries", "2"]);
    config.env("MORIIO_PROXY_MAX_ATTEMPTS", "8");
    let (_, output) = run(config).await;
    assert!(output.contains("\nmax_attempts = 2\n"), "{output}");
}

#[tokio::test]
async fn a_mistake_names_the_flag_as_it_was_written() {
    for (line, expected) in [
        ("--kv-connector nixl", "--kv-connector nixl is refused: "),
        ("--backend=openai", "--backend openai is refused: "),
        ("--retry-max-retries -1", "--retry-max-retries: expected a whole number"),
        ("--cors-allowed-origins a.example", "--cors-allowed-origins: expected * or an origin"),
        ("--log-dir --port 1", "--log-dir needs a value"),
        ("--disable-retries=false", "--disable-retries takes no value"),
        ("--log-dirs x", "unexpected argument '--log-dirs'"),
        ("--queue-timeout-secs 0", "expected more than 0 seconds"),
    ] {
        let (accepted, output) = config(line).await;
        assert!(!accepted && output.contains(expected), "{line}: {output}");
    }
}

#[tokio::test]
async fn help_and_completions_leave_them_out() {
    for args in [&["--help"][..], &["config", "--help"], &["completions", "bash"]] {
        let (_, output) = run(command(args)).await;
        let shown: Vec<_> = output.split_whitespace().collect();
        assert!(shown.contains(&"--max-attempts"), "{output}");
        for flag in flags().iter().filter(|flag| shown.contains(&flag.name)) {
            let released = ["--prefill", "--decode", "--intra-node-data-parallel-size"];
            assert!(flag.fate == "setting" || released.contains(&flag.name), "{}", flag.name);
        }
    }
}

#[tokio::test]
async fn other_meanings_are_told_only_to_a_line_for_vllm_router() {
    let shared = "--api-key hunter2 --service-discovery-port 1 --max-concurrent-requests 1 --queue-timeout-secs 1";
    let (_, ours) = config(shared).await;
    assert!(ours.contains("port = 10001") && !ours.contains("Warning"), "{ours}");
    let (_, theirs) = config(&format!("--vllm-pd-disaggregation {shared}")).await;
    for name in words(shared).into_iter().step_by(2) {
        assert!(theirs.contains(&format!("{name} differs from vllm-router's")), "{name}: {theirs}");
    }
}

#[tokio::test]
async fn a_pinned_policy_is_told_once_what_it_gives_up() {
    let both = Proxy::start(&words("--policy round_robin --prefill-policy random")).await;
    let advice = both.lines_with("a policy is pinned");
    assert!(matches!(&advice[..], [one] if one.contains("choose prefill")), "{advice:?}");
    let decode_only = Proxy::start(&words("--decode-policy random")).await;
    assert_eq!(decode_only.lines_with("choose decode").len(), 1);
    assert_eq!(decode_only.lines_with("choose prefill"), [""; 0]);
    assert_eq!(Proxy::start(&[]).await.lines_with("a policy is pinned"), [""; 0]);
}

#[tokio::test]
async fn a_link_named_vllm_router_is_enough_to_be_taken_for_it() {
    let folder = tempfile::tempdir().unwrap();
    let link = folder.path().join("vllm-router");
    symlink(env!("CARGO_BIN_EXE_moriio-proxy"), &link).unwrap();
    let mut launch = Command::new(link);
    launch.env_clear().args(Proxy::command(&[]).get_args());
    assert_eq!(Proxy::spawn(launch).await.get("/health").await.status, 503);
}

#[tokio::test]
async fn the_wrapper_on_the_page_overrides_a_launchers_policy() {
    let page = std::fs::read_to_string(project("docs/migrating.md")).unwrap();
    let script = page.split("```").find_map(|block| block.strip_prefix("sh\n#!/bin/sh")).unwrap();
    let folder = tempfile::tempdir().unwrap();
    symlink(env!("CARGO_BIN_EXE_moriio-proxy"), folder.path().join("moriio-proxy")).unwrap();
    let host = own_loopback();
    let line = format!(
        "--vllm-pd-disaggregation --kv-connector moriio --vllm-discovery-address {host}:26369 \
         --host {host} --port 0 --worker-startup-timeout-secs 1800 --moriio-dp-size 16 \
         --policy consistent_hash --prefill-policy consistent_hash --decode-policy consistent_hash"
    );
    let mut launch = Command::new("/bin/sh");
    launch.args(["-c", script, "vllm-router"]).args(words(&line));
    launch.env_clear().env("PATH", folder.path()).env("MORIIO_PROXY_LOG_FORMAT", "json");
    let proxy = Proxy::spawn(launch).await;
    assert_eq!(proxy.lines_with("a policy is pinned"), [""; 0]);
    Fleet::behind(proxy, [prefill(READ), decode(READ)]).await.assert_completes(json!({})).await;
}
