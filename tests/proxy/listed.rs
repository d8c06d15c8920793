//! Engines that an `[[instance]]` table registers.

use std::net::SocketAddr;

use serde_json::{Value, json};
use tempfile::NamedTempFile;

use crate::sim::{Engine, Fabric, Spec};
use crate::support::*;

/// The table that says what the engine's ping would.
fn table(engine: &Engine) -> String {
    let ping = engine.ping();
    let kv = ping["zmq_address"].as_str().unwrap();
    let port = |name| kv.split(',').find_map(|item| item.strip_prefix(name)).unwrap();
    format!(
        "[[instance]]\naddress = {}\nrole = '{}'\nmode = {}\nhandshake_port = {}\n\
         notify_port = {}\ntp_size = {}\ndp_size = {}\n",
        ping["http_address"],
        if engine.spec().prefill { "prefill" } else { "decode" },
        ping["transfer_mode"],
        port("handshake:"),
        port("notify:"),
        ping["tp_size"],
        ping["dp_size"],
    )
}

/// A proxy beside another router, which gets the engines' pings.
struct Beside {
    fleet: Fleet,
    router: Proxy,
    file: NamedTempFile,
}

impl Beside {
    async fn start(args: &[&str], specs: impl IntoIterator<Item = Spec>) -> Self {
        let router = Proxy::start(&[]).await;
        let fabric = Fabric::default();
        let start = |spec| Engine::start(&fabric, spec, router.discovery).unwrap();
        let engines: Vec<_> = specs.into_iter().map(start).collect();
        let file = NamedTempFile::new().unwrap();
        std::fs::write(&file, engines.iter().map(table).collect::<String>()).unwrap();
        let config = format!("--config={}", file.path().display());
        let proxy = Proxy::start(&[args, &[&config]].concat()).await;
        let (prefills, decodes) = engines.into_iter().partition(|engine| engine.spec().prefill);
        Self { fleet: Fleet { proxy, fabric, prefills, decodes }, router, file }
    }

    async fn serving(args: &[&str], specs: impl IntoIterator<Item = Spec>) -> Self {
        let beside = Self::start(args, specs).await;
        for engine in beside.fleet.engines() {
            beside.fleet.reaches(engine, "serving").await;
        }
        beside
    }

    async fn reload(&self, text: &str) {
        std::fs::write(&self.file, text).unwrap();
        assert!(self.fleet.reload().await);
    }
}

async fn worker(proxy: &Proxy, address: SocketAddr) -> Value {
    let status = proxy.workers().await;
    let mut workers = status["workers"].as_array().unwrap().iter();
    workers.find(|worker| worker["address"] == address.to_string()).cloned().unwrap_or_default()
}

async fn is_described_by_its_ping(proxy: &Proxy, engine: &Engine) -> bool {
    let worker = worker(proxy, engine.address).await;
    worker["zmq_address"] == engine.ping()["zmq_address"] && worker["state"] == "serving"
}

#[tokio::test]
async fn listed_engines_serve_in_both_modes() {
    for read in MODES {
        let specs = [prefill(read), decode(read)].map(|spec| Spec { tp: 2, dp: 2, ..spec });
        let Beside { fleet, .. } = &Beside::serving(&[], specs).await;
        fleet.assert_completes(json!({})).await;
        fleet.assert_completes(json!({"stream": true})).await;
        fleet.assert_clean().await;
        assert_eq!(worker(fleet, fleet.decodes[0].address).await["listed"], true);
        let (_, status) = fleet.cli(&["status"]).await;
        assert_eq!(status.matches(" listed ").count(), 2, "{status}");
    }
}

#[tokio::test]
async fn a_dead_one_is_never_forgotten_and_is_upgraded_by_a_new_port_in_its_table() {
    let specs = [prefill(READ), decode(READ)];
    let mut beside = Beside::serving(&["--forget-after-secs=0.1"], specs).await;
    beside.fleet.assert_completes(json!({})).await;
    beside.fleet.prefills[0].kill().await;
    let address = beside.fleet.prefills[0].address;
    eventually("it has been silent for long", async || {
        worker(&beside.fleet, address).await["last_ping_secs"].as_f64() > Some(2.0)
    })
    .await;
    assert_eq!(worker(&beside.fleet, address).await["state"], "down");
    assert_eq!(beside.fleet.lines_with("forgetting"), [""; 0]);

    let spec = beside.fleet.prefills[0].spec().clone();
    beside.fleet.prefills[0].restart(spec, beside.router.discovery).await.unwrap();
    let fleet = &beside.fleet;
    beside.reload(&fleet.engines().map(table).collect::<String>()).await;
    eventually("the new port is used", async || {
        is_described_by_its_ping(fleet, &fleet.prefills[0]).await
    })
    .await;
    fleet.assert_completes(json!({})).await;
    fleet.assert_clean().await;
}

#[tokio::test]
async fn a_removed_one_finishes_its_requests_and_can_be_added_again() {
    for read in MODES {
        let beside = Beside::serving(&[], [prefill(read), decode(read)]).await;
        let fleet = &beside.fleet;
        let engine = &fleet.prefills[0];
        engine.set_scheduling(false);
        let request = completion(json!({}));
        let running = fleet.begin(&request);
        eventually("prefill has it", async || engine.waiting() == 1).await;

        beside.reload(&table(&fleet.decodes[0])).await;
        fleet.reaches(engine, "draining").await;
        engine.set_scheduling(true);
        assert_eq!(running.await.unwrap().text(), expected(&request));
        eventually("it leaves", async || worker(fleet, engine.address).await.is_null()).await;

        beside.reload(&fleet.engines().map(table).collect::<String>()).await;
        fleet.reaches(engine, "serving").await;
        fleet.assert_completes(json!({})).await;
        fleet.assert_clean().await;
    }
}

#[tokio::test]
async fn a_changed_table_cuts_no_stream_and_is_not_taken_for_a_restart() {
    let slow = Spec { step: std::time::Duration::from_millis(20), dp: 2, ..decode(WRITE) };
    let beside = Beside::serving(&[], [prefill(WRITE), slow]).await;
    let fleet = &beside.fleet;
    let engine = &fleet.decodes[0];
    let request = completion(json!({"stream": true, "max_tokens": 50}));
    let stream = fleet.request("/v1/completions", &request).send().await.unwrap();
    engine.set_hung(true);

    let tables = table(&fleet.prefills[0]) + &table(engine);
    beside.reload(&(tables + "usable_dp_ranks = 1\n")).await;
    eventually("it has one rank", async || {
        worker(fleet, engine.address).await["ranks"].as_array().unwrap().len() == 1
    })
    .await;
    engine.set_hung(false);
    assert_eq!(Answer::read(stream).await.text(), expected(&request));
    fleet.assert_completes(json!({})).await;
    fleet.assert_clean().await;
}

#[tokio::test]
async fn a_corrected_table_does_not_put_its_pairs_out() {
    let beside = Beside::serving(&[], [prefill(READ), decode(READ)]).await;
    let fleet = &beside.fleet;
    let engine = &fleet.prefills[0];
    fleet.assert_completes(json!({})).await;
    let tables: String = fleet.engines().map(table).collect();
    for size in [2, 1] {
        beside.reload(&tables.replacen("tp_size = 1", &format!("tp_size = {size}"), 1)).await;
        eventually("the size is taken", async || {
            let worker = worker(fleet, engine.address).await;
            worker["tp_size"] == size && worker["state"] == "serving"
        })
        .await;
    }
    fleet.assert_completes(json!({})).await;
    assert_eq!(fleet.lines_with("has restarted"), [""; 0]);
}

#[tokio::test]
async fn a_ping_beats_the_table_and_outlives_it() {
    let mut beside = Beside::serving(&[], [prefill(READ), decode(READ)]).await;
    let spec = beside.fleet.prefills[0].spec().clone();
    let discovery = beside.fleet.discovery;
    beside.fleet.prefills[0].restart(spec, discovery).await.unwrap();
    let fleet = &beside.fleet;
    let engine = &fleet.prefills[0];
    fleet.logged("differs from its [[instance]] table").await;
    eventually("the ping is used", async || is_described_by_its_ping(fleet, engine).await).await;
    assert_eq!(worker(fleet, engine.address).await["listed"], false);

    beside.reload("config_version = 1").await;
    let unheard = fleet.decodes[0].address;
    eventually("the other leaves", async || worker(fleet, unheard).await.is_null()).await;
    assert!(is_described_by_its_ping(fleet, engine).await);
}

#[tokio::test]
async fn one_outside_the_allow_list_or_over_the_limit_is_refused_and_tried_again() {
    let outside = Beside::start(&["--allow-instance=127.0.0.1"], [prefill(READ)]).await;
    outside.fleet.logged("is outside --allow-instance").await;
    let status = outside.fleet.workers().await;
    assert_eq!(status["workers"], json!([]));
    assert!(status["rejected_pings"][0]["sender"].as_str().unwrap().contains("[[instance]]"));

    let beside = Beside::serving(&[], [prefill(READ)]).await;
    let fleet = &beside.fleet;
    let late = Engine::start(&fleet.fabric, decode(READ), beside.router.discovery).unwrap();
    let tables = table(&fleet.prefills[0]) + &table(&late);
    beside.reload(&format!("max_instances = 1\n{tables}")).await;
    fleet.logged("max_instances, which is 1").await;
    beside.reload(&tables).await;
    fleet.reaches(&late, "serving").await;
}

#[tokio::test]
async fn a_mistake_in_a_table_names_its_line_and_key() {
    let good = "\n[[instance]]\naddress = '127.0.0.1:1'\nrole = 'decode'\nmode = 'READ'\n\
                handshake_port = 6301\nnotify_port = 6405\ntp_size = 8\n";
    let file = NamedTempFile::new().unwrap();
    let check = async |text: String| {
        std::fs::write(&file, text).unwrap();
        run(command(&["config", file.path().to_str().unwrap()])).await
    };
    for (from, to, message) in [
        ("mode = 'READ'\n", "", "line 2: this [[instance]] lacks `mode`"),
        ("role = 'decode'\n", "", "line 2: this [[instance]] lacks `role`"),
        ("'decode'", "'both'", "line 4, key `role`: expected \"prefill\" or \"decode\""),
        ("6301", "0", "line 6, key `handshake_port`: expected a port from 1 to 65535"),
        ("6405", "65536", "line 7, key `notify_port`: expected a port"),
        ("6405", "65530", "line 8, key `tp_size`: expected base ports that leave a port"),
        ("= 8", "= 1025", "line 8, key `tp_size`: expected an integer from 1 to 1024"),
        ("= 8", "= 8\ndp_size = 0", "line 9, key `dp_size`: expected an integer"),
    ] {
        let (loaded, output) = check(good.replace(from, to)).await;
        assert!(!loaded && output.contains(message), "{output}");
    }
    let (_, printed) = check(good.replace("READ", "read").replace("6301", "'6301'")).await;
    let keys = "role = \"decode\"\nmode = \"READ\"\nhandshake_port = 6301\nnotify_port = 6405\n\
                tp_size = 8\ndp_size = 1\n";
    assert!(printed.ends_with(keys), "{printed}");
}

#[tokio::test]
async fn a_table_without_a_role_registers_nothing() {
    let beside = Beside::serving(&[], [prefill(READ)]).await;
    let fleet = &beside.fleet;
    let [plain, listed] = [(); 2]
        .map(|()| Engine::start(&fleet.fabric, decode(READ), beside.router.discovery).unwrap());
    let text = format!("[[instance]]\naddress = '{}'\n{}", plain.address, table(&listed));
    beside.reload(&text).await;
    fleet.reaches(&listed, "serving").await;
    assert!(worker(fleet, plain.address).await.is_null());
}
