//! SIGHUP, and key and certificate files that change by themselves.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Stdio;
use std::time::Duration;

use serde_json::json;
use tempfile::TempDir;

use crate::sim::Spec;
use crate::support::*;

const APPLIED: &str = r#"config_reloads_total{outcome="applied"}"#;
const SUCCESSFUL: &str = "config_last_reload_successful";

/// A folder that is updated as Kubernetes updates a mounted secret.
struct Mount(TempDir);

impl Mount {
    fn with(files: &[(&str, &str)]) -> Self {
        let mount = Self(tempfile::tempdir().unwrap());
        mount.swap(files);
        for (name, _) in files {
            std::os::unix::fs::symlink(Path::new("..data").join(name), mount.path(name)).unwrap();
        }
        mount
    }

    fn path(&self, name: &str) -> PathBuf {
        self.0.path().join(name)
    }

    fn flag(&self, flag: &str, name: &str) -> String {
        format!("--{flag}={}", self.path(name).display())
    }

    fn swap(&self, files: &[(&str, &str)]) {
        let version = self.path(&format!("..{}", uuid::Uuid::new_v4()));
        fs::create_dir(&version).unwrap();
        for (name, text) in files {
            fs::write(version.join(name), text).unwrap();
        }
        std::os::unix::fs::symlink(version, self.path("..data_tmp")).unwrap();
        fs::rename(self.path("..data_tmp"), self.path("..data")).unwrap();
    }

    fn write(&self, name: &str, text: &str) {
        fs::write(self.path(name), text).unwrap();
    }
}

async fn accepts(proxy: &Proxy, key: &str) -> bool {
    Answer::to(proxy.client.get(proxy.url("/workers")).bearer_auth(key)).await.status == 200
}

#[tokio::test]
async fn new_settings_apply_to_new_requests_and_a_stream_keeps_its_own() {
    let mount = Mount::with(&[("config", "api_key = 'old'")]);
    let slow = Spec { step: Duration::from_millis(20), ..decode(READ) };
    let fleet = Fleet::start(&[&mount.flag("config", "config")], [prefill(READ), slow]).await;
    let request = completion(json!({"stream": true, "max_tokens": 50}));
    let stream = fleet.request("/v1/completions", &request).bearer_auth("old").send().await;
    fleet.decodes[0].set_hung(true);

    let text = "max_sequences = 1\naccess_log = true\nstream_idle_timeout_secs = 0.001\n\
                [[tenant]]\nname = 'team'\nkey = 'new'";
    mount.write("config", text);
    assert!(fleet.reload().await);
    assert!(!accepts(&fleet, "old").await);
    let two = fleet.request("/v1/completions", &completion(json!({"n": 2})));
    assert_eq!(Answer::to(two.bearer_auth("new")).await.status, 400);

    fleet.decodes[0].set_hung(false);
    assert_eq!(Answer::read(stream.unwrap()).await.text(), expected(&request));
}

#[tokio::test]
async fn a_bad_file_leaves_everything_as_it_was_until_a_good_one_is_read() {
    let mount = Mount::with(&[("config", "api_key = 'old'"), ("admin", "first")]);
    let flags = [mount.flag("config", "config"), mount.flag("admin-key-file", "admin")];
    let proxy = Proxy::start(&[&flags[0], &flags[1]]).await;
    assert_eq!(proxy.metric(SUCCESSFUL).await, Some(1.0));
    for (text, message) in [
        ("api_key = 'hunter2'\nmax_attempts = 'many'", "line 2, key `max_attempts`"),
        ("api_key = 'hunter2", "line 1, key `api_key`"),
        ("api_key_file = 'absent'", "api_key_file absent"),
        ("", "is empty"),
    ] {
        mount.write("config", text);
        assert!(!proxy.reload().await);
        assert_eq!(proxy.logged(message).await["level"], "ERROR");
        assert!(accepts(&proxy, "old").await && !accepts(&proxy, "hunter2").await);
    }
    assert_eq!(proxy.lines_with("hunter2"), [""; 0]);

    mount.write("admin", "second");
    eventually("the key is read", async || proxy.metric(APPLIED).await == Some(1.0)).await;
    assert!(accepts(&proxy, "second").await);
    assert_eq!(proxy.metric(SUCCESSFUL).await, Some(0.0));

    mount.write("config", "api_key = 'new'");
    assert!(proxy.reload().await);
}

#[tokio::test]
async fn a_setting_that_needs_a_restart_is_named_and_the_others_apply() {
    let mount = Mount::with(&[("config", "log_level = 'error'\nmax_buffered_bytes = 300000000")]);
    let proxy = Proxy::start(&[&mount.flag("config", "config")]).await;
    mount.write("config", "max_buffered_bytes = 300000000");
    assert!(proxy.reload().await);
    proxy.logged("reloaded the settings").await;

    mount.write("config", "policy = 'round_robin'\napi_key = 'new'");
    assert!(proxy.reload().await);
    proxy.logged("policy has changed, but keeps its old value").await;
    proxy.logged("max_buffered_bytes has changed").await;
    assert!(accepts(&proxy, "new").await && !accepts(&proxy, "other").await);

    // This fits the default buffer, but not the one that is in force.
    mount.write("config", "max_payload_size = 400000000");
    assert!(!proxy.reload().await);
}

#[tokio::test]
async fn the_allow_list_can_narrow_and_widen_but_not_go() {
    let wide = "allow_instance = ['127.0.0.0/8']";
    let mount = Mount::with(&[("config", wide)]);
    let fleet = Fleet::start(&[&mount.flag("config", "config")], [prefill(READ)]).await;
    mount.write("config", "allow_instance = ['127.0.0.1']");
    assert!(fleet.reload().await);
    eventually("it is forgotten", async || fleet.workers().await["workers"] == json!([])).await;

    mount.write("config", "allow_instance = []");
    assert!(fleet.reload().await);
    fleet.logged("allow_instance has changed, but keeps its old value").await;
    let rejected = fleet.metric("rejected_pings_total").await;
    eventually("its pings are still refused", async || {
        fleet.metric("rejected_pings_total").await > rejected
    })
    .await;

    mount.write("config", wide);
    assert!(fleet.reload().await);
    fleet.reaches(&fleet.prefills[0], "serving").await;
}

#[tokio::test]
async fn swapped_key_files_are_picked_up_and_an_edited_config_file_is_not() {
    let keys = Mount::with(&[("api", "api-1\n"), ("team", "team-1\n")]);
    let config = format!("[[tenant]]\nname = 'team'\nkey_file = '{}'", keys.path("team").display());
    let mount = Mount::with(&[("config", &config)]);
    let proxy =
        Proxy::start(&[&mount.flag("config", "config"), &keys.flag("api-key-file", "api")]).await;
    mount.swap(&[("config", "[[tenant]]\nname = 'other'\nkey = 'other'")]);
    keys.swap(&[("api", "api-1\n"), ("team", "team-2\n")]);
    eventually("the new key works", async || accepts(&proxy, "team-2").await).await;
    assert!(!accepts(&proxy, "team-1").await && !accepts(&proxy, "other").await);

    keys.swap(&[("api", ""), ("team", "team-3\n")]);
    eventually("it is refused", async || proxy.metric(SUCCESSFUL).await == Some(0.0)).await;
    assert!(accepts(&proxy, "api-1").await && accepts(&proxy, "team-2").await);

    keys.write("api", "api-2");
    eventually("it is mended", async || proxy.metric(SUCCESSFUL).await == Some(1.0)).await;
    assert!(accepts(&proxy, "api-2").await && accepts(&proxy, "team-3").await);
}

#[tokio::test]
async fn a_new_engine_key_reaches_probes_checks_and_requests() {
    for verifies in [false, true] {
        let keys = Mount::with(&[("engine", "old")]);
        let flag = keys.flag("engine-api-key-file", "engine");
        let interval = format!("--verify-interval-secs={}", u8::from(verifies));
        let mut fleet = Fleet::start(&[&flag, &interval], []).await;
        keys.write("engine", "new");
        assert!(fleet.reload().await);
        for spec in [prefill(READ), decode(READ)] {
            fleet.add(Spec { api_key: Some("new".into()), ..spec });
        }
        if !verifies {
            fleet.assert_completes(json!({})).await;
        }
        eventually("decode gets a leg", async || !fleet.decodes[0].legs().is_empty()).await;
        assert_eq!(fleet.decodes[0].legs()[0].headers["authorization"], "Bearer new");
        assert_eq!(fleet.workers().await["workers"][0]["models"], json!(["demo"]));
    }
}

#[tokio::test]
async fn a_certificate_is_replaced_only_by_a_whole_one_with_its_key() {
    let [(old_cert, old_key), (new_cert, new_key)] = [(); 2].map(|()| {
        let identity = rcgen::generate_simple_self_signed(["127.0.0.1".into()]).unwrap();
        (identity.cert.pem(), identity.signing_key.serialize_pem())
    });
    let mount = Mount::with(&[("cert", &old_cert), ("key", &old_key)]);
    let proxy =
        Proxy::start(&[&mount.flag("tls-cert", "cert"), &mount.flag("tls-key", "key")]).await;
    let trusting = |cert: &str| {
        let root = reqwest::Certificate::from_pem(cert.as_bytes()).unwrap();
        reqwest::Client::builder().no_proxy().tls_certs_only([root]).build().unwrap()
    };
    let url = format!("https://{}/health", proxy.http);
    let connects = async |client: &reqwest::Client| match client.get(&url).send().await {
        Ok(reply) => Answer::read(reply).await.status == 200,
        Err(_) => false,
    };
    let connected = trusting(&old_cert);
    assert!(connects(&connected).await);

    let bad = [(&new_cert[..], &old_key[..]), (&new_cert[..200], &new_key), ("", &new_key)];
    for (earlier, (cert, key)) in bad.into_iter().enumerate() {
        mount.swap(&[("cert", cert), ("key", key)]);
        eventually("it is refused", async || proxy.lines_with("cannot reload").len() > earlier)
            .await;
        assert!(connects(&trusting(&old_cert)).await);
    }

    mount.swap(&[("cert", &new_cert), ("key", &new_key)]);
    proxy.logged("reloaded the key and certificate files").await;
    assert!(connects(&trusting(&new_cert)).await && !connects(&trusting(&old_cert)).await);
    // It could not shake hands again, so it is still on its first connection.
    assert!(connects(&connected).await);
}

#[tokio::test]
async fn a_hangup_during_start_up_does_not_kill_the_process() {
    let folder = tempfile::tempdir().unwrap();
    let pipe = folder.path().join("key");
    assert!(std::process::Command::new("mkfifo").arg(&pipe).status().unwrap().success());
    let flags =
        ["--port=0", "--service-discovery-port=0", "--api-key-file", pipe.to_str().unwrap()];
    let mut demo = command(&[&["demo", "--once"], &flags[..]].concat());
    let mut child = demo.stdout(Stdio::null()).spawn().unwrap();
    // This returns once the proxy has opened the pipe, which holds it in its start-up.
    let mut writer = fs::File::create(&pipe).unwrap();
    let kill = format!("kill -HUP {}", child.id());
    assert!(std::process::Command::new("sh").args(["-c", &kill]).status().unwrap().success());
    std::io::Write::write_all(&mut writer, b"key").unwrap();
    drop(writer);
    assert!(child.wait().unwrap().success());
}

#[tokio::test]
async fn a_hangup_during_shutdown_does_not_cut_it_short() {
    let mut fleet = Fleet::pair(READ).await;
    fleet.prefills[0].set_scheduling(false);
    let request = completion(json!({}));
    let running = fleet.begin(&request);
    eventually("prefill has it", async || fleet.prefills[0].waiting() == 1).await;
    fleet.terminate();
    fleet.logged("stopping").await;
    assert!(fleet.reload().await);
    fleet.prefills[0].set_scheduling(true);
    assert_eq!(running.await.unwrap().text(), expected(&request));
    assert!(fleet.proxy.exit_status().await.success());
}
