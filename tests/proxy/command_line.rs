//! Flags, variables, files, and the documents that list them.

mod router_flags;

use std::path::{Path, PathBuf};

use serde_json::json;

use crate::support::*;

fn project(path: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join(path)
}

#[tokio::test]
async fn the_demo_checks_its_answer() {
    for mode in ["read", "write"] {
        let (succeeded, output) = run(command(&[
            "demo",
            "--once",
            "--mode",
            mode,
            "--port=0",
            "--service-discovery-port=0",
        ]))
        .await;
        assert!(
            succeeded
                && output.matches("___prefill_addr_").count() == 2
                && output.contains("http=127.0.0.1:"),
            "{output}"
        );
    }
}

#[tokio::test]
async fn a_vllm_router_command_line_works() {
    let host = own_loopback();
    let line = format!(
        "--vllm-pd-disaggregation --kv-connector moriio --vllm-discovery-address {host}:26368 --host {host} \
         --policy consistent_hash --prefill-policy round_robin --log-level warning --prefill http://127.0.0.1:1 9001 \
         --prefill http://127.0.0.1:2 --decode http://127.0.0.1:3 --intra-node-data-parallel-size 8 \
         --max-concurrent-requests 4096 --request-timeout-secs 1800 --max-payload-size 536870912 --log-format json"
    );
    let proxy = Proxy::spawn(command(&line.split(' ').collect::<Vec<_>>())).await;
    assert_eq!(
        (proxy.http.port(), proxy.discovery.port(), proxy.lines_with("has no effect").len()),
        (30000, 26368, 3)
    );
    Fleet::behind(proxy, [prefill(READ), decode(READ)]).await.assert_completes(json!({})).await;
}

#[tokio::test]
async fn flags_beat_variables_which_beat_the_file() {
    let file = tempfile::NamedTempFile::new().unwrap();
    let text = "\u{feff}max_attempts = 7\r\nmax_sequences = 7\r\nmax_instances = 7\r\napi_key = 'hunter2'\r\npeer = ['a:1']\r\naccess_log = true\r\n";
    std::fs::write(&file, text).unwrap();
    let mut config =
        command(&["config", file.path().to_str().unwrap(), "--max-attempts=9", "--peer=b:1"]);
    config.envs([
        ("MORIIO_PROXY_MAX_ATTEMPTS", "8"),
        ("MORIIO_PROXY_MAX_SEQUENCES", "8"),
        ("PROXY_LISTEN_BACKLOG", "77"),
    ]);
    config.env("MORIIO_PROXY_PORT", "tcp://127.0.0.1:1");
    let (_, output) = run(config).await;
    for line in [
        "max_attempts = 9",
        "max_sequences = 8",
        "max_instances = 7",
        "listen_backlog = 77",
        "port = 10001",
        "peer = [\"b:1\"]",
        "access_log = true",
    ] {
        assert!(output.lines().any(|shown| shown == line), "{line} is not in {output}");
    }
    assert!(!output.contains("hunter2"));
}

#[tokio::test]
async fn shipped_and_released_files_load_and_print_back() {
    let files = ["config", "tests/fixtures"]
        .into_iter()
        .flat_map(|folder| std::fs::read_dir(project(folder)).unwrap());
    let files: Vec<_> = files
        .map(|entry| entry.unwrap().path())
        .filter(|x| x.extension().is_some_and(|x| x == "toml"))
        .collect();
    assert!(files.len() >= 4);
    for path in files {
        let (loaded, output) = run(command(&["config", path.to_str().unwrap()])).await;
        assert!(loaded, "{output}");
        let printed = tempfile::NamedTempFile::new().unwrap();
        std::fs::write(&printed, &output).unwrap();
        let (_, again) = run(command(&["config", printed.path().to_str().unwrap()])).await;
        assert_eq!(again, output.replace("_key is set", "_key is not set"));
    }
}

#[tokio::test]
async fn the_default_file_lists_every_setting_with_its_default() {
    let (_, defaults) = run(command(&["config"])).await;
    let file = std::fs::read_to_string(project("config/default.toml")).unwrap();
    let unset = |line| str::strip_suffix(line, " is not set").map(|key| (&key[2..], "[]"));
    let settings: Vec<(&str, &str)> = defaults
        .lines()
        .skip(1)
        .filter_map(|line| line.split_once(" = ").or_else(|| unset(line)))
        .collect();
    for (key, default) in &settings {
        let line = format!("# {key} = {}", if *default == "[]" { "" } else { default });
        assert!(file.contains(&line), "default.toml lacks {line}");
    }
}

#[tokio::test]
async fn completions_and_help_name_the_subcommands() {
    for args in [
        &["--help"][..],
        &["completions", "bash"],
        &["completions", "zsh"],
        &["completions", "fish"],
    ] {
        let (succeeded, output) = run(command(args)).await;
        assert!(succeeded && output.contains("verify") && output.contains("allow-instance"));
    }
}

#[tokio::test]
async fn the_man_pages_have_every_flag_of_help_and_no_key() {
    let parent = tempfile::tempdir().unwrap();
    let folder = parent.path().join("man/man1");
    let mut man = command(&["man", folder.to_str().unwrap()]);
    man.envs([("MORIIO_PROXY_API_KEY", "hunter2"), ("MORIIO_PROXY_ADMIN_KEY", "hunter2")]);
    assert_eq!(run(man).await, (true, String::new()));
    for (name, args) in [
        ("moriio-proxy.1", &["--help"][..]),
        ("moriio-proxy-status.1", &["status", "--help"]),
        ("moriio-proxy-drain.1", &["drain", "--help"]),
    ] {
        let page = std::fs::read_to_string(folder.join(name)).unwrap().replace("\\-", "-");
        let (_, help) = run(command(args)).await;
        let flags: Vec<_> = help
            .lines()
            .filter_map(|line| line.strip_prefix("      --")?.split([' ', '[']).next())
            .collect();
        assert!(flags.contains(&"api-key"), "{help}");
        for flag in flags {
            assert!(page.contains(&format!("\\fB--{flag}\\fR")), "{name} lacks --{flag}");
        }
        assert!(!page.contains("hunter2"));
    }
    let (succeeded, output) =
        run(command(&["man", folder.join("moriio-proxy.1").to_str().unwrap()])).await;
    assert!(!succeeded && output.contains("cannot write the man pages"), "{output}");
}
