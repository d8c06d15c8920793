//! The binary under test.

use std::io::{BufRead, BufReader};
use std::net::SocketAddr;
use std::process::{Child, Command, ExitStatus, Stdio};
use std::sync::Arc;

use parking_lot::Mutex;
use serde_json::Value;

use super::reason::{keep_panics, last_panic};
use super::{PATIENCE, eventually};

pub fn command(args: &[&str]) -> Command {
    let mut command = Command::new(env!("CARGO_BIN_EXE_moriio-proxy"));
    command.args(args).env_clear().stdin(Stdio::null());
    command
}

/// Whether it succeeded, and all that it printed.
pub async fn run(mut command: Command) -> (bool, String) {
    let output = tokio::task::spawn_blocking(move || command.output()).await.unwrap().unwrap();
    (output.status.success(), String::from_utf8([output.stdout, output.stderr].concat()).unwrap())
}

pub struct Proxy {
    child: Child,
    log: Arc<Mutex<Vec<String>>>,
    pub http: SocketAddr,
    pub discovery: SocketAddr,
    pub client: reqwest::Client,
}

impl Proxy {
    /// With no checks of pairs, whose requests would take the faults that a test injects.
    pub fn command(args: &[&str]) -> Command {
        let mut command = Self::checking(args);
        command.env("MORIIO_PROXY_VERIFY_INTERVAL_SECS", "0");
        command
    }

    /// As users run it. Later flags beat these.
    pub fn checking(args: &[&str]) -> Command {
        let listen = [
            "--host=127.0.0.1",
            "--port=0",
            "--service-discovery-port=0",
            "--log-format=json",
            "--threads=2",
        ];
        command(&[&listen, args].concat())
    }

    pub async fn start(args: &[&str]) -> Self {
        Self::spawn(Self::command(args)).await
    }

    pub async fn spawn(mut command: Command) -> Self {
        keep_panics();
        let mut child = command.stdout(Stdio::piped()).spawn().unwrap();
        let (lines, log) =
            (BufReader::new(child.stdout.take().unwrap()).lines(), Arc::<Mutex<Vec<_>>>::default());
        let writer = log.clone();
        std::thread::spawn(move || {
            lines.map_while(Result::ok).for_each(|line| writer.lock().push(line))
        });
        let client = reqwest::Client::builder()
            .no_proxy()
            .tls_certs_only([])
            .timeout(PATIENCE)
            .build()
            .unwrap();
        let unbound = ([127, 0, 0, 1], 0).into();
        let mut proxy = Self { child, log, http: unbound, discovery: unbound, client };
        let listening = proxy.logged("\"listening\"").await;
        [proxy.http, proxy.discovery] =
            ["http", "discovery"].map(|key| listening[key].as_str().unwrap().parse().unwrap());
        proxy
    }

    /// Nothing reads the proxy's standard output while the guard lives.
    pub fn stop_reading_log(&self) -> impl Drop {
        self.log.lock()
    }

    pub fn lines_with(&self, text: &str) -> Vec<String> {
        self.log.lock().iter().filter(|line| line.contains(text)).cloned().collect()
    }

    /// Waits for a log line.
    pub async fn logged(&self, text: &str) -> Value {
        eventually(&format!("the log has {text}"), async || !self.lines_with(text).is_empty())
            .await;
        serde_json::from_str(&self.lines_with(text)[0]).unwrap()
    }

    pub fn url(&self, path: &str) -> String {
        format!("http://{}{path}", self.http)
    }

    pub fn pid(&self) -> u32 {
        self.child.id()
    }

    pub fn signal(&self, name: &str) {
        let kill = format!("kill -{name} {}", self.pid());
        assert!(Command::new("sh").args(["-c", &kill]).status().unwrap().success());
    }

    /// Sends SIGHUP, waits for the reload, and tells whether it worked.
    pub async fn reload(&self) -> bool {
        let before = self.total("config_reloads_total").await;
        self.signal("HUP");
        eventually("it reloads", async || self.total("config_reloads_total").await > before).await;
        self.metric("config_last_reload_successful").await == Some(1.0)
    }

    pub fn terminate(&self) {
        self.signal("TERM");
    }

    /// A figure of its `/proc/PID/status`, such as `VmRSS`, in bytes.
    pub fn memory(&self, name: &str) -> usize {
        let status = std::fs::read_to_string(format!("/proc/{}/status", self.pid())).unwrap();
        let line = status.lines().find(|line| line.starts_with(name)).unwrap();
        line.split_whitespace().nth(1).unwrap().parse::<usize>().unwrap() << 10
    }

    pub async fn exit_status(&mut self) -> ExitStatus {
        eventually("the proxy exits", async || self.child.try_wait().unwrap().is_some()).await;
        self.child.wait().unwrap()
    }

    /// Runs a subcommand against this proxy.
    pub async fn cli(&self, args: &[&str]) -> (bool, String) {
        run(command(&[args, &["--url", &self.url("")]].concat())).await
    }

    /// Sends one frame to the discovery port. It is delivered while the socket lives.
    pub fn send_frame(&self, frame: &[u8]) -> zmq::Socket {
        let dealer = zmq::Context::new().socket(zmq::DEALER).unwrap();
        dealer.set_linger(0).unwrap();
        dealer.connect(&format!("tcp://{}", self.discovery)).unwrap();
        dealer.send(frame, 0).unwrap();
        dealer
    }

    pub fn send_ping(&self, ping: &Value) -> zmq::Socket {
        self.send_frame(&rmp_serde::to_vec(ping).unwrap())
    }
}

impl Drop for Proxy {
    fn drop(&mut self) {
        let _ = self.child.kill();
        let _ = self.child.wait();
        if std::thread::panicking() {
            let log = self.log.lock();
            eprintln!("The proxy's log ends:\n{}", log[log.len().saturating_sub(30)..].join("\n"));
            eprintln!("The test {}", last_panic());
        }
    }
}
